"""The one source of thresholds: bisection over an integer input, on the source's own float32 chain.

Rounding keeps every function monotone, so the first input that reaches a code is the threshold of that code.
No equation is solved, so ties, rounding modes and extreme constants need no special cases.
"""

from collections.abc import Callable

import numpy as np

from bitfold.dataflow.graph import Threshold
from bitfold.dataflow.tensors import IntegerRange, Tensor
from bitfold.frontend.streamlining.chains import ElementwiseChain, evaluate_chain, get_directions, select_channels


def find_first_passing_level(
    predicate: Callable[[np.ndarray], np.ndarray], levels: IntegerRange, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the lowest level that passes each of an array of monotone predicates, or high + step if none does."""
    failing_count = np.zeros(shape, np.int64)  # how many of the lowest levels are known to fail
    for bit in reversed(range((levels.top_code + 1).bit_length())):
        code = failing_count + (2**bit - 1)
        failing_count += 2**bit * ((code <= levels.top_code) & ~predicate(levels.low + code * levels.step))
    return levels.low + failing_count * levels.step


def get_upper_levels(levels: IntegerRange) -> np.ndarray:
    """Return every level but the lowest, as a column: the level that each threshold leads to."""
    return np.arange(levels.low + levels.step, levels.high + 1, levels.step)[:, None]


def find_thresholds(name: str, x: Tensor, chain: ElementwiseChain, levels: IntegerRange) -> Threshold:
    """Return the node that equals a monotone `chain`, whose results are among `levels`, on every value of `x`."""
    distinct_count = 1 if all(step.is_uniform for step in chain) else x.channels
    chain = select_channels(chain, np.arange(distinct_count))
    descending = get_directions(chain, distinct_count) < 0
    # A descending channel has reached a threshold once it is below that threshold's level.
    targets = np.where(descending, get_upper_levels(levels)[::-1], get_upper_levels(levels))
    boundaries = find_first_passing_level(
        lambda values: (evaluate_chain(chain, values) >= targets) != descending, x.levels, targets.shape
    )
    thresholds = np.broadcast_to(boundaries.T.clip(max=x.levels.high + 1), (x.channels, levels.top_code))
    return Threshold(name, (x,), thresholds, np.broadcast_to(descending, x.channels), levels)


def is_identity(node: Threshold) -> bool:
    unchanged = node.input.levels == node.levels and not node.descending.any()
    return unchanged and bool((node.thresholds == get_upper_levels(node.levels).T).all())
