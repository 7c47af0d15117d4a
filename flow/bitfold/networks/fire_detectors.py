"""The parts of the thesis's two detectors that become hardware. Each maps RGB values to a map with a stride of 16."""

from torch import nn

from bitfold.networks.fire import build_backbone, build_sequential
from bitfold.networks.layers import conv_block
from bitfold.networks.precision import Precision
from bitfold.runtime.detector.faster_rcnn import CHANNELS
from bitfold.runtime.detector.yolo import BOX_CHANNELS

INITIAL_CONFIDENCE_LOGIT = -4.0  # since nearly every cell is empty
INITIAL_BOX_GAIN = 0.3


def build_yolo(precision: Precision, backbone_name: str, classes: int, anchors: int) -> nn.Module:
    """Return the backbone and one more convolution, whose feature map `runtime.detector.yolo` decodes."""
    layers, channels = build_backbone(backbone_name, precision)
    box_channels = BOX_CHANNELS * anchors
    head = conv_block(channels, box_channels + classes, 3, precision, padding=1, activation=nn.Identity())
    gains, offsets = (x.data[:box_channels].view(anchors, BOX_CHANNELS) for x in (head.norm.weight, head.norm.bias))
    gains[:, :4], offsets[:, 4] = INITIAL_BOX_GAIN, INITIAL_CONFIDENCE_LOGIT
    return build_sequential(**layers, head=head)


def build_rcnn_backbone(precision: Precision, backbone_name: str) -> nn.Module:
    """Return the backbone and a 1x1 convolution to fewer channels, which shrinks the transfer and the host's heads."""
    layers, channels = build_backbone(backbone_name, precision)
    return build_sequential(**layers, narrow=conv_block(channels, CHANNELS, 1, precision))
