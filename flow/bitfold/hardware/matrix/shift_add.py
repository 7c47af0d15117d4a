"""Multiplies numbers by constants and adds them, with one registered adder for each further signed digit."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from amaranth.hdl import Cat, Const, Signal

from bitfold.hardware.circuit import Circuit
from bitfold.hardware.cost import estimate_adder
from bitfold.hardware.datapath import Datapath, Kind, Node, Vectors


class _Term(NamedTuple):
    """The value `sign * (node << shift)`."""

    sign: int
    shift: int
    node: Node


def list_signed_digits(value: int) -> list[tuple[int, int]]:
    """Return the fewest (sign, shift) pairs whose `sign << shift` add up to `value`: its non-adjacent form."""
    digits, shift = [], 0
    while value:
        if value % 2:
            digits.append((sign := 2 - value % 4, shift))
            value -= sign
        value, shift = value // 2, shift + 1
    return digits


def add_weighted_sum(path: Datapath, operands: Sequence[tuple[int, Node]], bits: int) -> Node:
    """Return the sum of `factor * node` over `operands`, modulo 2**bits. Each node is one unsigned vector."""
    terms = [
        _Term(*digit, node) for factor, node in operands for digit in list_signed_digits(factor) if digit[1] < bits
    ]
    # A pair is negative only if both its terms are, so with a positive term first, the total is not negated.
    terms.sort(key=lambda term: -term.sign)
    if not terms or terms[0].sign < 0:
        terms.insert(0, _Term(1, 0, path.add_operation(lambda _: [Const(0, 1)], widths=[1], kind=Kind.CONSTANT)))
    while len(terms) > 1:
        pairs = batched(terms, 2, strict=False)
        terms = [_add_terms(path, *pair, bits=bits) if len(pair) == 2 else pair[0] for pair in pairs]
    [(_, shift, node)] = terms
    width = min(bits, shift + node.widths[0])
    return path.add_operation(
        lambda _, total: [Cat(Const(0, shift), total[0])[:width]], node, widths=[width], kind=node.kind
    )


def _add_terms(path: Datapath, first: _Term, second: _Term, *, bits: int) -> _Term:
    shift, is_difference = min(first.shift, second.shift), first.sign != second.sign
    sum_bits = 1 + max(term.shift + term.node.widths[0] for term in (first, second))
    width = (bits if is_difference else min(bits, sum_bits)) - shift  # a difference may be negative

    def build_sum(circuit: Circuit, a: Vectors, b: Vectors) -> Vectors:
        total, x, y = (
            Signal(width, name="scaled"),
            a[0].shift_left(first.shift - shift),
            b[0].shift_left(second.shift - shift),
        )
        circuit.drive(total, x - y if is_difference else x + y)
        return [circuit.delay_in_flip_flops(total)]

    total = path.add_operation(
        build_sum, first.node, second.node, widths=[width], latency=1, cost=estimate_adder(width)
    )
    return _Term(first.sign, shift, total)
