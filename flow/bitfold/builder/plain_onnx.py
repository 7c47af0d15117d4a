"""Converts QONNX to standard ONNX."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from qonnx.custom_op.general.quant import max_int, min_int

from bitfold.frontend import Golden, load_source
from bitfold.frontend.onnx_files import get_attributes, get_initializers, open_model, save_model
from bitfold.frontend.operations import ConstantSignError
from bitfold.frontend.rewrites import restore_unsigned_quantizers
from bitfold.frontend.tidy import describe_node
from bitfold.runtime.errors import BitfoldError

_ROUNDING_OPERATORS = {"ROUND": "Round", "HALF_EVEN": "Round", "FLOOR": "Floor", "CEIL": "Ceil"}
_NON_NEGATIVE_OPERATORS = ("Sigmoid", "HardSigmoid", "Softplus", "Softmax", "Abs", "Exp", "Sqrt")
_MIN_OPSET = 12  # the first with GreaterOrEqual


def save_plain_onnx(source: Path, path: Path, input_shape: Sequence[int] | None = None) -> str:
    """Write the golden model or, if `source` has none, its own float graph. Return a description of the file."""
    model = open_model(source)
    try:
        golden = Golden(load_source(source, input_shape=input_shape))
    except BitfoldError as refusal:
        if input_shape or isinstance(refusal, ConstantSignError):
            raise
        save_model(_expand_quantizers(model, refusal), path)
        return f"the model's own graph in float arithmetic, since it has no integer form.\n{refusal}"
    golden.save(path)
    return "the golden model, for batches of any length"


def _expand_quantizers(model: onnx.ModelProto, refusal: BitfoldError) -> onnx.ModelProto:
    graph, nodes = model.graph, []
    opset = max((entry.version for entry in model.opset_import if not entry.domain), default=0)
    constants = _collect_constants(graph)
    stored_names = set(constants)
    restore_unsigned_quantizers(graph.node, constants)
    graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in constants.items() if name not in stored_names
    )
    non_negative = {node.output[0] for node in graph.node if node.op_type in _NON_NEGATIVE_OPERATORS}
    for node in graph.node:
        if node.op_type == "BipolarQuant" and non_negative.intersection(node.input[:1]):
            raise ConstantSignError(describe_node(node))
        if not node.domain:
            nodes.append(node)
        elif opset >= _MIN_OPSET and (expansion := _expand_quantizer(node, constants)):
            nodes += expansion
        else:
            raise BitfoldError(f"{node.op_type} '{node.name}' has no form in standard ONNX. {refusal}")
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    model.ClearField("opset_import")
    model.opset_import.append(helper.make_opsetid("", opset))
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError:
        raise refusal from None
    return model


def _collect_constants(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    constants = get_initializers(graph)
    for node in graph.node:
        if node.op_type == "Constant" and "value" in (attributes := get_attributes(node)):
            constants[node.output[0]] = numpy_helper.to_array(attributes["value"])
        elif node.op_type == "Identity" and node.input[0] in constants:  # exporters deduplicate constants this way
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def _expand_quantizer(node: onnx.NodeProto, constants: dict[str, np.ndarray]) -> list[onnx.NodeProto]:
    """Return the standard nodes that define a QONNX quantizer, or an empty list for any other node."""
    nodes: list[onnx.NodeProto] = []

    def add_node(operator: str, *operands: str | float, **attributes: onnx.TensorProto) -> str:
        names = [
            x if isinstance(x, str) else add_node("Constant", value=numpy_helper.from_array(np.array(x, np.float32)))
            for x in operands
        ]
        nodes.append(helper.make_node(operator, names, [f"{node.output[0]}/plain{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    attributes = get_attributes(node)
    rounding = _ROUNDING_OPERATORS.get(str(attributes.get("rounding_mode", "ROUND")).upper())
    if node.op_type == "BipolarQuant" and len(node.input) == 2:
        x, scale = node.input
        codes = add_node("Where", add_node("GreaterOrEqual", x, 0), 1, -1)
    elif node.op_type in ("Quant", "IntQuant") and rounding and len(node.input) == 4 and node.input[3] in constants:
        x, scale, zero_point, width = node.input
        range_arguments = (
            attributes.get("signed", 1),
            attributes.get("narrow", 0),
            float(constants[width].max()),
        )
        shifted = add_node("Add", add_node("Div", x, scale), zero_point)
        if range_arguments[0] and range_arguments[2] == 1:
            levels = add_node("Where", add_node("GreaterOrEqual", shifted, 0), 1, -1)
        else:
            levels = add_node(rounding, add_node("Clip", shifted, min_int(*range_arguments), max_int(*range_arguments)))
        codes = add_node("Sub", levels, zero_point)
    else:
        return []
    return [*nodes, helper.make_node("Mul", [codes, scale], node.output)]
