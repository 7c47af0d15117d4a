"""Parses a saved FINN-ONNX export back into the dataflow graph. Only a build with `start_step` needs this."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from bitfold.dataflow import graph as dataflow
from bitfold.dataflow.tensors import IntegerRange, Tensor, Window
from bitfold.frontend.onnx_files import get_attributes, get_initializers
from bitfold.frontend.streamlining.finn_execute import read_window_attributes
from bitfold.frontend.streamlining.finn_export import mirror_thresholds


def parse_finn_onnx(
    model: onnx.ModelProto, input_levels: Sequence[IntegerRange], groups: Mapping[str, int]
) -> dataflow.Graph:
    """Parse `model`. `groups` has each convolution's group count."""
    parser = _Parser(model.graph, groups)
    for info, levels in zip(model.graph.input, input_levels, strict=True):
        _, height, width, channels = (dim.dim_value for dim in info.type.tensor_type.shape.dim)
        parser.tensors[info.name] = Tensor(info.name, height, width, channels, levels)
    inputs, nodes = tuple(parser.tensors.values()), []
    for last in model.graph.node:
        if "." not in last.name:
            nodes.append(replace(parser.parse_layer(last), module_name=last.doc_string))
            parser.tensors[last.name] = nodes[-1].output
    return dataflow.Graph(inputs, tuple(nodes), tuple(parser.tensors[info.name] for info in model.graph.output))


class _Parser:
    """Parses each layer backwards from its last ONNX node, through the inner nodes, which are named `layer.role`."""

    def __init__(self, body: onnx.GraphProto, groups: Mapping[str, int]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._groups, self._constants = groups, get_initializers(body)
        self._inner_nodes = {node.output[0]: node for node in body.node if "." in node.name}

    def parse_layer(self, last: onnx.NodeProto) -> dataflow.Node:
        name, inputs = last.name, tuple(self._find_layer_input(x) for x in last.input if x not in self._constants)
        match last.op_type:
            case "MatMul":
                return self._parse_lowered_conv(last, inputs[0])
            case "Transpose":
                conv = self._inner_nodes[last.input[0]]
                weights = self._constants[conv.input[1]].transpose(0, 2, 3, 1).astype(np.int32, order="C")
                return dataflow.Conv(name, inputs, weights, self._parse_window(conv), self._groups[name])
            case "MultiThreshold":
                return self._parse_threshold(last, inputs[0])
            case "MaxPoolNHWC":
                return dataflow.MaxPool(name, inputs, self._parse_window(last))
            case "ReduceSum" | "Mul":
                return self._parse_sum_pool(last, inputs[0])
            case "Add" | "Sum":
                return dataflow.Add(name, inputs, np.stack([self._get_factors(x) for x in last.input]))
            case "Concat":
                return dataflow.Concat(name, inputs)
            case "Reshape":
                return dataflow.Flatten(name, inputs)
            case "Resize":
                _, rows, columns, _ = self._get_integers(last.input[2]).tolist()
                return dataflow.Upsample(name, inputs, (rows, columns))
            case "Cast":
                return dataflow.ArgMax(name, inputs)
        raise ValueError(f"Unexpected operator {last.op_type}")

    def _find_layer_input(self, name: str) -> Tensor:
        node = self._inner_nodes.get(name)
        return self._find_layer_input(node.input[0]) if node else self.tensors[name]

    def _get_integers(self, name: str) -> np.ndarray:
        return self._constants[name].astype(np.int64)

    def _get_factors(self, name: str) -> np.ndarray:
        """Return the factor of each channel, if the tensor `name` is the result of an inner Mul, and otherwise ones."""
        node = self._inner_nodes.get(name)
        return self._get_integers(node.input[1]) if node else np.ones(self.tensors[name].channels, int)

    def _parse_window(self, last: onnx.NodeProto) -> Window:
        """Combine the attributes of `last` and of the inner nodes ahead of it. Without any, the window has one tap."""
        window, node = Window(), last
        while True:
            attributes = get_attributes(node)
            if node.op_type == "Pad":
                window = replace(window, padding=tuple(self._get_integers(node.input[1])[[1, 2, 5, 6]].tolist()))
            elif "dilations" in attributes:
                window = read_window_attributes(attributes)
            if node.input[0] not in self._inner_nodes:
                return window
            node = self._inner_nodes[node.input[0]]

    def _parse_lowered_conv(self, last: onnx.NodeProto, x: Tensor) -> dataflow.Conv:
        """Release 0.3.0 wrote grouped convolutions in this form too, with the zeros between the groups."""
        window, groups = self._parse_window(last), self._groups[last.name]
        blocks = self._constants[last.input[1]].T.reshape(groups, -1, *window.kernel, groups, x.channels // groups)
        weights = np.concatenate([blocks[group, ..., group, :] for group in range(groups)])
        return dataflow.Conv(last.name, (x,), weights.astype(np.int32, order="C"), window, groups)

    def _parse_threshold(self, last: onnx.NodeProto, x: Tensor) -> dataflow.Threshold:
        attributes, descending = get_attributes(last), self._get_factors(last.input[0]) < 0
        low, step = int(attributes["out_bias"]), int(attributes["out_scale"])
        thresholds = mirror_thresholds(self._get_integers(last.input[1]), descending)
        levels = IntegerRange(low, low + step * thresholds.shape[1], step)
        return dataflow.Threshold(last.name, (x,), thresholds, descending, levels)

    def _parse_sum_pool(self, last: onnx.NodeProto, x: Tensor) -> dataflow.SumPool:
        window = self._parse_window(last)
        factors = np.ones(window.get_output_size(x.height, x.width), int)
        if last.op_type == "Mul":
            factors = self._get_integers(last.input[1])[..., 0]
        rows = factors[:, 0] // np.gcd.reduce(factors[:, 0])
        return dataflow.SumPool(last.name, (x,), window, tuple(rows.tolist()), tuple((factors[0] // rows[0]).tolist()))
