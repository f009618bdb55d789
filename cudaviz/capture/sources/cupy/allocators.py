"""Puts the native hooks on CuPy's allocators, and takes them off again."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from cudaviz.capture import _native, native
from cudaviz.capture._native import Level, Pool
from cudaviz.capture.core.patching import replace_attribute
from cudaviz.capture.sources.cupy.oom_facts import device_facts

ASYNC = Pool["async"]
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_ROUNDING = 512

# Each memory type, the pool that it counts under when no pool made it, and whether it calls the
# driver itself.
_MEMORY_TYPES = (
    ("Memory", Pool.unpooled, True),
    ("ManagedMemory", Pool.unpooled, True),
    ("MemoryAsync", ASYNC, True),
    ("SystemMemory", Pool.unpooled, False),
    ("CFunctionAllocatorMemory", Pool.custom, False),
    ("PythonFunctionAllocatorMemory", Pool.custom, False),
    ("UnownedMemory", None, False),
)


def install(undo: ExitStack, emit: Callable[..., None]) -> None:
    """CuPy must be imported. Nothing here initialises CUDA."""
    memory, pinned = sys.modules["cupy.cuda.memory"], sys.modules["cupy.cuda.pinned_memory"]
    stream_functions = sys.modules["cupy_backends.cuda.stream"].__pyx_capi__
    # CuPy 14 can be told the device, which saves it a call to find out.
    takes_device = "get_stream_ptr" in stream_functions
    _native.configure_cupy(
        memory.BaseMemory,
        stream_functions["get_stream_ptr" if takes_device else "get_current_stream_ptr"],
        takes_device,
        lambda error, requested, pool: _note_failure(emit, error, requested, Pool(pool)),
    )
    undo.callback(_native.restore_cupy)

    _native.watch_pool(memory.MemoryPool.malloc, Pool.cupy)
    _native.watch_pool(memory.SingleDeviceMemoryPool.malloc, Pool.cupy)
    _native.watch_pool(memory.MemoryAsyncPool.malloc, ASYNC)
    _native.watch_pool(pinned.PinnedMemoryPool.malloc, Pool.pinned)
    types = [(getattr(memory, name, None), pool, calls) for name, pool, calls in _MEMORY_TYPES]
    types.append((pinned.PinnedMemory, Pool.pinned, True))
    for kind, alone, calls_driver in types:
        if kind is not None:
            _native.watch_constructor(kind, alone, calls_driver)
            _native.watch_destructor(kind, calls_driver)
    for kind in (memory.PooledMemory, memory.BaseMemory, pinned.PooledPinnedMemory):
        _native.watch_destructor(kind, False)

    _watch_explicit_frees(undo, memory, pinned)
    _watch_foreign_allocators(undo, memory)


def _watch_explicit_frees(undo: ExitStack, memory: Any, pinned: Any) -> None:
    def free(proceed: Any, block: Any, args: Any, kwargs: Any) -> Any:
        _native.note_free(block)
        return proceed(block, args, kwargs)

    def free_pinned(block: Any, plain: Any = pinned.PooledPinnedMemory.free) -> None:
        _native.note_free(block)
        plain(block)

    def trim(proceed: Any, pool: Any, args: Any, kwargs: Any) -> Any:
        result = proceed(pool, args, kwargs)
        _native.set_total(ASYNC, _current_device(), Level.segment, pool.total_bytes())
        return result

    undo.callback(native.redirect_method(memory.PooledMemory.free, free))
    undo.callback(replace_attribute(pinned.PooledPinnedMemory, "free", free_pinned))
    undo.callback(native.redirect_method(memory.MemoryAsyncPool.free_all_blocks, trim))


def _watch_foreign_allocators(undo: ExitStack, memory: Any) -> None:
    """RMM and the like return UnownedMemory, as imported arrays do, so the type cannot tell."""
    pools = (memory.MemoryPool, memory.SingleDeviceMemoryPool, memory.MemoryAsyncPool)

    def watched(allocator: Any) -> Any:
        is_cupys = getattr(allocator, "__module__", None) == memory.__name__ or (
            type(getattr(allocator, "__self__", None)) in pools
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
    undo.callback(native.redirect_method(memory.set_allocator, set_watched))
    undo.callback(native.redirect_method(memory._set_thread_local_allocator, set_watched))
    undo.callback(native.redirect_method(memory.get_allocator, get_plain))


def _current_device() -> int:
    return int(sys.modules["cupy"].cuda.runtime.getDevice())


def _note_failure(
    emit: Callable[..., None], error: BaseException, requested: int, pool: Pool
) -> None:
    if not isinstance(error, MemoryError) and getattr(error, "status", None) != _OUT_OF_MEMORY:
        return
    # The user's own error is on its way up, and nothing may take its place.
    with suppress(Exception), native.quiet():
        cupy, device = sys.modules["cupy"], _current_device()
        stream = _native.stream_id(cupy.cuda.get_current_stream().ptr)
        size = -(-requested // _ROUNDING) * _ROUNDING if pool in (Pool.cupy, ASYNC) else requested
        row = dict(bytes=size, pool=pool.name, device=device, **device_facts(device))
        if stream != native.UNKNOWN:
            row["stream"] = stream
        failed_pool: Any = getattr(cupy.cuda.get_allocator(), "__self__", None)
        if hasattr(failed_pool, "used_bytes"):
            row |= dict(
                used_bytes=failed_pool.used_bytes(), reserved_bytes=failed_pool.total_bytes()
            )
        # An async pool with no limit reports the largest 64-bit number.
        if 0 < (limit := getattr(error, "_limit", 0)) < 2**63:
            row["limit_bytes"] = limit
        emit("ooms", time_ns=_native.add_failure(pool, size, requested, device, stream), **row)
