"""Files as Brevitas's exporters write them, against the modules that they came from."""

import numpy as np
import pytest
import torch
from brevitas import export
from brevitas import nn as qnn
from brevitas.quant import (
    Int32Bias,
    ShiftedUint8ActPerTensorFloat,
    ShiftedUint8WeightPerChannelFloat,
    Uint8ActPerTensorFloat,
)
from brevitas_examples.bnn_pynq.models import model_with_cfg
from qonnx.util.cleanup import cleanup
from torch import nn

from bitfold.common.checks import MismatchError
from bitfold.frontend import check_torch
from bitfold.runtime.errors import BitfoldError
from frontend.brevitas_models import calibrate_module, export_module
from frontend.pipeline import compile_model


class Image(nn.Module):
    """A residual block, a fire module and pools, with Brevitas's default learned scales."""

    shapes = ((3, 9, 10),)
    layer_names = ("stem.1", "stem.4", "branch.0", "expand.1", "pool.2", "classifier")

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            qnn.QuantIdentity(act_quant=ShiftedUint8ActPerTensorFloat),
            qnn.QuantConv2d(3, 6, 3, padding="same", dilation=2, weight_quant=ShiftedUint8WeightPerChannelFloat),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.BatchNorm2d(6),
            qnn.QuantReLU(bit_width=4),
        )
        self.branch = nn.Sequential(
            qnn.QuantConv2d(6, 6, 3, padding=1, groups=3, weight_bit_width=3), nn.BatchNorm2d(6)
        )
        self.joined = nn.Sequential(nn.ELU(), qnn.QuantIdentity(bit_width=4), nn.Upsample(scale_factor=2))
        self.expand = nn.ModuleList(
            qnn.QuantConv2d(6, 4, size, padding=size // 2, weight_bit_width=2) for size in (1, 3)
        )
        self.pool = nn.Sequential(
            nn.BatchNorm2d(8),
            qnn.QuantReLU(bit_width=3),
            nn.AvgPool2d(3, 2, padding=1, ceil_mode=True),
            qnn.QuantIdentity(bit_width=5),
            nn.AdaptiveAvgPool2d(1),
            qnn.QuantIdentity(),
        )
        self.classifier = qnn.QuantLinear(8, 5, weight_bit_width=4)

    def forward(self, x):
        x = self.stem(x)
        x = self.joined(x + self.branch(x))
        x = self.pool(torch.cat([conv(x) for conv in self.expand], 1))
        return self.classifier(x.view(x.size(0), -1))


class Sequences(nn.Module):
    """Two 1-D inputs, a shared quantizer, a quantized bias and two outputs."""

    shapes = ((2, 16), (3, 16))
    layer_names = ("streams.0.1", "streams.1.1", "head.3")

    def __init__(self):
        super().__init__()
        self.streams = nn.ModuleList(
            nn.Sequential(
                qnn.QuantIdentity(return_quant_tensor=True),
                qnn.QuantConv1d(channels, 4, 3, stride=2, bias_quant=Int32Bias, weight_bit_width=5),
                nn.LeakyReLU(),
            )
            for channels, _ in self.shapes
        )
        self.add = qnn.QuantEltwiseAdd()
        self.head = nn.Sequential(nn.MaxPool1d(2), nn.Flatten(), nn.Dropout(), qnn.QuantLinear(12, 6))

    def forward(self, first, second):
        scores = self.head(self.add(self.streams[0](first), self.streams[1](second)))
        return scores.softmax(1), scores.argmax(1)


class Truncating(nn.Sequential):
    shapes = ((2, 6, 6),)
    layer_names = ("1", "2", "3", "4")

    def __init__(self):
        super().__init__(
            qnn.QuantIdentity(),
            qnn.QuantConv2d(2, 4, 1),
            qnn.QuantReLU(bit_width=4, return_quant_tensor=True),
            qnn.TruncAvgPool2d(3, bit_width=4),
            qnn.QuantConv2d(4, 3, 2),
        )


def assert_matches_module(module, path):
    compiled = compile_model(path)
    assert compiled.passed
    assert check_torch(module, compiled.source, compiled.reference).frames > 1
    return compiled


@pytest.mark.parametrize(
    ("module_class", "exporter", "options"),
    [
        (Image, export.export_qonnx, {"symbolic": True}),
        (Image, export.export_qonnx, {"dynamo": True, "symbolic": True}),
        (Image, export.export_onnx_qcdq, {}),
        (Image, export.export_onnx_qcdq, {"dynamo": True}),
        (Sequences, export.export_qonnx, {}),
        (Sequences, export.export_qonnx, {"dynamo": True}),
        (Sequences, export.export_onnx_qcdq, {"symbolic": True}),
        (Truncating, export.export_qonnx, {}),
        (Truncating, export.export_onnx_qcdq, {}),
    ],
)
def test_every_exporter_matches_the_module(module_class, exporter, options, tmp_path):
    module = calibrate_module(module_class, module_class.shapes)
    path = export_module(module, module_class.shapes, tmp_path / "model.onnx", exporter, **options)
    module_names = {node.module_name for node in assert_matches_module(module, path).graph.nodes}
    assert set(module_class.layer_names) <= module_names


@pytest.mark.parametrize(
    "activation",
    [
        [qnn.QuantReLU(bit_width=1)],
        [nn.ReLU6(), nn.MaxPool2d(2), qnn.QuantIdentity(act_quant=Uint8ActPerTensorFloat, bit_width=1)],
        [
            qnn.QuantReLU(
                bit_width=1,
                scaling_per_output_channel=True,
                per_channel_broadcastable_shape=(1, 4, 1, 1),
                scaling_stats_permute_dims=(1, 0, 2, 3),
            )
        ],
    ],
)
def test_one_bit_relu_with_learned_scale_matches_the_module(activation, tmp_path):
    def create_module():
        layers = qnn.QuantIdentity(), qnn.QuantConv2d(2, 4, 3), nn.BatchNorm2d(4)
        return nn.Sequential(*layers, *activation, qnn.QuantConv2d(4, 4, 2, groups=4))

    module = calibrate_module(create_module, [(2, 8, 8)])
    assert_matches_module(module, export_module(module, [(2, 8, 8)], tmp_path / "model.onnx"))


def test_file_matches_the_module_after_qonnx_cleanup(tmp_path):
    module = calibrate_module(Truncating, Truncating.shapes)
    cleanup(str(export_module(module, Truncating.shapes, tmp_path / "raw.onnx")), out_file=str(tmp_path / "clean.onnx"))
    assert_matches_module(module, tmp_path / "clean.onnx")


@pytest.mark.parametrize(
    ("name", "shape", "layer_count"),
    [
        ("cnv_1w1a", (3, 32, 32), 9),
        ("cnv_2w2a", (3, 32, 32), 9),
        ("tfc_1w1a", (1, 28, 28), 4),
        ("tfc_1w2a", (1, 28, 28), 4),
    ],
)
def test_brevitas_example_matches_the_module(name, shape, layer_count, tmp_path):
    torch.manual_seed(0)
    module = model_with_cfg(name, pretrained=False)[0].eval()
    compiled = assert_matches_module(module, export_module(module, [shape], tmp_path / "model.onnx"))
    assert [kind for kind in compiled.kinds if kind != "MaxPool"] == (["Conv", "Threshold"] * layer_count)[:-1]
    with torch.no_grad():
        np.testing.assert_allclose(module(torch.tensor(compiled.reference.inputs[0])), compiled.output, rtol=1e-5)


def test_modified_module_fails_the_check(tmp_path):
    module = calibrate_module(Truncating, Truncating.shapes)
    compiled = compile_model(export_module(module, Truncating.shapes, tmp_path / "model.onnx"))
    with torch.no_grad():
        module[1].weight[0, 0] *= -1
    with pytest.raises(MismatchError, match="act0"):
        check_torch(module, compiled.source, compiled.reference)
    with pytest.raises(BitfoldError, match="same quantizers"):
        check_torch(module[0], compiled.source, compiled.reference)
