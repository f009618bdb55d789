"""The one thread that empties the native journals.

Other threads hand it their requests, so a Ctrl-C in the user's code cannot lose half a batch.
"""

import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from cudaviz.capture import _native

_FIRST_TICK_S = 0.1
_SWITCH_INTERVAL_S = 0.0002
# How long a tick may put off its work while the user's thread is launching.
_YIELDING_NS = 30_000_000

Result = TypeVar("Result")


class Pump:
    def __init__(self, tick: Callable[[], float]) -> None:
        """`tick` returns the seconds from its start to the next."""
        self._tick = tick
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._requests = queue.SimpleQueue()
        self._accepting = threading.RLock()
        self._stopped = False
        # Held while the thread works, so that a fork can wait for a quiet moment.
        self.working = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="cudaviz recorder", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def call(self, function: Callable[[], Result]) -> Result | None:
        """Run `function` on the pump's thread. None if the pump has stopped."""
        if self.is_current:
            return function()
        answer: Future[Result] = Future()
        with self._accepting:
            if self._stopped:
                return None
            self._requests.put((function, answer))
        return answer.result()

    def stop(self) -> None:
        with self._accepting:
            self._stopped = True
            self._requests.put(None)
        if not self.is_current:
            self._thread.join()

    def abandon(self) -> None:
        """For a forked child, which has no such thread."""
        self._accepting, self._stopped = threading.RLock(), True

    def _run(self) -> None:
        due = time.monotonic() + _FIRST_TICK_S
        while True:
            try:
                request = self._requests.get(timeout=max(0, due - time.monotonic()))
            except queue.Empty:
                began = time.monotonic()
                _native.allow_gil_yield(_YIELDING_NS)
                with self.working, quick_handovers():
                    due = began + self._tick()
                _native.allow_gil_yield(0)
                continue
            if request is None:
                return
            with self.working:
                _answer(*request)
            del request


@contextmanager
def quick_handovers() -> Iterator[None]:
    """At Python's usual 5 ms a turn, the pump lags a busy thread and stalls a waking one."""
    usual = sys.getswitchinterval()
    if usual <= _SWITCH_INTERVAL_S:
        yield
        return
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    ours = sys.getswitchinterval()
    try:
        yield
    finally:
        if sys.getswitchinterval() == ours:
            # Python keeps whole microseconds, and rounds down.
            sys.setswitchinterval(usual + 1e-7)


def _answer(function: Callable[[], Result], answer: Future[Result]) -> None:
    try:
        answer.set_result(function())
    except BaseException as error:
        answer.set_exception(error)
