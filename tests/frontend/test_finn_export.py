"""The FINN-ONNX export, against qonnx's executor and transformations."""

import json
from dataclasses import fields

import numpy as np
import onnx
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.general import SortGraph
from qonnx.transformation.lower_convs_to_matmul import LowerConvsToMatMul

from bitfold.api import Compilation, Config, build
from bitfold.dataflow.execute import execute_graph
from bitfold.dataflow.graph import Lookup, Upsample
from bitfold.frontend import generate_stimuli, load_streamlined, streamline
from bitfold.frontend.onnx_files import get_initializers
from bitfold.frontend.partition import partition_source
from bitfold.frontend.streamlining import finn_export
from bitfold.frontend.streamlining.finn_export import export_finn_onnx
from bitfold.runtime.errors import BitfoldError
from frontend.builder import Builder
from frontend.pipeline import draw_integers, load_model
from random_networks import generate_random_network


@pytest.fixture(scope="module")
def sources():
    """The random networks without a Lookup, for which FINN has no operator."""
    loaded = [load_model(generate_random_network(seed)) for seed in range(30)]
    return [x for x in loaded if not any(isinstance(node, Lookup) for node in partition_source(x)[0].nodes)]


def assert_graphs_equal(actual, expected):
    assert (actual.inputs, actual.outputs) == (expected.inputs, expected.outputs)
    for node, expected_node in zip(actual.nodes, expected.nodes, strict=True):
        assert type(node) is type(expected_node)
        for field in fields(node):
            np.testing.assert_equal(getattr(node, field.name), getattr(expected_node, field.name))


def build_depthwise_model(channels):
    net = Builder()
    x = net.add_input(draw_integers(2, channels, 4, 4), "INT4")
    return net.build_model(net.add_conv(x, draw_integers(channels, 1, 3, 3), group=channels, pads=[1] * 4))


@pytest.mark.parametrize("expand_groups", [False, True])
def test_qonnx_executes_the_export_to_the_same_integers(sources, expand_groups):
    for source in sources:
        streamlined = streamline(source)
        graph, inputs = streamlined.graph, streamlined.host.encode(generate_stimuli(source, 1, seed=0))
        feed = {tensor.name: x.astype(np.float32) for tensor, x in zip(graph.inputs, inputs, strict=True)}
        results = execute_onnx(ModelWrapper(export_finn_onnx(graph, expand_groups=expand_groups)), feed, True)
        for name, expected in execute_graph(graph, inputs).items():
            assert np.array_equal(results[name], expected), name


def test_layers_are_in_the_order_of_qonnx_sort_graph(sources):
    reordered_count = 0
    for source in sources:
        unsorted = [node.name for node in partition_source(source)[0].nodes]
        graph = streamline(source).graph
        model = export_finn_onnx(graph)
        model.graph.node.sort(key=lambda node: unsorted.index(node.name.split(".")[0]))
        expected = [node.name for node in ModelWrapper(model).transform(SortGraph(), cleanup=False).graph.node]
        assert [node.name for node in graph.nodes] == [name for name in expected if "." not in name]
        reordered_count += [node.name for node in graph.nodes] != unsorted
    assert reordered_count > 2


@pytest.mark.parametrize("expand_groups", [False, True])  # release 0.3.0 saved the expanded form
def test_saved_file_loads_as_the_same_graph(sources, expand_groups, tmp_path):
    for source in sources:
        streamlined = streamline(source)
        model = export_finn_onnx(streamlined.graph, expand_groups=expand_groups)
        model.metadata_props.extend(streamlined.model.metadata_props)
        onnx.save(model, tmp_path / "streamlined.onnx")
        loaded = load_streamlined(tmp_path / "streamlined.onnx")
        assert_graphs_equal(loaded.graph, streamlined.graph)
        assert loaded.host == streamlined.host


def test_depthwise_weights_are_stored_without_zeros():
    streamlined = streamline(load_model(build_depthwise_model(6000)))
    assert streamlined.model.ByteSize() < 6000 * 9 * 5
    with pytest.raises(BitfoldError, match="zeros between groups"):
        export_finn_onnx(streamlined.graph)


def test_qonnx_lowers_the_compact_depthwise_form_to_the_expanded_one():
    streamlined = streamline(load_model(build_depthwise_model(5)))
    lowered = ModelWrapper(streamlined.model).transform(LowerConvsToMatMul())
    expanded = ModelWrapper(export_finn_onnx(streamlined.graph))
    name = "conv0.weights"
    assert np.array_equal(get_initializers(lowered.graph)[name], get_initializers(expanded.graph)[name])
    assert lowered.get_tensor_sparsity(name) == expanded.get_tensor_sparsity(name) is not None
    assert lowered.get_nodes_by_op_type("Im2Col")[0].attribute == expanded.graph.node[0].attribute


def test_build_continues_and_resumes_without_an_export(tmp_path, monkeypatch):
    monkeypatch.setattr(finn_export, "_has_rule", lambda node: not isinstance(node, Upsample))
    net = Builder()
    x = net.add_node("Resize", net.add_input(draw_integers(2, 2, 3, 3), "INT4"), "", [1, 1, 2, 2])
    onnx.save(net.build_model(net.add_conv(x, draw_integers(2, 2, 3, 3))), tmp_path / "model.onnx")
    keys = {"model_path": tmp_path / "model.onnx", "output_dir": tmp_path / "out", "board": "ZedBoard"}
    for start_step in ("export", "lower"):
        report = build(Config.from_fields(keys | {"start_step": start_step, "stop_step": "fold"}))
        assert "streamlined.onnx is not written: FINN has no operator for Upsample" in json.dumps(report["notes"])
        assert sorted(path.name for path in (tmp_path / "out" / "models").iterdir()) == [
            "golden.onnx",
            "lowered.npz",
            "source.onnx",
        ]
    with pytest.raises(BitfoldError, match="no FINN-ONNX form"):
        Compilation(Config.from_fields(keys)).streamlined.save(tmp_path / "streamlined.onnx")
