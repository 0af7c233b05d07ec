"""Babiker et al. 2023: are explanations read from the embeddings more faithful than post-hoc ones, at no cost?"""

from __future__ import annotations  # `inspect.signature` would evaluate the names imported for type checking.

import inspect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hexp.experiments.result_store import get_model_directory
from hexp.experiments.specs import (
    ERASER_METRICS,
    ERASER_PERCENTAGES,
    HEDGE_TRANSFORMER_MASK,
    SMALL_NETWORKS,
    ExperimentSpec,
    MethodSpec,
    ModelSpec,
    SampleSpec,
    SettingSpec,
    derive_variant,
    get_dataset,
    get_preset,
    repeat_over_seeds,
    specify_method,
)
from hexp.explanation import Explanation, Group
from hexp.methods import registry
from hexp.methods.attribution import Attribution, make_singletons, make_span
from hexp.metrics.faithfulness import Metric, compute_group_cohesion
from hexp.models.classifier import Classifier, UnseenWords
from hexp.runs import explain_many
from hexp.scoring import Scorer
from hexp.text import Text

if TYPE_CHECKING:
    from distributed import Client

DISTILROBERTA_MODEL = "distilbert/distilroberta-base"
DATASETS = ("imdb", "yelp_polarity", "ag_news")
POST_HOC_METHODS = ("l-shapley", "c-shapley", "integrated-gradients", "lime")
"""The paper's baselines. It runs only the two Shapley methods on RoBERTa and on NLI."""
LOG_ODDS_METRICS = tuple(f"log_odds_zero_{word_count}w" for word_count in (1, 2, 3, 5, 8))
COHESION_SPAN_LENGTHS = (2, 3, 5)

PAPER_RECIPE = {
    "sffa_target": "predicted",
    "warmup_steps": 0,
    "patience": 20,
    "batch_size": 512,
    "learning_rate": 1e-4,
    "embedding_rate": 1e-4,
    "schedule": "constant",
}
"""How the paper trains its small networks, for up to `Sizes.paper_epochs` epochs."""

_INPUT_OPTIONS: dict[str, dict[str, Any]] = {
    "imdb": {"max_words": 50, "keep": "last", "vocabulary": 10_000},
    "yelp_polarity": {"max_words": 50, "vocabulary": 10_000},
    "ag_news": {"max_words": 20, "vocabulary": 59_706},
}
"""The input lengths and vocabularies that the paper's parameter counts and its authors' earlier code imply."""
_MODEL_NAMES = {
    "cnn": "CNN",
    "attbilstm": "AttBiLSTM",
    "decomposable-attention": "decomposable attention",
    "distilroberta-base": "DistilRoBERTa",
}
_SHAPLEY_METHODS = POST_HOC_METHODS[:2]
_EXTRA_METHODS = ("loo", "random")
_ABLATION_DATASETS = ("ag_news", "imdb")
_WARMUP_STEPS = 120
_LOW_EMBEDDING_RATE = 1e-3
_VARIANCE_SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Sizes:
    """How a preset trains the paper's networks, and how many test texts it uses. None means all of them.

    Attributes:
        text_count: Texts for word scores. `cohesion_count` is a prefix of them, and `ablation_count` replaces it
            in the ablations.
        encoder_counts: DistilRoBERTa's `text_count` and `cohesion_count`, for each data set that it is trained on.
        seeds: Sampling seeds of the stochastic methods.
        training_rows: The size of the training sample of each data set that is not used whole.
        network_options: Options of `hexp.train` for the small networks; `encoder_options` are DistilRoBERTa's.
    """

    encoder_counts: Mapping[str, tuple[int | None, int | None]]
    network_options: Mapping[str, Any]
    encoder_options: Mapping[str, Any]
    text_count: int | None = None
    cohesion_count: int | None = None
    ablation_count: int | None = None
    accuracy_count: int | None = None
    encoder_accuracy_count: int | None = None
    lime_samples: int = 2000
    seeds: tuple[int, ...] = (0,)
    training_seeds: tuple[int, ...] = (0,)
    lambda_seeds: tuple[int, ...] = (0, 1)
    lambdas: tuple[float, ...] = (1e-6, 6e-4, 0.1, 0.8, 10, 100, 1e4)
    training_rows: Mapping[str, int] = field(default_factory=dict)
    encoder_training_rows: int | None = None
    encoder: str = DISTILROBERTA_MODEL
    paper_epochs: int = 800


SIZES = {
    "quick": Sizes(
        encoder_counts={"ag_news": (2, 1)},
        network_options={"epochs": 2, "width": 64, "max_words": 20, "batch_size": 32, "learning_rate": 3e-3},
        encoder_options={"epochs": 1, "max_words": 8},
        text_count=8,
        cohesion_count=4,
        ablation_count=8,
        accuracy_count=400,
        encoder_accuracy_count=40,
        lime_samples=200,
        lambda_seeds=(0,),
        lambdas=(1e-6, 6e-4, 0.8),
        training_rows=dict.fromkeys((*DATASETS, "snli"), 4000),
        encoder_training_rows=72,
        paper_epochs=3,
    ),
    "standard": Sizes(
        encoder_counts=dict.fromkeys(DATASETS, (100, 30)),
        network_options={"warmup_steps": 0},
        encoder_options={"epochs": 1},
        text_count=500,
        cohesion_count=200,
        ablation_count=300,
        accuracy_count=10_000,
        encoder_accuracy_count=4000,
        encoder_training_rows=20_000,
    ),
    "paper": Sizes(
        encoder_counts=dict.fromkeys(DATASETS, (None, None)),
        network_options={**PAPER_RECIPE, "epochs": 800},
        encoder_options={"epochs": 2, "sffa_target": "predicted", "batch_size": 32},
        seeds=(0, 1, 2),
        training_seeds=(0, 1),
        training_rows={"yelp_polarity": 110_400},
    ),
}


def specify_model(network: str, data: str, preset: str, sizes: Sizes, **options: Any) -> ModelSpec:
    """Return `network` with the preset's recipe for `data`. `options` override that recipe."""
    training_rows = sizes.training_rows.get(data)
    recipe = sizes.network_options
    if network not in SMALL_NETWORKS:
        training_rows = sizes.encoder_training_rows or training_rows
        recipe = sizes.encoder_options
    key = network.rpartition("/")[2]
    return ModelSpec(
        key=key,
        display_name=_MODEL_NAMES.get(key, key),
        source=network,
        training_data=get_dataset(data, preset),
        training_rows=training_rows,
        options={**_INPUT_OPTIONS.get(data, {}), **recipe, **options},
    )


def trained_model(network: str, data: str, preset: str | None = None, **options: Any) -> Classifier:
    """Train the experiments' model for a data set, or load it if an earlier call saved it.

    Args:
        network: As in `hexp.train`.
        data: A name that `load_data` takes.
        preset: Decides the recipe. By default ``HEXP_PRESET``, or else ``quick``.
        **options: Options of `hexp.train`, such as `sffa` and `seed`.

    Raises:
        InputError: If the data set is unavailable, or an option is invalid.
    """
    preset = get_preset(preset)
    return specify_model(network, data, preset, SIZES[preset], **options).load(preset, get_model_directory())


def study_explanations(texts: int = 100, preset: str | None = None, client: Client | None = None) -> list[Explanation]:
    """Compute the explanations for the paper's human study: SFFA's and HEDGE's, on the attention BiLSTM.

    Args:
        texts: The number of test reviews, half from IMDB and half from Yelp.
        preset: Decides how the models are trained.
        client: A Dask client to explain on.

    Returns:
        Two explanations of each review, next to each other.
    """
    preset = get_preset(preset)
    explanations_by_text: dict[Text, list[Explanation]] = {}
    for data, count in (("imdb", texts // 2), ("yelp_polarity", texts - texts // 2)):
        model = trained_model("attbilstm", data, preset, sffa=True, seed=0)
        # One generated corpus replaces both data sets, so the second must skip the texts of the first.
        candidates = get_dataset(data, preset).load("test").sample(texts).texts
        new_texts = [text for text in candidates if text not in explanations_by_text][:count]
        with warnings.catch_warnings(action="ignore", category=UnseenWords):
            runs = explain_many(model, new_texts, ["sffa", "hedge"], client=client)
        for run in runs.values():
            for explanation in run:
                explanations_by_text.setdefault(explanation.text, []).append(explanation)
    return [explanation for explanations in explanations_by_text.values() for explanation in explanations]


def _specify_absolute(spec: MethodSpec) -> MethodSpec:
    """Rank words as the lime library lists them, so that words which oppose the class are removed too."""
    method = registry.MethodSpec.resolve(spec.method)

    def explain(scorer: Scorer, rng: np.random.Generator, **options: Any) -> Attribution:
        return Attribution(np.abs(method.function(scorer, rng, **options).word_scores))

    explain.__signature__ = inspect.signature(method.function)  # type: ignore[attr-defined]  # It lists the options.
    return derive_variant(spec, "absolute", method=replace(method, function=explain), store_explanations=False)


def _explain_as_one_span(scorer: Scorer, rng: np.random.Generator) -> Attribution:
    """The only span is the whole text, so its cohesion is the cost of shuffling every word."""
    groups = (
        [Group(make_span(0, scorer.word_count), 0.0, make_singletons(scorer.word_count))]
        if scorer.word_count > 1
        else []
    )
    return Attribution(np.zeros(scorer.word_count), groups)


def _get_span_length(explanation: Explanation, scorer: Scorer) -> float:
    """Count the words in the span that the metric ``cohesion`` scatters."""
    group = explanation.strongest()
    return math.nan if group is None else len(group.positions)


def _compute_cohesion_at_length(length: int, explanation: Explanation, scorer: Scorer) -> float:
    """Compute the cohesion of the best span of exactly `length` words. It is NaN if the tree has none."""
    group = explanation.strongest(min_words=length, max_words=length)
    return math.nan if group is None else compute_group_cohesion(explanation, scorer, group.positions)


SPAN_METRICS = (
    Metric.from_function("span_length", _get_span_length),
    *(
        Metric.from_function(f"cohesion_{length}_words", partial(_compute_cohesion_at_length, length))
        for length in COHESION_SPAN_LENGTHS
    ),
)


def _specify_word_methods(data: str, sizes: Sizes, keys: Sequence[str], **hedge_options: str) -> list[MethodSpec]:
    """Return the methods with these `keys`, evaluated on their word scores."""
    # The paper gives no percentages for SNLI, which takes those of the longer texts.
    percentages = ERASER_PERCENTAGES["short texts" if data == "ag_news" else "long texts"]
    eraser_metrics = [f"{metric}_{percentages}" for metric in ERASER_METRICS]
    metrics = (*eraser_metrics, *LOG_ODDS_METRICS, "log_ratio_pad_20", "aopc_del_20", "degradation")
    sffa = specify_method("sffa", metrics, tree=False)
    baselines = [
        *(specify_method(name, metrics) for name in (*_SHAPLEY_METHODS, "integrated-gradients")),
        specify_method("lime", metrics, samples=sizes.lime_samples),
        specify_method("hedge", metrics, tree=False, **hedge_options),
    ]
    specs = [
        sffa,
        derive_variant(sffa, "centred", store_explanations=False),
        derive_variant(sffa, "uncentred", options={"tree": False, "centre": False}, store_explanations=False),
        *baselines,
        *map(_specify_absolute, baselines),
        specify_method("loo", metrics),
        replace(specify_method("random", metrics), store_explanations=False),
    ]
    spec_by_key = {spec.key: spec for spec in specs}
    return repeat_over_seeds([spec_by_key[key] for key in keys], sizes.seeds)


def _specify_tree_methods(
    count: int | None, span_metrics: Sequence[Metric] = (), **hedge_options: str
) -> list[MethodSpec]:
    """Return SFFA's and HEDGE's trees, and the whole text as a reference, evaluated on cohesion."""
    metrics: list[str | Metric] = ["cohesion", *span_metrics]
    whole_text = registry.MethodSpec("whole text", _explain_as_one_span)
    return [
        MethodSpec("sffa (tree)", "SFFA", "sffa", metrics, max_texts=count),
        MethodSpec("hedge (tree)", "HEDGE", "hedge", metrics, hedge_options, max_texts=count),
        MethodSpec("whole text", "whole text", whole_text, ("cohesion",), max_texts=count, store_explanations=False),
    ]


def _add_sffa_options(methods: Sequence[MethodSpec], **options: bool) -> list[MethodSpec]:
    return [replace(spec, options={**spec.options, **options}) if spec.method == "sffa" else spec for spec in methods]


def _omit_explanations(methods: Sequence[MethodSpec]) -> list[MethodSpec]:
    return [replace(spec, store_explanations=False) for spec in methods]


def _specify_setting(experiment: str, model: ModelSpec, sizes: Sizes, methods: Sequence[MethodSpec]) -> SettingSpec:
    assert model.training_data is not None
    sample = SampleSpec(model.training_data, ("test",))
    return SettingSpec(
        experiment, model, sample, sizes.text_count, methods, variant="sffa", accuracy_count=sizes.accuracy_count
    )


def _pair_with_control(setting: SettingSpec) -> list[SettingSpec]:
    """Return `setting`, and its control: the same network without the loss term, scored by its first method."""
    model = replace(setting.model, options={**setting.model.options, "sffa": False})
    methods = _omit_explanations(_add_sffa_options(setting.methods[:1], force=True))
    return [setting, replace(setting, model=model, methods=methods, variant="plain")]


def _build_paper_recipe(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    absolute_keys = [f"{name} (absolute)" for name in ("lime", "l-shapley", "integrated-gradients", "hedge")]
    keys = ["sffa", *POST_HOC_METHODS, "hedge", *absolute_keys, *_EXTRA_METHODS]
    for network in ("cnn", "attbilstm"):
        for data in DATASETS:
            methods = _specify_word_methods(data, sizes, keys) + _specify_tree_methods(
                sizes.cohesion_count, SPAN_METRICS
            )
            methods = _add_sffa_options(methods, centre=False) + _specify_word_methods(data, sizes, ["sffa (centred)"])
            for seed in sizes.training_seeds:
                options = {"sffa": True, "seed": seed, **PAPER_RECIPE, "epochs": sizes.paper_epochs}
                model = specify_model(network, data, preset, sizes, **options)
                model = replace(model, key=f"{network}-paper", display_name=f"{model.display_name} (paper's recipe)")
                yield from _pair_with_control(_specify_setting("paper-recipe", model, sizes, methods))


def _build_small_network(network: str, preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    keys = ["sffa", *POST_HOC_METHODS, "lime (absolute)", "sffa (uncentred)", *_EXTRA_METHODS, "hedge"]
    for data in DATASETS:
        methods = _specify_word_methods(data, sizes, keys) + _specify_tree_methods(sizes.cohesion_count)
        for seed in sizes.training_seeds:
            model = specify_model(network, data, preset, sizes, sffa=True, seed=seed)
            yield from _pair_with_control(_specify_setting(network, model, sizes, _omit_explanations(methods)))


def _build_snli(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    methods = _specify_word_methods("snli", sizes, ["sffa", "sffa (uncentred)", *_SHAPLEY_METHODS, *_EXTRA_METHODS])
    for seed in sizes.training_seeds:
        model = specify_model("decomposable-attention", "snli", preset, sizes, sffa=True, seed=seed)
        yield from _pair_with_control(_specify_setting("snli", model, sizes, methods))


def _build_roberta(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    keys = ["sffa", *_SHAPLEY_METHODS, "l-shapley (absolute)", *_EXTRA_METHODS, "hedge"]
    for data, (text_count, cohesion_count) in sizes.encoder_counts.items():
        methods = _specify_word_methods(data, sizes, keys, mask=HEDGE_TRANSFORMER_MASK)
        methods += _specify_tree_methods(cohesion_count, mask=HEDGE_TRANSFORMER_MASK)
        methods = [replace(spec, search_in_bfloat16=preset == "standard") for spec in methods]
        encoder_sizes = replace(sizes, text_count=text_count, accuracy_count=sizes.encoder_accuracy_count)
        for seed in sizes.training_seeds:
            model = specify_model(sizes.encoder, data, preset, sizes, sffa=True, seed=seed)
            yield from _pair_with_control(_specify_setting("roberta", model, encoder_sizes, methods))


def _build_training_seeds(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    methods = _specify_word_methods("imdb", sizes, ["sffa", *POST_HOC_METHODS, "loo", "hedge"])
    methods = _omit_explanations(methods + _specify_tree_methods(sizes.cohesion_count, SPAN_METRICS))
    for seed in _VARIANCE_SEEDS:
        model = specify_model("cnn", "imdb", preset, sizes, sffa=True, seed=seed)
        setting = _specify_setting("training-seeds", model, sizes, methods)
        yield from _pair_with_control(replace(setting, text_count=sizes.ablation_count))


def _build_ablation(
    experiment: str, preset: str, sizes: Sizes, variants: Mapping[str, Mapping[str, Any]], keys: Sequence[str]
) -> Iterator[SettingSpec]:
    """Yield a CNN for each variant's training options, evaluated with the methods in `keys`."""
    for data in _ABLATION_DATASETS:
        methods = _omit_explanations(_specify_word_methods(data, sizes, keys))
        for variant, options in variants.items():
            for seed in sizes.training_seeds:
                model = specify_model("cnn", data, preset, sizes, sffa=True, seed=seed, **options)
                setting = _specify_setting(experiment, model, sizes, methods)
                yield replace(setting, variant=variant, text_count=sizes.ablation_count)


def _build_lambda_sweep(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    """LOO is the control: a more confident model raises every method's score, and not only SFFA's."""
    variants = {f"{lam:g}": {"lam": lam} for lam in sizes.lambdas}
    sizes = replace(sizes, training_seeds=sizes.lambda_seeds)
    return _build_ablation("lambda", preset, sizes, variants, keys=["sffa", "loo"])


def _build_loss_target(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    variants = {
        f"{target}{suffix}": {"sffa_target": target, "warmup_steps": warmup_steps}
        for target in ("gold", "predicted")
        for suffix, warmup_steps in (("", 0), (" after warm-up", _WARMUP_STEPS))
    }
    keys = ["sffa"] if preset == "quick" else ["sffa", *POST_HOC_METHODS]
    return _build_ablation("loss-target", preset, sizes, variants, keys)


def _build_embedding_rate(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    """A third model for the first data set of ``roberta``, with a tenth of the default embedding learning rate."""
    data, (text_count, _) = next(iter(sizes.encoder_counts.items()))
    sizes = replace(sizes, text_count=text_count, accuracy_count=sizes.encoder_accuracy_count)
    for seed in sizes.training_seeds:
        options = {"sffa": True, "seed": seed, "embedding_rate": _LOW_EMBEDDING_RATE}
        model = specify_model(sizes.encoder, data, preset, sizes, **options)
        setting = _specify_setting("embedding-rate", model, sizes, _specify_word_methods(data, sizes, ["sffa"]))
        yield replace(setting, variant=f"sffa (embedding rate {_LOW_EMBEDDING_RATE})")


EXPERIMENTS = [
    ExperimentSpec("paper-recipe", "Tables 2 to 4: both networks, trained as published", _build_paper_recipe, SIZES),
    ExperimentSpec("cnn", "The CNN, trained by our faster recipe", partial(_build_small_network, "cnn"), SIZES),
    ExperimentSpec("attbilstm", "The BiLSTM, likewise", partial(_build_small_network, "attbilstm"), SIZES),
    ExperimentSpec("snli", "Table 9: decomposable attention on SNLI", _build_snli, SIZES),
    ExperimentSpec("roberta", "Tables 6 to 8: DistilRoBERTa", _build_roberta, SIZES),
    ExperimentSpec("training-seeds", "The variation between training seeds of one CNN", _build_training_seeds, SIZES),
    ExperimentSpec("lambda", "Figure 3: the weight of the loss term", _build_lambda_sweep, SIZES),
    ExperimentSpec("loss-target", "The class that the loss term pulls toward", _build_loss_target, SIZES),
    ExperimentSpec("embedding-rate", "DistilRoBERTa's embedding learning rate", _build_embedding_rate, SIZES),
]
