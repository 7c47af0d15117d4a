"""Rewrites of the ONNX graph that restore what an exporter lost. `Source.model` holds their results."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper

from bitfold.frontend.onnx_files import get_attributes, make_unique_name

# Operators whose result is rectified if all their data inputs are.
_RECTIFIED_IF_INPUTS_ARE = frozenset({
    "Add", "AveragePool", "Cast", "Concat", "Dropout", "Flatten", "GlobalAveragePool", "GlobalMaxPool", "Identity",
    "MaxPool", "Pad", "ReduceMax", "ReduceMean", "Reshape", "Resize", "Squeeze", "Sum", "Transpose", "Unsqueeze",
    "Upsample", "Slice", "Split", "Gather", "DepthToSpace", "SpaceToDepth", "ReduceSum", "ReduceMin", "Expand", "Tile",
})  # fmt: skip


def separate_outputs(graph: onnx.GraphProto) -> None:
    """Insert an Identity for each output that repeats an earlier output or an input, so that port names are unique."""
    port_names = {info.name for info in graph.input}
    for info in graph.output:
        if info.name in port_names:
            name = make_unique_name(graph, f"{info.name}_copy")
            graph.node.append(helper.make_node("Identity", [info.name], [name], name))
            info.name = name
        port_names.add(info.name)


def restore_unsigned_quantizers(nodes: Iterable[onnx.NodeProto], constants: dict[str, np.ndarray]) -> tuple[str, ...]:
    """Replace each BipolarQuant of a rectified tensor by an unsigned 1-bit Quant, and return their output tensors.

    Brevitas exports every 1-bit quantizer as BipolarQuant, including that of `QuantReLU(bit_width=1)`, whose values
    are 0 and its scale. The sign of a rectified tensor is constant, so only the unsigned quantizer can be meant. FINN
    reads Relu and BipolarQuant in the same way. The new nodes' parameters are added to `constants`.
    """
    rectified: set[str] = set()
    rewritten = []
    for node in nodes:
        if node.op_type == "BipolarQuant" and len(node.input) == 2 and node.input[0] in rectified:
            parameters = {f"{node.output[0]}/zero_point": 0, f"{node.output[0]}/bit_width": 1}
            constants |= {name: np.array(value, np.float32) for name, value in parameters.items()}
            node.op_type = "Quant"
            node.input.extend(parameters)
            attributes = {"signed": 0, "narrow": 0, "rounding_mode": "ROUND"}
            node.ClearField("attribute")
            node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
            rewritten.append(node.output[0])
        if node.output[0] not in constants and _is_rectified(node, constants, rectified):
            rectified.update(node.output)
    return tuple(rewritten)


def _is_rectified(node: onnx.NodeProto, constants: dict[str, np.ndarray], rectified: set[str]) -> bool:
    """Whether the node's output is clamped at 0 from below, given the tensors that are."""
    operands = {index: constants[name] for index, name in enumerate(node.input) if name in constants}
    has_rectified_inputs = all(name in rectified or name in constants for name in node.input if name)
    match node.op_type:
        case "Relu":
            return True
        case "Clip":
            low = operands.get(1, get_attributes(node).get("min", -np.inf))
            return bool(np.all(low == 0) or (has_rectified_inputs and np.all(low <= 0)))
        case "Max":
            return any(not array.any() for array in operands.values())
        case "Quant" | "IntQuant":
            is_unsigned = not get_attributes(node).get("signed", 1) and not np.any(operands.get(2, 1))
            return is_unsigned and bool(np.all(operands.get(1, 0) > 0))
        case "Min" | "Mul" | "Div":
            return has_rectified_inputs and all((array > 0).all() for array in operands.values())
        case "Pad" if np.any(operands.get(2, get_attributes(node).get("value", 0)) != 0):
            return has_rectified_inputs and bool(np.all(operands.get(2, 0) == -np.inf))  # a max pool ignores it
        case "Add" | "Sum" | "Concat" if operands:
            return False
    return has_rectified_inputs and node.op_type in _RECTIFIED_IF_INPUTS_ARE
