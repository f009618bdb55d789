"""Narrows a fatal fault down to the launches that can have caused it."""

import os
import sys

import numpy as np

from cudaviz.capture import _native
from cudaviz.capture.core.native_rows import Records, launch_rows
from cudaviz.capture.core.source import Cause, News, Source
from cudaviz.capture.driver import cuda
from cudaviz.debugging.assertions.monitor import monitor
from cudaviz.errors import DeviceAssertionError
from cudaviz.trace.columns import Ints, Row

_MAX_SUSPECTS = 256
_COLUMNS = ["generation", "kernel", "stream", "process", "thread", "device", "stack_id"]

# For "stream" and "context", by id: what was launched there before this time has finished.
Waited = dict[str, dict[int, int]]


class FaultSource(Source):
    def collect(self, news: News) -> None:
        # A trapped assertion has named its launch already.
        if news.new_fault and not monitor.has_trapped:
            news.rows["faults"] += _suspects(news.collector, news.new_fault)

    def explain(self, error: BaseException) -> Cause | None:
        """cuBLAS, cuFFT and PyTorch have errors of their own for a dead context."""
        if isinstance(error, DeviceAssertionError):
            return None
        is_gpu_librarys = type(error).__module__.startswith(("cupy", "cuda", "numba", "torch"))
        is_torchs = "torch" in sys.modules and type(error) is RuntimeError and "CUDA" in str(error)
        is_fatal = vars(error).get("status") in _native.FATAL_STATUSES
        return "fault" if is_gpu_librarys or is_torchs or is_fatal else None


def _suspects(collector: _native.Collector, status: int) -> list[Row]:
    fault = dict(time_ns=_native.now_ns(), error=cuda.error_name(status), process=os.getpid())
    work, streams, contexts = collector.fault_clues()
    waited = dict(stream=streams, context=contexts)
    work = work[first_unfinished(work["call"], _native.progress_markers(), waited)]
    launches = launch_rows(collector.decoder, work[:_MAX_SUSPECTS])
    named = [{column: launch[column] for column in _COLUMNS} for launch in launches]
    return [dict(fault, **launch, certain=len(work) == 1) for launch in named or [{}]]


def first_unfinished(calls: Records, markers: dict[int, int], waited: Waited) -> Ints:
    """On each stream, the rows between its last progress marker and the next, which never came."""
    # A graph's nodes share their call, and so its generation.
    generations = calls["generation"]
    suspects: list[int] = []
    for stream in np.unique(calls["stream"]).tolist():
        rows = np.flatnonzero(calls["stream"] == stream)
        rows = rows[np.argsort(generations[rows], kind="stable")]
        waited_ns = max(
            waited["stream"].get(stream, _native.UNKNOWN),
            waited["context"].get(int(calls["context"][rows[0]]), _native.UNKNOWN),
        )
        rows = rows[calls["end_ns"][rows] >= waited_ns]
        if stream in markers:
            # A progress marker holds the low 32 bits.
            rows = rows[(generations[rows] - markers[stream]).astype(np.int32) > 0]
        run = calls[rows]
        is_fenced = run["marker_after"][:-1] | run["marker_before"][1:]
        is_fenced &= run["generation"][:-1] != run["generation"][1:]
        suspects += rows[: np.argmax(is_fenced) + 1 if is_fenced.any() else None].tolist()
    return np.array(sorted(suspects, key=lambda row: generations[row]), np.int64)
