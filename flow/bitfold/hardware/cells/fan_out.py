"""Circuits that keep the fan-out of enables, selects and addresses below `MAX_FAN_OUT` at any width.

Control never depends on data, so it can run ahead. A stream's payload follows its handshake by `Stream.lag` cycles,
and a control signal uses those cycles to pass through a tree of registers:

    control --> register --+--> copy --> at most COPY_LOADS pins of the datapath
                           +--> copy --> ...

The datapath then does what it would do without a lag, `lag` cycles later. So a register with no enable can be added
anywhere in it: that only adds 1 to the lag, and costs no throughput even in a unit that stalls.
"""

from collections.abc import Sequence
from functools import cache
from itertools import batched

from amaranth.hdl import Cat, Const, Mux, Value

from bitfold.common.resources import Resources
from bitfold.hardware.cells.logic import Logic, create_input
from bitfold.hardware.cells.lut_cells import LutCell
from bitfold.hardware.circuit import MAX_FAN_OUT, Circuit
from bitfold.hardware.cost import ceil_div
from bitfold.hardware.stream import Stream, is_handshake

DIRECT_LOADS = MAX_FAN_OUT // 2  # on a signal without copies, which also drives its own control logic
COPY_LOADS = 216  # on one copy: the largest multiple of a block RAM's 72 bits
LUT_MUX_INPUTS = 4
MUX_SELECT_BITS = 4  # per register stage: two levels of LUTs select among 16 inputs


def count_distribution_cycles(load_count: float) -> int:
    """Return the register stages that a signal needs to reach `load_count` pins, if each copy is only half used."""
    return 0 if load_count <= DIRECT_LOADS else 1 + count_distribution_cycles(2 * load_count / COPY_LOADS)


def count_copies(load_count: float) -> int:
    """Estimate the registers that `distribute_signal` needs for each bit."""
    return int(load_count // COPY_LOADS) + 1 if load_count > DIRECT_LOADS else 0


def distribute_signal(circuit: Circuit, value: Value, load_counts: Sequence[int], cycles: int) -> list[Value]:
    """Return `value`, `cycles` later, for each consumer. Consumer k connects `load_counts[k]` pins to each bit."""
    if not cycles or not load_counts or isinstance(value, Const):
        return [value] * len(load_counts)
    copy_indices, copy_count, copy_loads = [], 0, COPY_LOADS + 1
    for load_count in load_counts:
        if copy_loads + load_count > COPY_LOADS:
            copy_count, copy_loads = copy_count + 1, 0
        copy_loads += load_count
        copy_indices.append(copy_count - 1)
    copies = [circuit.delay_in_flip_flops(x) for x in distribute_signal(circuit, value, [1] * copy_count, cycles - 1)]
    return [copies[index] for index in copy_indices]


def split_range(count: int, size: int) -> list[slice]:
    """Return consecutive slices of at most `size` that cover `range(count)`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _split_with_control(circuit: Circuit, width: int, control: Value, lag: int) -> list[tuple[slice, Value]]:
    """Return ranges of a word of `width` bits, each with its copy of `control`."""
    parts = split_range(width, COPY_LOADS)
    copies = distribute_signal(circuit, control, [part.stop - part.start for part in parts], lag)
    return list(zip(parts, copies, strict=True))


def build_enabled_register(circuit: Circuit, value: Value, enable: Value, lag: int) -> Value:
    """Return a register that loads `value`, which lags `enable` by `lag` cycles."""
    value = circuit.add_wire(value, "next")
    parts = _split_with_control(circuit, len(value), enable, lag)
    return circuit.add_wire(Cat(circuit.delay(value[part], enable=copy) for part, copy in parts), "held")


def build_masked_register(circuit: Circuit, value: Value, constant: Const, is_masked: Value, lag: int) -> Value:
    """Return `constant if is_masked else value`, registered. The flip-flops' set and reset pins do it without LUTs."""
    parts = _split_with_control(circuit, len(value), is_masked, lag)
    registers = (circuit.delay(Mux(copy, constant[part], value[part])) for part, copy in parts)
    return circuit.add_wire(Cat(registers), "masked")


def count_mux_cycles(input_count: int) -> int:
    return ceil_div((input_count - 1).bit_length(), MUX_SELECT_BITS)


def count_mux_loads(input_count: int, width: int) -> int:
    """Return the LUTs in a multiplexer's first level, which are the most that a select bit drives."""
    return (input_count + LUT_MUX_INPUTS - 2) // LUT_MUX_INPUTS * width


@cache
def estimate_mux(input_count: int, width: int) -> Resources:
    """Estimate `build_mux`."""
    luts, flip_flops = 0, 0
    while input_count > 1:
        select_bits = min(MUX_SELECT_BITS, (input_count - 1).bit_length())
        flip_flops += select_bits * count_copies(count_mux_loads(input_count, width))
        for _ in range(MUX_SELECT_BITS // 2):
            luts += count_mux_loads(input_count, width)
            input_count = ceil_div(input_count, LUT_MUX_INPUTS)
        flip_flops += input_count * width
    return Resources(luts, flip_flops=flip_flops)


def build_mux(circuit: Circuit, inputs: Sequence[Value], index: Value, lag: int) -> Value:
    """Return `inputs[index]` after `count_mux_cycles`. The inputs have one width, and lag `index` by `lag` cycles."""
    if len(inputs) == 1:
        return inputs[0]
    groups = list(batched(inputs, 2**MUX_SELECT_BITS, strict=False))
    parts = split_range(len(inputs[0]), COPY_LOADS // count_mux_loads(len(groups[0]), 1))
    load_counts = [count_mux_loads(len(group), part.stop - part.start) for group in groups for part in parts]
    selects = iter(distribute_signal(circuit, index[: (len(groups[0]) - 1).bit_length()], load_counts, lag))
    selected = [
        Cat(circuit.delay(_select_input(circuit, [x[part] for x in group], next(selects))) for part in parts)
        for group in groups
    ]
    return build_mux(circuit, [circuit.add_wire(x, "selected") for x in selected], index[MUX_SELECT_BITS:], lag + 1)


def _select_input(circuit: Circuit, inputs: list[Value], index: Value) -> Value:
    """Return `inputs[index]` from LUTs of four inputs each. Synthesis would take a quarter more, in more levels."""
    if len(inputs) == 1:
        return inputs[0]
    selected: list[Value] = []
    for group in batched(inputs, LUT_MUX_INPUTS, strict=False):
        selects = [bit.replicate(len(group[0])) for bit in index[: (len(group) - 1).bit_length()]]
        selected += _create_mux_cell(len(group)).instantiate(circuit, *selects, *group) if selects else group
    return _select_input(circuit, selected, index[2:])


@cache
def _create_mux_cell(input_count: int) -> LutCell:
    select_names = [f"select{bit}" for bit in range((input_count - 1).bit_length())]
    names = [f"x{index}" for index in range(input_count)]
    terms: list[Logic] = [create_input(name) for name in names]
    for select in map(create_input, select_names):
        pairs = batched(terms, 2, strict=False)
        terms = [~select & pair[0] | select & pair[1] if pair[1:] else pair[0] for pair in pairs]
    return LutCell(f"bitfold_mux_{input_count}", (*select_names, *names), ({"selected": terms[0]},), ("selected",))


def delay_payload(circuit: Circuit, stream: Stream, lag: int) -> Value:
    """Return the payload of `stream`, `lag` cycles after its handshake. `lag` must be at least `stream.lag`."""
    return circuit.delay_in_flip_flops(stream.payload, lag - stream.lag)


def join_streams(circuit: Circuit, result: Stream, sources: Sequence[Stream], min_lag: int = 0) -> list[Value]:
    """Transfer one beat of each source with each beat of `result`. Set `result.lag`, and return the payloads at it."""
    circuit.drive_control(result.valid, Cat(source.valid for source in sources).all())
    for source in sources:
        circuit.drive_control(source.ready, is_handshake(result) if len(sources) > 1 else result.ready)
    result.lag = max(min_lag, *(source.lag for source in sources))
    return [delay_payload(circuit, source, result.lag) for source in sources]


def align_stream(circuit: Circuit, stream: Stream, lag: int = 0) -> Stream:
    """Return the beats of a stream without backpressure, with `valid` or the payload delayed to give exactly `lag`."""
    valid = circuit.delay(stream.valid, max(0, stream.lag - lag), reset=True)
    return Stream(delay_payload(circuit, stream, max(lag, stream.lag)), valid, stream.ready, lag)
