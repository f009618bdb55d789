"""Programs that keep the GPU waiting. With `fixed`, each follows the advice that it gets."""

import functools
import io
import math
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import numpy as np
from gpu.cases import MiB, _ms, _pool, _spinner, _sync


def preprocessing(fixed=False):
    import pandas as pd

    text = ("0.25," * 15 + "0.5\n") * 20_000
    weights = cp.ones((16, 256), dtype=cp.float32)
    for _ in range(20):
        table = pd.read_csv(io.StringIO(text), header=None).to_numpy(np.float32)  # <- parse
        if fixed:
            batch = table / table.sum(axis=1, keepdims=True)
        else:
            batch = np.array([row / row.sum() for row in table])  # <- cause
        cp.tanh(cp.asarray(batch) @ weights).sum(axis=1).get()  # <- innocent


class _Files:
    def __len__(self):
        return 320

    def __getitem__(self, index):
        time.sleep(0.003)  # <- reading
        return np.full(4096, index, dtype=np.float32)


def loader(fixed=False):
    import torch

    weights = torch.ones(4096, 4096, device="cuda")
    batches = torch.utils.data.DataLoader(_Files(), batch_size=8, num_workers=8 if fixed else 0)
    for batch in batches:  # <- cause
        loss = (batch.cuda() @ (weights @ weights)).mean()
        loss.item()  # <- innocent


def slow_producer(fixed=False):
    spin, ready = _spinner(), queue.Queue()

    def read(_):
        time.sleep(0.016)
        ready.put(None)

    with ThreadPoolExecutor(8 if fixed else 1) as readers:
        readers.map(read, range(30))
        for _ in range(30):
            ready.get()  # <- cause
            spin((1,), (1,), _ms(3))
    _sync()


def input_made_in_python(fixed=False):
    if fixed:
        signal = cp.sin(cp.arange(12_000_000) / 100)
    else:
        signal = [math.sin(index / 100) for index in range(12_000_000)]  # <- cause
    return float(cp.abs(cp.fft.rfft(cp.asarray(signal))).max())


def pool_emptied(fixed=False):
    signal = cp.ones(32 * MiB, dtype=cp.float32)
    power = cp.zeros_like(signal)
    for _ in range(200):
        power += cp.cos(signal) * signal  # <- alloc
        if not fixed:
            _pool().free_all_blocks()  # <- cause
    _sync()


def torch_cache_emptied(fixed=False):
    import torch

    signal = torch.ones(32 * MiB, device="cuda")
    for _ in range(200):
        signal += signal.cos() * signal
        if not fixed:
            torch.cuda.empty_cache()  # <- cause
    _sync()


def pool_off(fixed=False):
    with cp.cuda.using_allocator(_pool().malloc if fixed else None):
        signal = cp.ones(8 * MiB, dtype=cp.float32)
        for _ in range(300):
            signal = cp.cos(signal) * signal  # <- cause
    _sync()


def pool_outgrown(fixed=False):
    sizes = [MiB + step * 1024 for step in range(1000)]
    largest = cp.empty(max(sizes), dtype=cp.float32) if fixed else None
    for size in sizes:
        (largest[:size] if fixed else cp.empty(size, dtype=cp.float32)).fill(1)  # <- cause
    _sync()


def a_compile_for_each_shape(fixed=False):
    from cupyx.scipy import ndimage

    image = cp.ones((256, 256), dtype=cp.float32)
    # New sizes defeat the cache on disk.
    for side in [300] * 6 if fixed else random.sample(range(301, 3000), 6):
        ndimage.zoom(image, side / 256, order=1)  # <- cause
    _sync()


@functools.cache
def _jax_step():
    import jax

    return jax.jit(lambda values: (values * 2 + 1).cumsum())


def jax_compiles_for_each_shape(fixed=False):
    for size in [100] * 6 if fixed else random.sample(range(101, 30_000), 6):
        _jax_step()(np.ones(size, np.float32)).block_until_ready()  # <- cause


def scalar_maths(fixed=False):
    cos = math.cos if fixed else cp.cos
    table = []
    for index in range(3000):
        table.append(float(cos(index / 7) * 2 + 1))  # <- cause
    return sum(table)


def scalar_in_a_loop_of_arrays(fixed=False):
    xp = math if fixed else cp
    field = cp.ones(4096)
    for step in range(2000):
        gain = xp.exp(-step / 500) * xp.cos(step / 7) + 1  # <- cause
        field += gain
    _sync()


def element_by_element(fixed=False):
    steps, path = cp.ones(3000), cp.zeros(3001)
    if fixed:
        path[1:] = cp.cumsum(steps)
    for index in range(0 if fixed else 3000):
        path[index + 1] = path[index] + steps[index]  # <- cause
    _sync()


@functools.cache
def _numba_axpy():
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it; NumPy 2.5 dropped it.
    from numba import cuda

    @cuda.jit
    def axpy(x, y):
        index = cuda.grid(1)
        if index < y.size:
            y[index] += x[index]

    return axpy


def numba_on_host_arrays(fixed=False):
    axpy, xp = _numba_axpy(), cp if fixed else np
    x, y = xp.ones(8 * MiB, dtype=np.float32), xp.zeros(8 * MiB, dtype=np.float32)
    for _ in range(20):
        axpy[8 * MiB // 256, 256](x, y)  # <- cause
    return float(y[0])


def numba_small_kernels(fixed=False):
    axpy, ours = _numba_axpy(), cp.cuda.Stream()
    from numba import cuda

    stream = cuda.external_stream(ours.ptr)
    x, y = (cuda.to_device(np.ones(256 * 256, np.float32)) for _ in range(2))

    def step():
        for _ in range(3):
            axpy[256, 256, stream](x, y)  # <- cause

    step()
    if fixed:
        ours.begin_capture()
        step()
        step = functools.partial(ours.end_capture().launch, ours)
    for _ in range(2000):
        step()
    ours.synchronize()
    assert y.copy_to_host()[0] == 1 + 3 * 2001


def state_kept_on_the_host(fixed=False):
    state = (cp if fixed else np).ones((2048, 2048))
    for _ in range(30):
        state = cp.cos(cp.asarray(state))  # <- upload
        state = state if fixed else state.get()  # <- cause
        state[0] = 0
    _sync()


def one_step_in_numpy(fixed=False):
    state = cp.ones(2 * MiB)
    for _ in range(40):
        state = cp.cos(state)
        state = state + 1 if fixed else cp.asarray(state.get() + 1)  # <- cause
    _sync()


_relax = cp.fuse(kernel_name="relax")(lambda x, residual: x + 0.1 * residual * 0.5 + 1e-9)


def solver(fixed=False):
    matrix = cp.eye(1000) * 2
    x, target = cp.zeros(1000), cp.ones(1000)
    for _ in range(2000):
        residual = target - matrix @ x  # <- products
        x = _relax(x, residual) if fixed else x + 0.1 * residual * 0.5 + 1e-9  # <- cause
    _sync()


def loop_inside_a_library(fixed=False):
    if fixed:
        from scipy import sparse
        from scipy.sparse.linalg import cg
    else:
        from cupyx.scipy import sparse
        from cupyx.scipy.sparse.linalg import cg
    xp = np if fixed else cp
    side = xp.full(1999, -1.0)
    matrix = sparse.diags([side, xp.full(2000, 2.0), side], [-1, 0, 1]).tocsr()
    return cg(matrix, xp.arange(2000.0), rtol=1e-12, maxiter=1000)  # <- cause


def many_small_transforms(fixed=False):
    rows = cp.ones((3000, 256), dtype=cp.complex64)
    for each in [rows] if fixed else rows:
        cp.fft.ifft(cp.fft.fft(each))  # <- cause
    _sync()


def masked_assignment(fixed=False):
    field = cp.linspace(0, 1, 256 * 1024)
    for _ in range(500):
        mask = field > 0.5
        if fixed:
            field[...] = cp.where(mask, field**2, field)
        else:
            field[mask] = field[mask] ** 2  # <- cause
        field += 0.01
    _sync()


def filter_uploaded_in_each_step(fixed=False):
    weights, field = np.random.default_rng(0).random(MiB), cp.ones(MiB)
    if fixed:
        weights = cp.asarray(weights)
    for _ in range(200):
        on_the_gpu = cp.asarray(weights)  # <- cause
        field = field * on_the_gpu
    _sync()


def _blurred(image, real):
    if real:
        spectrum = cp.fft.rfft2(image)
        return cp.fft.irfft2(spectrum * 0.5, image.shape)
    spectrum = cp.fft.fft2(image)  # <- cause
    return cp.fft.ifft2(spectrum * 0.5).real


def complex_transforms_of_an_image(fixed=False):
    image = cp.ones((4096, 4096), cp.float32)
    for _ in range(200):
        image = _blurred(image, real=fixed) + 1
    _sync()


def checkpoints_as_text(fixed=False):
    state, spin = cp.linspace(0, 1, 20_000), _spinner()
    for _ in range(20):
        spin((1,), (1,), _ms(2))
        fetched = cp.cos(state).get()
        if fixed:
            np.save(io.BytesIO(), fetched)
        else:
            np.savetxt(io.BytesIO(), fetched)  # <- cause


def two_tests_in_a_row(fixed=False):
    """Without the first wait, the host would only wait at the second."""
    spin, values = _spinner(), cp.ones(1024)
    for _ in range(100):
        spin((1,), (1,), _ms(2))
        if fixed:
            values = cp.where(values[0] < 0, 0, values)
            values = cp.where(values[1] > 9, 9, values)
        else:
            if values[0] < 0:  # <- cause
                values.fill(0)
            if values[1] > 9:
                values.fill(9)
        time.sleep(0.0015)
    _sync()


def gathers_in_an_inner_loop(fixed=False):
    field, weights = cp.ones(4096), cp.full(32, 1 / 32)
    neighbours = (cp.arange(4096) + cp.arange(32)[:, None]) % 4096
    gathered = cp.empty((32, 4096))
    for _ in range(100):
        if fixed:
            gathered = field[neighbours]
        else:
            for offset in range(32):
                found = field[neighbours[offset]]  # <- cause
                gathered[offset] = found  # <- cause
        field = weights @ gathered
    _sync()


def table_filled_in_python(fixed=False):
    """It is far less than half of the program."""
    if fixed:
        table = np.resize(np.arange(7, dtype=np.uint8), 60_000_000)
    else:
        table = bytes(index % 7 for index in range(60_000_000))  # <- cause
    _spinner()((1,), (1,), _ms(4000))
    _sync()
    return table


# Healthy, although each is like one of those above.


def streaming_frames():
    """Each frame is new, and its result has the same size."""
    frames = np.random.default_rng(0).random((20, 256 * 1024))
    spin = _spinner()
    for frame in frames:
        result = cp.cos(cp.asarray(frame))
        spin((1,), (1,), _ms(5))
        result.get()


def scalars_kept_on_the_gpu():
    field = cp.ones(32 * MiB, dtype=cp.float32)
    for _ in range(300):
        scale = 1 / (field[0] + 1) * 2
        field *= scale
    _sync()


def loading_only():
    parts = []
    for _ in range(10):
        time.sleep(0.08)
        parts.append(cp.asarray(np.ones(1024)))
    return parts


def a_thread_that_sleeps_beside():
    spin, is_done = _spinner(), threading.Event()
    threading.Thread(target=lambda: is_done.wait(5)).start()
    for _ in range(20):
        spin((1,), (1,), _ms(20))
        time.sleep(0.01)
    _sync()
    is_done.set()


def plotting():
    from matplotlib.figure import Figure

    image = cp.ones((1500, 1500))
    for _ in range(6):
        figure = Figure()
        figure.subplots().imshow(cp.cos(image)[::10, ::10].get())
        figure.savefig(io.BytesIO(), dpi=200)


def a_reference_on_the_host():
    def smoothed(values, xp):
        for _ in range(40):
            values = xp.sin(values) + xp.cos(values)
        return values

    expected = smoothed(np.linspace(0, 1, 2 * MiB), np)
    found = smoothed(cp.linspace(0, 1, 2 * MiB), cp)
    cp.testing.assert_allclose(found, expected)


def batches_in_one_buffer():
    """The buffer and its size stay the same, and its values do not."""
    batch, total = np.random.default_rng(0).random(MiB), cp.zeros(MiB)
    for _ in range(50):
        batch += 1
        total += cp.asarray(batch)
    _sync()


def a_real_field_that_becomes_complex():
    """Its phase is wanted, so the whole spectrum is."""
    field = cp.ones((4096, 4096), cp.float32)
    for _ in range(200):
        field = cp.abs(cp.fft.ifft2(cp.fft.fft2(field) * 1j))
    _sync()
