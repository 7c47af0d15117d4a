"""Loads a package's bitstream at a safe clock frequency, and verifies that it belongs to the package."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import DriverError
from .clock import FabricClock
from .interface import BITSTREAM_FILE, HANDOFF_FILE, SHELL, Interface, Register


def import_pynq(directory: Path) -> Any:
    """Import the real PYNQ, after checking that `directory` has a bitstream for it to load."""
    if missing := [name for name in (BITSTREAM_FILE, HANDOFF_FILE) if not (directory / name).is_file()]:
        raise DriverError(
            f"{directory} lacks {' and '.join(missing)}. Build with 'bitfile' in generate_outputs, "
            "or run vivado/build.tcl and copy vivado/results/accelerator.* here."
        )
    try:
        return import_module("pynq")
    except ImportError as error:
        raise DriverError(f"Cannot import PYNQ ({error}). Run this on the board, in PYNQ's own Python.") from None


def load_overlay(pynq: Any, directory: Path, interface: Interface) -> tuple[Any, float]:
    """Return the loaded `pynq.Overlay`, and the true frequency of its clock in MHz."""
    path, clock = (directory / BITSTREAM_FILE).resolve(), FabricClock(pynq, directory, interface)
    mismatch, remedy = f"{path} is not this package's bitstream", "Copy the whole package from one build."
    try:
        overlay = pynq.Overlay(str(path), download=False)
        # A read from an unmapped address would hang the board.
        if missing := [name for name in (SHELL, *interface.dmas) if name not in overlay.ip_dict]:
            raise DriverError(f"{mismatch}: it has no '{missing[0]}'. {remedy}")
        # `download` would apply the .hwh file's dividers, which overclock the design if the boot image has a faster
        # PLL than Vivado assumed. So the clock is set first, and `download` is given no clocks to set.
        overlay.clock_dict = {}
        clock.set_to_limit()
        overlay.download()
    except DriverError:
        raise
    except (OSError, RuntimeError) as error:
        raise DriverError(f"PYNQ cannot load {path}: {error}. It needs root, and a bitstream for this board.") from None
    if not clock.is_within_limit():  # a port of PYNQ may set clocks elsewhere in `download`
        clock.set_to_limit()

    shell = getattr(overlay, SHELL)
    actual_hash = f"{shell.read(int(Register.HASH_HIGH)):08x}{shell.read(int(Register.HASH_LOW)):08x}"
    if actual_hash != interface.hash:
        raise DriverError(
            f"{mismatch}: its hash is {actual_hash}, not {interface.hash}. {remedy} "
            "Under PYNQ.remote 3.1, also delete the board's cached /lib/firmware/accelerator.bin."
        )
    return overlay, clock.read_mhz()
