"""Collects the assertions that failed, and raises them.

The native recorder makes a wait that meets a failed assertion return cudaErrorAssert, on whichever
thread it is, and CuPy raises that before any result reaches its caller.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from cudaviz._util import internal_errors
from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import News, Source
from cudaviz.debugging.assertions import compiling, failure
from cudaviz.debugging.assertions.mailbox import Mode
from cudaviz.debugging.assertions.monitor import PATIENCE_S, monitor


class AssertionSource(Source):
    def attach(self) -> None:
        self.undo.callback(monitor.set_mode, None)
        self.follow("cupy", self._hook, or_lack="assertions")

    def adjust(self, running: Sequence[Settings]) -> None:
        # Without CUPTI's callbacks no wait can be made to raise, and no failure may pass unseen.
        recover = Mode.recover if _native.hears_driver_calls() else Mode.trap
        modes = {"recover": recover, "trap": Mode.trap, "off": Mode.plain}
        monitor.set_mode(modes[running[-1].assertions if running else "off"])

    def collect(self, news: News) -> None:
        suspects = news.kernels[len(news.kernels) - news.suspects :]
        failures = monitor.harvest(news.decoder, suspects, is_final=news.is_final)
        news.rows["assertions"] += [each.row for each in failures]

    def raise_unseen(self, *, may_wait: bool) -> None:
        # A cell may end with work queued. That is waited for only if it can hold an assertion.
        if may_wait and monitor.is_in_use:
            self.context.settle(None)
        if failures := monitor.take_unraised():
            raise failure.error_for(monitor.report(failures))

    def _hook(self, undo: ExitStack) -> None:
        compiling.install(undo)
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
                failure.turn_into_assertion_error(error, name, monitor.report(failures))
