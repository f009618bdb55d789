"""Reads the mailboxes, ties each failure to its launch, and knows who has yet to hear of it."""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaviz.capture import _native
from cudaviz.capture.core.native_rows import Records
from cudaviz.capture.driver import cuda
from cudaviz.debugging.assertions import prelude
from cudaviz.debugging.assertions.failure import Failure, error_text
from cudaviz.debugging.assertions.mailbox import DEVICE_BYTES, LAUNCH_SLOTS, Mailbox, Mode
from cudaviz.debugging.launch_log import Batch
from cudaviz.trace.columns import Row

_MAX_FAILURES_KEPT = 10_000
_MAX_SOURCES = 1024
PATIENCE_S = 10.0
# By the time of an error the GPU has been waited for, so only other threads' work is left.
_ANSWER_S = 2.0


class Monitor:
    """One for the process, as kernels outlive the recording that compiled them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._mailboxes: dict[int, Mailbox] = {}
        self._sources: dict[str, str] = {}
        self._mode: Mode | None = None
        self._is_enabled = True
        # For each report that is still being counted, by context and slot, its launch so far.
        self._open: dict[tuple[int, int], list[Row]] = {}
        self._history: deque[Failure] = deque(maxlen=_MAX_FAILURES_KEPT)
        self._unraised: list[Failure] = []
        # A launching thread must not read its results just because another heard first.
        self._owed: dict[int, list[Failure]] = {}
        self._last_raised: list[Failure] = []
        self.has_trapped = False

    @property
    def is_listening(self) -> bool:
        return self._is_enabled and bool(self._mode)

    @property
    def is_in_use(self) -> bool:
        """Whether any kernel can report."""
        return bool(self._mailboxes)

    @property
    def has_news(self) -> bool:
        # A harvest silences the alarm before it opens the reports.
        with self._lock:
            return bool(self._open) or any(box.alarm for box in list(self._mailboxes.values()))

    def set_mode(self, mode: Mode | None) -> None:
        """None while no recording runs."""
        with self._lock:
            self._mode = mode
            if mode is None:
                self._owed = {
                    threading.get_native_id(): self._owed.get(threading.get_native_id(), [])
                }
            self._publish()

    def set_enabled(self, is_enabled: bool) -> None:
        with self._lock:
            self._is_enabled = is_enabled
            self._publish()

    def device_bytes(self) -> dict[int, int]:
        devices = [box.device for box in list(self._mailboxes.values())]
        return {device: devices.count(device) * DEVICE_BYTES for device in devices}

    def mailbox(self) -> Mailbox:
        """The current context's."""
        context = cuda.checked(cuda.driver.cuCtxGetCurrent())
        context_id = int(cuda.checked(cuda.driver.cuCtxGetId(context)))
        with self._lock:
            if context_id not in self._mailboxes:
                self._mailboxes[context_id] = Mailbox(int(context), context_id)
                self._publish()
            return self._mailboxes[context_id]

    def connect(self, module: Any, source: str) -> None:
        with _native.quiet():
            variable = module.get_global_var(prelude.MAILBOX_VARIABLE)
        self.mailbox().point_at_self(int(variable))
        with self._lock:
            self._sources[prelude.filename_of(source)] = source
            if len(self._sources) > _MAX_SOURCES:
                del self._sources[next(iter(self._sources))]

    def harvest(
        self, decoder: _native.Decoder | None, kernels: Records, *, is_final: bool
    ) -> list[Failure]:
        """The failures whose launches have ended, or with `is_final` all of them."""
        if not self.has_news:
            return []
        with self._lock:
            # Every wait must keep raising from the alarm's end until the failures are published.
            _native.set_pending_assertions(True, [])
            try:
                failures = [
                    failure
                    for box in self._mailboxes.values()
                    for failure in self._read(box, decoder, kernels, is_final)
                ]
                failures.sort(key=lambda failure: failure.row["caller"] or sys.maxsize)
                self._history += failures
                self.has_trapped |= any(failure.row["trapped"] for failure in failures)
                self._unraised += failures[: _MAX_FAILURES_KEPT - len(self._unraised)]
            finally:
                self._publish()
        return failures

    def harvest_unrecorded(self) -> None:
        """For kernels that use the header while no recording runs."""
        cuda.wait_for_contexts(
            [box.context for box in self._mailboxes.values() if box.alarm], PATIENCE_S
        )
        self.harvest(None, np.zeros(0, _native.WORK), is_final=True)

    def take_unraised(self, *, or_repeat: bool = False) -> list[Failure]:
        """What the calling thread must now raise. `or_repeat` is for a wait that already failed."""
        thread = threading.get_native_id()
        with self._lock:
            fresh, self._unraised = self._unraised, []
            for failure in fresh:
                if failure.row["thread"] not in (None, thread):
                    self._owed.setdefault(failure.row["thread"], []).append(failure)
            failures = self._owed.pop(thread, []) + fresh
            self._owed = {key: owed for key, owed in self._owed.items() if _is_alive(key)}
            self._last_raised = failures or self._last_raised
            self._publish()
            return self._last_raised if or_repeat else failures

    def report(self, failures: Sequence[Failure]) -> str:
        """The error's text. A later launch may have ended a context, so each is asked."""
        if any(failure.row["trapped"] for failure in failures):
            return error_text(failures, None)
        contexts = {failure.context for failure in failures}
        return error_text(failures, cuda.wait_for_contexts(contexts, _ANSWER_S))

    def read_history(self) -> list[Failure]:
        with self._lock:
            # With no recording to raise them, asking the registry is how failures are heard of.
            if self._mode is None:
                self.take_unraised()
            return list(self._history)

    def clear_history(self) -> None:
        self._history.clear()

    def tell_of_unseen(self) -> None:
        if self.has_news:
            self.harvest_unrecorded()
        if failures := self.take_unraised():
            print(f"DeviceAssertionError: {self.report(failures)}", file=sys.stderr)

    def abandon(self) -> None:
        """For a forked child, which has none of the contexts."""
        _native.watch_assertion_flags([])
        is_enabled = self._is_enabled
        self.__init__()  # type: ignore[misc]
        self.set_enabled(is_enabled)

    def _publish(self) -> None:
        compiled = self._mode or Mode.plain
        explicit = Mode.recover if self._mode is None else compiled
        for box in self._mailboxes.values():
            box.set_modes(*((compiled, explicit) if self._is_enabled else (Mode.plain, Mode.plain)))
        _native.watch_assertion_flags([box.alarm_address for box in self._mailboxes.values()])
        owed = [thread for thread, failures in self._owed.items() if failures]
        _native.set_pending_assertions(bool(self._unraised or self._open), owed)

    def _read(
        self, box: Mailbox, decoder: _native.Decoder | None, kernels: Records, is_final: bool
    ) -> list[Failure]:
        reports, ended = box.reports(), []
        found = _launches_by_grid(box, reports, decoder, kernels)
        for slot, report in reports.items():
            launches = self._open.setdefault((box.context_id, slot), [])
            launches[2:] = []
            launches += found.get(int(report["grid_id"]), [])
            # A graph's replays share their grid ids, and the spare slots serve many launches.
            is_over = launches and launches[0]["end_ns"] and not launches[0]["graph"]
            if is_final or (is_over and slot < LAUNCH_SLOTS):
                ended.append(slot)
        if not ended:
            return []

        is_alive = decoder is None or box.context_id in decoder.live_contexts()
        tallies = box.take_tallies(ended, is_alive=is_alive)
        # A launch takes a second slot for one site if an earlier slot is freed while it runs.
        places: dict[object, list[int]] = {}
        for place, slot in enumerate(ended):
            report = reports[slot]
            site = [report[field].split(b"\0")[0] for field in ("file", "message")]
            places.setdefault(
                (*site, report["line"], report["grid_id"], slot < LAUNCH_SLOTS), []
            ).append(place)
        launches_of = {slot: self._open.pop((box.context_id, slot)) for slot in ended}
        return [
            Failure.of(
                reports[slot := ended[same[0]]],
                None if tallies is None else tallies[same],
                _one_launch(launches_of[slot], is_shared=slot >= LAUNCH_SLOTS),
                box,
                self._sources,
            )
            for same in places.values()
        ]


def _launches_by_grid(
    box: Mailbox, reports: dict[int, Any], decoder: _native.Decoder | None, kernels: Records
) -> dict[int, list[Row]]:
    if decoder is None or not len(kernels) or not reports:
        return {}
    wanted = np.isin(
        kernels["activity"]["grid_id"], [int(each["grid_id"]) for each in reports.values()]
    )
    guilty = kernels[
        wanted & np.isin(kernels["call"]["context"], [box.context_id, _native.UNKNOWN])
    ]
    found: dict[int, list[Row]] = {}
    rows = Batch(decoder, guilty, with_stacks=True).rows() if len(guilty) else []
    for grid_id, row in zip(guilty["activity"]["grid_id"].tolist(), rows, strict=True):
        found.setdefault(grid_id, []).append(row)
    return found


def _one_launch(candidates: list[Row], *, is_shared: bool) -> Row:
    if not candidates:
        return {}
    return (
        candidates[0]
        if len(candidates) == 1 and not is_shared
        else dict(candidates[0], generation=None)
    )


def _is_alive(thread: int) -> bool:
    return os.path.exists(f"/proc/self/task/{thread}")


monitor = Monitor()
atexit.register(monitor.tell_of_unseen)
os.register_at_fork(after_in_child=monitor.abandon)
