"""Ordinary programs, written as CuPy's users write them. None deserves a warning."""

import time

import cupy as cp
import cupyx
import numpy as np
from cupyx.profiler import benchmark
from gpu.cases import MiB, _sync


def libraries():
    image = cp.asarray(np.ones((2048, 2048), np.float32))
    for _ in range(10):
        image = cp.fft.irfft2(cp.fft.rfft2(image) * 0.5)
        image = cp.tanh(image @ image)
    return float(image.mean()), float(image.max()), float(image.min()), image.get()


def exploration():
    """One of each, as in a first look at some data."""
    values = cp.random.default_rng(0).standard_normal(4 * MiB, dtype=cp.float32)
    positive = values[values > 0]
    print(positive.size, float(values.mean()), float(values.std()), int(values.argmax()))
    return cp.sort(positive)[-5:].get(), cp.histogram(values, 20)[0].get(), values.get()


def heat_equation():
    grid = cp.zeros((6000, 6000), dtype=cp.float32)
    grid[0] = 1
    for step in range(200):
        middle = 0.25 * (grid[2:, 1:-1] + grid[:-2, 1:-1] + grid[1:-1, 2:] + grid[1:-1, :-2])
        grid[1:-1, 1:-1] = middle
        if step % 50 == 0:
            print(step, float(middle[0].mean()))
    return grid.get()


def conjugate_gradient():
    diagonal = cp.linspace(1, 100, 16 * MiB)
    x, residual = cp.zeros_like(diagonal), cp.ones_like(diagonal)
    direction, squared = residual.copy(), residual @ residual
    for _ in range(60):
        image = diagonal * direction
        step = squared / (direction @ image)
        x += step * direction
        residual -= step * image
        previous, squared = squared, residual @ residual
        direction = residual + squared / previous * direction
        if squared < 1e-30:
            break
    return x.get()


def k_means():
    points = cp.random.default_rng(0).random((2 * MiB, 16), dtype=cp.float32)
    centres, labels = points[:32].copy(), cp.arange(32)
    for _ in range(15):
        nearest = ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        members = (nearest[:, None] == labels).astype(cp.float32)
        moved = members.T @ points / (cp.ones(len(points), cp.float32) @ members)[:, None]
        if cp.allclose(moved, centres):
            break
        centres = moved
    return centres.get()


def batches_from_the_host():
    weights = cp.ones((4096, 4096), dtype=cp.float32)
    # Small enough that staging it matters on no host.
    batch, total = np.ones((128, 4096), np.float32), cp.zeros((), dtype=cp.float32)
    for _ in range(20):
        total += (cp.asarray(batch) @ weights).sum()
    return float(total)


def double_buffering():
    weights = cp.ones((4096, 4096), dtype=cp.float32)
    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(2)]
    hosts = [cupyx.zeros_pinned((2048, 4096), np.float32) for _ in streams]
    buffers = [cp.empty((2048, 4096), dtype=cp.float32) for _ in streams]
    _sync()
    for step in range(20):
        with streams[step % 2] as stream:
            stream.synchronize()
            buffers[step % 2].set(hosts[step % 2])
            (buffers[step % 2] @ weights).get(out=hosts[step % 2], blocking=False)
    _sync()


def careful_timing():
    matrix = cp.ones((4096, 4096), dtype=cp.float32)
    benchmark(cp.matmul, (matrix, matrix), n_repeat=10, n_warmup=2)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        cp.tanh(matrix @ matrix)
        cp.cuda.Device().synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds


def linear_algebra():
    matrix = cp.random.default_rng(0).random((1500, 1500)) + 1500 * cp.eye(1500)
    solution = cp.linalg.solve(matrix, matrix[0])
    return solution.get(), cp.linalg.eigh(matrix + matrix.T)[0].get()
