"""`input_scale`: the model sees each input integer times a constant."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bitfold.dataflow.tensors import IntegerRange
from bitfold.frontend import operations as ops
from bitfold.frontend.onnx_files import make_unique_name
from bitfold.runtime.errors import BitfoldError
from bitfold.runtime.host import Port
from bitfold.runtime.host.operations import apply_operation

# Scales are mismatched if a quantizer distinguishes, or leaves unclipped, at most one input integer in this many.
MISMATCH_RATIO = 32


def insert_input_scale(graph: onnx.GraphProto, ports: Sequence[Port], input_scale: float) -> None:
    """Insert a Mul behind each input, so that the saved model includes the scale."""
    limits = np.finfo(np.float32)
    if not float(limits.smallest_normal) <= input_scale <= float(limits.max):
        raise BitfoldError(f"input_scale is {input_scale}, but must be a positive number within the range of float32.")
    for port in ports:
        if not port.levels:
            raise BitfoldError(
                f"input_scale multiplies integers, but input '{port.name}' takes floats. "
                "Set input_datatype too, such as UINT8 for 8-bit images, or remove input_scale."
            )
        if input_scale == 1:
            continue
        if port.dtype != "float32":
            raise BitfoldError(
                f"Input '{port.name}' has the type {port.dtype}, so the model scales it itself. Remove input_scale."
            )
        scaled, scale = (make_unique_name(graph, f"{port.name}_{suffix}") for suffix in ("scaled", "scale"))
        for node in graph.node:
            node.input[:] = [scaled if name == port.name else name for name in node.input]
        graph.initializer.append(numpy_helper.from_array(np.array(input_scale, np.float32), scale))
        graph.node.insert(0, helper.make_node("Mul", [port.name, scale], [scaled], "input_scale"))


def require_matching_scale(operations: Sequence[ops.Operation], port: Port, tensor: str, setting: str) -> None:
    """Refuse an integer input whose range is clearly on another scale than that of a first quantizer.

    `tensor` is the input's name in `operations`, and `setting` names the config keys that declared its range.
    """
    if not port.levels:
        return
    levels = IntegerRange(*port.levels)
    integers = np.arange(levels.low, levels.high + 1, levels.step, dtype=np.float32)
    for quantizer, codes in _quantize_integers(operations, tensor, integers):
        if len(integers) >= 2 * MISMATCH_RATIO and (symptom := _describe_mismatch(codes, quantizer.levels)):
            raise BitfoldError(
                f"With {setting}, input '{port.name}' takes the integers {levels.low} to {levels.high}, but its first "
                f"quantizer, {quantizer.origin}, {symptom}. The model was trained on another scale. Set input_scale to "
                f"the model's value for the integer 1: {1 / levels.high!r} if it was trained on values up to 1, or 1 "
                "if it was trained on the integers themselves."
            )


def _quantize_integers(
    operations: Sequence[ops.Operation], tensor: str, integers: np.ndarray
) -> Iterator[tuple[ops.Codes, np.ndarray]]:
    """Yield each quantizer that `tensor` reaches ahead of any layer, with its first channel's codes for `integers`."""
    values = {tensor: integers}
    for operation in operations:
        if (x := values.get(operation.input)) is None or isinstance(operation, ops.ArgMax | ops.Combine):
            continue
        if isinstance(operation, ops.Product | ops.Sum) or operation.summation_gain > 1:
            continue
        if isinstance(operation, ops.Codes) and operation.input != tensor:  # not the declaration of the input's range
            yield operation, x
        elif isinstance(operation, ops.Elementwise):
            constant = None if operation.constant is None else operation.constant.ravel()[:1]
            values[operation.name] = apply_operation(operation.function, x, constant)
        elif not isinstance(operation, ops.Softmax):
            values[operation.name] = x


def _describe_mismatch(codes: np.ndarray, levels: IntegerRange) -> str | None:
    _, counts = np.unique(codes, return_counts=True)
    if len(counts) == 1 or len(counts) * MISMATCH_RATIO <= min(len(codes), levels.top_code + 1):
        return f"maps them to only {len(counts)} of its {levels.top_code + 1} codes"
    # A 1-bit quantizer has no range to clip to, but its threshold can lie at one end of the input's range.
    saturated_count = counts.max() if levels.top_code == 1 else counts[0] + counts[-1]
    if (len(codes) - saturated_count) * MISMATCH_RATIO <= len(codes):
        return f"saturates on {saturated_count} of those {len(codes)}"
    return None
