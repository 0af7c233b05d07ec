"""Suspending the cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MIN_PROMOTED_OBJECTS = 100_000
"""Fewer new objects are traversed in a few milliseconds."""


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector inside the context, for code that allocates many long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # This pair of calls moves every object to the oldest generation, which saves traversing them in each
            # younger one. It would also unfreeze any objects that the program has frozen.
            if gc.get_count()[0] >= _MIN_PROMOTED_OBJECTS and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
