"""How a recording in progress reaches live views, files and other processes."""

import threading
from _thread import RLock
from collections.abc import Callable
from typing import Protocol, TypeAlias

from cudaviz._util import internal_errors
from cudaviz.trace.tables import Tables

Listener: TypeAlias = Callable[[Tables], None]
# Takes the most seconds to wait, or None.
Wait: TypeAlias = Callable[[float | None], object]
# A cell's warnings come from the newest events that fit in this much, packed.
NEWEST_BYTES = 2_000_000


class Feed(Protocol):
    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` with everything so far, then with each batch of new rows.

        Batches come on a background thread, about ten a second, and `tables.concat` joins them.
        Each carries the latest `info`; the last one has `info.end_ns` set. A batch holds only the
        stacks that are new, so its `file` and `line` may be blank. A listener that is stuck for
        millions of rows misses some, which that batch counts as lost. Returns what unsubscribes.
        """
        ...

    def snapshot(self) -> Tables:
        """A consistent copy of everything so far."""
        ...

    def keep_newest(self, max_bytes: int) -> None:
        """Have `newest` give about this much, packed, at little cost. 0 ends that."""
        return

    def newest(self) -> Tables:
        """A snapshot from which older events may have been dropped."""
        return self.snapshot()

    def aside(self, job: Callable[[], object]) -> Wait | None:
        """Start a reader's long job, and return what waits for it. None at exit."""
        if not threading.main_thread().is_alive():
            return None
        thread = threading.Thread(target=job, name="cudaviz view", daemon=True)
        thread.start()
        return thread.join


class Broadcaster(Feed):
    """A feed that keeps its own listeners. Hold `lock` from adding rows until they are told."""

    def __init__(self) -> None:
        # gevent replaces the one in `threading`.
        self.lock = RLock()
        self.listeners: list[Listener] = []

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        with self.lock:
            listener(self.snapshot())
            self.listeners.append(listener)
        return lambda: self._unsubscribe(listener)

    def _unsubscribe(self, listener: Listener) -> None:
        self.listeners = [other for other in self.listeners if other is not listener]

    def _tell(self, batch: Tables, among: list[Listener] | None = None) -> None:
        for listener in [each for each in self.listeners if among is None or each in among]:
            try:
                listener(batch)
            except Exception as error:
                self._unsubscribe(listener)
                report_stopped("A live view", error)


def report_stopped(follower: str, error: Exception) -> None:
    """Whatever follows a feed may fail, but not the recording with it."""
    internal_errors.report("updating a live view", error)
    internal_errors.warn(f"{follower} stopped updating ({error!r}). The recording goes on.")
