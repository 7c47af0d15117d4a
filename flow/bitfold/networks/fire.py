"""The fire-module thesis's networks. Each classifier maps RGB values [N, 3, 32, 32] to scores [N, classes]."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from bitfold.networks.layers import Block, ScoreScale, conv_block
from bitfold.networks.precision import Precision
from bitfold.networks.straight_through import QuantReLU

_INITIAL_RELU_OFFSET = 0.5
_CLASS_MAP_SIZE = 8  # ahead of ReducedSqNet's linear layer
Layers = dict[str, nn.Module]


class _Expand(nn.Module):
    def __init__(self, channels: int, filters: int, precision: Precision) -> None:
        super().__init__()
        self.point = precision.convolution(channels, filters // 2, 1)
        self.window = precision.convolution(channels, filters // 2, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.point(x), self.window(x)], dim=1)


class _Elu(nn.Module):
    """An ELU, quantized to as many levels as the ReLU has, starting at the ELU's lower bound of -1."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.levels = precision.activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.levels(nn.functional.elu(x) + 1) - 1


class _FlattenClassMap(nn.Module):
    """Upsamples the feature map of a smaller training image to the size that the linear layer reads."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != _CLASS_MAP_SIZE:
            x = nn.functional.adaptive_avg_pool2d(x, _CLASS_MAP_SIZE)
        return x.flatten(1)


def build_fire_module(
    channels: int, squeeze_channels: int, filters: int, precision: Precision, pool: nn.MaxPool2d | None = None
) -> nn.Module:
    """Return a 1x1 layer of `squeeze_channels`, then `filters`, half 1x1 and half 3x3, normalized after a concat."""
    return build_sequential(
        squeeze=conv_block(channels, squeeze_channels, 1, precision),
        expand=Block(_Expand(squeeze_channels, filters, precision), filters, precision, pool),
    )


def build_reduced_sqnet(
    precision: Precision, squeeze_ratio: float, classes: int = 10, dropout: float = 0, elu: bool = False
) -> nn.Module:
    """Return the network of the thesis's table 6.2. With `elu`, its first and last convolutions end in an ELU."""
    narrow_channels, wide_channels = round(128 * squeeze_ratio), round(256 * squeeze_ratio)
    features = _CLASS_MAP_SIZE**2 * classes
    # The sign of an ELU is the sign of its input.
    first_activation, last_activation = (
        _Elu(precision) if elu and precision.activation_bits > 1 else None for _ in range(2)
    )
    return build_sequential(
        pixels=precision.pixels(),
        conv1=conv_block(
            3, 64, 3, precision, padding=1, pool=nn.MaxPool2d(2), reads_pixels=True, activation=first_activation
        ),
        fire2=build_fire_module(64, narrow_channels, 128, precision),
        fire3=build_fire_module(128, narrow_channels, 128, precision),
        fire4=build_fire_module(128, wide_channels, 256, precision),
        fire5=build_fire_module(256, wide_channels, 256, precision, nn.MaxPool2d(2)),
        dropout=nn.Dropout(dropout),
        conv6=conv_block(256, classes, 1, precision, activation=last_activation),
        flatten=_FlattenClassMap(),
        classifier=precision.linear(features, classes),
        scale=ScoreScale(features**-0.5),
    )


def build_squeezenet(precision: Precision, classes: int = 10, dropout: float = 0) -> nn.Module:
    """Return SqueezeNet 1.1 with a first stride of 1: at 2, its last four modules would get a 1x1 feature map."""
    return _build_pooled_classifier(
        **_build_squeezenet_features(precision, first_stride=1),
        dropout=nn.Dropout(dropout),
        conv10=conv_block(512, classes, 1, precision),
    )


def build_squeezed_cnn(precision: Precision, classes: int = 10, dropout: float = 0) -> nn.Module:
    """Return VGG-16's sixteen layers, with fire modules after the first two convolutions, and no linear layer."""
    return _build_pooled_classifier(
        **_build_squeezed_cnn_features(precision, dropout),
        conv3=conv_block(384, 64, 3, precision, padding=1),
        conv4=conv_block(64, 64, 3, precision, padding=1),
        conv5=conv_block(64, classes, 3, precision, padding=1),
    )


def build_vgg16(precision: Precision, classes: int = 10, dropout: float = 0) -> nn.Module:
    """Return the network of the thesis's table 7.1. Its hidden linear layers are convolutions of a 1x1 map."""
    layers: Layers = {"pixels": precision.pixels()}
    channels = 3
    for stack, (depth, filters) in enumerate([(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)], start=1):
        for index in range(1, depth + 1):
            pool = nn.MaxPool2d(2, ceil_mode=True) if index == depth else None
            layers[f"conv{stack}_{index}"] = conv_block(
                channels, filters, 3, precision, padding=1, pool=pool, reads_pixels=channels == 3
            )
            channels = filters
    return build_sequential(
        **layers,
        dense1=conv_block(channels, 4096, 1, precision),
        dropout1=nn.Dropout(dropout),
        dense2=conv_block(4096, 4096, 1, precision),
        dropout2=nn.Dropout(dropout),
        flatten=nn.Flatten(),
        classifier=precision.linear(4096, classes),
        scale=ScoreScale(4096**-0.5),
    )


def build_classifier(precision: Precision, name: str, classes: int = 10, dropout: float = 0) -> nn.Module:
    """Return the classifier `name`: "squeezenet", "squeezed_cnn" or "vgg16"."""
    factories = {"squeezenet": build_squeezenet, "squeezed_cnn": build_squeezed_cnn, "vgg16": build_vgg16}
    return factories[name](precision, classes, dropout)


def build_backbone(name: str, precision: Precision) -> tuple[Layers, int]:
    """Return the layers of "squeezenet" or "squeezed_cnn" up to the last fire module, and its channel count.

    They keep their names, so a detector can start from a classifier's weights.
    """
    if name == "squeezenet":
        return _build_squeezenet_features(precision, first_stride=2), 512
    return _build_squeezed_cnn_features(precision, dropout=0), 384


def raise_relu_offsets(network: nn.Module) -> None:
    """Raise the offsets ahead of the ReLUs, so that a deep network without skip connections starts nearly linear."""
    for block in network.modules():
        if isinstance(block, Block) and isinstance(block.activation, QuantReLU | nn.ReLU):
            nn.init.constant_(block.norm.bias, _INITIAL_RELU_OFFSET)


def build_sequential(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _build_squeezenet_features(precision: Precision, first_stride: int) -> Layers:
    pool = nn.MaxPool2d(3, stride=2, ceil_mode=True)
    return {
        "pixels": precision.pixels(),
        "conv1": conv_block(3, 64, 3, precision, padding=1, stride=first_stride, pool=pool, reads_pixels=True),
        "fire2": build_fire_module(64, 16, 128, precision),
        "fire3": build_fire_module(128, 16, 128, precision, pool),
        "fire4": build_fire_module(128, 32, 256, precision),
        "fire5": build_fire_module(256, 32, 256, precision, pool),
        "fire6": build_fire_module(256, 48, 384, precision),
        "fire7": build_fire_module(384, 48, 384, precision),
        "fire8": build_fire_module(384, 64, 512, precision),
        "fire9": build_fire_module(512, 64, 512, precision),
    }


def _build_squeezed_cnn_features(precision: Precision, dropout: float) -> Layers:
    pool = nn.MaxPool2d(2, ceil_mode=True)  # which matters only for the odd maps of smaller training images
    return {
        "pixels": precision.pixels(),
        "conv1": conv_block(3, 64, 3, precision, padding=1, reads_pixels=True),
        "conv2": conv_block(64, 64, 3, precision, padding=1, pool=pool),
        "fire1": build_fire_module(64, 32, 128, precision),
        "fire2": build_fire_module(128, 32, 128, precision, pool),
        "fire3": build_fire_module(128, 32, 256, precision),
        "fire4": build_fire_module(256, 32, 256, precision),
        "fire5": build_fire_module(256, 32, 256, precision, pool),
        "fire6": build_fire_module(256, 64, 256, precision),
        "dropout6": nn.Dropout(dropout),
        "fire7": build_fire_module(256, 64, 256, precision),
        "fire8": build_fire_module(256, 64, 256, precision, pool),
        "fire9": build_fire_module(256, 48, 384, precision),
        "fire10": build_fire_module(384, 48, 384, precision),
        "fire11": build_fire_module(384, 48, 384, precision),
        "dropout11": nn.Dropout(dropout),
    }


def _build_pooled_classifier(**layers: nn.Module) -> nn.Module:
    """Return `layers` in order, followed by the mean of each channel as its class's score."""
    return build_sequential(**layers, average=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), scale=ScoreScale(2.0))
