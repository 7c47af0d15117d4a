"""Fits an untrained network's batch normalization to random inputs.

Without this, most channels give a constant code, and a check could not detect a fault in the hardware.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bitfold.networks.layers import Block

CALIBRATION_PIXEL_COUNT = 64 * 32 * 32
# A max pool over signs is an OR. If each of four inputs is +1 with probability 1/6, its output is +1 with 1/2.
OFFSET_BEFORE_OR = -1.0


@torch.no_grad()
def calibrate_network(network: nn.Module, input_shapes: Sequence[Sequence[int]]) -> None:
    """Set each batch normalization's running statistics, from inputs drawn with PyTorch's global generator."""
    for block in network.modules():
        if isinstance(block, Block) and block.precision.activation_bits == 1 and isinstance(block.pool, nn.MaxPool2d):
            block.norm.bias.fill_(OFFSET_BEFORE_OR)
    norms = [norm for norm in network.modules() if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(_fit_statistics) for norm in norms]
    network.eval()(*(_draw_stimuli(shape) for shape in input_shapes))
    for hook in hooks:
        hook.remove()


def _fit_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], dim=(0, *range(2, inputs[0].ndim)))
    norm.get_buffer("running_mean").copy_(mean)
    norm.get_buffer("running_var").copy_(variance)


def _draw_stimuli(shape: Sequence[int]) -> Tensor:
    """Return RGB values: uniform noise in half of the frames, and smooth patches, as in a photograph, in the rest."""
    _, channels, height, width = shape
    frame_count = max(1, CALIBRATION_PIXEL_COUNT // (2 * height * width))
    patches = nn.functional.interpolate(torch.rand(frame_count, channels, height // 4, width // 4), (height, width))
    return (torch.cat([torch.rand(frame_count, channels, height, width), patches]) * 256).floor()
