"""Python on threads that the program cannot feel. native/collector/errands.h says how."""

import atexit
import os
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


def call(function: Callable[[], Result]) -> Result | None:
    """Run `function` aside and wait, so that a Ctrl-C cannot stop it halfway."""
    if _native.is_on_errand():
        return function()
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    if (wait := aside(run)) is None:
        return function()
    wait(None)
    if errors:
        raise errors.pop()
    return results.pop() if results else None


# Before any recording's hooks, and so first in a child and last at exit.
os.register_at_fork(after_in_child=_native.restart_errands)
atexit.register(_native.stop_errands)
