"""Lays a graph out in columns, left to right. Each column is drawn separately, so that the page can wrap them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class Slot:
    """A node or, if `is_wire`, that node's output passing through to a later column.

    Rows count from the middle of a column. `sources` are the rows of the previous column that feed this slot.
    """

    name: str
    is_wire: bool
    row: float
    sources: tuple[float, ...]


def assign_columns(inputs: Mapping[str, Sequence[str]]) -> list[list[Slot]]:
    """`inputs` maps each node to its inputs, in topological order."""
    ranks: dict[str, int] = {}
    last_use: dict[str, int] = defaultdict(int)
    by_rank: dict[int, list[str]] = defaultdict(list)
    for name, sources in inputs.items():
        ranks[name] = 1 + max((ranks[source] for source in sources), default=-1)
        by_rank[ranks[name]].append(name)
        for source in sources:
            last_use[source] = max(last_use[source], ranks[name])
    columns: list[list[Slot]] = []
    rows: dict[str, float] = {}
    for rank in range(len(by_rank)):
        feeds = {name: tuple(rows[source] for source in inputs[name]) for name in by_rank[rank]}
        feeds |= {name: (row,) for name, row in rows.items() if last_use[name] > rank}
        order = sorted(
            feeds, key=lambda name: fmean(feeds[name] or [0])
        )  # the barycenter heuristic minimizes crossings
        rows = {name: index - (len(order) - 1) / 2 for index, name in enumerate(order)}
        columns.append([Slot(name, ranks[name] < rank, rows[name], feeds[name]) for name in order])
    return columns
