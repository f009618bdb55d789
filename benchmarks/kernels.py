"""Estimated bandwidth beside Nsight Compute's, and what sampling kernel lines costs.

Run `python benchmarks/kernels.py` on a GPU that nothing else uses, with its counters allowed.
"""

import io
import subprocess
import sys
import time

import cupy as cp
import numpy as np
import pandas as pd

import cudaviz

MOST_DIFFERENCE, MOST_SLOWDOWN, SIDE = 0.15, 0.05, 8192
SOURCE = r"""
#define I (blockIdx.x * blockDim.x + threadIdx.x)
extern "C" __global__ void scale(const float* x, float* y) { y[I] = 2 * x[I]; }
extern "C" __global__ void saxpy(const float* x, float* y) { y[I] += 2 * x[I]; }
extern "C" __global__ void strided(const float* x, float* y) {
    long i = I % 8192 * 8192 + I / 8192;
    y[i] = 2 * x[i];
}
extern "C" __global__ void iterate(const float* x, float* y) {
    float v = x[I];
    for (int step = 0; step < 500; step++) v = v * v * 0.5f + 0.1f;
    y[I] = v;
}
"""


def calls():
    x, y = cp.ones(SIDE * SIDE, np.float32), cp.ones(SIDE * SIDE, np.float32)
    wide, mix = x.astype(np.float64), cp.ElementwiseKernel("T a, T b", "T c", "c = a + b", "mix")
    module = cp.RawModule(code=SOURCE)

    def raw(name):
        return lambda: module.get_function(name)((x.size // 256,), (256,), (x, y))

    streaming = {
        "scale": raw("scale"),
        "saxpy": raw("saxpy"),
        "mix": lambda: mix(x, y),
        "cupy_add": lambda: x + 1,
        "cupy_multiply": lambda: x * y,
        "cupy_subtract": lambda: cp.subtract(y, x, out=y),
        "cupy_sqrt": lambda: cp.sqrt(wide),
        "cupy_sum": lambda: x.reshape(SIDE, -1).sum(axis=0),
        "DeviceReduceKernel": lambda: x.sum(),
    }
    return streaming, {name: raw(name) for name in ("scale", "strided", "iterate")}


def run_all(streaming, times):
    for call in streaming.values():
        for _ in range(times):
            call()
    cp.cuda.Device().synchronize()


def of_nsight():
    metric = "dram__bytes.sum.per_second"
    options = [
        "--csv",
        "--page=raw",
        "--print-units=base",
        "--clock-control=none",
        f"--metrics={metric}",
    ]
    # The caches stay as the launch before left them, as in a program.
    command = ["ncu", *options, "--cache-control=none", sys.executable, __file__, "plain"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    table = pd.read_csv(io.StringIO(output[output.index('"ID"') :]), skiprows=[1], thousands=",")
    return table.groupby("Kernel Name")[metric].median()


def bandwidth(streaming, measured):
    with cudaviz.record() as recording:
        run_all(streaming, 20)
    estimated = recording.trace.by_kernel().set_index("short_name")["bytes_per_s"].astype(float)
    differences = []
    for name in streaming:
        ours, theirs = (each.filter(like=name).max() for each in (estimated, measured))
        differences.append(ours / theirs - 1)
        print(
            f"{name:<20}{ours / 1e9:6.0f} GB/s, Nsight {theirs / 1e9:6.0f} "
            f"GB/s{differences[-1]:+7.1%}"
        )
    return all(abs(each) <= MOST_DIFFERENCE for each in differences)


def best(call):
    """Microseconds for each call."""
    rounds = []
    for _ in range(7):
        start = time.perf_counter()
        run_all({"": call}, 50)
        rounds.append((time.perf_counter() - start) / 50 * 1e6)
    return min(rounds)


def lines(kernels):
    plain = {name: best(call) for name, call in kernels.items()}
    with cudaviz.record():
        recorded = {name: best(call) for name, call in kernels.items()}
    start = time.perf_counter()
    with cudaviz.record(kernel_lines=True) as recording:
        print(f"Starting to sample took {time.perf_counter() - start:.2f} s")
        slowdowns = {name: best(call) / recorded[name] - 1 for name, call in kernels.items()}
    for name, slowdown in slowdowns.items():
        recording_adds = f"recording {recorded[name] / plain[name] - 1:+.1%}"
        print(f"{name:<20}{plain[name]:7.0f} µs, {recording_adds}, then lines {slowdown:+.1%}")
    if set(recording.trace.by_kernel_line()["kernel"]) != set(kernels):
        sys.exit(f"Not every kernel has lines. {recording.trace.summary()['notes']}")
    return max(slowdowns.values()) < MOST_SLOWDOWN


def main():
    measured = of_nsight()
    streaming, kernels = calls()
    if not all([lines(kernels), bandwidth(streaming, measured)]):
        sys.exit(f"Missed: the targets are {MOST_SLOWDOWN:.0%} and {MOST_DIFFERENCE:.0%}.")


if __name__ == "__main__":
    run_all(calls()[0], 3) if sys.argv[1:] else main()
