"""LIME's weighted ridge regression: one exact fit, and many approximate ones that differ in their weights."""

import numpy as np

_EPSILON = 1e-300
"""Avoids 0 / 0 in a fit that has already converged."""


def fit_ridge(features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit a weighted ridge regression with a penalty of 1 and an unpenalized intercept.

    Args:
        features: The design matrix, of shape (samples, features).
        targets: The outputs, of shape (samples,).
        weights: The sample weights, of shape (samples,).

    Returns:
        The coefficients, of shape (features,).
    """
    root_weights = np.sqrt(weights)
    design = features.astype(float)
    design -= weights @ design / weights.sum()
    design *= root_weights[:, None]
    response = (targets - weights @ targets / weights.sum()) * root_weights
    sample_count, feature_count = design.shape
    if feature_count > sample_count:  # The dual form has the smaller system.
        return np.linalg.solve(design @ design.T + np.eye(sample_count), response) @ design
    return np.linalg.solve(design.T @ design + np.eye(feature_count), response @ design)


class ApproximateRidgeFits:
    """Approximates `fit_ridge` for many weightings at once, by preconditioned conjugate gradients.

    An iteration over all fits costs about as much as four exact ones. Every matrix has one row for each fit.

    Args:
        features: The design matrix, of shape (samples, features).
        targets: The outputs, of shape (samples,).
        weights: The sample weights, of shape (fits, samples).

    Attributes:
        coefficients: The current estimates, of shape (fits, features).
    """

    def __init__(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        self._design = design = features.astype(float)
        self._weights = weights
        totals = weights.sum(axis=1, keepdims=True)
        self._feature_sums = weights @ design
        self._feature_means = self._feature_sums / totals
        mean_weights = weights.mean(axis=0)
        centered = design - np.average(design, axis=0, weights=mean_weights)
        self._preconditioner = np.linalg.inv((centered.T * mean_weights) @ centered + np.eye(design.shape[1]))
        self._residuals = (weights * targets) @ design - (weights @ targets)[:, None] * self._feature_means
        self.coefficients = np.zeros_like(self._residuals)
        self._directions = np.zeros_like(self._residuals)
        self._inner_products = np.ones_like(totals)

    @property
    def error_bounds(self) -> np.ndarray:
        """The norm of each fit's residual. It bounds the error, since the penalty makes every eigenvalue at least 1."""
        return np.linalg.norm(self._residuals, axis=1)

    def improve_fits(self, fit_indices: np.ndarray) -> None:
        """Run one iteration of the fits at `fit_indices`."""
        residuals = self._residuals[fit_indices]
        feature_sums = self._feature_sums[fit_indices]
        # A feature that no sample of a fit has keeps its exact coefficient of 0. Otherwise it would stall the fit.
        preconditioned = (residuals @ self._preconditioner) * (feature_sums != 0)
        inner_products = np.vecdot(residuals, preconditioned, keepdims=True)
        momenta = inner_products / (self._inner_products[fit_indices] + _EPSILON)
        directions = preconditioned + momenta * self._directions[fit_indices]
        # This is (X'WX + I) times the direction, where X is the design, centered under the fit's weights W.
        products = (directions @ self._design.T * self._weights[fit_indices]) @ self._design + directions
        products -= np.vecdot(directions, feature_sums, keepdims=True) * self._feature_means[fit_indices]
        step_sizes = inner_products / (np.vecdot(directions, products, keepdims=True) + _EPSILON)
        self.coefficients[fit_indices] += step_sizes * directions
        self._residuals[fit_indices] -= step_sizes * products
        self._directions[fit_indices] = directions
        self._inner_products[fit_indices] = inner_products
