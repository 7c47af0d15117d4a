"""Compares a float executor's quantizer results and outputs with a reference from the golden model.

Float32 sums depend on the order of summation, so a value within float error of a quantizer's step may fall on either
side. Each quantizer is therefore compared by itself, and the executor continues from the golden codes.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from bitfold.common.checks import HOST_TOLERANCE, Check, MismatchError, Reference
from bitfold.frontend import operations as ops
from bitfold.frontend.golden import Golden
from bitfold.frontend.magnitudes import bound_magnitudes, propagate_interval
from bitfold.frontend.probes import CODE_TOLERANCE
from bitfold.frontend.reading import Quantizer
from bitfold.frontend.regions import STEP
from bitfold.frontend.source import Source

ERROR_PER_MAGNITUDE = 2.0**-20  # 16 roundings of float32, at the largest magnitude that the terms could add up to
MAX_MAGNITUDE = 2.0**80  # of a result that is undefined within float error of its operand
CHUNK_VALUES = 2**18  # qonnx and NumPy allocate several temporaries of a chunk's size


class Comparison:
    """The comparison of one executor with all frames of `reference`. Its methods raise `MismatchError`."""

    def __init__(self, source: Source, reference: Reference) -> None:
        self._source, self._reference = source, reference
        batches = zip(source.inputs, reference.inputs, strict=True)
        input_magnitudes = {source.names[port.name]: np.abs(batch).max(initial=0) for port, batch in batches}
        self._magnitudes = bound_magnitudes(source.operations, input_magnitudes, self._measure_magnitude)
        self._code_count = self._boundary_count = 0

    @cached_property
    def _ill_conditioned_operands(self) -> dict[str, np.ndarray]:
        names = (name for x in self._source.operations if x.is_ill_conditioned for name in x.inputs)
        return Golden(self._source).compute_tensors(names, self._reference.inputs)

    @np.errstate(all="ignore")
    def _measure_magnitude(self, operation: ops.Operation, *bounds: np.ndarray) -> np.ndarray:
        """Return the magnitude whose float error covers the results of all operands within their own float error."""
        operands = [self._ill_conditioned_operands[name] for name in operation.inputs]
        errors = [np.asarray(ERROR_PER_MAGNITUDE * bound, np.float32) for bound in bounds]
        low, high = propagate_interval(operation, *((x - e, x + e) for x, e in zip(operands, errors, strict=True)))
        magnitudes = (high.astype(float) - low) / ERROR_PER_MAGNITUDE + np.abs(high)
        return np.nan_to_num(magnitudes, nan=MAX_MAGNITUDE, posinf=MAX_MAGNITUDE).max(0)

    def compare_quantizer(
        self,
        quantizer: Quantizer,
        quantize: Callable[[np.ndarray], np.ndarray],
        operand: np.ndarray,
        operand_name: str,
        chunk_axis: int = 0,
    ) -> np.ndarray:
        """Compare `quantize(operand)`, the executor's own quantizer, with the golden values, and return those.

        A code may differ by one if `quantize` gives the golden code for an input within float error of `operand`.
        `operand_name` is its name in the operations. `quantize` must accept any slice of `operand` along `chunk_axis`.
        """
        codes = quantizer.codes
        golden_codes = ops.from_nhwc(self._reference.layers[codes.name], codes.shape)
        if operand.shape != golden_codes.shape:
            raise MismatchError(STEP, codes.name, f"its shape is {operand.shape}, not {golden_codes.shape}")
        golden_values = golden_codes.astype(np.float32, order="C")
        golden_values -= quantizer.zero
        golden_values *= quantizer.scale
        golden_values += np.float32(quantizer.offset)
        error, step = (
            np.broadcast_to(np.asarray(array, np.float32), operand.shape)
            for array in (
                ERROR_PER_MAGNITUDE * self._magnitudes[operand_name],
                np.abs(quantizer.scale) * codes.levels.step,
            )
        )
        length = max(1, CHUNK_VALUES * operand.shape[chunk_axis] // operand.size)
        for start in range(0, operand.shape[chunk_axis], length):
            chunk = (*[slice(None)] * chunk_axis, slice(start, start + length))
            actual, expected = quantize(operand[chunk]), golden_values[chunk]
            if np.array_equal(actual, expected):
                continue
            slack = CODE_TOLERANCE * np.abs(expected)
            differs = ~(np.abs(actual - expected) <= slack)
            ends = quantize(operand[chunk] - error[chunk]), quantize(operand[chunk] + error[chunk])
            is_reachable = (np.minimum(*ends) - slack <= expected) & (expected <= np.maximum(*ends) + slack)
            is_adjacent = np.abs(actual - expected) < 1.5 * step[chunk]
            _require_none(differs & ~(is_reachable & is_adjacent), codes.name, actual, expected)
            self._boundary_count += int(differs.sum())
        self._code_count += operand.size
        return golden_values

    def compare_outputs(self, results: Sequence[np.ndarray]) -> None:
        ports = self._source.outputs
        if len(results) != len(ports):
            raise MismatchError(STEP, ports[-1].name, f"it has {len(results)} outputs, not {len(ports)}")
        for port, actual in zip(ports, results, strict=True):
            expected, name = self._reference.outputs[port.name], self._source.names[port.name]
            if actual.shape != expected.shape:
                raise MismatchError(STEP, port.name, f"its shape is {actual.shape}, not {expected.shape}")
            if expected.dtype.kind == "f":
                error = ERROR_PER_MAGNITUDE * self._magnitudes[name] + HOST_TOLERANCE * np.abs(expected)
                with np.errstate(invalid="ignore"):
                    is_close = (np.abs(actual - expected) <= error) | (actual == expected)
                _require_none(~(is_close | np.isnan(actual) & np.isnan(expected)), port.name, actual, expected)
            elif (differs := actual != expected).any():
                _require_none(differs & ~self._is_tied(name, actual, expected), port.name, actual, expected)
                self._boundary_count += int(differs.sum())

    def _is_tied(self, name: str, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return where two results of the ranking or comparison `name` are both within float error of being right."""
        ranking = self._source.producers[name]
        if isinstance(ranking, ops.Reshape):
            ranking = self._source.producers[ranking.input]
        if not isinstance(ranking, ops.ArgMax | ops.TopK):
            return np.asarray((ERROR_PER_MAGNITUDE * self._magnitudes[name] >= 1) & (expected <= 1))
        axis, (scores,) = (
            ranking.axis,
            Golden(self._source).compute_tensors(ranking.inputs, self._reference.inputs).values(),
        )
        best = -np.sort(-scores, axis).take(np.arange(ranking.shape[axis - 1]), axis)
        error = 2 * ERROR_PER_MAGNITUDE * self._magnitudes[ranking.input].max()
        selected = (np.take_along_axis(scores, x.reshape(best.shape).astype(int), axis) for x in (actual, expected))
        return np.logical_and(*(np.abs(best - values) <= error for values in selected)).reshape(actual.shape)

    def summarize(self, subject: str, has_varying_outputs: bool) -> Check:
        note = f"{self._boundary_count:,} of {self._code_count:,} codes differ, each within float error of a boundary"
        status: Literal["passed", "weak"] = "passed" if has_varying_outputs else "weak"
        layer_count = len(self._source.quantizers)
        return Check(STEP, subject, status, self._reference.frames, layer_count, note if self._boundary_count else "")


def _require_none(is_wrong: np.ndarray, name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    if is_wrong.any():
        count = f"{is_wrong.sum():,} of {is_wrong.size:,} values, by more than float error"
        raise MismatchError(STEP, name, f"{count}; the first is {actual[is_wrong][0]:g}, not {expected[is_wrong][0]:g}")
