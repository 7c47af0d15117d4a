"""Chains of deferred float32 functions on each channel, which lead from an integer tensor to the source's values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, override

import numpy as np

from bitfold.frontend.magnitudes import Interval, bound_combination, bound_function
from bitfold.frontend.reading.reader import IDENTITY_CONSTANTS
from bitfold.runtime.host.operations import apply_operation, combine_operands

AFFINE_FUNCTIONS = ("add", "mul", "div")
# These fall somewhere, or are undefined somewhere, whatever their constant.
_NON_MONOTONE_FUNCTIONS = ("abs", "reciprocal", "pow", "sqrt", "log", "less", "less_equal")


@dataclass(frozen=True, eq=False)
class ElementwiseOp:
    """One function. `constant` has one value for the tensor, or one for each channel."""

    function: str
    constant: np.ndarray | None
    origin: str

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return apply_operation(self.function, x, self.constant)

    @property
    def is_uniform(self) -> bool:
        return self.constant is None or bool((self.constant == self.constant[0]).all())

    @property
    def host_options(self) -> dict[str, list[float]]:
        return {} if self.constant is None else {"constant": self.constant.tolist()}

    @property
    def is_monotone(self) -> bool:
        if self.function in ("leaky_relu", "elu") and self.constant is not None:
            return bool(self.constant.min() >= 0)
        return self.function not in _NON_MONOTONE_FUNCTIONS

    def select_channels(self, channels: np.ndarray) -> Self:
        if self.constant is None or len(self.constant) == 1:
            return self
        return replace(self, constant=self.constant[channels])

    def bound_values(self, interval: Interval) -> Interval:
        return bound_function(self.function, self.constant, *interval)


@dataclass(frozen=True, eq=False)
class BranchingOp(ElementwiseOp):
    """Combines several chains of one value, as SiLU does with x and sigmoid(x). Only a quantizer's chain has one."""

    branches: tuple[ElementwiseChain, ...]

    @override
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return combine_operands(*(evaluate_chain(branch, x) for branch in self.branches), function=self.function)

    @property
    @override
    def is_uniform(self) -> bool:
        return all(step.is_uniform for branch in self.branches for step in branch)

    @property
    @override
    def is_monotone(self) -> bool:
        return False

    @override
    def select_channels(self, channels: np.ndarray) -> Self:
        return replace(self, branches=tuple(select_channels(branch, channels) for branch in self.branches))

    @override
    def bound_values(self, interval: Interval) -> Interval:
        return bound_combination(self.function, *(bound_chain(branch, interval) for branch in self.branches))


type ElementwiseChain = tuple[ElementwiseOp, ...]


def make_arithmetic_chain(origin: str, **constants: np.ndarray | float) -> ElementwiseChain:
    """Return the functions that the keywords name, in their order, without the identities."""
    arrays = {function: np.array(constant, np.float32, ndmin=1) for function, constant in constants.items()}
    return tuple(ElementwiseOp(name, x, origin) for name, x in arrays.items() if (x != IDENTITY_CONSTANTS[name]).any())


def evaluate_chain(chain: ElementwiseChain, x: np.ndarray) -> np.ndarray:
    """Apply `chain` to `x`, whose last axis is the channels."""
    return reduce(lambda value, step: step(value), chain, x.astype(np.float32))


def select_channels(chain: ElementwiseChain, channels: np.ndarray) -> ElementwiseChain:
    """Return the chain for the channels with those indices."""
    return tuple(step.select_channels(channels) for step in chain)


def bound_chain(chain: ElementwiseChain, interval: Interval) -> Interval:
    """Return an interval that contains the chain's result for every float32 value in `interval`."""
    return reduce(lambda bounds, step: step.bound_values(bounds), chain, interval)


def are_equal(left: ElementwiseChain, right: ElementwiseChain) -> bool:
    return len(left) == len(right) and all(
        x.function == y.function and np.all(x.constant == y.constant) for x, y in zip(left, right, strict=True)
    )


def is_monotone(chain: ElementwiseChain) -> bool:
    return all(step.is_monotone for step in chain)


def get_directions(chain: ElementwiseChain, channel_count: int) -> np.ndarray:
    """Return -1 for each channel in which a monotone chain is decreasing, and +1 for the others."""
    factors = (np.sign(x.constant) for x in chain if x.function in ("mul", "div") and x.constant is not None)
    return np.where(reduce(np.multiply, factors, np.ones(channel_count)) < 0, -1, 1)


def find_first_nonlinearity(chain: ElementwiseChain) -> ElementwiseOp | None:
    return next((step for step in chain if step.function not in AFFINE_FUNCTIONS), None)


def get_gain_and_offset(chain: ElementwiseChain, channel_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an affine chain's coefficients, in float64."""
    gain, offset = np.ones(channel_count), np.zeros(channel_count)
    for step in chain:
        gain, offset = gain if step.function == "add" else step(gain), step(offset)
    return gain, offset


def concatenate_chains(chains: Sequence[ElementwiseChain], channel_counts: Sequence[int]) -> ElementwiseChain | None:
    """Return one chain for concatenated tensors, or None if their functions cannot be combined.

    Equal sequences of functions are merged step by step. Otherwise each step is an identity on the other tensors.
    """

    def make_identity(step: ElementwiseOp) -> ElementwiseOp:
        return replace(step, constant=np.array([IDENTITY_CONSTANTS[step.function]], np.float32))

    def merge_steps(steps: Sequence[ElementwiseOp]) -> ElementwiseOp:
        pairs = zip(steps, channel_counts, strict=True)
        constants = [np.broadcast_to(step.constant, count) for step, count in pairs if step.constant is not None]
        return replace(steps[0], constant=np.concatenate(constants) if constants else None)

    if len({tuple(step.function for step in chain) for chain in chains}) == 1:
        return tuple(map(merge_steps, zip(*chains, strict=True)))
    if not all(step.function in IDENTITY_CONSTANTS for chain in chains for step in chain):
        return None
    return tuple(
        merge_steps([step if other == index else make_identity(step) for other in range(len(chains))])
        for index, chain in enumerate(chains)
        for step in chain
    )
