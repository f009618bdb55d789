"""Pinned memory that is changed or freed while a copy from it is still queued.

The host takes a fingerprint of the source as the copy is queued, and a probe behind the copy takes
one of what arrived. A quick copy is over before the host has its fingerprint, which would hide the
race. So until the host has waited for a copy, each later call also looks at a little of its source.
"""

import struct
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cudaviz._util.units import format_bytes
from cudaviz.capture import _native
from cudaviz.capture.driver.device_memory import is_pinned
from cudaviz.debugging.checks.probes import Job, origin
from cudaviz.debugging.checks.races import Footprint, Stream
from cudaviz.debugging.checks.reports import Problem, Reports

_WORD = 4
# The host reads about 10 GB a second. Of a larger copy it reads words from all over.
_MOST_WORDS, _SAMPLED_WORDS = 1 << 22, 1 << 16
_GLANCED_WORDS, _UNAWAITED_KEPT = 64, 4
_UPLOADED = struct.Struct("4Q")


class Upload(NamedTuple):
    source: int
    target: int
    size: int
    device: int
    # Whether CuPy keeps the source alive until the copy has run.
    is_held: bool
    # Whether the call was given a stream, which need not be the current one.
    names_its_stream: bool


@dataclass(slots=True)
class _Unawaited:
    upload: Upload
    stream: Stream
    tick: int
    glance: int
    # Of its row in `checks`.
    columns: dict[str, Any]


class Uploads:
    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._lock = threading.RLock()
        self._queued: deque[tuple[Upload, Job, dict[str, Any]]] = deque()
        self.unawaited: list[_Unawaited] = []

    def queued(self, job: Job, name: str, upload: Upload, stream: Stream | None, tick: int) -> None:
        """`stream` is None if the host's waits cannot be seen."""
        words = upload.size // _WORD
        if (
            not words
            or (upload.source | upload.target) % _WORD
            or upload.device != job.probes.device
        ):
            return
        if not is_pinned(upload.source):
            return
        step = 1 if words <= _MOST_WORDS else words // _SAMPLED_WORDS | 1
        expected = _native.fingerprint(upload.source, words, step)
        job.ask(
            "fingerprint", _UPLOADED.pack(upload.target, words, step, expected), upload.size // step
        )
        columns = dict(origin(job), kernel=name, bytes=upload.size)
        job.finish(lambda _: self._reports.add("host_race", _changed(upload), **columns))
        with self._lock:
            while self._queued and _has_run(self._queued[0][1]):
                self._queued.popleft()
            if not upload.is_held:
                self._queued.append((upload, job, columns))
            if stream:
                latest = _Unawaited(upload, stream, tick, _glance(upload), columns)
                self.unawaited = [*self.unawaited, latest][-_UNAWAITED_KEPT:]

    def look_at_sources(self, catch_up: Callable[[], None]) -> None:
        """`catch_up` takes in the host's latest waits."""
        with self._lock:
            earlier, self.unawaited = self.unawaited, []
            for each in earlier:
                # Memory that is no longer pinned may be unmapped.
                if each.tick <= each.stream.finished or not is_pinned(each.upload.source):
                    continue
                if _glance(each.upload) == each.glance:
                    self.unawaited.append(each)
                    continue
                # Another thread may have waited and refilled just now.
                catch_up()
                if each.tick > each.stream.finished:
                    self._reports.add("host_race", _not_awaited(each.upload), **each.columns)

    def forget_sources_in(self, target: Footprint) -> None:
        """The GPU is about to write there itself."""
        with self._lock:
            self.unawaited = [
                each
                for each in self.unawaited
                if not target.overlaps(Footprint(each.upload.source, each.upload.size))
            ]

    def freed(self, address: int, size: int) -> None:
        """A block of pinned memory is going back to its pool."""
        with self._lock:
            for upload, job, columns in list(self._queued):
                if address <= upload.source < address + size and not _has_run(job):
                    problem, here = _freed(upload), _native.current_stack()
                    self._reports.add("host_race", problem, related_stack_id=here, **columns)
            for each in self.unawaited:
                if address <= each.upload.source < address + size:
                    each.columns = each.columns | dict(related_stack_id=_native.current_stack())


def _glance(upload: Upload) -> int:
    words = upload.size // _WORD
    return _native.fingerprint(upload.source, words, words // _GLANCED_WORDS | 1)


def _has_run(job: Job) -> bool:
    return job.probes.has_arrived(job)


def _wait(upload: Upload) -> str:
    if upload.names_its_stream:
        return "record an event on the stream that the copy was given, as `done = stream.record()`"
    return "record an event after the copy, as `done = cp.cuda.get_current_stream().record()`"


def _changed(upload: Upload) -> Problem:
    return Problem(
        "changed",
        "error",
        f"This line only queues a copy of {format_bytes(upload.size)} from pinned memory. The host "
        "changed that memory before the copy ran, so the GPU got the later data.",
        _wait_before_refilling(upload),
    )


def _not_awaited(upload: Upload) -> Problem:
    return Problem(
        "unordered",
        "warning",
        f"This line only queues a copy of {format_bytes(upload.size)} from pinned memory. The host "
        "changed that memory without waiting for the copy, so the GPU may get the later data.",
        _wait_before_refilling(upload),
    )


def _wait_before_refilling(upload: Upload) -> str:
    if upload.is_held:
        return (
            f"Wait for the copy before you refill its source: {_wait(upload)}, and call "
            "`done.synchronize()` first. Or pass `blocking=True` to `cp.asarray`."
        )
    return (
        f"Wait for the copy before you refill or drop its source: {_wait(upload)}, and call "
        "`done.synchronize()` first."
    )


def _freed(upload: Upload) -> Problem:
    return Problem(
        "freed",
        "warning",
        f"This line only queues a copy of {format_bytes(upload.size)} from pinned memory. That "
        "memory went back to its pool before the copy ran, so the next pinned array may "
        "overwrite it.",
        f"Keep the host's array until the copy has run: {_wait(upload)}, and call "
        "`done.synchronize()` before you drop it. `cp.asarray` keeps it by itself.",
    )
