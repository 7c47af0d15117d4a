"""Reads ONNX nodes into `operations`. The rule for each operator is in `bitfold.frontend.operators`."""

from collections.abc import Mapping

import numpy as np
import onnx

from bitfold.frontend.onnx_files import describe_node
from bitfold.frontend.operations import RefusalError, Unsupported
from bitfold.frontend.reading.reader import NodeReader, OperationBuilder, Quantizer, ReadRule
from bitfold.frontend.tidy import TidyGraph, make_invalid_node_error
from bitfold.runtime.errors import BitfoldError

__all__ = ["Quantizer", "read_operations"]


def read_operations(graph: TidyGraph, rules: Mapping[str, ReadRule]) -> OperationBuilder:
    """Read every node. A refusal is appended to `graph.refusals`, and its node becomes an `Unsupported` operation."""
    builder = OperationBuilder(graph)
    for node in graph.nodes:
        if node.output[0] in graph.constants:
            continue
        # A node that consumes the integers of a refused node would be refused only for that reason.
        if any(graph.dtypes[name] != np.float32 for name in graph.refused_tensors.intersection(node.input)):
            graph.refused_tensors.update(node.output)
        if node.output[0] not in graph.refused_tensors:
            _read_node(builder, node, rules[node.op_type])
        for name in graph.refused_tensors.intersection(node.output, graph.shapes):
            operands = [builder.names[graph.inputs[0].name]]
            builder.names[name] = builder.append(Unsupported, operands, graph.shapes[name][1:], describe_node(node))
    if graph.refusals:
        return builder
    for name in graph.output_names:
        if name not in builder.names:
            raise BitfoldError(f"Output '{name}' is not a float tensor or an arg-max index. Remove it from the model.")
    builder.remove_dead_operations()
    return builder


def _read_node(builder: OperationBuilder, node: onnx.NodeProto, rule: ReadRule) -> None:
    graph = builder.graph
    try:
        rule(NodeReader(builder, node))
    except Exception as error:  # a refusal, or an attribute or a constant that is invalid for the operator
        shapes = [graph.shapes[name] for name in node.input if name in graph.shapes]
        graph.refusals.append(
            error if isinstance(error, RefusalError) else make_invalid_node_error(node, shapes, error)
        )
        graph.refused_tensors.update(node.output)
