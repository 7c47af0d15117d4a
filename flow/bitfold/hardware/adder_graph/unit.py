"""The units that are built from adder graphs: an unrolled layer, and a requantizer with one channel per lane."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import inf
from typing import ClassVar, NamedTuple, override

import numpy as np
from amaranth.hdl import Cat, Signal

from bitfold.common.resources import Resources
from bitfold.dataflow.arrays import convolve
from bitfold.dataflow.graph import Conv, Threshold
from bitfold.hardware.adder_graph.chains import MAX_CHAIN_LENGTH
from bitfold.hardware.adder_graph.graph import AdderGraph, Sum, Term, join_graphs, scale_sum
from bitfold.hardware.adder_graph.netlist import InputFormat, Netlist, Output, map_adder_graph
from bitfold.hardware.adder_graph.subexpressions import build_adder_graph
from bitfold.hardware.adder_graph.verilog import format_netlist
from bitfold.hardware.cells.clip import build_dense_clip, count_dense_clip_luts
from bitfold.hardware.cells.rom import Rom, to_bits
from bitfold.hardware.circuit import Circuit
from bitfold.hardware.datapath import Datapath, Kind, Node, Vectors
from bitfold.hardware.matrix.fused_conv import FusedConv
from bitfold.hardware.matrix.products import add_rom_read
from bitfold.hardware.matrix.regions import add_region_address
from bitfold.hardware.matrix.shift_add import list_signed_digits
from bitfold.hardware.matrix.unit import MatrixVectorUnit
from bitfold.hardware.stream import Stream
from bitfold.hardware.unit import Pipeline
from bitfold.hardware.units.requantize import LinearRequantization, fit_linear_requantization

# A vector's latency is all pipeline, so its graph gives up a few percent of area to be as shallow as one that shares
# nothing. These are the values of `max_growth` that are tried. A map's latency is mostly the rows of its windows.
VECTOR_LOAD_GROWTHS = (1.5, 1.1)


@lru_cache(maxsize=256)
def build_layer_graph(conv: Conv, top_code: int, max_growth: float) -> AdderGraph:
    groups = np.split(conv.weights.reshape(len(conv.weights), -1).astype(np.int64), conv.groups)
    return join_graphs([build_adder_graph(weights, top_code, max_growth) for weights in groups])


def _count_signed_bits(low: int, high: int) -> int:
    return max(high, ~low, 0).bit_length() + 1


def _create_clipped_output(terms: Sum, offset: int, bounds: Sequence[int], shift: int) -> Output:
    """Return `(terms + offset) >> shift` in two's complement. `bounds` are the extremes before the shift."""
    return Output(terms, offset, max(_count_signed_bits(min(bounds), max(bounds)), shift + 1), shift)


def _add_netlist(path: Datapath, netlist: Netlist, payload: Node, bias: Node | None = None) -> Node:
    """Return the netlist's outputs. The bias enters later than the payload, so it is not an operand of their node."""
    widths = [len(row) for row in netlist.outputs]
    bias_vectors: list[Vectors] = [[]]

    def record_bias(_: Circuit, vectors: Vectors) -> Vectors:
        bias_vectors[0] = vectors
        return []

    def build_sums(circuit: Circuit, vectors: Vectors) -> Vectors:
        sums, ends = Signal(sum(widths), name="sums"), np.cumsum(widths).tolist()
        name, verilog = format_netlist(netlist, circuit.cells, circuit.is_ultrascale)
        circuit.instantiate(name, verilog, clocked=True, i_x=Cat(*vectors, *bias_vectors[0]), o_y=sums)
        return [sums[end - width : end] for end, width in zip(ends, widths, strict=True)]

    if bias:
        assert bias.cycle == netlist.bias_cycle
        path.add_operation(record_bias, bias, widths=[])
    return path.add_operation(build_sums, payload, widths=widths, latency=netlist.latency, cost=netlist.cost)


def _add_clip(path: Datapath, levels: Node, top_code: int) -> Node:
    """Return each of `levels`, which are signed, clipped to the range from 0 to `top_code`."""
    bits = top_code.bit_length()

    def build_codes(circuit: Circuit, vectors: Vectors) -> Vectors:
        return [circuit.delay_in_flip_flops(build_dense_clip(circuit, level, top_code)) for level in vectors]

    luts = sum(count_dense_clip_luts(width, top_code) for width in levels.widths)
    cost = Resources(luts, flip_flops=bits * len(levels.widths))
    return path.add_operation(build_codes, levels, widths=[bits] * len(levels.widths), latency=1, cost=cost)


class _Description(NamedTuple):
    graph: AdderGraph
    path: Datapath
    codes: Node
    valid: Node


@dataclass(frozen=True, eq=False)
class _GraphPipeline(Pipeline):
    """Takes its latency, its cost and its circuit from `_description`."""

    @cached_property
    @abstractmethod
    def _description(self) -> _Description: ...

    @property
    def latency(self) -> int:
        return self._description.codes.cycle

    @cached_property
    def cost(self) -> Resources:
        return self._description.path.cost

    def build_datapath(self, circuit: Circuit, result: Stream, source: Stream) -> None:
        _, path, codes, valid = self._description
        values = path.elaborate(circuit, [source.payload], [source.valid])
        circuit.drive(result.payload, Cat(values[codes]))
        circuit.drive(result.valid, values[valid][0])


@dataclass(frozen=True, eq=False)
class _LayerSums:
    """Filter f's sum is `dot(weights[f], codes) * factors[f] + offsets[row region, column region, f]`."""

    conv: Conv
    factors: list[int]
    offsets: np.ndarray
    outputs: list[Output]  # without their terms, which depend on the graph


def can_merge_requantization(requantization: LinearRequantization) -> bool:
    """Return whether every slope is a shift, which an adder graph applies at no cost."""
    return bool((np.bitwise_count(abs(requantization.slopes)) <= 1).all())


@dataclass(frozen=True, eq=False, kw_only=True)
class AdderGraphUnit(_GraphPipeline, MatrixVectorUnit):
    """A matrix-vector unit with all filters and a whole window per cycle, whose weights are the wiring of its adders.

        source --> shared sums --> a compressor tree per filter --> (clip) --> result
                                      ^
        position counters --> ROM ----+  the bias, if padding makes it depend on the pixel's region

    `fused_conv.activation` may be wider than one bit, if `can_merge_requantization` holds for it.

    The other fields replace a port's conversion: the codes arrive XORed with `input_inversion`, and `output_offset` is
    added to the result's. `copy_count` units read the same source registers.
    """

    trades_dsps: ClassVar[bool] = False

    copy_count: int = 1
    input_inversion: int = 0
    output_offset: int = 0

    @property
    def _sums(self) -> _LayerSums:
        return _describe_sums(self.fused_conv.conv, self.fused_conv.activation, self.output_offset, self.result.bits)

    @property
    def _is_clipped(self) -> bool:
        return self.fused_conv.activation is not None and self.fused_conv.activation.levels.top_code > 1

    @property
    def meets_timing(self) -> bool:
        return max(output.bits for output in self._sums.outputs) <= MAX_CHAIN_LENGTH

    @override
    def compute_codes(self, codes: np.ndarray) -> np.ndarray:
        """Return the layer's codes, from the matrix that the graph's sums expand to and the offsets of its outputs."""
        fused_conv, conv, sums = self.fused_conv, self.fused_conv.conv, self._sums
        weights = np.zeros((self.pe, self.simd), np.int64)
        for filter_weights, form in zip(weights, self._description.graph.output_forms, strict=True):
            filter_weights[np.array([*form], int) % self.simd] = [*form.values()]
        dots = convolve(codes - fused_conv.padding_code, weights.reshape(conv.weights.shape), conv.window, conv.groups)
        factors, (rows, columns) = np.array(sums.factors), fused_conv.regions
        offsets = sums.offsets + fused_conv.padding_code * weights.sum(1) * factors
        bits, low_bits = np.array([(output.bits, output.low_bit) for output in sums.outputs]).T
        results = np.empty(dots.shape, np.min_scalar_type(-(2**self.result.bits)))
        for row, region in enumerate(rows):  # a whole map of 64-bit sums would take gigabytes
            totals = (dots[:, row] * factors + offsets[region, columns]) % 2**bits
            if self._is_clipped:
                results[:, row] = ((totals >> low_bits) * (totals < 2 ** (bits - 1))).clip(max=self._top_code)
            else:
                results[:, row] = ((totals >> low_bits) - self.output_offset) % 2**self.result.bits
        return results

    @property
    def _top_code(self) -> int:
        return self.fused_conv.output.levels.top_code

    @cached_property
    def _description(self) -> _Description:
        path = Datapath()
        payload, valid = path.add_input([self.source.width]), path.add_input([1], Kind.CONTROL)
        bias = self._add_region_bias(path, valid) if any(output.bias_bits for output in self._sums.outputs) else None
        top_code = max(1, self.fused_conv.input_levels.top_code)
        inputs = InputFormat(top_code, self.input_inversion)
        graph, netlist = _map_layer(self._sums, inputs, bias.cycle if bias else 0)
        codes = _add_netlist(path, netlist.limit_fan_out(self.copy_count), payload, bias)
        if self._is_clipped:
            codes = _add_clip(path, codes, self._top_code)
        return _Description(graph, path, codes, path.delay_until(valid, codes.cycle))

    def _add_region_bias(self, path: Datapath, valid: Node) -> Node:
        """Return what each filter's offset in the pixel's region exceeds its smallest offset by."""
        offsets, widths = self._sums.offsets, [output.bias_bits for output in self._sums.outputs]
        rows, columns = self.fused_conv.regions
        columns = columns if self.columns is None else columns[self.columns]
        address = add_region_address(path, valid, rows, columns, (*offsets.shape[:2], 1))
        biases = (offsets - offsets.min((0, 1))).reshape(-1, self.pe)
        table = np.hstack([to_bits(bias, bits) for bias, bits in zip(biases.T, widths, strict=True) if bits])
        return add_rom_read(path, Rom(len(table), sum(widths), self.cost_weights), lambda: table, address)


@lru_cache(maxsize=256)
def _describe_sums(conv: Conv, activation: Threshold | None, output_offset: int, result_bits: int) -> _LayerSums:
    requantization = None
    if activation and activation.levels.top_code > 1:
        activation, requantization = None, fit_linear_requantization(activation)
    fused_conv = FusedConv(conv, activation)
    factors, offsets = np.full(len(conv.weights), 2**fused_conv.shift), fused_conv.offsets + output_offset
    if requantization:
        factors, offsets = factors * requantization.slopes, offsets * requantization.slopes + requantization.intercepts
    outputs, products = [], conv.weights.reshape(len(factors), -1) * factors[:, None] * fused_conv.input_levels.top_code
    for row, low, high in zip(products, offsets.min((0, 1)).tolist(), offsets.max((0, 1)).tolist(), strict=True):
        if requantization:
            bounds = low + int(row.clip(max=0).sum()), high + int(row.clip(min=0).sum())
            output = _create_clipped_output((), low, bounds, requantization.shift)
        else:
            output = (
                Output((), low, fused_conv.bits, fused_conv.bits - 1) if activation else Output((), low, result_bits)
            )
        outputs.append(output._replace(bias_bits=(high - low).bit_length()))
    return _LayerSums(conv, factors.tolist(), offsets, outputs)


def _multiply_sum(terms: Sum, factor: int) -> Sum:
    return [term for sign, shift in list_signed_digits(factor) for term in scale_sum(terms, shift, sign)]


@lru_cache(maxsize=256)
def _map_layer(sums: _LayerSums, inputs: InputFormat, bias_cycle: int) -> tuple[AdderGraph, Netlist]:
    def map_graph(max_growth: float) -> tuple[AdderGraph, Netlist]:
        graph = build_layer_graph(sums.conv, inputs.top_code, max_growth)
        terms = map(_multiply_sum, graph.outputs, sums.factors, strict=True)
        outputs = [output._replace(terms=x) for output, x in zip(sums.outputs, terms, strict=True)]
        return graph, map_adder_graph(graph, outputs, inputs, bias_cycle)

    if sums.conv.output.pixels > 1:
        return map_graph(inf)
    candidates, min_cycles = [], map_graph(0)[1].output_cycle
    for max_growth in VECTOR_LOAD_GROWTHS:
        candidates.append(map_graph(max_growth))
        if candidates[-1][1].output_cycle <= min_cycles:
            break
    return min(candidates, key=lambda candidate: candidate[1].latency)


@dataclass(frozen=True, eq=False)
class ConstantRequantize(_GraphPipeline):
    """Applies `node` to whole pixels. Each lane then has one slope, and adds a shifted code for each of its digits."""

    node: Threshold

    @cached_property
    def requantization(self) -> LinearRequantization:
        return _fit_requantization(self.node)

    def compute_codes(self, codes: np.ndarray) -> np.ndarray:
        return self.requantization.compute_codes(codes, self.node.levels.top_code)

    @property
    def meets_timing(self) -> bool:
        return max(output.bits for output in _list_requantizer_outputs(self.node, self._top_code)) <= MAX_CHAIN_LENGTH

    @property
    def _top_code(self) -> int:
        return self.source.tensor.levels.top_code

    @cached_property
    def _description(self) -> _Description:
        return _describe_requantizer(self.node, self._top_code, self.source.width)


@lru_cache(maxsize=256)
def _list_requantizer_outputs(node: Threshold, top_code: int) -> list[Output]:
    """`top_code` is the input's."""
    slopes, intercepts, shift = _fit_requantization(node)
    return [
        _create_clipped_output(
            _multiply_sum([Term(lane, 0, 1)], slope), offset, [offset, offset + slope * top_code], shift
        )
        for lane, (slope, offset) in enumerate(zip(slopes.tolist(), intercepts.tolist(), strict=True))
    ]


@lru_cache(maxsize=256)  # the search creates an equal unit for each pixel of a beat, and for each set of cost weights
def _describe_requantizer(node: Threshold, top_code: int, source_width: int) -> _Description:
    path, outputs = Datapath(), _list_requantizer_outputs(node, top_code)
    payload, valid = path.add_input([source_width]), path.add_input([1], Kind.CONTROL)
    graph = AdderGraph(len(outputs), (), [output.terms for output in outputs])
    netlist = map_adder_graph(graph, outputs, InputFormat(top_code))
    codes = _add_clip(path, _add_netlist(path, netlist.limit_fan_out(), payload), node.levels.top_code)
    return _Description(graph, path, codes, path.delay_until(valid, codes.cycle))


def _fit_requantization(node: Threshold) -> LinearRequantization:
    requantization = fit_linear_requantization(node)
    assert requantization, f"The thresholds of '{node.name}' are not uniform."
    return requantization
