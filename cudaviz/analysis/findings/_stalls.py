"""Each time that the host stopped for the GPU, and what could have been done meanwhile.

Blocked time is not lost time: a host that waits for a busy GPU has lost nothing. Time is lost if
other streams went without work (`serialised`), or if the GPU then ran dry (`drained`).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaviz.analysis.findings._scene import Scene, scene_of
from cudaviz.analysis.findings._tally import Tally
from cudaviz.analysis.lookups import Coverage, pairs, sums, within
from cudaviz.analysis.waits import HOST_COPIES, find_waits
from cudaviz.analysis.work import UNKNOWN, Work, kept_for_latest
from cudaviz.trace.columns import Ints, Mask, ints, is_label
from cudaviz.trace.tables import Tables

# Room for a complex number, or the handful of counts that a library fetches.
SCALAR_BYTES = 64
# Below this, pinning the host's side gains nothing to speak of.
BULK_BYTES = 64 * 1024
# `.get()` synchronises this soon after its copy returns.
_SAME_CALL_NS = 10_000_000
# A thread that launches nothing for this long had nothing to launch.
_RESUMES_NS = 500_000_000


@dataclass(frozen=True)
class Stalls:
    """A copy and the sync that the same call makes after it are one stall."""

    start: Ints
    end: Ints
    place: Ints
    cell: Ints
    stack: Ints
    # Items of work, or -1: the stall's own copy, what filled it, and the thread's next launch.
    copy: Ints
    awaited: Ints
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

    def tally(self, tables: Tables, chosen: Ints, **figures: Ints | Mask) -> Tally:
        """The chosen stalls at their own lines, with their blocked time as the duration."""
        columns: dict[str, Any] = dict(
            place=self.place, cell=self.cell, start=self.start, end=self.end
        )
        columns |= dict(stack=self.stack, bytes=self.bytes, duration=self.end - self.start)
        columns |= figures
        return Tally(tables, **{name: each[chosen] for name, each in columns.items()})


@kept_for_latest
def stalls_of(tables: Tables) -> Stalls:
    scene, waits = scene_of(tables), find_waits(tables)
    work, rows, syncs = scene.work, waits.table, len(waits.sync_rows)
    start, end = ints(rows, "start_ns").copy(), ints(rows, "end_ns")
    process, place = ints(rows, "process"), scene.places(rows)
    thread = within(process, ints(rows, "thread", UNKNOWN))
    copy = np.append(np.full(syncs, -1), work.copy_items(waits.copy_rows))
    awaited = waits.awaited.copy()

    # Each sync takes over the copy that it ends.
    closers, closed = _syncs_that_end_copies(scene, thread[:syncs], start[:syncs], place[:syncs])
    copy[closers], start[closers] = closed, work.launch[closed]
    wait_of_item = np.full(len(work) + 1, -1)
    wait_of_item[copy[syncs:]] = np.arange(syncs, len(copy))
    absorbed = wait_of_item[closed]
    awaited[closers[absorbed >= 0]] = awaited[absorbed[absorbed >= 0]]
    keep = np.ones(len(copy), bool)
    keep[absorbed[absorbed >= 0]] = False

    start, end, process, thread, copy = (a[keep] for a in (start, end, process, thread, copy))
    cell, awaited = scene.cells(process, start), awaited[keep]
    resumed = work.by_thread.first_after(thread, end - 1)
    (going_on,) = np.nonzero(resumed >= 0)
    later = resumed[going_on]
    stopped = (scene.cell[later] != cell[going_on]) | (
        work.launch[later] - end[going_on] > _RESUMES_NS
    )
    resumed[going_on[stopped]] = -1

    def of_copy(values: Ints | Mask) -> Ints:
        result = np.zeros(len(copy), np.int64)
        result[copy >= 0] = values[work.rows(copy[copy >= 0])]
        return result

    return Stalls(
        start=start,
        end=end,
        place=place[keep],
        cell=cell,
        stack=ints(rows, "stack_id", UNKNOWN)[keep],
        copy=copy,
        awaited=awaited,
        resumed=resumed,
        synced=np.flatnonzero(keep) < syncs,
        on_event=is_label(rows, "kind", "event")[keep],
        bytes=of_copy(ints(scene.copies, "bytes")),
        pageable=of_copy(np.asarray(scene.copies["pageable"].fill_null(False))).astype(bool),
        download=of_copy(is_label(scene.copies, "kind", "device_to_host")).astype(bool),
        serialised=_serialised(scene, start, end, np.where(awaited >= 0, awaited, copy), resumed),
        drained=_drained(scene, start, end, resumed),
    )


def _syncs_that_end_copies(
    scene: Scene, thread: Ints, start: Ints, place: Ints
) -> tuple[Ints, Ints]:
    work = scene.work
    latest = work.by_thread.last_until(thread, start)
    (syncs,) = np.nonzero(latest >= work.kernels)
    items = latest[syncs]
    rows = work.rows(items)
    same_call = (
        is_label(scene.copies, "kind", *HOST_COPIES)[rows]
        & (scene.place[items] == place[syncs])
        & (start[syncs] - ints(scene.copies, "return_ns")[rows] <= _SAME_CALL_NS)
    )
    items, first = np.unique(items[same_call], return_index=True)
    return syncs[same_call][first], items


def _serialised(scene: Scene, start: Ints, end: Ints, holder: Ints, resumed: Ints) -> Ints:
    """Kernel time that other streams were given soon after a stall, having sat idle through it."""
    work = scene.work
    lost = np.zeros(len(start), np.int64)
    (stalls,) = np.nonzero((holder >= 0) & (resumed >= 0))
    if not len(stalls) or _has_one_stream(work):
        return lost
    thread, length = work.thread[resumed[stalls]], end - start
    firsts = work.by_thread.count_until(thread, end[stalls] - 1)
    lasts = work.by_thread.count_until(thread, (end + length)[stalls])
    busy = Coverage(work.lane, work.start, work.end)
    for owners, positions in pairs(firsts, lasts):
        stall, item = stalls[owners], work.by_thread.order[positions]
        elsewhere = (item < work.kernels) & (work.lane[item] != work.lane[holder[stall]])
        elsewhere &= scene.cell[item] == scene.cell[resumed[stall]]
        stall, item = stall[elsewhere], item[elsewhere]
        starved = 2 * busy.between(work.lane[item], start[stall], end[stall]) < length[stall]
        lost += sums(stall[starved], (work.end[item] - work.start[item])[starved], len(lost))
    return lost.clip(max=length)


def _has_one_stream(work: Work) -> bool:
    return bool(work.lane.min() == work.lane.max())


def _drained(scene: Scene, start: Ints, end: Ints, resumed: Ints) -> Ints:
    """Idle time that the host would have filled, had it been ahead by the length of the stall."""
    lost = np.zeros(len(start), np.int64)
    (stalls,) = np.nonzero(resumed >= 0)
    if len(stalls):
        start, end, resumed = start[stalls], end[stalls], resumed[stalls]
        last_start = np.zeros(scene.cell_count, np.int64)
        np.maximum.at(last_start, scene.cell, scene.work.start)
        horizon = np.minimum(2 * end - start, last_start[scene.cell[resumed]])
        lost[stalls] = np.minimum(scene.idle_ns(resumed, start, horizon), end - start)
    return lost
