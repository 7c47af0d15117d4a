"""Distributes the reset through registers, so that its fan-out does not grow with the design.

    ap_rst_n --+--> root --+--> one register in each unit --> that unit's control state
               +--> ...    +--> ...

Every unit gets the same pulse two cycles late, so a reset of any length is as exact as an undelayed one. Until the
pulse has passed, the ports must transfer nothing: `is_running` is low from its first clock edge to then.
"""

from amaranth.hdl import ClockDomain, ResetSignal, Signal, Value

from bitfold.hardware.cells.fan_out import COPY_LOADS
from bitfold.hardware.circuit import Circuit
from bitfold.hardware.control_mapper import ControlMapper, UnitCircuit


class ResetTree:
    """`circuit` is the one whose clock domain has the undelayed reset, and `clock` is that domain's clock."""

    def __init__(self, circuit: Circuit, clock: Value) -> None:
        self._circuit, self._clock = circuit, clock
        self._root, self._root_loads = circuit.delay_in_flip_flops(ResetSignal()), 1
        self.is_running = Signal(name="is_running")
        circuit.load(self.is_running, ~self._root)

    def create_circuit(self, mapper: ControlMapper) -> Circuit:
        """Return an empty circuit, with a clock domain and a reset register of its own."""
        if self._root_loads == COPY_LOADS:
            self._root, self._root_loads = self._circuit.delay_in_flip_flops(ResetSignal()), 0
        self._root_loads += 1
        circuit = UnitCircuit(self._circuit.cells, self._circuit.family, mapper)
        circuit.module.domains.sync = domain = ClockDomain(local=True)
        circuit.drive(domain.clk, self._clock)
        circuit.drive(domain.rst, circuit.delay_in_flip_flops(self._root))
        circuit.reset = domain.rst
        return circuit
