"""Runs a Brevitas module once, and records its layers and the calls of its quantizers in execution order."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
import torch
from brevitas.nn.mixin.base import QuantLayerMixin
from brevitas.proxy.parameter_quant import BiasQuantProxyFromInjectorBase, WeightQuantProxyFromInjectorBase
from brevitas.proxy.quant_proxy import QuantProxyFromInjector
from brevitas.proxy.runtime_quant import DynamicActQuantProxyFromInjector
from torch import Tensor, nn

from bitfold.builder.module_export.quantizer_nodes import (
    IntegerFormat,
    NodeTemplate,
    UnrepresentableError,
    match_activation,
    match_weights,
)
from bitfold.frontend.module_comparison import flatten_outputs, wrap_quantizer
from bitfold.runtime.errors import BitfoldError

# An integer quantizer returns (value, scale, zero point, bit width). A decoupled one appends two more items.
INTEGER_RESULT_LENGTHS = (4, 6)
QUANTIZER_REMEDY = "Use an integer or binary quantizer with a static scale, for the tensor or for each channel."


@dataclass(frozen=True)
class QuantizerCall:
    """One call of a `tensor_quant`, within `layers[layer_index]`, and the QONNX `nodes` that reproduce it."""

    kind: Literal["activation", "weight", "bias"]
    tensor_quant: nn.Module
    layer_index: int
    results: tuple[Tensor, ...]
    nodes: Sequence[NodeTemplate]


@dataclass
class Recording:
    """`layers` describes each layer that ran, such as "'features.3' (QuantReLU)"."""

    layers: list[str] = field(default_factory=list)
    calls: list[QuantizerCall] = field(default_factory=list)
    output_count: int = 0


def describe_layer(name: str, layer: nn.Module) -> str:
    return f"'{name}' ({type(layer).__name__})" if name else type(layer).__name__


def record_module(module: nn.Module, inputs: Sequence[Tensor]) -> Recording:
    """Run `module` on `inputs`. Raise `BitfoldError` if it fails, or if no QONNX node reproduces a quantizer."""
    recording = Recording([describe_layer("", module)])

    def record_layer(description: str, *_: object) -> None:
        recording.layers.append(description)

    def record_call(proxy: QuantProxyFromInjector, tensor_quant: nn.Module, arguments: tuple, results: tuple) -> None:
        if results[1] is None:  # a disabled quantizer has no scale
            return
        kind = _get_kind(proxy)
        try:
            nodes = _match_call(proxy, tensor_quant, arguments, results)
        except UnrepresentableError as error:
            message = f"Cannot export layer {recording.layers[-1]}: its {kind} quantizer {error}. {QUANTIZER_REMEDY}"
            raise BitfoldError(message) from None
        recording.calls.append(QuantizerCall(kind, tensor_quant, len(recording.layers) - 1, results, nodes))

    with ExitStack() as hooks:
        for name, layer in _list_layers(module):
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_layer, describe_layer(name, layer))))
        for tensor_quant, proxy in _find_quantizers(module).items():
            hooks.enter_context(tensor_quant.register_forward_hook(partial(record_call, proxy)))
        try:
            outputs = flatten_outputs(module(*inputs))
        except BitfoldError:
            raise
        except Exception as error:  # the user's code
            raise BitfoldError(
                f"The module fails on inputs of the shapes {[list(x.shape) for x in inputs]}, in or after layer "
                f"{recording.layers[-1]}: {error}. Give one batch for each argument of forward()."
            ) from error
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise BitfoldError(f"{recording.layers[0]} must return a tensor, or a tuple, list or dictionary of tensors.")
    recording.output_count = len(outputs)
    return recording


def _list_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield Brevitas's layers, without their quantizers' internals, and all other modules that have no children."""
    for name, child in module.named_children():
        if isinstance(child, QuantLayerMixin) or not any(True for _ in child.children()):
            yield prefix + name, child
        else:
            yield from _list_layers(child, f"{prefix}{name}.")


def _find_quantizers(module: nn.Module) -> dict[nn.Module, QuantProxyFromInjector]:
    proxies = [child for child in module.modules() if isinstance(child, QuantProxyFromInjector)]
    owners = {getattr(proxy, "fused_activation_quant_proxy", None) or proxy: proxy for proxy in proxies}
    return {owner.tensor_quant: proxy for owner, proxy in owners.items() if owner.tensor_quant is not None}


def _get_kind(proxy: QuantProxyFromInjector) -> Literal["activation", "weight", "bias"]:
    if isinstance(proxy, WeightQuantProxyFromInjectorBase):
        return "weight"
    return "bias" if isinstance(proxy, BiasQuantProxyFromInjectorBase) else "activation"


def _match_call(
    proxy: QuantProxyFromInjector, tensor_quant: nn.Module, arguments: tuple, results: tuple
) -> list[NodeTemplate]:
    if _get_kind(proxy) == "bias":  # any constant will do, since thresholds absorb it
        return []
    if len(results) not in INTEGER_RESULT_LENGTHS or proxy.is_groupwise:
        raise UnrepresentableError("is a floating-point or group-wise one")
    if isinstance(proxy, DynamicActQuantProxyFromInjector):
        raise UnrepresentableError("computes its scale from the data")
    if not all(torch.isfinite(tensor).all() for tensor in results):
        raise UnrepresentableError("gives NaN or infinity")
    result_format = _read_format(results, proxy.is_signed, proxy.is_narrow_range)
    if _get_kind(proxy) == "weight":
        return [match_weights(results[0].detach().numpy(), result_format)]
    input_format = _read_format(arguments, arguments[4], False) if arguments[1:] else None
    return match_activation(wrap_quantizer(tensor_quant, arguments[1:]), results[0].ndim, result_format, input_format)


def _read_format(tensors: Sequence[Tensor], is_signed: object, is_narrow: object) -> IntegerFormat:
    """`tensors` starts with a value, its scale, its zero point and its bit width."""
    scale, zero_point, bit_width = (np.asarray(tensor.detach(), np.float32) for tensor in tensors[1:4])
    return IntegerFormat(scale, zero_point, int(bit_width.max()), bool(is_signed), bool(is_narrow))
