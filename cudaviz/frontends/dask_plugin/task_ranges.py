"""A range for each task, on the thread that runs it."""

import threading
from collections import UserDict
from typing import Any

from distributed import Worker

from cudaviz.capture.core.ranges import Range


class _WatchedThreads(UserDict[int, Any]):
    """Stands in for `Worker.active_threads`, where each thread lists its task while it runs it.

    A plugin's `transition` comes on the event loop, too early and too late to tell which of several
    tasks made a launch. Writes go through to Dask's own dict, which running tasks still hold.
    """

    def __init__(self, listed: dict[int, Any]) -> None:
        self.data = listed
        self.watchers = 0
        self._ranges: dict[int, Range] = {}

    def __setitem__(self, thread: int, key: Any) -> None:
        self.data[thread] = key
        if thread == threading.get_ident():
            self._ranges[thread] = task = Range(str(key), kind="task")
            task.open()

    def __delitem__(self, thread: int) -> None:
        del self.data[thread]
        if (task := self._ranges.pop(thread, None)) is not None:
            task.close()

    def copy(self) -> Any:
        return self.data.copy()


def watch_tasks(worker: Worker) -> None:
    threads: Any = worker.active_threads
    if not isinstance(threads, _WatchedThreads):
        threads = _WatchedThreads(threads)
    threads.watchers += 1
    worker.active_threads = threads


def stop_watching_tasks(worker: Worker) -> None:
    threads: Any = worker.active_threads
    threads.watchers -= 1
    if not threads.watchers:
        worker.active_threads = threads.data
