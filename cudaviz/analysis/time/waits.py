"""When host threads were blocked, and by what."""

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.analysis.once import computed_once
from cudaviz.analysis.time.lookups import (
    TimeIndex,
    compact,
    joined,
    largest,
    pairs,
    pick,
    sums,
    within,
)
from cudaviz.analysis.time.work import UNKNOWN, Work
from cudaviz.trace.columns import Ints, ints, is_label, known, labels_from, to_pandas
from cudaviz.trace.host_time import CLOCK_SKEW_NS, PROMPT_NS, blocked_the_host
from cudaviz.trace.tables import Tables

_ORIGIN = ("stream", "process", "thread", "device", "stack_id", "file", "line")
_COLUMNS = ["kind", "start_ns", "end_ns", *_ORIGIN]


class Waits:
    """The host's syncs, then its blocking copies."""

    def __init__(self, tables: Tables, work: Work) -> None:
        syncs, copies = tables.arrow("syncs"), tables.arrow("copies")
        by_host = ~is_label(syncs, "kind", "stream_wait_event")
        self.sync_rows = np.flatnonzero(by_host & known(syncs, "start_ns") & known(syncs, "end_ns"))
        self.copy_rows = np.flatnonzero(blocked_the_host(copies))
        self._syncs = _taken(syncs.select([*_COLUMNS, "event"]), self.sync_rows)
        calls = _taken(copies.select(["launch_ns", "return_ns", *_ORIGIN]), self.copy_rows)
        kinds = labels_from(np.zeros(calls.num_rows, np.int8), ["copy"])
        calls = calls.add_column(0, "kind", kinds).rename_columns(_COLUMNS)
        self.table: pa.Table = pa.concat_tables([self._syncs.select(_COLUMNS), calls])
        self._records, self.work = tables.stored("event_records"), work

    def awaited(self, waits: Ints) -> Ints:
        """The item of `Work` that filled most of each of these waits, or -1."""
        if not len(waits):
            return waits
        return _awaited(self.work, *(pick(column, waits) for column in self._questions))

    @computed_once
    def _questions(self) -> list[Ints]:
        rows, calls = self.table, self.table.slice(self._syncs.num_rows)
        streams, cutoffs = _targets_of_syncs(self._syncs, self._records)
        return [
            *(compact(rows, name) for name in ("start_ns", "end_ns", "process")),
            compact(rows, "device", UNKNOWN),
            joined(streams, compact(calls, "stream", UNKNOWN)),
            joined(cutoffs, ints(calls, "start_ns")),
        ]


def host_waits(waits: Waits) -> pd.DataFrame:
    """Every time that a host thread was blocked, in order of `start_ns`.

    `kind` is "device", "stream", "event" or "copy". `frame` and `row` give the wait's own row, by
    position. `waited_frame` and `waited_row` give the launch or copy that filled most of the wait,
    and are null where nothing was pending.
    """
    work = waits.work
    is_copy = np.arange(waits.table.num_rows) >= len(waits.sync_rows)
    awaited = waits.awaited(np.arange(len(is_copy)))
    idle = awaited < 0
    waited_rows = np.zeros(len(idle), np.int64)
    waited_rows[~idle] = work.rows(awaited[~idle])
    table = pa.table(
        {
            **{name: waits.table[name] for name in ("start_ns", "end_ns", "kind")},
            "frame": labels_from(is_copy.astype(np.int8), ["syncs", "copies"]),
            "row": np.concatenate([waits.sync_rows, waits.copy_rows]),
            "waited_frame": labels_from(
                np.where(idle, -1, awaited >= work.kernels), ["launches", "copies"]
            ),
            "waited_row": pa.array(waited_rows, mask=idle),
            **{name: waits.table[name] for name in _ORIGIN},
        }
    )
    return to_pandas(table.take(np.argsort(ints(table, "start_ns"), kind="stable")))


def waits_by_line(waits: Waits) -> pd.DataFrame:
    """How often each line blocked the host, the most first.

    CuPy follows a blocking copy with a sync, and the pair is one wait. So of the copies and the
    syncs under one stack, the more numerous count.
    """
    rows = to_pandas(waits.table.select(["kind", "stack_id", "file", "line"]))
    is_copy = rows["kind"] == "copy"
    stacks = rows.assign(copies=is_copy, syncs=~is_copy).groupby(
        ["stack_id", "file", "line"], observed=True, dropna=False
    )
    counts = stacks[["copies", "syncs"]].sum().max(axis=1).rename("waits")
    lines = counts.groupby(["file", "line"], observed=True, dropna=False).sum()
    return lines.sort_values(ascending=False).reset_index()


def _taken(table: pa.Table, rows: Ints) -> pa.Table:
    return table if len(rows) == table.num_rows else table.take(rows)


def _targets_of_syncs(syncs: pa.Table, records: pa.Table) -> tuple[Ints, Ints]:
    """The stream that each sync waits for, and the time after which launches do not count."""
    streams = np.where(is_label(syncs, "kind", "device"), UNKNOWN, ints(syncs, "stream", UNKNOWN))
    cutoffs = ints(syncs, "start_ns").copy()
    (on_events,) = np.nonzero(is_label(syncs, "kind", "event") & known(syncs, "event"))
    sought, recorded = (
        within(ints(rows, "process"), ints(rows, "event", UNKNOWN)) for rows in (syncs, records)
    )
    times = ints(records, "time_ns")
    latest = TimeIndex(recorded, times).last_until(sought[on_events], cutoffs[on_events])
    on_events, latest = on_events[latest >= 0], latest[latest >= 0]
    streams[on_events] = ints(records, "stream", UNKNOWN)[latest]
    cutoffs[on_events] = times[latest]
    return streams, cutoffs


def _awaited(
    work: Work, starts: Ints, ends: Ints, process: Ints, device: Ints, streams: Ints, cutoffs: Ints
) -> Ints:
    awaited = np.full(len(starts), -1)
    explained = np.zeros(len(starts), np.int64)

    def search(asking: Ints, their_groups: Ints, finishing: TimeIndex) -> None:
        groups = pick(their_groups, asking)
        firsts = finishing.count_until(groups, starts[asking])
        lasts = finishing.count_until(groups, ends[asking] + CLOCK_SKEW_NS)
        for owners, positions in pairs(firsts, lasts):
            wait, item = asking[owners], finishing.events_at(positions)
            pending = work.launch[item] <= cutoffs[wait]
            pending &= (device[wait] == UNKNOWN) | (work.device[item] == device[wait])
            if not pending.any():
                continue
            wait, item = wait[pending], item[pending]
            overlap = np.minimum(work.end[item], ends[wait])
            overlap -= np.maximum(work.start[item], starts[wait])
            first, size = int(wait[0]), int(wait[-1] - wait[0]) + 1
            explained[first : first + size] += sums(wait - first, np.maximum(overlap, 0), size)
            best = largest(wait - first, overlap, size)
            awaited[wait[best[best >= 0]]] = item[best[best >= 0]]

    if (on_stream := streams != UNKNOWN).any():
        search(np.flatnonzero(on_stream), within(process, streams), work.by_lane)
    # A stream that mostly stood still was itself waiting, for an event or for the default stream.
    held_up = (ends - starts >= PROMPT_NS) & (2 * explained < ends - starts)
    if (anywhere := ~on_stream | held_up).any():
        search(np.flatnonzero(anywhere), process, work.by_process)
    return awaited
