"""Progress bars that appear only after a job has run for two seconds. ``TQDM_DISABLE=1`` hides them."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

DELAY_SECONDS = 2.0
INTERACTIVE_REFRESH_SECONDS = 0.1
LOG_FILE_REFRESH_SECONDS = 30.0
"""A log file keeps every redraw, so the bar is redrawn rarely."""

type ProgressCallback = Callable[[int], object]
"""Receives the number of units that have just finished."""

_is_hidden = ContextVar("is_hidden", default=False)


def ignore_progress(count: int) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""


@contextmanager
def hide_progress() -> Iterator[None]:
    """Suppress every progress bar inside the context."""
    token = _is_hidden.set(True)
    try:
        yield
    finally:
        _is_hidden.reset(token)


@contextmanager
def show_progress(description: str, total: int | None, unit: str) -> Iterator[ProgressCallback]:
    """Show a progress bar, unless an enclosing job already shows one.

    The bar is text in a notebook too: a widget bar leaves "model not found" in a saved notebook.

    Args:
        description: The label of the bar.
        total: The expected number of units, or None if it is unknown.
        unit: The name of one unit, such as ``text``.

    Yields:
        The callback that advances the bar.
    """
    if _is_hidden.get() or os.environ.get("TQDM_DISABLE"):
        yield ignore_progress
        return
    from tqdm import tqdm

    is_interactive = "ipykernel" in sys.modules or sys.stderr.isatty()
    interval = INTERACTIVE_REFRESH_SECONDS if is_interactive else LOG_FILE_REFRESH_SECONDS
    bar = tqdm(desc=description, total=total, unit=unit, leave=False, delay=DELAY_SECONDS, mininterval=interval)
    with hide_progress(), bar:
        yield bar.update
