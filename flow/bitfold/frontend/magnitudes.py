"""Bounds on the float arithmetic: whether it can overflow, how large its rounding errors can be, and its signs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product

import numpy as np

from bitfold.frontend import operations as ops
from bitfold.frontend.operations import RefusalError
from bitfold.runtime.host.operations import apply_operation, combine_operands

MAX_FLOAT32 = float(np.finfo(np.float32).max)
MIN_MAGNITUDE = 2.0**-100  # near the subnormal numbers, rounding errors no longer scale with the values

type Interval = tuple[np.ndarray, np.ndarray]
UNBOUNDED: Interval = np.array(-1e30, np.float32), np.array(1e30, np.float32)  # finite, so that 0 times it is 0


def bound_magnitudes(
    operations: Iterable[ops.Operation],
    inputs: Mapping[str, float],
    measure: Callable[..., np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Bound each tensor's magnitude as if none of its terms cancelled, by channel where that is known.

    `measure` gives the bound of an ill-conditioned operation, from the operation and the bound of each input.
    """
    bounds = {name: np.array(bound, float) for name, bound in inputs.items()}
    for operation in operations:
        operands = [bounds[name] for name in operation.inputs]
        if measure and operation.is_ill_conditioned:
            bound = measure(operation, *operands)
        else:
            bound = operation.bound_magnitude(*operands)
        bounds[operation.name] = np.maximum(bound, MIN_MAGNITUDE)
    return bounds


def require_finite(operations: Sequence[ops.Operation], inputs: Iterable[str]) -> None:
    with np.errstate(all="ignore"):
        bounds = bound_magnitudes(operations, dict.fromkeys(inputs, 1))
    for operation in operations:
        if not bounds[operation.name].max() < MAX_FLOAT32:
            raise RefusalError(
                operation.origin, "its results can overflow float32", "Check that training did not diverge"
            )


@np.errstate(all="ignore")
def propagate_interval(operation: ops.Operation, *intervals: Interval) -> Interval:
    """Return an interval that contains the result, given one for each input. A layer's sums count as unbounded."""
    low, high = intervals[0]
    match operation:
        case ops.Product() | ops.Unsupported():
            return UNBOUNDED
        case ops.Codes(levels=levels):
            return np.array(levels.low, np.float32), np.array(levels.high, np.float32)
        case ops.Elementwise(function=function, constant=constant):
            return bound_function(function, constant, low, high)
        case ops.Combine(function=function):
            return bound_combination(function, *intervals)
        case ops.Sum():
            return low + intervals[1][0], high + intervals[1][1]
        case ops.Softmax(log=log):
            return UNBOUNDED if log else (np.zeros((), np.float32), np.ones((), np.float32))
    # The other operations select or average their inputs' values, and an average can include zero padding.
    limits = np.array([limit for low, high in intervals for limit in (low.min(), high.max())])
    limits = np.append(limits, np.array(operation.added_values, np.float32)) * operation.summation_gain
    return np.asarray(limits.min()), np.asarray(limits.max())


def bound_function(function: str, constant: np.ndarray | None, low: np.ndarray, high: np.ndarray) -> Interval:
    """Bound an elementwise function. Each is monotone on either side of 0, where it may have a pole."""
    below_zero = np.where(np.signbit(low) & (high >= 0), np.float32(-0.0), low)
    points = low, below_zero, np.clip(np.float32(0), low, high), high
    values = np.array([apply_operation(function, x, constant) for x in points])
    return values.min(0), values.max(0)


def bound_combination(function: str, *intervals: Interval) -> Interval:
    """Bound `combine_operands`. It is monotone in each operand, except where a divisor or a base crosses 0."""
    values = np.array([combine_operands(*corner, function=function) for corner in product(*intervals)])
    low, high = values.min(0), values.max(0)
    if function in ("div", "pow"):
        first, last = intervals[function == "div"]
        has_pole = (first <= 0) & (last >= 0) & (first < last)
        return np.where(has_pole, -np.inf, low), np.where(has_pole, np.inf, high)
    return low, high
