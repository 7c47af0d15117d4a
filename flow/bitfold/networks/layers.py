"""The layers that the networks have in common."""

import torch
from torch import Tensor, nn

from bitfold.networks.precision import Precision

# A power of two, so that a variance plus this can be exactly 1.
NORM_EPSILON = 2.0**-16


class Block(nn.Module):
    """`conv`, batch normalization, activation and an optional max pool, in that order.

    `sum_step` is the spacing of the values that `conv` can produce. `activation` replaces the precision's own, and must
    be monotone.
    """

    def __init__(
        self,
        conv: nn.Module,
        filters: int,
        precision: Precision,
        pool: nn.MaxPool2d | None,
        reads_pixels: bool = False,
        activation: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.BatchNorm2d(filters, eps=NORM_EPSILON)
        self.activation = activation or precision.activation()
        self.pool = pool or nn.Identity()
        self.precision = precision
        self.sum_step = precision.weight_scale * (1.0 if reads_pixels else precision.activation_scale)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        if self.training or torch.is_inference_mode_enabled():
            # The same values, since the activation is monotone. But the gradient reaches the largest input of each
            # window, not the first of several equal codes, and fewer values are quantized.
            return self.activation(self.pool(x))
        return self.pool(self.activation(x))


def conv_block(
    channels: int,
    filters: int,
    kernel: int,
    precision: Precision,
    *,
    padding: int = 0,
    stride: int = 1,
    pool: nn.MaxPool2d | None = None,
    reads_pixels: bool = False,
    activation: nn.Module | None = None,
) -> Block:
    conv = precision.convolution(channels, filters, kernel, padding, stride)
    return Block(conv, filters, precision, pool, reads_pixels, activation)


class ScoreScale(nn.Module):
    """One learned positive factor, which turns integer sums into logits and preserves their order."""

    def __init__(self, initial: float) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(initial).log())

    def forward(self, x: Tensor) -> Tensor:
        # A Python float outside training, so that the exported graph holds a constant and no Exp node.
        return x * (self.log_scale.exp() if self.training else self.log_scale.exp().item())


class SpatialDropout(nn.Module):
    """Keeps each of an image's channels with probability `keep`, and divides by the fraction that was kept.

    In a narrow layer that fraction is often far from `keep`, by which the usual dropout divides.
    """

    def __init__(self, keep: float) -> None:
        super().__init__()
        self.keep = keep

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        mask = torch.rand(*x.shape[:2], 1, 1, device=x.device) < self.keep
        return x * (mask * x.shape[1] / mask.sum(dim=1, keepdim=True).clamp(min=1)).to(x.dtype)
