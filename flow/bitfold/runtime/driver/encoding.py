"""Converts the model's inputs to the accelerator's integers, skipping float arithmetic that is the identity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import InputError
from ..host import Host, Step
from ..host.operations import ELEMENTWISE
from .packing import Port

BLOCK_VALUES = 2**17  # encoded at a time, so that the intermediate arrays stay in the cache
MAX_LEVEL_COUNT = 2**16  # every level is evaluated to prove that the arithmetic is the identity


class Encoder:
    """Returns the same values as `Host.encode`, in the narrowest type, and as views of the inputs where it can."""

    def __init__(self, host: Host, ports: Sequence[Port]) -> None:
        self._host, self._ports = host, ports
        paths = [_FastPath.from_host(host, *pair) for pair in zip(host.before.outputs, ports, strict=True)]
        self._fast_paths = [path for path in paths if path]
        # An input that no fast path reads would not be validated.
        self._has_fast_paths = all(paths) and len({path.input_index for path in self._fast_paths}) == len(host.inputs)

    def pack(self, inputs: Sequence[np.ndarray], buffers: Sequence[np.ndarray]) -> None:
        """Write each frame's bytes at the start of a row, in a buffer for each port."""
        block_frames = max(1, BLOCK_VALUES // sum(batch[0].size for batch in inputs))
        for start in range(0, len(inputs[0]), block_frames):
            codes = self.encode([batch[start : start + block_frames] for batch in inputs])
            for port, values, buffer in zip(self._ports, codes, buffers, strict=True):
                rows = buffer[start : start + len(values), : port.frame_bytes]
                rows[:] = port.pack(values).reshape(rows.shape)

    def encode(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """`inputs` must have the model's shapes. Their types and values are checked here."""
        results = (path.encode(inputs) for path in self._fast_paths if self._has_fast_paths)
        codes = [values for values in results if values is not None]
        return codes if len(codes) == len(self._ports) else self._host.encode(inputs)


@dataclass(frozen=True)
class _FastPath:
    """The host's steps from one input to a port, if they only rearrange values that the port can represent.

    That holds for pixels of 0 to 255 into an 8-bit quantizer, and for -1 and +1 into a sign.
    """

    input_index: int
    layout_steps: Sequence[Step]
    port: Port

    @classmethod
    def from_host(cls, host: Host, name: str, port: Port) -> _FastPath | None:
        if (port.high - port.low) // port.step >= MAX_LEVEL_COUNT or (port.step > 1 and port.bits > 1):
            return None
        producers = {step.output: step for step in host.before.steps}
        layout_steps: list[Step] = []
        arithmetic: list[Step] = []
        while step := producers.get(name):
            if step.operation in ("reshape", "transpose"):
                layout_steps.insert(0, step)
            elif step.operation in ELEMENTWISE and all(np.size(value) == 1 for value in step.options.values()):
                arithmetic.insert(0, step)
            else:
                return None
            name = step.inputs[0]
        index, levels = list(host.before.inputs).index(name), np.arange(port.low, port.high + 1, port.step)
        try:
            values = replace(host.inputs[index], shape=()).validate_batch(levels)
        except InputError:
            return None
        for step in arithmetic:
            values = step.run(values)
        return cls(index, layout_steps, port) if np.array_equal(values.ravel(), levels) else None

    def encode(self, inputs: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return the port's integers, or None if the input holds any other value."""
        values = self._cast_to_levels(inputs[self.input_index])
        if values is not None:
            for step in self.layout_steps:
                values = step.run(values)
        return values

    def _cast_to_levels(self, array: np.ndarray) -> np.ndarray | None:
        low, high = self.port.low, self.port.high
        if array.dtype.kind not in "buif":
            return None
        narrow_dtype = np.min_scalar_type(min(low, -high - 1) if low < 0 else high)
        with np.errstate(invalid="ignore"):  # a value that the cast changes fails the comparison below
            values = array.astype(narrow_dtype, copy=False)
        if values is not array and not np.array_equal(values, array):
            return None
        if self.port.step > 1:
            return values if ((values == low) | (values == high)).all() else None
        if (low, high) == (np.iinfo(narrow_dtype).min, np.iinfo(narrow_dtype).max):
            return values
        return values if low <= values.min(initial=low) and values.max(initial=high) <= high else None
