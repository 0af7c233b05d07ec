"""Leave-one-out (LOO), and HE-LOO of Ju et al. (2023)."""

from collections.abc import Sequence
from typing import override

import numpy as np

from hexp.methods.attribution import Attribution, make_singletons
from hexp.methods.hierarchy import (
    GroupAttributor,
    Partition,
    assign_words_to_groups,
    build_hierarchy,
    count_merges,
    list_pairs,
)
from hexp.reasons import Positions
from hexp.scoring import Scorer


class LeaveOneOut(GroupAttributor):
    """A(g) = p(all) - p(all - g), and A(g | h) = p(all - h) - p(all - g - h), where p is the target's probability."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._output_without: dict[Positions, float] = {}

    @override
    def fit(self, partition: Partition) -> np.ndarray:
        self._group_indices = assign_words_to_groups(partition, self._scorer.word_count)
        new_groups = {group: index for index, group in enumerate(partition) if group not in self._output_without}
        dropped_indices = np.array(list(new_groups.values()))
        outputs = self._scorer.score_kept(self._group_indices != dropped_indices[:, None])
        self._output_without.update(zip(new_groups, outputs.tolist()))
        self._partition_outputs = np.array([self._output_without[group] for group in partition])
        return self._scorer.probability - self._partition_outputs

    @override
    def compute_marginalized_scores(self, pairs: np.ndarray) -> np.ndarray:
        kept = self._group_indices != pairs[:, :1]
        kept &= self._group_indices != pairs[:, 1:]
        without_other = self._partition_outputs[pairs[:, ::-1]]
        return without_other - self._scorer.score_kept(kept)[:, None]


def explain_loo(scorer: Scorer, rng: np.random.Generator) -> Attribution:
    """Score each word by the decrease in the target's probability when it is removed."""
    return Attribution(LeaveOneOut(scorer).fit(make_singletons(scorer.word_count)))


def explain_he_loo(
    scorer: Scorer, rng: np.random.Generator, *, merge: str = "proposed", layers: int | None = None
) -> Attribution:
    """Apply `build_hierarchy`, which documents `merge` and `layers`, to leave-one-out.

    Equation 1 becomes phi(g, h) = 2 |p(all) - p(all - g) - p(all - h) + p(all - g - h)|.
    """
    return build_hierarchy(LeaveOneOut(scorer), scorer.word_count, rng, merge=merge, layers=layers)


def estimate_loo_calls(word_count: int) -> int:
    """Count the unmasked text and each word's removal."""
    return word_count + 1


def estimate_he_loo_calls(word_count: int, merge: str, layers: int | None) -> int:
    """Return an upper bound, which is n^2 - n + 2 for a full hierarchy of n = `word_count` words."""
    calls = estimate_loo_calls(word_count)
    merge_count = count_merges(word_count, layers)
    if merge_count == 0:
        return calls
    if merge != "proposed":
        return calls + word_count + 2 * merge_count
    # After the first level, only the pairs with the merged group are new.
    return calls + word_count * (word_count - 1) // 2 + sum(range(word_count - merge_count, word_count - 1))


def compute_pairwise_interactions(scorer: Scorer, words: Sequence[int]) -> np.ndarray:
    """Compute HE-LOO's phi for every pair of single words.

    Args:
        scorer: The text's scorer.
        words: Word indices of the scorer.

    Returns:
        A symmetric array of shape (len(words), len(words)), with NaN on the diagonal.
    """
    interactions = np.full((len(words), len(words)), np.nan)
    if len(words) > 1:
        attributor = LeaveOneOut(scorer)
        scores = attributor.fit([(word,) for word in words])
        pairs = list_pairs(len(words))
        rows, columns = pairs.T
        interactions[rows, columns] = interactions[columns, rows] = attributor.compute_interactions(scores, pairs)
    return interactions
