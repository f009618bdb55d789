"""Everything that a recording attaches to other libraries, and takes off again."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from cudaviz.capture import _native
from cudaviz.capture.core.patching import when_imported
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.driver import gpus
from cudaviz.capture.sources import cupti, nvtx
from cudaviz.capture.sources.cupy import allocators
from cudaviz.capture.sources.cupy.compiles import CompileHook
from cudaviz.capture.sources.cupy.older_memory import adopt_older_memory
from cudaviz.debugging import checks
from cudaviz.debugging.assertions import raising
from cudaviz.debugging.assertions.mailbox import Mode
from cudaviz.debugging.assertions.monitor import monitor
from cudaviz.errors import CudavizWarning, RecordingError
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY

if TYPE_CHECKING:
    from cudaviz.capture.core.tracker import Tracker
    from cudaviz.debugging.checks.interception import Checks

_USER_KERNEL_TYPES = ("RawKernel", "ElementwiseKernel", "ReductionKernel")


class Hooks:
    def __init__(self, engine: "Tracker") -> None:
        self.lacks: dict[str, str] = {}
        self.no_gpu = gpus.why_no_gpu()
        self.cupti: cupti.Attachment | None = None
        self.checks: Checks | None = None
        self.compiles = CompileHook(engine.emit)
        self._engine = engine
        self._undo = ExitStack()
        self._assertions = "off"
        self._wants_checks = self._has_cupy = False

    def install(self) -> None:
        # With the GPUs only hidden, the user may yet show one before CUDA starts.
        if gpus.machine().problem:
            return
        self._attach_to_cuda()
        had_cupy = "cupy" in sys.modules
        self._undo.callback(when_imported("cupy", lambda: self._attach_to_cupy(had_cupy)))

    def adjust(self, running: Sequence[Settings]) -> None:
        """Serve these recordings, of which the last is the innermost."""
        if any(settings.host for settings in running):
            core = sys.modules.get("numpy._core._multiarray_umath")
            _native.watch_numpy((core or sys.modules["numpy.core._multiarray_umath"])._ARRAY_API)
        else:
            _native.restore_numpy()
        self._assertions = running[-1].assertions if running else "off"
        self._adjust_assertions()
        self._wants_checks = any(settings.checks for settings in running)
        self._adjust_checks()

    def remove(self) -> None:
        """All but CUPTI, which only the process that took it can give back."""
        try:
            self.adjust([])
        finally:
            monitor.set_mode(None)
            self._undo.close()

    def _attach_to_cuda(self) -> None:
        try:
            _native.load_driver()
            self.cupti = cupti.Attachment(self._follow_cupti)
        except (RecordingError, RuntimeError) as error:
            self.lacks[GPU_ACTIVITY] = f"Launches, copies and waits were not recorded. {error}"
        nvtx.install(self._undo)

    def _attach_to_cupy(self, may_hold_memory: bool) -> None:
        """This may run inside the user's `import cupy`, which it must not break."""
        try:
            with ExitStack() as undo:
                allocators.install(undo, self._engine.emit)
                if may_hold_memory:
                    adopt_older_memory()
                self._mark_user_kernels(undo)
                self.compiles.install(undo)
                raising.install(undo, self._engine.settle_failures)
                self._undo.enter_context(undo.pop_all())
            self._has_cupy = True
            self._adjust_checks()
        except Exception as error:
            version = getattr(sys.modules["cupy"], "__version__", "")
            why = f"cudaviz cannot follow CuPy {version}: {error}. It knows CuPy 13 and 14."
            self.lacks[DEVICE_MEMORY] = why
            with suppress(CudavizWarning):
                warnings.warn(why, CudavizWarning, stacklevel=1)

    def _mark_user_kernels(self, undo: ExitStack) -> None:
        cupy = sys.modules["cupy"]
        for kind in (*(getattr(cupy, name) for name in _USER_KERNEL_TYPES), cupy.cuda.Function):
            _native.mark_user_kernels(kind, True)
            undo.callback(_native.mark_user_kernels, kind, False)

    def _follow_cupti(self, loss: str | None) -> None:
        if loss:
            self._engine.note(loss)
        self._adjust_assertions()

    def _adjust_assertions(self) -> None:
        # Without CUPTI's callbacks no wait can be made to raise, and no failure may pass unseen.
        recover = Mode.recover if _native.hears_driver_calls() else Mode.trap
        modes = {"recover": recover, "trap": Mode.trap, "off": Mode.plain}
        monitor.set_mode(modes[self._assertions])

    def _adjust_checks(self) -> None:
        _native.single_out_all_launches(self._wants_checks)
        if self._wants_checks and self._has_cupy and self.checks is None:
            self.checks = checks.install(self._engine)
        elif not self._wants_checks and self.checks is not None:
            installed, self.checks = self.checks, None
            installed.remove()
