"""Numba's device arrays, kernels and compiles."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from cudaviz._util.gc_pause import gc_paused
from cudaviz._util.heap_scan import HeapScan, loaded
from cudaviz.capture import _native
from cudaviz.capture.core.compiles import Compiled, time_compiles
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.refusals import refusal_rows
from cudaviz.capture.core.source import Cause, News, Source
from cudaviz.trace.pools import DRIVER, Pool

_POOL = Pool("numba", "numba", draws_on=DRIVER.name)
_NUMBA = _native.pool_id("numba")
_DRIVER, _ARRAYS = "numba.cuda.cudadrv.driver", "numba.cuda.cudadrv.devicearray"
_KERNELS, _HOST_FUNCTIONS = "numba.cuda.dispatcher", "numba.core.dispatcher"
_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY


class NumbaSource(Source):
    def attach(self) -> None:
        self.follow("numba.cuda", self._hook, or_lack="numba_memory")
        self.follow(_HOST_FUNCTIONS, self._time_host_functions, or_lack="numba_compiles")

    def collect(self, news: News) -> None:
        news.rows["ooms"] += refusal_rows(news.refusals, _NUMBA)

    def explain(self, error: BaseException) -> Cause | None:
        return "out_of_memory" if _is_refusal(error) else None

    def _hook(self, undo: ExitStack) -> None:
        # The simulator has none of this.
        if (manager := loaded(_DRIVER, "NumbaCUDAMemoryManager")) is None:
            return
        self.context.versions["numba"] = sys.modules["numba"].__version__
        self.context.add_pool(_POOL)
        undo.callback(wrap_function(manager, "memalloc", _allocate))
        undo.callback(wrap_function(loaded(_DRIVER, "_PendingDeallocs"), "add_item", _free))
        undo.callback(wrap_function(loaded(_ARRAYS, "DeviceNDArrayBase"), "__init__", _make_array))
        undo.callback(wrap_function(loaded(_KERNELS, "_Kernel"), "launch", _launch))
        time_compiles(undo, self.context, loaded(_KERNELS, "CUDADispatcher"), "compile", _subject)
        if _native.cuda_is_initialised():
            _adopt_older_memory(manager)

    def _time_host_functions(self, undo: ExitStack) -> None:
        functions = loaded(_HOST_FUNCTIONS, "Dispatcher")
        time_compiles(undo, self.context, functions, "compile", _subject)


def _subject(function: Any, sig: Any) -> Compiled | None:
    is_compiled = isinstance(sig, tuple) and sig in function.overloads
    return None if is_compiled else Compiled.of_code(function.py_func.__code__)


def _is_refusal(error: BaseException) -> bool:
    is_numbas = isinstance(error, loaded(_DRIVER, "CudaAPIError") or ())
    return is_numbas and vars(error).get("code") == _OUT_OF_MEMORY


def number_of(handle: Any) -> int:
    """Releases differ in whether a handle is from ctypes or from NVIDIA's bindings."""
    return int(getattr(handle, "value", handle) or 0)


def pending_frees(deallocations: Any) -> list[tuple[int, int]]:
    """The address and size of each block whose free Numba has put off."""
    return [
        (number_of(handle), int(size))
        for free, handle, size in list(deallocations._cons)
        if _is_of_device_memory(free)
    ]


def _is_of_device_memory(free: Any) -> bool:
    return free.__name__ in ("cuMemFree", "cuMemFree_v2")


def _allocate(plain: Callable[..., Any], manager: Any, size: int) -> Any:
    __tracebackhide__ = True
    device = int(manager.context.device.id)
    try:
        memory = _native.for_pool(_NUMBA, partial(plain, manager, size))
    except Exception as error:
        if _is_refusal(error):
            _native.note_refusal(_NUMBA, min(size, sys.maxsize), device)
        raise
    _native.note_block(_NUMBA, number_of(memory.device_pointer), size, device)
    return memory


def _free(plain: Callable[..., Any], pending: Any, free: Any, handle: Any, *size: Any) -> Any:
    # Streams, events and modules come here too, with no size.
    if size and size[0] and _is_of_device_memory(free):
        _native.note_block_free(number_of(handle))
    return plain(pending, free, handle, *size)


def _make_array(
    plain: Callable[..., Any],
    array: Any,
    shape: Any,
    strides: Any,
    dtype: Any,
    stream: Any = 0,
    gpu_data: Any = None,
    **others: Any,
) -> Any:
    __tracebackhide__ = True
    make = partial(plain, array, shape, strides, dtype, stream, gpu_data, **others)
    contents = None
    if gpu_data is None:
        # Numba has its own errors for these.
        with suppress(TypeError, ValueError, OverflowError):
            item = np.dtype(dtype)
            contents = np.array(shape, np.int64).reshape(-1).tolist(), item.name, item.itemsize
    return _native.for_array(*contents, make) if contents else make()


def _launch(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _native.as_user_kernel(partial(plain, *args, **kwargs))


def _adopt_older_memory(manager_type: type) -> None:
    with gc_paused():
        scan = HeapScan()
        contents = {}
        for array in scan.of_type(loaded(_ARRAYS, "DeviceNDArrayBase")):
            with suppress(AttributeError, ReferenceError):
                place = number_of(array.gpu_data.device_pointer), array.nbytes
                contents[place] = tuple(array.shape), array.dtype.name, array.dtype.itemsize
        for manager in scan.of_type(manager_type):
            with suppress(ReferenceError):
                _adopt(manager, contents)


def _adopt(manager: Any, contents: dict[tuple[int, int], Any]) -> None:
    device, own = int(manager.context.device.id), loaded(_DRIVER, "AutoFreePointer")
    # The others are pinned, mapped or managed.
    memories = [memory for memory in list(manager.allocations.values()) if type(memory) is own]
    live = [(number_of(memory.device_pointer), memory.size) for memory in memories]
    for addr, size in live + pending_frees(manager.deallocations):
        _native.adopt(addr, _native.Level.segment, _NUMBA, addr, size, device)
    for addr, size in live:
        held = contents.get((addr, size), ())
        _native.adopt(addr, _native.Level.block, _NUMBA, addr, size, device, *held)
