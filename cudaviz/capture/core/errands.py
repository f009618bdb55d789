"""Python on threads that the program cannot feel. native/collector/errands.h says how."""

import atexit
import os
from _thread import RLock
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from cudaviz.capture import _native
from cudaviz.live.feed import Wait

Result = TypeVar("Result")


def aside(job: Callable[[], object]) -> Wait | None:
    """Start `job`, and return what waits for it. None if no thread can start, as at exit."""

    def run_once() -> None:
        errand.close()
        job()

    errand = _native.Errand(run_once)
    if errand.wake():
        return errand.wait
    errand.close()
    return None


class Turns:
    """Runs functions aside, one at a time and in order. A Ctrl-C cannot stop one halfway."""

    def __init__(self) -> None:
        # Held while one runs.
        self.lock = RLock()
        self._waiting: deque[Callable[[], None]] = deque()

    def call(self, function: Callable[[], Result]) -> Result | None:
        if _native.is_on_errand():
            with self.lock:
                return function()
        results: list[Result] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                results.append(function())
            except BaseException as error:
                errors.append(error)

        self._waiting.append(run)
        wait(None) if (wait := aside(self._run_all)) else self._run_all()
        if errors:
            raise errors.pop()
        return results.pop() if results else None

    def _run_all(self) -> None:
        with self.lock:
            while self._waiting:
                self._waiting.popleft()()


# Before any recording's hooks, and so first in a child and last at exit.
os.register_at_fork(after_in_child=_native.restart_errands)
atexit.register(_native.stop_errands)
