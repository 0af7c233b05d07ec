"""The diagram of SFFA's network: Babiker et al.'s Figure 1, as hexp implements it. Lengths are in inches."""

from typing import NamedTuple

from matplotlib.patches import FancyBboxPatch

from hexp.views.style import MUTED, PALETTE, Canvas, Picture, get_colors

_BOX_WIDTH = 1.45
_BOX_HEIGHT = 0.62
_COLUMN_PITCH = 1.78
_ROW_PITCH = 1.05
_MARGIN = 0.15
_LINE_OFFSET = 0.13
_TEXT_POINTS = 8.5


class _Step(NamedTuple):
    name: str
    formula: str
    column: int
    row: int
    is_added: bool = False


_STEPS = {
    1: _Step("Token embedding", r"$x_i$", column=0, row=0),
    2: _Step("Add the position", r"$PE(i) + x_i$", column=0, row=1, is_added=True),
    3: _Step("Multiply", r"$\tilde x_i = (PE(i) + x_i) \odot x_i$", column=1, row=1, is_added=True),
    4: _Step("CNN or BiLSTM", r"context vector $h$", column=1, row=0),
    5: _Step("Output layer", r"$p = \mathrm{softmax}(Wh + b)$", column=2, row=0),
    6: _Step("Cross-entropy", r"$-\log p_y$", column=3, row=0),
    7: _Step("Mean pooling", r"$\bar x = \mathrm{mean}_i\ \tilde x_i$", column=2, row=1, is_added=True),
    8: _Step("Embedding loss", r"$(1 - \cos(\bar x, W_y)) \,/\, \lambda$", column=3, row=1, is_added=True),
}
_ARROWS = ((1, 2), (2, 3), (3, 4), (4, 5), (5, 6), (3, 7), (7, 8))


def draw_sffa_network() -> Picture:
    """Return the diagram. The steps that SFFA adds to a plain classifier are shaded."""
    canvas = Canvas("")
    last_step = _STEPS[8]
    width = last_step.column * _COLUMN_PITCH + _BOX_WIDTH + 2 * _MARGIN
    figure = canvas.create_figure(width, last_step.row * _ROW_PITCH + _BOX_HEIGHT + 2 * _MARGIN, _MARGIN)
    boxes = {}
    centers = {}
    for number, step in _STEPS.items():
        left = step.column * _COLUMN_PITCH
        top = _MARGIN + step.row * _ROW_PITCH
        box = FancyBboxPatch((left, top), _BOX_WIDTH, _BOX_HEIGHT, "round,pad=0.03", edgecolor=MUTED, linewidth=0.8)
        box.set_facecolor(get_colors(0.25).background if step.is_added else "white")
        boxes[number] = canvas.axes.add_patch(box)
        centers[number] = x, y = left + _BOX_WIDTH / 2, top + _BOX_HEIGHT / 2
        canvas.draw_text(x, y - _LINE_OFFSET, f"({number}) {step.name}", _TEXT_POINTS, ha="center")
        canvas.draw_text(x, y + _LINE_OFFSET, step.formula, _TEXT_POINTS, ha="center", parse_math=True)

    def draw_arrow(source: int, target: int, color: str, linestyle: str) -> None:
        ends = {"patchA": boxes[source], "patchB": boxes[target]}
        style = {"arrowstyle": "-|>", "color": color, "linestyle": linestyle, **ends}
        canvas.axes.annotate("", centers[target], centers[source], arrowprops=style)

    for source, target in _ARROWS:
        draw_arrow(source, target, MUTED, "-")
    draw_arrow(5, 8, PALETTE[0], "--")
    label_y = (centers[5][1] + centers[8][1]) / 2
    label_x = centers[8][0] - _BOX_WIDTH / 3
    canvas.draw_text(label_x, label_y, "$W_y$, no gradient", _TEXT_POINTS, PALETTE[0], parse_math=True)
    return figure
