"""The network of the default traffic-sign detector."""

from collections import OrderedDict

from torch import nn

from bitfold.networks.layers import ScoreScale, conv_block
from bitfold.networks.precision import Precision


def build_detector_network(precision: Precision, classes: int = 10) -> nn.Module:
    """Return a network that, like the thesis's, gives scores for each 32x32 window at a stride of 4.

    Strides replace that network's pools, so no layer runs at the image's full resolution.
    """
    return nn.Sequential(
        OrderedDict(
            pixels=precision.pixels(),
            conv1=conv_block(3, 32, 4, precision, stride=2, reads_pixels=True),
            conv2=conv_block(32, 48, 3, precision, stride=2),
            conv3=conv_block(48, 48, 3, precision),
            conv4=conv_block(48, 64, 3, precision),
            conv5=conv_block(64, 64, 3, precision),
            mix=conv_block(64, 96, 1, precision),
            classifier=precision.convolution(96, classes, 1),
            scale=ScoreScale(96**-0.5),
        )
    )
