"""Structural figures of a synthesized netlist: LUT levels, fan-out, carry cells and route-through LUTs.

Paths are traced by pins, as a vendor's timing analysis traces them: both outputs of a LUT6_2 depend on every connected
input, whatever its INIT, and a carry cell passes the levels of its inputs on.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from graphlib import TopologicalSorter
from typing import Literal, NamedTuple, Self

CONSTANT_NETS = frozenset({"$true", "$false", "$undef"})
OUTPUT_PIN = re.compile(r"(O|O5|O6|CO|Q|Q15|Q31|[SD]PO|DO.*|P|[ABP]COUT|CAS.*OUT.*|CARRYOUT|RDACCESS_.)(\[\d+\])?")
CLOCK_PIN = re.compile(r"C|W?CLK.*")
# The registers between each data input of a DSP and its outputs.
DSP_REGISTERS = {
    "A": ("AREG", "MREG", "PREG"),
    "B": ("BREG", "MREG", "PREG"),
    "C": ("CREG", "PREG"),
    "PCIN": ("PREG",),
}

type CellKind = Literal["lut", "carry", "mux", "lut_memory", "dsp", "register"]
CELL_KINDS: dict[str, CellKind] = {
    r"LUT\d|LUT6_2|INV": "lut",
    r"CARRY\d": "carry",
    r"MUXF\d": "mux",
    r"RAM\d.*|SRL.*": "lut_memory",
    r"DSP.*": "dsp",
}


@cache
def _classify_cell(cell_type: str) -> CellKind:
    return next((kind for pattern, kind in CELL_KINDS.items() if re.fullmatch(pattern, cell_type)), "register")


@cache
def _classify_pin(pin: str) -> Literal["output", "clock", "input"]:
    return "output" if OUTPUT_PIN.fullmatch(pin) else "clock" if CLOCK_PIN.fullmatch(pin) else "input"


@dataclass(slots=True)
class Cell:
    """`inputs` and `outputs` map each pin except the clock, such as `S[2]`, to its net."""

    type: str
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    bypassed_registers: tuple[str, ...] = ()  # a DSP's parameters, such as MREG, that are 0

    def trace_arcs(self) -> Iterator[tuple[str, list[str], int]]:
        """Yield each combinational output's net, the nets on which it depends, and the LUT levels between them."""
        if (kind := _classify_cell(self.type)) == "register":
            return
        for output_pin, net in self.outputs.items():
            pins = self._list_combinational_pins(kind, output_pin)
            if sources := [self.inputs[pin] for pin in pins if self.inputs[pin] not in CONSTANT_NETS]:
                yield net, sources, int(kind in ("lut", "lut_memory"))

    def _list_combinational_pins(self, kind: CellKind, output_pin: str) -> Iterable[str]:
        if kind == "dsp":
            ports = [port for port, names in DSP_REGISTERS.items() if set(names) <= set(self.bypassed_registers)]
            return [pin for pin in self.inputs if pin.partition("[")[0] in ports] if ports else []
        if kind == "lut_memory":
            # It is read asynchronously, so a shift register with a constant address is only a register.
            port = re.match(r"DO([A-H])", output_pin)
            prefix = f"ADDR{port[1]}" if port else "DPRA" if output_pin == "DPO" else "A"
            return [pin for pin in self.inputs if pin.startswith(prefix) and output_pin not in ("Q15", "Q31")]
        return self.inputs


class Path(NamedTuple):
    """A combinational path, from a register's or port's net to the net at its endpoint."""

    levels: int
    start: str
    end: str


@dataclass(frozen=True)
class Netlist:
    cells: list[Cell]
    output_nets: frozenset[str]

    @classmethod
    def from_blif(cls, lines: Iterable[str]) -> Self:
        """Parse the output of Yosys's `write_blif -noalias -param` for a flat design."""
        cells, output_nets = list[Cell](), set[str]()
        for line in lines:
            match line.split():
                case [".subckt", cell_type, *connections]:
                    cells.append(cell := Cell(cell_type))
                    for pin, _, net in (connection.partition("=") for connection in connections):
                        if (direction := _classify_pin(pin)) != "clock":
                            (cell.outputs if direction == "output" else cell.inputs)[pin] = net
                case [".param", name, value] if name.endswith("REG") and not value.strip("0"):
                    cells[-1].bypassed_registers += (name,)
                case [".outputs", *nets] | [".names", *nets, _]:  # `.names` connects a net to a port
                    output_nets.update(nets)
        return cls(cells, frozenset(output_nets))

    @cached_property
    def fan_outs(self) -> Counter[str]:
        """The number of input pins on each net except the clock."""
        return Counter(net for cell in self.cells for net in cell.inputs.values() if net not in CONSTANT_NETS)

    @cached_property
    def paths(self) -> list[Path]:
        """The deepest path to each combinational net, the deepest first."""
        arcs = {net: (sources, levels) for cell in self.cells for net, sources, levels in cell.trace_arcs()}
        predecessors = {net: [source for source in sources if source in arcs] for net, (sources, _) in arcs.items()}
        paths: dict[str, Path] = {}
        for net in TopologicalSorter(predecessors).static_order():
            sources, levels = arcs[net]
            deepest = max((paths[x] for x in predecessors[net]), default=None) or Path(0, sources[0], sources[0])
            paths[net] = Path(deepest.levels + levels, deepest.start, net)
        return sorted(paths.values(), reverse=True)

    @property
    def logic_levels(self) -> int:
        return self.paths[0].levels if self.paths else 0

    @cached_property
    def route_through_luts(self) -> int:
        """The LUTs that only pass a signal on, which synthesis does not list but which no other logic can use.

        The select input S of each carry position is hard-wired to O6 of the LUT beside it. So a position needs a
        LUT of its own unless its S comes from a LUT that no other position has claimed. That includes a constant S
        below the cell's last used output.
        """
        luts = (cell for cell in self.cells if _classify_cell(cell.type) == "lut")
        unclaimed = {net for cell in luts for pin, net in cell.outputs.items() if pin != "O5"}
        count = 0
        for cell in (cell for cell in self.cells if _classify_cell(cell.type) == "carry"):
            used = [int(pin[-2]) for pin, net in cell.outputs.items() if self.fan_outs[net] or net in self.output_nets]
            for position in range(max(used, default=-1) + 1):
                count += (net := cell.inputs[f"S[{position}]"]) not in unclaimed
                unclaimed.discard(net)
        return count

    def count_carry_cells(self, carry_width: int) -> int:
        """Count the carry cells on a device whose slice has `carry_width` carry bits.

        Yosys infers CARRY4s for every family. On UltraScale, each two consecutive ones of a chain take one CARRY8.
        """
        carry4s = [cell for cell in self.cells if cell.type == "CARRY4"]
        count = sum(cell.type == "CARRY8" for cell in self.cells)
        if carry_width == 4:
            return len(carry4s) + 2 * count
        carry_outs = {cell.outputs.get("CO[3]") for cell in carry4s} - {None}
        successors = {cell.inputs.get("CI", ""): cell for cell in carry4s}
        for cell in carry4s:
            if cell.inputs.get("CI") not in carry_outs or successors[cell.inputs["CI"]] is not cell:
                length, last = 1, cell
                while successor := successors.get(last.outputs.get("CO[3]", "$unconnected")):
                    length, last = length + 1, successor
                count += -(-length // 2)
        return count
