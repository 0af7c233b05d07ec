"""The picture of the reasons: the text coloured by reason, above a waterfall. Lengths are in inches."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import regex
from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch, Patch

from hexp import summary
from hexp.explanation import Explanation
from hexp.views import view_model
from hexp.views.style import (
    FAINT,
    FOREGROUND,
    MUTED,
    NEUTRAL,
    POINTS_PER_INCH,
    Canvas,
    Picture,
    get_colors,
    sanitize_text,
)
from hexp.views.view_model import Bar

FIGURE_WIDTH = 8.0
MARGIN = 0.2
CONTENT_WIDTH = FIGURE_WIDTH - 2 * MARGIN
TITLE_Y = 0.24
SUBTITLE_Y = 0.48
RULE_Y = 0.64
FIRST_LINE_Y = 0.92
SEGMENT_NAME_WIDTH = 0.85
HIGHLIGHT_PADDING = 0.03
MIN_CONNECTOR_LENGTH = 0.25
CHART_GAP = 0.45
CHART_LEFT = 2.5
CHART_WIDTH = 3.8
AXIS_HEIGHT = 0.68
BAR_PITCH = 0.26
NOTE_PITCH = 0.19

TITLE_POINTS = 12
NOTE_POINTS = 9
CAPTION_POINTS = 8
NUMBER_SIZE_FRACTION = 0.62
HIGHLIGHT_HEIGHT_FRACTION = 1.36
BAR_HEIGHT_FRACTION = 0.62
LEGEND_INTENSITY = 0.7
NOTE_LINE_LENGTH = 112
MAX_LABEL_LENGTH = 30
MAX_TOKEN_COUNT = 350
"""A longer text is folded to the words around its reasons, and a longer unit ends in an ellipsis."""
FOLD_CONTEXT_WORDS = 10
MAX_CIRCLED_NUMBER = 10

_TOKEN = regex.compile(r"( ?)((?:(?! )\X){1,24})")
"""A line can break before a space, and after this many grapheme clusters without one."""


class TextSize(NamedTuple):
    """The font size and the line pitch for a text of up to `max_token_count` tokens."""

    max_token_count: float
    points: float
    line_pitch: float


TEXT_SIZES = (TextSize(45, 12, 0.42), TextSize(130, 9.5, 0.31), TextSize(float("inf"), 8.5, 0.245))


class Token(NamedTuple):
    """The smallest part of the text that is never broken across lines."""

    text: str
    has_space_before: bool
    bar: Bar | None = None
    is_seen: bool = False


@dataclass
class TextRun:
    """Consecutive tokens of one style on one line. They are drawn as one string, so they keep their spacing."""

    text: str
    line: int
    left: float
    right: float
    bar: Bar | None
    is_seen: bool


class ReasonsPlot:
    """Lays out and draws the reasons of one explanation."""

    def __init__(self, explanation: Explanation, max_reasons: int | None) -> None:
        self.explanation = explanation
        self.bars = view_model.build_bars(explanation, max_reasons or view_model.DEFAULT_REASON_COUNT)
        self.title = sanitize_text(summary.format_headline(explanation))
        seen_words = [explanation.words[position] for position in explanation.seen]
        self.canvas = Canvas("".join(seen_words) + self.title)
        self.token_count = sum(len(_TOKEN.findall(sanitize_text(word))) for word in seen_words)
        self.size = next(size for size in TEXT_SIZES if self.token_count <= size.max_token_count)

    def draw(self) -> Picture:
        """Return the figure."""
        canvas = self.canvas
        segments = self._lay_out_segments()
        notes = textwrap.wrap(sanitize_text(" ".join(view_model.list_notes(self.explanation))), NOTE_LINE_LENGTH)
        chart_top = self._get_y(segments[-1][-1]) + CHART_GAP
        chart_height = BAR_PITCH * max(1, len(self.bars))
        notes_top = chart_top + chart_height + AXIS_HEIGHT
        height = notes_top + NOTE_PITCH * len(notes)

        figure = canvas.create_figure(FIGURE_WIDTH, height, MARGIN)
        title_points = min(TITLE_POINTS, CONTENT_WIDTH / canvas.measure_text(self.title, 1))
        canvas.draw_text(0, TITLE_Y, self.title, title_points)
        canvas.draw_text(0, SUBTITLE_Y, view_model.format_metadata(self.explanation), CAPTION_POINTS, MUTED)
        self._draw_legend()
        canvas.draw_line([0, CONTENT_WIDTH], [RULE_Y, RULE_Y], FAINT, 0.8)
        for name, runs in zip(view_model.SEGMENT_NAMES, segments):
            if len(segments) > 1:
                canvas.draw_text(0, self._get_y(runs[0]), name, CAPTION_POINTS, MUTED)
            for run in runs:
                self._draw_run(run)
            self._draw_connectors(runs)
        chart_origin = (CHART_LEFT / FIGURE_WIDTH, 1 - (chart_top + chart_height) / height)
        self._draw_waterfall(figure.add_axes((*chart_origin, CHART_WIDTH / FIGURE_WIDTH, chart_height / height)))
        for index, line in enumerate(notes):
            canvas.draw_text(0, notes_top + NOTE_PITCH * index, line, NOTE_POINTS)
        return figure

    def _get_y(self, run: TextRun) -> float:
        return FIRST_LINE_Y + run.line * self.size.line_pitch

    def _iter_tokens(self, positions: range) -> Iterator[Token]:
        """Yield the tokens of one segment, with a count in place of each run of folded words."""
        explanation = self.explanation
        bars = view_model.map_positions_to_bars(self.bars)
        seen = set(range(len(explanation.words))) - set(explanation.truncated)
        anchors = seen
        context = view_model.FOLD_CONTEXT_WORDS
        if self.token_count > MAX_TOKEN_COUNT:
            anchors = set(bars or explanation.seen[:1])
            context = FOLD_CONTEXT_WORDS if explanation.unit == "word" else 0
        visible = {anchor + offset for anchor in anchors for offset in range(-context, context + 1)}
        for is_visible, run in groupby(positions, visible.__contains__):
            if not is_visible:
                yield Token(f"[… {summary.format_count(len(list(run)), explanation.unit)}]", has_space_before=True)
                continue
            for position in run:
                word = sanitize_text(explanation.words[position])
                if (
                    position > positions.start
                    and explanation.offsets[position][0] > explanation.offsets[position - 1][1]
                ):
                    word = f" {word}"
                matches = _TOKEN.findall(word)
                if len(matches) > MAX_TOKEN_COUNT:
                    matches[MAX_TOKEN_COUNT:] = [(" ", "…")]
                for space, text in matches:
                    yield Token(text, bool(space), bar=bars.get(position), is_seen=position in seen)

    def _lay_out_segments(self) -> list[list[TextRun]]:
        """Wrap each segment into runs. A segment starts on a new line."""
        indent = 0.0 if self.explanation.boundary is None else SEGMENT_NAME_WIDTH
        segments: list[list[TextRun]] = []
        line = -1
        for word_range in self.explanation.document.segment_ranges:
            runs: list[TextRun] = []
            for token in self._iter_tokens(range(*word_range)):
                width = self.canvas.measure_text(token.text, self.size.points)
                space = " " if token.has_space_before else ""
                continues_run = bool(runs) and runs[-1].bar is token.bar and runs[-1].is_seen == token.is_seen
                left = runs[-1].right + self.canvas.measure_text(space, self.size.points) if runs else indent
                if runs and not continues_run:
                    left += self._measure_highlight_gap(runs[-1].bar, token.bar)
                if not runs or left + width > CONTENT_WIDTH:
                    line += 1
                    left = indent
                    continues_run = False
                if continues_run:
                    runs[-1].text += space + token.text
                    runs[-1].right = left + width
                else:
                    runs.append(TextRun(token.text, line, left, left + width, bar=token.bar, is_seen=token.is_seen))
            segments.append(runs)
        return segments

    def _measure_highlight_gap(self, previous: Bar | None, following: Bar | None) -> float:
        """Return the extra width between two runs: the number after a highlight, and the padding before one."""
        gap = 0.0 if following is None else HIGHLIGHT_PADDING
        if previous is not None:
            gap += self.canvas.measure_text(str(previous.number), NUMBER_SIZE_FRACTION * self.size.points)
        return gap

    @property
    def _highlight_height(self) -> float:
        return HIGHLIGHT_HEIGHT_FRACTION * self.size.points / POINTS_PER_INCH

    def _draw_run(self, run: TextRun) -> None:
        y = self._get_y(run)
        color = FOREGROUND if run.is_seen else MUTED
        if run.bar is not None:
            background, color = get_colors(run.bar.intensity)
            top = y - self._highlight_height / 2
            highlight = FancyBboxPatch(
                (run.left - HIGHLIGHT_PADDING, top),
                width=run.right - run.left + 2 * HIGHLIGHT_PADDING,
                height=self._highlight_height,
                boxstyle="round,pad=0,rounding_size=0.04",
                facecolor=background,
                linewidth=0,
            )
            self.canvas.axes.add_patch(highlight)
            number_points = NUMBER_SIZE_FRACTION * self.size.points
            self.canvas.draw_text(run.right + HIGHLIGHT_PADDING, top, str(run.bar.number), number_points)
        style = "normal" if run.is_seen else "italic"
        self.canvas.draw_text(run.left, y, run.text, self.size.points, color, style=style)

    def _draw_connectors(self, runs: list[TextRun]) -> None:
        """Join the runs of one reason that are on the same line. Three depths keep the connectors apart."""
        for index, bar in enumerate(self.bars):
            depth = (self.size.line_pitch - self._highlight_height) * (1 + index % 3) / 5
            for first, second in pairwise(run for run in runs if run.bar is bar):
                if first.line == second.line and second.left - first.right > MIN_CONNECTOR_LENGTH:
                    y = self._get_y(first) + self._highlight_height / 2
                    start, end = ((run.left + run.right) / 2 for run in (first, second))
                    self.canvas.draw_line([start, start, end, end], [y, y + depth, y + depth, y], FOREGROUND, 0.8)

    def _draw_legend(self) -> None:
        legend = view_model.build_legend(self.explanation)
        handles = [
            Patch(color=get_colors(intensity).background, label=summary.shorten_text(label, MAX_LABEL_LENGTH))
            for label, intensity in (
                (sanitize_text(legend.positive), LEGEND_INTENSITY),
                (sanitize_text(legend.negative), -LEGEND_INTENSITY),
            )
        ]
        self.canvas.axes.legend(
            handles=handles,
            loc="center right",
            bbox_to_anchor=(CONTENT_WIDTH, SUBTITLE_Y),
            bbox_transform=self.canvas.axes.transData,
            ncols=len(handles),
            prop={"family": self.canvas.families, "size": CAPTION_POINTS},
            handlelength=1,
            borderaxespad=0,
        )

    def _format_tick_label(self, bar: Bar) -> str:
        if bar.number is None:
            return bar.label
        phrase = sanitize_text(summary.shorten_phrase(self.explanation, bar.positions, MAX_LABEL_LENGTH))
        number = chr(ord("①") + bar.number - 1) if bar.number <= MAX_CIRCLED_NUMBER else f"({bar.number})"
        return f"{phrase} {number}"

    def _draw_waterfall(self, axes: Axes) -> None:
        is_cumulative = self.explanation.baseline is not None
        for y, bar in enumerate(self.bars):
            if bar.is_total:
                axes.plot(bar.end, y, "o", color=FOREGROUND, markersize=5)
            else:
                color = NEUTRAL if bar.number is None else get_colors(bar.intensity).background
                length = bar.end - bar.start
                axes.barh(y, length, BAR_HEIGHT_FRACTION, left=bar.start, color=color, edgecolor=MUTED, linewidth=0.4)
            if is_cumulative and y > 0:
                axes.plot([bar.start, bar.start], [y - 1, y], color=MUTED, linewidth=0.6, zorder=0)
            axes.annotate(
                f"{bar.value}  {bar.note}".strip(),
                xy=(1, y),
                xycoords=("axes fraction", "data"),
                xytext=(6, 0),
                textcoords="offset points",
                va="center",
                size=NOTE_POINTS,
                weight="bold" if bar.is_total else "normal",
            )
        axes.axvline(0, color=FOREGROUND, linewidth=0.6, linestyle=":", zorder=0)
        axes.use_sticky_edges = False
        labels = [self._format_tick_label(bar) for bar in self.bars]
        axes.set_yticks(range(len(labels)), labels, family=self.canvas.families, size=NOTE_POINTS)
        for tick_label, bar in zip(axes.get_yticklabels(), self.bars):
            tick_label.set_color(MUTED if bar.number is None else FOREGROUND)
        axes.set_ylim(max(1, len(labels)) - 0.5, -0.6)
        scale = sanitize_text(summary.describe_scale(self.explanation))
        axes.set_xlabel(scale, family=self.canvas.families, size=CAPTION_POINTS, color=MUTED)
        axes.tick_params(axis="y", length=0)
        axes.tick_params(axis="x", labelsize=CAPTION_POINTS, colors=MUTED)
        axes.locator_params(axis="x", nbins=6)
        axes.spines["left"].set_visible(False)
