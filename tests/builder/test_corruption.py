"""One weight is changed at each step. The build must stop at that step, name the layer, and keep the earlier build."""

import re

import onnx
import pytest
from onnx import numpy_helper

from bitfold.dataflow.storage import load_graph, save_graph
from bitfold.hardware import stitch
from bitfold.hardware.matrix.unit import MatrixVectorUnit
from bitfold.networks import export


def assert_stops(project, step, layer, **fields):
    before = project.read_outputs()
    error = project.run_command("build", project.configure(**fields), "--force")
    assert re.match(f"error: St\\w+ '{step}' differs .* at layer '{layer}'", error)
    after = project.read_outputs()
    for name in before.keys() - {".bitfold.json"}:
        assert after[name.replace("report.", "report.previous.")] == before[name]


def negate_weight(path, size):
    model = onnx.load(path)
    arrays = {tensor.name: numpy_helper.to_array(tensor).copy() for tensor in model.graph.initializer}
    [tensor] = [tensor for tensor in model.graph.initializer if arrays[tensor.name].size == size]
    arrays[tensor.name].flat[0] *= -1
    tensor.CopyFrom(numpy_helper.from_array(arrays[tensor.name], tensor.name))
    onnx.save(model, path)


def test_export_detects_a_changed_weight(project, monkeypatch):
    def export_with_fault(module, shapes, path, export_qonnx=export.export_qonnx):
        export_qonnx(module, shapes, path)
        negate_weight(path, 20 * 40)

    monkeypatch.setattr(export, "export_qonnx", export_with_fault)
    assert_stops(project, "export", "act1", model_path=None, network="signs_w1a1")


def test_streamline_detects_a_changed_weight(built):
    negate_weight(built.output / "models" / "streamlined.onnx", 4 * 6 * 2 * 2)
    assert_stops(built, "streamline", "conv1", start_step="lower")


@pytest.mark.parametrize(("layer", "table"), [("conv1", "weights"), ("act0", "thresholds")])
def test_lower_detects_a_changed_parameter(built, layer, table):
    graph = load_graph(built.output / "models" / "lowered.npz")
    [values] = [getattr(node, table) for node in graph.nodes if node.name == layer]
    values.flat[0] = -values.flat[0] if table == "weights" else values.flat[0] + 100
    save_graph(graph, built.output / "models" / "lowered.npz")
    assert_stops(built, "lower", layer, start_step="fold")


def test_fold_detects_a_changed_weight(built, monkeypatch):
    def fold_with_fault(matrix, fold=MatrixVectorUnit.weights.func):
        weights = fold(matrix).copy()
        weights[0, 0, 0] *= -1 if matrix.fused_conv.conv.name == "conv1" else 1
        return weights

    monkeypatch.setattr(MatrixVectorUnit, "weights", property(fold_with_fault))
    assert_stops(built, "fold", "conv1")


def test_stitch_detects_a_changed_weight(built, monkeypatch):
    def generate_with_fault(design, family, generate_verilog=stitch.generate_verilog):
        files, first_word = generate_verilog(design, family), r"(words\[0\] = \d+'h)(\w+)"
        cells = re.sub(
            first_word, lambda word: f"{word[1]}{int(word[2], 16) ^ 1:x}", files["accelerator_cells.v"], count=1
        )
        return files | {"accelerator_cells.v": cells}

    monkeypatch.setattr(stitch, "generate_verilog", generate_with_fault)
    assert_stops(built, "stitch", r"\w+")


def test_stitch_detects_a_fault_in_only_the_primitive_form(built, monkeypatch):
    def generate_with_fault(design, family, generate_verilog=stitch.generate_verilog):
        files, truth_table = generate_verilog(design, family), r"(\.INIT\(64'h)(\w+)"
        cells, count = re.subn(
            truth_table,
            lambda match: f"{match[1]}{int(match[2], 16) ^ (2**64 - 1):x}",
            files["accelerator_cells.v"],
            count=1,
        )
        assert count
        return files | {"accelerator_cells.v": cells}

    monkeypatch.setattr(stitch, "generate_verilog", generate_with_fault)
    assert_stops(built, "stitch", ".+")
