"""Sets the fabric clock, and reads its true frequency.

PYNQ computes frequencies from the clock registers and a crystal frequency that it assumes. That is wrong on a ZedBoard
unless its image was patched, so there the frequency is computed here, from the same registers and the real crystal.
"""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

from ..errors import DriverError
from .interface import HANDOFF_FILE, TIMING_FILE, Interface

CLOCK_TOLERANCE = 1.001  # tools round a 33.333 MHz crystal differently
ZEDBOARD_CRYSTAL_MHZ = 100 / 3

# A Zynq-7000's system-level control registers (SLCR).
SLCR_ADDRESS, SLCR_BYTES = 0xF8000000, 0x200
FPGA0_CLK_CTRL = 0x170
PLL_CTRL_BY_SOURCE = (0x108, 0x108, 0x100, 0x104)  # the I/O, I/O, ARM and DDR PLLs


class FabricClock:
    """The clock of the package in `directory`. `limit_mhz` is the frequency that the design was built for."""

    def __init__(self, pynq: Any, directory: Path, interface: Interface) -> None:
        self._pynq = pynq
        self._crystal_mhz = interface.crystal_mhz or _infer_crystal_mhz(directory)
        self.limit_mhz = _read_limit_mhz(directory, interface)

    def read_mhz(self) -> float:
        if self._crystal_mhz is None:
            return self._pynq.Clocks.fclk0_mhz
        registers = self._pynq.MMIO(SLCR_ADDRESS, SLCR_BYTES)
        control = registers.read(FPGA0_CLK_CTRL)
        source, divisor0, divisor1 = control >> 4 & 0x3, control >> 8 & 0x3F, control >> 20 & 0x3F
        multiplier = registers.read(PLL_CTRL_BY_SOURCE[source]) >> 12 & 0x7F
        return round(self._crystal_mhz * multiplier, 3) / (divisor0 * divisor1)

    def is_within_limit(self) -> bool:
        return self.read_mhz() <= self.limit_mhz * CLOCK_TOLERANCE

    def set_to_limit(self) -> None:
        """Set the highest frequency that the dividers give without exceeding `limit_mhz`."""
        clocks = self._pynq.Clocks
        pynq_scale = clocks.fclk0_mhz / self.read_mhz()  # 1.5 on a ZedBoard with a stock image, otherwise 1
        # PYNQ selects the nearest dividers, which may give a higher frequency. The request is then lowered.
        for percent in range(100, 0, -1):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PYNQ warns of every inexact frequency
                try:
                    clocks.fclk0_mhz = pynq_scale * self.limit_mhz * percent / 100
                except ValueError:  # below the dividers' range
                    break
            if self.is_within_limit():
                return
        raise DriverError(
            f"The board cannot generate a clock of {self.limit_mhz:g} MHz or less. Lower synth_clk_period_ns."
        )


def _read_limit_mhz(directory: Path, interface: Interface) -> float:
    """Return the frequency at which Vivado met timing, or the design's own if the package has no timing summary."""
    path = directory / TIMING_FILE
    if not path.exists():
        return interface.clock_mhz
    try:
        limit_mhz = float(json.loads(path.read_bytes())["clock_mhz"])
        if not 0 < limit_mhz < float("inf"):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise DriverError(f"{path} is damaged. Copy it again, with its bitstream.") from None
    return limit_mhz


def _infer_crystal_mhz(directory: Path) -> float | None:
    """Packages of 0.3.0 record no crystal. Of that release's boards, only the ZedBoard has the package clg484."""
    path = directory / HANDOFF_FILE
    return ZEDBOARD_CRYSTAL_MHZ if path.is_file() and b'PACKAGE="clg484"' in path.read_bytes() else None
