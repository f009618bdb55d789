"""Arithmetic on spans of time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.columns import Ints, ints, is_label, known
from cudaviz.trace.schema import FRAMES, INT
from cudaviz.trace.tables import Tables


def time_span(tables: Tables) -> tuple[int | None, int | None]:
    """From the first event's start to the last one's end."""
    columns = (rows[time] for name, rows in tables.filled.items() for time in FRAMES[name].times)
    span = pc.min_max(pa.chunked_array([part for c in columns for part in c.chunks], INT)).as_py()
    return span["min"], span["max"]


def extent(tables: Tables) -> tuple[int, int]:
    """The time that a trace has rows for: its own span, and any event that reaches beyond it."""
    info = tables.info
    bounds = [info.dropped.until_ns or info.start_ns, info.end_ns]
    # A cell may reach far beyond a window that was cut out of it.
    events = {name: rows for name, rows in tables.filled.items() if not FRAMES[name].open_ended}
    bounds += time_span(tables if None in bounds else Tables(events))
    times = [bound for bound in bounds if bound is not None]
    return min(times, default=0), max(times, default=0)


def timed_spans(*frames: pa.Table) -> tuple[Ints, Ints]:
    """Starts and ends of the rows that have both."""
    rows = pa.concat_tables(frame.select(["start_ns", "end_ns"]) for frame in frames)
    timed = known(rows, "start_ns") & known(rows, "end_ns")
    return ints(rows, "start_ns")[timed], ints(rows, "end_ns")[timed]


def union(starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The same time as disjoint spans, in order."""
    if not len(starts):
        return starts, ends
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    gap_before = starts[1:] > reach[:-1]
    return starts[np.append(True, gap_before)], reach[np.append(gap_before, True)]


def busy_ns(*frames: pa.Table) -> int:
    """How long at least one row of the frames was running."""
    starts, ends = union(*timed_spans(*frames))
    return int((ends - starts).sum())


def work_totals(tables: Tables) -> dict[str, int]:
    """The GPU figures of a summary, from these rows alone."""
    launches, copies = tables.stored("launches"), tables.stored("copies")
    starts, ends = timed_spans(launches)
    moves = ~is_label(copies, "kind", "memset")
    return {
        "launches": launches.num_rows,
        "kernel_ns": int((ends - starts).sum()),
        "copies": int(moves.sum()),
        "copy_bytes": int(ints(copies, "bytes")[moves].sum()),
        "busy_ns": busy_ns(launches, copies),
        "syncs": int((~is_label(tables.stored("syncs"), "kind", "stream_wait_event")).sum()),
    }
