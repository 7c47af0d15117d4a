"""The sign thesis's block, which has no batch normalization (its sections 3.3 and 4.3.2)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bitfold.networks.layers import NORM_EPSILON, Block
from bitfold.networks.precision import RELU_RANGE, Precision

PIXEL_SCALE = RELU_RANGE / 256  # a pixel's step is an 8-bit activation's, as in the thesis, where both are integers


class PlainBlock(nn.Module):
    """An unpadded `conv` of float or binary weights, a gain, a bias, an optional max pool and the activation.

    The gain gives binary weights the mean magnitude of their latent weights. With `rounds_gain`, it is the nearest
    power of two. The block that reads the pixels is given their `mean`, for each channel, and subtracts it.
    """

    def __init__(
        self,
        conv: nn.Conv2d,
        precision: Precision,
        pool: nn.MaxPool2d | None,
        mean: Sequence[float] | None,
        rounds_gain: bool,
    ) -> None:
        super().__init__()
        self.conv = conv
        self.offset = nn.ParameterDict({"bias": torch.zeros(conv.out_channels)})  # a child, so it follows the weights
        self.activation = precision.activation()
        self.pool, self.precision, self.rounds_gain = pool, precision, rounds_gain
        self.mean: Tensor | None
        self.register_buffer("mean", None if mean is None else torch.tensor(mean).float().round().view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        sums = self.conv(x if self.mean is None else x - self.mean)
        sums = self.pool(sums) if self.pool else sums  # the gain is positive, so the pool may come first
        return self.activation(sums * self._compute_gain() + self.offset["bias"].view(-1, 1, 1).to(sums.dtype))

    @torch.no_grad()
    def to_block(self) -> Block:
        """Return the same function, with the gain, the bias and the mean written as a batch normalization."""
        block = Block(self.conv, self.conv.out_channels, self.precision, self.pool, reads_pixels=self.mean is not None)
        block.norm.weight.fill_(self._compute_gain())
        block.norm.bias.copy_(self.offset["bias"])
        block.norm.get_buffer("running_var").fill_(1 - NORM_EPSILON)
        if self.mean is not None:
            sums_of_mean = self.conv(self.mean.expand(1, -1, *self.conv.kernel_size))
            block.norm.get_buffer("running_mean").copy_(sums_of_mean.flatten())
        return block.train(self.training)

    def _compute_gain(self) -> Tensor:
        gain = self.conv.weight.abs().mean() if self.precision.weight_bits == 1 else self.conv.weight.new_ones(())
        if self.rounds_gain:
            gain = gain.detach().log2().round().exp2() + (gain - gain.detach())  # with the unrounded gain's gradient
        return gain if self.mean is None else gain * PIXEL_SCALE
