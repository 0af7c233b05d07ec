"""LIME (Ribeiro et al. 2016), and HE-LIME of Ju et al. (2023). The kernel and regression are the `lime` library's."""

from typing import override

import numpy as np

from hexp.errors import InputError
from hexp.explanation import Level
from hexp.methods.attribution import TIE_TOLERANCE, Attribution, make_singletons
from hexp.methods.hierarchy import Partition, RefittingAttributor, assign_words_to_groups, build_hierarchy, count_merges
from hexp.methods.ridge import ApproximateRidgeFits, fit_ridge
from hexp.scoring import Scorer

KERNEL_WIDTH = 25
DISTANCE_SCALE = 100
"""The `lime` library multiplies the cosine distance by this, and `KERNEL_WIDTH` is on that scale."""
DEFAULT_SAMPLES = 2000
DEFAULT_LAYERS = 10
MAX_DESIGN_MATRIX_SIZE = 50_000_000
"""The limit on samples times words, which keeps a fit within 3 GB."""
_SAMPLES_PER_CHANGED_SAMPLE = 3
"""A merge changes about one reused sample in three."""
_MIN_GROUPS_FOR_SCREENING = 80
"""With fewer groups, refitting without each one is faster than screening the pairs first."""
_MAX_SCREENED_PAIRS = 8
"""Screening ends when at most this many pairs can have the largest interaction. Those are computed exactly."""
_MAX_SCREENING_ITERATIONS = 30


def sample_masks(sample_count: int, feature_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw LIME's masks, of shape (sample_count, feature_count).

    The number of dropped features is uniform from 1 to `feature_count`, and the subset of that size is uniform too.
    """
    ranks = rng.permuted(np.tile(np.arange(feature_count), (sample_count, 1)), axis=1)
    return ranks >= rng.integers(1, feature_count + 1, size=(sample_count, 1))


def compute_kernel_weights(kept_fractions: np.ndarray) -> np.ndarray:
    """Return each sample's weight: a Gaussian kernel on its cosine distance from the unmasked text.

    The cosine of a mask with the all-ones mask is the square root of its entry in `kept_fractions`.
    """
    distances = DISTANCE_SCALE * (1 - np.sqrt(kept_fractions))
    return np.exp(-(distances**2) / (2 * KERNEL_WIDTH**2))


class Lime(RefittingAttributor):
    """LIME over groups of words, as Algorithm 1's attribution algorithm A.

    A(g), the score of group g, is its coefficient in a regression with one feature per group. A(g | h), its score with
    group h marginalized, is its coefficient in a refit on the samples that mask h.

    Args:
        scorer: The text's scorer.
        rng: The generator for the samples.
        sample_count: The number of samples in each fit. The first is the unmasked text.
        resample: Whether each fit draws new samples. Otherwise it reuses those of the previous partition.

    Attributes:
        group_masks: The current samples, of shape (samples, groups).
        word_masks: The same samples, of shape (samples, words).

    Raises:
        InputError: The samples would exceed `MAX_DESIGN_MATRIX_SIZE`.
    """

    def __init__(self, scorer: Scorer, rng: np.random.Generator, sample_count: int, *, resample: bool) -> None:
        if sample_count * scorer.word_count > MAX_DESIGN_MATRIX_SIZE:
            raise InputError(
                f"`samples` must be at most {MAX_DESIGN_MATRIX_SIZE // scorer.word_count:,} for a text of "
                f"{scorer.word_count:,} words, got {sample_count:,}."
            )
        self._scorer = scorer
        self._rng = rng
        self._resample = resample
        self.word_masks = np.ones((sample_count, scorer.word_count), dtype=bool)

    @override
    def fit(self, partition: Partition) -> np.ndarray:
        self._group_indices = assign_words_to_groups(partition, self._scorer.word_count)
        self.group_masks = self._sample_group_masks(partition)
        self.word_masks = self.group_masks[:, self._group_indices]
        self._outputs = self._scorer.score_kept(self.word_masks)
        self._weights = compute_kernel_weights(self.word_masks.mean(axis=1))
        return self._fit_samples(np.arange(len(self._outputs)))

    def _sample_group_masks(self, partition: Partition) -> np.ndarray:
        # A merged group is kept where its first word was, so most samples are unchanged and need no model call.
        masks = self.word_masks.take([group[0] for group in partition], axis=1)
        # A sample that now drops nothing is redrawn, which restores the distribution of `sample_masks`.
        is_redrawn = masks.all(axis=1) | self._resample
        is_redrawn[0] = False  # The first sample is the unmasked text.
        masks[is_redrawn] = sample_masks(int(is_redrawn.sum()), len(partition), self._rng)
        return masks

    def _fit_samples(self, indices: np.ndarray) -> np.ndarray:
        return fit_ridge(self.group_masks.take(indices, axis=0), self._outputs[indices], self._weights[indices])

    def _select_samples_without(self, group_index: int) -> np.ndarray:
        """Return a flag for each sample that drops the group. If none does, all are selected."""
        is_absent = ~self.group_masks[:, group_index]
        return is_absent if is_absent.any() else np.ones_like(is_absent)

    @override
    def refit_without(self, group_index: int) -> np.ndarray:
        return self._fit_samples(np.flatnonzero(self._select_samples_without(group_index)))

    @override
    def compute_interactions(self, scores: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Screen the pairs with approximate refits, and refit exactly only for those that can be the maximum.

        Exact refits for all groups would take cubic time. A pair that cannot be the maximum gets 0.
        """
        group_count = len(scores)
        if group_count < _MIN_GROUPS_FOR_SCREENING or len(pairs) <= _MAX_SCREENED_PAIRS:
            return super().compute_interactions(scores, pairs)
        in_refit = np.array([self._select_samples_without(index) for index in range(group_count)])
        refits = ApproximateRidgeFits(self.group_masks, self._outputs, in_refit * self._weights)
        interactions = np.zeros(len(pairs))
        candidates = np.arange(len(pairs))
        for _ in range(_MAX_SCREENING_ITERATIONS):
            candidate_pairs = pairs[candidates]
            refits.improve_fits(np.flatnonzero(np.bincount(candidate_pairs.ravel())))
            # Row h is the refit without h, so coefficients[h, g] approximates A(g | h).
            marginalized_scores = refits.coefficients[candidate_pairs[:, ::-1], candidate_pairs]
            estimates = np.abs(scores[candidate_pairs] - marginalized_scores).sum(axis=1)
            bounds = refits.error_bounds[candidate_pairs].sum(axis=1) + TIE_TOLERANCE
            candidates = candidates[estimates + bounds >= (estimates - bounds).max()]
            if len(candidates) <= _MAX_SCREENED_PAIRS:
                break
        interactions[candidates] = super().compute_interactions(scores, pairs[candidates])
        return interactions


class ReleasedLime(Lime):
    """HE-LIME's attribution as the authors' released code computes it.

    Each of the four overrides is one difference from their paper.
    """

    @override
    def _sample_group_masks(self, partition: Partition) -> np.ndarray:
        """Sample over one extra, empty group, so that a sample can drop no word."""
        masks = np.ones((len(self.word_masks), len(partition)), dtype=bool)
        masks[1:] = sample_masks(len(masks) - 1, len(partition) + 1, self._rng)[:, :-1]
        return masks

    @override
    def _fit_samples(self, indices: np.ndarray) -> np.ndarray:
        """Fit one feature per word, and sum the coefficients of each group."""
        coefficients = fit_ridge(self.word_masks[indices], self._outputs[indices], self._weights[indices])
        return np.bincount(self._group_indices, coefficients)

    @override
    def refit_without(self, group_index: int) -> np.ndarray:
        """Repeat each sample once for each word of the marginalized group."""
        samples = np.flatnonzero(~self.group_masks[:, group_index])
        group_size = np.count_nonzero(self._group_indices == group_index)
        return self._fit_samples(samples.repeat(group_size) if len(samples) else np.arange(len(self._outputs)))

    @override
    def compute_interactions(self, scores: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Take the absolute value of the sum, where Equation 1 sums the absolute values."""
        return np.abs((scores[pairs] - self.compute_marginalized_scores(pairs)).sum(axis=1))


def explain_lime(
    scorer: Scorer, rng: np.random.Generator, *, samples: int = DEFAULT_SAMPLES, runs: int = 1
) -> Attribution:
    """Score each word by its LIME coefficient.

    Args:
        scorer: The text's scorer.
        rng: The generator for the samples.
        samples: The number of samples in a fit.
        runs: The number of independent fits. The first gives the word scores. If there are several, all are
            returned in `fits`, for Ju et al.'s protocol that reports the best of ten runs.
    """
    words = make_singletons(scorer.word_count)
    attributor = Lime(scorer, rng, samples, resample=True)
    fits = [Level(words, tuple(attributor.fit(words).tolist())) for _ in range(runs)]
    return Attribution(fits[0].scores, fits=fits if runs > 1 else ())


def explain_he_lime(
    scorer: Scorer,
    rng: np.random.Generator,
    *,
    samples: int = DEFAULT_SAMPLES,
    layers: int | None = DEFAULT_LAYERS,
    merge: str = "proposed",
    resample: bool = False,
) -> Attribution:
    """Apply Ju et al.'s Algorithm 1 to LIME.

    Args:
        scorer: The text's scorer.
        rng: The generator for the samples.
        samples: The number of samples in each layer.
        layers: The maximum number of levels, or None to merge until one group is left.
        merge: The candidate pairs: ``proposed`` (all), ``adjacent``, or one ``random`` pair.
        resample: Draw new samples for each layer, as the authors do. That takes over twice the calls.

    Returns:
        The word scores, a group for each merge, and each layer's coefficients.
    """
    attributor = Lime(scorer, rng, samples, resample=resample)
    return build_hierarchy(attributor, scorer.word_count, rng, merge=merge, layers=layers)


def explain_released_he_lime(
    scorer: Scorer, rng: np.random.Generator, *, samples: int = DEFAULT_SAMPLES, layers: int | None = DEFAULT_LAYERS
) -> Attribution:
    """Apply Algorithm 1 to `ReleasedLime`. `samples` and `layers` are as for `explain_he_lime`."""
    attributor = ReleasedLime(scorer, rng, samples, resample=True)
    return build_hierarchy(attributor, scorer.word_count, rng, merge="proposed", layers=layers)


def estimate_lime_calls(word_count: int, samples: int, runs: int) -> int:
    """Return an upper bound: `samples` for each of `runs`, or all distinct masks if those are fewer."""
    return min(2**word_count, samples * runs)


def estimate_he_lime_calls(word_count: int, samples: int, layers: int | None, merge: str, resample: bool) -> int:
    """Count the first layer's `samples`, and those that change in each later layer."""
    later_samples = samples * count_merges(word_count, layers)
    if not resample:
        later_samples //= _SAMPLES_PER_CHANGED_SAMPLE
    return min(2**word_count, samples + later_samples)


def estimate_released_he_lime_calls(word_count: int, samples: int, layers: int | None) -> int:
    """Count new `samples` for every layer."""
    return estimate_he_lime_calls(word_count, samples, layers, merge="proposed", resample=True)
