import numpy as np
import pytest

from bitfold.dataflow.execute import execute_graph
from bitfold.dataflow.graph import Add, Conv, Graph
from bitfold.dataflow.storage import load_graph, save_graph
from bitfold.dataflow.tensors import IntegerRange, Tensor, Window

INPUT = Tensor("x", 1, 1, 2, IntegerRange(-3, 3))
CONV = Conv("conv", (INPUT,), np.array([[1, 2], [3, -4]]).reshape(2, 1, 1, 2), Window(), module_name="features.3")


def test_stored_graph_keeps_values_and_module_names(tmp_path):
    total = Add("total", (CONV.output, INPUT, INPUT), np.array([[1, 1], [2, 0], [0, -1]]))
    save_graph(Graph((INPUT,), (CONV, total), (total.output,)), tmp_path / "graph.npz")
    graph = load_graph(tmp_path / "graph.npz")
    assert [node.module_name for node in graph.nodes] == ["features.3", ""]
    assert execute_graph(graph, [np.array([[[[3, -1]]]])])["total"].ravel().tolist() == [7, 14]


@pytest.mark.parametrize(
    ("nodes", "outputs", "message"), [((CONV, CONV), (CONV.output,), "duplicate name"), ((CONV,), (), "no consumer")]
)
def test_malformed_graph_is_rejected(nodes, outputs, message):
    with pytest.raises(ValueError, match=message):
        Graph((INPUT,), nodes, outputs)
