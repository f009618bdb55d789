"""Blocks and segments from allocation to free, and what is live at a moment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.analysis.advice import advice_for
from cudaviz.analysis.memory.lifetime_columns import LifetimeColumns, lifetime_columns
from cudaviz.errors import ArgumentError
from cudaviz.trace.columns import Ints, Mask, ints, is_label, known, to_pandas, with_columns
from cudaviz.trace.info import TIMES
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pools import DEVICE, HOST, Pools, PoolSet
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables
from cudaviz.trace.window import allocator_rows_until, moment

_FRAMES = ("baseline", "allocator")
_SHARED_COLUMNS = [name for name in FRAMES["baseline"].columns if name != "level"]
_COLUMNS = [
    *("addr", "bytes", "requested_bytes", "allocated_ns", "freed_ns", "older", "file", "line"),
    *("stack_id", "pool", "stream", "device", "process", "thread", "inferred"),
    *("allocated_row", "freed_row"),
]


@dataclass(frozen=True)
class Lifetimes:
    """Every block or segment of a trace as plain arrays, for rules that need few as a frame."""

    tables: Tables
    pools: Pools
    # The baseline's rows, then the allocator's.
    rows: pa.Table
    columns: LifetimeColumns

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
        }
        return to_pandas(
            pa.table({name: added[name] if name in added else rows[name] for name in _COLUMNS})
        )

    def blocks_at(self, row: int, memory: str) -> pd.DataFrame:
        """The arrays that are live in one kind of memory once `row` rows have happened."""
        return self.frame(self.in_pools(self.pools.arrays(memory)) & self.live_before(row))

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


def live_blocks(lifetimes: Lifetimes, at_ns: int | None = None) -> pd.DataFrame:
    """The device arrays' blocks at a moment or at the peak, largest first.

    Where the trace has no device arrays, NumPy's blocks take their place.
    """
    memory = DEVICE if lifetimes.in_pools(lifetimes.pools.arrays()).any() else HOST
    if at_ns is None:
        blocks = lifetimes.blocks_at_peak(memory)
    else:
        blocks = lifetimes.blocks_at(_rows_until(lifetimes.tables, at_ns), memory)
    return blocks.sort_values("bytes", ascending=False, kind="stable", ignore_index=True)


def _rows_until(tables: Tables, at_ns: Any) -> int:
    if TIMES in tables.info.lacks:
        raise ArgumentError(f"{tables.info.lacks[TIMES]} Leave out at_ns to see the peak.")
    at_ns = moment(at_ns, "at_ns")
    dropped_until = tables.info.dropped.until_ns
    if dropped_until is not None and at_ns < dropped_until:
        raise ArgumentError(
            f"Events before {dropped_until} ns were dropped, so the blocks at {at_ns} are unknown. "
            "Choose a later moment, or record with a larger max_bytes."
        )
    return allocator_rows_until(tables, at_ns)
