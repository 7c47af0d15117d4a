"""Checks that the Verilog that ships, with its Xilinx primitives, equals the portable form that builds simulate.

The two forms differ only inside cells: the modules whose text depends on `BITFOLD_PORTABLE`. The wiring between cells
is common to both, so the build's simulation covers it. That leaves each cell, with the parameters of each instance:

    rtl/*.v -> forms.py -> elaboration.py -+-> proof.py          combinational cells: proved for all inputs
              (two texts)  (two netlists)  +-> cosimulation.py   clocked cells (DSP cascades): simulated side by side

The only inputs are the Verilog text and Yosys's models of the primitives, to whose DSP48E1 dsp48e2.v reduces a DSP48E2.
Nothing here imports the generator.
"""

from collections.abc import Mapping
from pathlib import Path

from bitfold.common import process
from bitfold.common.checks import Check, MismatchError
from bitfold.simulation.primitive_check.cosimulation import simulate_cells
from bitfold.simulation.primitive_check.elaboration import elaborate_cells
from bitfold.simulation.primitive_check.forms import STEP, split_forms
from bitfold.simulation.primitive_check.proof import Prover
from bitfold.simulation.verilator import DSP48E2_MODEL
from bitfold.synthesis import yosys

SUBJECT = "the Xilinx primitives, against the portable form"


def check_primitive_form(rtl: Mapping[str, str], top: str = "accelerator") -> Check:
    """Raise `MismatchError` unless both forms of `rtl`, the Verilog by file name, are equivalent. A pass is cached."""

    key = [process.compute_source_digest("simulation", "synthesis"), yosys.get_tool_name(), top, *rtl.values()]
    note = process.get_cached_bytes("primitives", key, lambda directory: _compare_forms(rtl, top, directory).encode())
    return Check(STEP, SUBJECT, "passed", 0, 0, note.decode())


def _compare_forms(rtl: Mapping[str, str], top: str, directory: Path) -> str:
    """Return a summary of what was compared."""
    forms = split_forms(rtl, top)
    if not forms.cell_names:
        return "The design instantiates no primitive."
    cells, models = elaborate_cells(forms, top, directory)
    prover = Prover(models)
    clocked = [cell for cell in cells if cell.clock_port]
    for cell in cells:
        process.raise_if_stopping()
        if not cell.clock_port and (difference := prover.find_difference(cell)):
            raise MismatchError(STEP, *difference)
    if clocked:
        simulate_cells(clocked, forms, directory, [yosys.get_primitive_models_path(), DSP48E2_MODEL])
    return (
        f"{len(cells) - len(clocked):,} distinct cells proved for all inputs and {len(clocked):,} simulated, "
        f"for {sum(len(cell.instances) for cell in cells):,} instances."
    )
