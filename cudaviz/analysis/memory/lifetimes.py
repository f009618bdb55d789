"""Blocks and segments from allocation to free, and what is live at a moment.

Old Kineto traces have no addresses, a baseline or a counter may know only a total, and PyTorch's
expandable segments are unmapped in parts. Here each is cut into pieces that have one size for life.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.analysis.advice import advice_for
from cudaviz.trace.arrays import shapes_of
from cudaviz.trace.columns import (
    Ints,
    Mask,
    ints,
    is_label,
    known,
    label_codes,
    to_pandas,
    with_columns,
)
from cudaviz.trace.memory import pair, running_bytes
from cudaviz.trace.pools import DEVICE, HOST, Pools, PoolSet
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables

_FRAMES = ("baseline", "allocator")
_SHARED_COLUMNS = [
    name for name in FRAMES["baseline"].columns if name in FRAMES["allocator"].columns
]
_COLUMNS = [
    *("addr", "bytes", "requested_bytes", "allocated_ns", "freed_ns", "older", "file", "line"),
    *("stack_id", "pool", "stream", "device", "process", "thread", "inferred"),
    *("allocated_row", "freed_row", "block", "shape", "dtype", "workspace"),
]


class LifetimeColumns(NamedTuple):
    # The row that describes each piece, among the baseline's rows followed by the allocator's.
    source: Ints
    # Allocator rows: negative if before the first, one past the last if never freed.
    allocated: Ints
    freed: Ints
    bytes: Ints
    # How far the piece starts from the address in its source row.
    offset: Ints
    guessed: Mask


def lifetime_columns(tables: Tables, rows: pa.Table, level: str) -> LifetimeColumns:
    """`rows` is the baseline followed by the allocator."""
    allocator = tables.stored("allocator")
    first = rows.num_rows - allocator.num_rows
    pairing = pair(tables, level)
    columns = _whole(rows, pairing.allocated + first, pairing.allocated, pairing.freed)
    frees = pairing.unmatched_frees
    if level == "segment" and is_label(allocator, "action", "segment_unmap").any():
        closing = columns.freed[columns.freed < allocator.num_rows]
        columns, frees = _cut_by_unmaps(rows, first, columns, np.union1d(frees, closing))
    if not len(frees):
        return columns
    columns, frees = _cut_by_counters(rows, first, columns, frees)
    frees = _pair_by_size(rows, first, columns, frees)
    older = _whole(rows, frees + first, np.full(len(frees), -1), frees)
    _take_from_totals(rows, columns, older)
    joined = [np.concatenate(parts) for parts in zip(older, columns, strict=True)]
    kept = LifetimeColumns(*joined).bytes > 0
    return LifetimeColumns(*(column[kept] for column in joined))


def owners(rows: pa.Table) -> Ints:
    """One number for each process, device and pool."""
    pools, labels = label_codes(rows, "pool")
    places = (ints(rows, "process", -1) + 1) * 2**16 + ints(rows, "device", -1) + 1
    numbers: Ints = places * (len(labels) + 1) + pools + 1
    return numbers


def _whole(rows: pa.Table, source: Ints, allocated: Ints, freed: Ints) -> LifetimeColumns:
    nothing = np.zeros(len(source), dtype=np.int64)
    sizes = ints(rows, "bytes")[source]
    return LifetimeColumns(source, allocated, freed, sizes, nothing, nothing.astype(bool))


def _cut_by_counters(
    rows: pa.Table, first: int, columns: LifetimeColumns, frees: Ints
) -> tuple[LifetimeColumns, Ints]:
    """A counter that falls ends its latest rises, and a part of one more. Returns other frees."""
    is_counted = ~known(rows, "addr") & np.asarray(rows["inferred"].fill_null(False))
    if not (is_fall := is_counted[frees + first]).any():
        return columns, frees
    sizes, owner, is_rise = ints(rows, "bytes"), owners(rows), is_counted[columns.source]
    rises = set(columns.source[is_rise].tolist())
    standing: dict[int, list[tuple[int, int]]] = {}
    pieces = []
    for row in sorted(rises.union((frees[is_fall] + first).tolist())):
        own, owed = standing.setdefault(owner[row], []), sizes[row]
        if row in rises:
            own.append((row, owed))
            continue
        while own and owed:
            source, size = own.pop()
            pieces.append((source, row - first, taken := min(size, owed)))
            own += [(source, size - taken)] * int(size > taken)
            owed -= taken
    end_row = rows.num_rows - first
    pieces += [(source, end_row, size) for own in standing.values() for source, size in own]
    sources, freed, kept = np.array(pieces, np.int64).reshape(-1, 3).T
    cut = _whole(rows, sources, sources - first, freed)._replace(bytes=kept)
    joined = [np.append(old[~is_rise], new) for old, new in zip(columns, cut, strict=True)]
    order = np.argsort(LifetimeColumns(*joined).source, kind="stable")
    return LifetimeColumns(*(column[order] for column in joined)), frees[~is_fall]


def _pair_by_size(rows: pa.Table, first: int, columns: LifetimeColumns, frees: Ints) -> Ints:
    """A free with no address ends the latest such allocation of its size. Returns the rest."""
    blind = ~known(rows, "addr")
    opening = np.flatnonzero(blind[columns.source] & (columns.allocated >= 0))
    events = np.concatenate((columns.source[opening], frees[blind[frees + first]] + first))
    signs = np.where(np.arange(len(events)) < len(opening), 1, -1)
    keys = (ints(rows, "bytes")[events], owners(rows)[events])
    order = np.lexsort((events, *keys))
    # As with brackets, partners are neighbours among the events of one depth.
    depth = np.empty_like(signs)
    depth[order] = np.cumsum(signs[order]) + (signs[order] < 0)
    order = np.lexsort((events, depth, *keys))
    opens, closes = order[:-1], order[1:]
    partners = (signs[opens] > 0) & (signs[closes] < 0)
    for key in (depth, *keys):
        partners &= key[opens] == key[closes]
    paired, closing = opening[opens[partners]], events[closes[partners]] - first
    columns.freed[paired] = closing
    columns.guessed[paired] = True
    return np.setdiff1d(frees, closing)


def _take_from_totals(rows: pa.Table, columns: LifetimeColumns, older: LifetimeColumns) -> None:
    """Blocks known only from their frees were part of their allocator's total."""
    owner = owners(rows)
    is_total = ~known(rows, "addr")[columns.source] & ~columns.guessed
    totals = np.flatnonzero(is_total & (columns.freed > older.freed.max(initial=-1)))
    for who in np.unique(owner[older.source]):
        owed = older.bytes[owner[older.source] == who].sum()
        theirs = totals[owner[columns.source[totals]] == who]
        columns.bytes[theirs] = np.clip(
            np.cumsum(columns.bytes[theirs]) - owed, 0, columns.bytes[theirs]
        )


def _cut_by_unmaps(
    rows: pa.Table, first: int, mapped: LifetimeColumns, frees: Ints
) -> tuple[LifetimeColumns, Ints]:
    """Cut each mapped range wherever a free starts or ends. Returns the frees that hit nothing."""
    addr, sizes, owner = ints(rows, "addr"), ints(rows, "bytes"), owners(rows)
    end_row = rows.num_rows - first
    ended: list[tuple[int, int, int, int]] = []
    live: list[tuple[int, int, int]] = []
    missed = []
    opening = set(mapped.source.tolist())
    for row in sorted(opening.union((frees + first).tolist())):
        low, high = addr[row], addr[row] + sizes[row]
        if row in opening:
            live.append((row, low, high))
            continue
        hit = [p for p in live if p[1] < high and low < p[2] and owner[p[0]] == owner[row]]
        if not hit:
            missed.append(row - first)
        for source, start, stop in hit:
            live.remove((source, start, stop))
            ended.append((source, max(start, low), min(stop, high), row - first))
            live += [(source, a, b) for a, b in ((start, low), (high, stop)) if a < b]
    spans = sorted(ended + [(*piece, end_row) for piece in live])
    sources, starts, stops, freed = np.array(spans, dtype=np.int64).reshape(-1, 4).T
    guessed = np.zeros(len(spans), dtype=bool)
    cut = LifetimeColumns(
        sources, sources - first, freed, stops - starts, starts - addr[sources], guessed
    )
    return cut, np.array(missed, dtype=np.int64)


@dataclass(frozen=True)
class Lifetimes:
    """Every block or segment of a trace as plain arrays, for rules that need few as a frame."""

    tables: Tables
    pools: Pools
    # The baseline's rows, then the allocator's.
    rows: pa.Table
    columns: LifetimeColumns
    _values: dict[str, Ints] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, tables: Tables, level: str = "block") -> "Lifetimes":
        rows = pa.concat_tables(tables.stored(name).select(_SHARED_COLUMNS) for name in _FRAMES)
        return cls(tables, Pools(tables), rows, lifetime_columns(tables, rows, level))

    @property
    def end_row(self) -> int:
        return int(self.tables.stored("allocator").num_rows)

    def column(self, name: str, chosen: Mask | Ints | slice = slice(None)) -> Ints:
        """An integer column, with -1 for what is unknown."""
        return ints(self._take(self.columns.source[chosen], [name]), name, -1)

    def values(self, name: str) -> Ints:
        """`column` for all of them, read once. Never change it in place."""
        if name not in self._values:
            self._values[name] = ints(self.rows, name, -1)[self.columns.source]
        return self._values[name]

    def memory_of_arrays(self) -> str:
        """The device's, or where the trace has no arrays there, the host's."""
        return DEVICE if self.in_pools(self.pools.arrays()).any() else HOST

    def has_address(self) -> Mask:
        return known(self.rows, "addr")[self.columns.source]

    def in_pools(self, pools: PoolSet) -> Mask:
        return pools.rows_in(self.rows)[self.columns.source]

    def is_expandable(self) -> Mask:
        """Which segments are mapped page by page, so that their free parts can go back."""
        allocator = self.tables.stored("allocator")
        mapped = np.flatnonzero(is_label(allocator, "action", "segment_map", "segment_unmap"))
        seen = np.isin(self.columns.allocated, mapped) | np.isin(self.columns.freed, mapped)
        able = self.pools.where(lambda pool: bool(advice_for(pool.library).expandable_segments))
        return seen | (self.in_pools(able) & self.tables.info.has_expandable_segments)

    def live_before(self, row: int) -> Mask:
        """Which are live once `row` allocator rows have happened."""
        return (self.columns.allocated < row) & (self.columns.freed >= row)

    def arrays_before(self, row: int, memory: str) -> Mask:
        """As `live_before`, for the arrays of one kind of memory."""
        return self.in_pools(self.pools.arrays(memory)) & self.live_before(row)

    def frame(self, chosen: Mask | Ints | slice = slice(None)) -> pd.DataFrame:
        """In the order of allocation.

        `allocated_row` and `freed_row` number the rows of `allocator`. The first is null for what
        was live before row 0, the second for what is never freed. The bytes live after any row add
        up to the timeline's figure.
        """
        columns, allocator = self.columns, self.tables.stored("allocator")
        source, allocated, freed = (
            values[chosen] for values in (columns.source, columns.allocated, columns.freed)
        )
        rows = self._take(source, _SHARED_COLUMNS)
        # Of such a piece only the free was seen, whose time and stack are not the allocation's.
        unseen = (allocated < 0) & (source >= self.tables.stored("baseline").num_rows)
        if unseen.any():
            again = pa.array(np.arange(len(source)), mask=unseen)
            blanked = ("time_ns", "thread", "stack_id", "file", "line")
            rows = with_columns(rows, **{name: rows[name].take(again) for name in blanked})
        rows = with_columns(
            rows,
            bytes=columns.bytes[chosen],
            addr=pa.array(ints(rows, "addr") + columns.offset[chosen], mask=~known(rows, "addr")),
            inferred=columns.guessed[chosen] | np.asarray(rows["inferred"].fill_null(False)),
        )
        rows = Tables({"baseline": rows, "stacks": self.tables.stored("stacks")}).arrow("baseline")
        freed_row = pa.array(freed, mask=freed == self.end_row)
        start_ns = self.tables.info.start_ns or np.iinfo(np.int64).max
        added = {
            "allocated_ns": rows["time_ns"],
            "freed_ns": allocator["time_ns"].take(freed_row),
            "older": (allocated < 0) & (ints(rows, "time_ns", -1) < start_ns),
            "allocated_row": pa.array(allocated, mask=allocated < 0),
            "freed_row": freed_row,
            "shape": shapes_of(rows),
        }
        return to_pandas(
            pa.table({name: added[name] if name in added else rows[name] for name in _COLUMNS})
        )

    def blocks_at(self, row: int, memory: str) -> pd.DataFrame:
        """The arrays that are live in one kind of memory once `row` rows have happened."""
        return self.frame(self.arrays_before(row, memory))

    def blocks_at_peak(self, memory: str) -> pd.DataFrame:
        baseline, allocator = map(self.tables.stored, _FRAMES)
        used = running_bytes(baseline, allocator, "block", self.pools.arrays(memory))
        return self.blocks_at(int(used.argmax()), memory)

    def _take(self, source: Ints, columns: list[str]) -> pa.Table:
        """As `rows.take`, which would first copy the whole trace into one piece."""
        older, newer = (self.tables.stored(name).select(columns) for name in _FRAMES)
        if not older.num_rows:
            return newer.take(source)
        is_older = source < older.num_rows
        parts = older.take(source[is_older]), newer.take(source[~is_older] - older.num_rows)
        taken = pa.concat_tables(parts)
        if is_older[: parts[0].num_rows].all():
            return taken
        return taken.take(np.where(is_older, 0, parts[0].num_rows) + _ranks(is_older))


def _ranks(flags: Mask) -> Ints:
    """How many of the same value come before each."""
    return np.where(flags, np.cumsum(flags), np.cumsum(~flags)) - 1
