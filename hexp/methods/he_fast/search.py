"""Bayesian optimization over sets of players: which to remove, or to keep alone, to change v most.

There is one minimization problem for each set size, in words. The candidates are random neighbors of the best sets so
far, and the acquisition function is the expected improvement under the surrogate.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from hexp.methods.he_fast.evaluations import MaskEvaluations
from hexp.methods.he_fast.surrogate import Surrogate

_NEIGHBOR_COUNT = 160
_DROP_PROBABILITY = 0.6
_ADD_PROBABILITIES = (0.85, 0.2)
"""A neighbor lacks one member of its base set, and has up to two more players, with these probabilities."""

_NORMAL_QUANTILES = np.array([-2.2, -1.3, -0.5, 0.5])
_QUANTILE_WEIGHTS = (0.04, 0.15, 0.31, 0.5)
"""A quadrature rule for a standard normal, which is finest in the tail where improvements lie."""
_LINEAR_LOSS_WEIGHT = 0.01
_TIE_BREAK_WEIGHT = 1e-4
_MIN_DEVIATION = 1e-9
_SAME_SIZE_DISCOUNT = 0.6
"""Sets of one size compete for the same optimum, so each selected one lowers the value of the others."""


class SearchGoal(NamedTuple):
    """Find sets of 1 to `max_size` words that minimize ``sign * v`` when they are removed, or else kept alone."""

    max_size: int
    is_removal: bool
    sign: int


def find_pareto_rows(sizes: np.ndarray, objectives: np.ndarray, tolerance: float = 0.0) -> np.ndarray:
    """Return, by ascending size, the indices whose objective is lower than that of every set that is no larger."""
    order = np.lexsort((objectives, sizes))
    best_objectives = np.minimum.accumulate(objectives[order])
    return order[np.diff(best_objectives, prepend=np.inf) < -tolerance]


def _sample_neighbors(base_sets: np.ndarray, ranks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return random neighbors of `base_sets`, boolean rows over the players. Rank r is added with weight 1 / r."""
    sets = base_sets[rng.integers(len(base_sets), size=_NEIGHBOR_COUNT)]
    rows = np.arange(_NEIGHBOR_COUNT)
    dropped = (rng.random(sets.shape) * sets).argmax(axis=1)
    for probability in _ADD_PROBABILITIES:
        added = np.where(sets, np.inf, rng.exponential(size=sets.shape) * (1 + ranks)).argmin(axis=1)
        sets[rows, added] |= rng.random(_NEIGHBOR_COUNT) < probability
    sets[rows, dropped] &= rng.random(_NEIGHBOR_COUNT) > _DROP_PROBABILITY
    return sets


def select_by_expected_improvement(
    evaluations: MaskEvaluations,
    surrogate: Surrogate,
    edges: np.ndarray,
    goal: SearchGoal,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Select the next masks to evaluate.

    Args:
        evaluations: The masks evaluated so far.
        surrogate: The fit to them.
        edges: Each player's first word, followed by the word count.
        goal: The sets to search for.
        count: The maximum number of masks.
        rng: The generator for candidates.

    Returns:
        New masks, of shape (masks, words).
    """
    lengths = np.diff(edges)
    objectives = goal.sign * evaluations.compute_values()
    evaluated_sets = evaluations.masks[:, edges[:-1]] ^ goal.is_removal  # The mask of a removed set is its complement.
    sizes = evaluated_sets @ lengths
    best_rows = find_pareto_rows(sizes, objectives)

    costs = goal.sign * surrogate.effects / lengths * (-1 if goal.is_removal else 1)
    ranks = costs.argsort(kind="stable").argsort()
    prefixes = ranks <= np.arange(len(ranks))[:, None]
    base_sets = np.vstack([evaluated_sets[best_rows], evaluated_sets[best_rows], prefixes])
    base_sizes = base_sets @ lengths
    base_sets = base_sets[base_sizes <= base_sizes[base_sizes > goal.max_size].min(initial=edges[-1])]
    candidate_sets = np.vstack([prefixes, _sample_neighbors(base_sets, ranks, rng)])
    candidate_sets = candidate_sets[candidate_sets @ lengths <= goal.max_size]
    candidates = evaluations.select_new((candidate_sets ^ goal.is_removal).repeat(lengths, axis=1))
    if not len(candidates):
        return candidates
    candidate_sizes = (candidates ^ goal.is_removal).sum(axis=1)
    # A candidate must improve on every evaluated set that is no larger.
    incumbents = objectives[best_rows[np.searchsorted(sizes[best_rows], candidate_sizes, side="right") - 1]]

    def compute_loss(objective: np.ndarray) -> np.ndarray:
        """A removal's change in log-odds counts most near the decision boundary."""
        if evaluations.scale == "log-odds" and goal.is_removal:
            return expit(objective) + _LINEAR_LOSS_WEIGHT * objective
        return objective

    means, deviations = surrogate.predict(candidates[:, edges[:-1]])
    means = goal.sign * means
    quantiles = means[:, None] + deviations[:, None] * _NORMAL_QUANTILES
    improvements = (compute_loss(incumbents)[:, None] - compute_loss(quantiles)).clip(0) @ _QUANTILE_WEIGHTS
    improvement_probabilities = expit((incumbents - means) / (deviations + _MIN_DEVIATION))
    acquisition = (improvements + _TIE_BREAK_WEIGHT * improvement_probabilities) / np.sqrt(candidate_sizes)
    selected = []
    for _ in range(min(count, len(candidates))):
        best = int(acquisition.argmax())
        selected.append(best)
        acquisition[candidate_sizes == candidate_sizes[best]] *= _SAME_SIZE_DISCOUNT
        acquisition[best] = -np.inf
    return candidates[selected]
