"""Puts the native hooks on CuPy's allocators, and takes them off again."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from cudaviz._util.internal_errors import suppressed
from cudaviz.capture import _native
from cudaviz.capture.core.patching import redirect_method, wrap_function
from cudaviz.capture.core.refusals import device_facts
from cudaviz.capture.core.source import SourceContext
from cudaviz.trace import pools
from cudaviz.trace.pools import DRIVER, Pool

_POOLS = (
    Pool("cupy", "cupy", draws_on=DRIVER.name, splits_segments=True),
    Pool("async", "cupy", draws_on=DRIVER.name),
    Pool("unpooled", "cupy", draws_on=DRIVER.name),
    Pool("custom", "cupy"),
    Pool("pinned", "cupy", pools.PINNED),
)
CUPY, ASYNC, UNPOOLED, CUSTOM, PINNED = (_native.pool_id(str(pool.name)) for pool in _POOLS)
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
ROUNDING = 512

# Each memory type, the pool that it counts under when no pool made it, and whether it calls the
# driver itself.
_MEMORY_TYPES = (
    ("Memory", UNPOOLED, True),
    ("ManagedMemory", UNPOOLED, True),
    ("MemoryAsync", ASYNC, True),
    ("SystemMemory", UNPOOLED, False),
    ("CFunctionAllocatorMemory", CUSTOM, False),
    ("PythonFunctionAllocatorMemory", CUSTOM, False),
    ("UnownedMemory", None, False),
)


def install(undo: ExitStack, context: SourceContext) -> None:
    """CuPy must be imported. Nothing here initialises CUDA."""
    memory, pinned = sys.modules["cupy.cuda.memory"], sys.modules["cupy.cuda.pinned_memory"]
    stream_functions = sys.modules["cupy_backends.cuda.stream"].__pyx_capi__
    # CuPy 14 can be told the device, which saves it a call to find out.
    takes_device = "get_stream_ptr" in stream_functions
    _native.configure_cupy(
        memory.BaseMemory,
        stream_functions["get_stream_ptr" if takes_device else "get_current_stream_ptr"],
        takes_device,
        partial(_note_failure, context),
    )
    undo.callback(_native.restore_cupy)
    undo.callback(_native.restore_cupy_arrays)
    watch_arrays()

    _native.watch_pool(memory.MemoryPool.malloc, CUPY)
    _native.watch_pool(memory.SingleDeviceMemoryPool.malloc, CUPY)
    _native.watch_pool(memory.MemoryAsyncPool.malloc, ASYNC)
    _native.watch_pool(pinned.PinnedMemoryPool.malloc, PINNED)
    types = [(getattr(memory, name, None), pool, calls) for name, pool, calls in _MEMORY_TYPES]
    types.append((pinned.PinnedMemory, PINNED, True))
    for kind, alone, calls_driver in types:
        if kind is not None:
            _native.watch_constructor(kind, alone, calls_driver)
            _native.watch_destructor(kind, calls_driver)
    for kind in (memory.PooledMemory, memory.BaseMemory, pinned.PooledPinnedMemory):
        _native.watch_destructor(kind, False)

    _watch_explicit_frees(undo, memory, pinned)
    _watch_foreign_allocators(undo, memory)
    for pool in _POOLS:
        context.add_pool(pool)


def watch_arrays() -> None:
    cupy = sys.modules["cupy"]
    # Over no memory, so that CUDA is not initialised.
    nothing = cupy.cuda.MemoryPointer(cupy.cuda.memory.BaseMemory(), 0)
    _native.watch_cupy_arrays(cupy.ndarray((3, 0, 7), "f4", nothing))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or vars(error).get("status") == _OUT_OF_MEMORY


def _watch_explicit_frees(undo: ExitStack, memory: Any, pinned: Any) -> None:
    def free(proceed: Any, block: Any, args: Any, kwargs: Any) -> Any:
        _native.note_free(block)
        return proceed(block, args, kwargs)

    def free_pinned(plain: Any, block: Any) -> None:
        _native.note_free(block)
        plain(block)

    def trim(proceed: Any, pool: Any, args: Any, kwargs: Any) -> Any:
        result = proceed(pool, args, kwargs)
        _native.set_total(ASYNC, _current_device(), _native.Level.segment, pool.total_bytes())
        return result

    undo.callback(redirect_method(memory.PooledMemory.free, free))
    undo.callback(wrap_function(pinned.PooledPinnedMemory, "free", free_pinned))
    undo.callback(redirect_method(memory.MemoryAsyncPool.free_all_blocks, trim))


def _watch_foreign_allocators(undo: ExitStack, memory: Any) -> None:
    """RMM and the like return UnownedMemory, as imported arrays do, so the type cannot tell."""
    own_pools = (memory.MemoryPool, memory.SingleDeviceMemoryPool, memory.MemoryAsyncPool)

    def watched(allocator: Any) -> Any:
        is_cupys = getattr(allocator, "__module__", None) == memory.__name__ or (
            type(getattr(allocator, "__self__", None)) in own_pools
        )
        if allocator is None or is_cupys or _native.is_watched_allocator(allocator):
            return allocator
        return _native.watched_allocator(allocator)

    def plain(allocator: Any) -> Any:
        return allocator.__self__ if _native.is_watched_allocator(allocator) else allocator

    def set_watched(proceed: Any, module: Any, args: Any, kwargs: Any) -> Any:
        kwargs = {name: watched(value) for name, value in kwargs.items()}
        return proceed(module, tuple(map(watched, args)), kwargs)

    def get_plain(proceed: Any, module: Any, args: Any, kwargs: Any) -> Any:
        return plain(proceed(module, args, kwargs))

    def change_current(change: Callable[[Any], Any]) -> None:
        # CuPy neither tells nor sets the global allocator while the thread has its own.
        own = memory._get_thread_local_allocator()
        memory._set_thread_local_allocator(None)
        memory.set_allocator(change(memory.get_allocator()))
        memory._set_thread_local_allocator(change(own))

    change_current(watched)
    undo.callback(change_current, plain)
    undo.callback(redirect_method(memory.set_allocator, set_watched))
    undo.callback(redirect_method(memory._set_thread_local_allocator, set_watched))
    undo.callback(redirect_method(memory.get_allocator, get_plain))


def _current_device() -> int:
    return int(sys.modules["cupy"].cuda.runtime.getDevice())


def _note_failure(context: SourceContext, error: BaseException, requested: int, pool: int) -> None:
    if not is_out_of_memory(error):
        return
    # The user's own error is on its way up, and nothing may take its place.
    with suppressed("recording a refused request"), _native.quiet():
        cupy, device = sys.modules["cupy"], _current_device()
        stream = _native.stream_id(cupy.cuda.get_current_stream().ptr)
        size = -(-requested // ROUNDING) * ROUNDING if pool in (CUPY, ASYNC) else requested
        row = dict(bytes=size, pool=_native.pool_name(pool), device=device, **device_facts(device))
        if stream != _native.UNKNOWN:
            row["stream"] = stream
        failed_pool: Any = getattr(cupy.cuda.get_allocator(), "__self__", None)
        if hasattr(failed_pool, "used_bytes"):
            row |= dict(
                used_bytes=failed_pool.used_bytes(), reserved_bytes=failed_pool.total_bytes()
            )
        # An async pool with no limit reports the largest 64-bit number.
        if 0 < (limit := getattr(error, "_limit", 0)) < 2**63:
            row["limit_bytes"] = limit
        time_ns = _native.add_failure(pool, size, requested, device, stream)
        context.emit("ooms", time_ns=time_ns, **row)
