"""`Attribution`, which every method returns, and helpers for groups of word indices."""

import math
from collections.abc import Iterable, Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np

from hexp.explanation import Group, Level
from hexp.reasons import ClassEffects, Counterfactual, Positions, Reason
from hexp.scoring import Scorer

TIE_TOLERANCE = 1e-14
"""Scores that differ by less are equal up to float64 rounding."""


@dataclass
class Attribution:
    """A method's result, in which words are numbered as the `Scorer` numbers them.

    Every attribute but `passes` becomes the field of `Explanation` that has the same name.

    Attributes:
        passes: The number of forward passes that bypassed the scorer. They are added to the call count.
    """

    word_scores: Sequence[float] | np.ndarray
    groups: Sequence[Group] = ()
    fits: Sequence[Level] = ()
    word_labels: Sequence[str] | None = None
    passes: int = 0
    word_effects: np.ndarray | None = None
    reasons: Sequence[Reason] | None = None
    flip: Counterfactual | None = None
    enough: Counterfactual | None = None
    removals: Sequence[Positions] = ()
    scale: str | None = None
    versus: str | None = None
    baseline: float | None = None
    value: float | None = None
    fidelity: float | None = None
    noise: float | None = None
    other_classes: Sequence[ClassEffects] = ()

    def to_explanation_fields(self, scorer: Scorer) -> dict[str, Any]:
        """Return keyword arguments for `Explanation`, with words numbered by their position in the document."""
        positions = scorer.positions.tolist()
        document_length = len(scorer.document.words)

        def fill_unseen[T](values: Iterable[T], missing: T) -> tuple[T, ...]:
            by_position = dict(zip(positions, values, strict=True))
            return tuple(by_position.get(position, missing) for position in range(document_length))

        def renumber_groups(groups: Iterable[Positions]) -> tuple[Positions, ...]:
            if len(positions) == document_length:
                return tuple(groups)
            return tuple(tuple(positions[index] for index in group) for group in groups)

        def renumber_positions[T: (Group, Reason, Counterfactual)](item: T) -> T:
            return replace(item, positions=renumber_groups([item.positions])[0])

        groups = self.groups
        if len(positions) < document_length:
            groups = [replace(renumber_positions(group), children=renumber_groups(group.children)) for group in groups]
        fields = vars(self) | {
            "word_scores": fill_unseen(map(float, self.word_scores), math.nan),
            "word_labels": None if self.word_labels is None else fill_unseen(self.word_labels, None),
            "word_effects": None if self.word_effects is None else fill_unseen(self.word_effects.tolist(), math.nan),
            "groups": tuple(groups),
            "fits": tuple(Level(renumber_groups(level.groups), level.scores) for level in self.fits),
            "reasons": None if self.reasons is None else tuple(map(renumber_positions, self.reasons)),
            "flip": None if self.flip is None else renumber_positions(self.flip),
            "enough": None if self.enough is None else renumber_positions(self.enough),
            "removals": renumber_groups(self.removals),
            "other_classes": tuple(
                replace(other, word_effects=fill_unseen(other.word_effects, None)) for other in self.other_classes
            ),
        }
        del fields["passes"]
        return fields


def make_singletons(word_count: int) -> tuple[Positions, ...]:
    """Return the partition in which each of `word_count` words is a group."""
    return tuple((index,) for index in range(word_count))


def make_span(start: int, stop: int) -> Positions:
    """Return the word indices from `start` up to, but not including, `stop`."""
    return tuple(range(start, stop))


def merge_positions(first: Positions, second: Positions) -> Positions:
    """Return the sorted union of the disjoint groups `first` and `second`."""
    return tuple(sorted(first + second))


def find_first_maximum(values: np.ndarray) -> int:
    """Return the index of the first of `values` that is within `TIE_TOLERANCE` of the maximum."""
    return int((values >= values.max() - TIE_TOLERANCE).argmax())
