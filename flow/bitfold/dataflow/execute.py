"""Executes the dataflow graph in NumPy. Arrays are integer and NHWC, with the frames on axis 0."""

from collections.abc import Iterator, Sequence

import numpy as np

from bitfold.dataflow.arrays import narrow_integer_type
from bitfold.dataflow.graph import Graph, Node


def execute_graph(graph: Graph, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Return every tensor's values, by name and in graph order."""
    return dict(iterate_graph(graph, inputs))


def iterate_graph(graph: Graph, inputs: Sequence[np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield every tensor's name and values in graph order, and release each tensor after its last consumer."""
    values = {tensor.name: narrow_integer_type(x) for tensor, x in zip(graph.inputs, inputs, strict=True)}
    yield from values.items()
    for node in graph.nodes:
        values[node.name] = compute_node(node, *(values[tensor.name] for tensor in node.inputs))
        for tensor in set(node.inputs):
            if graph.get_consumers(tensor)[-1] is node:
                del values[tensor.name]
        yield node.name, values[node.name]


def compute_node(node: Node, *inputs: np.ndarray) -> np.ndarray:
    return node.compute_output(*inputs)
