"""DeviceAssertionError as CuPy's own errors, so that code which catches those catches it."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from cudaviz.debugging.assertions.failure import Failure, error_text
from cudaviz.errors import DeviceAssertionError

ASSERT_STATUS = 710
# What CuPy raises for a failed runtime call, and for a failed driver call.
CUPY_ERRORS = {
    "CUDARuntimeError": "cupy_backends.cuda.api.runtime",
    "CUDADriverError": "cupy_backends.cuda.api.driver",
}


def cupy_error(name: str) -> Any:
    return getattr(importlib.import_module(CUPY_ERRORS[name]), name)


def error_for(failures: Sequence[Failure]) -> DeviceAssertionError:
    return _rebuild("CUDARuntimeError", error_text(failures), ASSERT_STATUS)


def turn_into_assertion_error(error: Any, base: str, failures: Sequence[Failure]) -> None:
    error.__class__ = _error_class(base)
    error.args = (error_text(failures),)


@cache
def _error_class(base: str) -> Any:
    def reduce(error: Any) -> tuple[Any, ...]:
        return _rebuild, (base, str(error), error.status)

    try:
        # CuPy's class comes first, or an instance of it could not change to this one.
        bases = (cupy_error(base), DeviceAssertionError)
    except ImportError:
        return DeviceAssertionError
    return type("DeviceAssertionError", bases, {"__module__": "cudaviz", "__reduce__": reduce})


def _rebuild(base: str, text: str, status: int) -> DeviceAssertionError:
    kind = _error_class(base)
    error: Any = kind.__new__(kind, text)
    error.status = status
    return error  # type: ignore[no-any-return]
