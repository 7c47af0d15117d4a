"""Builds small QONNX models node by node, and runs sample frames through them as each node is added."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bitfold.frontend.onnx_files import QONNX_DOMAIN, annotate_tensor, make_value_info, run_node
from bitfold.frontend.support import QONNX_OPERATORS


class Builder:
    """`samples[name]` is the result of qonnx's executor for the inputs' samples, for calibration and as an oracle."""

    def __init__(self, opset: int = 19) -> None:
        self.opset = opset
        self.samples: dict[str, np.ndarray] = {}
        self._inputs: dict[str, str | None] = {}
        self._constants: list[str] = []
        self._nodes: list[onnx.NodeProto] = []

    def add_input(self, samples: Any, datatype: str | None = None, dtype: type = np.float32) -> str:
        name = f"x{len(self._inputs)}"
        self._inputs[name], self.samples[name] = datatype, np.asarray(samples, dtype)
        return name

    def get_shape(self, x: str) -> tuple[int, ...]:
        return self.samples[x].shape[1:]

    def add_constant(self, value: Any) -> str:
        """Add a constant, which is float32 unless `value` is a NumPy integer."""
        is_integer = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu"
        self._constants.append(name := f"constant{len(self._constants)}")
        self.samples[name] = np.asarray(value, None if is_integer else np.float32)
        return name

    def add_node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """Append a node, and return its last output. Inputs that are not names become constants."""
        names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        name, domain = f"{op_type.lower()}{len(self._nodes)}", QONNX_DOMAIN if op_type in QONNX_OPERATORS else ""
        results = [f"{name}:{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(op_type, names, results, name, domain=domain, **attributes))
        self.samples |= run_node(self._nodes[-1], self.samples, self.opset)
        return results[-1]

    def add_quant(
        self, x: Any, bits: int = 8, scale: Any = 1, zero: Any = 0, *, signed=True, narrow=False, rounding="ROUND"
    ) -> str:
        return self.add_node(
            "Quant", x, scale, zero, bits, signed=int(signed), narrow=int(narrow), rounding_mode=rounding
        )

    def add_sign(self, x: Any, scale: Any = 1) -> str:
        return self.add_node("BipolarQuant", x, scale)

    def add_conv(self, x: str, weights: Any, *bias: Any, **attributes: Any) -> str:
        """Add a Conv with integer weights of scale 1."""
        return self.add_node("Conv", x, self.add_quant(np.asarray(weights, float)), *bias, **attributes)

    def add_batch_norm(self, x: str, gamma: Any, beta: Any = 0, mean: Any = 0, variance: Any = 1) -> str:
        parameters = (
            np.broadcast_to(np.float32(value), self.get_shape(x)[0]) for value in (gamma, beta, mean, variance)
        )
        return self.add_node("BatchNormalization", x, *parameters)

    def build_model(self, *outputs: str, batch: int | str = 1) -> onnx.ModelProto:
        def info(name: str) -> onnx.ValueInfoProto:
            return make_value_info(name, self.samples[name].dtype, [batch, *self.get_shape(name)])

        constants = [numpy_helper.from_array(self.samples[name], name) for name in self._constants]
        graph = helper.make_graph(self._nodes, "test", [*map(info, self._inputs)], [*map(info, outputs)], constants)
        for name, datatype in self._inputs.items():
            if datatype:
                annotate_tensor(graph, name, finn_datatype=datatype)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(QONNX_DOMAIN, 2)]
        return helper.make_model(graph, opset_imports=opsets)
