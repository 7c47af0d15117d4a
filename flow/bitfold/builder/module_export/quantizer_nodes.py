"""Finds QONNX nodes that compute exactly what a quantizer was observed to compute."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bitfold.frontend.onnx_files import QONNX_DOMAIN, run_node
from bitfold.frontend.step_functions import find_step_edges

OPSET = 17
ROUNDING_MODES = ("ROUND", "FLOOR", "CEIL", "DOWN", "UP", "HALF_UP", "HALF_DOWN")
MAX_THRESHOLD_COUNT = 255


class UnrepresentableError(Exception):
    """No QONNX node reproduces the quantizer. The message completes a sentence about it."""


@dataclass(frozen=True)
class NodeTemplate:
    """A node whose first input is the data, and whose other inputs are `constants`."""

    op_type: str
    constants: Sequence[np.ndarray | float]
    attributes: dict[str, Any] = field(default_factory=dict)

    def instantiate(self, data: str, output: str, name: str) -> tuple[onnx.NodeProto, dict[str, np.ndarray]]:
        """Return the node and its constants by name."""
        constants = {f"{output}/{index}": np.asarray(x, np.float32) for index, x in enumerate(self.constants, 1)}
        domain = None if onnx.defs.has(self.op_type) else QONNX_DOMAIN
        node = helper.make_node(self.op_type, [data, *constants], [output], name, domain=domain, **self.attributes)
        return node, constants

    def run(self, data: np.ndarray) -> np.ndarray:
        node, constants = self.instantiate("data", "result", self.op_type)
        return run_node(node, constants | {"data": data}, OPSET)["result"]


@dataclass(frozen=True)
class IntegerFormat:
    """What a Brevitas quantizer states about its results, which are `(code - zero_point) * scale`."""

    scale: np.ndarray
    zero_point: np.ndarray
    bit_width: int
    is_signed: bool
    is_narrow: bool


def match_weights(values: np.ndarray, result_format: IntegerFormat) -> NodeTemplate:
    """Return a quantizer that leaves the already quantized `values` unchanged."""
    # QONNX reads a signed 1-bit Quant as a sign, so the integers -1 and 0 need two bits.
    two_bits = NodeTemplate("Quant", [result_format.scale, result_format.zero_point, 2], _describe_range(True, False))
    if node := _find_match([*_list_quantizers(result_format, ROUNDING_MODES[:1]), two_bits], values, values):
        return node
    raise UnrepresentableError("gives weights that are not integers times a scale")


def match_activation(
    quantize: Callable[[np.ndarray], np.ndarray],
    rank: int,
    result_format: IntegerFormat,
    input_format: IntegerFormat | None,
) -> list[NodeTemplate]:
    """Return a chain of nodes that equals `quantize` on every float32 input. The first node is the quantizer.

    `rank` is that of its batches. Only a truncating quantizer has an `input_format`.
    """
    shape = np.broadcast_shapes(result_format.scale.shape, result_format.zero_point.shape, (1,) * rank)[1:]
    edges = find_step_edges(quantize, shape)
    results = quantize(edges)
    candidates = _list_truncations(input_format, result_format) if input_format else _list_quantizers(result_format)
    if node := _find_match(candidates, edges, results):
        return [node]
    return _build_thresholds(edges, results, result_format)


def _find_match(candidates: Iterable[NodeTemplate], inputs: np.ndarray, expected: np.ndarray) -> NodeTemplate | None:
    return next((node for node in candidates if np.array_equal(node.run(inputs), expected)), None)


def _describe_range(is_signed: bool, is_narrow: bool, rounding_mode: str = "ROUND") -> dict[str, Any]:
    return {"signed": int(is_signed), "narrow": int(is_narrow), "rounding_mode": rounding_mode}


def _list_quantizers(result: IntegerFormat, modes: Sequence[str] = ROUNDING_MODES) -> Iterator[NodeTemplate]:
    if result.bit_width == 1 and result.is_signed:
        yield NodeTemplate("BipolarQuant", [result.scale])
        return
    for mode, is_narrow in product(modes, [result.is_narrow, not result.is_narrow]):
        attributes = _describe_range(result.is_signed, is_narrow, mode)
        yield NodeTemplate("Quant", [result.scale, result.zero_point, result.bit_width], attributes)


def _list_truncations(operand: IntegerFormat, result: IntegerFormat) -> Iterator[NodeTemplate]:
    constants = operand.scale, operand.zero_point, operand.bit_width, result.scale, result.bit_width
    for mode in ROUNDING_MODES:
        yield NodeTemplate("Trunc", constants, _describe_range(operand.is_signed, result.is_narrow, mode))


def _build_thresholds(edges: np.ndarray, results: np.ndarray, result_format: IntegerFormat) -> list[NodeTemplate]:
    """Return a MultiThreshold with the measured steps, which fits any rising quantizer, and its dequantization."""
    scale, zero_point = result_format.scale, result_format.zero_point
    codes = np.rint(results / scale + zero_point)
    low, high = codes.min(), codes.max()
    if low == high:
        raise UnrepresentableError(f"gives {results.flat[0]:g} for every input")
    if high - low <= MAX_THRESHOLD_COUNT and edges[0].size == edges.shape[1]:  # one row for each channel
        columns = [np.where(codes >= code, edges, np.inf).min(axis=0).ravel() for code in np.arange(low, high) + 1]
        layout = "NCHW"[: edges.ndim] if edges.ndim != 3 else "NCW"
        attributes = {"out_dtype": "INT16", "out_bias": float(low), "data_layout": layout}
        chain = [NodeTemplate("MultiThreshold", [np.transpose(columns)], attributes)]
        chain += [NodeTemplate("Sub", [zero_point])] * bool(zero_point.any()) + [NodeTemplate("Mul", [scale])]
        values = edges
        for node in chain:
            values = node.run(values)
        if np.array_equal(values, results):
            return chain
    raise UnrepresentableError("is not a fixed, rising step function of at most 8 bits")
