"""Pauses Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Use this around work that allocates millions of small objects, where scanning them takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # This moves the new objects to the oldest generation, so that the next collection does not scan them all.
            gc.freeze()
            gc.unfreeze()
            gc.enable()
