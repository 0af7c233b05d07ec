"""Ju et al. 2023: does a hierarchy select better words than its flat method, and does the merge rule matter?"""

from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial

import numpy as np

from hexp.experiments.specs import (
    AOPC_CEIL_METRICS,
    AOPC_METRICS,
    BERT_MODEL,
    DISTILBERT,
    HEDGE_TRANSFORMER_MASK,
    HOLD_OUT_METRICS,
    MINILM,
    ExperimentSpec,
    MethodSpec,
    ModelSpec,
    SampleSpec,
    SettingSpec,
    derive_variant,
    get_dataset,
    repeat_over_seeds,
    specify_method,
)
from hexp.explanation import Explanation, Positions, rank_groups
from hexp.methods import registry
from hexp.methods.attribution import Attribution, make_singletons
from hexp.methods.registry import METHODS, RELEASED_HE_LIME
from hexp.metrics.faithfulness import Metric, compute_word_count
from hexp.scoring import Scorer

MNLI_SPLITS = ("validation_matched", "validation_mismatched")
MNLI_ROWS_PER_SPLIT = 500
"""Section 3.1: the paper evaluates the first 500 pairs of each validation split."""
LIME_RUN_COUNT = 10
"""Appendix C: LIME gets the best of ten runs, to match the best of HE-LIME's ten layers."""

_BOTH_ROUNDINGS = (*AOPC_METRICS, *AOPC_CEIL_METRICS)
_ALL_METRICS = (*_BOTH_ROUNDINGS, *HOLD_OUT_METRICS)


@dataclass(frozen=True)
class Sizes:
    """How much of Table 1 a preset computes on one model. A count of None means every text.

    Attributes:
        text_count: Texts for LOO, HE-LOO and its ablations, HE-fast and random scores.
        costly_text_count: Texts for the other methods: a prefix of the same sample.
        seeds: Sampling seeds of the stochastic methods.
    """

    text_count: int | None = None
    costly_text_count: int | None = None
    accuracy_count: int | None = None
    lime_samples: int = 2000
    seeds: tuple[int, ...] = (0,)
    word_range: tuple[int, int] | None = None
    search_in_bfloat16: bool = True


QUICK_SIZES = Sizes(text_count=4, accuracy_count=40, lime_samples=60, word_range=(7, 8), search_in_bfloat16=False)
_PAPER_SIZES = Sizes(seeds=(0, 1, 2), search_in_bfloat16=False)
_SST2_SIZES = {"quick": QUICK_SIZES, "standard": Sizes(costly_text_count=150), "paper": _PAPER_SIZES}
_MNLI_SIZES = {
    "quick": replace(QUICK_SIZES, text_count=2),
    "standard": Sizes(costly_text_count=50, accuracy_count=4000),
    "paper": _PAPER_SIZES,
}


def _compute_best_layer_aopc(metric: Metric, explanation: Explanation, scorer: Scorer) -> float:
    """Let each layer of the tree select its own k words, and keep the best AOPC, as the paper does for HE-LIME."""
    layered = replace(explanation, fits=tuple(explanation.levels))
    return metric.compute(layered, scorer, "paper")


def select_counting_new_words(explanation: Explanation, k: int) -> Positions:
    """Apply the paper's Algorithm 2, but count against `k` only those of a group's words that are not yet selected."""
    selected: set[int] = set()
    for positions, _ in rank_groups((node.positions, node.score) for node in explanation.nodes):
        if len(selected.union(positions)) <= k:
            selected.update(positions)
    return tuple(sorted(selected))


def _compute_new_words_aopc(metric: Metric, explanation: Explanation, scorer: Scorer) -> float:
    (percent,) = metric.ks
    k = compute_word_count(percent, scorer.word_count, round_up=metric.round_up)
    removed = scorer.to_scorer_indices(select_counting_new_words(explanation, k))
    return scorer.probability - float(scorer.score_dropped([removed], metric.mask)[0])


_SELECTION_RULES = {"best layer": _compute_best_layer_aopc, "new words": _compute_new_words_aopc}


def _specify_selection_rules(spec: MethodSpec) -> Iterator[MethodSpec]:
    """Score the same trees under other rules for selecting words."""
    for rule, function in _SELECTION_RULES.items():
        metrics = [replace(metric, function=partial(function, metric)) for metric in map(Metric.parse, _BOTH_ROUNDINGS)]
        yield derive_variant(spec, rule, metrics=metrics, store_explanations=False, explanations_from=spec.key)


def _rescore_hedge(mask: str, scorer: Scorer, rng: np.random.Generator) -> Attribution:
    """Score each span of HEDGE's tree by removing it with `mask`. Its authors score a span by keeping it alone."""
    groups = METHODS["hedge"].function(scorer, rng).groups
    nodes = [*make_singletons(scorer.word_count), *(group.positions for group in groups)]
    scores = (scorer.probability - scorer.score_dropped(nodes, mask)).tolist()
    rescored_groups = [replace(group, score=score) for group, score in zip(groups, scores[scorer.word_count :])]
    return Attribution(scores[: scorer.word_count], rescored_groups)


def specify_hierarchies() -> list[MethodSpec]:
    """Return HE-LOO and the two ablations of its merge rule (Figure 5)."""
    he_loo = specify_method("he-loo", _ALL_METRICS)
    ablations = [
        replace(he_loo, key=f"he-{merge}", display_name=f"HE-{merge}", options={"merge": merge})
        for merge in ("random", "adjacent")
    ]
    return [he_loo, *ablations]


def specify_costly_methods(lime_samples: int) -> list[MethodSpec]:
    """Return the rows of Table 1 other than LOO and HE-LOO, and our variants of them."""
    hedge = specify_method("hedge", _ALL_METRICS, mask=HEDGE_TRANSFORMER_MASK)
    hedge_variants = [
        derive_variant(
            hedge,
            qualifier,
            method=registry.MethodSpec("hedge", partial(_rescore_hedge, mask), _estimate_hedge_calls),
            required_mask=mask,
        )
        for qualifier, mask in (("by removal", "del"), ("by padding", "pad"))
    ]
    lime = specify_method("lime", _ALL_METRICS, samples=lime_samples)
    he_lime = specify_method("he-lime", _ALL_METRICS, samples=lime_samples, resample=False)
    paper_protocol = partial(derive_variant, qualifier="paper", metrics=_BOTH_ROUNDINGS, protocol="paper")
    return [
        *(specify_method(name, _ALL_METRICS) for name in ("l-shapley", "c-shapley", "shap", "acd")),
        hedge,
        *hedge_variants,
        lime,
        he_lime,
        paper_protocol(lime, display_name="LIME, best of ten", options={**lime.options, "runs": LIME_RUN_COUNT}),
        paper_protocol(he_lime, display_name="HE-LIME, best layer", options={**he_lime.options, "resample": True}),
    ]


def _estimate_hedge_calls(word_count: int) -> int:
    """Count only the calls for rescoring, since the tree's are shared with HEDGE."""
    return 2 * word_count


def specify_setting(
    experiment: str, data: str, preset: str, sizes: Sizes, methods: Sequence[MethodSpec]
) -> SettingSpec:
    """Return the paper's texts and units for `data`, with the public checkpoint for that data set."""
    dataset = get_dataset(data, preset)
    if data == "sst2":
        sample = SampleSpec(dataset, ("validation",), order="random", word_range=sizes.word_range)
        setting = SettingSpec(experiment, DISTILBERT, sample, sizes.text_count, methods, unit="glued")
    else:
        sample = SampleSpec(
            dataset, MNLI_SPLITS, order="random", population=MNLI_ROWS_PER_SPLIT, word_range=sizes.word_range
        )
        setting = SettingSpec(experiment, MINILM, sample, sizes.text_count, methods)
    return replace(setting, methods=repeat_over_seeds(methods, sizes.seeds))


def _apply_costly_sizes(spec: MethodSpec, sizes: Sizes) -> MethodSpec:
    # ACD decomposes the float32 weights in any case.
    search_in_bfloat16 = sizes.search_in_bfloat16 and spec.method != "acd"
    return replace(spec, max_texts=sizes.costly_text_count, search_in_bfloat16=search_in_bfloat16)


def _build_table_1(data: str, preset: str, sizes: Sizes) -> list[SettingSpec]:
    hierarchies = specify_hierarchies()
    methods = [
        specify_method("loo", _ALL_METRICS),
        *hierarchies,
        *(variant for spec in hierarchies for variant in _specify_selection_rules(spec)),
        replace(specify_method("random", _ALL_METRICS), store_explanations=False),
        specify_method("he-fast", _ALL_METRICS),
        *(_apply_costly_sizes(spec, sizes) for spec in specify_costly_methods(sizes.lime_samples)),
    ]
    return [replace(specify_setting(data, data, preset, sizes, methods), accuracy_count=sizes.accuracy_count)]


@dataclass(frozen=True)
class BertSizes:
    """The encoder to fine-tune, and the number of epochs on each data set."""

    table_sizes: Sizes
    epochs: dict[str, int]
    source: str = BERT_MODEL


_BERT_RECIPE = {"batch_size": 32, "learning_rate": 2e-5, "lr_warmup": 0.05, "validation": 0}
"""On SST-2's sentences for 15 epochs, this matches the published accuracy. Without validation, the last epoch stays."""
_BERT_TRAINING_DATA = {"sst2": "sst2_sentences", "mnli": "mnli"}


def _build_bert(preset: str, sizes: BertSizes) -> Iterator[SettingSpec]:
    for data, epochs in sizes.epochs.items():
        model = ModelSpec(
            key="bert-base",
            display_name="BERT-base",
            source=sizes.source,
            training_data=get_dataset(_BERT_TRAINING_DATA[data], preset),
            options={"epochs": epochs, **_BERT_RECIPE},
        )
        for setting in _build_table_1(data, preset, sizes.table_sizes):
            # A new version of HE-fast could not be run again on these weights, which are not committed.
            methods = [spec for spec in setting.methods if spec.key != "he-fast"]
            yield replace(setting, experiment="bert", model=model, methods=methods)


def _build_released_he_lime(preset: str, sizes: Sizes) -> list[SettingSpec]:
    released = MethodSpec(
        key="he-lime (released)",
        display_name="HE-LIME, authors' code",
        method=RELEASED_HE_LIME,
        metrics=_BOTH_ROUNDINGS,
        options={"samples": sizes.lime_samples},
        protocol="paper",
    )
    return [specify_setting("he-lime-released", "sst2", preset, sizes, [_apply_costly_sizes(released, sizes)])]


def _select_from_table_1(
    data: Sequence[str], method_keys: Sequence[str], preset: str, _: None
) -> Iterator[SettingSpec]:
    for name in data:
        for setting in _build_table_1(name, preset, (_SST2_SIZES if name == "sst2" else _MNLI_SIZES)[preset]):
            yield replace(
                setting, methods=[spec for spec in setting.methods if spec.key in method_keys], accuracy_count=0
            )


def _define_selection(key: str, description: str, data: Sequence[str], methods: Sequence[str]) -> ExperimentSpec[None]:
    """Define an experiment that runs some methods of ``sst2`` and ``mnli``, and saves to their files."""
    return ExperimentSpec(key, description, partial(_select_from_table_1, data, methods), dict.fromkeys(_SST2_SIZES))


EXPERIMENTS = [
    ExperimentSpec(
        "sst2",
        "Table 1 and Figure 5 on SST-2, with the public DistilBERT",
        partial(_build_table_1, "sst2"),
        _SST2_SIZES,
    ),
    ExperimentSpec(
        "mnli", "Table 1 and Figure 5 on MNLI, with the public MiniLM", partial(_build_table_1, "mnli"), _MNLI_SIZES
    ),
    ExperimentSpec(
        "bert",
        "The same with BERT-base, fine-tuned here",
        _build_bert,
        {
            "standard": BertSizes(_SST2_SIZES["standard"], epochs={"sst2": 15}),
            "paper": BertSizes(_PAPER_SIZES, epochs={"sst2": 15, "mnli": 3}),
        },
    ),
    ExperimentSpec(
        "he-lime-released", "HE-LIME as in the authors' released code", _build_released_he_lime, _SST2_SIZES
    ),
    _define_selection("best-of-ten", "Only the best of ten LIME runs", ["sst2", "mnli"], ["lime (paper)"]),
    _define_selection("fresh-samples", "Only HE-LIME with new samples at each layer", ["sst2"], ["he-lime (paper)"]),
    _define_selection("he-loo-gap", "Only LOO and HE-LOO", ["sst2"], ["loo", "he-loo"]),
]
