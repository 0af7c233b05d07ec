"""The result of every method: immutable values that convert to and from JSON."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self, overload, override

from hexp.errors import InputError, check_format, check_integer
from hexp.migrations import migrate_explanation
from hexp.reasons import ClassEffects, Counterfactual, Positions, Reason, derive_reasons
from hexp.summary import summarize_explanation
from hexp.text import Document, Span, Text, get_segments, join_segments

FORMAT = "hexp-explanation"
VERSION = 3

type ScoredGroup = tuple[Positions, float]


@dataclass(frozen=True)
class Group:
    """A node of the hierarchy: words that are scored together.

    Attributes:
        positions: The words' positions. They need not be adjacent.
        score: How much the group supports the target class, on the method's own scale.
        children: The positions of each group that was merged into it.
        interaction: How strongly the children interact, if the method measures that.
        label: The class that the group predicts by itself (SFFA only).
        resolved: False if the budget ran out before its words were scored individually.
    """

    positions: Positions
    score: float
    children: tuple[Positions, ...] = ()
    interaction: float | None = None
    label: str | None = None
    resolved: bool = True

    @property
    def adjacent(self) -> bool:
        """Whether the words form one contiguous span."""
        return self.positions[-1] - self.positions[0] + 1 == len(self.positions)


class Level(NamedTuple):
    """One layer of the hierarchy: a partition of the words, ordered by first word, and each group's score."""

    groups: tuple[Positions, ...]
    scores: tuple[float, ...]


def merge_into_partition(partition: Iterable[Positions], merged_group: Positions) -> tuple[Positions, ...]:
    """Return `partition` with `merged_group` in place of the groups that it covers."""
    merged_positions = set(merged_group)
    other_groups = [group for group in partition if group[0] not in merged_positions]
    return tuple(sorted([*other_groups, merged_group]))


def rank_groups(scored_groups: Iterable[ScoredGroup]) -> list[ScoredGroup]:
    """Sort by descending score, and drop NaN. A tie goes to the smaller group, then to the earlier one."""
    with_scores = [(positions, score) for positions, score in scored_groups if not math.isnan(score)]
    return sorted(with_scores, key=lambda item: (-item[1], len(item[0]), item[0]))


def _select_greedily(ranking: Iterable[ScoredGroup], k: int) -> ScoredGroup:
    """Apply Ju et al.'s Algorithm 2. Returns at most `k` positions, and the summed scores of the selected groups."""
    selected: dict[int, None] = {}
    total_score = 0.0
    for positions, score in ranking:
        if len(positions) <= k - len(selected):
            selected.update(dict.fromkeys(positions))
            total_score += score
    return tuple(selected), total_score


class ExplanationMixin:
    """What an `Explanation` shares with the lighter record of one in a run."""

    __slots__ = ()
    words: tuple[str, ...]
    offsets: tuple[Span, ...]
    boundary: int | None
    predicted: str
    gold: str | None
    predicted_labels: tuple[str, ...] | None
    gold_labels: tuple[str, ...] | None

    @property
    def is_error(self) -> bool | None:
        """Whether the prediction differs from the gold label, or None if the text has no gold label."""
        if self.predicted_labels is None:
            return None if self.gold is None else self.gold != self.predicted
        if self.gold_labels is not None:
            return set(self.gold_labels) != set(self.predicted_labels)
        return None if self.gold is None else self.gold not in self.predicted_labels

    def crosses_boundary(self, positions: Positions) -> bool:
        """Return whether `positions` has words of both texts of a pair."""
        return self.boundary is not None and positions[0] < self.boundary <= positions[-1]

    def phrase(self, positions: Sequence[int]) -> str:
        """Return the words at `positions` as text, with ``…`` for a gap and ``‖`` between a pair's texts."""
        ordered = sorted(positions)
        separators = ["", *(self._get_separator(left, right) for left, right in pairwise(ordered))]
        return "".join(separator + self.words[position] for separator, position in zip(separators, ordered))

    def _get_separator(self, left: int, right: int) -> str:
        if self.crosses_boundary((left, right)):
            return " ‖ "
        if right > left + 1:
            return " … "
        return " " if self.offsets[right][0] > self.offsets[left][1] else ""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(ExplanationMixin):
    """Why a model gave one text its prediction.

    The attributes from `versus` to `removals` are HE-fast's, and are None or empty for other methods.

    Attributes:
        text, words, offsets, boundary: The input, as in `hexp.text.Document`.
        predicted: The predicted class.
        target: The class that is explained.
        probability: The model's output for `target`.
        method, method_version, settings: The method, and the options that it ran with.
        word_scores: Each word's score. It is NaN for a word that is truncated, fixed, or in an unresolved group.
        groups: The nodes of two words or more, children before parents.
        calls: The number of distinct masked texts that the model evaluated.
        id: The text's id in a run.
        gold: The text's true class, if it was given.
        model, revision, output: The model's name, its commit on the hub, and its output type.
        word_labels: Each word's own class (SFFA only).
        fits: The levels, for a method that fits each one separately, so that they do not follow from `groups`.
        reasons: Disjoint words and groups, by descending absolute effect. The default derives them from the scores.
        versus: The class that `target` is contrasted with, or None for all others.
        scale: ``log-odds`` or ``output``: the unit of `baseline`, `value` and the effects.
        baseline, value: The target's score with every word masked, and with none.
        word_effects: Each word's estimated Shapley value. They sum to ``value - baseline``.
        flip: The smallest removal found that changes the prediction.
        enough: The smallest set of words found that keeps three quarters of the margin by itself.
        fidelity: The surrogate's leave-one-out R squared, or None if no mask was held out.
        removals: By ascending size, each measured removal that lowers the target more than any smaller one.
        predicted_probability: The model's output for `predicted`. It is None only in some files before version 3.
        predicted_labels, gold_labels: For a multi-label model, every label that is predicted, and that is true.
        class_count: The number of the model's outputs. It is None in files before version 3.
        model_hash: A hash of everything that determines the model's outputs, where that can be read.
        noise: How far `value` moved when HE-fast evaluated the text again. It is 0 for a deterministic model.
        other_classes: HE-fast's effects on up to five classes besides `target`. It is empty for a binary classifier,
            whose other class has the opposite effects, and with `versus`.
    """

    text: Text
    words: tuple[str, ...]
    offsets: tuple[Span, ...]
    boundary: int | None
    predicted: str
    target: str
    probability: float
    method: str
    word_scores: tuple[float, ...]
    groups: tuple[Group, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    calls: int = 0
    id: str | int | None = None
    gold: str | None = None
    model: str = ""
    word_labels: tuple[str | None, ...] | None = None
    fits: tuple[Level, ...] = ()
    method_version: int = 1
    revision: str | None = None
    output: str = "single-label"
    versus: str | None = None
    scale: str | None = None
    baseline: float | None = None
    value: float | None = None
    word_effects: tuple[float, ...] | None = None
    reasons: tuple[Reason, ...] = None  # type: ignore[assignment]  # __post_init__ replaces None.
    flip: Counterfactual | None = None
    enough: Counterfactual | None = None
    fidelity: float | None = None
    removals: tuple[Positions, ...] = ()
    predicted_probability: float | None = None
    predicted_labels: tuple[str, ...] | None = None
    gold_labels: tuple[str, ...] | None = None
    class_count: int | None = None
    model_hash: str | None = None
    noise: float | None = None
    other_classes: tuple[ClassEffects, ...] = ()

    def __post_init__(self) -> None:
        if self.reasons is None:
            object.__setattr__(self, "reasons", derive_reasons(self.nodes))

    @property
    def unit(self) -> str:
        """The noun for one element of `words`: word, sentence or unit."""
        return {"sentence": "sentence", "custom": "unit"}.get(self.settings.get("unit", ""), "word")

    def summary(self) -> str:
        """Return the explanation in a few plain sentences."""
        return summarize_explanation(self)

    @property
    def document(self) -> Document:
        """The text with its words."""
        return Document(self.text, self.words, self.offsets, self.boundary)

    @cached_property
    def unresolved(self) -> Positions:
        """The words that the model read, but that have only their group's score."""
        return tuple(sorted(position for group in self.groups if not group.resolved for position in group.positions))

    @cached_property
    def seen(self) -> Positions:
        """The words that the model read, without those that were truncated or are in a `fixed` text."""
        scored = {position for position, score in enumerate(self.word_scores) if not math.isnan(score)}
        return tuple(sorted(scored.union(self.unresolved)))

    @cached_property
    def truncated(self) -> Positions:
        """The words that the model did not read. Those of a `fixed` text are not counted."""
        fixed_positions = self.document.get_fixed_positions(self.settings.get("fixed"))
        return tuple(sorted(set(range(len(self.words))).difference(self.seen, fixed_positions)))

    @cached_property
    def nodes(self) -> tuple[Group, ...]:
        """Every scored word as a group of one, followed by `groups`."""
        labels = self.word_labels or (None,) * len(self.words)
        word_nodes = [
            Group((position,), score, label=labels[position])
            for position, score in enumerate(self.word_scores)
            if not math.isnan(score)
        ]
        return (*word_nodes, *self.groups)

    @property
    def leaf_level(self) -> Level:
        """The finest partition, computed without the other levels."""
        return _build_level((node.positions, node.score) for node in self.nodes if not node.children)

    @cached_property
    def levels(self) -> Sequence[Level]:
        """The finest partition, and the partition after each merge."""
        return self.fits or _LazyLevels(self)

    @cached_property
    def _ranked_nodes(self) -> list[ScoredGroup]:
        return rank_groups((node.positions, node.score) for node in self.nodes)

    def select(self, k: int, *, level: int | None = None) -> Positions:
        """Select the `k` most important words, by Ju et al.'s Algorithm 2.

        Groups are taken by descending score while they fit into `k`. If the levels are separate fits, each makes its
        own selection, and the fullest one with the largest summed score is returned. HE-fast instead returns the
        best removal that it measured, extended by descending word effect.

        Args:
            k: The number of words.
            level: An index into `levels`, to select from that level alone.

        Returns:
            At most `k` positions, those of the most important group first.

        Raises:
            InputError: `k` is not an integer >= 0.
        """
        check_integer("k", k, minimum=0)
        if level is not None or self.fits:
            levels = self.levels if level is None else [self.levels[level]]
            selections = [_select_greedily(rank_groups(zip(groups, scores)), k) for groups, scores in levels]
            positions, _ = max(selections, key=lambda selection: (len(selection[0]), selection[1]))
            return positions
        if self.word_effects is not None:
            removal = set(next((removal for removal in reversed(self.removals) if len(removal) <= k), ()))
            ranking = rank_groups(((position,), effect) for position, effect in enumerate(self.word_effects))
            by_effect = [position for (position,), _ in ranking]
            return tuple(sorted(by_effect, key=lambda position: position not in removal)[:k])
        if not self.unresolved:
            return _select_greedily(self._ranked_nodes, k)[0]
        # If whole groups do not fill k, take part of a supporting block before any word with a negative score.
        positions, _ = _select_greedily((node for node in self._ranked_nodes if node[1] > 0), k)
        remainder = [position for leaf, _ in rank_groups(zip(*self.leaf_level)) for position in leaf]
        return tuple(dict.fromkeys([*positions, *remainder]))[:k]

    def strongest(self, min_words: int = 2, max_words: int | None = None) -> Group | None:
        """Find the highest-scoring node within a range of sizes.

        Args:
            min_words: The minimum size.
            max_words: The maximum size. By default there is none.

        Returns:
            The node, or None if none has such a size. The whole text is returned only if no other node qualifies.
        """
        max_words = len(self.words) if max_words is None else max_words
        candidates = [node for node in self.nodes if min_words <= len(node.positions) <= max_words]
        candidates = [node for node in candidates if len(node.positions) < len(self.seen)] or candidates
        return min(candidates, key=lambda node: (-node.score, len(node.positions), node.positions), default=None)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable data in the format ``hexp-explanation``. NaN becomes None."""
        values = {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}
        values["fits"] = [level._asdict() for level in self.fits]
        return {"format": FORMAT, "version": VERSION, **_to_json_value(values)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild an explanation.

        Args:
            data: What `to_dict` returned, in this or any earlier release.

        Raises:
            InputError: `data` has another format or a newer version, or a field is missing or invalid.
        """
        check_format(data, FORMAT, VERSION)
        try:
            data = migrate_explanation(data)
            stored_names = [attribute.name for attribute in fields(cls) if data.get(attribute.name) is not None]
            values = {name: _convert_lists_to_tuples(data[name]) for name in stored_names}
            values["boundary"] = data["boundary"]
            values["text"] = join_segments(get_segments(values["text"]))
            for name in {"word_scores", "word_effects"} & values.keys():
                values[name] = tuple(math.nan if score is None else score for score in values[name])
            for name in {"flip", "enough"} & values.keys():
                values[name] = Counterfactual(**values[name])
            item_types = {"reasons": Reason, "groups": Group, "fits": Level, "other_classes": ClassEffects}
            for name in item_types.keys() & values.keys():
                values[name] = tuple(item_types[name](**item) for item in values[name])
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise InputError(f"The stored explanation is damaged: {error!r}.") from error

    @override
    def __eq__(self, other: object) -> bool:
        """Compare by value. Unlike the generated comparison, this treats NaN scores as equal."""
        return isinstance(other, Explanation) and self.to_dict() == other.to_dict()

    @override
    def __hash__(self) -> int:
        return hash((self.text, self.method, self.target))

    @override
    def __repr__(self) -> str:
        return (
            f"<Explanation by {self.method} of {self.target!r} ({self.probability:.3f}): "
            f"{len(self.words)} words, {len(self.groups)} groups, {self.calls} calls>"
        )

    def _repr_png_(self) -> bytes:
        """Render for Jupyter. This is the package's only import from a higher layer."""
        from hexp.views.plots import render_png

        return render_png(self)


def _build_level(scored_groups: Iterable[ScoredGroup]) -> Level:
    ordered = sorted(scored_groups)
    return Level(tuple(positions for positions, _ in ordered), tuple(score for _, score in ordered))


class _LazyLevels(Sequence[Level]):
    """Builds each level on access, because all levels together take memory quadratic in the word count."""

    def __init__(self, explanation: Explanation) -> None:
        self._leaves = explanation.leaf_level
        self._merges = [group for group in explanation.groups if group.children]

    @override
    def __len__(self) -> int:
        return len(self._merges) + 1

    @overload
    def __getitem__(self, index: int) -> Level: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Level, ...]: ...

    @override
    def __getitem__(self, index: int | slice) -> Level | tuple[Level, ...]:
        merge_counts = range(len(self))
        if isinstance(index, slice):
            return tuple(self[merge_count] for merge_count in merge_counts[index])
        by_first_word = {positions[0]: (positions, score) for positions, score in zip(*self._leaves)}
        for group in self._merges[: merge_counts[index]]:
            for child in group.children:
                del by_first_word[child[0]]
            by_first_word[group.positions[0]] = group.positions, group.score
        return _build_level(by_first_word.values())

    @override
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == tuple(other)


def _to_json_value(value: Any) -> Any:
    match value:
        case tuple() | list():
            # Most items are positions, for which the recursive call would be most of the time.
            return [item if type(item) is int else _to_json_value(item) for item in value]
        case float():
            return None if math.isnan(value) else float(value)
        case {}:
            return {key: _to_json_value(item) for key, item in value.items()}
        case Group() | Reason() | Counterfactual() | ClassEffects():
            return _to_json_value(vars(value))
    return value


def _convert_lists_to_tuples(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(item if type(item) is int else _convert_lists_to_tuples(item) for item in value)
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    return value
