"""Activation quantizers, read step by step as qonnx and ONNX define them.

Each ends in `Codes` and a scale. An integer zero point is subtracted ahead of `Codes`, so that code 0 has the value 0
and padding needs no special code.
"""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured
from qonnx.custom_op.general.intquant import max_int, min_int

from bitfold.dataflow.tensors import BIPOLAR, IntegerRange, Window
from bitfold.frontend import operations as ops
from bitfold.frontend.onnx_files import describe_node
from bitfold.frontend.operators.elementwise import read_float_clip
from bitfold.frontend.operators.pools import AveragePool, SumPool, append_pool
from bitfold.frontend.reading.reader import NodeReader, PendingQuantizer, Quantizer, register_reader
from bitfold.frontend.streamlining.graph_builder import (
    GraphBuilder,
    LoweringError,
    QuantizedValue,
    Stream,
    streamline_operation,
)
from bitfold.frontend.streamlining.requantizer import Requantizer
from bitfold.frontend.tidy import align_with_axis
from bitfold.runtime.host.operations import apply_operation

MAX_CODE_BITS = 16
ROUNDING_MODES = ("half_even", "ceil", "floor", "up", "down", "half_up", "half_down")


def _append_quantizer(
    reader: NodeReader, tensor: str, x: str, levels: IntegerRange, zero: Any, scale: Any, offset: float = 0
) -> None:
    """Finish the quantizer of the model's `tensor`. `x` is in `levels`, and means (x - zero) * scale + offset."""
    zero, scale = reader.make_frame_constant(zero, x), reader.make_frame_constant(scale, x)
    if not scale.all():
        reader.refuse("its scale is 0", "Check that training did not diverge, and calibrate the model")
    if np.abs(zero).max() > 2**MAX_CODE_BITS:
        reader.refuse("its zero point is far outside its range", "Calibrate the model again")
    if (zero == np.rint(zero)).all():
        x = reader.apply(x, "add", -zero)
        step = levels.step if zero.size == 1 else 1
        levels = IntegerRange(levels.low - int(zero.max()), levels.high - int(zero.min()), step)
        zero = np.zeros_like(zero)
    codes = reader.append(ops.Codes, x, levels)
    reader.set_output(reader.apply(reader.apply(reader.apply(codes, "add", -zero), "mul", scale), "add", offset))
    operation, operand = cast(ops.Codes, reader.builder.producers[codes]), str(reader.builder.get_operand(tensor))
    reader.builder.quantizers.append(Quantizer(tensor, reader.node.output[0], operand, operation, zero, scale, offset))


def _read_bit_width(reader: NodeReader, index: int) -> int:
    widths = np.unique(reader.get_constant(index))
    if len(widths) > 1 or widths[0] not in range(1, MAX_CODE_BITS + 1):
        reason = f"its bit width is {', '.join(f'{width:g}' for width in widths)}"
        reader.refuse(reason, "Give activations one width of 1 to 8 bits")
    return int(widths[0])


def _read_levels(reader: NodeReader, bits: int, default_narrow: bool) -> IntegerRange:
    signed, narrow = reader.attributes.get("signed", 1), reader.attributes.get("narrow", default_narrow)
    low, high = min_int(signed, narrow, bits), max_int(signed, narrow, bits)
    if low == high:
        reader.refuse(f"its only value is {low}", "Turn narrow_range off")
    return IntegerRange(low, high)


def _apply_rounding(reader: NodeReader, x: str, default_mode: str) -> str:
    mode = reader.attributes.get("rounding_mode", default_mode)
    function = "half_even" if mode.lower() == "round" else mode.lower()
    if function not in ROUNDING_MODES:
        reader.refuse(f"its rounding mode '{mode}' is unknown", f"Use one of {', '.join(ROUNDING_MODES).upper()}")
    return reader.apply(x, function)


def _apply_clamp(reader: NodeReader, x: str, levels: IntegerRange) -> str:
    return reader.apply(reader.apply(x, "max", levels.low), "min", levels.high)


def _apply_scale_and_zero(reader: NodeReader) -> str:
    return reader.apply(reader.apply(reader.get_data(), "div", reader.get_constant(1)), "add", reader.get_constant(2))


def _apply_sign(reader: NodeReader, x: str) -> str:
    """Append the sign of `x`, unless `x` varies but is never negative."""
    low, high = reader.builder.intervals[x]
    if (low >= 0).all() and (high > low).any():
        raise ops.ConstantSignError(describe_node(reader.node))
    return reader.apply(x, "bipolar")


@register_reader("Quant", "IntQuant")
def _read_quant(reader: NodeReader) -> None:
    bits = _read_bit_width(reader, 3)
    if bits == 1 and reader.attributes.get("signed", 1):
        levels, x = BIPOLAR, _apply_sign(reader, _apply_scale_and_zero(reader))
    else:
        levels = _read_levels(reader, bits, default_narrow=True)
        x = _apply_rounding(reader, _apply_clamp(reader, _apply_scale_and_zero(reader), levels), "ROUND")
    _append_quantizer(reader, reader.node.input[0], x, levels, reader.get_constant(2), reader.get_constant(1))


@register_reader("BipolarQuant")
def _read_bipolar_quant(reader: NodeReader) -> None:
    x = _apply_sign(reader, reader.get_data())
    _append_quantizer(reader, reader.node.input[0], x, BIPOLAR, 0, reader.get_constant(1))


@register_reader("MultiThreshold")
def _read_multi_threshold(reader: NodeReader) -> None:
    """Read FINN's quantizer: `out_scale` times the number of thresholds that a value reaches, plus `out_bias`."""
    thresholds, rank = np.asarray(reader.get_constant(1), np.float32), len(reader.shape) + 1
    layout = reader.attributes.get("data_layout") or ("NWC" if rank == 3 else "NC")
    axis = layout.index("C") if "C" in layout else 1
    if thresholds.ndim != 2 or not axis or len(thresholds) not in (1, reader.shape[axis - 1]):
        reason = f"its thresholds {list(thresholds.shape)} do not have a row for each channel of {[1, *reader.shape]}"
        reader.refuse(reason, "Check its data_layout")
    if not 1 <= thresholds.shape[1] <= ops.MAX_THRESHOLDS or np.isnan(thresholds).any():
        reason = f"it needs 1 to {ops.MAX_THRESHOLDS:,} thresholds, none of them NaN"
        reader.refuse(reason, "Give activations at most 8 bits")
    step, low = float(reader.attributes.get("out_scale", 1)), float(reader.attributes.get("out_bias", 0))
    high = low + step * thresholds.shape[1]
    records = unstructured_to_structured(thresholds, np.dtype([("", "f4")] * thresholds.shape[1]))
    records = ops.collapse_uniform_axes(records).reshape([-1 if index == axis else 1 for index in range(1, rank)])
    x = reader.append(ops.Elementwise, reader.get_data(), "steps", records)
    if not (step >= 1 and step.is_integer() and low.is_integer() and max(-low, high) <= 2**MAX_CODE_BITS):
        _append_quantizer(reader, reader.node.input[0], x, IntegerRange(0, thresholds.shape[1]), 0, step, low)
        return
    x = reader.apply(reader.apply(x, "mul", step), "add", low)
    _append_quantizer(reader, reader.node.input[0], x, IntegerRange(int(low), int(high), int(step)), 0, 1)


@register_reader("Trunc")
def _read_trunc(reader: NodeReader) -> None:
    x = reader.apply(_apply_scale_and_zero(reader), "half_even")
    input_scale, zero = reader.get_constant(1), reader.get_constant(2)
    if len(reader.node.input) == 5:  # version 1, which drops low bits and does not clamp
        x = reader.apply(x, "div", 2.0 ** (reader.get_constant(3) - reader.get_constant(4)))
        x = _apply_rounding(reader, x, "FLOOR")
        low, high = _bound_average(reader, x).tolist()
        levels = IntegerRange(int(low), int(max(high, low + 1)))
        _append_quantizer(reader, reader.node.input[0], x, levels, zero, input_scale)
        return
    scale, levels = reader.get_constant(4), _read_levels(reader, _read_bit_width(reader, 5), default_narrow=False)
    divisor = 2 ** np.round(np.log2(scale / input_scale))
    x = _apply_rounding(reader, _apply_clamp(reader, reader.apply(x, "div", divisor), levels), "FLOOR")
    _append_quantizer(reader, reader.node.input[0], x, levels, zero / divisor, scale)


def _bound_average(reader: NodeReader, x: str) -> np.ndarray:
    """Return the minimum and maximum of an average of quantized values, after any monotone functions."""
    match operation := reader.builder.producers.get(x):
        case ops.Codes(levels=levels):
            return np.array([levels.low, levels.high], np.float32)
        case AveragePool() | ops.Reshape():  # with a margin for float error
            low, high = _bound_average(reader, operation.input) * np.float32(operation.summation_gain * (1 + 2**-20))
            return np.array([min(low, 0), max(high, 0)], np.float32)
        case ops.Elementwise(function=function, constant=constant):
            column = None if constant is None else constant.reshape(-1, 1)
            bounds = apply_operation(function, _bound_average(reader, operation.input), column)
            return np.array([bounds.min(), bounds.max()])
    reader.refuse("version 1 of Trunc does not clamp, so it must follow an average pool", "Export the model again")


@register_reader("QuantAvgPool2d")
def _read_quantized_average_pool(reader: NodeReader) -> None:
    """Read FINN's pool: the rounded sum of each window, without the low bits that exceed `obits`."""
    attributes = reader.attributes
    is_channels_last, side, stride = attributes.get("data_layout") == "NHWC", attributes["kernel"], attributes["stride"]
    shift = max(0, ((2 ** attributes["ibits"] - 1) * side**2).bit_length() - attributes["obits"])
    x = reader.transpose(reader.get_data(), (0, 3, 1, 2) if is_channels_last else (0, 1, 2, 3))
    x = append_pool(reader, SumPool, x, Window((side, side), (stride, stride)))
    x = reader.apply(reader.apply(reader.apply(x, "half_even"), "div", 2.0**shift), "floor")
    low, high = reader.builder.intervals[x]
    if not max(-low.min(), high.max()) <= 2**MAX_CODE_BITS:
        reader.refuse("its input is not quantized", "Put a quantizer ahead of it")
    x = reader.append(ops.Codes, x, IntegerRange(int(low.min()), int(max(high.max(), low.min() + 1))))
    reader.set_output(reader.transpose(x, (0, 2, 3, 1) if is_channels_last else (0, 1, 2, 3)))


def _read_scale_and_zero(reader: NodeReader) -> tuple[np.ndarray, np.ndarray]:
    if reader.attributes.get("block_size"):
        reader.refuse("its scale varies by block", "Use one scale for the tensor, or one for each channel")
    axis, rank = reader.attributes.get("axis", 1), len(reader.shape) + 1
    scale, zero = (np.asarray(reader.get_constant(index, default=0), np.float32) for index in (1, 2))
    return align_with_axis(scale, axis, rank), align_with_axis(zero, axis, rank)


@register_reader("QuantizeLinear")
def _read_quantize_linear(reader: NodeReader) -> None:
    dtype = reader.graph.dtypes[reader.node.output[0]]
    if dtype.kind not in "iu":
        reader.refuse(f"it quantizes to {dtype}", "Use 8-bit integers, with a Clip for fewer bits")
    reader.get_data()  # refuses an input that is not float data
    limits = np.iinfo(dtype)
    pending = PendingQuantizer(reader.node.input[0], *_read_scale_and_zero(reader), limits.min, limits.max)
    reader.builder.pending_quantizers[reader.node.output[0]] = pending


@register_reader("Clip")
def _read_clip(reader: NodeReader) -> None:
    if (pending := reader.builder.pending_quantizers.get(reader.node.input[0])) is None:
        read_float_clip(reader)
        return
    low = max(int(reader.get_constant(1, default=pending.low)), pending.low)
    high = min(int(reader.get_constant(2, default=pending.high)), pending.high)
    reader.builder.pending_quantizers[reader.node.output[0]] = replace(pending, low=low, high=high)


@register_reader("DequantizeLinear")
def _read_dequantize_linear(reader: NodeReader) -> None:
    scale, zero = _read_scale_and_zero(reader)
    if (pending := reader.builder.pending_quantizers.get(reader.node.input[0])) is None:
        reader.set_output(reader.apply(reader.apply(reader.get_data(any_type=True), "add", -zero), "mul", scale))
        return
    # Unlike Quant, QuantizeLinear rounds before it adds the zero point.
    x = reader.apply(reader.apply(str(reader.builder.get_operand(pending.input)), "div", pending.scale), "half_even")
    levels = IntegerRange(pending.low, pending.high)
    x = _apply_clamp(reader, reader.apply(x, "add", pending.zero), levels)
    _append_quantizer(reader, pending.input, x, levels, zero, scale)


@streamline_operation.register
def _streamline_codes(operation: ops.Codes, builder: GraphBuilder, stream: Stream) -> Stream:
    """Use thresholds or, if there are none and the host can compute the codes, an input of the accelerator."""
    try:
        return Stream(stream.layout, QuantizedValue(Requantizer(builder, operation).build_nodes(), is_narrow=True))
    except LoweringError as error:
        if operation.input not in builder.host_computable:
            # The golden model sums codes as integers, so the host may no longer sum them as floats.
            raise LoweringError(error.origin, error.reason, error.remedy) from None
    return builder.add_quantized_input(operation)
