"""Turns the error of a wait that met a failed assertion into a DeviceAssertionError.

The native recorder makes such a wait return cudaErrorAssert, on whichever thread it is, and CuPy
raises that before any result reaches its caller.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from cudaviz.capture import _native
from cudaviz.capture.core.patching import replace_attribute
from cudaviz.debugging.assertions import error as errors
from cudaviz.debugging.assertions.monitor import monitor


def install(undo: ExitStack, settle_failures: Callable[[], None]) -> None:
    for name in errors.CUPY_ERRORS:
        kind = errors.cupy_error(name)
        undo.callback(
            replace_attribute(kind, "__init__", _watching(name, kind.__init__, settle_failures))
        )


def _watching(name: str, initialise: Any, settle_failures: Callable[[], None]) -> Any:
    def __init__(error: Any, status: int) -> None:
        initialise(error, status)
        if status != errors.ASSERT_STATUS:
            return
        # CuPy's own error is still right if cudaviz cannot better it.
        with suppress(Exception):
            was_ours = _native.take_failed_wait()
            if monitor.has_news:
                settle_failures()
            if not (was_ours or monitor.has_trapped):
                return
            if failures := monitor.take_unraised(or_repeat=True):
                errors.turn_into_assertion_error(error, name, failures)

    return __init__
