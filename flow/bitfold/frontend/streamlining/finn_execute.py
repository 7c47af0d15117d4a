"""Executes an exported FINN-ONNX model, node by node, in exact integer arithmetic.

qonnx's executor gives the same results, but it takes one frame at a time, rounds sums above 2^24, and compares every
value with every threshold, which takes gigabytes for a camera frame.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx

from bitfold.dataflow.arrays import (
    apply_per_channel,
    convolve,
    count_reached_thresholds,
    get_max_magnitude,
    get_window_view,
    multiply_matrix,
    narrow_integer_type,
    reduce_over_taps,
    select_integer_type,
)
from bitfold.dataflow.tensors import Window
from bitfold.frontend.onnx_files import get_attributes, get_initializers


def execute_finn_onnx(model: onnx.ModelProto, inputs: Sequence[np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each input and each node's output in graph order, and release each tensor after its last consumer."""
    graph = model.graph
    batches = {info.name: narrow_integer_type(batch) for info, batch in zip(graph.input, inputs, strict=True)}
    yield from batches.items()
    values = get_initializers(graph) | batches
    last_consumers = {name: node.name for node in graph.node for name in node.input}
    for node in graph.node:
        values[node.output[0]] = _OPERATORS[node.op_type](get_attributes(node), *(values[name] for name in node.input))
        yield node.output[0], values[node.output[0]]
        for name in set(node.input):
            if last_consumers[name] == node.name:
                del values[name]


def read_window_attributes(attributes: dict[str, Any]) -> Window:
    """Return the window of an Im2Col, a Conv or a MaxPoolNHWC."""
    is_im2col = "kernel_size" in attributes
    kernel, stride, pads = ("kernel_size", "stride", "pad_amount") if is_im2col else ("kernel_shape", "strides", "pads")
    return Window(*(tuple(attributes[name]) for name in (kernel, stride, "dilations", pads)))


def _execute_im2col(attributes: dict[str, Any], x: np.ndarray) -> np.ndarray:
    return get_window_view(x, read_window_attributes(attributes), attributes.get("pad_value", 0))


def _execute_conv(attributes: dict[str, Any], x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    window, to_nhwc = read_window_attributes(attributes), (0, 2, 3, 1)
    return convolve(x.transpose(to_nhwc), weights.transpose(to_nhwc), window, attributes["group"]).transpose(0, 3, 1, 2)


def _execute_max_pool(attributes: dict[str, Any], x: np.ndarray) -> np.ndarray:
    return reduce_over_taps(np.maximum, x, read_window_attributes(attributes), int(x.min(initial=0)))


def _execute_multi_threshold(attributes: dict[str, Any], x: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    rows = np.sort(thresholds).astype(np.float64)
    scale, bias = int(attributes["out_scale"]), int(attributes["out_bias"])
    return apply_per_channel(lambda x: count_reached_thresholds(x, rows) * scale + bias, x)


def _execute_mul(_: dict[str, Any], x: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return x * factors.astype(select_integer_type(max(get_max_magnitude(x), 1) * get_max_magnitude(factors)))


def _execute_sum(_: dict[str, Any], *terms: np.ndarray) -> np.ndarray:
    return reduce(np.add, terms, np.zeros(1, np.int64))


def _execute_reshape(_: dict[str, Any], x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), *shape[1:])


_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "Im2Col": _execute_im2col,
    "Conv": _execute_conv,
    "Transpose": lambda attributes, x: x.transpose(attributes["perm"]),
    "MatMul": lambda _, x, weights: multiply_matrix(x, weights),
    "MultiThreshold": _execute_multi_threshold,
    "MaxPoolNHWC": _execute_max_pool,
    "Reshape": _execute_reshape,
    "Pad": lambda _, x, pads, fill: np.pad(x, pads.reshape(2, -1).T, constant_values=int(fill)),
    "ReduceSum": lambda _, x, axes: x.sum(tuple(axes)),
    "Mul": _execute_mul,
    "Add": _execute_sum,
    "Sum": _execute_sum,
    "Concat": lambda attributes, *parts: np.concatenate(parts, attributes["axis"]),
    "Resize": lambda _, x, region, scales: x.repeat(int(scales[1]), 1).repeat(int(scales[2]), 2),
    "ArgMax": lambda attributes, x: x.argmax(attributes["axis"], keepdims=True),
    "Cast": lambda _, x: x,
}
