"""Reasons: the disjoint words and groups that every view of an explanation shows, and the rule that selects them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

type Positions = tuple[int, ...]
"""Word indices in ascending order. A pair's second text continues the numbering of its first."""

MAX_REASON_COUNT = 12
MIN_EFFECT_FRACTION = 0.1
"""A reason has at least this fraction of the largest absolute effect."""
MIN_SYNERGY_FRACTION = 0.5
"""A scored group replaces its children if its synergy exceeds this fraction of the largest of their scores."""
MAX_REASON_WORDS = 4
ZERO_TOLERANCE = 1e-9
"""A smaller effect is a rounding error."""


@dataclass(frozen=True)
class Reason:
    """A word, a few words that act together, or a span of a long text.

    Attributes:
        positions: The words' positions.
        effect: How far they move the score toward the target: the sum of their words' effects.
        synergy: Their joint effect minus their separate effects. It is 0 for one word, negative where the words are
            redundant, and None where the method does not estimate it.
        standard_error: The standard error of `effect`, or None where the method does not estimate it.
    """

    positions: Positions
    effect: float
    synergy: float | None = 0.0
    standard_error: float | None = None


@dataclass(frozen=True)
class Counterfactual:
    """A measured prediction on the text with some words removed, or with only those words kept.

    Attributes:
        positions: The words that were removed or kept.
        predicted: The class that the model then predicted.
        probability: That class's probability.
    """

    positions: Positions
    predicted: str
    probability: float


@dataclass(frozen=True)
class ClassEffects:
    """What the model calls of an explanation show about a class other than its target.

    Attributes:
        label: The class.
        probability, baseline, value: As in `Explanation`, for this class.
        word_effects: Each word's estimated Shapley value for this class, or None for a word that was not scored.
        node_scores: This class's score for each of `Explanation.nodes`.
    """

    label: str
    probability: float
    baseline: float
    value: float
    word_effects: tuple[float | None, ...]
    node_scores: tuple[float, ...]


class ScoredNode(Protocol):
    """The fields of `hexp.Group` from which reasons are derived."""

    @property
    def positions(self) -> Positions: ...
    @property
    def score(self) -> float: ...
    @property
    def children(self) -> tuple[Positions, ...]: ...


def select_reasons(
    effects: Mapping[Positions, float], synergies: Mapping[Positions, float | None]
) -> tuple[Reason, ...]:
    """Select the reasons that are not negligible.

    Args:
        effects: The effect of each of several disjoint groups, usually single words.
        synergies: The synergy of each group that is one reason. It replaces the entries of `effects` that it
            covers. If it has no entry of its own, its effect is the sum of its words' effects.

    Returns:
        Up to `MAX_REASON_COUNT` reasons, by descending absolute effect.
    """
    grouped_positions = {position for group in synergies for position in group}
    candidates = [
        Reason(positions, effect, 0.0 if len(positions) == 1 else None)
        for positions, effect in effects.items()
        if positions[0] not in grouped_positions
    ]
    for group, synergy in synergies.items():
        effect = effects[group] if group in effects else sum(effects[position,] for position in group)
        candidates.append(Reason(group, effect, synergy))
    threshold = max(MIN_EFFECT_FRACTION * max(abs(reason.effect) for reason in candidates), ZERO_TOLERANCE)
    # Words that cancel each other, as in a negation, have a small effect and a large synergy.
    reasons = [reason for reason in candidates if max(abs(reason.effect), abs(reason.synergy or 0) / 2) > threshold]
    reasons.sort(key=lambda reason: (-abs(reason.effect), reason.positions))
    return tuple(reasons[:MAX_REASON_COUNT])


def derive_reasons(nodes: Sequence[ScoredNode]) -> tuple[Reason, ...]:
    """Derive reasons from the scores of a hierarchy, for a method that estimates no effects.

    A small group replaces its children only if its score is far from the sum of theirs. Otherwise a strong word
    would be listed together with whatever was merged into it.

    Args:
        nodes: The words and groups, children before parents.

    Returns:
        The reasons, as from `select_reasons`.
    """
    effects = {node.positions: node.score for node in nodes if not node.children}
    if not effects:
        return ()
    min_synergy = MIN_EFFECT_FRACTION * max(map(abs, effects.values()))
    synergies: dict[Positions, None] = {}
    for node in nodes:
        if not node.children or len(node.positions) > MAX_REASON_WORDS:
            continue
        if not all(child in effects for child in node.children):
            continue
        child_scores = [effects[child] for child in node.children]
        largest_score = max(map(abs, [*child_scores, node.score]))
        if abs(sum(child_scores) - node.score) > max(MIN_SYNERGY_FRACTION * largest_score, min_synergy):
            for child in node.children:
                del effects[child]
                synergies.pop(child, None)
            effects[node.positions] = node.score
            synergies[node.positions] = None
    return select_reasons(effects, synergies)
