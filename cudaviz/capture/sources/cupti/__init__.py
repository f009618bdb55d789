"""Taking CUPTI for a recording, and giving it back."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from cudaviz.capture import _native
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import Source, SourceContext
from cudaviz.capture.driver import gpus
from cudaviz.capture.driver.cupti import install_command, load, mismatch, rival, version
from cudaviz.capture.sources.cupti.lending import TORCH_PROFILER, Lending
from cudaviz.errors import RecordingError
from cudaviz.trace.info import GPU_ACTIVITY, OPERANDS
from cudaviz.trace.pools import DRIVER, PINNED, Pool

_ALREADY_TAKEN = 39
_DRIVER_TOO_OLD = 15
# Finalising crashed with CUDA graphs before CUDA 12.6, whose CUPTI has version 24.
_FIRST_SAFE_TO_FINALIZE = 24
# Each leaves about 0.6 MiB of the GPU's memory behind, and a test suite records thousands of times.
_MOST_FINALIZES = 50
_NO_OPERANDS = (
    "Which arrays each launch was given was not recorded, as that needs driver 550 (CUDA 12.4) or "
    "later."
)

# A forked child has CUPTI's state, but not its worker thread.
_attached_in: int | None = None
_finalizes = 0


class CuptiSource(Source):
    """Launches, copies and waits, and the memory that any library takes from the driver."""

    _is_attached = _follows_forks = False
    _mismatch: str | None = None
    # As of so many modules. Looking for it takes milliseconds.
    _rival: str | None = None
    _modules = 0

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._lending = Lending(context)

    def attach(self) -> None:
        try:
            _native.load_driver()
            self._take()
        except (RecordingError, RuntimeError) as error:
            why = f"Launches, copies and waits were not recorded. {error}"
            self.context.lacks[GPU_ACTIVITY] = why

    def adjust(self, running: Sequence[Settings]) -> None:
        self._follows_forks = any(settings.follows_forks for settings in running)

    def before_fork(self, afterwards: ExitStack) -> None:
        """Until CUDA starts, CUPTI can be put down for a moment, so that the child can take it."""
        global _attached_in
        if not (self._follows_forks and self._is_attached) or _native.cuda_is_initialised():
            return
        if not self._can_be_finalized():
            return
        self._is_attached, _attached_in = False, None
        afterwards.callback(self._take_again)
        _native.disable_activity()
        _native.unsubscribe()
        _native.finalize_cupti()

    def flush(self) -> None:
        # Here, as a library that brings another CUPTI may be imported at any time.
        if self._is_attached:
            if len(sys.modules) != self._modules:
                self._modules, self._rival = len(sys.modules), rival()
            for sentence in filter(None, (self._mismatch, self._rival)):
                self.context.note(sentence)

    def detach(self, *, is_idle: bool) -> bool:
        """CUPTI can go wholly only while CUDA is idle, and only from the process that took it."""
        global _attached_in, _finalizes
        self.undo.close()
        self._lending.end()
        if not self._is_attached or _attached_in != os.getpid():
            return True
        if not self._lending.is_lent:
            _native.disable_activity()
        _native.unsubscribe()
        if not (is_idle and self._can_be_finalized()) or _finalizes >= _MOST_FINALIZES:
            return False
        _native.finalize_cupti()
        _finalizes += _native.cuda_is_initialised()
        _attached_in = None
        return True

    def _can_be_finalized(self) -> bool:
        return not self._lending.was_lent and _native.cupti_version() >= _FIRST_SAFE_TO_FINALIZE

    def _take(self) -> None:
        global _attached_in
        if _attached_in not in (None, os.getpid()):
            raise RecordingError(
                "CUPTI does not work in a process forked from a recording one. "
                "Start the process with the 'spawn' method."
            )
        load()
        if result := _native.start_cupti():
            raise RecordingError(_why_refused(result))
        _attached_in, self._is_attached = os.getpid(), True
        self.context.versions["cupti"], self._mismatch = version(), mismatch()
        self._modules, self._rival = len(sys.modules), rival()
        if not _native.records_operands():
            self.context.lacks[OPERANDS] = _NO_OPERANDS
        self.context.add_pool(DRIVER)
        self.context.add_pool(Pool("pinned", DRIVER.library, PINNED))
        self.follow(TORCH_PROFILER, self._lending.share_with_torch, or_lack="torch_profiler")
        self.follow("jax", self._lending.share_with_jax, or_lack="jax_profiler")

    def _take_again(self) -> None:
        global _attached_in
        if result := _native.start_cupti():
            why = f"Launches, copies and waits were not recorded. {_why_refused(result)}"
            self.context.lacks[GPU_ACTIVITY] = why
        else:
            _attached_in, self._is_attached = os.getpid(), True


def _why_refused(result: int) -> str:
    if result == _ALREADY_TAKEN:
        return (
            f"{_likely_holder()} holds CUPTI, which cudaviz needs to itself. "
            "Restart the process without it."
        )
    if result == _DRIVER_TOO_OLD:
        return (
            f"CUPTI {version()} does not work with driver {gpus.machine().driver}. "
            f"Run `{install_command()}`, or update the driver."
        )
    return f"CUPTI answered {_native.cupti_error_name(result)}. Run `cudaviz doctor`."


def _likely_holder() -> str:
    if any(name.startswith(("NSYS_", "NV_NSIGHT", "NV_COMPUTE_PROFILER")) for name in os.environ):
        return "Nsight"
    if TORCH_PROFILER in sys.modules:
        return "Another profiler, most likely torch.profiler,"
    return "Another profiler or debugger"
