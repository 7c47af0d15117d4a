"""Collects the golden model's ONNX nodes, and implements the float functions and exact sums that its rules use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bitfold.dataflow.tensors import Window
from bitfold.frontend.onnx_files import make_value_info, select_required_nodes
from bitfold.frontend.operations import Shape
from bitfold.frontend.source import Source

OPSET, IR_VERSION = 17, 8
FLOAT32_INTEGERS = 2**24  # float32 holds every integer up to this, so smaller sums are exact in any order
ERF_SATURATION, ERF_TERM_COUNT = 4, 64  # erf(4) rounds to 1 in float32, and the series has converged in float64


@dataclass(frozen=True, eq=False)
class IntegerForm:
    """States that a tensor is `codes * gain + offset` in real arithmetic, for integer codes no larger than `bound`.

    `gain` and `offset` are float64, and broadcast against a frame. Narrow codes come from quantizers, not from a
    layer's sums.
    """

    codes: str
    bound: float
    gain: np.ndarray
    offset: np.ndarray
    is_narrow: bool

    @property
    def dtype(self) -> type[np.floating]:
        return select_exact_type(self.bound)


def select_exact_type(bound: float) -> type[np.floating]:
    return np.float32 if bound <= FLOAT32_INTEGERS else np.float64


class ModelBuilder:
    """Each source tensor has a float32 value in `reals` and, if it derives from integers, an entry in `forms`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.reals = {source.names[port.name]: port.name for port in source.inputs}
        self.forms: dict[str, IntegerForm] = {}
        self.terms: dict[str, list[IntegerForm]] = {}  # for a sum of unequal scales, the forms that add up to it
        self.layers: dict[str, IntegerForm] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}

    def get_terms(self, name: str) -> list[IntegerForm]:
        return [self.forms[name]] if name in self.forms else self.terms.get(name, [])

    def add_node(self, op_type: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, output_count: int, *inputs: str | np.ndarray | np.generic, **attributes: Any
    ) -> list[str]:
        names = [x if isinstance(x, str) else self._add_constant(np.asarray(x)) for x in inputs]
        outputs = [f"golden/{len(self._nodes)}" + (f"_{index}" if index else "") for index in range(output_count)]
        self._nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs

    def _add_constant(self, array: np.ndarray) -> str:
        name = f"golden/constant{len(self._constants)}"
        self._constants[name] = array
        return name

    def build_model(self, results: Sequence[str], extra_outputs: Sequence[str] = ()) -> onnx.ModelProto:
        """Return the model whose outputs are the source's, which `results` hold, and then `extra_outputs`."""
        outputs, casts = [], []
        for port, result in zip(self.source.outputs, results, strict=True):
            name = port.name + "/result" * (port.name in self.reals.values())
            outputs.append(make_value_info(name, port.dtype, ["frames", *port.shape]))
            casts.append(
                helper.make_node("Cast", [self.reals[result]], [name], to=outputs[-1].type.tensor_type.elem_type)
            )
        outputs += map(helper.make_empty_tensor_value_info, dict.fromkeys(extra_outputs))
        nodes = select_required_nodes(self._nodes + casts, [output.name for output in outputs])
        used = [name for node in nodes for name in node.input if name in self._constants]
        graph = helper.make_graph(
            nodes,
            "golden",
            [make_value_info(port.name, np.float32, ["frames", *port.shape]) for port in self.source.inputs],
            outputs,
            [numpy_helper.from_array(self._constants[name], name) for name in used],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)

    def cast(self, x: str, before: type, after: type) -> str:
        to = TensorProto.FLOAT if after is np.float32 else TensorProto.DOUBLE
        return x if before is after else self.add_node("Cast", x, to=to)

    def reshape(self, x: str, shape: Shape) -> str:
        return self.add_node("Reshape", x, np.array([0, *shape]))

    def multiply(self, x: str, factor: Any, dtype: type = np.float32) -> str:
        return x if np.all(factor == 1) else self.add_node("Mul", x, np.asarray(factor, dtype))

    def apply_elementwise(self, function: str, x: str, constant: np.ndarray | str | None) -> str:
        """`constant` may also name a second tensor."""
        node, zero, half, one = self.add_node, np.float32(0), np.float32(0.5), np.float32(1)
        match function:
            case "add" | "mul" | "div" | "max" | "min" if constant is not None:
                return node(function.capitalize(), x, constant)
            case "leaky_relu" if constant is not None:
                return node("PRelu", x, constant)
            case "relu" | "ceil" | "floor" | "abs" | "sign":
                return node(function.capitalize(), x)
            case "reciprocal" if constant is not None:
                return node("Div", constant, x)
            case "fill" if constant is not None:
                return node("Expand", constant, node("Shape", x))
            case "greater" | "greater_equal" | "less" | "less_equal" if constant is not None:
                flags = node(function.capitalize().replace("_equal", "OrEqual"), x, constant)
                return node("Cast", flags, to=TensorProto.FLOAT)
            case "half_even":
                return node("Round", x)
            case "bipolar":
                is_non_negative = node("Cast", node("GreaterOrEqual", x, zero), to=TensorProto.FLOAT)
                return node("Sub", node("Add", is_non_negative, is_non_negative), one)
            case "steps" if isinstance(constant, np.ndarray):
                ones = (
                    self.apply_elementwise("greater_equal", x, constant[field]) for field in constant.dtype.names or ()
                )
                return reduce(lambda count, one: node("Add", count, one), ones)
            case "up" | "down" | "half_up" | "half_down":
                magnitude = node("Abs", x)
                if function.startswith("half"):
                    magnitude = node("Add" if function == "half_up" else "Sub", magnitude, half)
                return node(
                    "Mul", node("Sign", x), node("Ceil" if function in ("up", "half_down") else "Floor", magnitude)
                )
        if constant is not None:
            constant = node("Cast", constant, to=TensorProto.DOUBLE)
        result = self._apply_transcendental(function, self.cast(x, np.float32, np.float64), constant)
        return self.cast(result, np.float64, np.float32)

    def _apply_transcendental(self, function: str, x: str, constant: str | None) -> str:
        """Compute in float64, because float32 exponentials differ in their last bit from one processor to the next."""
        node, zero, one = self.add_node, np.float64(0), np.float64(1)
        match function:
            case "elu" if constant is not None:
                negative_part = node("Sub", node("Exp", node("Min", x, zero)), one)
                return node("Add", node("Max", x, zero), node("Mul", negative_part, constant))
            case "sigmoid":
                return node("Div", one, node("Add", node("Exp", node("Neg", x)), one))
            case "tanh" | "exp" | "log" | "sqrt":
                return node(function.capitalize(), x)
            case "pow" if constant is not None:
                return node("Pow", x, constant)
            case "erf":
                # ONNX Runtime's Erf is float32. erf(x) = 2/sqrt(pi) * x * exp(-x^2) * sum((2x^2)^n / (2n + 1)!!)
                x = node("Clip", x, np.float64(-ERF_SATURATION), np.float64(ERF_SATURATION))
                square, series = node("Mul", x, x), node("Identity", one)
                for n in range(ERF_TERM_COUNT, 0, -1):
                    series = node("Add", node("Mul", node("Mul", series, np.float64(2 / (2 * n + 1))), square), one)
                envelope = node("Mul", node("Exp", node("Neg", square)), np.float64(2 / np.sqrt(np.pi)))
                return node("Mul", node("Mul", x, envelope), series)
            case "softplus":
                correction = node("Log", node("Add", node("Exp", node("Neg", node("Abs", x))), one))
                return node("Add", node("Max", x, zero), correction)
            case "softsign":
                return node("Div", x, node("Add", node("Abs", x), one))
        raise NotImplementedError(function)

    def pad(self, x: str, window: Window, fill: np.generic) -> str:
        top, left, bottom, right = window.padding
        return (
            self.add_node("Pad", x, np.array([0, 0, top, left, 0, 0, bottom, right]), fill)
            if any(window.padding)
            else x
        )

    def apply_max_pool(self, x: str, window: Window, dtype: type[np.floating]) -> str:
        padded = self.pad(x, window, dtype(-np.inf))
        return self.add_node(
            "MaxPool", padded, kernel_shape=window.kernel, strides=window.stride, dilations=window.dilation
        )

    def convolve(self, x: str, weights: np.ndarray, window: Window, groups: int, shape: Shape, dtype: type) -> str:
        """`x` and the result, a frame of which has `shape`, are both of `dtype`."""
        if dtype is np.float32:
            geometry = {"strides": window.stride, "dilations": window.dilation, "pads": window.padding}
            return self.add_node("Conv", x, weights.astype(np.float32), group=groups, **geometry)
        # ONNX Runtime has no float64 convolution, so this takes a matrix product for each tap.
        padded, products = self.pad(x, window, np.float64(0)), []
        stride, channels = np.array(window.stride), weights.shape[1]
        for tap in np.ndindex(window.kernel):
            start = np.multiply(tap, window.dilation)
            tap_values = self.add_node(
                "Slice", padded, start, start + (np.array(shape[1:]) - 1) * stride + 1, np.array([2, 3]), stride
            )
            matrix = weights[:, :, tap[0], tap[1]].reshape(groups, -1, channels).astype(np.float64)
            products.append(self.add_node("MatMul", matrix, self.reshape(tap_values, (groups, channels, -1))))
        return self.reshape(reduce(lambda total, product: self.add_node("Add", total, product), products), shape)
