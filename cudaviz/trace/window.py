"""The part of a trace that lies in a span of time."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.errors import ArgumentError
from cudaviz.trace.arrays import with_last_uses
from cudaviz.trace.columns import ints
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY, TIMES, Dropped, TraceInfo
from cudaviz.trace.memory import live_before
from cudaviz.trace.schema import FRAMES, LARGEST
from cudaviz.trace.tables import Tables
from cudaviz.trace.unfollowed import with_measured_memory


def between(tables: Tables, start_ns: Any, end_ns: Any) -> Tables:
    """Rows that touch the span, whole. Memory that is live at its start becomes the baseline.

    A null bound leaves that side open, as the end of a range that is still running does.
    """
    if TIMES in tables.info.lacks:
        raise ArgumentError(f"This trace cannot be cut by time. {tables.info.lacks[TIMES]}")
    start_ns = -LARGEST if pd.isna(start_ns) is True else moment(start_ns, "start_ns")
    end_ns = LARGEST if pd.isna(end_ns) is True else moment(end_ns, "end_ns")
    if end_ns < start_ns:
        raise ArgumentError(f"end_ns ({end_ns}) is before start_ns ({start_ns}). Swap them.")
    # The span may lose the ledger or the refused request that tells of such memory.
    tables = with_measured_memory(tables)
    frames = {
        name: _touching(name, table, start_ns, end_ns)
        for name, table in tables.filled.items()
        if FRAMES[name].times and name != "allocator"
    }
    first, last = (allocator_rows_until(tables, at_ns) for at_ns in (start_ns - 1, end_ns))
    frames["allocator"] = tables.stored("allocator").slice(first, last - first)
    operands = tables.stored("operands")
    earlier = operands.filter(pc.less(operands["time_ns"], start_ns))
    frames["baseline"] = with_last_uses(live_before(tables, first), earlier)
    info = _narrowed(tables.info, start_ns, end_ns)
    if end_ns < (tables.info.dropped.until_ns or end_ns):
        # The baseline is of a later moment.
        frames["baseline"] = frames["allocator"] = []
    frames |= {name: [] for name in tables.filled if FRAMES[name].as_taken}
    return tables.replace(info, **frames)


def moment(value: Any, name: str) -> int:
    """The user's argument `name` as a time that the frames can be compared with."""
    try:
        endless = isinstance(value, float) and np.isinf(value)
        return int(min(max(value if endless else int(value), -LARGEST), LARGEST))
    except (TypeError, ValueError):
        raise ArgumentError(
            f"{name} is {value!r}. Give nanoseconds since the epoch, as in a `time_ns` column."
        ) from None


def allocator_rows_until(tables: Tables, at_ns: int) -> int:
    """How many allocator rows happened at or before `at_ns`."""
    times = np.maximum.accumulate(ints(tables.stored("allocator"), "time_ns"))
    return int(np.searchsorted(times, at_ns, side="right"))


def _narrowed(info: TraceInfo, start_ns: int, end_ns: int) -> TraceInfo:
    first_ns = -LARGEST if info.start_ns is None else info.start_ns
    last_ns = LARGEST if info.end_ns is None else info.end_ns
    notes, lacks, dropped = info.notes, info.lacks, Dropped()
    until_ns = info.dropped.until_ns
    if end_ns < first_ns or last_ns < start_ns:
        notes += (f"This span lies outside the trace, which {_extent(info)}.",)
    elif until_ns is not None and start_ns <= until_ns:
        if start_ns <= first_ns and until_ns <= end_ns:
            dropped = info.dropped
        elif until_ns <= end_ns:
            notes += ("This span reaches back into events that were dropped; no figure has them.",)
            dropped = Dropped(until_ns=until_ns)
        else:
            reason = "The events of this span were dropped. Record with a larger max_bytes."
            lacks = dict.fromkeys((GPU_ACTIVITY, DEVICE_MEMORY, HOST_MEMORY), reason) | lacks
            dropped = Dropped(until_ns=end_ns)
    span = (min(max(at_ns, first_ns), last_ns) for at_ns in (start_ns, end_ns))
    start, end = (None if abs(at_ns) == LARGEST else at_ns for at_ns in span)
    info = info.replace(ends_with_program=info.ends_with_program and last_ns <= end_ns)
    return info.replace(start_ns=start, end_ns=end, notes=notes, lacks=lacks, dropped=dropped)


def _extent(info: TraceInfo) -> str:
    bounds = (("starts", info.start_ns), ("ends", info.end_ns))
    return " and ".join(f"{verb} at {at_ns} ns" for verb, at_ns in bounds if at_ns is not None)


def _touching(name: str, table: pa.Table, start_ns: int, end_ns: int) -> pa.Table:
    times = [table[column] for column in FRAMES[name].times]
    begins, ends = pc.coalesce(*times), pc.coalesce(*reversed(times))
    if FRAMES[name].open_ended:
        ends = times[-1].fill_null(end_ns)
    elif "start_ns" in table.column_names:
        # GPU work belongs where it ran, not where it queued.
        begins = pc.coalesce(table["start_ns"], begins)
    return table.filter(pc.and_(pc.less_equal(begins, end_ns), pc.greater_equal(ends, start_ns)))
