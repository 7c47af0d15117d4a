"""Simulates both forms of the clocked cells side by side in Verilator. A multiplier has no BDD of a usable size."""

import re
from collections.abc import Sequence
from pathlib import Path

from bitfold.common import process
from bitfold.common.checks import MismatchError
from bitfold.simulation import verilator
from bitfold.simulation.primitive_check.elaboration import Cell
from bitfold.simulation.primitive_check.forms import STEP, Forms

CYCLE_COUNT = 2048


def simulate_cells(cells: Sequence[Cell], forms: Forms, directory: Path, models: Sequence[Path]) -> None:
    """Raise `MismatchError` unless every output of both forms is equal in every cycle, on seeded random inputs.

    `models` has the Verilog files that define the primitives.
    """
    names = {cell.name for cell in cells} | (forms.portable.keys() | forms.primitive.keys()) - forms.cell_names
    module_name = re.compile(rf"\b({'|'.join(map(re.escape, forms.portable.keys() | forms.primitive.keys()))})\b")
    files = {
        f"{form}.v": module_name.sub(rf"\1_{form}", "\n".join(text for name, text in modules.items() if name in names))
        for form, modules in (("portable", forms.portable), ("primitive", forms.primitive))
    }
    for name in ("cosimulation.sv", "cosimulation.cpp"):
        template = verilator.TEMPLATES.get_template(f"primitive_check/{name}.j2")
        files[name] = template.render(cells=cells, cycle_count=CYCLE_COUNT)
    model_flags = [flag for path in models for flag in ("-v", str(path))]
    # The run is short, so optimization would cost more time than it saves.
    program = verilator.compile_program(files, model_flags, optimization="-O0")
    output = process.run_program("The simulation of the primitives", [program], directory)
    if difference := re.search(r"^differs (\d+) (\S+) (\d+)", output, re.MULTILINE):
        cell = cells[int(difference[1])]
        raise MismatchError(
            STEP,
            cell.instances[0].parent,
            f"in the primitive form of the cell {cell.label}, the output {difference[2]} differs from that of the "
            f"portable form in cycle {difference[3]}",
        )
    if f"completed {CYCLE_COUNT}" not in output:
        raise MismatchError(STEP, cells[0].instances[0].parent, f"a primitive ended its simulation: {output.strip()}")
