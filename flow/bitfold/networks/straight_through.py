"""Brevitas's layers, with a fast path for training.

Brevitas quantizes in about ten passes over a tensor, which on a CPU take longer than the convolutions. With a constant
scale, two to four passes give the same values. The fast path is taken in training mode and under
`torch.inference_mode`. Otherwise, and so for export, these are Brevitas's own layers.
"""

from typing import Any, NamedTuple

import torch
from brevitas import nn as qnn
from torch import Tensor, nn


class Grid(NamedTuple):
    """The values from `low` to `high` at a spacing of `step`, which is a power of two."""

    low: float
    high: float
    step: float

    def quantize(self, x: Tensor) -> Tensor:
        if self == SIGNS:
            return torch.copysign(x.new_ones(()), x + 0.0)  # the sum turns -0 into +0
        return x.clamp(self.low, self.high).mul_(1 / self.step).round_().mul_(self.step)


SIGNS = Grid(-1.0, 1.0, 2.0)


class _StraightThroughRound(torch.autograd.Function):
    """Rounding with a straight-through gradient. With `saturates`, the gradient is 0 outside the grid."""

    @staticmethod
    def forward(context: Any, x: Tensor, grid: Grid, saturates: bool) -> Tensor:
        context.save_for_backward(x)
        context.grid, context.saturates = grid, saturates
        return grid.quantize(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if context.saturates:
            gradient = torch.ops.aten.hardtanh_backward(gradient, *context.saved_tensors, *context.grid[:2])
        return gradient, None, None


class _FastPath(nn.Module):
    def __init__(self, grid: Grid, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)
        self.grid = grid

    def forward(self, x: Tensor) -> Tensor:
        return self._run_fast_path(x) if self.training or torch.is_inference_mode_enabled() else super().forward(x)

    def _run_fast_path(self, x: Tensor) -> Tensor:
        return _StraightThroughRound.apply(x, self.grid, True)


class QuantIdentity(_FastPath, qnn.QuantIdentity):
    pass


class QuantReLU(_FastPath, qnn.QuantReLU):
    pass


class WeightedLayer(_FastPath):
    """While training with a `softness` above 0, a binary weight is a ramp: -1 to 1 within +/- `softness` * RMS."""

    weight: Tensor
    softness = 0.0

    def _quantize_weight(self) -> Tensor:
        if not (self.softness and self.training and self.grid == SIGNS):
            return _StraightThroughRound.apply(self.weight, self.grid, False)
        latent = self.weight.detach()
        return (latent / (self.softness * latent.square().mean().sqrt())).clamp(-1, 1) + (self.weight - latent)


class QuantConv2d(WeightedLayer, qnn.QuantConv2d):
    def _run_fast_path(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self._quantize_weight(), None)  # type: ignore[operator]


class QuantLinear(WeightedLayer, qnn.QuantLinear):
    def _run_fast_path(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self._quantize_weight())
