"""The widths of the traffic-sign networks. Importing this module does not import PyTorch."""

from typing import NamedTuple


class Structure(NamedTuple):
    """The filters of each layer, in the thesis's three stages. Each stage has a 5x5 receptive field.

    A stage of one layer is 5x5, a stage of two is 3x3 twice, and a stage of four has a 1x1 layer ahead of each 3x3.
    """

    conv1: tuple[int, ...]
    conv2: tuple[int, ...]
    affine: tuple[int, ...]


STRUCTURES = {
    # The thesis's table 4.1.
    "40k": Structure((24,), (12, 32, 16, 32), (16, 64, 32, 64)),
    "50k": Structure((32,), (16, 32, 20, 32), (24, 64, 32, 64)),
    "50k_v2": Structure((24,), (12, 32, 16, 32), (16, 64, 40, 80)),
    "60k": Structure((40,), (20, 48, 24, 48), (24, 64, 32, 64)),
    "100k": Structure((32,), (16, 48, 24, 48), (32, 96, 48, 96)),
    # Its table 3.2, whose third structure is 50k.
    "base": Structure((32,), (32,), (64,)),
    "3x3": Structure((32,), (32, 32), (64, 64)),
    # bitfold's own, for many classes at one bit, where a 1x1 layer loses too much.
    "wide": Structure((64,), (64, 96), (192, 256)),
}
