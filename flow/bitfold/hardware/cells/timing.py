"""The timing budget that cells are built to, counted by pins: each output of a LUT depends on all its inputs.

The delays are an Artix-7's, in picoseconds and without routing, as Yosys's models of the primitives state them.
"""

from collections.abc import Sequence
from typing import NamedTuple

MAX_LEVELS, MAX_DELAY_PS = 4, 2500  # from register to register

LUT_PIN_DELAYS_PS = (642, 631, 472, 407, 238, 127)  # a LUT of n inputs has the last n
# From the inputs of each position of a CARRY4 to its slowest output, and to its carry out.
CARRY_OUTPUT_DELAYS_PS, CARRY_OUT_DELAYS_PS = (615, 618, 438, 385), (526, 528, 398, 385)
CARRY_IN_TO_OUTPUT_PS, CARRY_IN_TO_CARRY_OUT_PS = 334, 114


class Arrival(NamedTuple):
    """The longest path from a register to a net."""

    levels: int
    delay_ps: int

    @property
    def is_within_budget(self) -> bool:
        return self.levels <= MAX_LEVELS and self.delay_ps <= MAX_DELAY_PS


FROM_REGISTER = Arrival(0, 329)  # a DSP's output; a flip-flop is slightly faster
FROM_BLOCK_RAM = Arrival(0, 882)  # with its output register


def get_lut_arrival(pins: Sequence[Arrival | None]) -> Arrival:
    """Return the arrival at a LUT's outputs, from that at each of its `pins`. None is a constant."""
    arcs = [(pin, delay) for pin, delay in zip(pins, LUT_PIN_DELAYS_PS[-len(pins) :], strict=True) if pin]
    return Arrival(1 + max(pin.levels for pin, _ in arcs), max(pin.delay_ps + delay for pin, delay in arcs))


def get_chain_arrival(arrival: Arrival, position: int, length: int) -> Arrival:
    """Return the latest arrival at the outputs of a carry chain of `length`, from `arrival` at `position`."""
    later_cells = (length - 1) // 4 - position // 4
    if later_cells <= 0:
        return Arrival(arrival.levels, arrival.delay_ps + CARRY_OUTPUT_DELAYS_PS[position % 4])
    delay = CARRY_OUT_DELAYS_PS[position % 4] + (later_cells - 1) * CARRY_IN_TO_CARRY_OUT_PS + CARRY_IN_TO_OUTPUT_PS
    return Arrival(arrival.levels, arrival.delay_ps + delay)
