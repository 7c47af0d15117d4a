"""Bit widths, and the Brevitas quantizers that give them.

Every scale is a constant power of two. Sums of products are then exact in float32 in any order, and branches that meet
in a concat share their scale. Batch normalization, which precedes each activation, fits the values to the range.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from brevitas.inject.enum import RestrictValueType, ScalingImplType
from brevitas.quant import (
    Int8WeightPerTensorFixedPoint,
    SignedBinaryActPerTensorConst,
    SignedBinaryWeightPerTensorConst,
    Uint8ActPerTensorFixedPoint,
)
from torch import nn

from bitfold.networks import FLOAT_BITS, MAX_BITS
from bitfold.networks.straight_through import SIGNS, Grid, QuantConv2d, QuantIdentity, QuantLinear, QuantReLU
from bitfold.runtime.errors import BitfoldError

RELU_RANGE = 4.0  # standard deviations of a newly normalized channel


class _BinaryWeight(SignedBinaryWeightPerTensorConst):
    scaling_const = 1.0


class _IntegerWeight(Int8WeightPerTensorFixedPoint):
    scaling_impl_type = ScalingImplType.CONST
    restrict_scaling_type = RestrictValueType.POWER_OF_TWO
    scaling_const = 1.0


class _Unsigned(Uint8ActPerTensorFixedPoint):
    scaling_impl_type = ScalingImplType.CONST
    min_val = 0.0


def pixel_quantizer() -> nn.Module:
    """Return a quantizer that leaves RGB values 0-255 unchanged, and so declares the exported input as UINT8."""
    return QuantIdentity(Grid(0, 255, 1), act_quant=_Unsigned, max_val=256.0)


@dataclass(frozen=True)
class Precision:
    """One bit means +1/-1. Wider weights are signed, and wider activations are unsigned, after a ReLU. 32 is float."""

    weight_bits: int
    activation_bits: int

    def __post_init__(self) -> None:
        if not {self.weight_bits, self.activation_bits} <= {*range(1, MAX_BITS + 1), FLOAT_BITS}:
            raise BitfoldError(
                f"{self} is not supported: give weights and activations 1 to {MAX_BITS} bits, or 32 for float."
            )

    def __str__(self) -> str:
        return f"W{self.weight_bits}A{self.activation_bits}"

    @property
    def is_quantized(self) -> bool:
        """Whether neither width is float, which a hardware build requires."""
        return FLOAT_BITS not in (self.weight_bits, self.activation_bits)

    @property
    def weight_scale(self) -> float:
        return 2.0 ** (1 - self.weight_bits)

    @property
    def activation_scale(self) -> float:
        return 1.0 if self.activation_bits == 1 else RELU_RANGE / 2**self.activation_bits

    def pixels(self) -> nn.Module:
        """Return a network's first layer. A float network has no quantizer, so that it exports to plain ONNX."""
        return nn.Identity() if self.activation_bits == FLOAT_BITS else pixel_quantizer()

    def convolution(self, channels: int, filters: int, kernel: int, padding: int = 0, stride: int = 1) -> nn.Conv2d:
        return self._build_layer(nn.Conv2d, QuantConv2d, channels, filters, kernel, stride=stride, padding=padding)

    def linear(self, features: int, outputs: int) -> nn.Linear:
        return self._build_layer(nn.Linear, QuantLinear, features, outputs)

    def activation(self) -> nn.Module:
        if self.activation_bits == FLOAT_BITS:
            return nn.ReLU()
        if self.activation_bits == 1:
            return QuantIdentity(SIGNS, act_quant=SignedBinaryActPerTensorConst)
        grid = Grid(0, RELU_RANGE - self.activation_scale, self.activation_scale)
        return QuantReLU(grid, act_quant=_Unsigned, bit_width=self.activation_bits, max_val=RELU_RANGE)

    def _build_layer(
        self, float_class: Callable[..., Any], quantized_class: Callable[..., Any], *sizes: int, **options: int
    ) -> Any:
        if self.weight_bits == FLOAT_BITS:
            return float_class(*sizes, bias=False, **options)
        if self.weight_bits == 1:
            return quantized_class(SIGNS, *sizes, bias=False, weight_quant=_BinaryWeight, **options)
        grid = Grid(self.weight_scale - 1, 1 - self.weight_scale, self.weight_scale)
        layer = quantized_class(
            grid, *sizes, bias=False, weight_quant=_IntegerWeight, weight_bit_width=self.weight_bits, **options
        )
        nn.init.uniform_(layer.weight, -0.5, 0.5)  # PyTorch's small initial weights would all round to zero
        return layer


FLOAT = Precision(FLOAT_BITS, FLOAT_BITS)
