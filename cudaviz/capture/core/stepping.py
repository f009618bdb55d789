"""Keeps the steps of a notebook's debugger out of cudaviz, as they are kept out of the kernel."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from cudaviz.capture.core import cells
from cudaviz.capture.core.stack_table import PACKAGE

_OUR_FILES = (
    PACKAGE + "**",
    # What runs between cells and was loaded after ipykernel made its own list, mostly by cudaviz.
    *(f"**/{package}/**" for package in ("IPython", "ipywidgets", "anywidget")),
    # `logging` calls it once it is loaded.
    "**/multiprocessing/process.py",
)

_this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_of_a_thread = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
# Unlike sys.settrace, these also reach a debugger that uses sys.monitoring, and it does not notice.
_suspend = _of_a_thread(("PyThreadState_EnterTracing", ctypes.pythonapi))
_resume = _of_a_thread(("PyThreadState_LeaveTracing", ctypes.pythonapi))


def skip_our_files() -> None:
    """A step then passes through cudaviz's wrappers, on to what they wrap."""
    # The debugger's insides are not public, and a recording must start without them.
    with suppress(AttributeError, KeyError):
        debugger = _kernels_debugger()
        if debugger is None or _OUR_FILES[0] in debugger.kernel_modules:
            return
        # ipykernel makes its rules of these whenever the debugger is switched on.
        debugger.kernel_modules[:0] = _OUR_FILES
        if debugger.is_started:
            running = sys.modules["pydevd"].get_global_debugger()
            rule = sys.modules["_pydevd_bundle.pydevd_filtering"].ExcludeFilter
            ours = [rule(files, exclude=True, is_path=True) for files in _OUR_FILES]
            running.set_exclude_filters([*ours, *running._files_filtering._exclude_filters])


@contextmanager
def unseen() -> Iterator[AbstractContextManager[None]]:
    """Hides cudaviz's work with the libraries that it calls. It gives a `with` for user's code."""
    is_debugged = getattr(_kernels_debugger(), "is_started", False)

    @contextmanager
    def between(first: Any, last: Any) -> Iterator[None]:
        if is_debugged:
            first(_this_thread())
        try:
            yield
        finally:
            if is_debugged:
                last(_this_thread())

    with between(_suspend, _resume):
        yield between(_resume, _suspend)


def _kernels_debugger() -> Any:
    """None too if the user wants to step through the kernel's own code."""
    debugger = getattr(getattr(cells.shell(), "kernel", None), "debugger", None)
    return debugger if getattr(debugger, "filter_internal_frames", False) else None
