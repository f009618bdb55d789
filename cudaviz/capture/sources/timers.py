"""Says once that a timing of very short operations includes what recording them costs."""

import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from operator import attrgetter
from typing import Any

from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.source import Source
from cudaviz.errors import CudavizWarning

# The module, the class in it, the function that runs the timed loop, and what users call it.
_TIMERS = (
    ("timeit", "Timer", "timeit", "timeit"),
    ("IPython.core.magics.execution", "Timer", "timeit", "%timeit"),
    ("cupyx.profiler._time", None, "_repeat", "cupyx.profiler.benchmark"),
)
# An event costs up to about 2 µs. Further apart than this, they add under a twentieth.
_DENSE_NS = 40_000
_FEWEST_EVENTS = 10
_ADVICE = (
    "{timer} reads too high while cudaviz records: each allocation and launch costs up to a few µs "
    "more, which shows in operations this short. To time them, stop recording first, with "
    "`%cudaviz off` or by leaving the `with` block.{kernels}"
)
_KERNELS = " `trace.by_kernel()` has each kernel's true time on the GPU."

_has_told = False


class TimerSource(Source):
    needs_gpu = False

    def attach(self) -> None:
        for timer in _TIMERS:
            self.follow(timer[0], partial(self._hook, *timer), or_lack="timers")

    def _hook(
        self, module: str, kind: str | None, function: str, timer: str, undo: ExitStack
    ) -> None:
        owner = attrgetter(kind)(sys.modules[module]) if kind else sys.modules[module]
        undo.callback(wrap_function(owner, function, partial(self._watch, timer)))

    def _watch(self, timer: str, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        global _has_told
        __tracebackhide__ = True
        events, start_ns = _native.stacks_taken(), time.perf_counter_ns()
        result = plain(*args, **kwargs)
        events, took_ns = _native.stacks_taken() - events, time.perf_counter_ns() - start_ns
        if not _has_told and events >= _FEWEST_EVENTS and took_ns < events * _DENSE_NS:
            _has_told = True
            advice = _ADVICE.format(timer=timer, kernels=_KERNELS * _native.hears_driver_calls())
            try:
                warnings.warn_explicit(advice, CudavizWarning, "cudaviz", 0)
            except CudavizWarning:
                # Under `-W error` it would end the user's timing.
                with suppress(OSError, ValueError):
                    print(advice, file=sys.stderr)
        return result
