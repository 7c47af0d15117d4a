"""Locates the steps of a quantizer by bisection on the quantizer itself, whatever its definition."""

from collections.abc import Callable
from math import prod

import numpy as np

MAX_INPUT = np.float32(2.0**100)
MAX_STEP_COUNT = 2**17  # over all channels; twice the steps of a 16-bit quantizer


def find_step_edges(function: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the two adjacent float32 inputs at each step of a monotone, elementwise `function`.

    `function` takes batches of frames of `shape`, and may differ for each element of a frame. The result is such a
    batch, and also holds both zeros and both extremes. Another monotone function that agrees with `function` on it
    therefore agrees on every input up to `MAX_INPUT`. Above `MAX_STEP_COUNT` steps, it holds an even sample of them.
    """

    def evaluate(ranks: np.ndarray) -> np.ndarray:
        return function(_from_ranks(ranks).reshape(-1, *shape)).reshape(ranks.shape)

    # Each column lists intervals, as [2, interval, column], whose ends give different results. Halve them all, and
    # keep the halves that still hold a step. A column with fewer steps than the others keeps some flat intervals.
    column_count, limit = prod(shape), int(MAX_INPUT.view(np.int32))
    special_ranks = np.array([[-1 - limit], [-1], [0], [limit]]).repeat(column_count, axis=1)
    ranks = special_ranks[[0, -1]]
    results, ranks = evaluate(ranks)[:, None], ranks[:, None]
    while (ranks[1] - ranks[0] > 1).any():
        middle = (ranks[0] + ranks[1]) // 2
        ranks, results = _split_intervals(ranks, middle), _split_intervals(results, evaluate(middle))
        is_flat = results[0] == results[1]
        step_count = max(1, (~is_flat).sum(axis=0).max())
        stride = -(-step_count // max(1, MAX_STEP_COUNT // column_count))
        kept = np.argsort(is_flat, axis=0, stable=True)[None, :step_count:stride]
        ranks, results = np.take_along_axis(ranks, kept, axis=1), np.take_along_axis(results, kept, axis=1)
    return _from_ranks(np.concatenate([*ranks, special_ranks])).reshape(-1, *shape)


def _split_intervals(ends: np.ndarray, middle: np.ndarray) -> np.ndarray:
    return np.concatenate([ends[0], middle, middle, ends[1]]).reshape(2, -1, middle.shape[1])


def _from_ranks(ranks: np.ndarray) -> np.ndarray:
    """Convert ranks in the order of all float32 values, in which -0.0 is -1 and +0.0 is 0, to those values."""
    return np.where(ranks < 0, 2**31 - 1 - ranks, ranks).astype(np.uint32).view(np.float32)
