"""Taking CUPTI for a recording, and giving it back."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import Source
from cudaviz.capture.driver import gpus
from cudaviz.capture.driver.cupti import install_command, load, mismatch, rival, version
from cudaviz.errors import RecordingError
from cudaviz.trace.info import GPU_ACTIVITY, OPERANDS
from cudaviz.trace.pools import DRIVER, PINNED, Pool

_ALREADY_TAKEN = 39
_DRIVER_TOO_OLD = 15
# Finalising crashed with CUDA graphs before CUDA 12.6, whose CUPTI has version 24.
_FIRST_SAFE_TO_FINALIZE = 24
# Each leaves about 0.6 MiB of the GPU's memory behind, and a test suite records thousands of times.
_MOST_FINALIZES = 50
_TORCH_PROFILER = "torch.autograd.profiler"
# The public names, and those that `jax.profiler.trace` calls.
_JAX_PROFILERS = ("jax.profiler", "jax._src.profiler")
_LENT = "Launches, copies and waits are missing while {} had CUPTI."
_NOT_GIVEN_BACK = (
    "{} keeps CUPTI's callbacks until Python restarts. After it, launches and copies have times "
    "but no Python lines, waits are missing, and a failed assertion is fatal."
)
_KEPT_FROM_JAX_SERVER = (
    "cudaviz does not lend CUPTI to jax.profiler's server, whose captures then see no GPU work. "
    "Use `jax.profiler.trace`, or profile without a recording."
)
# Once it has used CUPTI's newer interface, ours stays silent for the rest of the process.
_KEPT_FROM_CUSPY = (
    "cudaviz does not lend CUPTI to torch.profiler's Cuspy backend, which then sees no GPU work. "
    "Use the default backend, or profile without a recording."
)
_NO_OPERANDS = (
    "Which arrays each launch was given was not recorded, as that needs driver 550 (CUDA 12.4) or "
    "later."
)

# A forked child has CUPTI's state, but not its worker thread.
_attached_in: int | None = None
_finalizes = 0


class CuptiSource(Source):
    """Launches, copies and waits, and the memory that any library takes from the driver."""

    _is_attached = _was_shared = _lent = _follows_forks = _is_over = False
    _mismatch: str | None = None
    # As of so many modules. Looking for it takes milliseconds.
    _rival: str | None = None
    _modules = 0
    # What CUPTI is lent to: the id of PyTorch's profile, or the name of JAX's profiler.
    _borrower: int | str | None = None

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
        if self._was_shared or _native.cupti_version() < _FIRST_SAFE_TO_FINALIZE:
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
        # A `with` block that outlasts the recording still ends in our `__exit__`.
        self._borrower, self._is_over = None, True
        if not self._is_attached or _attached_in != os.getpid():
            return True
        if not self._lent:
            _native.disable_activity()
        _native.unsubscribe()
        if self._was_shared or not is_idle or _native.cupti_version() < _FIRST_SAFE_TO_FINALIZE:
            return False
        if _finalizes >= _MOST_FINALIZES:
            return False
        _native.finalize_cupti()
        _finalizes += _native.cuda_is_initialised()
        _attached_in = None
        return True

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
        self.follow(_TORCH_PROFILER, self._share_with_torch, or_lack="torch_profiler")
        self.follow("jax", self._share_with_jax, or_lack="jax_profiler")

    def _take_again(self) -> None:
        global _attached_in
        if result := _native.start_cupti():
            why = f"Launches, copies and waits were not recorded. {_why_refused(result)}"
            self.context.lacks[GPU_ACTIVITY] = why
        else:
            _attached_in, self._is_attached = os.getpid(), True

    def _share_with_torch(self, undo: ExitStack) -> None:
        """If torch.profiler finds CUPTI taken, it records no GPU work, then or ever after."""
        profile = sys.modules[_TORCH_PROFILER].profile
        # It can stop collecting earlier, but only `__exit__` takes its events out of CUPTI.
        for name, wrapper in (("_prepare_trace", self._prepare), ("__exit__", self._leave)):
            undo.callback(wrap_function(profile, name, wrapper))

    def _prepare(
        self, plain: Callable[..., Any], /, profile: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(sys.modules[_TORCH_PROFILER], "_active_cuspy_profiler_observer", None):
            self.context.note(_KEPT_FROM_CUSPY)
        if getattr(profile, "use_device", "cuda") == "cuda":
            self._lend(id(profile), "torch.profiler")
        return plain(profile, *args, **kwargs)

    def _leave(self, plain: Callable[..., Any], /, profile: Any, *args: Any) -> Any:
        result = plain(profile, *args)
        self._take_back(id(profile), "torch.profiler")
        return result

    def _share_with_jax(self, undo: ExitStack) -> None:
        """If jax.profiler finds CUPTI taken, it too records no GPU work ever after."""
        name = _JAX_PROFILERS[0]

        def start(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as if_it_fails:
                if not self._lent:
                    self._lend(name, name)
                    if_it_fails.callback(self._take_back, name, name)
                result = plain(*args, **kwargs)
                if_it_fails.pop_all()
            return result

        def stop(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = plain(*args, **kwargs)
            self._take_back(name, name)
            return result

        def serve(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self.context.note(_KEPT_FROM_JAX_SERVER)
            return plain(*args, **kwargs)

        for module in filter(None, map(sys.modules.get, _JAX_PROFILERS)):
            for function, wrapper in dict(
                start_trace=start, stop_trace=stop, start_server=serve
            ).items():
                undo.callback(wrap_function(module, function, wrapper))

    def _lend(self, borrower: int | str, tool: str) -> None:
        # An import may keep a wrapper beyond the recording.
        if self._is_over:
            return
        self._borrower = borrower
        if not self._lent:
            _native.flush_activity(False)
            self._was_shared = self._lent = True
            _native.disable_activity()
            _native.unsubscribe()
            self.context.note(_LENT.format(tool))
            self.context.lacks.setdefault(OPERANDS, _LENT.format(tool))
            self.context.readjust()

    def _take_back(self, borrower: int | str, tool: str) -> None:
        if self._borrower == borrower:
            if _native.start_cupti():
                _native.enable_activity()
                self.context.note(_NOT_GIVEN_BACK.format(tool))
            self._lent, self._borrower = False, None
            self.context.readjust()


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
    if _TORCH_PROFILER in sys.modules:
        return "Another profiler, most likely torch.profiler,"
    return "Another profiler or debugger"
