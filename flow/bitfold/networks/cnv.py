"""FINN's benchmark network, as Brevitas ships it."""

from brevitas_examples.bnn_pynq.models.CNV import CNV
from torch import Tensor, nn

from bitfold.networks.precision import Precision


class Cnv(nn.Module):
    """Takes RGB values 0-255, like the other networks."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.layers = CNV(10, precision.weight_bits, precision.activation_bits, in_bit_width=8, in_ch=3)

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image / 255)
