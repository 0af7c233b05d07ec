"""The picture of a hierarchy: rows of groups above the words, wrapped into bands. Lengths are in inches."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import Rectangle

from hexp.summary import format_effect, format_headline
from hexp.views.style import FAINT, FOREGROUND, MUTED, NEUTRAL, Canvas, Picture, get_colors, sanitize_text
from hexp.views.view_model import (
    SEGMENT_NAMES,
    Hierarchy,
    Legend,
    Node,
    TreeRow,
    WordCell,
    format_metadata,
)

MAX_BAND_WIDTH = 10.5
LEFT_MARGIN = 0.9
RIGHT_MARGIN = 0.2
HEADER_LINE_HEIGHT = 0.22
FOOTER_HEIGHT = 0.55
COLOR_BAR_WIDTH = 3.6
COLOR_BAR_HEIGHT = 0.09
BOX_HEIGHT = 0.22
CAPTION_HEIGHT = 0.14
"""The height of one line of small text: a score, a label or a segment's name."""
ROW_GAP = 0.04
BAND_GAP = 0.16
CELL_GAP = 0.035
CELL_PADDING = 0.12
SEGMENT_GAP = 0.22

TITLE_POINTS = 11
WORD_POINTS = 9
NOTE_POINTS = 7.5
CAPTION_POINTS = 6.5


class Column(NamedTuple):
    """A word cell's horizontal extent."""

    cell: WordCell
    left: float
    right: float

    @property
    def center(self) -> float:
        return (self.left + self.right) / 2


class Band(NamedTuple):
    """The words that fit on one line, and the rows that have any of them."""

    columns: list[Column]
    rows: list[TreeRow]


class TreePlot:
    """Lays out and draws one tree.

    Args:
        hierarchy: The nodes and their colour scale.
        legend: The label of the colour bar, or None for no colour bar.
        max_groups: As for `Hierarchy.build_tree`.
        title: A replacement for both the headline and the line of metadata under it.
    """

    def __init__(
        self, hierarchy: Hierarchy, legend: Legend | None, max_groups: int | None = None, title: str | None = None
    ) -> None:
        self.explanation = explanation = hierarchy.explanation
        self.hierarchy = hierarchy
        self.legend = legend
        self.tree = self.hierarchy.build_tree(max_groups)
        self.title = sanitize_text(title or format_headline(explanation))
        self.subtitle = "" if title else sanitize_text(" · ".join([format_metadata(explanation), *self.tree.notes]))
        self.canvas = canvas = Canvas("".join(cell.text for cell in self.tree.words) + self.title)
        self.header_height = (3 if self.subtitle else 2) * HEADER_LINE_HEIGHT
        self.group_height = BOX_HEIGHT + CAPTION_HEIGHT if self.tree.is_top_down else BOX_HEIGHT
        self.captions_height = CAPTION_HEIGHT if explanation.word_labels is None else 2 * CAPTION_HEIGHT
        self.bands = [self._build_band(columns) for columns in self._wrap_columns()]
        content_width = max(
            *(band.columns[-1].right for band in self.bands),
            canvas.measure_text(self.title, TITLE_POINTS),
            canvas.measure_text(self.subtitle, NOTE_POINTS),
            COLOR_BAR_WIDTH,
        )
        self.width = LEFT_MARGIN + content_width + RIGHT_MARGIN
        self.height = self.header_height + sum(map(self._measure_band, self.bands)) + (FOOTER_HEIGHT if legend else 0)

    def draw(self, canvas: Canvas, top: float) -> None:
        """Draw on the figure of `canvas`, starting `top` inches below its upper edge."""
        self.canvas.figure = canvas.figure
        self.canvas.axes = canvas.axes
        self.canvas.draw_text(0, top + HEADER_LINE_HEIGHT, self.title, TITLE_POINTS)
        self.canvas.draw_text(0, top + 2 * HEADER_LINE_HEIGHT, self.subtitle, NOTE_POINTS, MUTED)
        top += self.header_height
        for band in self.bands:
            if band is not self.bands[0]:
                canvas.axes.axhline(top - BAND_GAP / 2, color=FAINT, linewidth=0.6)
            self._draw_band(band, top)
            top += self._measure_band(band)
        if self.legend:
            self._draw_color_bar(self.legend, top)

    def _measure_cell(self, cell: WordCell) -> float:
        captions = [] if cell.node is None else [cell.node.score, cell.node.label or ""]
        widths = [self.canvas.measure_text(caption, CAPTION_POINTS) for caption in captions]
        return max([self.canvas.measure_text(cell.text, WORD_POINTS), *widths]) + CELL_PADDING

    def _wrap_columns(self) -> list[list[Column]]:
        lines: list[list[Column]] = []
        for cell in self.tree.words:
            width = self._measure_cell(cell)
            starts_segment = cell.position is not None and cell.position == self.explanation.boundary
            left = lines[-1][-1].right + (SEGMENT_GAP if starts_segment else CELL_GAP) if lines else 0.0
            if not lines or left + width > MAX_BAND_WIDTH:
                lines.append([])
                left = 0.0
            lines[-1].append(Column(cell, left, left + width))
        return lines

    def _select_columns(self, node: Node, columns: Sequence[Column]) -> list[Column]:
        positions = set(self.hierarchy.get_positions(node))
        return [column for column in columns if column.cell.position in positions]

    def _find_continuations(self, node: Node, columns: Sequence[Column]) -> tuple[bool, bool]:
        """Return whether `node` has words in earlier bands than `columns`, and in later ones."""
        positions = self.hierarchy.get_positions(node)
        return positions[0] != columns[0].cell.position, positions[-1] != columns[-1].cell.position

    def _build_band(self, columns: list[Column]) -> Band:
        rows = [
            TreeRow(row.number, [node for node in row.nodes if self._select_columns(node, columns)])
            for row in self.tree.rows
        ]
        return Band(columns, [row for row in rows if row.nodes])

    def _measure_band(self, band: Band) -> float:
        height = len(band.rows) * (self.group_height + ROW_GAP) + BOX_HEIGHT + self.captions_height + BAND_GAP
        return height if self.explanation.boundary is None else height + CAPTION_HEIGHT + ROW_GAP

    def _draw_band(self, band: Band, band_top: float) -> None:
        top = band_top
        for row in band.rows:
            row_name = f"level {row.number}" if self.tree.is_top_down else str(row.number)
            name_x = RIGHT_MARGIN - LEFT_MARGIN
            self.canvas.draw_text(name_x, top + self.group_height / 2, row_name, CAPTION_POINTS, MUTED)
            draw_node = self._draw_span if self.tree.is_top_down else self._draw_layer
            for node in row.nodes:
                draw_node(node, self._select_columns(node, band.columns), top)
            top += self.group_height + ROW_GAP
        for column in band.columns:
            self._draw_word(column, top)
            if self.tree.is_top_down and band.rows and not self.tree.hidden_count and column.cell.node:
                # The stem passes behind the spans, so it shows between a word and its parent.
                self.canvas.draw_line([column.center] * 2, [band_top + BOX_HEIGHT, top], NEUTRAL, 0.6, zorder=0)
        self._draw_segment_names(band.columns, top + BOX_HEIGHT + self.captions_height + ROW_GAP)

    def _draw_box(self, left: float, right: float, top: float, height: float, node: Node, **options: Any) -> str:
        """Draw a box in the colour of `node`, and return the colour for text on it."""
        colors = get_colors(node.intensity)
        style = {"linewidth": 0.4, "edgecolor": NEUTRAL, **options}
        self.canvas.axes.add_patch(Rectangle((left, top), right - left, height, facecolor=colors.background, **style))
        return colors.text

    def _draw_layer(self, node: Node, columns: Sequence[Column], top: float) -> None:
        """Draw a group whose words need not be adjacent: a box for each word, on a line that leads to other bands."""
        middle = top + BOX_HEIGHT / 2
        self.canvas.draw_text(-CELL_PADDING, middle, node.score, NOTE_POINTS, ha="right")
        starts_earlier, ends_later = self._find_continuations(node, columns)
        left = -CELL_PADDING / 2 if starts_earlier else columns[0].left
        right = MAX_BAND_WIDTH + CELL_PADDING / 2 if ends_later else columns[-1].right
        self.canvas.draw_line([0, right], [middle, middle], FAINT, 0.5, zorder=0)
        self.canvas.draw_line([left, right], [middle, middle], MUTED, 0.8, zorder=0.5)
        for column in columns:
            text_color = self._draw_box(column.left, column.right, top, BOX_HEIGHT, node)
            self.canvas.draw_text(column.center, middle, column.cell.text, WORD_POINTS, text_color, ha="center")

    def _draw_span(self, node: Node, columns: Sequence[Column], top: float) -> None:
        """Draw a contiguous group: one box with its words, above its label and score."""
        left = columns[0].left
        right = columns[-1].right
        outline = {"edgecolor": FOREGROUND, "linewidth": 1.4} if node.changes_label else {}
        color = self._draw_box(left, right, top, self.group_height, node, **outline)
        caption = f"{node.label or ''} {node.score}"
        if self.canvas.measure_text(caption, CAPTION_POINTS) > right - left:
            caption = node.score
        center = (left + right) / 2
        prefix, suffix = ("…" if continues else "" for continues in self._find_continuations(node, columns))
        phrase = prefix + " ".join(column.cell.text for column in columns) + suffix
        self.canvas.draw_text(center, top + BOX_HEIGHT / 2, phrase, WORD_POINTS, color, ha="center")
        self.canvas.draw_text(center, top + BOX_HEIGHT + ROW_GAP, caption, CAPTION_POINTS, color, ha="center")

    def _draw_word(self, column: Column, top: float) -> None:
        node = column.cell.node
        color = MUTED
        if node is not None:
            outline = {"edgecolor": MUTED, "linewidth": 0.7, "linestyle": "--"} if column.cell.is_block else {}
            color = self._draw_box(column.left, column.right, top, BOX_HEIGHT, node, **outline)
            if column.cell.position == self.hierarchy.get_positions(node)[0]:
                for line, caption in enumerate(filter(None, [node.score, node.label])):
                    y = top + BOX_HEIGHT + (line + 0.6) * CAPTION_HEIGHT
                    self.canvas.draw_text(column.center, y, caption, CAPTION_POINTS, MUTED, ha="center")
        self.canvas.draw_text(column.center, top + BOX_HEIGHT / 2, column.cell.text, WORD_POINTS, color, ha="center")

    def _draw_segment_names(self, columns: Sequence[Column], y: float) -> None:
        boundary = self.explanation.boundary
        if boundary is None:
            return
        word_columns = [column for column in columns if column.cell.position is not None]
        for segment, run in groupby(word_columns, lambda column: int((column.cell.position or 0) >= boundary)):
            segment_columns = list(run)
            left = segment_columns[0].left
            linestyle = "--" if segment else "-"
            self.canvas.draw_line([left, segment_columns[-1].right], [y, y], FOREGROUND, 1, linestyle=linestyle)
            self.canvas.draw_text(left, y + 0.6 * CAPTION_HEIGHT, SEGMENT_NAMES[segment], CAPTION_POINTS)

    def _draw_color_bar(self, legend: Legend, top: float) -> None:
        figure = self.canvas.figure
        width, height = figure.get_size_inches()
        bounds = (LEFT_MARGIN / width, 1 - (top + COLOR_BAR_HEIGHT) / height)
        axes = figure.add_axes((*bounds, COLOR_BAR_WIDTH / width, COLOR_BAR_HEIGHT / height))
        limit = self.hierarchy.score_limit
        colormap = ListedColormap([get_colors(intensity).background for intensity in np.linspace(-1, 1, 129)])
        bar = figure.colorbar(ScalarMappable(Normalize(-limit, limit), colormap), cax=axes, orientation="horizontal")
        ticks = [-limit, 0, limit]
        bar.set_ticks(ticks, labels=[format_effect(tick, limit) for tick in ticks], size=CAPTION_POINTS)
        label = sanitize_text(f"← {legend.negative} · {legend.positive} →")
        bar.set_label(label, family=self.canvas.families, size=NOTE_POINTS, labelpad=1)
        axes.tick_params(length=2, pad=1)
        axes.spines[:].set_linewidth(0.4)


def draw_trees(*plots: TreePlot) -> Picture:
    """Return a figure with `plots` one below the other."""
    canvas = plots[0].canvas
    figure = canvas.create_figure(max(plot.width for plot in plots), sum(plot.height for plot in plots), LEFT_MARGIN)
    for plot, top in zip(plots, accumulate((plot.height for plot in plots), initial=0.0)):
        plot.draw(canvas, top)
    return figure
