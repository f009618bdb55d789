"""Compiles CuPy's sources so that their assertions report, and raises what they reported.

The native recorder makes a wait that meets a failed assertion return cudaErrorAssert, on whichever
thread it is, and CuPy raises that before any result reaches its caller.
"""

import io
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from cudaviz._util import internal_errors
from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import Drain, Source
from cudaviz.debugging.assertions import failure, prelude
from cudaviz.debugging.assertions.mailbox import Mode
from cudaviz.debugging.assertions.monitor import PATIENCE_S, monitor
from cudaviz.errors import CudavizWarning


class AssertionSource(Source):
    def attach(self) -> None:
        self.undo.callback(monitor.set_mode, None)
        self.follow("cupy", self._hook, or_lack="assertions")

    def adjust(self, running: Sequence[Settings]) -> None:
        # Without CUPTI's callbacks no wait can be made to raise, and no failure may pass unseen.
        recover = Mode.recover if _native.hears_driver_calls() else Mode.trap
        modes = {"recover": recover, "trap": Mode.trap, "off": Mode.plain}
        monitor.set_mode(modes[running[-1].assertions if running else "off"])

    def collect(self, drain: Drain) -> None:
        failures = monitor.harvest(drain.decoder, drain.kernels, is_final=drain.is_final)
        drain.rows["assertions"] += [each.row for each in failures]

    def raise_unseen(self, *, may_wait: bool) -> None:
        # A cell may end with work queued. That is waited for only if it can hold an assertion.
        if may_wait and monitor.is_in_use:
            self.context.settle(None)
        if failures := monitor.take_unraised():
            raise failure.error_for(failures)

    def _hook(self, undo: ExitStack) -> None:
        compiler = sys.modules["cupy.cuda.compiler"]
        undo.callback(wrap_function(compiler, "_compile_module_with_cache", _compile))
        for name in failure.CUPY_ERRORS:
            kind = failure.cupy_error(name)
            undo.callback(wrap_function(kind, "__init__", partial(self._make_error, name)))

    def _make_error(self, name: str, initialise: Any, error: Any, status: int) -> None:
        initialise(error, status)
        if status != failure.ASSERT_STATUS:
            return
        # CuPy's own error is still right if cudaviz cannot better it.
        with internal_errors.suppressed("reporting a failed assertion"):
            was_ours = _native.take_failed_wait()
            if monitor.has_news:
                self.context.settle(PATIENCE_S)
            if not (was_ours or monitor.has_trapped):
                return
            if failures := monitor.take_unraised(or_repeat=True):
                failure.turn_into_assertion_error(error, name, failures)


def _compile(compile_module: Callable[..., Any], /, source: str, *args: Any, **kwargs: Any) -> Any:
    """CuPy's `_compile_module_with_cache`, whose arguments differ between its releases."""
    # LTO IR is linked elsewhere, where the mailbox cannot be set.
    if not monitor.is_listening or kwargs.get("to_ltoir"):
        return compile_module(source, *args, **kwargs)
    log = io.StringIO()
    try:
        changed = prelude.instrumented(source, args[0] if args else kwargs.get("options", ()))
        if changed is not None:
            module = compile_module(changed, *args, **kwargs | {"log_stream": log})
            monitor.connect(module, source)
    except Exception as error:
        # Its frames would make a cycle that keeps the user's.
        fault = error.with_traceback(None)
        fault.__context__ = fault.__cause__ = None
    else:
        if changed is None:
            return compile_module(source, *args, **kwargs)
        if users_log := kwargs.get("log_stream"):
            users_log.write(log.getvalue())
        return module

    # If the fault is the source's own, this raises it just as it would be without cudaviz.
    module = compile_module(source, *args, **kwargs)
    internal_errors.report("compiling a kernel's assertions", fault)
    cause = f"{type(fault).__name__}: {str(fault)[:300]}"
    message = f"cudaviz left a kernel's assertions as they are, so a failure is fatal. {cause}"
    warnings.warn(message, CudavizWarning, stacklevel=1)
    return module
