"""A replacement for the `pynq` module over the Verilated shell, as strict as the real module and its hardware.

It has the names that the driver uses: `Overlay`, `allocate`, `Clocks` and `MMIO`. The drivers in stored packages call
them too, and `simulated_seconds`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from bitfold.common.build_steps import PACKAGE_DIRECTORY
from bitfold.runtime.driver import read_package
from bitfold.runtime.driver.interface import LENGTH_BITS, SHELL, Interface
from bitfold.runtime.errors import BitfoldError
from bitfold.simulated_board.buffers import BUFFER_CLASSES, Buffer
from bitfold.simulated_board.clocks import ClockTree
from bitfold.simulated_board.peripherals import Dma, ShellRegisters
from bitfold.simulation.board_bench import BoardBench, Command, compile_bench

SOURCES_DIRECTORY = "vivado/src"  # in a build


class SimulatedBoard:
    """Pass it to the driver as `pynq`. `program` is a result of `compile_bench`.

    A transfer is at most `2**length_bits - 1` bytes. `remote` is a key of `BUFFER_CLASSES`: the release of PYNQ.remote
    whose buffers to simulate, or None for a driver that runs on the board.
    """

    def __init__(
        self, program: Path, interface: Interface, length_bits: int = LENGTH_BITS, remote: str | None = None
    ) -> None:
        if remote not in BUFFER_CLASSES:
            raise BitfoldError(f"remote is {remote!r}. Use one of: {', '.join(map(repr, BUFFER_CLASSES))}.")
        self.interface, self.max_transfer_bytes = interface, 2**length_bits - 1
        self._buffer_class = BUFFER_CLASSES[remote]
        self.bench = BoardBench(program)
        self.Clocks = ClockTree(interface.crystal_mhz)
        self.MMIO = self.Clocks.map_registers

    @classmethod
    def open(cls, build_dir: Path | str, length_bits: int = LENGTH_BITS, remote: str | None = None) -> Self:
        """Open the board of a finished build. Its simulator is compiled unless it is in the cache."""
        interface, _ = read_package(Path(build_dir, PACKAGE_DIRECTORY))
        directory = Path(build_dir, SOURCES_DIRECTORY)
        if not (sources := {path.name: path.read_text("utf-8") for path in directory.glob("*.v")}):
            raise BitfoldError(f"{directory} holds no Verilog. Build again.")
        return cls(compile_bench(sources, interface), interface, length_bits, remote)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bench.close()

    def Overlay(self, bitfile_name: str, download: bool = True) -> SimulatedOverlay:
        """The simulated fabric always holds its own build, so no file is read."""
        overlay = SimulatedOverlay(self)
        if download:
            overlay.download()
        return overlay

    def allocate(self, shape: tuple[int, ...], dtype: Any = "u4", cacheable: bool = False) -> Buffer:
        """Every buffer is simulated as cacheable, which is the stricter kind."""
        return self._buffer_class.allocate(shape, dtype)

    def simulated_seconds(self) -> float:
        return self.bench.skipped_seconds + self.bench.cycle_count / (1e6 * self.Clocks.true_mhz)


class SimulatedOverlay:
    """Like `pynq.Overlay`, it has its blocks as attributes only after `download`."""

    def __init__(self, board: SimulatedBoard) -> None:
        self._board = board
        self.ip_dict = dict.fromkeys([SHELL, *board.interface.dmas])
        divisor0, divisor1 = board.Clocks.handoff_divisors
        self.clock_dict: Mapping[int, Mapping[str, int]] = {0: {"divisor0": divisor0, "divisor1": divisor1}}

    def download(self) -> None:
        board = self._board
        for index, clock in self.clock_dict.items():
            board.Clocks.set_pl_clk(index, clock["divisor0"], clock["divisor1"])
        board.Clocks.restart_peak()
        board.bench.send_command(Command.RESET_ALL)
        setattr(self, SHELL, ShellRegisters(board.bench))
        for index, name in enumerate(board.interface.dmas):
            setattr(self, name, Dma(board.bench, board.interface, index, board.max_transfer_bytes))
