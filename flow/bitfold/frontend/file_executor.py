"""Executes the nodes of a user's ONNX file: QONNX operators with qonnx, and standard ones with ONNX Runtime.

This is the oracle for the reader, so it imports nothing from it, and it sorts, folds and batches on its own. A node
runs as the file has it, with these exceptions:

- The batch size in a `Reshape`, `Expand` or `Resize` follows the data.
- ONNX Runtime rejects `SAME` padding with dilation, so that padding is computed from the ONNX specification.
- A `Squeeze` without axes keeps the batch axis, and a channels-last node runs as a standard one on transposed arrays.
- qonnx calls Brevitas's rounding mode `ROUND_TO_ZERO` `DOWN`.
- Brevitas exports an unsigned 1-bit quantizer as a `BipolarQuant`. Those that the caller lists run as unsigned.
"""

import warnings
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import TopologicalSorter

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto, helper, numpy_helper
from qonnx.custom_op.registry import getCustomOp

QONNX_DOMAIN = "qonnx.custom_op.general"
IR_VERSION = 10
POOL_OPSET = 22  # the first in which ceil_mode has PyTorch's meaning
FATAL_SEVERITY = 4

_SIZES_INPUT_INDEX = {"Reshape": 1, "Expand": 1, "Resize": 3}
_BROADCASTING_OPERATORS = {
    "Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "PRelu", "Quant", "IntQuant", "BipolarQuant", "Trunc",
    "Pow", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or",
}  # fmt: skip


class NodeExecutionError(Exception):
    """ONNX Runtime or qonnx rejected `node`, for inputs of `shapes`, with the exception `reason`."""

    def __init__(self, node: NodeProto, shapes: Sequence[tuple[int, ...]], reason: Exception) -> None:
        super().__init__(node.name)
        self.node, self.shapes, self.reason = node, shapes, reason


class FileExecutor:
    """`nodes` are those that depend on the model's inputs, in topological order.

    `constants` holds the initializers, the folded constants and, after a run, the tensors computed from shapes.
    `input_scale` multiplies each input before the file's nodes read it.
    """

    def __init__(self, model: onnx.ModelProto, input_scale: float | None, unsigned_quantizers: Collection[str]) -> None:
        graph = model.graph
        self._opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        self._sessions: dict[tuple, onnxruntime.InferenceSession] = {}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.inputs = [info.name for info in graph.input if info.name not in self.constants]
        self.outputs = [info.name for info in graph.output]
        self.dtypes: dict[str, np.dtype] = {}
        self.nodes: list[NodeProto] = []
        self.producers: dict[str, NodeProto] = {}
        self._data_tensors = set(self.inputs)

        nodes = _sort_nodes(map(_copy_node, graph.node), self.outputs)
        if input_scale not in (None, 1):
            nodes = self._scale_inputs(nodes, input_scale)
        for node in nodes:
            if all(name in self.constants for name in node.input if name):
                self.constants |= self._run_node(node, self.constants)
                continue
            value_inputs = {"Shape": [], "Size": [], "CastLike": node.input[:1]}.get(node.op_type, node.input)
            if self._data_tensors.intersection(value_inputs):
                self._data_tensors.update(filter(None, node.output))
            if node.op_type == "BipolarQuant" and node.output[0] in unsigned_quantizers:
                self._make_unsigned(node)
            self.nodes.append(node)
            self.producers |= dict.fromkeys(filter(None, node.output), node)

    def _scale_inputs(self, nodes: list[NodeProto], input_scale: float | None) -> list[NodeProto]:
        scaled = {name: f"{name}/checked_scaled" for name in self.inputs}
        for node in nodes:
            node.input[:] = [scaled.get(name, name) for name in node.input]
        self.constants["/checked_input_scale"] = np.array(input_scale, np.float32)
        return [
            helper.make_node("Mul", [x, "/checked_input_scale"], [y], "input_scale") for x, y in scaled.items()
        ] + nodes

    def _make_unsigned(self, node: NodeProto) -> None:
        self.constants |= {"/checked_zero": np.array(0, np.float32), "/checked_one": np.array(1, np.float32)}
        inputs = [*node.input, "/checked_zero", "/checked_one"]
        node.CopyFrom(helper.make_node("Quant", inputs, node.output, node.name, signed=0, narrow=0))

    def is_data(self, tensor: str) -> bool:
        """Return whether `tensor` depends on the values of the model's inputs."""
        return tensor in self._data_tensors

    def run(self, nodes: Iterable[NodeProto], feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run sorted `nodes` and return their outputs by name. `feeds` may also override constants."""
        results: dict[str, np.ndarray] = {}
        for node in nodes:
            results |= self._run_node(node, ChainMap(results, dict(feeds), self.constants))
        self.dtypes |= {name: array.dtype for name, array in results.items()}
        self.constants |= {name: array for name, array in results.items() if not self.is_data(name)}
        return results

    def get_parameter_shape(self, nodes: Iterable[NodeProto], frame_shape: Sequence[int]) -> tuple[int, ...]:
        """Return `frame_shape` with size 1 on each axis along which no constant of the elementwise `nodes` extends."""
        rank, axes = len(frame_shape) + 1, set()
        for node in nodes:
            shapes = [self.constants[name].shape for name in node.input if name in self.constants]
            attributes = _get_attributes(node)
            if node.op_type in _BROADCASTING_OPERATORS:
                axes |= {rank + axis for shape in shapes for axis in range(-len(shape), 0) if shape[axis] > 1}
            elif node.op_type == "MultiThreshold" and shapes[0][0] > 1:
                layout = attributes.get("data_layout") or (b"NWC" if rank == 3 else b"NC")
                axes.add(max(layout.find(b"C"), 1))
            elif (
                node.op_type in ("QuantizeLinear", "DequantizeLinear", "BatchNormalization") and np.prod(shapes[0]) > 1
            ):
                axes.add(attributes.get("axis", 1) % rank)
        return tuple(size if axis in axes else 1 for axis, size in enumerate(frame_shape, start=1))

    def _run_node(self, node: NodeProto, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return {node.output[0]: numpy_helper.to_array(node.attribute[0].t)}
        operands = {index: values[name] for index, name in enumerate(node.input) if name}
        try:
            with warnings.catch_warnings(action="ignore"):  # probes overflow, and qonnx calls deprecated functions
                run = self._run_standard_node if onnx.defs.has(node.op_type) else self._run_qonnx_node
                if node.domain.endswith(".channels_last"):
                    run = self._run_channels_last_node
                return dict(zip(filter(None, node.output), map(np.asarray, run(node, operands)), strict=True))
        except Exception as error:  # ONNX Runtime and qonnx share no base class
            raise NodeExecutionError(node, [array.shape for array in operands.values()], error) from error

    def _run_qonnx_node(self, node: NodeProto, operands: dict[int, np.ndarray]) -> list[np.ndarray]:
        node.domain = QONNX_DOMAIN  # older exporters use other domains for the same operators
        context = {node.input[index]: array for index, array in operands.items()}
        if self.is_data(node.input[0]):  # an integer zero point would make NumPy compute in float64
            context = {name: np.asarray(array, np.float32) for name, array in context.items()}
        version = 2 if node.op_type == "Trunc" and len(node.input) == 6 else 1
        attributes = _get_attributes(node)
        if attributes.get("rounding_mode", b"").upper() == b"ROUND_TO_ZERO":
            next(x for x in node.attribute if x.name == "rounding_mode").s = b"DOWN"
        if node.op_type == "QuantAvgPool2d":  # it takes the shape of its result from the context
            first = attributes.get("data_layout", b"NCHW").index(b"H")
            starts = slice(attributes["kernel"] - 1, None, attributes["stride"])
            context[node.output[0]] = operands[0][(*[slice(None)] * first, starts, starts)]
        getCustomOp(node, version).execute_node(context, None)
        return [context[name] for name in node.output]

    def _run_channels_last_node(self, node: NodeProto, operands: dict[int, np.ndarray]) -> list[np.ndarray]:
        """qonnx's own implementation needs the shape of the result in advance."""
        transposed = {
            index: np.moveaxis(array, -1, 1) if array.ndim > 2 else array for index, array in operands.items()
        }
        return [np.moveaxis(self._run_standard_node(node, transposed)[0], 1, -1)]

    def _run_standard_node(self, node: NodeProto, operands: dict[int, np.ndarray]) -> list[np.ndarray]:
        """Constants are fed like data, so one session serves all nodes of the same operator and attributes."""
        is_data, sizes_index = any(map(self.is_data, node.input[:1])), _SIZES_INPUT_INDEX.get(node.op_type)
        if node.op_type == "Squeeze" and is_data and len(operands) == 1 and not node.attribute:
            return [np.array([frame.squeeze() for frame in operands[0]])]
        if sizes_index in operands and (
            # These sizes start at another axis than the batch.
            _get_attributes(node).get("axes", [0])[0]
            or (node.op_type == "Expand" and len(operands[1]) < operands[0].ndim)
        ):
            sizes_index = None
        if sizes_index in operands and is_data and operands[sizes_index][:1].sum() > 0:
            operands[sizes_index] = np.array([len(operands[0]), *operands[sizes_index][1:]])
        template = helper.make_node(
            node.op_type,
            [f"x{index}" if name else "" for index, name in enumerate(node.input)],
            [f"y{index}" if name else "" for index, name in enumerate(node.output)],
        )
        template.attribute.extend(_resolve_dilated_padding(node, operands))
        feeds = {f"x{index}": array for index, array in operands.items()}
        key = (template.SerializeToString(), *(array.dtype for array in feeds.values()))
        if key not in self._sessions:
            opset = POOL_OPSET if node.op_type in ("AveragePool", "MaxPool") else self._opset
            self._sessions[key] = _create_session(template, feeds, opset)
        return self._sessions[key].run(None, feeds)


def _create_session(node: NodeProto, feeds: Mapping[str, np.ndarray], opset: int) -> onnxruntime.InferenceSession:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None) for name, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], node.op_type, inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_SEVERITY
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # each session would keep its peak allocation
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _resolve_dilated_padding(node: NodeProto, operands: Mapping[int, np.ndarray]) -> list[onnx.AttributeProto]:
    """Return the node's attributes, with explicit `pads` in place of a dilated window's `SAME` padding."""
    attributes = _get_attributes(node)
    if not attributes.get("auto_pad", b"").startswith(b"SAME") or max(attributes.get("dilations", [1])) == 1:
        return list(node.attribute)
    sizes, strides = np.array(operands[0].shape[2:]), np.array(attributes.get("strides", 1))
    kernel = np.array(attributes.get("kernel_shape") or operands[1].shape[2:])
    output_sizes = -(-sizes // strides)
    total = np.maximum((output_sizes - 1) * strides + (kernel - 1) * attributes["dilations"] + 1 - sizes, 0)
    halves = [total // 2, total - total // 2]
    pads = np.concatenate(halves if attributes["auto_pad"] == b"SAME_UPPER" else halves[::-1])
    return [*(x for x in node.attribute if x.name != "auto_pad"), helper.make_attribute("pads", pads.tolist())]


def _get_attributes(node: NodeProto) -> dict:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _copy_node(node: NodeProto) -> NodeProto:
    return NodeProto.FromString(node.SerializeToString())


def _sort_nodes(nodes: Iterable[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """Return the nodes that `outputs` depend on, in topological order."""
    nodes = list(nodes)
    producer_indices = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    dependencies: dict[int, list[int]] = {}
    pending = [producer_indices[name] for name in outputs if name in producer_indices]
    while pending:
        if (index := pending.pop()) not in dependencies:
            dependencies[index] = [producer_indices[name] for name in nodes[index].input if name in producer_indices]
            pending += dependencies[index]
    return [nodes[index] for index in TopologicalSorter(dependencies).static_order()]
