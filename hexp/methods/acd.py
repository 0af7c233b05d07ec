"""Agglomerative contextual decomposition (ACD; Singh, Murdoch and Yu 2019)."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from hexp.explanation import Group, merge_into_partition
from hexp.methods.attribution import Attribution, make_singletons, merge_positions
from hexp.reasons import Positions
from hexp.scoring import Scorer, compute_class_margins

_PERCENTILE_BY_REMAINING_WORDS = {5: 59, 4: 49, 3: 59, 2: 49, 1: 0}
"""The authors' code selects more words per round near the end."""
_PASSES_PER_GROUP = 2
"""Both the relevant and the irrelevant part go through the model."""
_GROUPS_PER_WORD = 4
"""The typical number of groups that agglomeration scores."""


def build_acd_tree(
    word_count: int, score_groups: Callable[[list[Positions]], np.ndarray], percentile: float
) -> Attribution:
    """Build ACD's tree. Each round selects the words of highest priority, and each new run of them is a group.

    A word's priority is its absolute score or, next to a selected run, the absolute change in that run's score when
    the word joins it.

    Args:
        word_count: The number of words.
        score_groups: Returns the scores of groups of word indices, of shape (groups,).
        percentile: The percentile of the unselected words' priorities from which a word is selected.
    """
    scores: dict[Positions, float] = {}

    def score_new_groups(candidates: Sequence[Positions]) -> None:
        if new_groups := list(dict.fromkeys(group for group in candidates if group not in scores)):
            scores.update(zip(new_groups, score_groups(new_groups).tolist()))

    partition = make_singletons(word_count)
    score_new_groups(partition)
    word_scores = [scores[word] for word in partition]
    priorities = np.abs(word_scores)
    is_selected = np.zeros(word_count, dtype=bool)
    groups = []
    while remaining_count := int((~is_selected).sum()):
        round_percentile = _PERCENTILE_BY_REMAINING_WORDS.get(remaining_count, percentile)
        is_selected |= priorities >= np.percentile(priorities[~is_selected], round_percentile)
        runs = [tuple(run) for selected, run in groupby(range(word_count), is_selected.__getitem__) if selected]
        extensions = [
            (run, neighbor, merge_positions(run, (neighbor,)))
            for run in runs
            for neighbor in (run[0] - 1, run[-1] + 1)
            if 0 <= neighbor < word_count
        ]
        score_new_groups([*runs, *(extended_run for _, _, extended_run in extensions)])
        for run in runs:
            if run not in partition:
                children = tuple(group for group in partition if run[0] <= group[0] <= run[-1])
                groups.append(Group(run, scores[run], children))
                partition = merge_into_partition(partition, run)
        for run, neighbor, extended_run in extensions:
            priorities[neighbor] = abs(scores[extended_run] - scores[run])
    return Attribution(word_scores, groups, passes=_PASSES_PER_GROUP * len(scores))


def explain_acd(scorer: Scorer, rng: np.random.Generator, *, percentile: float = 99.5) -> Attribution:
    """Build ACD's tree. A span's score is the target's margin in the part of the logits that is due to the span.

    Args:
        scorer: The text's scorer.
        rng: Unused.
        percentile: See `build_acd_tree`.

    Raises:
        InputError: There are no decomposition rules for the model's architecture.
    """
    from hexp.methods.decomposition import decompose_logits  # It imports torch.

    def score_groups(groups: list[Positions]) -> np.ndarray:
        relevant_logits, _ = decompose_logits(scorer, groups)
        scorer.advance(_PASSES_PER_GROUP * len(groups))
        if scorer.model.output != "single-label":
            return relevant_logits[:, scorer.target]
        return compute_class_margins(relevant_logits, scorer.target)

    return build_acd_tree(scorer.word_count, score_groups, percentile)


def estimate_acd_calls(word_count: int, percentile: float) -> int:
    """Return the typical number of forward passes for `word_count` words."""
    return _PASSES_PER_GROUP * _GROUPS_PER_WORD * word_count
