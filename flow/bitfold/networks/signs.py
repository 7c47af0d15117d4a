"""The traffic-sign thesis's networks."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Literal

from torch import nn

from bitfold.networks import FLOAT_BITS
from bitfold.networks.layers import ScoreScale, SpatialDropout, conv_block
from bitfold.networks.plain_block import PlainBlock
from bitfold.networks.precision import Precision
from bitfold.networks.sign_structures import STRUCTURES

# The name and kernel of each layer of a stage, by the stage's layer count.
_STAGE_LAYERS = {
    1: {"conv{}": 5},
    2: {"conv{}a": 3, "conv{}b": 3},
    4: {"squeeze{}a": 1, "conv{}a": 3, "squeeze{}b": 1, "conv{}b": 3},
}
HE_SCALE = 0.75  # the thesis's standard deviation over He's


def sign_network(
    precision: Precision,
    classes: int = 10,
    structure: str = "60k",
    *,
    normalisation: Literal["batch", "rescale", "shift"] = "batch",
    mean: Sequence[float] = (128, 128, 128),
    keep: Sequence[float] = (1, 1, 1),
) -> nn.Module:
    """Return a network from RGB values [N, 3, H, W] to scores [N, classes, H', W'] of 32x32 windows at stride 4.

    Without batch normalization, `mean` is subtracted from the pixels. `keep` is the fraction of each stage's
    channels that dropout keeps.
    """
    layers = OrderedDict(pixels=precision.pixels())
    channels = 3
    for stage, widths in enumerate(STRUCTURES[structure], start=1):
        for index, (pattern, kernel) in enumerate(_STAGE_LAYERS[len(widths)].items()):
            name, filters, is_first = pattern.format(stage), widths[index], stage == 1
            pool = nn.MaxPool2d(2) if stage < 3 and index == len(widths) - 1 else None
            if normalisation == "batch":
                layers[name] = conv_block(channels, filters, kernel, precision, pool=pool, reads_pixels=is_first)
            else:
                conv = precision.convolution(channels, filters, kernel)
                layers[name] = PlainBlock(conv, precision, pool, mean if is_first else None, normalisation == "shift")
            if kernel > 1 and keep[stage - 1] < 1:
                layers[f"{name}_dropout"] = SpatialDropout(keep[stage - 1])
            channels = filters
    layers["classifier"] = precision.convolution(channels, classes, 1)
    layers["scale"] = ScoreScale(1.0 if precision.weight_bits == FLOAT_BITS else channels**-0.5)
    return nn.Sequential(layers)


def initialize_thesis_weights(network: nn.Module) -> None:
    """Draw weights from He's normal distribution times `HE_SCALE`: without it, the thesis's loss sometimes diverged."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=HE_SCALE * (2 / layer.weight[0].numel()) ** 0.5)
