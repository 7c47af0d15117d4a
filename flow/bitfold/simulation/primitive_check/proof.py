"""Proves that the two forms of a combinational cell compute the same Boolean functions.

Each output bit of each form becomes a BDD over the cell's input bits, and the two must be one node. Outputs are taken
one bit index at a time (a slice), and each slice numbers its variables from 0. The N copies in a replicated cell thus
produce the same BDD operations, and all but the first are answered from the caches, while each is still traced
through its own wires.
"""

from collections.abc import Callable, Hashable, Mapping
from itertools import count

from bitfold.simulation.primitive_check.decision_diagrams import FALSE, TRUE, DecisionDiagrams
from bitfold.simulation.primitive_check.elaboration import Bit, Cell, Instance, Json, Netlist

type Drivers = dict[Bit, tuple[Json, str, int]]  # by net: the gate, its output port, and the bit index in that port
type Pin = tuple[str, int]  # an input port of the cell, and a bit index

RETAINED_NODES = 200_000  # up to this size, the caches are kept from one cell to the next
OPERATOR_OUTPUTS = ("Y", "RD_DATA")
# Yosys names an operator `$and` on words and `$_AND_` on bits.
OPERATORS = {
    spelling: name for name in ("and", "or", "xor", "not", "mux") for spelling in (f"${name}", f"$_{name.upper()}_")
}


class NetlistError(Exception):
    """A netlist that is not a well-formed combinational circuit."""


class Prover:
    def __init__(self, models: Mapping[str, Netlist]) -> None:
        self.diagrams, self.models = DecisionDiagrams(), models
        self._model_drivers = {name: self._index_drivers(model) for name, model in models.items()}
        self._primitive_results: dict[Hashable, int] = {}
        # Pins are visited by bit index, so that the variables of a carry chain's positions are not interleaved.
        self.model_pins = {
            name: sorted(
                (index, port) for port, nets in model.inputs.items() if port != "INIT" for index in range(len(nets))
            )
            for name, model in models.items()
        }

    def find_difference(self, cell: Cell) -> tuple[str, str] | None:
        """Return the parent module of an instance whose forms differ, and the difference, or None if there is none."""
        instance = cell.instances[0]
        if len(self.diagrams) > RETAINED_NODES:
            self.diagrams, self._primitive_results = DecisionDiagrams(), {}
        try:
            drivers = self._index_drivers(cell.primitive), self._index_drivers(cell.portable)
            if not self._find_unequal_output(cell, drivers, {}):
                return None
            # The primitives may read one of several pins that the wiring ties together, where the portable form reads
            # them all. Such a cell is proved for the ties of each of its instances.
            proved_ties = []
            for instance in cell.instances:
                if (ties := _find_tied_pins(instance)) not in proved_ties:
                    if output := self._find_unequal_output(cell, drivers, ties):
                        raise NetlistError(f"the output {output} differs from that of the portable form")
                    proved_ties.append(ties)
        except NetlistError as error:
            return instance.parent, f"in the primitive form of the cell {cell.label}, {error}"
        return None

    def _find_unequal_output(self, cell: Cell, drivers: tuple[Drivers, Drivers], ties: Mapping[Pin, Pin]) -> str | None:
        netlists = cell.primitive, cell.portable
        if _get_port_widths(cell.primitive) != _get_port_widths(cell.portable):
            raise NetlistError("the ports differ from those of the portable form")
        pins = [
            {
                net: ties.get((port, index), (port, index))
                for port, nets in netlist.inputs.items()
                for index, net in enumerate(nets)
            }
            for netlist in netlists
        ]
        for index in range(max(map(len, cell.portable.outputs.values()), default=0)):
            variables = _Variables(self.diagrams)
            primitive, portable = (
                _Evaluator(self, form_drivers, variables.create_net_reader(form_pins))
                for form_drivers, form_pins in zip(drivers, pins, strict=True)
            )
            for port, nets in cell.portable.outputs.items():
                if index < len(nets):
                    actual = primitive.evaluate_net(cell.primitive.outputs[port][index])
                    expected = portable.evaluate_net(nets[index])
                    # The portable form is undefined past the end of a table, where the primitives may give any value.
                    if (
                        portable.in_range == FALSE
                        or self.diagrams.select(portable.in_range, actual, expected) != expected
                    ):
                        return f"{port}[{index}]"
        return None

    def _index_drivers(self, netlist: Netlist) -> Drivers:
        drivers: Drivers = {}
        driven = [net for nets in netlist.inputs.values() for net in nets]
        for gate in netlist.gates:
            kind, connections = gate["type"], gate["connections"]
            if model := self.models.get(kind):
                _require_matching_ports(gate, model)
            elif kind not in OPERATORS and kind != "$mem_v2":
                raise NetlistError(f"there is a {kind}, which is not a combinational primitive")
            for port in model.outputs if model else OPERATOR_OUTPUTS:
                for index, net in enumerate(nets := connections.get(port, [])):
                    drivers[net] = gate, port, index
                driven += nets
        if len(nets := {*driven} - {"0", "1", "x", "z"}) < len(driven):
            raise NetlistError("a net has more than one driver")
        return drivers

    def evaluate_primitive(self, kind: str, init: str, inputs: tuple[int, ...], port: str, index: int) -> int:
        """Return an output bit of a primitive. `inputs` has the values of its `model_pins`."""
        key = kind, init, inputs, port, index
        if (result := self._primitive_results.get(key)) is None:
            model = self.models[kind]
            values = dict(zip((model.inputs[name][bit] for bit, name in self.model_pins[kind]), inputs, strict=True))
            digits = init[::-1].ljust(len(model.inputs.get("INIT", ())), "0")
            values |= {net: int(digit) for net, digit in zip(model.inputs.get("INIT", ()), digits, strict=False)}
            evaluator = _Evaluator(self, self._model_drivers[kind], values.__getitem__)
            evaluator.values |= values
            result = self._primitive_results[key] = evaluator.evaluate_net(model.outputs[port][index])
        return result


class _Variables:
    """The variables of one slice, numbered in order of first use.

    That puts shared control inputs near the root, followed by an adder's positions from the lowest up, which keeps the
    size of its BDDs linear in its width.
    """

    def __init__(self, diagrams: DecisionDiagrams) -> None:
        self._diagrams, self._indices = diagrams, count()
        self._nodes: dict[Pin, int] = {}

    def create_net_reader(self, pins: Mapping[Bit, Pin]) -> Callable[[Bit], int]:
        def read_net(net: Bit) -> int:
            # An undriven or undefined bit is a new variable each time, so an output that depends on it cannot match.
            if (pin := pins.get(net)) is None:
                return self._diagrams.get_variable(next(self._indices))
            if pin not in self._nodes:
                self._nodes[pin] = self._diagrams.get_variable(next(self._indices))
            return self._nodes[pin]

        return read_net


class _Evaluator:
    """Computes the BDDs of a netlist's nets on demand. `read_input` gives those of the nets that no gate drives."""

    def __init__(self, prover: Prover, drivers: Drivers, read_input: Callable[[Bit], int]) -> None:
        self._prover, self._drivers, self._read_input = prover, drivers, read_input
        self._select = prover.diagrams.select
        self.values: dict[Bit, int] = {"0": FALSE, "1": TRUE}
        self.in_range = TRUE  # whether every table address so far is within its table

    def evaluate_net(self, net: Bit) -> int:
        if (value := self.values.get(net)) is None:
            if (driver := self._drivers.get(net)) is None:
                return self._read_input(net)
            self.values[net] = -1  # in progress
            value = self.values[net] = self._evaluate_gate(*driver)
        elif value < 0:
            raise NetlistError("there is a combinational loop")
        return value

    def _evaluate_gate(self, gate: Json, port: str, index: int) -> int:
        select, connections = self._select, gate["connections"]
        if (operator := OPERATORS.get(gate["type"])) is None:
            is_table = gate["type"] == "$mem_v2"
            return self._read_table(gate, index) if is_table else self._evaluate_primitive(gate, port, index)
        a = self._evaluate_operand(gate, "A", index)
        if operator == "not":
            return select(a, FALSE, TRUE)
        b = self._evaluate_operand(gate, "B", index)
        match operator:
            case "and":
                return select(a, b, FALSE)
            case "or":
                return select(a, TRUE, b)
            case "xor":
                return select(a, select(b, FALSE, TRUE), b)
        return select(self.evaluate_net(connections["S"][0]), b, a)

    def _evaluate_operand(self, gate: Json, port: str, index: int) -> int:
        nets = gate["connections"][port]
        if index < len(nets):
            return self.evaluate_net(nets[index])
        return self.evaluate_net(nets[-1]) if int(gate["parameters"][f"{port}_SIGNED"], 2) else FALSE

    def _evaluate_primitive(self, gate: Json, port: str, index: int) -> int:
        connections = gate["connections"]
        inputs = [
            self.evaluate_net(nets[bit] if (nets := connections.get(name)) else "z")
            for bit, name in self._prover.model_pins[gate["type"]]
        ]
        init = gate["parameters"].get("INIT", "0")
        return self._prover.evaluate_primitive(gate["type"], init, tuple(inputs), port, index)

    def _read_table(self, gate: Json, column: int) -> int:
        parameters = gate["parameters"]
        if [int(parameters[name], 2) for name in ("RD_PORTS", "WR_PORTS", "RD_CLK_ENABLE", "OFFSET")] != [1, 0, 0, 0]:
            raise NetlistError("there is a memory that is not a table with one read port")
        width = int(parameters["WIDTH"], 2)
        digits = parameters["INIT"][-1 - column :: -width]
        # A multiplexer tree, from the low address bit up. Each entry is a value, and whether that value exists.
        entries = [(self.evaluate_net(digit), TRUE) for digit in digits]
        for address_bit in map(self.evaluate_net, gate["connections"]["RD_ADDR"]):
            entries += [(FALSE, FALSE)] * (len(entries) % 2)
            entries = [
                (self._select(address_bit, odd[0], even[0]), self._select(address_bit, odd[1], even[1]))
                for even, odd in zip(entries[::2], entries[1::2], strict=True)
            ]
        value, exists = entries[0]
        self.in_range = self._select(self.in_range, exists, FALSE)
        return value


def _require_matching_ports(gate: Json, model: Netlist) -> None:
    for port, nets in gate["connections"].items():
        if port == "INIT" or len(nets) not in (0, len(model.inputs.get(port) or model.outputs.get(port) or ())):
            raise NetlistError(f"a {gate['type']} has no port {port} of {len(nets)} bits")
    for name, digits in gate["parameters"].items():
        if name != "INIT" or name not in model.inputs or digits.strip("01"):
            raise NetlistError(f"a {gate['type']} has the invalid parameter {name}={digits}")


def _get_port_widths(netlist: Netlist) -> list[dict[str, int]]:
    return [{port: len(nets) for port, nets in ports.items()} for ports in (netlist.inputs, netlist.outputs)]


def _find_tied_pins(instance: Instance) -> dict[Pin, Pin]:
    """Map each input pin to the first one on the same net."""
    first_pins: dict[Bit, Pin] = {}
    return {
        (port, index): first_pins.setdefault(net, (port, index))
        for port, nets in instance.inputs.items()
        for index, net in enumerate(nets)
        if net not in ("x", "z")
    }
