"""Small networks, compiled by the FINN worker in the test's own process."""

import numpy as np
import onnx

from bitfold.builder.config import Config
from bitfold.builder.finn.backend import FinnBackend
from bitfold.builder.finn.worker.compilation import FinnCompilation
from frontend.builder import Builder


def compile_with_finn(model_path, board="ZedBoard", **fields):
    return FinnCompilation(FinnBackend(Config(model_path=model_path, board=board, **fields)).job)


class BinaryNetwork(Builder):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.random = directory, np.random.default_rng(0)

    def draw_signs(self, *shape):
        return self.random.choice([-1.0, 1.0], shape)

    def add_bipolar_input(self, *shape):
        return self.add_input(self.draw_signs(8, *shape), "BIPOLAR")

    def add_binary_conv(self, x, filters=4, size=3, **attributes):
        return self.add_node(
            "Conv", x, self.add_sign(self.draw_signs(filters, self.get_shape(x)[0], size, size)), **attributes
        )

    def compile_outputs(self, *outputs, **fields):
        onnx.save(self.build_model(*outputs), self.directory / "model.onnx")
        return compile_with_finn(self.directory / "model.onnx", "ZCU102", **fields)


def assert_exact(compilation):
    assert [check.status for check in compilation.result.checks] == ["passed"] * 2


def get_xnor_modes(compilation):
    nodes = compilation.hardware_model.get_nodes_by_op_type("MVAU")
    return [onnx.helper.get_node_attr_value(node, "binaryXnorMode") for node in nodes]
