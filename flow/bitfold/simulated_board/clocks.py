"""The fabric clock's tree, and `pynq.Clocks` over it: crystal -> PLL -> two 6-bit dividers.

The tree is a Zynq-7000's, for every board. PYNQ does not measure it: it multiplies the registers by a crystal frequency
that it assumes.
"""

from collections.abc import Callable
from itertools import product
from types import SimpleNamespace

STOCK_CRYSTAL_MHZ = 50.0  # what PYNQ assumes, unless a board's image patches it
PLL_MHZ = 1000  # as the boot image sets it
DIVISOR_PAIRS = {first * second: (first, second) for first, second in product(range(1, 64), repeat=2)}
SLCR_ADDRESS, IO_PLL_CTRL, FPGA0_CLK_CTRL = 0xF8000000, 0x108, 0x170


class ClockTree:
    """`true_mhz` is the fabric's frequency, and `fclk0_mhz` is what PYNQ reports for it.

    `assumed_crystal_mhz` can be set to simulate a patched image. `handoff_divisors` are those of the .hwh file.
    `peak_mhz` is the highest true frequency since the bitstream was loaded.
    """

    def __init__(self, crystal_mhz: float | None) -> None:
        self.assumed_crystal_mhz = STOCK_CRYSTAL_MHZ
        self._multiplier = round(PLL_MHZ / (crystal_mhz or STOCK_CRYSTAL_MHZ))
        self.handoff_divisors = self._divisors = (5, 2)
        self.peak_mhz = self.true_mhz

    @property
    def true_mhz(self) -> float:
        return PLL_MHZ / (self._divisors[0] * self._divisors[1])

    @property
    def fclk0_mhz(self) -> float:
        return round(self.assumed_crystal_mhz * self._multiplier / (self._divisors[0] * self._divisors[1]), 6)

    @fclk0_mhz.setter
    def fclk0_mhz(self, requested_mhz: float) -> None:
        """Select the nearest divisor, which may give a higher frequency than requested."""
        ratio = self.assumed_crystal_mhz * self._multiplier / requested_mhz
        self.set_pl_clk(0, *DIVISOR_PAIRS[min(DIVISOR_PAIRS, key=lambda divisor: abs(divisor - ratio))])

    def set_pl_clk(self, clk_idx: int, div0: int, div1: int) -> None:
        if clk_idx == 0:
            self._divisors = div0, div1
            self.peak_mhz = max(self.peak_mhz, self.true_mhz)

    def restart_peak(self) -> None:
        self.peak_mhz = self.true_mhz

    def map_registers(self, base_addr: int, length: int = 4) -> SimpleNamespace:
        """`pynq.MMIO`, for reading the clock registers."""
        readers: dict[int, Callable[[], int]] = {
            SLCR_ADDRESS + IO_PLL_CTRL: lambda: self._multiplier << 12,
            SLCR_ADDRESS + FPGA0_CLK_CTRL: lambda: self._divisors[1] << 20 | self._divisors[0] << 8,
        }
        return SimpleNamespace(read=lambda offset=0: readers[base_addr + offset]())
