"""The tables, figures and claims of Babiker et al. 2023."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from hexp.experiments.reporting import charts
from hexp.experiments.reporting.aggregation import Contrast, compute_contrast, load_by_variant, load_values
from hexp.experiments.reporting.claims import Ceiling, Claim
from hexp.experiments.reporting.metadata import EQUAL_LENGTH_COHESION, LOG_ODDS_WORD_COUNTS, get_metric_info
from hexp.experiments.reporting.tables import Key, Layout, Report, TableSpec
from hexp.experiments.result_store import Results

if TYPE_CHECKING:
    from hexp.views.style import Picture

_PAPER_NETWORKS = ("attbilstm-paper", "cnn-paper")
_ENCODERS = ("distilroberta-base",)
_MODEL_GROUPS = {"The paper's recipe": _PAPER_NETWORKS, "Our faster recipe": ("attbilstm", "cnn")}
_SMALL_NETWORK_EXPERIMENTS = ("paper-recipe", "cnn", "attbilstm")

_COMPREHENSIVENESS = "comprehensiveness_del"
_SUFFICIENCY = "sufficiency_del"
_LOG_ODDS = "log_odds_zero_5w"
_ERASER_METRICS = (_COMPREHENSIVENESS, _SUFFICIENCY, "comprehensiveness_pad", "sufficiency_pad")
_VARIANT_METRICS = ("accuracy", _COMPREHENSIVENESS, "comprehensiveness_pad", _LOG_ODDS)

_SHAPLEY_METHODS = ("l-shapley", "c-shapley")
_POST_HOC_METHODS = (*_SHAPLEY_METHODS, "integrated-gradients", "lime")
_ABSOLUTE_METHODS = ("l-shapley (absolute)", "integrated-gradients (absolute)", "lime (absolute)")
_EXTRA_METHODS = ("sffa (centred)", "sffa (uncentred)", *_ABSOLUTE_METHODS, "loo", "random")
_TREES = ("hedge (tree)", "sffa (tree)")
_LOW_EMBEDDING_RATE = "sffa (embedding rate 0.001)"
_VARIANT_LABELS = {"plain": "without SFFA", "sffa": "SFFA", _LOW_EMBEDDING_RATE: "SFFA, embedding rate 0.001"}

_PUBLISHED_LAMBDA_RANGE = (1e-6, 0.8)
_TWO_CLASS_CHANCE = 0.5
_PROBABILITY_CEILING = Ceiling("sffa", "probability", "the mean probability of our model's prediction")
_SHUFFLE_CEILING = Ceiling("whole text", "cohesion", "the effect of shuffling the whole text")

_ERASER_CAPTION = (
    "Comprehensiveness is the decrease in the predicted class's probability when the top words are deleted, and "
    "sufficiency is the decrease when only they are kept. Both are averaged over five percentages of the words."
)
_COHESION_CAPTION = (
    "Cohesion is the decrease in the predicted class's probability when the words of a method's best span are "
    "scattered through the text. Higher is better."
)


def _define_faithfulness_claim(text: str, metric: str, baselines: tuple[str, ...], pooled: tuple[str, ...]) -> Claim:
    return Claim(
        text=text,
        metrics=(metric,),
        method="sffa",
        baselines=baselines,
        control=("sffa", "random"),
        ceiling=_PROBABILITY_CEILING if metric == _COMPREHENSIVENESS else None,
        pooled_networks=pooled,
    )


def _define_layout(rows: tuple[Key, ...], columns: tuple[Key, ...], *metrics: str) -> Layout:
    labels = {metric: get_metric_info(metric).label for metric in metrics}
    return Layout(rows=rows, columns=columns, metrics=labels, model_groups=_MODEL_GROUPS)


def _define_accuracy_table(
    number: int, subject: str, experiments: tuple[str, ...], columns: tuple[Key, ...]
) -> TableSpec:
    claim = Claim(
        text=f"SFFA's loss term costs {subject} no accuracy",
        metrics=("accuracy",),
        method="sffa",
        baselines=("plain",),
        control=("plain", _TWO_CLASS_CHANCE),
        is_non_inferiority=True,
        pooled_networks=(*_PAPER_NETWORKS, *_ENCODERS),
    )
    return TableSpec(
        title=f"Babiker et al., Table {number}: the accuracy of {subject}",
        caption="Test accuracy of each model with SFFA's loss term, and of its control model without the term.",
        experiments=experiments,
        metrics=("accuracy",),
        methods=("plain", "sffa"),
        labels=_VARIANT_LABELS,
        source=f"table {number}",
        layouts=(_define_layout(("method",), columns, "accuracy"),),
        headline_grid_count=1,
        claims=(claim,),
        plot=charts.plot_claims,
    )


def _define_eraser_table(
    number: int, subject: str, experiments: tuple[str, ...], baselines: tuple[str, ...], rows: tuple[Key, ...]
) -> TableSpec:
    claims = tuple(
        _define_faithfulness_claim(
            f"SFFA is more {adjective} than post-hoc methods on {subject}",
            metric,
            (*baselines, *_ABSOLUTE_METHODS),
            _PAPER_NETWORKS,
        )
        for adjective, metric in (("comprehensive", _COMPREHENSIVENESS), ("sufficient", _SUFFICIENCY))
    )
    return TableSpec(
        title=f"Babiker et al., Table {number}: ERASER on {subject}",
        caption=_ERASER_CAPTION,
        experiments=experiments,
        metrics=_ERASER_METRICS,
        methods=("sffa", *baselines),
        extra_methods=_EXTRA_METHODS,
        source=f"table {number}",
        layouts=(_define_layout(rows, ("method",), _COMPREHENSIVENESS, _SUFFICIENCY),),
        headline_grid_count=1,
        claims=claims,
        plot=partial(charts.plot_by_method, extra_methods=_ABSOLUTE_METHODS, networks=_PAPER_NETWORKS),
    )


def _define_cohesion_table(number: int, subject: str, experiments: tuple[str, ...]) -> TableSpec:
    claim = Claim(
        text=f"SFFA's spans are more cohesive than HEDGE's on {subject}",
        metrics=("cohesion",),
        method="sffa (tree)",
        baselines=("hedge (tree)",),
        control=("whole text", "sffa (tree)"),
        ceiling=_SHUFFLE_CEILING,
        pooled_networks=(*_PAPER_NETWORKS, *_ENCODERS),
    )
    return TableSpec(
        title=f"Babiker et al., Table {number}: cohesion on {subject}",
        caption=_COHESION_CAPTION,
        experiments=experiments,
        metrics=("cohesion", "span_length"),
        methods=_TREES,
        extra_methods=("whole text",),
        source=f"table {number}",
        layouts=(_define_layout(("method", "network"), ("data",), "cohesion"),),
        headline_grid_count=1,
        claims=(claim,),
        plot=partial(charts.plot_by_method, extra_methods=("whole text",), networks=_PAPER_NETWORKS),
    )


def _get_lambdas(results: Results) -> dict[str, float]:
    """Return the value of lambda for each variant of the sweep."""
    settings = results.settings[results.settings["experiment"] == "lambda"]
    return {variant: recipe["lam"] for variant, recipe in zip(settings["variant"], settings["recipe"])}


def _load_lambda_sweep(results: Results, experiments: Collection[str], metrics: Collection[str]) -> pd.DataFrame:
    contrasts = {"loo_log_odds": Contrast(_LOG_ODDS, "loo"), "log_odds_minus_loo": Contrast(_LOG_ODDS, "sffa", "loo")}
    values = load_by_variant(results, experiments, metrics, contrasts)
    return values.sort_values("method", key=lambda variants: variants.map(_get_lambdas(results)), kind="stable")


def _plot_lambda_sweep(report: Report) -> Picture:
    panel_rows = {
        "change in log-odds, top 5 ↓": {_LOG_ODDS: "SFFA", "loo_log_odds": "LOO on the same model"},
        "paired difference ↓": {"log_odds_minus_loo": "SFFA − LOO"},
    }
    return charts.plot_sweep(report, _get_lambdas(report.results), _PUBLISHED_LAMBDA_RANGE, panel_rows)


_SEED_CONTRASTS = {
    "SFFA's comprehensiveness": Contrast(_COMPREHENSIVENESS, "sffa"),
    "SFFA − LIME in comprehensiveness": Contrast(_COMPREHENSIVENESS, "sffa", "lime"),
    "SFFA − LIME in sufficiency": Contrast(_SUFFICIENCY, "sffa", "lime"),
    "SFFA − HEDGE in AOPC": Contrast("aopc_del_20", "sffa", "hedge"),
    "SFFA − HEDGE in cohesion": Contrast("cohesion", "sffa (tree)", "hedge (tree)"),
    "SFFA's log-odds": Contrast(_LOG_ODDS, "sffa"),
    "SFFA − HEDGE in log-odds": Contrast(_LOG_ODDS, "sffa", "hedge"),
    "accuracy with the loss term": Contrast("accuracy", "accuracy"),
}
_ACCURACY_DIFFERENCE = "accuracy with − without the loss term"


def _list_training_seeds(results: Results) -> pd.DataFrame:
    values = load_values(results, ["training-seeds"], {contrast.metric for contrast in _SEED_CONTRASTS.values()})
    sffa_values = values[values["variant"] == "sffa"]
    by_text = {name: compute_contrast(sffa_values, contrast) for name, contrast in _SEED_CONTRASTS.items()}
    accuracy = values[values["metric"] == "accuracy"]
    by_text[_ACCURACY_DIFFERENCE] = compute_contrast(
        accuracy.assign(method=accuracy["variant"], variant=""), Contrast("accuracy", "sffa", "plain")
    )
    rows = []
    for name, series in by_text.items():
        if len(series):
            means = series.groupby("run").mean()
            row = {"Quantity": name, "Texts": f"{series.groupby('run').size().min():,}"}
            rows.append(
                row | {"Standard deviation": means.std()} | {f"Seed {run}": mean for run, mean in means.items()}
            )
    return pd.DataFrame(rows)


_WIDTH = 256
_KERNEL_SIZES = (2, 3, 4)
_CNN_SHAPES = {"IMDB and Yelp": (10_000, 50, 2, 3_361_282), "AG News": (59_706, 20, 4, 16_079_364)}
"""The vocabulary size, the input length, the number of classes, and the parameter count in the paper's section 4."""


def count_cnn_parameters(vocabulary_size: int, class_count: int) -> Mapping[str, int]:
    """Return the number of parameters in each layer of our CNN, by a description of the layer."""
    return {
        "embeddings: V × d": vocabulary_size * _WIDTH,
        "convolutions: (2 + 3 + 4) × d × d + 3d": sum(size * _WIDTH**2 + _WIDTH for size in _KERNEL_SIZES),
        "dense layer: 3d × d + d": len(_KERNEL_SIZES) * _WIDTH**2 + _WIDTH,
        "output layer: k × d + k": class_count * (_WIDTH + 1),
    }


def _list_cnn_parameters(results: Results) -> pd.DataFrame:
    columns = {}
    for data, (vocabulary_size, length, class_count, published_count) in _CNN_SHAPES.items():
        layers = count_cnn_parameters(vocabulary_size, class_count)
        inferred = {"a position table: L × d": length * _WIDTH, "a second class matrix: k × d": class_count * _WIDTH}
        total = sum(layers.values())
        counts = {**layers, "our CNN": total, **inferred, "with both": total + sum(inferred.values())}
        heading = f"{data}: V = {vocabulary_size:,}, L = {length}, k = {class_count}"
        columns[heading] = {name: f"{count:,}" for name, count in {**counts, "published": published_count}.items()}
    return pd.DataFrame(columns).reset_index(names="Parameters")


_HEDGE_VERSIONS = ("hedge", "hedge (absolute)")

TABLES = {
    "babiker-table-2": _define_accuracy_table(2, "the small networks", _SMALL_NETWORK_EXPERIMENTS, ("network", "data")),
    "babiker-table-3": _define_eraser_table(
        3, "the small networks", _SMALL_NETWORK_EXPERIMENTS, _POST_HOC_METHODS, ("network", "data", "metric")
    ),
    "babiker-table-4": _define_cohesion_table(4, "the small networks", _SMALL_NETWORK_EXPERIMENTS),
    "cohesion-lengths": TableSpec(
        title="Cohesion at equal span length",
        caption="Scattering a longer span disturbs more of the text. These are paired differences of SFFA from "
        "HEDGE: in the length of the best span, and in the cohesion of the best span of a given length. "
        "Training seeds are averaged.",
        experiments=("paper-recipe", "training-seeds"),
        metrics=("span_length", *EQUAL_LENGTH_COHESION),
        methods=("sffa (tree)",),
        labels={"sffa (tree)": "SFFA − HEDGE"},
        baselines={"sffa (tree)": "hedge (tree)"},
        baseline_name="HEDGE",
        plot=partial(charts.plot_by_setting, metrics=tuple(EQUAL_LENGTH_COHESION)),
    ),
    "babiker-table-5": TableSpec(
        title="Babiker et al., Table 5: human evaluation",
        caption="Coherence is the fraction of spans from which a rater infers the model's prediction.",
        metrics=("coherence",),
        methods=("hedge", "sffa"),
        source="table 5",
        layouts=(_define_layout(("method",), ("metric",), "coherence"),),
        claims=(
            _define_faithfulness_claim("People follow SFFA's spans better than HEDGE's", "coherence", ("hedge",), ()),
        ),
    ),
    "babiker-table-6": _define_accuracy_table(6, "RoBERTa", ("roberta",), ("data",)),
    "babiker-table-7": _define_eraser_table(7, "RoBERTa", ("roberta",), _SHAPLEY_METHODS, ("data", "metric")),
    "babiker-table-8": _define_cohesion_table(8, "RoBERTa", ("roberta",)),
    "babiker-table-9": _define_eraser_table(9, "NLI", ("snli",), _SHAPLEY_METHODS, ("metric",)),
    "babiker-hedge": TableSpec(
        title="Babiker et al., section 4.8: SFFA's word scores against HEDGE's",
        caption="The paper gives one AOPC for each method on IMDB, and names neither the model nor k. Ours deletes "
        "the top 20% of the words. Comprehensiveness is the same decrease, averaged over several k.",
        experiments=_SMALL_NETWORK_EXPERIMENTS,
        metrics=("aopc_del_20", _COMPREHENSIVENESS, "log_ratio_pad_20", "degradation", "degradation_normalised"),
        methods=("sffa", "hedge"),
        extra_methods=("hedge (absolute)", "loo", "random"),
        source="section 4.8",
        claims=(
            _define_faithfulness_claim(
                "SFFA's word scores beat HEDGE's on AOPC", "aopc_del_20", _HEDGE_VERSIONS, _PAPER_NETWORKS
            ),
        ),
        plot=charts.plot_claims,
    ),
    "babiker-log-odds": TableSpec(
        title="Babiker et al., section 4.8: log-odds by the number of masked words",
        caption="The change in the predicted class's log-odds when the top words are zeroed. Lower is better.",
        experiments=_SMALL_NETWORK_EXPERIMENTS,
        metrics=tuple(LOG_ODDS_WORD_COUNTS),
        methods=("sffa", "hedge"),
        extra_methods=("loo", "random"),
        claims=(
            _define_faithfulness_claim(
                "SFFA's word scores beat HEDGE's on log-odds", _LOG_ODDS, _HEDGE_VERSIONS, _PAPER_NETWORKS
            ),
        ),
        plot=partial(charts.plot_curves, word_counts=LOG_ODDS_WORD_COUNTS, networks=_PAPER_NETWORKS),
    ),
    "babiker-figure-3": TableSpec(
        title="Babiker et al., Figure 3: lambda",
        caption="The loss term is divided by lambda, and each value trains another CNN. A more confident model gives "
        "every method a larger change in log-odds, so LOO on the same model is the control. "
        "Training seeds are averaged, and the intervals cover only the texts.",
        experiments=("lambda",),
        metrics=(
            _LOG_ODDS,
            "loo_log_odds",
            "log_odds_minus_loo",
            _COMPREHENSIVENESS,
            "comprehensiveness_pad",
            "accuracy",
        ),
        claims=(
            Claim(
                text="Lambda 1e-6 gives better log-odds than 0.8",
                metrics=(_LOG_ODDS,),
                method="1e-06",
                baselines=("0.8",),
                control=("1e-06", "10000"),
            ),
        ),
        load=_load_lambda_sweep,
        plot=_plot_lambda_sweep,
    ),
    "loss-term": TableSpec(
        title="SFFA's scores with and without the loss term",
        caption="The same cosines, read from a model with SFFA's loss term and from its control model.",
        experiments=(*_SMALL_NETWORK_EXPERIMENTS, "snli", "roberta", "embedding-rate"),
        metrics=_VARIANT_METRICS,
        methods=("plain", "sffa"),
        extra_methods=(_LOW_EMBEDDING_RATE,),
        labels=_VARIANT_LABELS,
        claims=(
            Claim(
                text="The loss term makes the cosines faithful",
                metrics=(_COMPREHENSIVENESS,),
                method="sffa",
                baselines=("plain",),
                control=("sffa", 0.0),
                pooled_networks=_PAPER_NETWORKS,
            ),
        ),
        load=load_by_variant,
        plot=partial(charts.plot_by_setting, metrics=(_COMPREHENSIVENESS,)),
    ),
    "loss-target": TableSpec(
        title="The class that SFFA's loss term pulls toward",
        caption="The paper uses the predicted class with no warm-up, and our faster recipe uses the gold class. Each "
        "row is another CNN, so LIME on the same model is the control.",
        experiments=("loss-target",),
        metrics=(*_VARIANT_METRICS, "comprehensiveness_minus_lime"),
        methods=("predicted", "predicted after warm-up", "gold", "gold after warm-up"),
        load=partial(
            load_by_variant, contrasts={"comprehensiveness_minus_lime": Contrast(_COMPREHENSIVENESS, "sffa", "lime")}
        ),
        plot=partial(charts.plot_by_method, metrics=("accuracy", "comprehensiveness_minus_lime")),
    ),
    "training-seeds": TableSpec(
        title="Variation between training seeds",
        caption="The CNN on IMDB, trained by our faster recipe from different seeds and evaluated on the same texts.",
        experiments=("training-seeds",),
        build_listing=_list_training_seeds,
    ),
    "cnn-parameters": TableSpec(
        title="The CNN's parameter count",
        caption="The width d is 256. With a vocabulary of V words, inputs of L words and k classes, two more "
        "matrices give the published counts exactly. V and L are those of the first author's earlier code. The "
        "paper describes neither matrix, so the input lengths are an inference.",
        build_listing=_list_cnn_parameters,
    ),
}
