"""A script that converts design.il (RTLIL) in the working directory to design.v.

Amaranth's own Verilog back end runs a WebAssembly build of Yosys, which takes three times as long as pyosys, and
several seconds more on first use. Its Verilog also has lint warnings, and depends on the order of events at time 0.
"""

import re
from pathlib import Path

from pyosys import libyosys as yosys

COMMANDS = (
    "read_rtlil design.il",
    # Processes become multiplexers, because an `always @*` does not run until one of its inputs changes.
    # Optimization would turn `x == 0` into `!x`, which is a width warning.
    "proc -norom -noopt",
    "memory_collect",
    "attrmap -remove generator -remove top -remove src",
    "attrmap -modattr -remove generator -remove top -remove src",
)
COMPARISONS = {"$eq", "$ne", "$lt", "$le", "$gt", "$ge"}
# Not $mul: its operands' own widths select the DSP mapping, and lint accepts them.
ARITHMETIC = {"$add", "$sub", "$neg", "$shl", "$shr", "$sshr"}
SHIFTS = {"$shl", "$shr", "$sshr"}


def extend_operands(cell: yosys.Cell) -> None:
    """Make the implicit extension of an operator's operands explicit. Amaranth strips it, and lint then warns."""
    kind = cell.type.str()
    if kind not in COMPARISONS | ARITHMETIC:
        return
    names = "A" if kind in SHIFTS | {"$neg"} else "AB"
    width = max(cell.getPort(f"\\{name}").size() for name in (names if kind in COMPARISONS else f"{names}Y"))
    for name in names:
        operand = yosys.SigSpec(cell.getPort(f"\\{name}"))
        operand.extend_u0(width, cell.getParam(f"\\{name}_SIGNED").as_bool())
        cell.setPort(f"\\{name}", operand)
    cell.fixup_parameters()


def fold_constant_comparison(module: yosys.Module, cell: yosys.Cell) -> None:
    """Replace an unsigned comparison that the operands' width decides, such as `x[1:0] > 3`, which lint reports."""
    kind = cell.type.str()
    if kind not in ("$lt", "$gt", "$le", "$ge") or cell.getParam("\\A_SIGNED").as_bool():
        return
    # With the operands in this order, $lt and $gt mean `low < high`, and the others are its negation.
    low, high = (cell.getPort(f"\\{name}") for name in ("AB" if kind in ("$lt", "$ge") else "BA"))
    if low.is_fully_ones() or high.is_fully_zero():
        module.connect((yosys.SigSpec(cell.getPort("\\Y")), yosys.SigSpec(int(kind in ("$le", "$ge")), 1)))
        module.remove(cell)


def write_verilog() -> None:
    design = yosys.Design()
    for command in COMMANDS:
        yosys.run_pass(command, design)
    for module in design.all_selected_modules():
        for cell in module.selected_cells():
            extend_operands(cell)
            fold_constant_comparison(module, cell)
    yosys.run_pass("write_verilog -norename design.v", design)
    # Each register has an initializer too, and Icarus warns about an attribute of over 64 bits.
    path = Path("design.v")
    path.write_text(re.sub(r"  \(\* init = \S+ \*\)\n", "", path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    write_verilog()
