"""Narrows a fatal fault down to the launches that can have caused it."""

import time
from typing import Any

import numpy as np

from cudaviz.capture import _native
from cudaviz.capture._native import CallKind
from cudaviz.capture.core.decoding.decoder import Decoder
from cudaviz.capture.core.decoding.work import NO_WORK, Records, joined, where
from cudaviz.capture.driver import cuda
from cudaviz.capture.native import UNKNOWN
from cudaviz.trace.columns import Ints

# The statuses after which a context is of no more use. The driver and the runtime agree on them.
FATAL_STATUSES = (700, 702, 710, 714, 715, 716, 717, 718, 719)

_MAX_UNTIMED = 20_000
_MAX_WAITS_REMEMBERED = 4096
_MAX_SUSPECTS = 256
_COLUMNS = ["generation", "kernel", "stream", "process", "thread", "device", "stack_id"]

# For "stream" and "context", by id: what was launched there before this time has finished.
Waited = dict[str, dict[int, int]]


class FaultWatch:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._untimed = NO_WORK
        self._waited: Waited = {"stream": {}, "context": {}}
        self._heard = 0
        self._is_reported = False

    def hear(self, status: int) -> None:
        """Of a status that the native recorder may not have seen."""
        if status in FATAL_STATUSES:
            self._heard = self._heard or status

    def is_new(self) -> bool:
        return not self._is_reported and bool(_native.fatal_status() or self._heard)

    def follow(self, calls: Records, kernels: Records) -> None:
        if len(untimed := where(kernels, kernels["activity"]["end_ns"], 0)):
            self._untimed = joined(self._untimed, untimed)[-_MAX_UNTIMED:]
        for kind, field in ((CallKind.stream, "stream"), (CallKind.device, "context")):
            waits, times = where(calls, calls["kind"], kind), self._waited[field]
            waits = where(waits, waits["failed"], False)
            times.update(zip(waits[field].tolist(), waits["start_ns"].tolist(), strict=True))
            if len(times) > _MAX_WAITS_REMEMBERED:
                latest = sorted(times.items(), key=lambda item: -item[1])
                self._waited[field] = dict(latest[: _MAX_WAITS_REMEMBERED // 2])

    def suspects(self, *, is_explained: bool) -> list[dict[str, Any]]:
        """Rows of `faults`, once. A trapped assertion has named its launch already."""
        self._is_reported = True
        if is_explained:
            return []
        error = cuda.error_name(_native.fatal_status() or self._heard)
        fault = dict(time_ns=time.time_ns(), error=error)
        work = joined(self._untimed, self._decoder.queued_kernels())
        work = work[first_unfinished(work["call"], _native.progress_markers(), self._waited)]
        if not len(work):
            return [dict(fault, certain=False)]
        launches = self._decoder.rows.launches(work[:_MAX_SUSPECTS]).select(_COLUMNS).to_pylist()
        return [dict(fault, **launch, certain=len(work) == 1) for launch in launches]


def first_unfinished(calls: Records, markers: dict[int, int], waited: Waited) -> Ints:
    """On each stream, the rows between its last progress marker and the next, which never came."""
    # A graph's nodes share their call, and so its generation.
    generations = calls["generation"]
    suspects: list[int] = []
    for stream in np.unique(calls["stream"]).tolist():
        rows = np.flatnonzero(calls["stream"] == stream)
        rows = rows[np.argsort(generations[rows], kind="stable")]
        waited_ns = max(
            waited["stream"].get(stream, UNKNOWN),
            waited["context"].get(int(calls["context"][rows[0]]), UNKNOWN),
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
