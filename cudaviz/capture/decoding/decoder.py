"""Turns each drain of the native journals into one batch of frames."""

import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from cudaviz.capture import _native
from cudaviz.capture._native import CallKind
from cudaviz.capture.decoding.resources import ResourceBook
from cudaviz.capture.decoding.rows import RowMaker
from cudaviz.capture.decoding.work import Records, Work, WorkJoiner, no_calls
from cudaviz.capture.native import UNKNOWN
from cudaviz.capture.stack_book import StackBook
from cudaviz.trace.columns import Rows, conform
from cudaviz.trace.tables import Tables

if TYPE_CHECKING:
    from cudaviz.capture._native import Drained

# GPU times are interpolated onto the host's clock, and may be a little off.
_CLOCK_SLACK_NS = 10**9


class Decoder:
    def __init__(self, process: int, start_ns: int) -> None:
        self.stacks = StackBook()
        self.resources = ResourceBook(process)
        self.rows = RowMaker(process, self.resources)
        self.joiner = WorkJoiner()
        self.thread_names: dict[int, str | None] = {}
        # The threads that have called the driver.
        self.cuda_threads: set[int] = set()
        self._open_ranges: Records = no_calls()
        self._process, self._start_ns = process, start_ns

    def decode(self, drained: "Drained", now_ns: int) -> tuple[dict[str, Rows], Work]:
        """The frames that are complete, and the kernels among them."""
        calls, memory, ranges = drained["calls"], drained["memory"], drained["ranges"]
        self._open_ranges = drained["open_ranges"]
        self.rows.names += drained["names"]
        self.resources.add(drained["resources"], self.rows.names)
        frames = self.stacks.add(drained["frames"])

        self._blank_impossible_times(drained["activities"], now_ns)
        work = self.joiner.add(calls, drained["activities"])
        _number_kernels(work)
        frames |= self._work_frames(work)
        if len(calls):
            frames |= self.rows.host_calls(calls)
        if len(memory):
            frames["allocator"] = self.rows.allocator(memory)
        if len(ranges):
            frames["ranges"] = self.rows.ranges(ranges)
        frames |= self.resources.take_changes()

        self.cuda_threads |= (callers := _threads_in(calls))
        frames["threads"] = self.new_threads(callers | _threads_in(memory) | _threads_in(ranges))
        is_kernel = work.is_kernel
        frames = {name: rows for name, rows in frames.items() if len(rows)}
        return frames, work if is_kernel.all() else work[is_kernel]

    def outstanding(self) -> Tables:
        """The launches and NVTX ranges that have not ended, as far as is known."""
        frames = self._work_frames(self.joiner.outstanding())
        if len(self._open_ranges):
            frames["ranges"] = self.rows.ranges(self._open_ranges)
        return Tables(frames)

    def launch_table(self, kernels: Work) -> pa.Table:
        return conform("launches", self.rows.launches(kernels))

    def standing_rows(self) -> dict[str, Rows]:
        """The streams, contexts and threads that a recording which starts now would not hear of."""
        names = self.thread_names.items()
        return {
            **{frame: list(rows.values()) for frame, rows in self.resources.live.items()},
            "threads": [dict(id=id, process=self._process, name=name) for id, name in names],
        }

    def _work_frames(self, work: Work) -> dict[str, Rows]:
        is_kernel = work.is_kernel
        if is_kernel.all():
            return {"launches": self.rows.launches(work)} if len(work) else {}
        return {
            "launches": self.rows.launches(work[is_kernel]) if is_kernel.any() else [],
            "copies": self.rows.copies(work[~is_kernel]),
        }

    def new_threads(self, threads: set[int]) -> list[dict[str, Any]]:
        """Rows for those of `threads` that have none yet."""
        if not (new := threads - self.thread_names.keys()):
            return []
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        self.thread_names |= {thread: names.get(thread) for thread in new}
        return [dict(id=thread, process=self._process, name=names.get(thread)) for thread in new]

    def _blank_impossible_times(self, activities: Records, now_ns: int) -> None:
        """CUPTI gives 0 for a time that it lost, and another profiler may swap in its own clock."""
        starts, ends = activities["start_ns"], activities["end_ns"]
        impossible = (starts < self._start_ns - _CLOCK_SLACK_NS) | (ends < starts)
        impossible |= ends > now_ns + _CLOCK_SLACK_NS
        starts[impossible] = ends[impossible] = 0


def _number_kernels(work: Work) -> None:
    """Give a generation to each kernel with no launch of its own, such as a graph's node.

    The generation of the call moves to `operand`, as breadcrumbs count calls.
    """
    calls = work.calls
    calls["operand"] = calls["generation"]
    shared = (calls["kind"] != CallKind.launch) | (calls["generation"] == UNKNOWN)
    if count := int((unnumbered := shared & work.is_kernel).sum()):
        calls["generation"][unnumbered] = _native.take_generations(count) + np.arange(count)


def _threads_in(records: Records) -> set[int]:
    threads = records["thread"]
    changes = threads[1:][threads[1:] != threads[:-1]]
    return {*threads[:1].tolist(), *np.unique(changes).tolist()} - {UNKNOWN}
