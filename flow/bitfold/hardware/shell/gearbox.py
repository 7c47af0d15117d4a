"""Repacks each frame's bytes into beats of another width.

Both widths are multiples of one granule. Source beats shift into a register from the top, and a shifter reads the
oldest unread granules:

    source --> [ unread granules, the newest first | `free` granules ]
                                        result <--'

Every condition on `free` is a register, computed for the next cycle, which keeps the handshakes two LUTs deep.
"""

from collections.abc import Callable
from itertools import batched
from math import gcd
from typing import NamedTuple

from amaranth.hdl import Cat, Const, Mux, Signal, Value

from bitfold.hardware.cells.fan_out import COPY_LOADS, DIRECT_LOADS, split_range
from bitfold.hardware.circuit import Circuit
from bitfold.hardware.stream import Stream, is_handshake


class FramedStream(NamedTuple):
    stream: Stream
    frame_beats: int


def build_gearbox(circuit: Circuit, source: FramedStream, result: FramedStream, in_reset: Value) -> Value:
    """Return whether the result's beat is the last of its frame. The narrower side can transfer in every cycle.

    A frame starts a new beat on both sides. Source bytes beyond the result's frame are dropped, and result bytes
    beyond the source's frame are zero. Either excess must be less than one beat of its own side. `in_reset` is the
    reset of `circuit`, which replicated registers lack.
    """
    source_bits, result_bits = len(source.stream.payload), len(result.stream.payload)
    granule_bits = gcd(source_bits, result_bits)
    source_granules, result_granules = source_bits // granule_bits, result_bits // granule_bits
    push = circuit.add_wire(is_handshake(source.stream), "push")
    pop = circuit.add_wire(is_handshake(result.stream), "pop")
    [source_beat] = circuit.build_loop_counters(push, source.frame_beats)
    [result_beat] = circuit.build_loop_counters(pop, result.frame_beats)

    capacity = source_granules + result_granules - 1
    free = Signal(range(capacity + 1), init=capacity, name="free")

    def select_next(function: Callable[[Value, int], Value]) -> Value:
        """Return `function(a, b)`, where `a + b` is the next `free`. The late handshakes only select among results."""
        with_push, without_push = (
            Mux(
                pop,
                Mux(result_beat.last, function(Const(0), capacity - k), function(free, result_granules - k)),
                function(free, -k),
            )
            for k in (source_granules, 0)
        )
        return Mux(push, with_push, without_push)

    def will_hold(granule_count: int) -> Value:
        return select_next(lambda base, offset: _is_at_most(base, capacity - granule_count - offset))

    is_frame_complete = Signal(name="is_frame_complete")  # the frame's last source beat has been pushed
    will_be_complete = source_beat.wraps | is_frame_complete & ~result_beat.wraps
    next_free = circuit.add_wire(select_next(lambda base, offset: (base + offset)[: len(free)]), "next_free")
    will_be_valid = circuit.add_wire(will_be_complete | will_hold(result_granules), "will_be_valid")
    circuit.load(is_frame_complete, will_be_complete)
    circuit.load(free, next_free)
    circuit.load(result.stream.valid, will_be_valid)
    has_second_beat = circuit.delay(will_be_complete | will_hold(2 * result_granules), reset=True)
    will_be_empty = result.stream.ready & (result_beat.last | ~has_second_beat)
    circuit.drive(source.stream.ready, ~result.stream.valid | will_be_empty)

    storage = Signal(capacity * granule_bits, reset_less=True, name="storage")
    shifted = circuit.add_wire(Cat(storage[source_bits:], source.stream.payload), "shifted")
    parts = split_range(len(storage), COPY_LOADS)
    valid_copies = _replicate_if_needed(circuit, result.stream.valid, will_be_valid & ~in_reset, len(parts))
    for part, valid in zip(parts, valid_copies, strict=True):
        circuit.load(storage[part], shifted[part], source.stream.valid & (~valid | will_be_empty))

    # A barrel shifter by `free` granules. Each stage takes two bits, the largest step first, and one LUT per bit.
    oldest: Value = storage
    index_bits = (source_granules - 1).bit_length()
    for low in reversed(range(0, index_bits, 2)):
        digit, step = slice(low, min(low + 2, index_bits)), granule_bits << low
        width = result_bits + step - granule_bits
        words = [oldest[k * step :][:width] for k in range(2 ** len(free[digit]))]
        parts = split_range(width, DIRECT_LOADS)
        copies = _replicate_if_needed(circuit, free[digit], next_free[digit], len(parts))
        selected = (_select_word([x[part] for x in words], copy) for part, copy in zip(parts, copies, strict=True))
        oldest = circuit.add_wire(Cat(selected), "shifted_down")
    tail_granules = source.frame_beats * source_granules - (result.frame_beats - 1) * result_granules
    if tail_granules < result_granules:
        oldest = Mux(result_beat.last, storage[-tail_granules * granule_bits :], oldest)
    circuit.drive(result.stream.payload, oldest)
    return result_beat.last


def _is_at_most(value: Value, limit: int) -> Value:
    """Compare bit by bit, so that synthesis uses no carry chain, and lint sees no constant comparison."""
    if limit < 0 or limit >= 2 ** len(value) - 1:
        return Const(limit >= 0, 1)
    result: Value = Const(1)
    for index in range(len(value)):
        result = ~value[index] | result if limit >> index & 1 else ~value[index] & result
    return result


def _replicate_if_needed(circuit: Circuit, register: Value, next_value: Value, copy_count: int) -> list[Value]:
    return circuit.replicate_register(next_value, copy_count) if copy_count > 1 else [register]


def _select_word(inputs: list[Value], index: Value) -> Value:
    """Return `inputs[index]` from two-way multiplexers, which map better than a shift or a case statement."""
    for bit in index:
        inputs = [Mux(bit, high, low) for low, high in batched(inputs, 2, strict=True)]
    return inputs[0]
