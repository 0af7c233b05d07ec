"""A product kernel on masks, with the covariances that it implies for the Shapley indices.

An *index* is one player's Shapley value, or the Shapley interaction index of two. It is the integral over p of a
derivative of the multilinear extension, where every player is kept with probability p (Owen 1972). A matrix over the
indices has one row for each player, followed by one for each of `pairs`, an array of shape (2, pairs). Masks have the
shape (masks, players).
"""

import numpy as np

_NODES, _DOUBLED_WEIGHTS = np.polynomial.legendre.leggauss(6)
_STATE_PROBABILITIES = np.column_stack([1 - _NODES, 1 + _NODES]) / 2
"""The probabilities of being removed and kept, at each node of a Gauss-Legendre rule for p."""
_NODE_WEIGHTS = _DOUBLED_WEIGHTS / 2
_DERIVATIVE = np.array([-1.0, 1.0])


class ProductKernel:
    """The kernel that is the product over the players i of ``factors[i, x[i], y[i]]``, for masks x and y.

    Args:
        factors: A symmetric matrix with positive entries for each player, of shape (players, 2, 2).
    """

    def __init__(self, factors: np.ndarray) -> None:
        self._factors = factors
        (both_removed, one_kept), (_, both_kept) = np.log(factors).transpose(1, 2, 0)
        self._log_constant = both_removed.sum()
        self._log_slopes = one_kept - both_removed
        self._log_products = both_kept - 2 * one_kept + both_removed

    def compute_covariance(self, kept: np.ndarray, other_kept: np.ndarray) -> np.ndarray:
        """Return the kernel between two sets of masks."""
        exponents = (kept * self._log_products + self._log_slopes) @ other_kept.T
        exponents += (kept @ self._log_slopes + self._log_constant)[:, None]
        return np.exp(exponents, out=exponents)

    def compute_variances(self, kept: np.ndarray) -> np.ndarray:
        """Return the diagonal of ``compute_covariance(kept, kept)``."""
        return np.exp(kept @ (self._log_products + 2 * self._log_slopes) + self._log_constant)

    def compute_index_covariance(self, kept: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Return the covariance of the indices with the masks' values, of shape (indices, masks)."""
        # These have the shape (the player's state in the mask, players, nodes).
        means = (self._factors @ _STATE_PROBABILITIES.T).transpose(1, 0, 2)
        log_derivatives = (self._factors @ _DERIVATIVE).T[..., None] / means
        if_removed, if_kept = np.log(means)
        products = (_NODE_WEIGHTS * np.exp(kept @ (if_kept - if_removed) + if_removed.sum(axis=0))).T
        # A function of a state x is its value at 0, plus x times its difference. This is faster than selecting.
        log_derivatives[1] -= log_derivatives[0]
        states = np.ascontiguousarray(kept.T)
        first, second = pairs
        constants, slopes = log_derivatives @ products
        effects = constants + states * slopes
        constants, slopes = (log_derivatives[:, None, first] * log_derivatives[:, second]) @ products
        slopes *= states[first]
        constants += slopes
        return np.vstack([effects, constants[0] + states[second] * constants[1]])

    def compute_effect_covariance(self) -> np.ndarray:
        """Return the covariance of the Shapley values, of shape (players, players)."""
        # The last two axes are the nodes of the two integrals.
        means = _STATE_PROBABILITIES @ self._factors @ _STATE_PROBABILITIES.T
        weights = np.outer(_NODE_WEIGHTS, _NODE_WEIGHTS) * means.prod(axis=0)
        log_derivatives = (_DERIVATIVE @ self._factors @ _STATE_PROBABILITIES.T)[:, None] / means
        covariance = np.tensordot(weights * log_derivatives, log_derivatives, axes=([1, 2], [2, 1]))
        np.fill_diagonal(covariance, _DERIVATIVE @ self._factors @ _DERIVATIVE * (weights / means).sum(axis=(1, 2)))
        return covariance
