"""The part of a trace that lies in a span of time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.errors import ArgumentError
from cudaviz.trace.columns import ints
from cudaviz.trace.info import TIMES, Dropped
from cudaviz.trace.memory import live_before
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables


def between(tables: Tables, start_ns: int, end_ns: int) -> Tables:
    """Rows that touch the span, whole. Memory that is live at its start becomes the baseline."""
    if TIMES in tables.info.lacks:
        raise ArgumentError(f"This trace cannot be cut by time. {tables.info.lacks[TIMES]}")
    start_ns, end_ns = int(start_ns), int(end_ns)
    if end_ns < start_ns:
        raise ArgumentError(f"end_ns ({end_ns}) is before start_ns ({start_ns}). Swap them.")
    frames = {
        name: _touching(name, table, start_ns, end_ns)
        for name, table in tables.filled.items()
        if FRAMES[name].times and name != "allocator"
    }
    first, last = (allocator_rows_until(tables, at_ns) for at_ns in (start_ns - 1, end_ns))
    frames["allocator"] = tables.stored("allocator").slice(first, last - first)
    frames["baseline"] = live_before(tables, first)

    info = tables.info.replace(start_ns=start_ns, end_ns=end_ns, dropped=Dropped())
    dropped_until = tables.info.dropped.until_ns
    if dropped_until is not None and start_ns <= dropped_until:
        note = "This span reaches back into events that were dropped; they are in no figure."
        info = info.replace(notes=(*info.notes, note))
    # Holders and the ledger describe the moment at which the whole trace was taken.
    return tables.replace(info, **frames, holders=[], ledger=[])


def allocator_rows_until(tables: Tables, at_ns: int) -> int:
    """How many allocator rows happened at or before `at_ns`."""
    times = np.maximum.accumulate(ints(tables.stored("allocator"), "time_ns"))
    return int(np.searchsorted(times, at_ns, side="right"))


def _touching(name: str, table: pa.Table, start_ns: int, end_ns: int) -> pa.Table:
    times = [table[column] for column in FRAMES[name].times]
    begins, ends = pc.coalesce(*times), pc.coalesce(*reversed(times))
    if name == "ranges":
        ends = table["end_ns"].fill_null(end_ns)
    elif "start_ns" in table.column_names:
        # GPU work belongs where it ran, not where it queued.
        begins = pc.coalesce(table["start_ns"], begins)
    return table.filter(pc.and_(pc.less_equal(begins, end_ns), pc.greater_equal(ends, start_ns)))
