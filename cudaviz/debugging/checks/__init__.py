"""Opt-in checks for mistakes that CUDA lets pass in silence. docs/checks.md describes them."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import News, Source
from cudaviz.errors import RecordingError

if TYPE_CHECKING:
    from cudaviz.debugging.checks.interception import Checks
    from cudaviz.debugging.checks.nans import NanSearch
    from cudaviz.debugging.checks.numba_kernels import NumbaChecks

_SOURCES_KEPT = 64


class CheckSource(Source):
    _checks: "Checks | None" = None
    _numba: "NumbaChecks | None" = None
    _nans: "NanSearch | None" = None
    _is_wanted = _wants_nans = _has_numba = False
    # The source of each module that CuPy compiled lately, by handle. None until CuPy is imported.
    _kernel_sources: OrderedDict[int, str] | None = None

    def attach(self) -> None:
        self.follow("cupy", self._hook, or_lack="checks")
        self.follow("numba.cuda", self._hook_numba, or_lack="numba_checks")
        self.undo.callback(self.adjust, [])

    def adjust(self, running: Sequence[Settings]) -> None:
        self._is_wanted = any(settings.checks for settings in running)
        self._wants_nans = any(settings.nans for settings in running)
        self.is_polled = self._is_wanted or self._wants_nans
        _native.single_out_all_launches(self._is_wanted)
        self._switch()

    def flush(self) -> None:
        for checks in (self._checks, self._numba, self._nans):
            if checks:
                checks.flush()

    def collect(self, news: News) -> None:
        # Else the waits of other libraries would pile up while CuPy is not called.
        for checks in (self._checks, self._nans):
            if checks:
                checks.catch_up()

    def _hook(self, undo: ExitStack) -> None:
        sources = self._kernel_sources = OrderedDict()

        # Also while the checks are off, as a kernel is compiled only once.
        def remember(plain: Callable[..., Any], /, source: str, *args: Any, **kwargs: Any) -> Any:
            if hasattr(module := plain(source, *args, **kwargs), "ptr"):
                sources[module.ptr] = source
                if len(sources) > _SOURCES_KEPT:
                    sources.popitem(last=False)
            return module

        compiler = sys.modules["cupy.cuda.compiler"]
        undo.callback(wrap_function(compiler, "_compile_module_with_cache", remember))
        self._switch()

    def _hook_numba(self, _: ExitStack) -> None:
        # The simulator has no such module.
        self._has_numba = "numba.cuda.dispatcher" in sys.modules
        self._switch()

    def _guard_cupys(self, *argument: Any) -> bool:
        return self._checks is not None and self._checks.guard(*argument)

    def _switch(self) -> None:
        if self._is_wanted and self._has_numba and self._numba is None:
            from cudaviz.debugging.checks.numba_kernels import NumbaChecks

            self._numba = NumbaChecks(self.context, self._guard_cupys)
        elif not self._is_wanted and self._numba is not None:
            numba, self._numba = self._numba, None
            numba.remove()
        if self._is_wanted and self._kernel_sources is not None and self._checks is None:
            with _fitting_cupy("The checks"):
                # Imported late, as it imports CuPy, which only the user may do.
                from cudaviz.debugging.checks.interception import Checks

                self._checks = Checks(self.context, self._kernel_sources)
        elif not self._is_wanted and self._checks is not None:
            installed, self._checks = self._checks, None
            installed.remove()
        if self._wants_nans and self._kernel_sources is not None and self._nans is None:
            with _fitting_cupy("The scans for NaNs"):
                from cudaviz.debugging.checks.nans import NanSearch

                self._nans = NanSearch(self.context, self._kernel_sources)
        elif not self._wants_nans and self._nans is not None:
            search, self._nans = self._nans, None
            search.remove()


@contextmanager
def _fitting_cupy(subject: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, KeyError, ValueError) as error:
        raise RecordingError(
            f"{subject} do not fit CuPy {sys.modules['cupy'].__version__} ({error!r}). "
            "Record without them, or install a CuPy that `cudaviz doctor` accepts."
        ) from error
