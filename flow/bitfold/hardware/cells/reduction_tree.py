"""Pipelined binary trees of word-level operations."""

from collections.abc import Callable, Sequence
from itertools import batched

from amaranth.hdl import Const, Value

from bitfold.hardware.circuit import Circuit


def count_tree_levels(leaf_count: int) -> int:
    return (leaf_count - 1).bit_length()


def build_reduction_tree(circuit: Circuit, values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Combine `values` pairwise, with a register after each of the `count_tree_levels` levels."""
    while len(values) > 1:
        values = [circuit.delay(combine(*pair) if pair[1:] else pair[0]) for pair in batched(values, 2, strict=False)]
    return values[0]


def build_sum_tree(circuit: Circuit, terms: Sequence[Value], bits: int, cycles: int) -> Value:
    """Return the sum of `terms` modulo 2**bits after `cycles`, which must be at least the tree's levels."""
    terms = terms or [Const(0, bits)]
    total = build_reduction_tree(circuit, [term[:bits] for term in terms], lambda a, b: (a + b)[:bits])
    if len(terms) == 1 and isinstance(terms[0], Const):
        return Const(terms[0].value, bits)
    return circuit.delay((total | Const(0, bits)), cycles - count_tree_levels(len(terms)))


def list_partial_products(value: Value, factor: Value | int) -> list[Value]:
    """Return terms whose sum is `value * factor`, so that synthesis spends no DSP on operands of a few bits."""
    if isinstance(factor, Const):
        factor = factor.value
    if isinstance(factor, int):
        return [value.shift_left(bit) for bit in range(factor.bit_length()) if factor >> bit & 1]
    return [(value & bit.replicate(len(value))).shift_left(index) for index, bit in enumerate(factor)]
