"""Measures the interactions that may be large, so that a group is shown only if the model confirms it.

The synergy of players i and j in a context C is v(C + i + j) - v(C + i) - v(C + j) + v(C). Their Shapley interaction
index averages it over contexts of every size. Here it is measured in the two extreme contexts: *in the text*, with
all other players, and *alone*, with none. The thresholds apply to these measurements, which no seed can change.

Positions in this module index the players. Thresholds are fractions of the range of v over the initial masks.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components

from hexp.methods.he_fast.surrogate import Surrogate
from hexp.reasons import MAX_REASON_WORDS, ZERO_TOLERANCE, Positions

_MIN_SYNERGY = 0.07
"""A pair's synergy must exceed this in each context."""
_PLAYER_COUNTS = (10, 20)
_MIN_MEAN_SYNERGIES = (0.3, 0.38)
"""Its mean must exceed a value interpolated between these. Among more pairs, only stronger ones are reliably found."""
_MAX_PRECISE_RESIDUAL = 0.035
_MIN_PRECISE_SYNERGY = 0.04
"""If the surrogate's held-out error is under the first, then its estimate replaces the measurement alone."""
_MAX_CANCELLED_FRACTION = 0.75
"""Opposite effects within a group may cancel at most this fraction of its synergy, as those of a negation do."""
_ALONE_EFFECT_WEIGHT = 0.5
_MIN_PRIORITY = 0.02


def measure_differences(toggled: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and second differences of v around one mask. They are NaN where a mask was not evaluated.

    Args:
        toggled: The players in which each sample differs from that mask, of shape (samples, players).
        values: v for each sample.

    Returns:
        The change in v from toggling each player, and the synergies in the upper triangle of a square matrix.

    >>> toggled = np.array([[False, False], [True, False], [False, True], [True, True]])
    >>> changes, synergies = measure_differences(toggled, np.array([1.0, 2.0, 3.0, 9.0]))
    >>> changes.tolist(), synergies[0].tolist()
    ([1.0, 2.0], [nan, 5.0])
    """
    sizes = toggled.sum(axis=1)
    differences = values - values[sizes == 0]
    changes = np.full(toggled.shape[1], np.nan)
    changes[toggled[sizes == 1].argmax(axis=1)] = differences[sizes == 1]
    first, second = toggled[sizes == 2].nonzero()[1].reshape(-1, 2).T
    synergies = np.full((len(changes), len(changes)), np.nan)
    synergies[first, second] = differences[sizes == 2] - changes[first] - changes[second]
    return changes, synergies


def _rank_pairs(priorities: np.ndarray, is_included: np.ndarray) -> np.ndarray:
    """Return the included entries of a square matrix by descending priority, of shape (pairs, 2)."""
    return np.argwhere(is_included)[np.argsort(-priorities[is_included], kind="stable")]


class PairEvidence:
    """The estimated and the measured synergies of the pairs, at one stage of an explanation.

    Args:
        kept: The evaluated masks, of shape (samples, players).
        values: v for each mask.
        surrogate: The fit to them.
        is_word: Whether each player is one word. Spans are never grouped.
    """

    def __init__(self, kept: np.ndarray, values: np.ndarray, surrogate: Surrogate, is_word: np.ndarray) -> None:
        self._surrogate = surrogate
        is_initial = np.minimum(kept.sum(axis=1), (~kept).sum(axis=1)) <= 1
        self._value_range = max(np.ptp(values[is_initial]), ZERO_TOLERANCE)
        self._is_eligible = np.triu(np.outer(is_word, is_word), 1)
        self._estimates = surrogate.interactions * self._is_eligible / self._value_range
        removal_changes, self._in_text = measure_differences(~kept, values / self._value_range)
        alone_changes, self._alone = measure_differences(kept, values / self._value_range)
        self._strengths = np.abs(removal_changes) + _ALONE_EFFECT_WEIGHT * np.abs(np.nan_to_num(alone_changes))

    def propose_masks(self, *, starts_new_pairs: bool) -> np.ndarray:
        """Return masks over the players, by descending priority.

        The first keep a pair alone if its synergy in the text is large. If `starts_new_pairs`, the others remove a
        pair whose interaction is estimated to be large, or whose players were measured to be strong.
        """
        magnitudes = np.abs(self._in_text)
        pairs = _rank_pairs(magnitudes, self._is_eligible & np.isnan(self._alone) & (magnitudes > _MIN_SYNERGY))
        identity = np.eye(len(magnitudes), dtype=bool)
        alone_masks = identity[pairs].any(axis=1)
        if not starts_new_pairs:
            return alone_masks
        priorities = np.abs(self._estimates) + np.sqrt(np.outer(self._strengths, self._strengths))
        pairs = _rank_pairs(priorities, self._is_eligible & np.isnan(self._in_text) & (priorities > _MIN_PRIORITY))
        return np.vstack([alone_masks, ~identity[pairs[: len(identity)]].any(axis=1)])

    def _list_confirmed_groups(self) -> list[np.ndarray]:
        in_text = np.sign(self._estimates) * self._in_text
        residual = np.sqrt(np.mean(self._surrogate.compute_held_out_residuals() ** 2))
        if residual < _MAX_PRECISE_RESIDUAL * self._value_range:
            is_linked = np.minimum(in_text, np.abs(self._estimates)) > _MIN_PRECISE_SYNERGY
            count, components = connected_components(is_linked, directed=False)
            return [np.flatnonzero(components == component) for component in range(count)]
        alone = np.sign(self._estimates) * self._alone
        means = (in_text + alone) / 2
        min_mean = np.interp(len(means), _PLAYER_COUNTS, _MIN_MEAN_SYNERGIES)
        return list(_rank_pairs(means, (np.minimum(in_text, alone) > _MIN_SYNERGY) & (means > min_mean)))

    def select_groups(self, *, allows_negation: bool) -> dict[Positions, float]:
        """Return the disjoint groups that are confirmed, each with the sum of its pairs' estimated interactions.

        Unless `allows_negation`, no group has effects of opposite signs.
        """
        synergies: dict[Positions, float] = {}
        is_grouped = np.zeros(len(self._estimates), dtype=bool)
        for group in self._list_confirmed_groups():
            if not 1 < len(group) <= MAX_REASON_WORDS or is_grouped[group].any():
                continue
            synergy = float(self._value_range * self._estimates[np.ix_(group, group)].sum())
            effects = self._surrogate.effects[group]
            cancelled_effect = (np.abs(effects).sum() - abs(effects.sum())) / 2
            if cancelled_effect <= (_MAX_CANCELLED_FRACTION * abs(synergy) if allows_negation else ZERO_TOLERANCE):
                is_grouped[group] = True
                synergies[tuple(group.tolist())] = synergy
        return synergies
