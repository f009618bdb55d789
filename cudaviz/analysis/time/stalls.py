"""Each time that the host stopped for the GPU, and what could have been done meanwhile.

Blocked time is not lost time: a host that waits for a busy GPU has lost nothing. Time is lost if
other streams went without work (`serialised`), or if the GPU then ran dry (`drained`).
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cudaviz.analysis.time.cost_by_line import CostByLine
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.analysis.time.lookups import (
    Coverage,
    TimeIndex,
    compact,
    constant,
    is_constant,
    pairs,
    pick,
)
from cudaviz.analysis.time.waits import Waits
from cudaviz.analysis.time.work import UNKNOWN, threads_of
from cudaviz.trace.columns import Ints, Mask, ints, is_label
from cudaviz.trace.host_time import HOST_COPIES

# Room for a complex number, or the handful of counts that a library fetches.
SCALAR_BYTES = 64
# Below this, pinning the host's side gains nothing to speak of.
BULK_BYTES = 64 * 1024
# `.get()` synchronises this soon after its copy returns.
_SAME_CALL_NS = 10_000_000
# A thread that launches nothing for this long had nothing to launch.
_RESUMES_NS = 500_000_000
# If the host then works this many times as long as it waited, that work keeps the GPU idle.
_EVEN_TURN = 3


@dataclass(frozen=True)
class Stalls:
    """A copy and the sync that the same call makes after it are one stall."""

    start: Ints
    end: Ints
    place: Ints
    cell: Ints
    stack: Ints
    # The one of the `Waits` in which the host was held up.
    wait: Ints
    # Items of work, or -1: the stall's own copy, and the thread's next launch.
    copy: Ints
    resumed: Ints
    synced: Mask
    on_event: Mask
    # Of the copy, and 0 where there is none or its size is unknown.
    bytes: Ints
    pageable: Mask
    download: Mask
    serialised: Ints
    drained: Ints

    @property
    def scalar(self) -> Mask:
        return (self.bytes > 0) & (self.bytes <= SCALAR_BYTES)

    @property
    def wants_pinning(self) -> Mask:
        """Copies that are slow, or that block against the caller's wish, for being pageable."""
        return self.pageable & ~self.scalar & ((self.bytes >= BULK_BYTES) | ~self.synced)

    def by_line(self, timeline: GpuTimeline, chosen: Ints, **figures: Ints | Mask) -> CostByLine:
        """The chosen stalls at their own lines, with their blocked time as the duration."""
        columns: dict[str, Any] = dict(
            place=self.place, cell=self.cell, start=self.start, end=self.end
        )
        columns |= dict(stack=self.stack, bytes=self.bytes, duration=self.end - self.start)
        columns |= dict(item=np.where(self.copy >= 0, self.copy, self.resumed), **figures)
        return CostByLine(timeline, **{name: pick(each, chosen) for name, each in columns.items()})


def find_stalls(timeline: GpuTimeline, waits: Waits) -> Stalls:
    work, rows, syncs = timeline.work, waits.table, len(waits.sync_rows)
    start, end = ints(rows, "start_ns").copy(), ints(rows, "end_ns")
    process, place = compact(rows, "process"), timeline.places(rows)
    thread = threads_of(rows)
    copy = np.append(np.full(syncs, -1), work.copy_items(waits.copy_rows))
    wait = np.arange(len(copy))

    # Each sync takes over the copy that it ends.
    closers, closed = _syncs_that_end_copies(timeline, thread[:syncs], start[:syncs], place[:syncs])
    copy[closers], start[closers] = closed, work.launch[closed]
    wait_of_copy = np.full(len(work) - work.kernels, -1)
    timed = syncs + np.flatnonzero(copy[syncs:] >= 0)
    wait_of_copy[copy[timed] - work.kernels] = timed
    absorbed = wait_of_copy[closed - work.kernels]
    wait[closers[absorbed >= 0]] = absorbed[absorbed >= 0]
    kept = np.delete(np.arange(len(copy)), absorbed[absorbed >= 0])

    start, end, process, thread, copy, wait = (
        pick(column, kept) for column in (start, end, process, thread, copy, wait)
    )
    cell = timeline.cells(process, start)
    resumed = work.by_thread.first_after(thread, end - 1)
    (going_on,) = np.nonzero(resumed >= 0)
    later = resumed[going_on]
    stopped = (timeline.cell[later] != cell[going_on]) | (
        work.launch[later] - end[going_on] > _RESUMES_NS
    )
    resumed[going_on[stopped]] = -1

    (copying,) = np.nonzero(copy >= 0)
    copy_rows = work.rows(copy[copying])

    def of_copy(values: NDArray[Any]) -> NDArray[Any]:
        result = np.zeros(len(copy), values.dtype)
        result[copying] = values[copy_rows]
        return result

    return Stalls(
        start=start,
        end=end,
        place=pick(place, kept),
        cell=cell,
        stack=pick(compact(rows, "stack_id", UNKNOWN), kept),
        copy=copy,
        wait=wait,
        resumed=resumed,
        synced=kept < syncs,
        on_event=is_label(rows, "kind", "event")[kept],
        bytes=of_copy(ints(timeline.copies, "bytes")),
        pageable=of_copy(np.asarray(timeline.copies["pageable"].fill_null(False))),
        download=of_copy(is_label(timeline.copies, "kind", "device_to_host")),
        serialised=_serialised(timeline, waits, start, end, wait, copy, resumed),
        drained=_drained(timeline, start, end, resumed),
    )


def taken_over(timeline: GpuTimeline, stalls: Stalls, own: Ints) -> tuple[int, list[int]]:
    """What removing only these stalls gains, and the places that would then wait in their stead.

    Without a stall the host gets ahead only as far as its next one at another line.
    """
    is_elsewhere = ~np.isin(stalls.place, pd.unique(stalls.place[own]))
    (others,) = np.nonzero(is_elsewhere & (stalls.resumed >= 0))
    if not len(others):
        return int(stalls.drained[own].sum()), []
    own, threads = own[stalls.drained[own] > 0], timeline.work.thread
    start, end, resumed, drained = (
        each[own] for each in (stalls.start, stalls.end, stalls.resumed, stalls.drained)
    )
    later = TimeIndex(threads[stalls.resumed[others]], stalls.start[others])
    thread, horizon = threads[resumed], 2 * end - start
    following = later.first_after(thread, end - 1)
    reached = np.where(following >= 0, stalls.start[others[following]], horizon)
    gained = np.minimum(timeline.idle_ns(resumed, start, np.minimum(reached, horizon)), drained)
    held = Counter[Any]()
    within_reach = later.count_until(thread, end - 1), later.count_until(thread, horizon)
    for owners, positions in pairs(*within_reach):
        places = stalls.place[others[later.events_at(positions)]]
        met = pd.DataFrame(dict(owner=owners, place=places, lost=(drained - gained)[owners]))
        held.update(met.drop_duplicates().groupby("place", sort=False)["lost"].sum().to_dict())
    lost = (drained - gained).sum()
    return int(gained.sum()), [place for place, its in held.items() if 2 * its > lost]


def _syncs_that_end_copies(
    timeline: GpuTimeline, thread: Ints, start: Ints, place: Ints
) -> tuple[Ints, Ints]:
    work = timeline.work
    latest = work.by_thread.last_until(thread, start)
    (syncs,) = np.nonzero(latest >= work.kernels)
    items = latest[syncs]
    rows = work.rows(items)
    same_call = (
        is_label(timeline.copies, "kind", *HOST_COPIES)[rows]
        & (timeline.place[items] == place[syncs])
        & (start[syncs] - ints(timeline.copies, "return_ns")[rows] <= _SAME_CALL_NS)
    )
    items, first = np.unique(items[same_call], return_index=True)
    return syncs[same_call][first], items


def _serialised(
    timeline: GpuTimeline,
    waits: Waits,
    start: Ints,
    end: Ints,
    wait: Ints,
    copy: Ints,
    resumed: Ints,
) -> Ints:
    """Kernel time that other streams were given soon after a stall, having sat idle through it."""
    work = timeline.work
    if is_constant(work.lane):
        return constant(0, len(start))
    lost, length = np.zeros(len(start), np.int64), end - start
    (stalls,) = np.nonzero(resumed >= 0)
    holder = waits.awaited(wait[stalls])
    holder = np.where(holder >= 0, holder, copy[stalls])
    stalls, held_lane = stalls[holder >= 0], work.lane[holder[holder >= 0]]
    if not len(stalls):
        return lost
    thread = pick(work.thread, resumed[stalls])
    firsts = work.by_thread.count_until(thread, end[stalls] - 1)
    lasts = work.by_thread.count_until(thread, (end + length)[stalls])
    busy = Coverage(work.lane, work.start, work.end)
    for owners, positions in pairs(firsts, lasts):
        stall, item = stalls[owners], work.by_thread.events_at(positions)
        elsewhere = (item < work.kernels) & (work.lane[item] != held_lane[owners])
        elsewhere &= timeline.cell[item] == timeline.cell[resumed[stall]]
        stall, item = stall[elsewhere], item[elsewhere]
        starved = 2 * busy.between(work.lane[item], start[stall], end[stall]) < length[stall]
        np.add.at(lost, stall[starved], (work.end[item] - work.start[item])[starved])
    return lost.clip(max=length)


def _drained(timeline: GpuTimeline, start: Ints, end: Ints, resumed: Ints) -> Ints:
    """Idle time that the host would have filled, had it been ahead by the length of the stall."""
    lost = np.zeros(len(start), np.int64)
    (stalls,) = np.nonzero(resumed >= 0)
    if len(stalls):
        start, end, resumed = start[stalls], end[stalls], resumed[stalls]
        last_start = np.zeros(timeline.cell_count, np.int64)
        np.maximum.at(last_start, timeline.cell, timeline.work.start)
        horizon = np.minimum(2 * end - start, last_start[timeline.cell[resumed]])
        lost[stalls] = np.minimum(timeline.idle_ns(resumed, start, horizon), end - start)
        work, samples = timeline.work, timeline.tables.stored("samples")
        sampled = Coverage(threads_of(samples), ints(samples, "start_ns"), ints(samples, "end_ns"))
        working = sampled.between(pick(work.thread, resumed), end, work.launch[resumed])
        lost[stalls[working > _EVEN_TURN * (end - start)]] = 0
    return lost
