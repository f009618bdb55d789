"""Narrows a fatal fault down to the launches that can have caused it."""

import time
from typing import Any

import numpy as np

from cudaviz.capture import _native, cuda
from cudaviz.capture._native import CallKind
from cudaviz.capture.decoding.decoder import Decoder
from cudaviz.capture.decoding.work import Records, Work, join_work, unanswered
from cudaviz.capture.native import UNKNOWN

# The statuses after which a context is of no more use. The driver and the runtime agree on them.
FATAL_STATUSES = (700, 702, 710, 714, 715, 716, 717, 718, 719)

_MAX_UNTIMED = 50_000
_MAX_WAITS_REMEMBERED = 4096
_MAX_SUSPECTS = 256
_COLUMNS = ["generation", "kernel", "stream", "process", "thread", "device", "stack_id"]


class FaultWatch:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._untimed = join_work()
        # By (kind, id of a stream or context): what was launched before this time has finished.
        self._finished_before: dict[tuple[int, int], int] = {}
        self._heard = 0
        self._is_reported = False

    def hear(self, status: int) -> None:
        """Of a status that the native recorder may not have seen."""
        if status in FATAL_STATUSES:
            self._heard = self._heard or status

    def is_new(self) -> bool:
        return not self._is_reported and bool(_native.fatal_status() or self._heard)

    def follow(self, calls: Records, kernels: Work) -> None:
        if len(kernels) and not (is_timed := kernels.is_timed).all():
            self._untimed = join_work(self._untimed, kernels[~is_timed])[-_MAX_UNTIMED:]
        for kind, field in ((CallKind.stream, "stream"), (CallKind.device, "context")):
            waits = np.flatnonzero(calls["kind"] == kind)
            waits = waits[~calls["failed"][waits]]
            for key, start_ns in zip(
                calls[field][waits].tolist(), calls["start_ns"][waits].tolist(), strict=True
            ):
                self._finished_before[kind, key] = start_ns
        if len(self._finished_before) > _MAX_WAITS_REMEMBERED:
            latest = sorted(self._finished_before.items(), key=lambda item: -item[1])
            self._finished_before = dict(latest[: _MAX_WAITS_REMEMBERED // 2])

    def suspects(self, *, is_explained: bool) -> list[dict[str, Any]]:
        """Rows of `faults`, once. A trapped assertion has named its launch already."""
        self._is_reported = True
        if is_explained:
            return []
        fault = dict(
            time_ns=time.time_ns(), error=cuda.error_name(_native.fatal_status() or self._heard)
        )
        pending = self._decoder.joiner.pending
        work = join_work(self._untimed, unanswered(pending[pending["kind"] == CallKind.launch]))
        work = work[first_unfinished(work.calls, _native.breadcrumbs(), self._finished_before)]
        if not len(work):
            return [dict(fault, certain=False)]
        launches = self._decoder.launch_table(work[:_MAX_SUSPECTS]).select(_COLUMNS).to_pylist()
        return [dict(fault, **launch, certain=len(work) == 1) for launch in launches]


def first_unfinished(
    calls: Records, crumbs: dict[int, int], finished_before: dict[tuple[int, int], int]
) -> Any:
    """On each stream, the rows between its last breadcrumb and the next that never came."""
    # A graph's nodes share their launch's generation, which the decoder keeps in `operand`.
    numbers = np.where(calls["operand"] == UNKNOWN, calls["generation"], calls["operand"])
    suspects: list[int] = []
    for stream in np.unique(calls["stream"]).tolist():
        rows = np.flatnonzero(calls["stream"] == stream)
        rows = rows[np.argsort(numbers[rows], kind="stable")]
        waited_ns = max(
            finished_before.get((CallKind.stream, stream), UNKNOWN),
            finished_before.get((CallKind.device, int(calls["context"][rows[0]])), UNKNOWN),
        )
        rows = rows[calls["end_ns"][rows] >= waited_ns]
        if stream in crumbs:
            # A breadcrumb holds the low 32 bits.
            rows = rows[(numbers[rows] - crumbs[stream]).astype(np.int32) > 0]
        run, crumbed = numbers[rows], calls[rows]
        is_fenced = (crumbed["crumb_after"][:-1] | crumbed["crumb_before"][1:]) & (
            run[1:] != run[:-1]
        )
        suspects += rows[: np.argmax(is_fenced) + 1 if is_fenced.any() else None].tolist()
    return np.array(sorted(suspects, key=lambda row: numbers[row]), np.int64)
