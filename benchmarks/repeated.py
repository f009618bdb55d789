"""A real recording, repeated until it is as long as a benchmark needs."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.columns import ints, is_label, with_columns
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables

# Ids that no two repeats may share.
SERIALS = ("block", "generation", "correlation", "caller")
PAUSE_NS = 50_000


def event_frames(tables: Tables) -> dict[str, pa.Table]:
    return {name: rows for name, rows in tables.filled.items() if FRAMES[name].times}


def count_events(tables: Tables) -> int:
    return sum(rows.num_rows for rows in event_frames(tables).values())


def repeated(tables: Tables, events: int) -> Tables:
    """`tables` played again and again, one play after another, until it has `events` rows.

    Memory that a play leaves allocated is freed at its end, so that each play starts alike.
    """
    frames = event_frames(tables)
    times = np.concatenate(
        [
            np.asarray(rows[column].drop_null())
            for name, rows in frames.items()
            for column in FRAMES[name].having("moment")
        ]
    )
    first, last = int(times.min()), int(times.max())
    if "allocator" in frames:
        frames["allocator"] = _balanced(frames["allocator"], last)
    plays = -(-events // sum(rows.num_rows for rows in frames.values()))
    period = last - first + PAUSE_NS
    serial_step = 1 + max(
        (
            int(ints(rows, column).max())
            for rows in frames.values()
            for column in (*SERIALS, "id")
            if column in rows.column_names
        ),
        default=0,
    )
    long = {name: _played(name, rows, plays, period, serial_step) for name, rows in frames.items()}
    return tables.replace(
        tables.info.replace(start_ns=first, end_ns=first + plays * period), **long
    )


def _played(frame: str, rows: pa.Table, plays: int, period: int, serial_step: int) -> pa.Table:
    play = np.repeat(np.arange(plays), rows.num_rows)
    rows = rows.combine_chunks().take(np.tile(np.arange(rows.num_rows), plays))
    steps = dict.fromkeys(FRAMES[frame].having("moment"), period)
    steps |= {name: serial_step for name in (*SERIALS, "id") if name in rows.column_names}
    return with_columns(
        rows, **{name: pc.add(rows[name], play * step) for name, step in steps.items()}
    )


def _balanced(allocator: pa.Table, end_ns: int) -> pa.Table:
    """Without frees of older memory, and with frees at `end_ns` of what is left."""
    keep = np.ones(allocator.num_rows, bool)
    places = list(zip(allocator["pool"].to_pylist(), allocator["addr"].to_pylist(), strict=True))
    closing = []
    for opens, closes in (("alloc", "free_completed"), ("segment_alloc", "segment_free")):
        opening, live = is_label(allocator, "action", opens), {}
        for row in np.flatnonzero(is_label(allocator, "action", opens, closes)):
            if opening[row]:
                live[places[row]] = row
            elif live.pop(places[row], None) is None:
                keep[row] = False
        left = allocator.take(np.fromiter(live.values(), np.int64))
        closing.append(
            with_columns(left, action=[closes] * len(live), time_ns=np.full(len(live), end_ns))
        )
    return pa.concat_tables([allocator.filter(keep), *closing]).combine_chunks()
