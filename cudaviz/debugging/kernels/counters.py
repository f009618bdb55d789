"""Starts the sampling of each context that runs a kernel of the user's, or says why it cannot."""

import sys
import threading
from contextlib import ExitStack
from typing import Any

from cudaviz._util import internal_errors
from cudaviz.capture import _native
from cudaviz.capture.core.patching import redirect_call, redirect_method
from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.driver import cuda
from cudaviz.trace.info import GPU_ACTIVITY, IN_PART, KERNEL_LINES

NOT_SAMPLED = "The lines inside kernels were not sampled."
_INSUFFICIENT_PRIVILEGES = 35
_PATIENCE_S = 10.0
# With no path, which a report without source would cut.
_ALLOW = (
    "Run as root, or put `options nvidia NVreg_RestrictProfilingToAdminUsers=0` in a `.conf` file "
    "in the system's `modprobe.d` folder and reboot. A container needs `--cap-add SYS_ADMIN`, and "
    "in WSL they are allowed under Developer in the NVIDIA Control Panel."
)
_ONE_CONTEXT = "The lines inside kernels were not sampled in every context, as a GPU serves one."
_CUPTI_ENDED = "Launches, copies and waits are missing since CUPTI refused the GPU's counters."


class Counters:
    """For as long as some recording wants kernel lines."""

    def __init__(self, context: SourceContext) -> None:
        self._context, self._undo = context, ExitStack()
        self._lock = threading.RLock()
        self._tried = {_native.UNKNOWN}
        self._is_refused = False
        self._undo.callback(_native.stop_pc_sampling)
        context.lacks.pop(KERNEL_LINES, None)

    def follow_cupy(self) -> None:
        cupy = sys.modules["cupy"]
        for kind in (cupy.cuda.Function, cupy.ElementwiseKernel, cupy.ReductionKernel):
            self._undo.callback(redirect_call(kind, self._before_launch))
        self._undo.callback(redirect_method(vars(cupy.cuda.Graph)["launch"], self._before_launch))

    def close(self) -> None:
        self._undo.close()

    def cover_this_context(self) -> None:
        """Never inside a callback of CUPTI's, which a refusal would end."""
        if self._is_refused or _native.any_capture():
            return
        if (context := _native.stream_and_context(cuda.LEGACY_STREAM)[1]) in self._tried:
            return
        with self._lock, internal_errors.suppressed("starting to sample kernels"):
            if context not in self._tried:
                self._tried.add(context)
                self._start()

    def _before_launch(self, proceed: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        self.cover_this_context()
        return proceed(instance, args, kwargs)

    def _start(self) -> None:
        handle, device = int(cuda.ask(cuda.driver.cuCtxGetCurrent)), cuda.current_device()
        # A refusal would lose the times of all work that is under way.
        if device is None or cuda.wait_for_contexts([handle], _PATIENCE_S):
            return None
        _native.flush_activity(False)
        start_ns = _native.now_ns()
        status = _native.start_pc_sampling(handle, device)
        if status is None:
            return self._context.note(_ONE_CONTEXT)
        if status:
            self._is_refused = True
            self._context.lacks[KERNEL_LINES] = f"{NOT_SAMPLED} {refusal(status)}"
            self._revive_cupti()
        span = dict(start_ns=start_ns, end_ns=_native.now_ns())
        return self._context.emit("driver_calls", kind="create_context", device=device, **span)

    def _revive_cupti(self) -> None:
        if _native.callbacks_still_come():
            return
        _native.unsubscribe()
        if _native.start_cupti() or not _native.callbacks_still_come():
            self._context.lacks[GPU_ACTIVITY + IN_PART] = _CUPTI_ENDED


def refusal(status: int) -> str:
    """For an answer of CUPTI's to a request for samples."""
    if status == _INSUFFICIENT_PRIVILEGES:
        return f"The driver refuses the GPU's performance counters to this user. {_ALLOW}"
    return (
        "The GPU's performance counters cannot be used: CUPTI answered "
        f"{_native.cupti_error_name(status)}. Stop any other profiler or monitor that holds them, "
        "such as DCGM. A virtual or partitioned GPU may have none. If they are not allowed: "
        f"{_ALLOW}"
    )
