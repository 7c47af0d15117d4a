"""Maps an adder graph to pipelined carry chains, bit by bit, and counts their resources exactly.

Every node is an unsigned word plus a constant, which only the outputs add. A negative term is the word's inverted bits,
and a word is as wide as its largest value, so no bit is a sign extension.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

from bitfold.common.resources import Resources
from bitfold.hardware.adder_graph.chains import ONE, STRATEGIES, ZERO, Bit, Chain, Heap, Tree, TreePlanner
from bitfold.hardware.adder_graph.graph import AdderGraph, Sum, bound_form
from bitfold.hardware.cost import ceil_div
from bitfold.hardware.datapath import MAX_LOADS

FIRST_INPUT_NET = 2  # after the constants
PINS_PER_READ = 2  # its own position's LUT, and either a bypass input or the LUT that computes its carry


class InputFormat(NamedTuple):
    """Codes from 0 to `top_code`, which arrive XORed with `inversion`."""

    top_code: int
    inversion: int = 0

    @property
    def bits(self) -> int:
        return max(1, self.top_code.bit_length())


class Output(NamedTuple):
    """The bits from `low_bit` of `(terms + offset + bias) % 2**bits`. The bias is a further input of `bias_bits`."""

    terms: Sum
    offset: int
    bits: int
    low_bit: int = 0
    bias_bits: int = 0


class _Word(NamedTuple):
    """A node's value is `bits`, as an unsigned number, plus `offset`."""

    bits: Sequence[Bit]
    offset: int
    cycle: int


@dataclass(frozen=True, eq=False)
class Netlist:
    """The nets from `FIRST_INPUT_NET` are the inputs' bits, then the biases' bits, and then the chains' outputs.

    Cycles count from the first chains. The inputs arrive `input_delay` cycles earlier, and the biases in `bias_cycle`.
    """

    chains: Sequence[Chain]
    outputs: Sequence[Sequence[Bit]]
    output_cycle: int
    input_bits: int
    bias_bits: int
    bias_cycle: int
    input_delay: int = 0

    @cached_property
    def reads(self) -> Counter[tuple[int, int]]:
        """The readers of each (net, cycle), other than registers."""
        reads = Counter((bit >> 1, self.output_cycle) for row in self.outputs for bit in row if bit > ONE)
        for chain in self.chains:
            reads.update((net, chain.cycle) for net in chain.input_nets)
            # Beside a constant, a bit may itself be the carry, and then also reaches the next position's pins.
            reads.update((bit >> 1, chain.cycle) for bits in chain.bits if ONE in bits for bit in bits if bit > ONE)
        return reads

    def limit_fan_out(self, copy_count: int = 1) -> Netlist:
        """Return this netlist, behind copies of its inputs if `copy_count` netlists would load those too much."""
        return self._delayed if self._max_input_loads * copy_count > MAX_LOADS else self

    @cached_property
    def _max_input_loads(self) -> int:
        nets = range(FIRST_INPUT_NET, FIRST_INPUT_NET + self.input_bits)
        return max(PINS_PER_READ * self.reads[net, 0] + self.registers.get((net, 1), 0) for net in nets)

    @cached_property
    def _delayed(self) -> Netlist:
        return replace(self, input_delay=1)

    @property
    def latency(self) -> int:
        return self.input_delay + self.output_cycle

    @cached_property
    def registers(self) -> dict[tuple[int, int], int]:
        """The number of copies of each net in each cycle, from the one after its driver's to its last reader's."""
        driver_cycles = [0] * FIRST_INPUT_NET + [-self.input_delay] * self.input_bits
        driver_cycles += [self.bias_cycle - self.input_delay] * self.bias_bits
        cycles = dict(enumerate(driver_cycles))
        for chain in self.chains:
            cycles |= dict.fromkeys(range(chain.first_net, chain.first_net + chain.circuit.output_count), chain.cycle)
        registers: dict[tuple[int, int], int] = {}
        for net, last_cycle in dict(sorted(self.reads)).items():
            for cycle in range(last_cycle, cycles[net], -1):
                # Equal outputs get a register each, since the next unit may load each one fully.
                read_count = self.reads[net, cycle]
                load_count = PINS_PER_READ * read_count + registers.get((net, cycle + 1), 0)
                registers[net, cycle] = read_count if cycle == self.output_cycle else ceil_div(load_count, MAX_LOADS)
        return registers

    @cached_property
    def cost(self) -> Resources:
        cost = Resources(flip_flops=sum(self.registers.values()))
        for chain in self.chains:
            circuit, length = chain.circuit, len(chain.bits)
            # A position without logic passes a constant or a true bit to the carry chain.
            carry_counts = [0, *(step.carry_count for step in circuit.steps)]
            lut_count = len(circuit.splits) + sum(
                bool(carry_count or addend or len(bits) > 1 or (bits and bits[0] & 1))
                for bits, addend, carry_count in zip(chain.bits, chain.addends, carry_counts, strict=False)
            )
            if circuit.is_full_adder:
                cost.luts += 1
            else:
                cost.luts += lut_count
                cost.route_throughs += circuit.lut_count - lut_count
                cost.carry_taps += circuit.lut_count - length - len(circuit.splits)
                cost.carry_bits += 4 * ceil_div(length, 4)
        return cost


def map_adder_graph(graph: AdderGraph, outputs: Sequence[Output], inputs: InputFormat, bias_cycle: int = 0) -> Netlist:
    """Return the netlist of `outputs`, which read the nodes of `graph`, in the fewest cycles found."""
    nets = count(FIRST_INPUT_NET)
    words = [
        _Word([2 * next(nets) + (inputs.inversion >> k & 1) for k in range(inputs.bits)], 0, 0)
        for _ in range(graph.input_count)
    ]
    biases = [[2 * next(nets) for _ in range(output.bias_bits)] for output in outputs]
    chains, next_net = list[Chain](), next(nets)
    for terms, form in zip(graph.shared_sums, graph.node_forms[graph.input_count :], strict=True):
        arrivals, offset = _collect_bits(terms, words)
        width = (bound_form(form, inputs.top_code)[1] - offset).bit_length()
        tree = _plan_earliest_tree(_arrange_heaps(arrivals, width), next_net, 0, allows_inverted=True)
        words.append(_Word(tree.row, offset, tree.cycle))
        chains += tree.chains
        next_net = tree.next_net

    heaps = []
    for output, bias in zip(outputs, biases, strict=True):
        arrivals, offset = _collect_bits(output.terms, words)
        constant = (output.offset + offset) % 2**output.bits
        arrivals[min(arrivals, default=0)] += [(k, ONE) for k in range(output.bits) if constant >> k & 1]
        if bias:
            arrivals[bias_cycle] += enumerate(bias)
        heaps.append(_arrange_heaps(arrivals, output.bits))
    # The largest heaps nearly always set the latency. The others then have time for more efficient trees.
    order = sorted(range(len(heaps)), key=lambda index: -_estimate_load(heaps[index]))
    deadline = _plan_earliest_tree(heaps[order[0]], next_net, 1, allows_inverted=False).cycle
    rows: list[Sequence[Bit]] = [()] * len(outputs)
    for index in order:
        tree = _plan_earliest_tree(heaps[index], next_net, deadline, allows_inverted=False)
        chains += tree.chains
        rows[index], deadline, next_net = tree.row[outputs[index].low_bit :], max(deadline, tree.cycle), tree.next_net
    bit_counts = graph.input_count * inputs.bits, sum(map(len, biases))
    return Netlist(_remove_unused(chains, rows), rows, max(1, deadline), *bit_counts, bias_cycle)


type _Arrivals = dict[int, list[tuple[int, Bit]]]  # by cycle: each bit's column, and the bit


def _collect_bits(terms: Sum, words: Sequence[_Word]) -> tuple[_Arrivals, int]:
    """Return the bits of `terms`, and the constant that completes their sum: -x = ~x - 1 for each bit."""
    arrivals: _Arrivals = defaultdict(list)
    offset = 0
    for node, shift, sign in terms:
        word, is_negative = words[node], sign < 0
        bits = [(k, bit ^ is_negative) for k, bit in enumerate(word.bits, shift) if bit != ZERO]
        arrivals[word.cycle] += bits
        offset += (sign * word.offset << shift) - (sum(1 << k for k, _ in bits) if is_negative else 0)
    return arrivals, offset


def _arrange_heaps(arrivals: _Arrivals, width: int) -> dict[int, Heap]:
    heaps: dict[int, Heap] = {cycle: [[] for _ in range(width)] for cycle in arrivals}
    for cycle, bits in arrivals.items():
        for k, bit in bits:
            if k < width:
                heaps[cycle][k].append(bit)
    return heaps


def _estimate_load(heaps: dict[int, Heap]) -> int:
    return sum(max(map(len, heap)) * 3**cycle for cycle, heap in heaps.items())


def _plan_earliest_tree(heaps: dict[int, Heap], first_net: int, min_deadline: int, allows_inverted: bool) -> Tree:
    deadline = max(min_deadline, max(heaps) + 1)
    while True:
        for strategy in STRATEGIES:
            if tree := TreePlanner(heaps, first_net, deadline, strategy).plan_tree(allows_inverted):
                return tree
        deadline += 1


def _remove_unused(chains: Sequence[Chain], outputs: Sequence[Sequence[Bit]]) -> list[Chain]:
    """Drop the chains that no output depends on, such as those of the low bits before a shift."""
    used_nets, used_chains = {bit >> 1 for row in outputs for bit in row}, []
    for chain in reversed(chains):
        if not used_nets.isdisjoint(range(chain.first_net, chain.first_net + chain.circuit.output_count)):
            used_chains.append(chain)
            used_nets.update(chain.input_nets)
    return used_chains[::-1]
