"""Runs and times a build's steps."""

from collections.abc import Callable, Collection, Mapping
from time import perf_counter


def run_timed_steps(
    actions: Mapping[str, Callable[[], object]], requested: Collection[str], on_step: Callable[[str], object]
) -> dict[str, float]:
    """Call the action of each step in `requested`, in the order of `actions`, and return the seconds by step."""
    seconds = {}
    for step, action in actions.items():
        if step in requested:
            on_step(step)
            start = perf_counter()
            action()
            seconds[step] = round(perf_counter() - start, 2)
    return seconds
