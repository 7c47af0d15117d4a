"""Moves normalized values off the quantizers' boundaries, so that every executor computes the same codes.

A channel computes gain * sum + offset, where the sum is a multiple of a power of two, `step`. Round the gain to a few
significant bits, so that it is a multiple of a power of two, `unit`. Then gain * sum lies on a grid with spacing
unit * step, and so do the boundaries of the quantizer that follows. An offset half-way between two grid points keeps
every result off every boundary, and all the arithmetic has few enough bits to be exact in float32.

The offset is rounded so that each sum keeps its sign. A binary network therefore computes what it did before.
"""

import torch
from torch import nn

from bitfold.networks.layers import Block
from bitfold.networks.plain_block import PlainBlock
from bitfold.networks.straight_through import WeightedLayer

GAIN_BITS = 7  # leaves 16 of float32's 24 bits for the sum, and one for the half-step offset


@torch.no_grad()
def clear_boundaries(network: nn.Module) -> None:
    """Modify `network` in place. Call this after training: it discards the running statistics and latent weights."""
    for name, child in list(network.named_modules()):
        if isinstance(child, PlainBlock):
            network.set_submodule(name, child.to_block())
    for layer in network.modules():
        if isinstance(layer, WeightedLayer):  # a file of rounded weights compresses 15 times better
            layer.weight.copy_(layer.grid.quantize(layer.weight))
    for block in network.modules():
        if isinstance(block, Block) and block.precision.is_quantized:
            _round_batch_norm(block.norm, block.sum_step, block.precision.activation_scale)


def _round_batch_norm(norm: nn.BatchNorm2d, step: float, activation_scale: float) -> None:
    mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
    gain = norm.weight.double() / (variance.double() + norm.eps).sqrt()
    offset = norm.bias.double() - gain * mean.double()

    unit = 2.0 ** (torch.frexp(gain).exponent - GAIN_BITS).double()
    rounded_gain = (gain / unit).round() * unit
    offset = torch.where(gain == 0, offset, offset * rounded_gain / gain)
    spacing = (unit * step).clamp(max=activation_scale / 2)  # rounding boundaries lie half-way between codes

    norm.weight.copy_(rounded_gain)
    norm.bias.copy_(((offset / spacing).floor() + 0.5) * spacing)
    mean.zero_()
    variance.fill_(1 - norm.eps)
