"""The sign thesis's model of its own hardware: a 3x3 layer of binary weights and 8-bit activations, in Vivado HLS."""

from typing import NamedTuple

# Its table 4.7: the coefficients of channels**i * filters**j for (LUTs, flip-flops).
_COEFFICIENTS = {
    (0, 0): (-1.735, 11.485),
    (1, 0): (4.695, 10.368),
    (0, 1): (9.619, -0.1605),
    (2, 0): (0.3045, 0.1657),
    (1, 1): (4.562, 3.971),
    (0, 2): (-0.2487, -0.1318),
    (2, 1): (-0.004765, 0.01062),
    (1, 2): (-0.005713, -0.009464),
    (0, 3): (0.002561, 0.001588),
}


class ThesisResources(NamedTuple):
    luts: int
    flip_flops: int
    bram18: int


def thesis_resources(channels: int, filters: int) -> ThesisResources:
    """Evaluate its equation 4.2, for nine cycles per pixel. It was fitted to 1 to 32 channels and 1 to 64 filters."""
    luts, flip_flops = (
        round(sum(pair[column] * channels**i * filters**j for (i, j), pair in _COEFFICIENTS.items()))
        for column in (0, 1)
    )
    return ThesisResources(luts, flip_flops, bram18=2 * channels)  # two line buffers for each channel
