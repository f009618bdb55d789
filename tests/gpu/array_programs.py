"""Programs that waste memory or traffic, and others that only look so.

`fixed=True` follows the advice. tests/support/array_diagnoses.py has the right answers.
"""

from contextlib import suppress

import cupy as cp
import numpy as np
from gpu.cases import MiB, _pool, _sync

_ADD_ALL = r"""extern "C" __global__ void add_all(float** rows, int count, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    for (int row = 0; row < count; row++) out[i] += rows[row][i];
}"""
_DOUBLE = r"""extern "C" __global__ void twice(const float* in, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = 2 * in[i];
}"""


def _floats(mebibytes):
    return cp.ones(mebibytes * MiB // 4, dtype=cp.float32)


def _spike():
    return float(_floats(768)[0])


def distances(fixed=False):
    stars, probes = cp.ones((16_000, 48), cp.float32), cp.ones((400, 48), cp.float32)
    closest = []
    for some in cp.array_split(stars, 16 if fixed else 1):
        squares = cp.square(some[:, None] - probes).sum(axis=2)  # <- cause
        closest.append(squares.min(axis=1))
    return cp.concatenate(closest)


def distances_in_steps(fixed=False):
    bodies, forces = cp.ones((6000, 3)), []
    for some in cp.array_split(bodies, 16 if fixed else 1):
        offsets = some[:, None] - bodies  # <- cause
        squares = offsets * offsets
        forces.append(squares.sum(axis=(1, 2)))
    return cp.concatenate(forces)


def distances_that_are_kept(fixed=False):
    points, table = cp.ones((3000, 24), cp.float32), cp.empty((3000, 3000), cp.float32)
    for first in range(0, 3000, rows := 200 if fixed else 3000):
        offsets = points[first : first + rows, None] - points  # <- cause
        lengths = cp.linalg.norm(offsets, axis=2)
        table[first : first + rows] = lengths
    return table, lengths


def distances_over_three_lines(fixed=False):
    points, sums = cp.ones((2500, 32), cp.float32), []
    for some in cp.array_split(points, 16 if fixed else 1):
        sums.append(
            cp.square(some[:, None] - points)  # <- cause
            .sum(axis=2)
            .max(axis=1)
        )
    return sums


def _offsets(some, others):
    return some[:, None] - others  # <- cause


def distances_from_a_helper(fixed=False):
    points = cp.ones((2500, 32), cp.float32)
    return [
        _offsets(some, points).sum(axis=2) for some in cp.array_split(points, 16 if fixed else 1)
    ]


def broadcast_before_a_second_peak(fixed=False):
    distances(fixed)
    return float(_floats(1024)[0])


def stages(fixed=False):
    frames = cp.ones((96, 1024, 1024), cp.float32)  # <- cause
    levelled = frames - 1  # <- cause
    if fixed:
        del frames
    rectified = cp.abs(levelled)
    if fixed:
        del levelled
    compressed = cp.log1p(rectified)
    return float(compressed[0, 0, 0])


def _load():
    return cp.ones(128 * MiB, dtype=cp.float32)


def _halved(values):
    return values / 2


def stages_in_helpers(fixed=False):
    for _ in range(3):
        recording = _load()  # <- cause
        half = _halved(recording)  # <- last
        if fixed:
            del recording
        total = float(_halved(half)[0])
        recording = half = None
    return total


def stages_under_a_limit(fixed=False):
    _pool().set_limit(size=1024 * MiB)
    with suppress(MemoryError):
        stages(fixed)
    _pool().set_limit(size=0)


def _blend(u, v):
    return (u * u * (5 - 4 * u) + v * v * (5 - 4 * v)) / 2 + u * v  # <- cause


def formula(fixed=False, fused=cp.fuse(_blend)):  # noqa: B008
    low, high = _floats(192), _floats(192)
    for _ in range(40):
        mix = (fused if fixed else _blend)(low, high)
    _sync()
    return mix


def _activation(x):
    cubed = x * x * x
    inner = 0.8 * (x + 0.04 * cubed)
    return 0.5 * x * (1 + cp.tanh(inner))  # <- cause


def formula_in_steps(fixed=False, fused=cp.fuse(_activation)):  # noqa: B008
    state = _floats(128)
    for _ in range(60):
        state = (fused if fixed else _activation)(state)
    _sync()
    return state


def wide_window(fixed=False):
    wave = cp.ones((4096, 4096), dtype=cp.complex64)
    taper = cp.linspace(0.9, 1, 4096, dtype=cp.float32 if fixed else float)  # <- source
    for _ in range(150):
        wave = cp.fft.ifft(taper * cp.fft.fft(wave))  # <- cause
    _sync()
    return wave


def wide_number(fixed=False):
    heat, rate = _floats(256), np.sqrt(0.5)
    heat = heat * (float(rate) if fixed else rate)  # <- cause
    for _ in range(150):
        heat = cp.abs(heat)
    _sync()
    return heat


def wide_matrix(fixed=False):
    rows = cp.ones((2**20, 64), dtype=cp.float32)
    turn = cp.eye(64, dtype=cp.float32 if fixed else float)  # <- source
    for _ in range(100):
        rows = rows @ turn  # <- cause
    _sync()
    return rows


def wide_indices(fixed=False):
    samples = cp.ones((8192, 8192), dtype=cp.float32)
    ramp = cp.arange(8192, dtype=cp.float32 if fixed else int)  # <- source
    samples = samples + ramp  # <- cause
    for _ in range(150):
        samples = cp.abs(samples)
    _sync()
    return samples


def sorting():
    _pool().set_limit(size=480 * MiB)
    keys = cp.arange(48 * MiB, dtype=cp.int32)
    return cp.sort(keys)  # <- cause


def rows_in_a_table():
    rows = [_floats(384) + 1 for _ in range(2)]
    sums = [float(row[0]) for row in rows]
    table = cp.array([row.data.ptr for row in rows], dtype=cp.uint64)
    out = cp.zeros(256, dtype=cp.float32)
    _spike()
    cp.RawKernel(_ADD_ALL, "add_all")((1,), (256,), (table, np.int32(2), out))
    return sums, float(out[0])


def rows_in_a_table_of_a_library():
    rows = [_floats(384) + 1 for _ in range(2)]
    sums = [float(row[0]) for row in rows]
    table = cp.asarray(np.array([row.__cuda_array_interface__["data"][0] for row in rows]))
    out = cp.zeros(256, dtype=cp.float32)
    _spike()
    cp.RawKernel(_ADD_ALL, "add_all")((1,), (256,), (table, np.int32(2), out))
    return sums, float(out[0])


def input_of_a_graph():
    source, target = _floats(768), _floats(1)
    twice, stream = cp.RawKernel(_DOUBLE, "twice"), cp.cuda.Stream(non_blocking=True)
    twice((1,), (256,), (source, target))
    _sync()
    with stream:
        stream.begin_capture()
        twice((1,), (256,), (source, target))
        graph = stream.end_capture()
    _spike()
    return graph is not None


def shared_with_another_process():
    shared = _floats(768)
    first = float(shared[0])
    cp.cuda.runtime.ipcGetMemHandle(shared.data.ptr)
    return first + _spike()


def exported():
    by_interface, by_dlpack = _floats(384), _floats(384)
    first = float(by_interface[0]) + float(by_dlpack[0])
    handles = by_interface.__cuda_array_interface__, by_dlpack.__dlpack__()
    return first + _spike() + len(handles)


def stale_in_a_list():
    parts = [_floats(384) for _ in range(3)]
    first = float(parts[0][0]) + float(parts[1][0])
    first += _spike()
    return first + float(parts[2][0])


def stale_under_another_name():
    state = _floats(512)
    previous = state
    state = state + 1
    return float((state + 1)[0]) + previous.ndim


def stale_after_a_loop():
    weights = _floats(768)
    total = 0
    for index in range(5):
        total += float(weights[index])
    total += _spike()
    return total + float(cp.ones(weights.ndim)[0])


def widened_on_purpose():
    samples = _floats(256)
    products = cp.multiply(samples, samples, dtype=cp.float64)
    for _ in range(20):
        products = cp.abs(products)
    return products


def used_after_the_peak():
    table = _floats(768)
    first = float(table[0])
    _spike()
    return first + float(table[1])


def results_of_a_function():
    first = _floats(512)
    second = _floats(512)
    return first, second, _spike()


def input_of_a_function():
    def process(values):
        smaller = values[:16] + 1
        return float(smaller[0]) + _spike()

    values = _floats(768)
    return process(values)


def one_array_updated():
    state = _floats(512)
    for _ in range(20):
        state = state + 1
    return state


def double_throughout():
    wave = cp.ones((4096, 4096), dtype=cp.complex128)
    taper = cp.linspace(0.9, 1, 4096)
    for _ in range(50):
        wave = cp.fft.ifft(taper * cp.fft.fft(wave))
    return wave


def double_with_a_single_mask():
    east, north = cp.ones((4096, 8192)), cp.zeros((4096, 8192))
    land = cp.ones((4096, 8192), dtype=cp.float32)
    for _ in range(50):
        east = east - north
        north = east * land
    return north


def double_accumulator():
    total, sample = cp.zeros(64 * MiB), _floats(256)
    for _ in range(100):
        total += sample
    return total


def steps_between_other_work():
    image = cp.ones((4096, 8192), dtype=cp.complex64)
    for _ in range(30):
        image = cp.fft.ifft(cp.fft.fft(image) * 0.5)
        image = cp.cumsum(image, axis=1) / 8192
    return image


def every_step_is_kept():
    start = _floats(64)
    for _ in range(100):
        first = start + 1
        second = first * 2
        third = second - 3
        fourth = third / 4
        sums = [each.sum() for each in (first, second, third, fourth)]
    return sums


def first_forward_pass():
    layers = [cp.ones((512, 512), dtype=cp.float32) for _ in range(8)]
    signal, activations = cp.ones((8192, 512), dtype=cp.float32), []
    for weights in layers:
        mixed = signal @ weights
        signal = cp.tanh(mixed)
        activations.append(signal)
    return layers, activations


def results_that_are_used():
    parts = []
    for _ in range(6):
        batch = _floats(16)
        parts.append(batch + 1)
    return parts, cp.concatenate(parts)


def states_that_are_kept():
    mixing = cp.ones((512, 512), dtype=cp.float32)
    state, states = cp.ones((8192, 512), dtype=cp.float32), []
    for _ in range(8):
        state = cp.tanh(state @ mixing)  # <- cause
        states.append(state)
    return mixing, states


def views_that_are_read_later():
    state, heads = _floats(16), []
    for _ in range(12):
        step = state + 1
        state = step * 2  # <- cause
        heads.append(state[:4])
    return heads, [head.get() for head in heads]


def build_index():
    entries = []
    for _ in range(6):
        batch = _floats(16)
        entries.append(batch * 2)  # <- cause
    return entries


def results_with_no_temporaries():
    base, kept = _floats(16), []
    for step in range(6):
        kept.append(base * step)  # <- cause
    return base, kept
