"""Other forms of each memory problem, and programs that only look like one.

tests/memory/diagnoses.py has the right answers. Each returns what must stay alive.
"""

import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cupy as cp
import pytest
from gpu.cases import GiB, MiB

_NEIGHBOUR = """
import ctypes, sys
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
assert not cuda.cuInit(0)
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(int(sys.argv[1])))
print("ready", flush=True)
sys.stdin.read()
"""


@contextmanager
def neighbour(size):
    """Another process, which holds `size` bytes of the card."""
    command = [sys.executable, "-I", "-c", _NEIGHBOUR, str(size)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        yield


class DriverBuffer:
    def __init__(self, size):
        self.ptr = cp.cuda.runtime.malloc(size)

    def __del__(self):
        cp.cuda.runtime.free(self.ptr)


def like_rmm(size):
    """RMM's allocator has this shape: a buffer of its own, wrapped as unowned memory."""
    buffer = DriverBuffer(size)
    return cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(buffer.ptr, size, buffer, 0), 0)


class Arena:
    """Like RMM's pool, it cuts its blocks from one allocation of the driver's."""

    def __init__(self, size):
        self.buffer, self.used = DriverBuffer(size), 0

    def __call__(self, size):
        memory = cp.cuda.UnownedMemory(self.buffer.ptr + self.used, size, self, 0)
        self.used += size
        return cp.cuda.MemoryPointer(memory, 0)


def _using(pool):
    cp.cuda.set_allocator(pool.malloc)
    return pool


def _plain_functions():
    return cp.cuda.PythonFunctionAllocator(
        lambda size, device: cp.cuda.runtime.malloc(size),
        lambda address, device: cp.cuda.runtime.free(address),
    )


# Each makes itself CuPy's allocator. With it stands the `pool` that its blocks must have.
ALLOCATORS = {
    "default_pool": (lambda: _using(cp.get_default_memory_pool()), "cupy"),
    "own_pool": (lambda: _using(cp.cuda.MemoryPool()), "cupy"),
    "pool_over_rmm": (lambda: _using(cp.cuda.MemoryPool(like_rmm)), "cupy"),
    "pool_over_malloc_async": (lambda: _using(cp.cuda.MemoryPool(cp.cuda.malloc_async)), "cupy"),
    "async_pool": (lambda: _using(cp.cuda.MemoryAsyncPool()), "async"),
    "malloc_async": (lambda: cp.cuda.set_allocator(cp.cuda.malloc_async), "async"),
    "no_pool": (lambda: cp.cuda.set_allocator(None), "unpooled"),
    "rmm": (lambda: cp.cuda.set_allocator(like_rmm), "custom"),
    "rmm_pool": (lambda: cp.cuda.set_allocator(Arena(256 * MiB)), "custom"),
    "plain_functions": (lambda: _using(_plain_functions()), "custom"),
}


def block(size):
    return cp.empty(size, dtype=cp.uint8)


def free_bytes():
    return cp.cuda.runtime.memGetInfo()[0]


def _refused():
    return pytest.raises((MemoryError, cp.cuda.runtime.CUDARuntimeError))


def _floats(size):
    return cp.ones(size // 4, dtype=cp.float32)


def another_pool_has_it_cached():
    cp.empty(8 * GiB, dtype=cp.uint8)  # <- alloc
    pool = _using(cp.cuda.MemoryPool())
    with _refused():
        cp.empty(free_bytes() + GiB, dtype=cp.uint8)  # <- seen
    return pool


def another_process():
    mine = block(64 * MiB)
    with neighbour(8 * GiB), _refused():
        cp.empty(free_bytes() + 2 * GiB, dtype=cp.uint8)  # <- seen
    return mine


def full_card():
    size = (free_bytes() - GiB) // 2
    first = cp.empty(size, dtype=cp.uint8)  # <- alloc
    second = block(size)
    with _refused():
        cp.empty(4 * GiB, dtype=cp.uint8)  # <- seen
    return first, second


def full_card_without_a_pool():
    cp.cuda.set_allocator(None)
    return full_card()


def fragmented_card():
    size = free_bytes() * 3 // 4
    cp.empty(size, dtype=cp.uint8)  # <- alloc
    result = cp.empty(GiB, dtype=cp.uint8)  # <- pin
    with _refused():
        cp.empty(size, dtype=cp.uint8)  # <- seen
    return result


def every_other_block_freed():
    cp.get_default_memory_pool().set_limit(size=512 * MiB)
    block(512 * MiB)
    parts = [block(32 * MiB) for _ in range(16)]
    del parts[::2]
    with _refused():
        cp.empty(128 * MiB, dtype=cp.uint8)  # <- seen
    return parts


def larger_than_the_card():
    with _refused():
        cp.empty(2**40, dtype=cp.uint8)  # <- seen


def larger_than_the_card_with_an_async_pool():
    pool = _using(cp.cuda.MemoryAsyncPool())
    larger_than_the_card()
    return pool


def pool_limit():
    cp.get_default_memory_pool().set_limit(size=256 * MiB)
    table = cp.empty(200 * MiB, dtype=cp.uint8)  # <- alloc
    for _ in range(3):
        with _refused():
            cp.empty(100 * MiB, dtype=cp.uint8)  # <- seen
    return table


def limit_of_an_own_pool():
    elsewhere, pool = block(512 * MiB), cp.cuda.MemoryPool()
    pool.set_limit(size=128 * MiB)
    with cp.cuda.using_allocator(pool.malloc):
        table = block(64 * MiB)
        with _refused():
            cp.empty(100 * MiB, dtype=cp.uint8)  # <- seen
    return elsewhere, pool, table


def limit_of_an_async_pool():
    pool = _using(cp.cuda.MemoryAsyncPool())
    pool.set_limit(size=256 * MiB)
    table = block(200 * MiB)
    with _refused():
        cp.empty(100 * MiB, dtype=cp.uint8)  # <- seen
    return pool, table


def cache_emptied_on_retry():
    cp.get_default_memory_pool().set_limit(size=256 * MiB)
    block(128 * MiB)
    return block(200 * MiB)


def results_pin_their_scratch():
    """Each stream has a cache of its own, so each result is cut from its own scratch."""
    streams, results = [cp.cuda.Stream() for _ in range(3)], []
    scratch = []
    for stream in streams:
        with stream:
            scratch.append(block(128 * MiB))
    scratch.clear()
    for stream in streams:
        with stream:
            results.append(cp.empty(16, dtype=cp.uint8))  # <- pin
    return streams, results


def small_array_first():
    origin = cp.zeros(4, dtype=cp.float32)
    block(512 * MiB)
    return origin


def history_of_results(history=None):
    history = [] if history is None else history
    for _ in range(6):
        batch = _floats(16 * MiB)
        history.append(cp.tanh(batch * 2 + 1))  # <- cause
    return history


def bounded_history():
    history = deque(maxlen=3)
    for _ in range(3):
        history_of_results(history)
    return history


def history_on_a_thread():
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(history_of_results).result()


def history_of_views(keep=lambda view: view):
    heads = []
    for _ in range(6):
        noise = _floats(16 * MiB)
        signal = noise * 2  # <- cause
        heads.append(keep(signal[:16]))
    return heads


def history_of_copies():
    return history_of_views(cp.ndarray.copy)


def history_of_spectra():
    spectra = []
    for _ in range(4):
        signal = cp.ones(2 * MiB, dtype=cp.complex64)
        spectra.append(cp.fft.fft(signal))  # <- cause
    return spectra


def history_of_errors():
    def attempt(batch):
        scratch = cp.empty(16 * MiB, dtype=cp.uint8)  # <- cause
        del batch
        raise ValueError(scratch.size)

    errors = []
    for _ in range(5):
        try:
            attempt(_floats(4 * MiB))
        except ValueError as error:
            errors.append(error)
    return errors


def checkpoints():
    state, saved = _floats(16 * MiB), {}
    for step in range(40):
        state = state * 0.5 + 1
        if step % 10 == 0:
            saved[step] = state.copy()  # <- cause
    return state, saved


def results_of_many_sizes():
    results = []
    for size in (20, 8, 12, 24, 4, 16):
        batch = _floats(size * MiB)
        results.append(batch + 1)  # <- cause
    return results


def growing_by_concatenation():
    log = _floats(0)
    for _ in range(6):
        batch = _floats(8 * MiB)
        log = cp.concatenate([log, batch])  # <- cause
    return log


def sizes_that_double():
    for power in range(6):
        data = _floats(2**power * MiB)
        result = data + 1
    return result


def building_a_model():
    weights = []
    for _ in range(8):
        weights.append(cp.ones((1024, 4096), dtype=cp.float32) * 0.02)
    return weights


def training():
    """With state that the optimiser makes at its first step, and replaces at each one."""
    weights, moments = building_a_model(), {}
    for _ in range(3):
        activations = [weight * 2 for weight in weights]
        for layer, weight in enumerate(weights):
            gradient = activations.pop() - weight
            if layer not in moments:
                moments[layer] = cp.zeros_like(weight)
            moments[layer] = 0.9 * moments[layer] + gradient
            weights[layer] = weight - moments[layer]
    return weights, moments


def a_stream_for_each_batch(streams=None):
    streams = streams or [cp.cuda.Stream() for _ in range(6)]
    for stream in streams:
        with stream:
            cp.ones(16 * MiB, dtype=cp.float32)  # <- cause
        stream.synchronize()
    return streams


def one_stream_for_all_batches():
    return a_stream_for_each_batch([cp.cuda.Stream()] * 6)


def streams_side_by_side():
    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(4)]
    for stream in streams * 3:
        with stream:
            _floats(64 * MiB)
    cp.cuda.Device().synchronize()
    return streams
