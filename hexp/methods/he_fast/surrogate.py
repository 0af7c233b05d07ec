"""A Gaussian process for v, the target's score as a function of the mask.

Encode a mask as signs, with +1 for a kept player and -1 for a removed one. The covariance is a sum of:

- Bayesian linear regression on explicit *terms*: each player's sign, and the product of the signs of two players that
  are both strong or are adjacent;
- two product kernels, which cover the interactions of every order. The second decays with the number of kept players,
  because a word usually matters more when few others are kept;
- a constant, and noise.

The hyperparameters are re-estimated from the data, as in automatic relevance determination (MacKay 1992), so strong
players become the ones that are expected to interact. Shapley values and Shapley interaction indices are linear
functionals of v, so they have a Gaussian posterior too.
"""

from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri
from threadpoolctl import ThreadpoolController

from hexp.methods.he_fast.kernel import ProductKernel

# The components of the covariance. The first two are the types of explicit term.
_LINEAR, _PAIRS, _STATIONARY_KERNEL, _DECAYING_KERNEL, _NOISE = range(5)
_KERNELS = slice(_STATIONARY_KERNEL, _NOISE)
_INITIAL_AMPLITUDES = (1.0, 0.5, 0.3, 1.0, 1e-3)
"""Each component's prior variance, as a fraction of the variance of v."""
_AMPLITUDE_RANGE = (1e-9, 100)
_DEGREES_OF_FREEDOM = np.array([1.0, 2.0])
"""Of the Student's t prior on each type of term. With fewer, a single term stands out more easily."""
_INDEX_PER_WEIGHT = np.array([2.0, 4.0])
"""A term adds this multiple of its weight to the index of its players, and nothing to any other index."""

_PAIR_PLAYER_COUNT = 14
"""Every pair of this many strongest players has a term."""
_MIN_PROXIMITY = 0.25
_PROXIMITY_DECAY = 2.0
_CROSS_SEGMENT_PROXIMITY = 0.5
"""For players in different texts of a pair, whose distance has no meaning."""
_RELEVANCE_OFFSET = 0.1
_STATIONARY_COEFFICIENT_SUM = 4
_MAX_STATIONARY_COEFFICIENT = 0.8
_DECAYING_COEFFICIENT_SUM = 20
_DECAY_RATE = 10

_INTERACTION_WEIGHT = 0.7
_MIN_RELATIVE_INTERACTION = 0.3
_DESIGN_NOISE_VARIANCE = 1e-4
_STANDARD_ERROR_FACTOR = 1.15
"""The posterior ignores the uncertainty of the hyperparameters. This factor was calibrated on exact Shapley values."""
_RELATIVE_JITTER = 1e-9
_TINY = 1e-100
"""Prevents a division by zero."""

with_one_blas_thread = ThreadpoolController().wrap(limits=1, user_api="blas")
"""The matrices are small, and the idle threads of NumPy, SciPy and torch would compete for the cores."""


class Surrogate:
    """The Gaussian process for one set of players. Call `fit` before any other method.

    Args:
        strengths: A first estimate of how much each player matters, of shape (players,).
        in_second_segment: Whether each player is in the second text of a pair.

    Attributes:
        strengths: The standard deviation of v that each player is expected to explain, including through interactions.
        effects: The posterior means of the Shapley values, of shape (players,).
        interactions: Those of the interaction indices, of shape (players, players). A pair without a term has 0.
        value_scale: The standard deviation of the fitted values.
    """

    def __init__(self, strengths: np.ndarray, in_second_segment: np.ndarray) -> None:
        self.strengths = strengths + _TINY
        self._player_count = len(strengths)
        players = np.arange(len(strengths))
        self._proximity = _MIN_PROXIMITY + np.exp((1 - np.abs(players[:, None] - players)) / _PROXIMITY_DECAY)
        self._proximity[in_second_segment[:, None] != in_second_segment] = _CROSS_SEGMENT_PROXIMITY
        self._amplitudes = np.array(_INITIAL_AMPLITUDES)
        # Each term's learned factor on its prior variance. The diagonal is for the linear terms.
        self._term_scales = np.ones(self._proximity.shape)
        np.fill_diagonal(self._term_scales, self.strengths / self.strengths.mean() + _RELEVANCE_OFFSET)

    @property
    def sample_count(self) -> int:
        """The number of masks in the last fit."""
        return len(self._kept)

    def _build_prior(self) -> None:
        """Select the terms and set the kernels from the current strengths."""
        count = self._player_count
        relevance = self.strengths / self.strengths.mean() + _RELEVANCE_OFFSET
        is_strong = np.argsort(-relevance, kind="stable").argsort() < _PAIR_PLAYER_COUNT
        self._pairs = np.array(np.triu(np.outer(is_strong, is_strong) | np.eye(count, k=1, dtype=bool), 1).nonzero())
        self._terms = np.hstack([np.diag_indices(count), self._pairs])
        pair_weights = relevance[self._pairs].prod(axis=0) * self._proximity[*self._pairs]
        self._term_weights = np.concatenate([np.full(count, 1 / count), pair_weights / pair_weights.sum()])
        self._term_types = np.repeat([_LINEAR, _PAIRS], [count, len(pair_weights)])

        coefficients = (_STATIONARY_COEFFICIENT_SUM * relevance / relevance.sum()).clip(max=_MAX_STATIONARY_COEFFICIENT)
        stationary_factors = np.where(np.eye(2), 1, ((1 - coefficients) / (1 + coefficients))[:, None, None])
        decay = count / (count + _DECAY_RATE)
        decaying_factors = np.tile([[1, decay], [decay, decay**2]], (count, 1, 1))
        decaying_factors[:, 1, 1] *= 1 + _DECAYING_COEFFICIENT_SUM * relevance**2 / (relevance**2).sum()
        self._kernels = [ProductKernel(stationary_factors), ProductKernel(decaying_factors)]

    def _compute_features(self, kept: np.ndarray) -> np.ndarray:
        """Return the explicit terms' values, of shape (terms, masks)."""
        signs = 2 * np.ascontiguousarray(kept.T) - 1
        return np.vstack([signs, signs[self._pairs[0]] * signs[self._pairs[1]]])

    def _compute_covariance(self, kept: np.ndarray, other_kept: np.ndarray) -> np.ndarray:
        """Return the noiseless prior covariance of v between two sets of masks."""
        covariance = (self._compute_features(kept).T * self._term_variances) @ self._compute_features(other_kept) + 1
        for amplitude, kernel in zip(self._amplitudes[_KERNELS], self._kernels):
            covariance += amplitude * kernel.compute_covariance(kept, other_kept)
        return covariance

    def _compute_index_covariance(self, kept: np.ndarray) -> np.ndarray:
        """Return the prior covariance of each term's index with v at each mask, of shape (terms, masks)."""
        covariance = (_INDEX_PER_WEIGHT[self._term_types] * self._term_variances)[:, None] * self._compute_features(
            kept
        )
        for amplitude, kernel in zip(self._amplitudes[_KERNELS], self._kernels):
            covariance += amplitude * kernel.compute_index_covariance(kept, self._pairs)
        return covariance

    @with_one_blas_thread
    def fit(self, kept: np.ndarray, values: np.ndarray, *, updates_prior: bool = True) -> None:
        """Condition on the samples, starting from the previous fit's hyperparameters.

        Args:
            kept: The masks, of shape (samples, players).
            values: v for each mask.
            updates_prior: Whether to update the terms and hyperparameters, as the first fit must.
        """
        vars(self).pop("effect_covariance", None)
        self._value_mean = values.mean()
        self.value_scale = values.std() or 1.0
        self._targets = (values - self._value_mean) / self.value_scale
        self._kept = kept = kept.astype(float)
        if updates_prior:
            self._build_prior()
        features = self._compute_features(kept)
        grams = [kernel.compute_covariance(kept, kept) for kernel in self._kernels]
        self._condition(features, grams)
        if updates_prior:
            weight_variances = self._update_hyperparameters(features, grams)
            self._condition(features, grams)
        self._index_covariance = self._compute_index_covariance(kept)
        self.effects, pair_indices = np.split(self.value_scale * (self._index_covariance @ self._dual), [len(kept.T)])
        self.interactions = np.zeros(self._proximity.shape)
        self.interactions[*self._pairs] = self.interactions[*self._pairs[::-1]] = pair_indices
        if updates_prior:
            variances = self.value_scale**2 * weight_variances[: self._player_count]
            variances += (self.effects / _INDEX_PER_WEIGHT[_LINEAR]) ** 2
            variances += _sum_squares(self.interactions / _INDEX_PER_WEIGHT[_PAIRS])
            self.strengths = np.sqrt(variances) + _TINY

    def _condition(self, features: np.ndarray, grams: list[np.ndarray]) -> None:
        """Factor the samples' covariance K. `_whitening` is the W for which the inverse of K is W'W."""
        self._term_variances = self._amplitudes[self._term_types] * self._term_weights * self._term_scales[*self._terms]
        scaled_features = np.sqrt(self._term_variances)[:, None] * features
        covariance = scaled_features.T @ scaled_features + 1
        for amplitude, gram in zip(self._amplitudes[_KERNELS], grams):
            covariance += amplitude * gram
        noise = 0 if len(covariance) == 2**self._player_count else self._amplitudes[_NOISE]
        covariance.flat[:: len(covariance) + 1] += noise + _RELATIVE_JITTER * covariance.diagonal().max()
        cholesky, _ = dpotrf(covariance.T, lower=True, overwrite_a=True)
        self._whitening, _ = dtrtri(cholesky, lower=True, overwrite_c=True)
        self._dual = self._whitening.T @ (self._whitening @ self._targets)

    def _update_hyperparameters(self, features: np.ndarray, grams: list[np.ndarray]) -> np.ndarray:
        """Scale each variance by its fit over its complexity (MacKay 1992). Returns each weight's variance."""
        dual = self._dual
        precision = self._whitening.T @ self._whitening
        # How well the data determine each term's weight, from 0 to 1: MacKay's gamma.
        determination = self._term_variances * _sum_squares(self._whitening @ features.T)
        squared_weights = self._term_variances * (features @ dual) ** 2
        # These have one entry for each component.
        data_fit = self._amplitudes * [0, 0, *(dual @ gram @ dual for gram in grams), dual @ dual]
        complexity = self._amplitudes * [0, 0, *(np.vdot(precision, gram) for gram in grams), precision.trace()]
        np.add.at(data_fit, self._term_types, squared_weights)
        np.add.at(complexity, self._term_types, determination)
        self._amplitudes = (self._amplitudes * (data_fit + 1) / (complexity + 1)).clip(*_AMPLITUDE_RANGE)
        degrees = _DEGREES_OF_FREEDOM[self._term_types]
        scales = self._term_scales[*self._terms]
        self._term_scales[*self._terms] = (squared_weights * scales + degrees) / (determination + degrees)
        return self._term_variances * (1 - determination.clip(0, 1))

    @cached_property
    @with_one_blas_thread
    def effect_covariance(self) -> np.ndarray:
        """The calibrated posterior covariance of `effects`, of shape (players, players)."""
        covariance = np.diag(_INDEX_PER_WEIGHT[_LINEAR] ** 2 * self._term_variances[: self._player_count])
        for amplitude, kernel in zip(self._amplitudes[_KERNELS], self._kernels):
            covariance += amplitude * kernel.compute_effect_covariance()
        whitened = self._index_covariance[: self._player_count] @ self._whitening.T
        return (_STANDARD_ERROR_FACTOR * self.value_scale) ** 2 * (covariance - whitened @ whitened.T)

    @with_one_blas_thread
    def estimate_effects(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Shapley values of another function, and their variances.

        Args:
            values: The function's values, starting with those at the fitted masks. The prior is scaled to fit them.
        """
        values = values[: self.sample_count]
        whitened = self._whitening @ (values - values.mean())
        effects = self._index_covariance[: self._player_count] @ (self._whitening.T @ whitened)
        return effects, self.effect_covariance.diagonal() * np.mean(whitened**2) / self.value_scale**2

    def compute_held_out_residuals(self) -> np.ndarray:
        """Return each sample's value minus its prediction from the other samples."""
        return self.value_scale * self._dual / _sum_squares(self._whitening)

    @with_one_blas_thread
    def predict(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and standard deviation of v for masks of shape (masks, players)."""
        kept = kept.astype(float)
        cross_covariance = self._compute_covariance(self._kept, kept)
        variances = 1 + self._term_variances.sum() + self._amplitudes[_NOISE]
        variances -= _sum_squares(self._whitening @ cross_covariance)
        variances += self._amplitudes[_KERNELS] @ [kernel.compute_variances(kept) for kernel in self._kernels]
        means = self._value_mean + self.value_scale * (self._dual @ cross_covariance)
        return means, self.value_scale * np.sqrt(variances.clip(0))

    @with_one_blas_thread
    def select_informative_masks(self, candidates: np.ndarray, count: int, *, required_count: int) -> list[int]:
        """Select a greedy A-optimal design: the masks that most reduce the summed posterior variance of the indices.

        Args:
            candidates: Masks of shape (candidates, players).
            count: The maximum number to select.
            required_count: This many first candidates are selected regardless.

        Returns:
            Indices into `candidates`.
        """
        kept = candidates.astype(float)
        whitened = self._whitening @ self._compute_covariance(self._kept, kept)
        # The posterior covariances of v at the candidates: with itself, and with the indices.
        covariance = self._compute_covariance(kept, kept) - whitened.T @ whitened
        covariance.flat[:: len(covariance) + 1] += self._amplitudes[_NOISE] + _DESIGN_NOISE_VARIANCE
        index_covariance = self._compute_index_covariance(kept) - self._index_covariance @ self._whitening.T @ whitened
        # Uncertainty matters most for the pairs that may be the strongest.
        magnitudes = np.abs(self.interactions[*self._pairs, None])
        magnitudes /= magnitudes.max(initial=_TINY)
        index_covariance[self._player_count :] *= _INTERACTION_WEIGHT * (_MIN_RELATIVE_INTERACTION + magnitudes)

        # Conditioning on each selected mask is one step of a pivoted Cholesky factorization.
        count = min(count, len(candidates))
        cholesky = np.zeros((count, len(candidates)))
        index_factors = np.zeros((count, len(index_covariance)))
        variances = covariance.diagonal().copy()
        reductions = _sum_squares(index_covariance)
        selected: list[int] = []
        for step in range(count):
            variances = np.maximum(variances, _DESIGN_NOISE_VARIANCE)
            best = step if step < required_count else int((reductions / variances).argmax())
            selected.append(best)
            deviation = variances[best] ** 0.5
            column = (covariance[best] - cholesky[:, best] @ cholesky) / deviation
            index_column = (index_covariance[:, best] - cholesky[:, best] @ index_factors) / deviation
            overlaps = index_column @ index_covariance - (index_factors @ index_column) @ cholesky
            reductions += column * (column * (index_column @ index_column) - 2 * overlaps)
            reductions[best] = -np.inf
            variances -= column**2
            cholesky[step] = column
            index_factors[step] = index_column
        return selected


def _sum_squares(matrix: np.ndarray) -> np.ndarray:
    """Return the sum of squares of each column."""
    return np.einsum("ij,ij->j", matrix, matrix)
