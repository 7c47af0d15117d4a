"""The comparison that every compiler step makes against the golden model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bitfold.runtime.errors import BitfoldError

# Host operations such as softmax run in NumPy on one side and in ONNX Runtime on the other.
HOST_TOLERANCE = 1e-5
MAX_REPRODUCING_FRAMES = 32  # a fault may depend on the frames before the one that differs


class CheckError(BitfoldError):
    """A check failed. If `inputs` is set, those frames reproduce that, in a simulation with `stall_seed`."""

    inputs: tuple[np.ndarray, ...] = ()
    stall_seed = 0


class MismatchError(CheckError):
    """A compiler step computes other values than the golden model."""

    def __init__(self, stage: str, layer: str, detail: str) -> None:
        super().__init__(
            f"Step '{stage}' differs from the golden model, first at layer '{layer}': {detail}. "
            "Unless that step's files were edited, this is a fault in bitfold: please report it with the model."
        )
        self.stage = stage
        self.layer = layer
        self.detail = detail


@dataclass(frozen=True)
class Reference:
    """What the golden model computes for some frames, which are on axis 0 of every array.

    `inputs` and `outputs` have the model's own layout and values. `layers` holds the integer tensors between them,
    in graph order and in NHWC, under the names that later steps give to the same tensors. `deciding_layers` names the
    layers whose sums determine a discrete output, and have a range that can change it.
    """

    inputs: tuple[np.ndarray, ...]
    layers: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]
    deciding_layers: Collection[str] = ()

    @property
    def frames(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, frames: slice | np.ndarray) -> Reference:
        layers, outputs = ({name: x[frames] for name, x in named.items()} for named in (self.layers, self.outputs))
        return Reference(tuple(batch[frames] for batch in self.inputs), layers, outputs, self.deciding_layers)

    @property
    def has_varying_outputs(self) -> bool:
        """Whether any output differs between frames. A discrete output may vary only in the sums that determine it.

        If none does, a constant circuit would pass the comparison.
        """
        sums = (self.layers[name] for name in self.deciding_layers if name in self.layers)
        return any((array != array[:1]).any() for array in (*self.outputs.values(), *sums))


@dataclass(frozen=True)
class Check:
    """A comparison that found no difference. It is weak unless its reference `has_varying_outputs`."""

    stage: str
    subject: str
    status: Literal["passed", "weak"]
    frames: int
    layers: int
    note: str = ""


def check_against_reference(
    stage: str,
    subject: str,
    reference: Reference,
    layers: Iterable[tuple[str, np.ndarray]],
    outputs: Sequence[np.ndarray],
) -> Check:
    """Compare a step's `layers`, in graph order, and then its `outputs`. Raise `MismatchError` at a difference."""
    layer_count = 0
    for name, actual in layers:
        if name in reference.layers:
            _require_equal(stage, name, reference, actual, reference.layers[name], tolerance=0)
            layer_count += 1
    for (name, expected), actual in zip(reference.outputs.items(), outputs, strict=True):
        _require_equal(stage, name, reference, actual, expected, HOST_TOLERANCE if expected.dtype.kind == "f" else 0)
    return Check(stage, subject, "passed" if reference.has_varying_outputs else "weak", reference.frames, layer_count)


def _require_equal(
    stage: str, name: str, reference: Reference, actual: np.ndarray, expected: np.ndarray, tolerance: float
) -> None:
    if actual.shape != expected.shape:
        raise MismatchError(stage, name, f"its shape is {actual.shape}, not {expected.shape}")
    if tolerance:
        is_wrong = ~np.isclose(actual, expected, rtol=tolerance, atol=np.finfo(np.float32).tiny, equal_nan=True)
    else:
        is_wrong = actual != expected
    if is_wrong.any():
        index = tuple(int(axis) for axis in np.unravel_index(is_wrong.argmax(), is_wrong.shape))
        count = f"{is_wrong.sum():,} of {is_wrong.size:,} values"
        error = MismatchError(stage, name, f"{count}; at {index} it gives {actual[index]}, not {expected[index]}")
        error.inputs = reference[: index[0] + 1][-MAX_REPRODUCING_FRAMES:].inputs
        raise error
