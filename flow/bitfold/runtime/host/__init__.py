"""The host's part of a model: the programs that run before and after the accelerator."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from ..python_version import require_python_version
from .operations import ELEMENTWISE, STRUCTURAL, apply_operation


@dataclass(frozen=True)
class Port:
    """An input or output of the model. `shape` is one frame's; `levels` is (low, high, step) for an integer input."""

    name: str
    shape: Sequence[int]
    dtype: str = "float32"
    levels: Sequence[int] | None = None

    def validate_batch(self, array: np.ndarray) -> np.ndarray:
        """Return `array` as float32, or raise `InputError` unless it is a batch of valid frames."""
        array = np.asarray(array)
        if array.shape[1:] != tuple(self.shape):
            expected = ", ".join(map(str, ["frames", *self.shape]))
            raise InputError(f"Input '{self.name}' needs the shape [{expected}], not {list(array.shape)}.")
        if array.dtype.kind not in "buif":
            raise InputError(f"Input '{self.name}' needs real numbers, not {array.dtype}.")
        with np.errstate(over="ignore"):
            values = array.astype(np.float32)
        if not np.isfinite(values).all():
            raise InputError(f"Input '{self.name}' holds NaN, infinity or a value too large for float32.")
        if self.levels is not None:
            low, high, step = self.levels
            invalid = (values < low) | (values > high) | ((values - low) % step != 0)
            if invalid.any():
                allowed = f"{low} and {high}" if high - low == step else f"the integers {low} to {high}"
                raise InputError(f"Input '{self.name}' takes only {allowed}, but holds {array[invalid][0]}.")
        return values


@dataclass(frozen=True)
class Step:
    """A call of one of `operations`. `origin` names the model's node, and is empty for a pure layout change."""

    operation: str
    inputs: Sequence[str]
    output: str
    options: dict[str, Any]
    origin: str = ""

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        if self.operation in ELEMENTWISE:
            return apply_operation(self.operation, *arrays, *(np.asarray(x, np.float32) for x in self.options.values()))
        return STRUCTURAL[self.operation](*arrays, **self.options)


@dataclass(frozen=True)
class Program:
    """Steps in topological order, on float32 arrays."""

    inputs: Sequence[str]
    steps: Sequence[Step]
    outputs: Sequence[str]

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = dict(zip(self.inputs, arrays, strict=True))
        last_consumer = {name: step for step in self.steps for name in step.inputs}
        for step in self.steps:
            values[step.output] = step.run(*(values[name] for name in step.inputs))
            for name in set(step.inputs).difference(self.outputs):
                if last_consumer[name] is step:
                    del values[name]
        return [values[name] for name in self.outputs]


@dataclass(frozen=True)
class Host:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    before: Program
    after: Program

    def encode(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Convert a batch of each of the model's inputs to an integer NHWC batch for each accelerator input."""
        batches = self.before.run(validate_inputs(self.inputs, inputs))
        if any(np.isnan(codes.sum()) for codes in batches):
            raise InputError(
                "The model's steps ahead of its first quantizer give NaN for this input, as 0 / 0 or the logarithm of "
                "a negative number does. Give data in the range that the model was trained on."
            )
        return tuple(codes.astype(np.int64, order="C") for codes in batches)

    def decode(self, outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Convert an integer NHWC batch of each of the accelerator's outputs to the model's own outputs."""
        results = self.after.run([np.asarray(codes).astype(np.float32) for codes in outputs])
        return tuple(result.astype(port.dtype, order="C") for port, result in zip(self.outputs, results, strict=True))

    def describe(self) -> list[str]:
        """Return a line for each of the model's nodes that runs on the host, wholly or in part."""
        operations: dict[tuple[str, str], list[str]] = {}
        for side, program in (("Before", self.before), ("After", self.after)):
            for step in program.steps:
                operations.setdefault((side, step.origin), []).append(step.operation)
        return [
            f"{side} the accelerator: {', '.join(names)}, for {origin}"
            for (side, origin), names in operations.items()
            if origin
        ]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Host:
        require_python_version("bitfold's host program")
        fields = json.loads(text)
        inputs, outputs = ([Port(**port) for port in fields[side]] for side in ("inputs", "outputs"))
        before, after = (
            Program(fields[side]["inputs"], [Step(**step) for step in fields[side]["steps"]], fields[side]["outputs"])
            for side in ("before", "after")
        )
        return cls(inputs, outputs, before, after)


def validate_inputs(ports: Sequence[Port], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return one valid float32 batch for each port, all of one length."""
    names = ", ".join(f"'{port.name}'" for port in ports)
    if isinstance(arrays, np.ndarray):
        raise InputError(f"Give a list with one array for each input ({names}), not a bare array.")
    if len(arrays) != len(ports):
        raise InputError(f"The model needs one array for each input ({names}), but got {len(arrays)}.")
    batches = [port.validate_batch(array) for port, array in zip(ports, arrays, strict=True)]
    if len({len(batch) for batch in batches}) > 1:
        raise InputError(f"The inputs ({names}) need equal numbers of frames, not {[len(x) for x in batches]}.")
    return batches
