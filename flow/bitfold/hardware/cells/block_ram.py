"""The array shapes that synthesis maps to a known number of block RAMs.

Vivado rounds the depth of an inferred memory up to a power of two (UG906, "Optimizing RAMB Utilization when Memory
Depth is not a Power of 2"). So a memory is made of banks whose depth is one, and each array has a shape that no tool
could fit into fewer blocks. That leaves no reason for a multiplexer between a block and its output register.
"""

from functools import cache

from bitfold.common.resources import Resources
from bitfold.hardware.cells.fan_out import split_range
from bitfold.hardware.cost import ceil_div

# By depth, the width of a RAMB18 and that of a RAMB36, which counts as two.
BLOCK_WIDTHS = {512: (36, 72), 1024: (18, 36), 2048: (9, 18), 4096: (4, 9), 8192: (2, 4), 16384: (1, 2)}
MIN_BLOCK_DEPTH = min(BLOCK_WIDTHS)
BLOCK_BITS = 18 * 1024

# Vivado absorbs a second register into the block if it has no reset and no logic in front (UG901, "Block RAM with
# Optional Output Registers"). Yosys leaves it in the fabric, and the attribute, which it reads on the process, stops
# it from packing that register into a shift-register LUT.
OUTPUT_REGISTER_VERILOG = "(* keep *) always @(posedge clk) {condition}word <= latched;"


def count_blocks(depth: int, width: int) -> int:
    """Return the BRAM18s of a bank. `depth` is a key of `BLOCK_WIDTHS`."""
    half_width, full_width = BLOCK_WIDTHS[depth]
    full_blocks, remainder = divmod(width, full_width)
    return 2 * full_blocks + ceil_div(remainder, half_width)


def is_unambiguous(depth: int, width: int) -> bool:
    """Whether no other shape takes fewer blocks. From 8,192 rows, a block leaves its parity bits unused."""
    return depth <= 4096 or count_blocks(depth, width) == ceil_div(depth * width, BLOCK_BITS)


@cache
def list_bank_depths(depth: int) -> list[int]:
    """Return the depths of block, up to the first that holds `depth` rows."""
    return [bank_depth for bank_depth in BLOCK_WIDTHS if bank_depth < 2 * depth or bank_depth == MIN_BLOCK_DEPTH]


def split_columns(depth: int, width: int, max_width: int) -> list[slice]:
    """Return the columns of each array of a bank. `max_width` must be a multiple of the width of a RAMB36.

    Yosys uses one size of block for a whole array, so a RAMB18 that is less than half as wide gets its own.
    """
    half_width, full_width = BLOCK_WIDTHS[depth]
    whole_width = width - width % full_width if 2 * half_width < full_width else width
    return split_range(whole_width, max_width) + [slice(whole_width, width)] * (whole_width < width)


def rank_bank_layout(cost: Resources) -> float:
    """Return the key by which a memory selects among layouts of one kind. It does not depend on the cost weights."""
    return 128 * cost.bram18 + cost.luts + cost.flip_flops / 8
