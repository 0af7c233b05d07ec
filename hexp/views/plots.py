"""`hexp.plot`: matplotlib pictures of one explanation."""

import os
from pathlib import Path

import numpy as np

from hexp.errors import InputError, check_choice, check_integer
from hexp.explanation import Explanation
from hexp.methods.loo import compute_pairwise_interactions
from hexp.models.classifier import Classifier, check_model
from hexp.progress import show_progress
from hexp.scoring import Scorer
from hexp.storage import write_atomically
from hexp.summary import describe_truncation, format_headline, shorten_text
from hexp.views.reasons_plot import ReasonsPlot
from hexp.views.style import FOREGROUND, Picture, apply_style, find_font_families, sanitize_text
from hexp.views.tree_plot import TreePlot, draw_trees
from hexp.views.view_model import Hierarchy, build_legend, find_strongest_words, has_tree_by_default

KINDS = ("reasons", "layers", "interactions")
SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".eps")
MAX_HEAT_MAP_WORDS = 40
"""The heat map of a longer text has only its strongest words."""
MAX_TICK_LABEL_LENGTH = 20
HEAT_MAP_CELL_INCHES = 0.2
HEAT_MAP_MARGIN_INCHES = 2.6
COLOR_BAR_INCHES = 1.2


def plot(
    explanation: Explanation,
    path: str | os.PathLike[str] | None = None,
    *,
    kind: str | None = None,
    max_groups: int | None = None,
    model: Classifier | None = None,
) -> Picture:
    """Draw an explanation.

    Args:
        explanation: The explanation.
        path: A file to save the picture to. Its suffix selects the format. If saving fails, an existing file is kept.
        kind: ``reasons`` for the text above a waterfall, the default for HE-fast; ``layers`` for the hierarchy, the
            default for other methods; or ``interactions`` for a word-by-word heat map.
        max_groups: The maximum number of reasons or groups. By default, a short text's hierarchy is drawn whole.
        model: The explained classifier, with which the heat map measures every pair of words, at one call each.
            Without it, a cell shows the interaction of the merge that first joined its two words.

    Returns:
        A matplotlib `Figure`.

    Raises:
        InputError: An argument is invalid, or the heat map has neither `model` nor recorded interactions.
    """
    if not isinstance(explanation, Explanation):
        raise InputError(
            f"`plot` draws one explanation, got a {type(explanation).__name__}. For many, use hexp.browse."
        )
    if kind is None:
        kind = "layers" if has_tree_by_default(explanation) else "reasons"
    check_choice("kind", kind, KINDS)
    if max_groups is not None:
        check_integer("max_groups", max_groups)
    if path is not None:
        check_choice("picture format", Path(path).suffix.lower(), SUFFIXES)
    with apply_style():
        if kind == "interactions":
            figure = _draw_heat_map(explanation, model)
        elif kind == "layers":
            figure = draw_trees(TreePlot(Hierarchy(explanation), build_legend(explanation), max_groups))
        else:
            figure = ReasonsPlot(explanation, max_groups).draw()
    if path is not None:
        with write_atomically(Path(path)) as temporary_path:
            figure.savefig(temporary_path, format=Path(path).suffix.lower().removeprefix("."))
    return figure


def render_png(explanation: Explanation) -> bytes:
    """Return the default picture of `explanation` as a PNG."""
    return plot(explanation).to_png()


def _measure_interactions(explanation: Explanation, positions: list[int], model: Classifier) -> np.ndarray:
    """Return Ju et al.'s Equation 1 for each two of `positions`, with shape (positions, positions)."""
    check_model(model)
    scorer = Scorer.from_explanation(model, explanation)
    call_count = len(positions) * (len(positions) + 1) // 2
    with show_progress("interactions", call_count, "call") as scorer.advance:
        return compute_pairwise_interactions(scorer, np.searchsorted(scorer.positions, positions).tolist())


def _get_recorded_interactions(explanation: Explanation, positions: list[int]) -> np.ndarray:
    """Return the interaction of the merge that joined each two of `positions`, with shape (positions, positions)."""
    if len(positions) > 1 and all(group.interaction is None for group in explanation.groups):
        raise InputError(f"{explanation.method} records no interactions. Pass model= to measure them.")
    interactions = np.full((len(explanation.words), len(explanation.words)), np.nan)
    for group in explanation.groups:
        if group.interaction is not None:
            first, second = group.children
            interactions[np.ix_(first, second)] = interactions[np.ix_(second, first)] = abs(group.interaction)
    return interactions[np.ix_(positions, positions)]


def _draw_heat_map(explanation: Explanation, model: Classifier | None) -> Picture:
    positions = sorted(find_strongest_words(explanation, MAX_HEAT_MAP_WORDS))
    if model is None:
        interactions = _get_recorded_interactions(explanation, positions)
        scale_label = "interaction of the merge that joined them"
    else:
        interactions = _measure_interactions(explanation, positions, model)
        scale_label = "interaction of the two words"
    labels = [shorten_text(sanitize_text(explanation.words[position]), MAX_TICK_LABEL_LENGTH) for position in positions]
    title_lines = filter(None, [format_headline(explanation), describe_truncation(explanation)])
    title = "\n".join(map(sanitize_text, title_lines))
    families = find_font_families("".join(labels) + title)

    height = HEAT_MAP_MARGIN_INCHES + HEAT_MAP_CELL_INCHES * len(positions)
    figure = Picture(figsize=(height + COLOR_BAR_INCHES, height), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(interactions, cmap="Purples", vmin=0)
    axes.set_xticks(range(len(labels)), labels, rotation=60, ha="right", rotation_mode="anchor", family=families)
    axes.set_yticks(range(len(labels)), labels, family=families)
    if explanation.boundary is not None:
        edge = float(np.searchsorted(positions, explanation.boundary)) - 0.5
        axes.axhline(edge, color=FOREGROUND, linewidth=1, linestyle="--")
        axes.axvline(edge, color=FOREGROUND, linewidth=1, linestyle="--")
    axes.set_title(title, family=families, loc="left")
    figure.colorbar(image, ax=axes, shrink=0.8, label=scale_label)
    return figure
