"""Reads and writes ONNX files, and executes single nodes with qonnx's executor."""

import re
import warnings
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError, Message
from onnx import helper, numpy_helper
from qonnx.core.onnx_exec import execute_node

from bitfold.runtime.atomic_files import write_atomically
from bitfold.runtime.errors import BitfoldError

QONNX_DOMAIN = "qonnx.custom_op.general"
# In earlier opsets, ONNX Runtime counts the overhang of ceil_mode in an average, and ONNX infers a window that starts
# beyond the data. PyTorch does neither, and the attributes are the same.
POOL_OPSET = 22
FATAL_LOG_SEVERITY = 4
# The submodules through which a Brevitas layer applies its quantizers.
_QUANTIZER_PROXY = re.compile(r"(^|\.)(act|input|output|weight|bias|trunc)_quant\.(export_handler|\w*activation_).*")


def open_model(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise BitfoldError(f"There is no model file at {path}.")
    remedy = "Export it again, with bitfold.api.export_model."
    try:
        model = onnx.load(path, format="protobuf")
    except DecodeError:
        raise BitfoldError(f"{path} is truncated, or is not an ONNX file. {remedy}") from None
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise BitfoldError(f"Cannot read {path}, or its external data file: {error}") from None
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise BitfoldError(f"{path} is empty or truncated: it holds no complete ONNX graph. {remedy}")
    if any(isinstance(text, bytes) for text in _iterate_strings(model)):  # protobuf returns invalid UTF-8 as bytes
        raise BitfoldError(f"{path} is corrupt: a name in it is not valid UTF-8. {remedy}")
    return model


def save_model(model: onnx.ModelProto, path: Path | str) -> None:
    write_atomically(path, model.SerializeToString())


def _iterate_strings(message: Message) -> Iterator[str | bytes]:
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            for item in [value] if isinstance(value, str | bytes | Message) else value:
                yield from _iterate_strings(item) if isinstance(item, Message) else [item]


def describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} '{node.name}'"


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if untyped := [name for name, value in values.items() if value is None]:
        raise ValueError(f"the attribute '{untyped[0]}' has no type")
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def get_module_name(node: onnx.NodeProto) -> str:
    """Return the qualified name of the PyTorch module that `node` was exported from, or "" if the file omits it."""
    name = ""
    if scopes := next((x.value for x in node.metadata_props if x.key == "pkg.torch.onnx.name_scopes"), ""):
        # The dynamo exporter lists the enclosing modules and then the operator: ['', 'features', 'features.3', 'relu']
        name = ["", "", *re.findall(r"'([^']*)'", scopes)][-2]
    elif node.name.startswith("/"):
        # The TorchScript exporter writes /features/features.3/conv/Conv: an index repeats its container's name.
        parts: list[str] = []
        for scope in node.name.split("/")[1:-1]:
            if parts and scope.startswith(f"{parts[-1]}."):
                parts.pop()
            parts.append(scope)
        name = ".".join(parts)
    return _QUANTIZER_PROXY.sub("", name)


def get_initializers(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def make_value_info(name: str, dtype: Any, shape: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_unique_name(graph: onnx.GraphProto, stem: str) -> str:
    """Return `stem`, with a numeric suffix if a tensor of `graph` already has that name."""
    used = {tensor.name for tensor in (*graph.input, *graph.initializer)}
    used.update(name for node in graph.node for name in node.output)
    return next(name for index in count() if (name := f"{stem}{index or ''}") not in used)


def annotate_tensor(graph: onnx.GraphProto, tensor: str, **values: str) -> None:
    """Add QONNX annotations to a tensor, such as its `finn_datatype`."""
    entries = graph.quantization_annotation.add(tensor_name=tensor).quant_parameter_tensor_names
    entries.extend(onnx.StringStringEntryProto(key=key, value=value) for key, value in values.items())


def select_required_nodes(nodes: list[onnx.NodeProto], outputs: list[str]) -> list[onnx.NodeProto]:
    """Return those of the topologically sorted `nodes` that `outputs` depend on."""
    required, selected = set(outputs), []
    for node in reversed(nodes):
        if required.intersection(node.output):
            required.update(filter(None, node.input))
            selected.append(node)
    return selected[::-1]


def run_node(node: onnx.NodeProto, values: Mapping[str, np.ndarray], opset: int) -> dict[str, np.ndarray]:
    """Return a node's outputs by name. `opset` is the version of the standard operators."""
    if node.domain:
        opset = 2 if node.op_type == "Trunc" and len(node.input) == 6 else 1
    elif node.op_type in ("AveragePool", "MaxPool"):
        opset = POOL_OPSET
    inputs = {name: values[name] for name in node.input if name}
    outputs = [name for name in node.output if name]
    graph = helper.make_graph(
        [],
        node.op_type,
        [make_value_info(name, array.dtype, array.shape) for name, array in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    onnxruntime.set_default_logger_severity(FATAL_LOG_SEVERITY)  # it would print each error as well as raise it
    context = {"": None, **inputs, **dict.fromkeys(outputs, np.empty(0))}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it compares each result's shape with that of the placeholder
        execute_node(node, context, graph, opset)
    return {name: np.asarray(context[name]) for name in outputs}
