"""Annotation tables, as the German traffic-sign benchmarks have them and as spreadsheets save them."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from bitfold.runtime.errors import BitfoldError

Columns = Mapping[str, Sequence[str]]  # each column's name, with its other names
# In the order of GTSDB's gt.txt, which has no header.
BOX_COLUMNS: Columns = {
    "file": ("filename", "path", "image"),
    "left": ("leftcol", "xmin", "x1", "roix1"),
    "top": ("toprow", "ymin", "y1", "roiy1"),
    "right": ("rightcol", "xmax", "x2", "roix2"),
    "bottom": ("bottomrow", "ymax", "y2", "roiy2"),
    "class": ("classid", "label"),
}
_EDGES = ("left", "top", "right", "bottom")


@dataclass(frozen=True)
class Row:
    """One line of a table. It has its file and line number, so that an error about a cell can name them."""

    table: Path
    line: int
    columns: Sequence[str] = ()
    cells: Sequence[str] = ()

    def make_error(self, problem: str) -> BitfoldError:
        return BitfoldError(
            f"{self.table}, line {self.line}: {problem}. Correct the line, or unpack the data set again."
        )

    def get_text(self, column: str) -> str:
        if len(self.cells) < len(self.columns) or any(self.cells[len(self.columns) :]):
            raise self.make_error(f"it has {len(self.cells)} cells, and should have {';'.join(self.columns)}")
        if not (text := self.cells[self.columns.index(column)]):
            raise self.make_error(f"{column} is empty")
        return text

    def parse_integer(self, column: str, allowed: range | None = None) -> int:
        text = self.get_text(column)
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not number.is_integer():
            raise self.make_error(f"{column} is '{text}', which is not an integer")
        value = int(number)
        if allowed is not None and value not in allowed:
            raise self.make_error(f"{column} is {value}, outside {allowed[0]} to {allowed[-1]}")
        return value

    def parse_edges(self) -> tuple[int, int, int, int]:
        """Return the inclusive edges of a row of `BOX_COLUMNS`."""
        left, top, right, bottom = map(self.parse_integer, _EDGES)
        if left > right or top > bottom:
            raise self.make_error(f"{left};{top};{right};{bottom} is not a box's {';'.join(_EDGES)}")
        return left, top, right, bottom


def read_table(path: Path, columns: Columns, *, needs_header: bool = False, may_be_empty: bool = False) -> list[Row]:
    """Return the rows below any titles. A header may reorder columns and add others; otherwise they are in order."""
    records = _read_records(path)
    headings = list(takewhile(lambda record: sum(map(_is_number, record[1])) < 2, records))
    spellings = {_normalize_heading(name): column for column, others in columns.items() for name in (column, *others)}
    named = {line: [spellings.get(_normalize_heading(cell), cell) for cell in cells] for line, cells in headings}
    line, header = max(named.items(), key=lambda item: _score_header(item[1], columns), default=(1, []))
    known, filled = _score_header(header, columns)
    if needs_header or known > 1 or filled >= len(columns) - 1:
        while header and not header[-1]:
            header.pop()
        if missing := [column for column in columns if header.count(column) != 1]:
            raise Row(path, line).make_error(f"the header must have one column named {missing[0]}")
        rows = [Row(path, number, header, cells) for number, cells in records if number > line]
    elif records and records == headings:
        raise BitfoldError(f"{path} holds no boxes. Write a line for each, as {';'.join(columns)}.")
    else:
        rows = [Row(path, number, list(columns), cells) for number, cells in records[len(headings) :]]
    if not (rows or may_be_empty):
        raise BitfoldError(f"{path} lists no images. Unpack the data set again.")
    return rows


def _score_header(cells: list[str], columns: Columns) -> tuple[int, int]:
    """Return how much a line resembles a header: the counts of known column names and of non-empty cells."""
    return len(columns.keys() & cells), sum(map(bool, cells))


def _read_records(path: Path) -> list[tuple[int, list[str]]]:
    """Return the non-empty lines with their numbers. Spreadsheets save the semicolons as commas or tabs."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        delimiter = max(";,\t", key="".join(lines).count)
        records = [[cell.strip() for cell in cells] for cells in csv.reader(lines, delimiter=delimiter)]
    except (OSError, UnicodeError, csv.Error) as error:
        raise BitfoldError(f"Cannot read {path}: {error}. Save it as UTF-8 text, or unpack it again.") from error
    return [(line, cells) for line, cells in enumerate(records, start=1) if any(cells)]


def _is_number(cell: str) -> bool:
    return cell.replace(".", "").isdecimal()


def _normalize_heading(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
