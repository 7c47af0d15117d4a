"""The networks of the task `images`: a sign or fire-module network, adapted to the size of the user's images."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from bitfold.networks import SIGN_WINDOW
from bitfold.networks.layers import ScoreScale

SIGN_STRIDE = 4  # between the windows of a sign network


def adapt_sign_network(network: nn.Module, size: Sequence[int]) -> nn.Module:
    """Return a network with one score for each class on images of `size`. Its weights keep their names and shapes.

    The scores of all 32x32 windows are averaged. An image that is smaller than one window needs padded convolutions.
    """
    is_smaller = min(size) < SIGN_WINDOW
    if is_smaller:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.padding = (layer.kernel_size[0] // 2,) * 2
    elif max(size) < SIGN_WINDOW + SIGN_STRIDE:
        return network
    layers = OrderedDict(network.named_children())
    scale = layers.pop("scale")
    return nn.Sequential(layers | OrderedDict(average=nn.AdaptiveAvgPool2d(1), scale=scale))


def adapt_reduced_sqnet(network: nn.Module) -> nn.Module:
    """Replace the linear layer, which reads the class map of a 32x32 image, with the average of each class's map."""
    layers = OrderedDict(network.named_children())
    for name in ("flatten", "classifier", "scale"):
        del layers[name]
    head = OrderedDict(average=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), average_scale=ScoreScale(2.0))
    return nn.Sequential(layers | head)
