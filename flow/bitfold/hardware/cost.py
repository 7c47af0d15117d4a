"""Resource estimates for the small circuits that many units contain."""

from functools import cache

from bitfold.common.resources import Resources


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def count_carry_bits(bits: int) -> int:
    """Return the carry-chain positions of an adder, in whole cells of four. Up to two bits need no chain."""
    return 4 * ceil_div(bits, 4) if bits > 2 else 0


@cache
def estimate_counters(*counts: int) -> Resources:
    """Estimate one `Counter` per count.

    Only enables and comparisons take LUTs. All bits but the lowest enter the carry chain through a route-through.
    """
    widths = [(count - 1).bit_length() for count in counts if count > 1]
    return Resources(
        sum(3 + count.bit_length() / 3 for count in counts if count > 1),
        flip_flops=sum(widths) + len(widths),
        carry_bits=sum(map(count_carry_bits, widths)),
        route_throughs=sum(bits - 1 for bits in widths if bits > 2),
    )


@cache
def estimate_adder(bits: int) -> Resources:
    """Estimate an adder of two operands, with its result's register."""
    return Resources(bits, flip_flops=bits, carry_bits=count_carry_bits(bits))


@cache
def estimate_comparator(bits: int) -> Resources:
    """Estimate `a > b`: two LUTs reduce three bits of each operand to one carry-chain position."""
    positions = ceil_div(bits, 3)
    return Resources(2 * positions - (positions == 1), carry_bits=count_carry_bits(positions))
