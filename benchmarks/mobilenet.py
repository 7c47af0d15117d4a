"""Exports Brevitas's MobileNet-v1 W4A4 with seeded weights: `python benchmarks/mobilenet.py FILE`."""

import sys
from pathlib import Path

import torch
from brevitas.nn import QuantIdentity
from brevitas.quant import Uint8ActPerTensorFloatMaxInit
from brevitas_examples.imagenet_classification.models import quant_mobilenet_v1_4b
from torch import nn

from bitfold.networks.export import export_qonnx

INPUT_SHAPE = (1, 3, 224, 224)


def export_mobilenet(path: Path) -> None:
    torch.manual_seed(0)
    input_quantizer = QuantIdentity(act_quant=Uint8ActPerTensorFloatMaxInit, max_val=1.0)
    network = nn.Sequential(input_quantizer, quant_mobilenet_v1_4b(pretrained=False))
    # With their initial statistics, the batch norms would let the activations decay to zero within a few layers.
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.rand(4, *INPUT_SHAPE[1:]))
    export_qonnx(network.eval(), [INPUT_SHAPE], path)


if __name__ == "__main__":
    export_mobilenet(Path(sys.argv[1]))
