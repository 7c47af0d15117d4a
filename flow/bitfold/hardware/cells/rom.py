"""Constant tables, in LUTs or in block RAM, whichever is cheaper."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256

import numpy as np
from amaranth.hdl import Cat, Const, Signal, Value

from bitfold.common.resources import DEFAULT_COST_WEIGHTS, CostWeights, Resources
from bitfold.hardware.cells import block_ram
from bitfold.hardware.cells.fan_out import (
    COPY_LOADS,
    DIRECT_LOADS,
    build_mux,
    count_copies,
    count_distribution_cycles,
    count_mux_cycles,
    count_mux_loads,
    distribute_signal,
    estimate_mux,
    split_range,
)
from bitfold.hardware.cells.logic import format_cell_module, format_lut
from bitfold.hardware.circuit import MAX_REGISTER_BITS, Circuit
from bitfold.hardware.cost import ceil_div

PAGE_ROWS = 256  # the rows that two levels of LUTs look up
MAX_SHARED_DEPTH = 9  # up to this depth, one copy of the address drives the LUTs of all possible columns
MAX_MERGED_COLUMNS = 8  # equal columns that may share a register, each with all of its loads
ADDRESS_PINS_PER_BRAM18 = 2


def to_bits(values: np.ndarray, bits: int) -> np.ndarray:
    """Return the two's complement bits of `values` on a new last axis, the low bit first."""
    return np.stack([(values >> bit & 1).astype(np.uint8) for bit in range(bits)], -1)


def to_ints(rows: np.ndarray) -> list[int]:
    """Return each row of bits as one integer, with the first bit lowest."""
    return [int.from_bytes(row.tobytes(), "little") for row in np.packbits(rows, axis=1, bitorder="little")]


def get_cell_name(kind: str, table: np.ndarray) -> str:
    """Return a module name that is derived from the table's contents, so that equal tables share a module."""
    return f"bitfold_{kind}_{'x'.join(map(str, table.shape))}_{sha256(table.tobytes()).hexdigest()[:12]}"


def count_address_bits(depth: int) -> int:
    return max(1, (depth - 1).bit_length())


def format_array(table: np.ndarray, attribute: str = "", declared_depth: int | None = None) -> list[str]:
    """Return the Verilog lines that declare and initialize the array `words`."""
    depth, width = table.shape
    rows = [f"  words[{address}] = {width}'h{word:x};" for address, word in enumerate(to_ints(table))]
    # Yosys's time for one `initial` block grows with the square of its length.
    blocks = (["initial begin", *rows[start : start + 64], "end"] for start in range(0, depth, 64))
    declaration = f"{attribute}reg [{width - 1}:0] words [0:{(declared_depth or depth) - 1}];"
    return [declaration, *(line for block in blocks for line in block)]


def format_shared_luts(name: str, inputs: Sequence[str], tables: dict[str, int]) -> list[str]:
    """Return LUTs for functions of the same inputs. Equal functions share an output; up to two share a LUT."""
    drivers: dict[int, str] = {}
    lines = [
        f"assign {net} = {drivers[table]};" for net, table in tables.items() if drivers.setdefault(table, net) != net
    ]
    distinct, outputs_per_lut = [(net, table) for table, net in drivers.items()], 2 if len(inputs) <= 5 else 1
    starts = range(0, len(distinct), outputs_per_lut)
    return lines + [format_lut(f"{name}_{k}", inputs, dict(distinct[k : k + outputs_per_lut])) for k in starts]


@dataclass(frozen=True)
class _LutTable:
    """Pages of `PAGE_ROWS` rows, each cut into tiles that one copy of the address drives, and a page multiplexer."""

    depth: int
    width: int

    @property
    def _page_count(self) -> int:
        return ceil_div(self.depth, PAGE_ROWS)

    @cached_property
    def _tile_width(self) -> int:
        if self.depth <= MAX_SHARED_DEPTH:  # about 32 equal columns share a LUT output
            return 32 << self.depth
        return 384 if self.depth <= 32 else 192 // ceil_div(min(self.depth, PAGE_ROWS), 64)  # 192 LUTs

    def _count_luts(self, rows: int, width: int) -> int:
        """Up to 32 rows, a LUT yields two columns, and few rows allow few distinct columns."""
        return ceil_div(min(width, 2**rows - 2), 2) if self.depth <= 32 else width * ceil_div(rows, 64)

    def _count_tile_loads(self, width: int) -> int:
        # Shallow tiles have equal LUTs, which synthesis would merge if they had the same copy of the address.
        is_exclusive = self.depth <= MAX_SHARED_DEPTH and self.width > self._tile_width
        return COPY_LOADS if is_exclusive else self._count_luts(min(self.depth, PAGE_ROWS), width)

    @cached_property
    def load_count(self) -> int:
        tile_count, remainder = divmod(self.width, self._tile_width)
        page_loads = tile_count * self._count_tile_loads(self._tile_width) + self._count_tile_loads(remainder)
        return self._page_count * page_loads if self.depth > 1 else 0

    @cached_property
    def latency(self) -> int:
        return count_distribution_cycles(self.load_count) + 1 + count_mux_cycles(self._page_count)

    @cached_property
    def cost(self) -> Resources:
        if self.depth == 1:
            return Resources()
        tile_count, remainder = divmod(self.width, self._tile_width)
        luts: float = tile_count * self._count_luts(self.depth, self._tile_width)
        luts += self._count_luts(self.depth, remainder) + count_mux_loads(ceil_div(self.depth, 64), self.width)
        column_count = 2 ** min(self.depth, 32)
        registers = self.width if 2 * self.width > MAX_MERGED_COLUMNS * column_count else min(self.width, column_count)
        flip_flops = self._page_count * registers
        flip_flops += count_copies(self.load_count) * count_address_bits(min(self.depth, PAGE_ROWS))
        return Resources(luts, flip_flops=flip_flops) + estimate_mux(self._page_count, self.width)

    def build_read(self, circuit: Circuit, table: np.ndarray, address: Value) -> Value:
        lag, tiles = count_distribution_cycles(self.load_count), split_range(self.width, self._tile_width)
        load_counts = [self._count_tile_loads(tile.stop - tile.start) for tile in tiles] * self._page_count
        page_bits = count_address_bits(min(self.depth, PAGE_ROWS))
        copies, pages = iter(distribute_signal(circuit, address[:page_bits], load_counts, lag)), []
        for rows in split_range(self.depth, PAGE_ROWS):
            word = Cat(build_lookup(circuit, table[rows, tile], next(copies)) for tile in tiles)
            pages.append(_build_word_register(circuit, table[rows], circuit.add_wire(word, "page")))
        return build_mux(circuit, pages, address[page_bits:], lag + 1)


def _build_word_register(circuit: Circuit, table: np.ndarray, word: Value) -> Value:
    """Register a row of `table`. Synthesis merges the registers of equal columns, which adds up their fan-out."""
    column_counts = Counter(to_ints(table.T[table.any(0) & ~table.all(0)]))
    if max(column_counts.values(), default=0) > MAX_MERGED_COLUMNS:
        return circuit.delay_in_flip_flops(word)
    registers = []
    for part in split_range(len(word), MAX_REGISTER_BITS):
        # Synthesis removes a constant column's register only if it starts at that constant.
        [first_row] = to_ints(table[:1, part])
        registers.append(Signal(part.stop - part.start, init=first_row, reset_less=True, name="row"))
        circuit.load(registers[-1], word[part])
    return circuit.add_wire(Cat(registers), "word")


@dataclass(frozen=True)
class _BlockTable:
    """Banks of `bank_depth` rows side by side, so that they can share a block, followed by a bank multiplexer.

    The last `lut_width` columns are in LUTs.
    """

    depth: int
    width: int
    bank_depth: int
    lut_width: int = 0

    @property
    def _bank_count(self) -> int:
        return ceil_div(self.depth, self.bank_depth)

    @property
    def packed_width(self) -> int:
        return self._bank_count * (self.width - self.lut_width)

    @cached_property
    def _lut_table(self) -> _LutTable:
        return _LutTable(self.depth, self.lut_width)

    def _count_loads(self, width: int) -> int:
        return ADDRESS_PINS_PER_BRAM18 * block_ram.count_blocks(self.bank_depth, width)

    @cached_property
    def load_count(self) -> int:
        return self._count_loads(self.packed_width) + self._lut_table.load_count

    @cached_property
    def latency(self) -> int:
        return count_distribution_cycles(self.load_count) + 2 + count_mux_cycles(self._bank_count)

    @cached_property
    def cost(self) -> Resources:
        flip_flops = self.packed_width + count_copies(self.load_count) * count_address_bits(self.bank_depth)
        blocks = Resources(bram18=block_ram.count_blocks(self.bank_depth, self.packed_width), flip_flops=flip_flops)
        return blocks + estimate_mux(self._bank_count, self.width) + self._lut_table.cost

    def build_read(self, circuit: Circuit, table: np.ndarray, address: Value) -> Value:
        lag, rows = count_distribution_cycles(self.load_count), min(self.depth, self.bank_depth)
        block_width, bank_bits = self.width - self.lut_width, count_address_bits(rows)
        banks = np.pad(table[:, :block_width], [(0, -self.depth % rows), (0, 0)]).reshape(-1, rows, block_width)
        packed = np.hstack(list(banks))
        max_width = COPY_LOADS // (2 * ADDRESS_PINS_PER_BRAM18) * block_ram.BLOCK_WIDTHS[self.bank_depth][1]
        arrays = block_ram.split_columns(self.bank_depth, self.packed_width, max_width)
        load_counts = [self._count_loads(array.stop - array.start) for array in arrays]
        copies = distribute_signal(circuit, address[:bank_bits], [*load_counts, self._lut_table.load_count], lag)
        parts = (
            _build_block_read(circuit, packed[:, array], copy) for array, copy in zip(arrays, copies, strict=False)
        )
        row = circuit.add_wire(Cat(parts), "banks")
        words = [row.word_select(index, block_width) for index in range(self._bank_count)]
        word = build_mux(circuit, words, address[bank_bits:], lag + 2)
        if not self.lut_width:
            return word
        lut_word = self._lut_table.build_read(circuit, table[:, block_width:], copies[-1])
        return circuit.add_wire(Cat(word, circuit.delay_in_flip_flops(lut_word, 2 - self._lut_table.latency)), "word")


def _build_block_read(circuit: Circuit, table: np.ndarray, address: Value) -> Value:
    depth, width = table.shape
    name, word, bits = get_cell_name("block", table), Signal(width, name="word"), count_address_bits(depth)
    lines = [
        *format_array(table, '(* rom_style = "block" *) ', declared_depth=2**bits),
        f"reg [{width - 1}:0] latched;",
        "always @(posedge clk) latched <= words[address];",
        block_ram.OUTPUT_REGISTER_VERILOG.format(condition=""),
    ]
    header = f"module {name} (input clk, input [{bits - 1}:0] address, output reg [{width - 1}:0] word);"
    verilog = "\n".join([header, *(f"  {line}" for line in lines), "endmodule\n"])
    circuit.instantiate(name, verilog, clocked=True, i_address=address[:bits], o_word=word)
    return word


_get_lut_table = cache(_LutTable)


@cache
def _plan_block_table(depth: int, width: int) -> _BlockTable:
    tables = [_BlockTable(depth, width, bank_depth) for bank_depth in block_ram.list_bank_depths(depth)]
    return min(
        (table for table in tables if block_ram.is_unambiguous(table.bank_depth, table.packed_width)),
        key=lambda table: block_ram.rank_bank_layout(table.cost),
    )


@cache
def _plan_table(depth: int, width: int, cost_weights: CostWeights) -> _LutTable | _BlockTable:
    tables: list[_LutTable | _BlockTable] = [_get_lut_table(depth, width)]
    if depth > 64:
        tables.append(_plan_block_table(depth, width))
        # A few columns that would leave the last block nearly empty may be cheaper in LUTs.
        lut_width = width % block_ram.BLOCK_WIDTHS[block_ram.MIN_BLOCK_DEPTH][0]
        is_narrow = 0 < lut_width < width and _get_lut_table(depth, lut_width).load_count <= DIRECT_LOADS
        if depth <= block_ram.MIN_BLOCK_DEPTH and is_narrow:
            tables.append(_BlockTable(depth, width, block_ram.MIN_BLOCK_DEPTH, lut_width))
    return min(tables, key=lambda table: cost_weights.weigh_resources(table.cost))


@dataclass(frozen=True)
class Rom:
    """A table with a pipelined read. It makes the copies of its address that it needs."""

    depth: int
    width: int
    cost_weights: CostWeights = DEFAULT_COST_WEIGHTS

    @property
    def _table(self) -> _LutTable | _BlockTable:
        return _plan_table(self.depth, self.width, self.cost_weights)

    @property
    def is_block(self) -> bool:
        return isinstance(self._table, _BlockTable)

    @property
    def cost(self) -> Resources:
        return self._table.cost

    @property
    def latency(self) -> int:
        return self._table.latency

    @property
    def load_count(self) -> int:
        """The pins that it connects to each address bit: at most `DIRECT_LOADS`."""
        return min(2 * count_copies(self._table.load_count) or self._table.load_count, DIRECT_LOADS)

    def build_read(self, circuit: Circuit, table: np.ndarray, address: Value) -> Value:
        """Return the row of `table` at `address`, `latency` cycles later."""
        if (table == table[0]).all():
            return Const(to_ints(table[:1])[0], self.width)
        return self._table.build_read(circuit, table, address[: count_address_bits(self.depth)])


def build_lookup(circuit: Circuit, table: np.ndarray, address: Value) -> Value:
    """Return the row of `table` at `address`, combinationally. The primitive form has a bank of LUTs per 64 rows."""
    depth, width = table.shape
    if (table == table[0]).all():
        return Const(to_ints(table[:1])[0], width)
    name, word, bits = get_cell_name("table", table), Signal(width, name="word"), count_address_bits(depth)
    pins = [f"address[{bit}]" for bit in range(min(bits, 6))]
    banks = [table[start : start + 64] for start in range(0, depth, 64)]
    lines = [f"wire [{width - 1}:0] bank [0:{len(banks) - 1}];"]
    for index, bank in enumerate(banks):
        columns = {f"bank[{index}][{bit}]": column for bit, column in enumerate(to_ints(bank.T))}
        constant = {net: column & 1 for net, column in columns.items() if column in (0, 2 ** len(bank) - 1)}
        lines += [f"assign {net} = 1'b{value};" for net, value in constant.items()]
        lines += format_shared_luts(
            f"lut{index}", pins, {net: bits for net, bits in columns.items() if net not in constant}
        )
    lines.append(f"assign word = bank[{f'address[{bits - 1}:6]' if len(banks) > 1 else 0}];")
    header = f"{name} (input [{bits - 1}:0] address, output [{width - 1}:0] word)"
    verilog = format_cell_module(header, [*format_array(table), "assign word = words[address];"], lines)
    circuit.instantiate(name, verilog, i_address=address[:bits], o_word=word)
    return word
