"""Lending CUPTI to PyTorch's and JAX's profilers, as only one can have it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.source import SourceContext
from cudaviz.trace.info import OPERANDS

TORCH_PROFILER = "torch.autograd.profiler"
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


class Lending:
    def __init__(self, context: SourceContext) -> None:
        self.is_lent = self.was_lent = False
        self._context, self._is_over = context, False
        # The id of PyTorch's profile, or the name of JAX's profiler.
        self._borrower: int | str | None = None

    def end(self) -> None:
        """A `with` block that outlasts the recording still ends in our `__exit__`."""
        self._borrower, self._is_over = None, True

    def share_with_torch(self, undo: ExitStack) -> None:
        """If torch.profiler finds CUPTI taken, it records no GPU work, then or ever after."""
        profile = sys.modules[TORCH_PROFILER].profile
        # It can stop collecting earlier, but only `__exit__` takes its events out of CUPTI.
        for name, wrapper in (("_prepare_trace", self._prepare), ("__exit__", self._leave)):
            undo.callback(wrap_function(profile, name, wrapper))

    def _prepare(
        self, plain: Callable[..., Any], /, profile: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(sys.modules[TORCH_PROFILER], "_active_cuspy_profiler_observer", None):
            self._context.note(_KEPT_FROM_CUSPY)
        if getattr(profile, "use_device", "cuda") == "cuda":
            self._lend(id(profile), "torch.profiler")
        return plain(profile, *args, **kwargs)

    def _leave(self, plain: Callable[..., Any], /, profile: Any, *args: Any) -> Any:
        result = plain(profile, *args)
        self._take_back(id(profile), "torch.profiler")
        return result

    def share_with_jax(self, undo: ExitStack) -> None:
        """If jax.profiler finds CUPTI taken, it too records no GPU work ever after."""
        name = _JAX_PROFILERS[0]

        def start(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with ExitStack() as if_it_fails:
                if not self.is_lent:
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
            self._context.note(_KEPT_FROM_JAX_SERVER)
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
        if not self.is_lent:
            _native.flush_activity(False)
            self.was_lent = self.is_lent = True
            _native.disable_activity()
            _native.unsubscribe()
            self._context.note(_LENT.format(tool))
            self._context.lacks.setdefault(OPERANDS, _LENT.format(tool))
            self._context.readjust()

    def _take_back(self, borrower: int | str, tool: str) -> None:
        if self._borrower == borrower:
            if _native.start_cupti():
                _native.enable_activity()
                self._context.note(_NOT_GIVEN_BACK.format(tool))
            self.is_lent, self._borrower = False, None
            self._context.readjust()
