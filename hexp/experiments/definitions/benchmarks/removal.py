"""HE-fast on the papers' metrics with the public checkpoints, on short texts and on long reviews."""

from collections.abc import Iterator, Sequence
from copy import replace

from hexp.experiments.definitions import ju2023
from hexp.experiments.definitions.benchmarks.common import SIZES, Sizes, specify_on_budget, specify_plain, use_bfloat16
from hexp.experiments.specs import (
    AOPC_METRICS,
    DISTILBERT,
    ERASER_PERCENTAGES,
    HOLD_OUT_METRICS,
    ExperimentSpec,
    MethodSpec,
    SampleSpec,
    SettingSpec,
    derive_variant,
    get_dataset,
    specify_method,
)
from hexp.methods.he_fast.explainer import MAX_DEFAULT_CALLS

_PRECISION_TEXT_COUNT = 100


def specify_removal_setting(
    experiment: str, data: str, preset: str, sizes: Sizes, text_count: int, methods: Sequence[MethodSpec]
) -> SettingSpec:
    """Return Ju et al.'s setting, on the first `text_count` rows of each split."""
    setting = ju2023.specify_setting(experiment, data, preset, sizes.table_sizes, methods)
    sample = replace(setting.sample, order="file", population=None)
    return replace(setting, sample=sample, text_count=text_count * len(sample.splits))


def _specify_removal_baselines(metrics: Sequence[str]) -> list[MethodSpec]:
    return [*specify_plain(["loo", "he-loo"], metrics), specify_on_budget("shap", metrics)]


def _specify_precision_methods(sizes: Sizes) -> list[MethodSpec]:
    """Return the rest of Table 1, which runs here only to be compared between precisions. LIME samples are reused."""
    omitted_keys = ("he-loo", "shap", "hedge (by padding)", "lime (paper)")
    methods = []
    for spec in [*ju2023.specify_hierarchies(), *ju2023.specify_costly_methods(sizes.table_sizes.lime_samples)]:
        if spec.method == "he-lime":
            spec = replace(spec, options={**spec.options, "resample": False})
        if spec.key not in omitted_keys:
            max_texts = sizes.scale_count(_PRECISION_TEXT_COUNT)
            methods.append(replace(spec, metrics=AOPC_METRICS, max_texts=max_texts, store_explanations=False))
    return methods


def _build_removal(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    metrics = (*AOPC_METRICS, *HOLD_OUT_METRICS)
    he_fast = specify_plain(["he-fast"], metrics)
    baselines = _specify_removal_baselines(metrics)
    for data, rows_per_split, others in (
        ("sst2", 300, baselines + _specify_precision_methods(sizes)),
        ("mnli", 50, baselines),
    ):
        methods = [*he_fast, *use_bfloat16(others)]
        yield specify_removal_setting("removal", data, preset, sizes, sizes.scale_count(rows_per_split), methods)


def _build_precision(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    methods = _specify_removal_baselines(AOPC_METRICS) + _specify_precision_methods(sizes)
    methods = [derive_variant(spec, "float32") for spec in methods]
    text_count = sizes.scale_count(_PRECISION_TEXT_COUNT)
    yield specify_removal_setting("precision", "sst2", preset, sizes, text_count, methods)


def _build_long_texts(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    """The reviews are short enough for DistilBERT to read nearly all of them whole."""
    percentages = ERASER_PERCENTAGES["long texts"]
    metrics = [*AOPC_METRICS, f"comprehensiveness_del_{percentages}", f"sufficiency_del_{percentages}"]
    options = {"budget": min(MAX_DEFAULT_CALLS, sizes.review_words), "mask": "del"}
    methods = [specify_method("he-fast", metrics, **options), *specify_plain(["shap"], metrics, **options)]
    word_range = (sizes.review_words, sizes.review_words * 11 // 10)
    sample = SampleSpec(get_dataset("imdb", preset), ("test",), word_range=word_range)
    yield SettingSpec("long-texts", DISTILBERT, sample, sizes.scale_count(80), methods)


EXPERIMENTS = [
    ExperimentSpec("removal", "HE-fast on Ju et al.'s metrics and on held-out ones", _build_removal, SIZES),
    ExperimentSpec("precision", "The same methods, searching in float32", _build_precision, SIZES),
    ExperimentSpec("long-texts", "Long reviews in 300 calls", _build_long_texts, SIZES),
]
