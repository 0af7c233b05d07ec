"""The picture of a training history."""

from __future__ import annotations  # `inspect.signature` would evaluate the names imported for type checking.

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

from matplotlib.ticker import MaxNLocator

from hexp.errors import InputError
from hexp.views.style import PALETTE, Picture, apply_style

if TYPE_CHECKING:
    from hexp.models.classifier import Classifier

CURVE_TITLES = {
    "loss": "cross-entropy",
    "embedding_loss": "1 − cos(text, class)",
    "validation_accuracy": "validation accuracy",
}
LINE_FORMATS = ("o-", "X--", "s:", "^-.")
MAX_LEGEND_COLUMNS = 3


def plot_history(models: Sequence[Classifier], title: str = "") -> Picture:
    """Draw the training losses and the validation accuracy by epoch.

    Args:
        models: Classifiers from `hexp.train`. Each gets one line in each panel.
        title: The figure's title.

    Returns:
        A matplotlib `Figure` with a panel for each curve that was recorded.

    Raises:
        InputError: No model has a training history.
    """
    keys = [key for key in CURVE_TITLES if any(key in epoch for model in models for epoch in model.history)]
    if not keys:
        raise InputError("`models` has no training history. Pass classifiers from hexp.train.")
    with apply_style():
        figure = Picture(figsize=(9, 3.1), layout="constrained")
        for axes, key in zip(figure.subplots(1, len(keys), squeeze=False).flat, keys):
            for model, line_format, color in zip(models, cycle(LINE_FORMATS), cycle(PALETTE)):
                epochs = [epoch for epoch in model.history if key in epoch]
                numbers = [epoch["epoch"] for epoch in epochs]
                axes.plot(numbers, [epoch[key] for epoch in epochs], line_format, color=color, label=model.name)
            axes.set(xlabel="epoch", title=CURVE_TITLES[key])
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=MAX_LEGEND_COLUMNS)
        figure.suptitle(title, x=0.01, ha="left", size=11)
    return figure
