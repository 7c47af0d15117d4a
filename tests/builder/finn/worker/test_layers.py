"""Graphs that stock FINN gets wrong are exact or refused, and the checks notice when they are neither."""

import numpy as np
import onnx
import pytest
from qonnx.core.datatype import DataType
from qonnx.custom_op.registry import getCustomOp

from bitfold.builder.finn.worker.verification import check_layers
from bitfold.common.checks import MismatchError
from bitfold.runtime.errors import BitfoldError
from builder.finn.worker.finn_networks import BinaryNetwork, assert_exact, compile_with_finn, get_xnor_modes
from random_networks import generate_random_network


@pytest.fixture
def net(tmp_path):
    return BinaryNetwork(tmp_path)


def test_only_the_padded_binary_layer_loses_xnor(net):
    x = net.add_sign(net.add_binary_conv(net.add_bipolar_input(3, 9, 9)))
    x = net.add_sign(net.add_batch_norm(net.add_binary_conv(x, pads=[1] * 4), [1, -1, 0, 1], mean=0.5))
    compilation = net.compile_outputs(net.add_binary_conv(x))
    assert_exact(compilation)
    assert get_xnor_modes(compilation) == [1, 0, 1]
    assert any("two-bit inputs" in note and "conv1" in note for note in compilation.job.adapted.notes)


def test_xnor_accumulator_keeps_its_most_significant_bit(net):
    weights = np.tile([1.0, -1.0], 100)  # FINN would give this layer eight bits with a sign
    np.save(net.directory / "x.npy", np.stack([weights, -weights]))
    y = net.add_node("MatMul", net.add_bipolar_input(200), net.add_sign(weights[:, None]))
    compilation = net.compile_outputs(y, verify_input_npy=net.directory / "x.npy")
    assert_exact(compilation)

    compilation.hardware_model.set_tensor_datatype(compilation.hardware_model.graph.output[0].name, DataType["INT8"])
    with pytest.raises(MismatchError, match=r"conv0.*overflow FINN's type INT8"):
        check_layers("lower", "", compilation.hardware_model, compilation.job.adapted, compilation.job.reference)


def test_weights_of_two_values_other_than_signs_get_two_bits(net):
    x = net.add_input(net.random.integers(2, size=(8, 3, 4, 4)), "BINARY")
    compilation = net.compile_outputs(net.add_conv(x, -net.random.integers(2, size=(4, 3, 3, 3))))
    assert_exact(compilation)
    [unit] = map(getCustomOp, compilation.hardware_model.get_nodes_by_op_type("MVAU"))
    assert [unit.get_input_datatype(index).name for index in (0, 1)] == ["UINT2", "INT2"]


def test_the_host_takes_the_arg_max_of_an_xnor_layer(net):
    y = net.add_node("MatMul", net.add_bipolar_input(6), net.add_sign(net.draw_signs(6, 5)))
    compilation = net.compile_outputs(net.add_node("ArgMax", y, axis=1))
    assert_exact(compilation)
    assert get_xnor_modes(compilation) == [1]


def test_the_host_takes_an_arg_max_that_needs_a_rank_table(net):
    y = net.add_node("MatMul", net.add_bipolar_input(6), net.add_sign(net.draw_signs(6, 5)))
    scores = net.add_node("Relu", net.add_batch_norm(y, [0.3, -0.7, 0.11, 0.3, 0.5], beta=0.1))
    compilation = net.compile_outputs(net.add_node("ArgMax", scores, axis=1))
    assert type(compilation.job.graph.nodes[-2]).__name__ == "Lookup"
    assert_exact(compilation)
    assert get_xnor_modes(compilation) == [1]


def test_a_wrong_threshold_is_named(net):
    compilation = net.compile_outputs(
        net.add_binary_conv(net.add_sign(net.add_binary_conv(net.add_bipolar_input(3, 6, 6))))
    )
    model = compilation.folded[2]
    model.set_initializer("act0.thresholds", model.get_initializer("act0.thresholds") + 1)
    with pytest.raises(MismatchError, match="'act0'"):
        check_layers("fold", "", model, compilation.job.adapted, compilation.job.reference)


def define_max_pool(**attributes):
    def add_layers(net):
        x = net.add_quant(net.add_binary_conv(net.add_bipolar_input(2, 9, 9)), 3)
        return [net.add_binary_conv(net.add_node("MaxPool", x, kernel_shape=[2, 2], **attributes), size=1)]

    return add_layers


def add_average_pool(net):
    x = net.add_node(
        "AveragePool",
        net.add_quant(net.add_binary_conv(net.add_bipolar_input(2, 6, 6)), 3),
        kernel_shape=[3, 3],
        pads=[1] * 4,
    )
    return [net.add_binary_conv(net.add_quant(x, 3))]


@pytest.mark.parametrize(
    ("add_layers", "message"),
    [
        (define_max_pool(strides=[2, 2], ceil_mode=1), "'pool0': FINN pads with 0"),
        (define_max_pool(dilations=[2, 2]), "'pool0': FINN ignores a pool's dilation"),
        (define_max_pool(strides=[3, 3]), "'pool0': FINN has no pool whose stride"),
        (add_average_pool, "'pool0': its windows average unequal counts"),
        (
            lambda net: [net.add_binary_conv(net.add_bipolar_input(2, 5, 5), size=2, strides=[4, 4])],
            "'conv0': its stride drops half",
        ),
        (
            lambda net: [
                net.add_binary_conv(net.add_node("Add", net.add_bipolar_input(2, 4, 4), net.add_bipolar_input(2, 4, 4)))
            ],
            "'input1': it is a second",
        ),
        (
            lambda net: [net.add_conv(net.add_input(np.zeros((2, 8, 1, 1)), "UINT16"), np.full((2, 8, 1, 1), 100))],
            "'conv0': its values reach 52,428,000",
        ),
    ],
)
def test_layers_that_finn_would_miscompute_are_refused(net, add_layers, message):
    with pytest.raises(BitfoldError, match=f"{message}.*set backend to 'rtl'"):
        _ = net.compile_outputs(*add_layers(net)).hardware_model


def test_random_networks_are_exact_in_every_kind_of_layer(tmp_path):
    operator_types = set()
    for seed in (56, 72, 101, 119, 128, 158):
        onnx.save(generate_random_network(seed), tmp_path / "model.onnx")
        compilation = compile_with_finn(tmp_path / "model.onnx", "VCU110", target_fps=1000)
        assert_exact(compilation)
        operator_types |= {node.op_type for node in compilation.hardware_model.graph.node}
    assert operator_types >= {
        "MVAU",
        "VVAU",
        "Thresholding",
        "Pool",
        "FMPadding",
        "DuplicateStreams",
        "StreamingConcat",
    }
    assert operator_types >= {"ElementwiseAdd", "ElementwiseMul", "UpsampleNearestNeighbour", "Reshape"}
