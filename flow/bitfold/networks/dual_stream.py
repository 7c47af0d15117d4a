"""The dual-stream paper's networks: a VGG-16 for colour and another for depth, concatenated at the classifier.

In float that is DS-VGG16, and at one bit BDS-VGG16. With one stream it is VGG-16 itself.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bitfold.networks.layers import ScoreScale, conv_block
from bitfold.networks.precision import Precision
from bitfold.runtime.errors import BitfoldError

STACK_DEPTHS = (2, 2, 3, 3, 3)  # the number of convolutions in each of VGG-16's stacks
STACK_CHANNEL_DIVISORS = (8, 4, 2, 1, 1)  # the last stack's channel count over each stack's
STREAMS = ("colour", "depth")


class DualStream(nn.Module):
    """Maps an image of values 0-255 for each stream, [N, 3, size, size], to scores [N, classes].

    Without `hidden` it is Tiny: every convolution has `channels` filters, and a stream ends in an average. With it, it
    is the full VGG-16: the stacks widen to `channels`, and a stream ends in fully connected layers of those widths.
    """

    def __init__(
        self,
        precision: Precision,
        channels: int = 192,
        classes: int = 51,
        size: int = 128,
        hidden: Sequence[int] = (),
        streams: Sequence[str] = STREAMS,
    ) -> None:
        super().__init__()
        self.streams = tuple(streams)
        for name in streams:
            self.add_module(name, _build_stream(precision, channels, size, hidden))
        features = len(streams) * (hidden[-1] if hidden else channels)
        self.classifier = precision.linear(features, classes)
        self.scale = ScoreScale(features**-0.5)

    def forward(self, *images: Tensor) -> Tensor:
        features = [self.get_submodule(name)(image) for name, image in zip(self.streams, images, strict=True)]
        concatenated = torch.cat(features, dim=1) if len(features) > 1 else features[0]
        return self.scale(self.classifier(concatenated.flatten(1)))


def _build_stream(precision: Precision, channels: int, size: int, hidden: Sequence[int]) -> nn.Module:
    pool_count = len(STACK_DEPTHS) if hidden else len(STACK_DEPTHS) - 1
    if size < 2**pool_count:
        raise BitfoldError(
            f"size={size} leaves an empty feature map after {pool_count} pools. Give {2**pool_count} or more."
        )
    layers, in_channels, map_size = OrderedDict(pixels=precision.pixels()), 3, size // 2**pool_count
    for stack, (depth, divisor) in enumerate(zip(STACK_DEPTHS, STACK_CHANNEL_DIVISORS, strict=True), start=1):
        filters = max(1, channels // divisor) if hidden else channels
        for index in range(1, depth + 1):
            pool = nn.MaxPool2d(2) if index == depth and stack <= pool_count else None
            layers[f"conv{stack}_{index}"] = conv_block(
                in_channels, filters, 3, precision, padding=1, pool=pool, reads_pixels=stack == index == 1
            )
            in_channels = filters
    # A fully connected layer is a convolution whose kernel covers the feature map.
    for index, width in enumerate(hidden, start=1):
        layers[f"dense{index}"] = conv_block(in_channels, width, map_size, precision)
        in_channels, map_size = width, 1
    if map_size > 1:  # on a 1x1 map, a second sign would change no value and only block the gradient
        layers.update(average=nn.AvgPool2d(map_size), activation=precision.activation())
    return nn.Sequential(layers)
