"""Rewrites the spellings of other exporters and tools into the standard QONNX nodes that the read rules know."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bitfold.frontend.onnx_files import QONNX_DOMAIN, get_attributes, make_unique_name
from bitfold.frontend.support import QONNX_OPERATORS

_QONNX_ALIASES = ("", "onnx.brevitas", "finn.custom_op.general")
_CHANNELS_LAST_DOMAIN = "qonnx.custom_op.channels_last"


def normalize_spelling(node: onnx.NodeProto) -> None:
    """Give the node its standard domain and rounding mode."""
    node.domain = node.domain.removeprefix("ai.onnx")
    if node.op_type in QONNX_OPERATORS and node.domain in _QONNX_ALIASES:
        node.domain = QONNX_DOMAIN
    if node.domain == "com.microsoft" and node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        node.domain = ""
    for attribute in node.attribute:
        if attribute.name == "rounding_mode" and attribute.s.upper() == b"ROUND_TO_ZERO":  # Brevitas's name
            attribute.s = b"DOWN"


def expand_channels_last(node: onnx.NodeProto, shapes: Mapping[str, tuple[int, ...]]) -> list[onnx.NodeProto]:
    """Return one of qonnx's channels-last nodes as a standard node between Transposes, and any other node as it is."""
    if node.domain != _CHANNELS_LAST_DOMAIN:
        return [node]
    rank, result = len(shapes.get(node.input[0], ())), node.output[0]
    node.domain, node.output[0] = "", f"{result}/channels_first"
    transposes = []
    for index in range(2 if node.op_type == "Conv" else 1):  # the weights are channels-last too
        name, axes = f"{result}/operand{index}", [0, rank - 1, *range(1, rank - 1)]
        transposes.append(helper.make_node("Transpose", [node.input[index]], [name], name, perm=axes))
        node.input[index] = name
    restore = helper.make_node("Transpose", node.output[:1], [result], f"{result}/last", perm=[0, *range(2, rank), 1])
    return [*transposes, node, restore]


def rewrite_pixel_gathers(graph: onnx.GraphProto) -> None:
    """Replace Transpose, GatherND, Transpose by a Gather of rows and one of columns, which keep the batch on axis 0.

    The dynamo exporter writes `x[:, :, rows, columns]`, and so `nearest-exact` upsampling, in that form.
    """
    producers = {name: node for node in graph.node for name in node.output}
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for last in [node for node in graph.node if _swaps_pixels_with_batch(node)]:
        gather = producers.get(last.input[0])
        if gather is None or gather.op_type != "GatherND" or gather.input[1] not in initializers:
            continue
        first, pairs = producers.get(gather.input[0]), numpy_helper.to_array(initializers[gather.input[1]])
        if first is None or not _swaps_pixels_with_batch(first) or pairs.shape[2:] != (2,):
            continue
        rows, columns = pairs[:, 0, 0], pairs[0, :, 1]
        is_separable = np.array_equal(pairs, np.stack(np.meshgrid(rows, columns, indexing="ij"), -1))
        if is_separable and not get_attributes(gather).get("batch_dims"):
            names = [make_unique_name(graph, f"{last.output[0]}/{role}") for role in ("rows", "columns", "gathered")]
            graph.initializer.extend(map(numpy_helper.from_array, (rows, columns), names[:2], strict=True))
            graph.node.append(helper.make_node("Gather", [first.input[0], names[0]], names[2:], names[2], axis=2))
            last.CopyFrom(helper.make_node("Gather", [names[2], names[1]], last.output, gather.name, axis=3))
            for node in (graph.node[-1], last):
                node.metadata_props.extend(gather.metadata_props)


def _swaps_pixels_with_batch(node: onnx.NodeProto) -> bool:
    return node.op_type == "Transpose" and [list(x.ints) for x in node.attribute] == [[2, 3, 0, 1]]
