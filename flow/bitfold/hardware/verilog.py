"""Converts an Amaranth module to Verilog."""

import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from amaranth.back import rtlil
from amaranth.hdl import Signal

from bitfold.common.process import run_program
from bitfold.hardware.circuit import Circuit

WRITER_SCRIPT = Path(__file__).with_name("verilog_writer.py")


def convert_to_verilog(circuit: Circuit, name: str, ports: Sequence[Signal]) -> str:
    """Return the module `name` and its submodules, without the cells that they instantiate."""
    netlist = rtlil.convert(circuit.module, name=name, ports=ports, emit_src=False)
    with TemporaryDirectory(prefix="bitfold-") as directory:
        Path(directory, "design.il").write_text(netlist, encoding="utf-8")
        # Yosys numbers its names from a global counter, so only a new process gives the same text each time.
        run_program("Yosys", [sys.executable, "-P", WRITER_SCRIPT], Path(directory))
        return Path(directory, "design.v").read_text(encoding="utf-8")
