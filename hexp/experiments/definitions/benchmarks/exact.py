"""HE-fast against exact answers on short texts, and against other seeds and sampled answers on longer ones."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy, replace
from functools import partial
from importlib.util import find_spec
from itertools import combinations

import numpy as np
from scipy.special import comb

from hexp.errors import InputError
from hexp.experiments.definitions import ju2023
from hexp.experiments.definitions.benchmarks.common import (
    SIZES,
    Sizes,
    specify_on_budget,
    specify_plain,
    specify_proxyshap,
    specify_shapley_estimator,
    vary_budget,
)
from hexp.experiments.specs import (
    DISTILBERT,
    MINILM,
    ExperimentSpec,
    MethodSpec,
    SampleSpec,
    SettingSpec,
    get_dataset,
)
from hexp.explanation import Explanation, Positions
from hexp.methods.attribution import make_singletons
from hexp.methods.explainer import create_text_rng
from hexp.methods.he_fast import explain_he_fast
from hexp.methods.he_fast.evaluations import MaskEvaluations
from hexp.metrics.faithfulness import Metric
from hexp.metrics.plausibility import get_word_importances
from hexp.reasons import Reason
from hexp.scoring import Scorer
from hexp.text import join_segments

# Exact answers on short texts

MAX_EXACT_WORDS = 14
"""Evaluating every mask of n words takes 2 ** n calls."""


def enumerate_masks(word_count: int) -> np.ndarray:
    """Return booleans of shape (2 ** word_count, word_count). Row r keeps word i if bit i of r is set."""
    return (np.arange(2**word_count)[:, None] >> np.arange(word_count) & 1).astype(bool)


def compute_shapley_index(values: np.ndarray, words: Positions) -> float:
    """Return one word's Shapley value, or the interaction index of several. `values` follow `enumerate_masks`."""
    masks = enumerate_masks(len(values).bit_length() - 1)
    other_count = masks.shape[1] - len(words)
    kept_inside = masks[:, words].sum(axis=1)
    signs = (-1) ** (len(words) - kept_inside)
    weights = signs / (other_count + 1) / comb(other_count, masks.sum(axis=1) - kept_inside)
    return float(weights @ values)


def _use_mask_of(explanation: Explanation, scorer: Scorer) -> Scorer:
    """Return a scorer that shares the caches of a metric's `scorer`, with the mask mode of `explanation`."""
    scorer = copy(scorer)
    scorer.mask = explanation.settings["mask"]
    return scorer


def _evaluate_all_masks(explanation: Explanation, scorer: Scorer) -> MaskEvaluations:
    """Evaluate `enumerate_masks` in reverse, so the intact text is row 0. A text's methods share these calls."""
    if scorer.word_count > MAX_EXACT_WORDS:
        raise InputError(f"Exact answers are limited to {MAX_EXACT_WORDS} words, got {scorer.word_count}.")
    evaluations = MaskEvaluations(_use_mask_of(explanation, scorer))
    evaluations.evaluate(enumerate_masks(scorer.word_count)[::-1])
    return evaluations


def _compute_exact_values(explanation: Explanation, scorer: Scorer) -> np.ndarray:
    return _evaluate_all_masks(explanation, scorer).compute_values(explanation.scale or "output")[::-1]


def _match_strongest_pair(explanation: Explanation, scorer: Scorer) -> float:
    if not explanation.groups:
        return math.nan
    values = _compute_exact_values(explanation, scorer)
    pairs = [(first, second) for second in range(scorer.word_count) for first in range(second)]
    strongest_pair = max(pairs, key=lambda pair: abs(compute_shapley_index(values, pair)))
    return explanation.groups[0].positions == strongest_pair


def _correlate_with_shapley_values(explanation: Explanation, scorer: Scorer) -> float:
    values = _compute_exact_values(explanation, scorer)
    shapley_values = [compute_shapley_index(values, word) for word in make_singletons(scorer.word_count)]
    return np.corrcoef(get_word_importances(explanation), shapley_values)[0, 1]


def _match_smallest_flip(explanation: Explanation, scorer: Scorer) -> float:
    evaluations = _evaluate_all_masks(explanation, scorer)
    is_flipped = evaluations.outputs.argmax(axis=1) != evaluations.outputs[0].argmax()
    if not is_flipped.any():
        return math.nan
    min_size = int(scorer.word_count - evaluations.kept_counts[is_flipped].max())
    removed = explanation.flip.positions if explanation.flip else explanation.select(min_size)
    return len(removed) == min_size and is_flipped[evaluations.evaluate_removals([removed])[0]]


EXACT_METRICS = (
    Metric.from_function("strongest_pair", _match_strongest_pair),
    Metric.from_function("shapley_correlation", _correlate_with_shapley_values),
    Metric.from_function("smallest_flip", _match_smallest_flip),
)


_NEGLIGIBLE_SYNERGY_FRACTION = 0.15
_STRONG_SYNERGY_FRACTION = 0.75
"""A negligible interaction is under, and a strong one over, these fractions of the largest exact Shapley value."""
_SHAPLEIG_TEXT_COUNT = 6


def _list_groups(reasons: Sequence[Reason]) -> list[Reason]:
    return [reason for reason in reasons if reason.synergy]


def _compute_exact_indices(explanation: Explanation, scorer: Scorer) -> tuple[np.ndarray, dict[Positions, float]]:
    """Return the exact Shapley values, and each pair's interaction index relative to the largest of them."""
    values = _compute_exact_values(explanation, scorer)
    effects = np.array([compute_shapley_index(values, word) for word in make_singletons(scorer.word_count)])
    pairs = combinations(range(scorer.word_count), 2)
    return effects, {pair: compute_shapley_index(values, pair) / np.abs(effects).max() for pair in pairs}


def _compute_fraction(flags: Sequence[bool | np.bool]) -> float:
    return sum(map(bool, flags)) / len(flags) if flags else math.nan


def _compute_group_precision(explanation: Explanation, scorer: Scorer) -> float:
    _, interactions = _compute_exact_indices(explanation, scorer)
    signed_synergies = [
        np.sign(group.synergy or 0) * sum(interactions[pair] for pair in combinations(group.positions, 2))
        for group in _list_groups(explanation.reasons)
    ]
    return _compute_fraction([synergy > _NEGLIGIBLE_SYNERGY_FRACTION for synergy in signed_synergies])


def _compute_pair_recall(explanation: Explanation, scorer: Scorer) -> float:
    _, interactions = _compute_exact_indices(explanation, scorer)
    shown_pairs = {pair for reason in explanation.reasons for pair in combinations(reason.positions, 2)}
    strong_pairs = [pair for pair, index in interactions.items() if abs(index) > _STRONG_SYNERGY_FRACTION]
    return _compute_fraction([pair in shown_pairs for pair in strong_pairs])


def _compute_error_coverage(explanation: Explanation, scorer: Scorer) -> float:
    effects, _ = _compute_exact_indices(explanation, scorer)
    return _compute_fraction(
        [
            abs(reason.effect - effects[list(reason.positions)].sum()) <= 2 * reason.standard_error
            for reason in explanation.reasons
            if reason.standard_error
        ]
    )


REASON_METRICS = (
    Metric.from_function("group_precision", _compute_group_precision),
    Metric.from_function("pair_recall", _compute_pair_recall),
    Metric.from_function("error_coverage", _compute_error_coverage),
)


def _specify_exact_methods(preset: str, sizes: Sizes) -> list[MethodSpec]:
    """Every method deletes words, so that all of them share one table of masks for each text."""
    estimators = [specify_on_budget("he-fast", (*EXACT_METRICS, *REASON_METRICS))]
    estimators += [specify_on_budget(name, EXACT_METRICS) for name in ("shap", "lime")]
    others = specify_plain(["loo", "he-loo"], EXACT_METRICS)
    if preset != "quick":
        estimators.append(specify_proxyshap(EXACT_METRICS))
        others.append(specify_shapley_estimator("RegressionMSR", EXACT_METRICS, index="SV"))
        if find_spec("lightgbm"):  # Without it, OddSHAP uses a weaker proxy model.
            others.append(specify_shapley_estimator("OddSHAP", EXACT_METRICS))
        if find_spec("botorch"):
            shapleig = specify_shapley_estimator("ShaplEIG", EXACT_METRICS, show_progress=False)
            others.append(replace(shapleig, max_texts=sizes.scale_count(_SHAPLEIG_TEXT_COUNT)))
    methods = [variant for spec in estimators for variant in vary_budget(spec, [12])] + others
    return [replace(spec, options={**spec.options, "mask": "del"}) for spec in methods]


def _build_exact(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    methods = _specify_exact_methods(preset, sizes)
    for model, data, splits, text_count in (
        (DISTILBERT, "sst2", ("validation",), 60),
        (MINILM, "mnli", ju2023.MNLI_SPLITS, 24),
    ):
        sample = SampleSpec(get_dataset(data, preset), splits, word_range=sizes.exact_word_range)
        yield SettingSpec("exact", model, sample, sizes.scale_count(text_count), methods, max_words=MAX_EXACT_WORDS)


# Whether HE-fast's groups and flips hold on texts that are too long for exact answers

_SEED_COUNT = 3
_CONTEXT_COUNT = 24


def _count_seeds_by_group(explanation: Explanation, scorer: Scorer) -> Counter[Positions]:
    """Count with how many of three seeds each group is shown. The explanation's own seed is the first."""
    counts = Counter(scorer.to_scorer_indices(group.positions) for group in _list_groups(explanation.reasons))
    for offset in range(1, _SEED_COUNT):
        rng = create_text_rng(explanation.settings["seed"] + offset, explanation.document)
        reasons = explain_he_fast(_use_mask_of(explanation, scorer), rng).reasons or ()
        counts.update(group.positions for group in _list_groups(reasons))
    return counts


def _count_groups(explanation: Explanation, scorer: Scorer, *, min_seeds: int) -> float:
    return sum(count >= min_seeds for count in _count_seeds_by_group(explanation, scorer).values())


def sample_interaction_index(scorer: Scorer, pair: Positions, rng: np.random.Generator) -> float:
    """Estimate a pair's interaction index in log-odds from random contexts, stratified by their keep probability."""
    keep_probabilities = (np.arange(_CONTEXT_COUNT) + 0.5) / _CONTEXT_COUNT
    contexts = rng.random((_CONTEXT_COUNT, scorer.word_count)) < keep_probabilities[:, None]
    masks = np.repeat(contexts[:, None], 4, axis=1)
    masks[..., pair] = enumerate_masks(2)
    evaluations = MaskEvaluations(scorer)
    rows = evaluations.evaluate(masks.reshape(-1, scorer.word_count))
    return float(np.mean(evaluations.compute_values("log-odds")[rows].reshape(-1, 4) @ [1, -1, -1, 1]))


def _compute_sampled_group_precision(explanation: Explanation, scorer: Scorer) -> float:
    scorer = _use_mask_of(explanation, scorer)
    rng = np.random.default_rng(0)
    min_synergy = _NEGLIGIBLE_SYNERGY_FRACTION * np.nanmax(np.abs(explanation.word_effects or 0))
    flags = []
    for group in _list_groups(explanation.reasons):
        pairs = combinations(scorer.to_scorer_indices(group.positions), 2)
        synergy = sum(sample_interaction_index(scorer, pair, rng) for pair in pairs)
        flags.append(np.sign(group.synergy or 0) * synergy > min_synergy)
    return _compute_fraction(flags)


def _has_group(explanation: Explanation, scorer: Scorer) -> float:
    return bool(_list_groups(explanation.reasons))


def _check_retyped_flip(explanation: Explanation, scorer: Scorer) -> float:
    """Delete the flip's words by hand, and predict the remaining string."""
    if explanation.flip is None:
        return math.nan
    segments = [
        " ".join(explanation.words[index] for index in range(start, stop) if index not in explanation.flip.positions)
        for start, stop in explanation.document.segment_ranges
    ]
    outputs = scorer.model.compute_outputs([join_segments(segments)])
    return scorer.model.labels[outputs.argmax()] == explanation.flip.predicted


def _build_recurrence(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    metrics = [
        Metric.from_function("recurring_groups", partial(_count_groups, min_seeds=_SEED_COUNT)),
        Metric.from_function("distinct_groups", partial(_count_groups, min_seeds=1)),
        Metric.from_function("has_group", _has_group),
        Metric.from_function("group_precision", _compute_sampled_group_precision),
        Metric.from_function("flip_holds", _check_retyped_flip),
    ]
    methods = specify_plain(["he-fast"], metrics)
    for model, data, splits, text_count in (
        (DISTILBERT, "sst2", ("validation",), 40),
        (MINILM, "mnli", ju2023.MNLI_SPLITS, 20),
    ):
        word_range = (15, 20 if preset == "quick" else 60)
        sample = SampleSpec(get_dataset(data, preset), splits, order="file", word_range=word_range)
        yield SettingSpec("recurrence", model, sample, sizes.scale_count(text_count), methods)


EXPERIMENTS = [
    ExperimentSpec("exact", "Estimates against the exact answers on short texts", _build_exact, SIZES),
    ExperimentSpec("recurrence", "Whether HE-fast's groups and flips hold on longer texts", _build_recurrence, SIZES),
]
