import tracemalloc

import numpy as np
import onnx
import pytest

from bitfold.api import Compilation, Config, MismatchError
from bitfold.builder import compilation, reduced_checks
from bitfold.builder.reduced_checks import ReducedCheckCompilation
from bitfold.report.graph import describe_graph
from frontend.builder import Builder


def create_config(project, *image_size):
    return Config(model_path=project.directory / "model.onnx", board="ZedBoard", input_shape=(1, 3, *image_size))


def test_large_image_is_checked_in_less_memory_than_its_largest_tensor(project):
    reduced = ReducedCheckCompilation(create_config(project, 4000, 4000))
    assert reduced.source.inputs[0].shape == (3, 4000, 4000)
    tracemalloc.start()
    graph, peak_bytes = reduced.graph, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert graph.outputs[0].shape == (1998, 1998, 4) and peak_bytes < 6 * 3998 * 3998 * np.float32().nbytes
    assert {(check.stage, check.status) for check in reduced.checks} >= {("export", "passed"), ("lower", "passed")}
    assert all("[1, 3, 160, 160]" in check.note for check in reduced.checks)


def test_graph_equals_that_of_a_full_compilation(project, monkeypatch):
    monkeypatch.setattr(reduced_checks, "MAX_TENSOR_VALUES", 1000)
    config = create_config(project, 201, 40)
    assert describe_graph(ReducedCheckCompilation(config).graph) == describe_graph(Compilation(config).graph)


def test_mismatch_on_the_reduced_image_is_raised(project, monkeypatch):
    def execute_with_fault(graph, inputs, execute_graph=compilation.execute_graph):
        return {name: values + 1 for name, values in execute_graph(graph, inputs).items()}

    monkeypatch.setattr(compilation, "execute_graph", execute_with_fault)
    with pytest.raises(MismatchError):
        _ = ReducedCheckCompilation(create_config(project, 4000, 4000)).graph


def test_model_with_a_fixed_input_size_is_checked_at_that_size(tmp_path, monkeypatch):
    monkeypatch.setattr(reduced_checks, "MAX_TENSOR_VALUES", 100)
    random, net = np.random.default_rng(0), Builder()
    flat = net.add_node("Flatten", net.add_input(np.zeros((1, 1, 200, 2)), "UINT8"))
    onnx.save(
        net.build_model(net.add_node("MatMul", flat, net.add_sign(random.normal(size=(400, 2))))),
        tmp_path / "model.onnx",
    )
    reduced = ReducedCheckCompilation(Config(model_path=tmp_path / "model.onnx", board="ZedBoard"))
    assert reduced.graph.outputs[0].channels == 2 and reduced.reference.inputs[0].shape[1:] == (1, 200, 2)
    assert reduced.checks[-1].stage == "lower"
