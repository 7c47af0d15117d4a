"""bitfold's facts about FINN, and its FINN-ONNX file, against the installed FINN."""

from dataclasses import fields

import numpy as np
import onnx
import pytest
from finn.builder import build_dataflow_config as finn_config
from finn.transformation.fpgadataflow.convert_to_hw.conv_inp_gen import InferConvInpGen
from finn.transformation.fpgadataflow.convert_to_hw.pool import InferPool
from finn.transformation.fpgadataflow.convert_to_hw.quantized_matrix_vector_activation import (
    InferQuantizedMatrixVectorActivation,
)
from finn.transformation.fpgadataflow.convert_to_hw.thresholding import InferThresholdingLayer
from finn.transformation.fpgadataflow.convert_to_hw.vector_vector_activation import InferVectorVectorActivation
from finn.transformation.streamline.absorb import AbsorbConsecutiveTransposes
from finn.util.basic import alveo_part_map, pynq_part_map
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.lower_convs_to_matmul import LowerConvsToMatMul

from bitfold.builder.compilation import Compilation
from bitfold.builder.config import KEYS, Config
from bitfold.builder.finn.handover import FINN_BOARDS
from bitfold.builder.finn_keys import FINN_KEYS
from builder.finn.worker.finn_networks import BinaryNetwork


def test_every_key_step_and_zynq_board_of_finn_is_known():
    assert {field.name for field in fields(finn_config.DataflowBuildConfig)} <= {*KEYS, *FINN_KEYS}
    config = Config(model_path="model.onnx", board="Pynq-Z1", steps=finn_config.default_build_dataflow_steps)
    assert config.steps[-2:] == ("bitfile", "deploy")
    assert set(FINN_BOARDS.values()) == set(pynq_part_map)
    for board, part in pynq_part_map.items():
        config = Config(model_path="model.onnx", board=board)
        assert (config.part, FINN_BOARDS[config.board]) == (part, board)
    for board, part in alveo_part_map.items():
        assert Config(model_path="model.onnx", board=board).part == part


@pytest.mark.parametrize("groups", [1, 4])
def test_finn_converts_the_streamlined_file_to_exact_hardware_layers(tmp_path, groups):
    net = BinaryNetwork(tmp_path)
    x = net.add_input(net.random.integers(16, size=(8, 3, 10, 10)), "UINT4")
    x = net.add_quant(net.add_node("Relu", net.add_binary_conv(x)), 3, scale=4, signed=False)
    x = net.add_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.add_node("Conv", x, net.add_sign(net.draw_signs(4, 4 // groups, 3, 3)), group=groups)
    y = net.add_binary_conv(net.add_quant(net.add_node("Relu", x), 3, scale=4, signed=False), size=1)
    onnx.save(net.build_model(y), tmp_path / "model.onnx")
    compilation = Compilation(Config(model_path=tmp_path / "model.onnx", board="ZCU102"))
    compilation.streamlined.save(tmp_path / "streamlined.onnx")

    model = ModelWrapper(str(tmp_path / "streamlined.onnx"))
    for transformation in (
        LowerConvsToMatMul(),  # these two are among FINN's standard steps, and expand a depthwise convolution
        AbsorbConsecutiveTransposes(),
        InferPool(),
        InferQuantizedMatrixVectorActivation(),
        InferVectorVectorActivation(),
        InferThresholdingLayer(),
        InferConvInpGen(),
    ):
        model = model.transform(transformation)
    assert {node.domain for node in model.graph.node} == {"finn.custom_op.fpgadataflow"}
    [codes] = compilation.host.encode([net.samples["x0"]])
    frames = [execute_onnx(model, {model.graph.input[0].name: frame[None].astype(np.float32)}) for frame in codes]
    [actual] = compilation.host.decode([np.concatenate([frame[model.graph.output[0].name] for frame in frames])])
    np.testing.assert_array_equal(actual, net.samples[y])
