"""What every view shows of an explanation, as plain data.

This module selects, orders and formats. The pictures, the HTML fragment, the terminal and the browser only lay out its
result, so they cannot disagree.
"""

import copy
import math
from collections.abc import Sequence
from itertools import groupby

import msgspec
import numpy as np
from scipy.special import expit

from hexp import summary
from hexp.explanation import Explanation, Group, Level
from hexp.methods.explainer import UNMASKED_METHODS
from hexp.reasons import MAX_REASON_WORDS, ClassEffects, Positions, select_reasons
from hexp.text import get_segments

DEFAULT_REASON_COUNT = 8
DEFAULT_GROUP_COUNT = 10
"""The number of groups that a tree shows if its text is too long for all of them."""
MAX_WHOLE_TREE_WORDS = 40
MAX_WHOLE_SPAN_TREE_WORDS = 60
MAX_UNFOLDED_WORDS = 250
"""A longer text is folded to the words around its displayed groups and its strongest words."""
FOLD_CONTEXT_WORDS = 2
SMALL_SPAN_WORDS = 6
MAX_CELL_LENGTH = 40
MAX_CLASS_LABEL_LENGTH = 14
MAX_BAR_LABEL_LENGTH = 60
DIFFUSE_SCALE_FRACTION = 0.25
"""Full colour needs at least this fraction of the summed word effects, so that diffuse evidence stays pale."""
RELATIVE_TOLERANCE = 1e-4
SPAN_TREE_METHODS = ("sffa", "hedge", "acd")
"""The methods whose groups are all contiguous, so that their hierarchy is drawn top-down."""
SEGMENT_NAMES = ("first text", "second text")


class ViewStruct(msgspec.Struct, rename="camel", omit_defaults=True):
    """The base of the view model's types. Their JSON has camel-case keys, and omits default values."""


class Legend(ViewStruct):
    """What the colours of positive and of negative scores mean."""

    positive: str
    negative: str


class Bar(ViewStruct):
    """One row of the waterfall.

    Attributes:
        label, value, note: The text before the bar, and the formatted number and the remark after it.
        start, end: The bar's ends, on the explanation's scale.
        number: The 1-based rank of the bar's reason, or None if the bar is not a reason.
        positions, intensity: The reason's words, and its signed colour strength in [-1, 1].
        is_total: Whether the row is the score of the empty or the whole text, for which `start` equals `end`.
    """

    label: str
    value: str
    start: float
    end: float
    note: str = ""
    number: int | None = None
    positions: Positions = ()
    intensity: float = 0.0
    is_total: bool = False


class Node(ViewStruct):
    """A scored word or group.

    Attributes:
        id: A word's position, or the word count plus the group's index in `Explanation.groups`.
        score, intensity: The formatted score, and the signed colour strength in [-1, 1].
        label: The class that the node predicts by itself (SFFA only).
        changes_label: Whether `label` differs from a child's.
    """

    id: int
    score: str
    intensity: float
    label: str | None = None
    changes_label: bool = False


class TreeRow(ViewStruct):
    """One layer, numbered by its merge, or one level of a span tree, numbered by its depth."""

    number: int
    nodes: list[Node]


class WordCell(ViewStruct):
    """One cell of a tree's bottom row.

    Attributes:
        text: The word, or an ellipsis for a run of folded words.
        position: The word's position, or None for folded words.
        node: The word's node, or None if the model did not read it.
        is_block: Whether `node` is an unresolved group, whose score the word shares with its neighbours.
    """

    text: str
    position: int | None = None
    node: Node | None = None
    is_block: bool = False


class Tree(ViewStruct):
    """A hierarchy, as rows of groups above a row of words.

    Attributes:
        is_top_down: True for Babiker et al.'s tree of spans (their Figure 2), and False for Ju et al.'s layers,
            in which each row has one merged group (their Figure 4).
        rows: The rows of groups, top first.
        words: The bottom row.
        hidden_count: The number of groups that `rows` omits.
        notes: Short remarks that explain the notation.
    """

    is_top_down: bool
    rows: list[TreeRow]
    words: list[WordCell]
    hidden_count: int
    notes: list[str]


def split_segments(explanation: Explanation) -> list[list[tuple[str, int | None]]]:
    """Split each segment into pieces that concatenate to it: ``(word, position)``, and ``(gap, None)``."""
    segments = []
    for text, word_range in zip(get_segments(explanation.text), explanation.document.segment_ranges):
        pieces: list[tuple[str, int | None]] = []
        cursor = 0
        for position in range(*word_range):
            start, end = explanation.offsets[position]
            pieces += [(text[cursor:start], None), (text[start:end], position)]
            cursor = end
        pieces.append((text[cursor:], None))
        segments.append([piece for piece in pieces if piece[0]])
    return segments


def format_metadata(explanation: Explanation) -> str:
    """Return the method, the call count, the mask, the fit and the id as one line."""
    fields = [explanation.method, summary.format_count(explanation.calls, "model call")]
    if (mask := explanation.settings.get("mask")) and explanation.method not in UNMASKED_METHODS:
        fields.append(f"mask {explanation.settings.get('replacement') or mask}")
    if fixed := explanation.settings.get("fixed"):
        fields.append(f"{fixed} text fixed")
    if explanation.fidelity is not None:
        fields.append(f"fit R² {max(0, explanation.fidelity):.2f}")
    if explanation.id is not None:
        fields.append(f"id {explanation.id}")
    return " · ".join(fields)


def list_notes(explanation: Explanation) -> list[str]:
    """Return the sentences of the summary that the waterfall does not show."""
    notes = [
        summary.describe_caveat(explanation),
        *summary.describe_counterfactuals(explanation),
        *summary.describe_limitations(explanation),
    ]
    return [note for note in notes if note]


def has_tree_by_default(explanation: Explanation) -> bool:
    """Return whether the default view is the tree. Effects that sum to the prediction get the waterfall."""
    return explanation.baseline is None


def find_opposite_class(explanation: Explanation, classes: Sequence[str] = ()) -> str | None:
    """Return a binary classifier's other class, or None if the model is not binary or that name is unknown.

    Args:
        explanation: The explanation.
        classes: More class names of the same model, such as those that occur in its run.
    """
    if explanation.output != "single-label" or explanation.class_count not in (2, None):
        return None
    flipped_class = explanation.flip.predicted if explanation.flip else None
    names = {*classes, explanation.predicted, explanation.gold, explanation.versus, flipped_class}
    names -= {explanation.target, None}
    # Files before version 3 have no class count. The two classes of a whole run are then taken to be all.
    is_binary = explanation.class_count == 2 or len(classes) == 2
    return names.pop() if is_binary and len(names) == 1 else None


def build_legend(explanation: Explanation, classes: Sequence[str] = ()) -> Legend:
    """Name the class that each colour supports. `classes` is as for `find_opposite_class`."""
    if explanation.output == "regression":
        subject = "the score" if explanation.class_count == 1 else explanation.target
        return Legend(positive=f"raises {subject}", negative=f"lowers {subject}")
    opposite_class = explanation.versus or find_opposite_class(explanation, classes)
    negative = f"against {explanation.target}" if opposite_class is None else f"toward {opposite_class}"
    return Legend(positive=f"toward {explanation.target}", negative=negative)


def swap_target(explanation: Explanation, opposite_class: str) -> Explanation:
    """Restate a binary classifier's explanation for `opposite_class`: an effect for one class is against the other."""

    def negate(scores: Sequence[float]) -> tuple[float, ...]:
        return tuple(-score for score in scores)

    def complement(score: float | None) -> float | None:
        if score is None:
            return None
        is_probability = explanation.scale == "output" and explanation.versus is None
        return 1 - score if is_probability else -score

    return copy.replace(
        explanation,
        target=opposite_class,
        versus=None if explanation.versus is None else explanation.target,
        probability=1 - explanation.probability,
        baseline=complement(explanation.baseline),
        value=complement(explanation.value),
        word_scores=negate(explanation.word_scores),
        word_effects=None if explanation.word_effects is None else negate(explanation.word_effects),
        groups=tuple(copy.replace(group, score=-group.score) for group in explanation.groups),
        fits=tuple(Level(level.groups, negate(level.scores)) for level in explanation.fits),
        reasons=tuple(
            copy.replace(reason, effect=-reason.effect, synergy=reason.synergy and -reason.synergy)
            for reason in explanation.reasons
        ),
        removals=(),
    )


def _apply_class_effects(explanation: Explanation, other: ClassEffects) -> Explanation:
    """Keep the tree's groups, with the scores of the class `other`. Its reasons are single words or unsplit spans."""
    scores = {node.positions: score for node, score in zip(explanation.nodes, other.node_scores, strict=True)}
    word_effects = tuple(math.nan if effect is None else effect for effect in other.word_effects)
    leaves = explanation.leaf_level.groups
    is_multi_label = explanation.output == "multi-label"  # Its counterfactuals concern the target, not the prediction.
    return copy.replace(
        explanation,
        target=other.label,
        probability=other.probability,
        baseline=other.baseline,
        value=other.value,
        word_effects=word_effects,
        word_scores=tuple(scores.get((position,), math.nan) for position in range(len(word_effects))),
        groups=tuple(
            copy.replace(group, score=scores[group.positions], interaction=None) for group in explanation.groups
        ),
        reasons=select_reasons({leaf: sum(word_effects[position] for position in leaf) for leaf in leaves}, {}),
        flip=None if is_multi_label else explanation.flip,
        enough=None if is_multi_label else explanation.enough,
        removals=(),
        other_classes=(),
    )


def restate_for_class(explanation: Explanation, target: str | None, classes: Sequence[str] = ()) -> Explanation:
    """Return the explanation for the class `target`, or `explanation` itself if that would need the model.

    `classes` is as for `find_opposite_class`.
    """
    # The logarithm of one class's probability is not the negative of the other's.
    if (
        target is not None
        and target == find_opposite_class(explanation, classes)
        and not explanation.settings.get("log")
    ):
        return swap_target(explanation, target)
    other = next((other for other in explanation.other_classes if other.label == target), None)
    return explanation if other is None else _apply_class_effects(explanation, other)


def find_strongest_words(explanation: Explanation, count: int) -> list[int]:
    """Return the positions of the `count` strongest words in either direction, those of small reasons first."""
    strengths = np.nan_to_num(np.abs(explanation.word_effects or explanation.word_scores))
    in_reasons = {
        position
        for reason in explanation.reasons
        if len(reason.positions) <= MAX_REASON_WORDS
        for position in reason.positions
    }
    return sorted(explanation.seen, key=lambda position: (position not in in_reasons, -strengths[position]))[:count]


def compute_intensities(effects: Sequence[float], word_effects: Sequence[float | None] | None) -> list[float]:
    """Scale the reasons' `effects` to colour strengths in [-1, 1]. `word_effects` may hold NaN or None."""
    total = sum(effect for effect in word_effects or () if effect is not None and not math.isnan(effect))
    limit = max([*map(abs, effects), DIFFUSE_SCALE_FRACTION * abs(total)]) or 1.0
    return [round(effect / limit, 2) for effect in effects]


def build_bars(explanation: Explanation, max_reasons: int = DEFAULT_REASON_COUNT) -> list[Bar]:
    """Build the waterfall.

    Args:
        explanation: The explanation.
        max_reasons: The maximum number of reasons.

    Returns:
        A bar for each reason, starting at zero. If the effects sum to the prediction, the bars instead lead from the
        empty text's score to the whole text's, and one more bar holds the remaining words.
    """
    reasons = explanation.reasons[:max_reasons]
    intensities = compute_intensities([reason.effect for reason in reasons], explanation.word_effects)
    largest = abs(reasons[0].effect) if reasons else 1.0
    baseline = explanation.baseline
    value = explanation.value
    bars = []
    start = baseline or 0.0
    for number, (reason, intensity) in enumerate(zip(reasons, intensities), start=1):
        bars.append(
            Bar(
                label=summary.shorten_phrase(explanation, reason.positions, MAX_BAR_LABEL_LENGTH),
                value=summary.format_effect(reason.effect, largest),
                start=start,
                end=start + reason.effect,
                note=summary.describe_synergy(explanation, reason),
                number=number,
                positions=reason.positions,
                intensity=intensity,
            )
        )
        if baseline is not None:
            start += reason.effect
    if baseline is None or value is None:
        return bars
    remaining_count = len(explanation.seen) - sum(len(reason.positions) for reason in reasons)
    if remaining_count:
        if abs(value - start) < RELATIVE_TOLERANCE * abs(value - baseline):
            start = value
        label = summary.format_count(remaining_count, f"other {explanation.unit}" if reasons else explanation.unit)
        bars.append(Bar(label=label, value=summary.format_effect(value - start, largest), start=start, end=value))

    def build_total(label: str, score: float) -> Bar:
        note = summary.format_probability(explanation, expit(score)) if explanation.scale == "log-odds" else ""
        return Bar(label, summary.format_effect(score), start=score, end=score, note=note, is_total=True)

    return [build_total(summary.describe_baseline(explanation), baseline), *bars, build_total("whole text", value)]


def map_positions_to_bars(bars: Sequence[Bar]) -> dict[int, Bar]:
    """Return the bar of each word that is in a reason."""
    return {position: bar for bar in bars for position in bar.positions}


def compute_axis_range(bars: Sequence[Bar]) -> tuple[float, float]:
    """Return the start and the non-zero length of an axis that holds zero and every bar."""
    edges = [0.0, *(edge for bar in bars for edge in (bar.start, bar.end))]
    return min(edges), max(edges) - min(edges) or 1.0


class Hierarchy:
    """An explanation's words and groups as nodes on one colour scale.

    Attributes:
        score_limit: The absolute score that gets the strongest colour. By default it is the largest one.
        merges: The groups that have children, children first.
    """

    def __init__(self, explanation: Explanation, score_limit: float | None = None) -> None:
        self.explanation = explanation
        self.score_limit = score_limit or max((abs(node.score) for node in explanation.nodes), default=0.0) or 1.0
        self._word_score_limit = score_limit or max(map(abs, explanation.leaf_level.scores), default=0.0)
        self.merges = [group for group in explanation.groups if group.children]
        self._is_top_down = bool(self.merges) and explanation.method in SPAN_TREE_METHODS
        self._labels = {node.positions: node.label for node in explanation.nodes}
        self._positions_by_id: list[Positions] = [(position,) for position in range(len(explanation.words))]
        self._positions_by_id += [group.positions for group in explanation.groups]
        self._ids = {positions: node_id for node_id, positions in enumerate(self._positions_by_id)}

    def get_positions(self, node: Node) -> Positions:
        """Return the words of `node`."""
        return self._positions_by_id[node.id]

    def list_members(self) -> list[list[int]]:
        """Return each group's children as node ids, or its words if it has none. The size is linear in the words."""
        return [
            [self._ids[child] for child in group.children] or list(group.positions) for group in self.explanation.groups
        ]

    def build_levels(self) -> list[list[Node]]:
        """Return the finest partition, and for each later level the nodes that are new or have a new score."""
        levels = [
            [self._build_node(Group(positions, score)) for positions, score in zip(*level)]
            for level in self.explanation.fits or [self.explanation.leaf_level]
        ]
        if not self.explanation.fits:
            levels += [[self._build_node(group)] for group in self.merges]
        return levels

    def build_tree(self, max_groups: int | None = None) -> Tree:
        """Arrange the hierarchy in rows.

        Args:
            max_groups: The maximum number of groups. The default is all of them if the text is short, and
                `DEFAULT_GROUP_COUNT` otherwise.
        """
        if max_groups is None:
            max_words = MAX_WHOLE_SPAN_TREE_WORDS if self._is_top_down else MAX_WHOLE_TREE_WORDS
            max_groups = len(self.merges) if len(self.explanation.seen) <= max_words else DEFAULT_GROUP_COUNT
        groups = sorted(self.merges, key=self._get_display_priority)[:max_groups]
        row_numbers = self._number_rows()

        def get_row_number(group: Group) -> int:
            return row_numbers[group.positions]

        groups.sort(key=get_row_number, reverse=not self._is_top_down)
        rows = [
            TreeRow(number, [self._build_node(group) for group in row_groups])
            for number, row_groups in groupby(groups, get_row_number)
        ]
        hidden_count = len(self.merges) - len(groups)
        words = self._build_word_cells(self._find_visible_positions(groups, hidden_count))
        return Tree(self._is_top_down, rows, words, hidden_count, self._list_tree_notes(rows, hidden_count))

    def _build_node(self, group: Group) -> Node:
        # A confident model barely reacts to one word, so the words may need more decimals than the groups.
        largest = self._word_score_limit if len(group.positions) == 1 else self.score_limit
        return Node(
            id=self._ids[group.positions],
            score=summary.format_effect(group.score, largest),
            intensity=round(group.score / self.score_limit, 3),
            label=None if group.label is None else summary.shorten_text(group.label, MAX_CLASS_LABEL_LENGTH),
            changes_label=any(self._labels[child] != group.label for child in group.children),
        )

    def _get_display_priority(self, group: Group) -> tuple[bool, float]:
        """Sort reasons first. Then come a span tree's strongest short spans, or else the first merges."""
        is_reason = any(group.positions == reason.positions for reason in self.explanation.reasons)
        is_short_span = self._is_top_down and len(group.positions) <= SMALL_SPAN_WORDS
        return not is_reason, -abs(group.score) if is_short_span else 0.0

    def _number_rows(self) -> dict[Positions, int]:
        """Return each group's depth in a span tree, or else the index of the level at which it is merged."""
        if not self._is_top_down:
            return {group.positions: level for level, group in enumerate(self.merges, start=1)}
        depths: dict[Positions, int] = {}
        for group in reversed(self.merges):
            depth = depths.setdefault(group.positions, 0)
            depths.update(dict.fromkeys(group.children, depth + 1))
        return depths

    def _find_visible_positions(self, groups: Sequence[Group], hidden_count: int) -> set[int]:
        """Exclude long runs of unseen words, and the weak stretches of a long text whose tree is not whole."""
        anchors = set(self.explanation.seen)
        if len(anchors) > MAX_UNFOLDED_WORDS and (hidden_count or not groups):
            anchors = set(find_strongest_words(self.explanation, MAX_UNFOLDED_WORDS // (2 * FOLD_CONTEXT_WORDS + 1)))
            anchors.update(position for group in groups for position in group.positions)
        return {anchor + offset for anchor in anchors for offset in range(-FOLD_CONTEXT_WORDS, FOLD_CONTEXT_WORDS + 1)}

    def _build_word_cells(self, visible_positions: set[int]) -> list[WordCell]:
        words = self.explanation.words
        leaves = {position: node for node in self.explanation.nodes if not node.children for position in node.positions}
        cells = []
        for is_visible, positions in groupby(range(len(words)), visible_positions.__contains__):
            if not is_visible:
                cells.append(WordCell("…"))
                continue
            for position in positions:
                leaf = leaves.get(position)
                cells.append(
                    WordCell(
                        text=summary.shorten_text(words[position], MAX_CELL_LENGTH),
                        position=position,
                        node=None if leaf is None else self._build_node(leaf),
                        is_block=leaf is not None and len(leaf.positions) > 1,
                    )
                )
        return cells

    def _list_tree_notes(self, rows: Sequence[TreeRow], hidden_count: int) -> list[str]:
        explanation = self.explanation
        notes = []
        if rows and not self._is_top_down:
            notes.append("layers numbered in merge order")
        if hidden_count:
            notes.append(f"{len(self.merges) - hidden_count} of {len(self.merges):,} groups shown")
        if any(node.changes_label for row in rows for node in row.nodes):
            notes.append("outlined: the label differs from a child's")
        if explanation.unresolved:
            notes.append("dashed: scored as a block")
        if unseen_count := len(explanation.truncated):
            notes.append(f"{summary.format_count(unseen_count, explanation.unit)} unseen by the model (no box)")
        return notes
