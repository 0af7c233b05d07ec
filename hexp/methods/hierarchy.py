"""Ju et al. (2023), Algorithm 1: build a hierarchy of word groups from any flat attribution algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import override

import numpy as np

from hexp.explanation import Group, Level, merge_into_partition
from hexp.methods.attribution import Attribution, find_first_maximum, make_singletons, merge_positions
from hexp.reasons import Positions

MERGE_RULES = ("proposed", "adjacent", "random")

type Partition = Sequence[Positions]
"""Disjoint groups of word indices, ordered by their first word."""


class GroupAttributor(ABC):
    """A flat attribution algorithm A, applied to groups of words.

    Unless it is a `RefittingAttributor`, a merge must leave the other groups' scores and interactions unchanged.
    """

    @abstractmethod
    def fit(self, partition: Partition) -> np.ndarray:
        """Make `partition` the current one, and return A(g) for each of its groups, of shape (groups,)."""

    @abstractmethod
    def compute_marginalized_scores(self, pairs: np.ndarray) -> np.ndarray:
        """Compute each group's score with the other group of its pair marginalized.

        Args:
            pairs: Indices (g, h) into the current partition, of shape (pairs, 2).

        Returns:
            A(g | h) and A(h | g), of shape (pairs, 2).
        """

    def compute_interactions(self, scores: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Compute Equation 1: phi(g, h) = |A(g) - A(g | h)| + |A(h) - A(h | g)|.

        Args:
            scores: What `fit` returned for the current partition.
            pairs: Indices (g, h) into the current partition, of shape (pairs, 2).

        Returns:
            The interactions, of shape (pairs,). An override may approximate those that cannot be the maximum.
        """
        return np.abs(scores[pairs] - self.compute_marginalized_scores(pairs)).sum(axis=1)


class RefittingAttributor(GroupAttributor):
    """An algorithm that scores all groups jointly, so that each level and each marginalization is a new fit."""

    @abstractmethod
    def refit_without(self, group_index: int) -> np.ndarray:
        """Return A(g | h) for every group g, of shape (groups,), where h is the group at `group_index`."""

    @override
    def compute_marginalized_scores(self, pairs: np.ndarray) -> np.ndarray:
        marginalized_groups, refit_indices = np.unique(pairs, return_inverse=True)
        refits = np.array([self.refit_without(group_index) for group_index in marginalized_groups])
        # Row i of `refits` lacks the group marginalized_groups[i]. Each group is read from its partner's refit.
        return refits[refit_indices[:, ::-1], pairs]


def assign_words_to_groups(partition: Partition, word_count: int) -> np.ndarray:
    """Return the index of each word's group in `partition`, of shape (word_count,). A word in no group gets -1."""
    group_indices = [-1] * word_count
    for group_index, group in enumerate(partition):
        for word in group:
            group_indices[word] = group_index
    return np.array(group_indices)


def list_pairs(group_count: int) -> np.ndarray:
    """Return every pair of indices g < h < `group_count` in lexicographic order, of shape (pairs, 2)."""
    indices = np.arange(group_count)
    return np.array(np.nonzero(indices[:, None] < indices)).T


def _list_candidate_pairs(group_count: int, merge: str, rng: np.random.Generator) -> np.ndarray:
    if merge == "adjacent":
        return np.column_stack([np.arange(group_count - 1), np.arange(1, group_count)])
    pairs = list_pairs(group_count)
    return pairs[[rng.integers(len(pairs))]] if merge == "random" else pairs


def count_merges(word_count: int, layers: int | None) -> int:
    """Return the number of merges in a hierarchy of at most `layers` levels."""
    return min(word_count, layers or word_count) - 1


def build_hierarchy(
    attributor: GroupAttributor, word_count: int, rng: np.random.Generator, *, merge: str, layers: int | None
) -> Attribution:
    """Run Algorithm 1: start from single words, and repeatedly merge the two groups that interact most.

    Args:
        attributor: The flat algorithm.
        word_count: The number of words.
        rng: The generator for random merges.
        merge: Which pairs are candidates: ``proposed`` (all), ``adjacent``, or one ``random`` pair. Of tied
            candidates, the first wins.
        layers: The maximum number of levels, or None to merge until one group is left.

    Returns:
        The word scores and a group for each merge. If `attributor` refits, every level's scores too.
    """
    refits = isinstance(attributor, RefittingAttributor)
    partition = make_singletons(word_count)
    scores = word_scores = attributor.fit(partition)
    fits = [Level(partition, tuple(scores.tolist()))]
    groups: list[Group] = []
    unchanged_interactions = None
    merged_index = 0
    for _ in range(count_merges(word_count, layers)):
        pairs = _list_candidate_pairs(len(partition), merge, rng)
        if unchanged_interactions is None:
            interactions = attributor.compute_interactions(scores, pairs)
        else:
            is_new = _select_pairs_with(pairs, merged_index)
            interactions = np.empty(len(pairs))
            interactions[~is_new] = unchanged_interactions
            interactions[is_new] = attributor.compute_interactions(scores, pairs[is_new])
        best = find_first_maximum(interactions)
        # The merged group starts with the first child's first word, so it takes that child's index.
        merged_index, removed_index = pairs[best].tolist()
        children = (partition[merged_index], partition[removed_index])
        partition = merge_into_partition(partition, merge_positions(*children))
        scores = attributor.fit(partition)
        groups.append(Group(partition[merged_index], float(scores[merged_index]), children, float(interactions[best])))
        if refits:
            fits.append(Level(partition, tuple(scores.tolist())))
        elif merge != "random":
            is_obsolete = _select_pairs_with(pairs, merged_index) | _select_pairs_with(pairs, removed_index)
            unchanged_interactions = interactions[~is_obsolete]
    return Attribution(word_scores, groups, fits if refits else ())


def _select_pairs_with(pairs: np.ndarray, group_index: int) -> np.ndarray:
    return (pairs[:, 0] == group_index) | (pairs[:, 1] == group_index)
