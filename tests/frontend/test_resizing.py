"""With `input_shape`, a model either equals its module at the new size, or is refused."""

import numpy as np
import pytest
import torch
from brevitas import export
from brevitas import nn as qnn
from torch import nn

from bitfold.runtime.errors import BitfoldError
from frontend.brevitas_models import calibrate_module, export_module
from frontend.builder import Builder
from frontend.pipeline import compile_model, draw_integers, load_model

EXPORTED_SIZE = (8, 12)


def export_with_tail(tail, path, size=EXPORTED_SIZE, **options):
    def create_module():
        activation = qnn.QuantReLU(bit_width=4, return_quant_tensor=isinstance(tail[0], qnn.TruncAdaptiveAvgPool2d))
        return nn.Sequential(qnn.QuantIdentity(), qnn.QuantConv2d(3, 4, 1), activation, *tail)

    module = calibrate_module(create_module, [(3, *size)])
    return module, export_module(module, [(3, *size)], path, **options)


def create_same_conv():
    return qnn.QuantConv2d(4, 2, 3, stride=2, padding="same")


@pytest.mark.parametrize(
    ("tail", "options", "message"),
    [
        ([nn.AdaptiveMaxPool2d(1)], {}, "kernel"),
        ([nn.AdaptiveAvgPool2d((4, 6))], {}, "kernel"),
        ([nn.AdaptiveMaxPool2d((2, 2))], {"dynamo": True}, "kernel"),
        ([create_same_conv()], {}, "padding"),
        ([qnn.QuantConv2d(4, 2, 2, stride=2, padding="same")], {}, "padding"),  # of 0 at the exported size
        ([qnn.QuantConv2d(4, 2, 2, stride=2, padding="same")], {"dynamo": True}, "padding"),
        ([create_same_conv()], {"size": (9, 12), "dynamo": True}, "padding"),
        ([qnn.TruncAdaptiveAvgPool2d(1, bit_width=4, return_quant_tensor=False)], {}, "number of averaged pixels"),
        (
            [qnn.TruncAdaptiveAvgPool2d(1, bit_width=4, return_quant_tensor=False)],
            {"exporter": export.export_onnx_qcdq},
            "number of averaged pixels",
        ),
    ],
)
def test_frozen_export_is_refused_at_another_size(tail, options, message, tmp_path):
    _, path = export_with_tail(tail, tmp_path / "model.onnx", **options)
    size = options.get("size", EXPORTED_SIZE)
    assert load_model(path, input_shape=[1, 3, *size]).inputs[0].shape == (3, *size)
    with pytest.raises(BitfoldError, match=message):
        load_model(path, input_shape=[1, 3, size[0] + 5, size[1]])


@pytest.mark.parametrize("dynamo", [False, True])
def test_size_independent_layers_equal_the_module_at_another_size(dynamo, tmp_path):
    tail = [
        nn.MaxPool2d(2),
        qnn.QuantConv2d(4, 4, 2, padding="same"),
        qnn.QuantReLU(),
        nn.Upsample(scale_factor=2),
        nn.AvgPool2d(2),
        qnn.QuantConv2d(4, 4, 3, stride=2, padding=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        qnn.QuantLinear(4, 3),
    ]
    module, path = export_with_tail(tail, tmp_path / "model.onnx", size=(10, 14), dynamo=dynamo)
    compiled = compile_model(path, input_shape=[1, 3, 17, 12])
    with torch.no_grad():
        np.testing.assert_allclose(module(torch.tensor(compiled.reference.inputs[0])), compiled.output, atol=1e-3)


def build_pooled_classifier(net, x):
    features = net.add_node("Flatten", net.add_node("MaxPool", x, kernel_shape=[2, 3], strides=[2, 3]))
    return net.add_node("MatMul", features, net.add_quant(draw_integers(8, 2)))


@pytest.mark.parametrize(
    ("build_tail", "size", "message"),
    [
        (lambda net, x: net.add_node("Mul", net.add_node("GlobalAveragePool", x), 24), (5, 7), "number of averaged"),
        (lambda net, x: net.add_node("GlobalAveragePool", net.add_node("Div", x, 24)), (5, 7), "number of averaged"),
        (lambda net, x: net.add_node("Reshape", x, np.array([1, -1, 6])), (6, 4), "target shape"),
        (lambda net, x: net.add_node("Reshape", x, np.array([1, 2, 4, 6])), (6, 4), "target shape"),
        (lambda net, x: net.add_node("Resize", x, "", "", np.array([1, 2, 8, 12])), (8, 6), "output size"),
        (lambda net, x: net.add_node("MaxPool", x, kernel_shape=[4, 1]), (5, 6), "kernel"),
        (build_pooled_classifier, (5, 7), "kernel"),
        (lambda net, x: net.add_node("Slice", x, *np.array([[1], [3], [2]])), (6, 6), "that it selects"),
        (lambda net, x: net.add_node("Gather", x, np.arange(8) // 2, axis=2), (6, 6), "that it selects"),
        (lambda net, x: net.add_node("Slice", x, *np.array([[0], [-2], [2]])), (6, 6), None),
        (lambda net, x: net.add_conv(x, draw_integers(2, 2, 2, 2), strides=[2, 2]), (6, 8), None),
        (lambda net, x: net.add_node("Mul", net.add_node("GlobalAveragePool", x), 0.3), (5, 7), None),
        (lambda net, x: net.add_node("Reshape", x, np.array([1, 2, -1])), (5, 7), None),
        (lambda net, x: net.add_node("MaxPool", x, kernel_shape=[4, 1]), (4, 9), None),
        (
            lambda net, x: net.add_conv(x, draw_integers(2, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
            (5, 7),
            None,
        ),
    ],
)
def test_only_constants_that_depend_on_the_size_are_refused(build_tail, size, message):
    def build_model(size):
        net = Builder()
        y = build_tail(net, net.add_input(draw_integers(1, 2, *size), "INT4"))
        return net, y

    net, y = build_model((4, 6))
    if message:
        with pytest.raises(BitfoldError, match=f"{message}.*Export the model at that size"):
            load_model(net.build_model(y), input_shape=[1, 2, *size])
    else:
        resized, expected = build_model(size)
        compiled = compile_model(net.build_model(y), [resized.samples["x0"]], input_shape=[1, 2, *size])
        np.testing.assert_allclose(compiled.output, resized.samples[expected], rtol=1e-5)


def add_strided_conv(net, x, pads, **attributes):
    return net.add_conv(net.add_node("Pad", x, np.array(pads)), draw_integers(2, 2, 3, 3), strides=[2, 2], **attributes)


@pytest.mark.parametrize(
    ("build_tail", "valid_size", "message"),
    [
        (lambda net, x: add_strided_conv(net, x, [0, 0, 0, 0, 0, 0, 1, 1]), (6, 8), "padding"),
        (lambda net, x: net.add_conv(x, draw_integers(2, 2, 2, 2), strides=[2, 2]), (6, 8), "padding"),
        (lambda net, x: net.add_node("Mul", net.add_node("GlobalAveragePool", x), 24), (4, 6), "number of averaged"),
        (lambda net, x: net.add_node("MaxPool", x, kernel_shape=[4, 6], strides=[4, 6]), (4, 6), "kernel"),
    ],
)
def test_frozen_value_is_refused_in_a_file_with_symbolic_sizes(build_tail, valid_size, message):
    net = Builder()
    model = net.build_model(build_tail(net, net.add_input(draw_integers(1, 2, 4, 6), "INT4")))
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
        dim.dim_param = name
    assert compile_model(model, input_shape=[1, 2, *valid_size]).passed
    with pytest.raises(BitfoldError, match=f"{message}.*without dynamic axes"):
        load_model(model, input_shape=[1, 2, 5, 7])
