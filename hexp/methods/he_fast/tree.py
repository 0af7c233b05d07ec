"""The tree of interactions. Positions here index the players."""

from typing import NamedTuple

import numpy as np

from hexp.methods.attribution import make_singletons, merge_positions
from hexp.methods.he_fast.surrogate import Surrogate
from hexp.reasons import ZERO_TOLERANCE, Positions


class Merge(NamedTuple):
    """The two children of a node."""

    first: Positions
    second: Positions

    @property
    def positions(self) -> Positions:
        """The players of both children."""
        return merge_positions(self.first, self.second)


def build_merges(surrogate: Surrogate) -> list[Merge]:
    """Cluster the players by average linkage on their interactions. Children come before their parents."""
    groups = list(make_singletons(len(surrogate.effects)))
    summed_interactions = surrogate.interactions.copy()
    sizes = np.ones(len(groups))
    is_open = np.triu(np.ones(summed_interactions.shape, dtype=bool), 1)
    merges = []
    for _ in range(len(groups) - 1):
        # With the offset, smaller groups merge first where all interactions are rounding errors.
        linkages = (np.abs(summed_interactions) + ZERO_TOLERANCE * surrogate.value_scale) / np.outer(sizes, sizes)
        first, second = divmod(int((linkages * is_open).argmax()), len(groups))
        merges.append(Merge(groups[first], groups[second]))
        groups[first] = merges[-1].positions
        sizes[first] += sizes[second]
        summed_interactions[first] += summed_interactions[second]
        summed_interactions[:, first] += summed_interactions[:, second]
        is_open[second] = is_open[:, second] = False
    return merges
