"""The tables, figures and claims of Ju et al. 2023."""

import math
from collections.abc import Collection
from functools import partial

import pandas as pd

from hexp.experiments.reporting import charts
from hexp.experiments.reporting.aggregation import (
    SETTING_KEYS,
    VALUE_KEYS,
    iterate_settings,
    load_best_level_per_data_set,
    load_by_method,
)
from hexp.experiments.reporting.claims import Claim
from hexp.experiments.reporting.metadata import get_metric_info
from hexp.experiments.reporting.tables import Layout, TableSpec
from hexp.experiments.result_store import Results
from hexp.experiments.specs import AOPC_CEIL_METRICS, AOPC_METRICS
from hexp.experiments.stored_explanations import compare_with_published_trees, read_published_trees
from hexp.metrics.faithfulness import compute_word_count

POSITIVE_CONTROL = ("he-loo", "loo")
"""HE-LOO beats LOO on every model that has been run on a whole sample."""
MIN_TEXT_COUNT = 100
"""The means of an unfinished run on fewer texts are too noisy to stand beside those of a larger sample."""

_MODEL_EXPERIMENTS = ("sst2", "mnli", "bert")
_TABLE_1_EXPERIMENTS = (*_MODEL_EXPERIMENTS, "best-of-ten")
_PUBLIC_CHECKPOINTS = ("distilbert-sst2", "minilm-nli")
_NETWORKS = (*_PUBLIC_CHECKPOINTS, "bert-base")
_MODEL_GROUPS = {"Public checkpoints": _PUBLIC_CHECKPOINTS}

_MEANS = ("aopc_mean_ceil", "aopc_mean")
"""k rounded up comes first, since the authors' own trees fit it: see the table ``ju-rounding``."""
_DELETION_MEAN = "aopc_del_mean_ceil"
"""Replaces `_MEANS` in the claims for a user's model that has no pad token, such as a function."""
_METRICS = (*_MEANS, *AOPC_CEIL_METRICS, *AOPC_METRICS)
_AOPC_LABELS = ("pad 10%", "pad 20%", "del 10%", "del 20%")

_HEDGE_VERSIONS = ("hedge", "hedge (by removal)", "hedge (by padding)")
_LIME_VERSIONS = ("lime (paper)", "lime")
_PER_DATA_SET_KEYS = {
    "lime (paper)": "lime (paper, per data set)",
    "he-lime (paper)": "he-lime (paper, per data set)",
}
_RELEASED_HE_LIME = "he-lime (released)"
_PROTOCOL_METHODS = (
    "lime (paper)",
    "he-lime (paper)",
    "he-lime",
    "he-lime (fresh)",
    *_PER_DATA_SET_KEYS.values(),
)
_MERGE_RULES = ("he-random", "he-adjacent", "he-loo")
_SELECTION_RULE_METHODS = tuple(
    f"{method}{rule}" for method in reversed(_MERGE_RULES) for rule in ("", " (new words)", " (best layer)")
)
_RETIRED_GAP_BASELINES = {"he-loo (float32, k rounded up)": "loo (float32, k rounded up)"}

_AUTHORS = "he-loo (authors)"
_TREE_LABELS = {"he-loo": "our trees", _AUTHORS: "the authors' trees"}
_DECISIVE_SCORE = 0.9
_MODERATE_SCORE = 0.1
_BEST_NODE_METRICS = {
    f"best_node_{percent}{suffix}": (percent, round_up)
    for suffix, round_up in (("", False), ("_ceil", True))
    for percent in (10, 20)
}


def _load_comparable_samples(results: Results, experiments: Collection[str], metrics: Collection[str]) -> pd.DataFrame:
    """Load by method, but omit a model with under `MIN_TEXT_COUNT` texts if another has that many of its data set."""
    values = load_by_method(results, experiments, metrics)
    has_full_mean = values["metric"].isin(_MEANS).groupby([values[key] for key in SETTING_KEYS]).transform("any")
    values = values[~has_full_mean | (values["metric"] != _DELETION_MEAN)]
    is_large = values.groupby(SETTING_KEYS)["example"].transform("nunique") >= MIN_TEXT_COUNT
    return values[is_large | ~is_large.groupby(values["data"]).transform("any")]


def _load_protocols(results: Results, experiments: Collection[str], metrics: Collection[str]) -> pd.DataFrame:
    per_data_set = load_best_level_per_data_set(results, experiments, metrics, _PER_DATA_SET_KEYS)
    return pd.concat([load_by_method(results, experiments, metrics), per_data_set])


def _melt_measures(frames: list[pd.DataFrame], metrics: Collection[str]) -> pd.DataFrame:
    keys = [key for key in VALUE_KEYS if key != "metric"]
    wide = pd.concat(frames) if frames else pd.DataFrame()
    values = wide.reindex(columns=[*keys, *metrics]).melt(keys, var_name="metric").dropna(subset="value")
    return values.astype({"value": float}).drop_duplicates(VALUE_KEYS)


def _load_tree_comparison(results: Results, experiments: Collection[str], metrics: Collection[str]) -> pd.DataFrame:
    """Measure our HE-LOO trees and the authors' on the texts that both have.

    A setting with under `MIN_TEXT_COUNT` such texts is omitted if another setting has that many.
    """
    frames = []
    settings = results.settings
    for data, network, _ in iterate_settings(
        settings[settings["experiment"].isin(experiments) & settings["has_explanations"]]
    ):
        trees = compare_with_published_trees(data, network, results=results).assign(data=data, network=network)
        trees["first_merge_chance"] = 2 / (trees["word_count"] * (trees["word_count"] - 1))
        published = trees[["data", "network", "example"]].assign(
            best_word_score=trees["published_best_word_score"], best_group_score=trees["published_best_group_score"]
        )
        for method, frame in (("he-loo", trees), (_AUTHORS, published)):
            frame["best_word_is_decisive"] = frame["best_word_score"] > _DECISIVE_SCORE
            frame["best_word_is_moderate"] = frame["best_word_score"].between(_MODERATE_SCORE, _DECISIVE_SCORE)
            frames.append(frame.assign(method=method))
    return _melt_measures([frame for frame in frames if len(frame) >= MIN_TEXT_COUNT] or frames, metrics)


def _find_best_node_score(tree: pd.Series, percent: int, round_up: bool) -> float:
    """Return the highest score among the words, and the groups of at most k words."""
    k = compute_word_count(percent, len(tree["word_scores"]), round_up=round_up)
    group_scores = [score for group, score in zip(tree["group_positions"], tree["group_scores"]) if len(group) <= k]
    return max([*tree["word_scores"], *group_scores], default=math.nan)


def _load_best_nodes(results: Results, experiments: Collection[str], metrics: Collection[str]) -> pd.DataFrame:
    frames = []
    for data in results.settings.loc[results.settings["experiment"].isin(experiments), "data"].unique():
        trees = read_published_trees(data).assign(data=data, network="bert-base", method=_AUTHORS)
        for metric, (percent, round_up) in _BEST_NODE_METRICS.items():
            trees[metric] = [_find_best_node_score(tree, percent, round_up) for _, tree in trees.iterrows()]
        frames.append(trees)
    return _melt_measures(frames, metrics)


def _define_claim(text: str, method: str, *baselines: str) -> Claim:
    control = ("loo", "random") if (method, *baselines) == POSITIVE_CONTROL else POSITIVE_CONTROL
    return Claim(text=text, metrics=(*_MEANS, _DELETION_MEAN), method=method, baselines=baselines, control=control)


def _define_table_1_layout(metrics: tuple[str, ...], qualifier: str) -> Layout:
    return Layout(
        rows=("method",),
        columns=("data", "metric"),
        metrics=dict(zip(metrics, _AOPC_LABELS)),
        model_groups=_MODEL_GROUPS,
        qualifier=qualifier,
        has_average=True,
    )


_DIFFERENCE_LAYOUTS = tuple(
    Layout(
        rows=("method",),
        columns=("data", "network"),
        metrics={metric: "mean AOPC"},
        model_groups={"": _NETWORKS},
        qualifier=f"Mean AOPC, with {get_metric_info(metric).qualifier}",
        has_intervals=True,
    )
    for metric in _MEANS
)

TABLES = {
    "ju-table-1": TableSpec(
        title="Ju et al., Table 1: AOPC",
        caption="AOPC is the decrease in the predicted class's probability when the top k% of the words are padded "
        "or deleted. Higher is better. As in the paper, LIME's run and HE-LIME's layer are chosen on the metric.",
        experiments=_TABLE_1_EXPERIMENTS,
        metrics=_METRICS,
        methods=("loo", "l-shapley", "lime (paper)", "acd", "hedge", "he-loo", "he-lime (paper)"),
        extra_methods=("lime", "he-lime", "c-shapley", *_HEDGE_VERSIONS[1:], "shap", "he-fast", "random"),
        source="table 1",
        layouts=(
            _define_table_1_layout(AOPC_CEIL_METRICS, "k rounded up"),
            _define_table_1_layout(AOPC_METRICS, "k rounded to the nearest word"),
        ),
        claims=(
            _define_claim("HE-LOO beats LOO", "he-loo", "loo"),
            _define_claim("HE-LIME beats LIME", "he-lime (paper)", *_LIME_VERSIONS),
            _define_claim("HE-LOO beats HEDGE", "he-loo", *_HEDGE_VERSIONS),
            _define_claim("HE-LOO beats ACD", "he-loo", "acd"),
        ),
        load=_load_comparable_samples,
        plot=partial(charts.plot_by_method, extra_methods=_HEDGE_VERSIONS, networks=_NETWORKS),
    ),
    "ju-figure-5": TableSpec(
        title="Ju et al., Figure 5: the merge rule",
        caption="Each tree is scored by LOO, and merges a random pair of groups, the adjacent pair that interacts "
        "most, or any pair that interacts most. Values are paired differences in AOPC from flat LOO.",
        experiments=_MODEL_EXPERIMENTS,
        metrics=_METRICS,
        methods=_MERGE_RULES,
        baselines=dict.fromkeys(_MERGE_RULES, "loo"),
        baseline_name="LOO",
        source="table 1",
        claims=(
            _define_claim("Merging any groups beats merging adjacent ones", "he-loo", "he-adjacent"),
            _define_claim("Adjacent merging beats random merging", "he-adjacent", "he-random"),
            _define_claim("Adjacent merging beats flat LOO", "he-adjacent", "loo"),
        ),
        load=_load_comparable_samples,
        plot=partial(charts.plot_by_method, networks=(*_NETWORKS, "bert-base-uncased")),
    ),
    "ju-he-loo-gap": TableSpec(
        title="The trees' advantage over LOO, under other choices of ours",
        caption="Paired differences from LOO, under each of our choices that has been run. Unmarked rows follow "
        "the paper's Algorithm 2. 'New words' counts against k only those of a group's words that are not yet "
        "selected. 'Best layer' chooses a layer on the metric for each text, as the paper does for HE-LIME.",
        experiments=(*_MODEL_EXPERIMENTS, "he-loo-gap"),
        metrics=_MEANS,
        methods=(*_SELECTION_RULE_METHODS, *_RETIRED_GAP_BASELINES),
        labels={"he-loo (float32, k rounded up)": "HE-LOO (float32, k rounded up)"},
        baselines=dict.fromkeys(_SELECTION_RULE_METHODS, "loo") | _RETIRED_GAP_BASELINES,
        baseline_name="LOO",
        source="table 1",
        layouts=_DIFFERENCE_LAYOUTS,
        load=_load_comparable_samples,
        plot=partial(charts.plot_by_method, networks=_NETWORKS),
    ),
    "ju-protocol": TableSpec(
        title="What choosing on the metric adds to one run of LIME",
        caption="Values are paired differences from one run of LIME. The paper reports the best of ten runs or "
        "layers, and does not say whether it chooses for each text or once per data set. Plain HE-LIME is hexp's "
        "default, which reuses samples between layers and does not see the metric. Its first layer is plain LIME.",
        experiments=(*_TABLE_1_EXPERIMENTS, "fresh-samples"),
        metrics=_MEANS,
        methods=_PROTOCOL_METHODS,
        labels={
            "he-lime (fresh)": "HE-LIME, new samples at each layer",
            "lime (paper, per data set)": "LIME, best of ten per data set",
            "he-lime (paper, per data set)": "HE-LIME, best layer per data set",
        },
        baselines=dict.fromkeys(_PROTOCOL_METHODS, "lime"),
        baseline_name="plain LIME",
        layouts=_DIFFERENCE_LAYOUTS,
        load=_load_protocols,
        plot=partial(charts.plot_by_method, networks=_NETWORKS),
    ),
    "ju-released-code": TableSpec(
        title="HE-LIME in the authors' code and in their paper",
        caption="The authors' released code differs from their paper in how it samples, fits and measures an "
        "interaction. This is the paired difference of our implementation of the code from that of the paper. Each "
        "takes the best of ten layers.",
        experiments=("sst2", "he-lime-released"),
        metrics=_MEANS,
        methods=(_RELEASED_HE_LIME,),
        baselines={_RELEASED_HE_LIME: "he-lime (paper)"},
        layouts=_DIFFERENCE_LAYOUTS,
        claims=(_define_claim("HE-LIME, as in the authors' code, beats LIME", _RELEASED_HE_LIME, *_LIME_VERSIONS),),
        load=_load_comparable_samples,
    ),
    "ju-accuracy": TableSpec(
        title="Ju et al., section 3.1: accuracy",
        caption="The accuracy of each classifier on the validation split. The paper's are both BERT-base.",
        experiments=_MODEL_EXPERIMENTS,
        metrics=("accuracy",),
        methods=("plain",),
        labels={"plain": "accuracy"},
        source="section 3.1",
        layouts=(
            Layout(
                rows=("data", "network"),
                columns=("metric",),
                metrics={"accuracy": "accuracy"},
                model_groups={"": (*_NETWORKS, "bert-base-uncased")},
                has_intervals=True,
            ),
        ),
        plot=charts.plot_by_setting,
    ),
    "ju-confidence": TableSpec(
        title="The confidence of our models and of the authors'",
        caption="The fraction of texts in which padding the best single word lowers the prediction's probability p "
        "by a given amount. A saturated model has few texts in between. The authors' scores were read from the "
        "pictures that they released, and each pair of rows has the same texts.",
        experiments=_MODEL_EXPERIMENTS,
        metrics=("best_word_is_decisive", "best_word_is_moderate"),
        methods=tuple(_TREE_LABELS),
        labels={"he-loo": "our model", _AUTHORS: "the authors' BERT-base"},
        layouts=(
            Layout(
                rows=("data", "network", "method"),
                columns=("metric",),
                metrics={"best_word_is_decisive": "by over 0.9", "best_word_is_moderate": "by 0.1 to 0.9"},
                model_groups={"": _NETWORKS},
                has_intervals=True,
            ),
        ),
        load=_load_tree_comparison,
    ),
    "ju-trees": TableSpec(
        title="Our HE-LOO trees beside the authors' own",
        caption="The highest score of a word and of a group, on the same texts, and how often the first merge joins "
        "the same two words. The authors' trees come from their BERT-base, and were read from their pictures to "
        "about 0.01.",
        experiments=_MODEL_EXPERIMENTS,
        metrics=("best_word_score", "best_group_score", "first_merge_agrees", "first_merge_chance"),
        methods=tuple(_TREE_LABELS),
        labels=_TREE_LABELS,
        load=_load_tree_comparison,
        plot=partial(charts.plot_distributions, metrics=("best_word_score", "best_group_score")),
    ),
    "ju-rounding": TableSpec(
        title="How the authors round k",
        caption="The score of the best group of at most k words in the authors' own HE-LOO trees. It approximates "
        "their AOPC under padding, which is the published value here. The paper does not say how it rounds k.",
        experiments=_MODEL_EXPERIMENTS,
        metrics=tuple(_BEST_NODE_METRICS),
        methods=(_AUTHORS,),
        labels=_TREE_LABELS,
        source="table 1",
        load=_load_best_nodes,
    ),
}
