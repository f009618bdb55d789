"""Finding CUPTI, taking it for a recording, and giving it back."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from cudaviz.capture import _native
from cudaviz.capture.core.patching import replace_attribute, when_imported
from cudaviz.capture.driver import gpus
from cudaviz.errors import RecordingError

_ALREADY_TAKEN = 39
_DRIVER_TOO_OLD = 15
# Finalising crashed with CUDA graphs before CUDA 12.6, whose CUPTI has version 24.
_FIRST_SAFE_TO_FINALIZE = 24
_TORCH_PROFILER = "torch.autograd.profiler"
_KEPT_BY_TORCH = (
    "torch.profiler keeps CUPTI's callbacks until Python restarts. After it, launches and copies "
    "have times but no Python lines, waits are missing, and a failed assertion is fatal."
)

# A forked child has CUPTI's state, but not its worker thread.
_attached_in: int | None = None


def install_command() -> str:
    package = {12: "nvidia-cuda-cupti-cu12", 13: "'nvidia-cuda-cupti==13.*'"}[gpus.cuda_major()]
    return f"pip install {package}"


def load() -> str:
    """Load CUPTI, preferring a copy that is in the process already. Returns its path."""
    try:
        path = str(load_nvidia_dynamic_lib("cupti").abs_path)
        _native.load_cupti(path)
    except (RuntimeError, OSError):
        raise RecordingError(f"CUPTI was not found. Run `{install_command()}`.") from None
    return path


def version() -> str:
    number = _native.cupti_version()
    # CUDA 12 counted revisions of the interface, in place of releases.
    return f"{number // 10000}.{number // 100 % 100}" if number > 10000 else f"12 (API {number})"


class Attachment:
    """CUPTI, held by cudaviz. Attaching initialises no CUDA."""

    def __init__(self, on_change: Callable[[str | None], None]) -> None:
        """`on_change` hears when CUPTI goes or comes back, with a sentence on what is lost."""
        global _attached_in
        if _attached_in not in (None, os.getpid()):
            raise RecordingError(
                "CUPTI does not work in a process forked from a recording one. "
                "Start the process with the 'spawn' method."
            )
        load()
        if result := _native.start_cupti():
            raise RecordingError(_why_refused(result))
        _attached_in = os.getpid()
        self.version = version()
        self._on_change = on_change
        self._was_shared = self._lent = False
        self._patches = ExitStack()
        self._patches.callback(when_imported(_TORCH_PROFILER, self._follow_torch_profiler))

    def flush(self, *, forced: bool = False) -> None:
        if not self._lent:
            _native.flush_activity(forced)

    def detach(self, *, is_idle: bool) -> bool:
        """Returns whether CUPTI is wholly gone, which it can be only while CUDA `is_idle`."""
        global _attached_in
        self._patches.close()
        if not self._lent:
            _native.disable_activity()
        _native.unsubscribe()
        if self._was_shared or not is_idle or _native.cupti_version() < _FIRST_SAFE_TO_FINALIZE:
            return False
        _native.finalize_cupti()
        _attached_in = None
        return True

    def _follow_torch_profiler(self) -> None:
        """If torch.profiler finds CUPTI taken, it records no GPU work, then or ever after."""
        module = sys.modules[_TORCH_PROFILER]
        for owner, name, before, after in (
            (module.profile, "_prepare_trace", self._lend, None),
            (module, "_run_on_profiler_stop", None, self._take_back),
        ):
            if name in vars(owner):
                wrapped = _between(before, vars(owner)[name], after)
                self._patches.callback(replace_attribute(owner, name, wrapped))

    def _lend(self, profile: Any, *_: Any) -> None:
        if self._lent or getattr(profile, "use_device", "cuda") != "cuda":
            return
        self.flush()
        self._was_shared = self._lent = True
        _native.disable_activity()
        _native.unsubscribe()
        self._on_change("Launches, copies and waits are missing while torch.profiler had CUPTI.")

    def _take_back(self) -> None:
        if not self._lent:
            return
        is_whole = not _native.start_cupti()
        if not is_whole:
            _native.enable_activity()
        self._lent = False
        self._on_change(None if is_whole else _KEPT_BY_TORCH)


def _between(before: Any, function: Any, after: Any) -> Callable[..., Any]:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(*args)
        result = function(*args, **kwargs)
        if after:
            after()
        return result

    return wrapped


def _why_refused(result: int) -> str:
    if result == _ALREADY_TAKEN:
        return (
            f"{_likely_holder()} holds CUPTI, which serves one profiler at a time. "
            "Restart the process without it."
        )
    if result == _DRIVER_TOO_OLD:
        return (
            f"CUPTI {version()} does not work with driver {gpus.machine().driver}. "
            f"Uninstall it and run `{install_command()}`, or update the driver."
        )
    return f"CUPTI answered {_native.cupti_error_name(result)}. Run `cudaviz doctor`."


def _likely_holder() -> str:
    if any(name.startswith(("NSYS_", "NV_NSIGHT", "NV_COMPUTE_PROFILER")) for name in os.environ):
        return "Nsight"
    if _TORCH_PROFILER in sys.modules:
        return "Another profiler, most likely torch.profiler,"
    return "Another profiler or debugger"
