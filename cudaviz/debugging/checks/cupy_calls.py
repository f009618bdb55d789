"""What the checks and the search for NaNs share, as both stand between the user and CuPy."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any, TypeAlias

import cupy

from cudaviz._util import internal_errors
from cudaviz.capture import _native
from cudaviz.capture.driver.cuda import LEGACY_STREAM, CudaError
from cudaviz.debugging.checks.probes import ProbesOfContexts
from cudaviz.debugging.checks.reports import Reports
from cudaviz.errors import DeviceAssertionError

Proceed: TypeAlias = Callable[[Any, Any, Any], Any]

# A release can take a new path past every hook, as 14.3 did for FFTs, and nothing would fail.
NEWEST_KNOWN_CUPY = (14, 3)
_PASSING_ON = ("cudaviz.", "cupy.", "cupyx.")


class Harmless:
    """Keeps a failure of the checks from reaching the user's program."""

    def __init__(self) -> None:
        self._warned = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        # A failed assertion is raised wherever Python happens to be, here too.
        if not isinstance(error, Exception) or isinstance(error, DeviceAssertionError):
            return False
        # With the context dead every CUDA call fails, and the user's next one will say why.
        if isinstance(error, CudaError | cupy.cuda.runtime.CUDARuntimeError):
            return True
        internal_errors.report("checking a call", error)
        if not self._warned:
            self._warned = True
            internal_errors.warn(f"cudaviz could not check a call, which ran unchecked: {error!r}")
        return True


class CallState(threading.local):
    # Within a call that is looked at as a whole, or is CuPy's own business.
    inside = False
    # The RawKernel whose function is about to be launched.
    raw_kernel: Any = None


class Interception(ABC):
    """Stands between the user's code and CuPy, from its making until `remove`."""

    _thread: CallState

    def __init__(self, probes: ProbesOfContexts, reports: Reports, harmless: Harmless) -> None:
        self._probes, self._reports, self._harmless = probes, reports, harmless
        with ExitStack() as undo:
            self._intercept(undo.callback)
            self._undo = undo.pop_all()

    def catch_up(self) -> None:
        with self._harmless:
            self._probes.collect()

    def flush(self) -> None:
        """Wait for the probes so far, and report what is held back."""
        with self._harmless:
            self._probes.flush()
        self._reports.flush()

    def remove(self) -> None:
        self._undo.close()
        self.flush()
        with self._harmless:
            self._probes.close()

    @abstractmethod
    def _intercept(self, undo: Callable[..., Any]) -> None: ...

    def _raw_kernel(self, proceed: Proceed, kernel: Any, args: Any, kwargs: Any) -> Any:
        """Only says whose launch is next, so that CuPy compiles as it always does."""
        self._thread.raw_kernel = kernel
        try:
            return proceed(kernel, args, kwargs)
        finally:
            self._thread.raw_kernel = None


def note_newer_cupy(note: Callable[[str], None], subject: str, missed: str) -> None:
    if tuple(map(int, cupy.__version__.split(".")[:2])) > NEWEST_KNOWN_CUPY:
        known = "{}.{}".format(*NEWEST_KNOWN_CUPY)
        note(
            f"{subject} know CuPy up to {known}. "
            f"What CuPy {cupy.__version__} runs in a new way is not {missed}."
        )


def ensure_context() -> None:
    """On a new thread, do what CuPy is about to do for the launch."""
    if _native.stream_and_context(LEGACY_STREAM)[0] == _native.UNKNOWN:
        cupy.cuda.runtime.free(0)


def caller_package() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if not name.startswith("cudaviz."):
            return name.partition(".")[0]
        frame = frame.f_back
    return ""


def calls_in_cupy() -> Iterator[tuple[str, str]]:
    """The modules and functions of CuPy's between here and its caller, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_PASSING_ON):
        if not module.startswith("cudaviz."):
            yield module, frame.f_code.co_name
        frame = frame.f_back


def called_in_cupy() -> tuple[str, str]:
    return [("", ""), *calls_in_cupy()][-1]
