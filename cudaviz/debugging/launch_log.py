"""The latest launches of the process, for the registry. They outlive their recording."""

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from cudaviz.capture import _native
from cudaviz.capture.core.native_rows import Records, launch_rows
from cudaviz.capture.core.source import News, Source
from cudaviz.capture.core.stack_table import format_frames
from cudaviz.trace.stacks import Frame

_MAX_LAUNCHES = 16_384
_MAX_RECORDINGS = 4


@dataclass(frozen=True)
class Batch:
    decoder: _native.Decoder
    kernels: Records
    with_stacks: bool

    def rows(self) -> list[dict[str, Any]]:
        rows = launch_rows(self.decoder, self.kernels)
        places = {
            stack_id: describe_stack(self.decoder, stack_id, self.with_stacks)
            for stack_id in {row["stack_id"] for row in rows}
        }
        return [row | places[row["stack_id"]] for row in rows]


def describe_stack(
    decoder: _native.Decoder, stack_id: int | None, whole: bool = True
) -> dict[str, Any]:
    frames = list(map(Frame._make, decoder.user_frames(stack_id or 0)))
    if not frames:
        return {}
    return dict(
        file=frames[0].file,
        line=frames[0].line,
        launch_function=frames[0].function,
        launch_stacktrace=format_frames(reversed(frames)) if whole else None,
    )


class LaunchLog:
    def __init__(self) -> None:
        self.enabled = True
        self.with_stacks = True
        self._batches: deque[Batch] = deque()
        self._count = 0
        self._lock = threading.RLock()

    def add(self, decoder: _native.Decoder, kernels: Records) -> None:
        if not self.enabled or not len(kernels):
            return
        with self._lock:
            # Each decoder brings its tables of stacks and names, so few are kept.
            if self._batches and self._batches[-1].decoder is not decoder:
                while len({id(batch.decoder) for batch in self._batches}) >= _MAX_RECORDINGS:
                    self._count -= len(self._batches.popleft().kernels)
            self._batches.append(Batch(decoder, kernels, self.with_stacks))
            self._count += len(kernels)
            while self._count - len(self._batches[0].kernels) >= _MAX_LAUNCHES:
                self._count -= len(self._batches.popleft().kernels)

    def rows(self) -> list[dict[str, Any]]:
        with self._lock:
            batches = list(self._batches)
        return [row for batch in batches for row in batch.rows()][-_MAX_LAUNCHES:]

    def clear(self) -> None:
        with self._lock:
            self._batches.clear()
            self._count = 0


launch_log = LaunchLog()


class LaunchLogSource(Source):
    def collect(self, news: News) -> None:
        launch_log.add(news.decoder, news.kernels)
