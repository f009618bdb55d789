"""Guards around the arrays that Numba's kernels are given. It needs no CuPy."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import repeat
from typing import Any
from weakref import WeakKeyDictionary

from cudaviz._util.heap_scan import loaded
from cudaviz._util.internal_errors import suppressed
from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.driver.cuda import LEGACY_STREAM, CudaError
from cudaviz.capture.sources.numba import number_of
from cudaviz.debugging.checks.guards import GUARD_BYTES, Extent, Watch
from cudaviz.debugging.checks.probes import ProbesOfContexts
from cudaviz.debugging.checks.reports import Reports

DRIVER, KERNELS = "numba.cuda.cudadrv.driver", "numba.cuda.dispatcher"
_UNGUARDED = (
    "Numba's kernels were given arrays that have no guards, since they are older than the checks, "
    "the host's or another library's. Writes out of their bounds can be missed."
)

# Guards an argument of another library's, and tells whether it was one.
GuardOther = Callable[[Watch, Any, int, str | None], bool]


class NumbaChecks:
    def __init__(self, context: SourceContext, guard_other: GuardOther) -> None:
        self._note, self._guard_other = context.note, guard_other
        self._reports, self._probes = Reports(context.emit), ProbesOfContexts("checks")
        # By Numba's memory object, with the stack that made it.
        self._extents = WeakKeyDictionary[Any, tuple[Extent, int]]()
        self._undo = ExitStack()
        self._undo.callback(wrap_function(loaded(DRIVER, "Context"), "memalloc", self._allocate))
        self._undo.callback(wrap_function(loaded(KERNELS, "_Kernel"), "launch", self._launch))

    def flush(self) -> None:
        with suppressed("reading guards"), suppress(CudaError):
            self._probes.flush()
        self._reports.flush()

    def remove(self) -> None:
        self._undo.close()
        self.flush()
        with suppressed("removing guards"), suppress(CudaError):
            self._probes.close()

    def _allocate(self, plain: Callable[..., Any], context: Any, bytesize: int) -> Any:
        try:
            padded = plain(context, bytesize + 2 * GUARD_BYTES) if bytesize > 0 else None
        except (MemoryError, loaded(DRIVER, "CudaAPIError")):
            # The guards must not be why a program fails, nor show in its error.
            padded = None
        if padded is None:
            return plain(context, bytesize)
        memory = padded.view(GUARD_BYTES, GUARD_BYTES + bytesize)
        extent = Extent(memory.device_ctypes_pointer.value, bytesize, GUARD_BYTES, GUARD_BYTES)
        self._extents[memory.owner] = extent, _native.current_stack()
        return memory

    def _launch(
        self,
        plain: Callable[..., Any],
        kernel: Any,
        args: Any,
        griddim: Any,
        blockdim: Any,
        stream: Any = 0,
        sharedmem: int = 0,
    ) -> Any:
        watch = None
        # With the context dead every CUDA call fails, and the launch will say why.
        with suppressed("guarding a launch"), suppress(CudaError):
            watch = self._watch(kernel, args, stream)
        result = plain(kernel, args, griddim, blockdim, stream, sharedmem)
        with suppressed("guarding a launch"), suppress(CudaError):
            if watch:
                watch.finish(_native.last_generation())
        return result

    def _watch(self, kernel: Any, args: Any, stream: Any) -> Watch | None:
        job = self._probes.begin(number_of(getattr(stream, "handle", stream)) or LEGACY_STREAM)
        if job is None:
            return None
        title, names = _names_of(kernel)
        watch = Watch(job, self._reports, title)
        arrays = loaded("numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase")
        for position, (name, value) in enumerate(zip(names, args, strict=False)):
            owner = getattr(value.gpu_data, "owner", None) if isinstance(value, arrays) else None
            if isinstance(owner, loaded(DRIVER, "MemoryPointer")) and owner in self._extents:
                watch.add(*self._extents[owner], position, name)
            elif getattr(value, "shape", None) and not self._guard_other(
                watch, value, position, name
            ):
                self._note(_UNGUARDED)
        return watch


def _names_of(kernel: Any) -> tuple[str, Iterable[str | None]]:
    """Its own and its parameters'. One that was loaded from Numba's cache has only its symbol."""
    if function := getattr(kernel, "py_func", None):
        return function.__code__.co_name, function.__code__.co_varnames
    return _native.demangle(kernel.entry_name).partition("[")[0].rpartition("::")[2], repeat(None)
