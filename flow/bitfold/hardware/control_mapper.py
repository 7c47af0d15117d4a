"""Maps the handshake logic to LUTs, across the units of a stage, with few levels.

A `ready` passes through several units and then through nested counters, and each link is one small gate. Synthesis
keeps such a chain as it is while it has slack, which makes it five LUTs deep or more. So a unit only declares its
control signals. When all are known, each is expanded to a function of registers and packed into six-input LUTs:

    declared:  a = r0 & r1    b = a | r2    c = b & r3          three levels
    mapped:    a = r0 & r1    b = r0 & r1 | r2    c = (r0 & r1 | r2) & r3    one level each
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from hashlib import sha256
from operator import and_, invert, or_

from amaranth.hdl import Const, Signal, Value
from amaranth.hdl._ast import Concat, Operator

from bitfold.hardware.cells.logic import Logic, create_input
from bitfold.hardware.cells.lut_cells import LutCell
from bitfold.hardware.circuit import Circuit

LUT_INPUTS = 6
MAX_UNMAPPED_INPUTS = 3  # a function of so few registers is left to synthesis


@dataclass(eq=False)
class _Function:
    """A Boolean function that fits in one LUT. `inputs` are keyed by identity, because `==` on values builds logic."""

    inputs: dict[int, Value]
    apply: Callable[[dict[int, Logic]], Logic]
    mapped_inputs: frozenset[int] = frozenset()  # those that are outputs of other LUTs
    output: _Function | None = field(default=None, init=False)  # its LUT's output, once there is one

    @classmethod
    def from_input(cls, value: Value, *, is_mapped: bool = False) -> _Function:
        return cls({id(value): value}, lambda inputs: inputs[id(value)], frozenset([id(value)] * is_mapped))


class ControlMapper:
    """Collects the control signals of all `UnitCircuit`s, until `map_signals` drives them."""

    def __init__(self) -> None:
        self._declarations: dict[int, tuple[UnitCircuit, Signal, Value]] = {}
        self._functions: dict[int, _Function | bool] = {}

    def declare_signal(self, circuit: UnitCircuit, signal: Signal, value: Value) -> None:
        self._declarations[id(signal)] = circuit, signal, value

    def map_signals(self) -> None:
        for circuit, signal, value in self._declarations.values():
            function = self._expand_value(circuit, signal)
            if isinstance(function, bool):
                value = Const(function)
            elif function.mapped_inputs or len(function.inputs) > MAX_UNMAPPED_INPUTS:
                [value] = _instantiate_lut(circuit, function).inputs.values()
            circuit.drive(signal, value)

    def _expand_value(self, circuit: Circuit, value: Value) -> _Function | bool:
        """Return one bit as a function or a constant. Whatever is not a gate or a declared signal is an input."""
        if id(value) in self._declarations:
            if id(value) not in self._functions:
                owner, _, expression = self._declarations[id(value)]
                self._functions[id(value)] = self._expand_value(owner, expression)
            return self._functions[id(value)]
        match value:
            case Const():
                return bool(value.value)
            case Operator(operator="~", operands=[operand]):
                function = self._expand_value(circuit, operand)
                return not function if isinstance(function, bool) else _apply_gate(invert, function)
            case (
                Operator(operator="&" | "|", operands=operands)
                | Operator(operator="r&" | "r|", operands=[Concat(parts=operands)])
            ) if all(len(x) == 1 for x in operands):
                is_and = value.operator.endswith("&")
                functions = (self._expand_value(circuit, operand) for operand in operands)
                return reduce(lambda a, b: _combine_functions(circuit, is_and, a, b), functions, is_and)
        return _Function.from_input(value)


def _combine_functions(circuit: Circuit, is_and: bool, a: _Function | bool, b: _Function | bool) -> _Function | bool:
    """Return the AND or the OR. If that has too many inputs for a LUT, the wider operand gets a LUT of its own."""
    if isinstance(a, bool):
        return b if a == is_and else a
    if isinstance(b, bool):
        return a if b == is_and else b
    while len(a.inputs | b.inputs) > LUT_INPUTS:
        a, b = sorted((a, b), key=lambda function: len(function.inputs))
        b = _instantiate_lut(circuit, b)
    return _apply_gate(and_ if is_and else or_, a, b)


def _apply_gate(gate: Callable[..., Logic], *operands: _Function) -> _Function:
    return _Function(
        reduce(or_, (operand.inputs for operand in operands)),
        lambda inputs: gate(*(operand.apply(inputs) for operand in operands)),
        reduce(or_, (operand.mapped_inputs for operand in operands)),
    )


def _instantiate_lut(circuit: Circuit, function: _Function) -> _Function:
    """Return the output of a LUT that computes `function`, as an input for other functions."""
    if function.output is None:
        # The last pins are the fastest, so registers come first, then other LUTs, and then carry chains.
        keys = sorted(
            function.inputs, key=lambda x: (not isinstance(function.inputs[x], Signal), x in function.mapped_inputs)
        )
        names = {key: f"x{index}" for index, key in enumerate(keys)}
        logic = function.apply({key: create_input(name) for key, name in names.items()})
        name = f"bitfold_control_{sha256(logic.verilog.encode()).hexdigest()[:12]}"
        cell = LutCell(name, tuple(names.values()), ({"control": logic},), ("control",))
        [output] = cell.instantiate(circuit, *(function.inputs[key] for key in keys))
        function.output = _Function.from_input(output, is_mapped=True)
    return function.output


class UnitCircuit(Circuit):
    """A circuit whose control signals `mapper` drives."""

    def __init__(self, cells: dict[str, str], family: str, mapper: ControlMapper) -> None:
        super().__init__(cells, family)
        self._mapper = mapper

    def drive_control(self, signal: Value, value: Value | int) -> None:
        self._assignments.append((signal, (value,), 0))
        self._mapper.declare_signal(self, signal, Value.cast(value))
