"""Programs that lose time, beyond those of cases.py, each with its corrected form."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import cupyx
import numpy as np
from gpu.cases import MiB, _ms, _spinner, _sync


def in_turn(read):
    """Four streams, each given a slow kernel and then `read`."""
    spin = _spinner()
    values = cp.arange(4096, dtype=cp.float32)
    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(4)]
    for ms in (0, 20):
        _sync()
        for stream in streams:
            with stream:
                spin((1,), (1,), _ms(ms))
                read(values)
    _sync()


def scalar_read(values):
    return float(values.sum())  # <- cause


def branch(values):
    if values.max() > 0:  # <- cause
        values += 0


def inside_a_library(values):
    return cp.unique(values)  # <- cause


def formatted(values):
    return f"{values.max():.2f}"  # <- cause


def where_instead(values):
    return cp.where(values > 100, values, 0)


def convergence_check(every=1):
    """A loop of short kernels that asks the host whether it is done."""
    field = cp.ones(8 * MiB, dtype=cp.float32)
    for step in range(1500):
        field *= 0.999
        if step % every == 0 and field[0] < 0:  # <- cause
            break
    _sync()


def saturated_loop():
    """Healthy: the host reads a scalar at each step, but the GPU never runs dry."""
    spin = _spinner()
    values = cp.ones(256, dtype=cp.float32)
    losses = []
    for _ in range(6):
        spin((1,), (1,), _ms(10))
        losses.append(float(values.sum()))
    return losses


def uploads(pinned=False):
    spin = _spinner()
    batch = (cupyx.zeros_pinned if pinned else np.ones)(16 * MiB, dtype=np.float32)
    data = cp.empty(16 * MiB, dtype=cp.float32)
    for _ in range(10):
        data.set(batch)  # <- cause
        spin((1,), (1,), _ms(1))
    _sync()


def default_stream_barrier(non_blocking=False):
    spin = _spinner()
    counter = cp.zeros(1, dtype=cp.int32)
    counter += 1
    streams = [cp.cuda.Stream(non_blocking=non_blocking) for _ in range(4)]
    _sync()
    for stream in streams:
        with stream:
            spin((1,), (1,), _ms(20))
        counter += 1  # <- cause
    _sync()


def fork_and_join():
    """Healthy: the default stream prepares, blocking streams overlap, the default one combines."""
    spin = _spinner()
    streams = [cp.cuda.Stream() for _ in range(3)]
    for _ in range(3):
        spin((1,), (1,), _ms(10))
        for stream in streams:
            with stream:
                spin((1,), (1,), _ms(10))
    spin((1,), (1,), _ms(10))
    _sync()


def threads_with_own_streams():
    spin = _spinner()

    def work():
        with cp.cuda.Stream(non_blocking=True) as stream:
            spin((1,), (1,), _ms(20))
        return stream

    executors = [ThreadPoolExecutor(max_workers=1) for _ in range(4)]
    streams = [future.result() for future in [each.submit(work) for each in executors]]
    _sync()
    return streams


def final_get():
    """Healthy, though a line profiler would blame the copy."""
    spin = _spinner()
    result = cp.zeros(1024, dtype=cp.float32)
    spin((1,), (1,), _ms(60))  # <- cause
    return result.get()  # <- seen


def waiting_for_kernel(pipelined=False):
    """The host and the GPU take turns, where the host could work on the step before."""
    spin = _spinner()
    result = cp.zeros(1024, dtype=cp.float32)
    if pipelined:
        spin((1,), (1,), _ms(15))
    for _ in range(5):
        if not pipelined:
            spin((1,), (1,), _ms(15))  # <- cause
        result.get()  # <- seen
        if pipelined:
            spin((1,), (1,), _ms(15))
        time.sleep(0.012)
    _sync()


def recompiles(as_argument=False):
    data = cp.zeros(1024, dtype=cp.int64)
    salt = random.randrange(2**60)
    for step in range(4):
        constant = salt if as_argument else salt + step
        shift = cp.ElementwiseKernel("int64 n", "int64 y", f"y += n + {constant}LL", "shift")
        shift(step, data)  # <- cause
    _sync()


def compiled_ahead():
    body = f"y = x + {random.randrange(2**62)}LL"
    shifted = cp.ElementwiseKernel("int64 x", "int64 y", body, "shifted")
    data = cp.zeros(1024, dtype=cp.int64)
    shifted(data, data)  # A warm-up.
    _sync()
    for _ in range(3):
        shifted(data, data)
        _sync()


def fused():
    step = cp.fuse(kernel_name="step")(lambda field: cp.sin(field * 0.5 + 1.0))
    field = cp.ones((128, 128), dtype=cp.float32)
    for _ in range(2000):
        field = step(field)
    _sync()


def batched():
    field = cp.ones((2000, 128, 128), dtype=cp.float32)
    return cp.sin(field * 0.5 + 1.0).sum().get()


def graph_replay():
    """The other fix for many tiny kernels."""
    field = cp.ones((128, 128), dtype=cp.float32)

    def steps(count):
        for _ in range(count):
            cp.sin(cp.add(cp.multiply(field, 0.5, out=field), 1.0, out=field), out=field)

    steps(1)
    _sync()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        steps(20)
        graph = stream.end_capture()
        for _ in range(100):
            graph.launch()
    _sync()


def masks_after_all_launches():
    """The other fix for a boolean mask."""
    spin = _spinner()
    values = cp.arange(4096, dtype=cp.float32)
    mask = values > 100
    values[mask]
    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(4)]
    _sync()
    for stream in streams:
        with stream:
            spin((1,), (1,), _ms(20))
    for stream in streams:
        with stream:
            values[mask]
    _sync()


def scalar_after_each_kernel():
    """One stream, with the host's own work after each read."""
    spin = _spinner()
    values = cp.ones(256, dtype=cp.float32)
    float(values.sum())
    for _ in range(8):
        spin((1,), (1,), _ms(10))
        float(values.sum())  # <- cause
        time.sleep(0.005)
    _sync()


def element_by_element():
    values = cp.arange(2000, dtype=cp.float32)
    return [values[index].item() for index in range(2000)]  # <- cause


def downloads():
    spin = _spinner()
    frame = cp.zeros(16 * MiB, dtype=cp.float32)
    for _ in range(8):
        spin((1,), (1,), _ms(1))
        cp.asnumpy(frame)  # <- cause


def tiny_stencil():
    grid = cp.ones((64, 64), dtype=cp.float32)
    for _ in range(1000):
        rows = grid[2:, 1:-1] + grid[:-2, 1:-1]
        grid[1:-1, 1:-1] = 0.25 * (rows + grid[1:-1, 2:] + grid[1:-1, :-2])  # <- cause
    _sync()


def thread_pool():
    """Each worker launches several kernels and waits for its own result."""
    spin = _spinner()
    values = cp.ones(256, dtype=cp.float32)
    float(values.sum())

    def work(_):
        for _ in range(2):
            spin((1,), (1,), _ms(10))  # <- cause
        return float(values.sum())

    with ThreadPoolExecutor(max_workers=4) as pool:
        return list(pool.map(work, range(8)))
