"""What `nans=True` costs on arrays of 256 MiB, as a ratio to the same calls without cudaviz.

Run `python benchmarks/nans.py` on a GPU that nothing else uses.
"""

import sys
import time

import cupy as cp
import numpy as np
from checks import SOURCE

import cudaviz

TARGET, BYTES, CALLS = 2.5, 2**28, 20


def operations():
    x, y, missing = (cp.full(BYTES // 4, value, "f4") for value in (1, 2, np.nan))
    half, wide, waves = (
        cp.ones(BYTES // np.dtype(kind).itemsize, kind) for kind in ("f2", "f8", "c8")
    )
    square, shift = x.reshape(8192, -1), cp.RawKernel(SOURCE, "shift")
    grid, numbers = (x.size // 256,), (np.float32(1), np.int32(x.size))
    return {
        "x + 1": lambda: x + 1,
        "x * y": lambda: x * y,
        "y *= 1, in place": lambda: cp.multiply(y, 1, out=y),
        "x + 1, half": lambda: half + 1,
        "x + 1, double": lambda: wide + 1,
        "x + 1, all NaN": lambda: missing + 1,
        "x - a column": lambda: square - square[:, :1],
        "x.sum()": lambda: x.sum(),
        "x.sum(), all NaN": lambda: missing.sum(),
        "matrix @ vector": lambda: square @ square[0],
        "FFT": lambda: cp.fft.fft(waves.reshape(-1, 1024)),
        "RawKernel": lambda: shift(grid, (256,), (x, y, *numbers)),
    }


def best(call):
    """Microseconds for each call."""
    rounds = []
    for _ in range(5):
        cp.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        cp.cuda.Device().synchronize()
        rounds.append((time.perf_counter() - start) / CALLS * 1e6)
    return min(rounds)


def main():
    calls = operations()
    plain = {name: best(call) for name, call in calls.items()}
    with cudaviz.record(nans=True) as recording:
        scanned = {name: best(call) for name, call in calls.items()}
        cp.log(cp.zeros(3))
    for name in calls:
        ratio = scanned[name] / plain[name]
        print(f"{name:<20}{plain[name]:7.0f} µs{scanned[name]:7.0f} µs{ratio:6.2f}×")
    if recording.trace.checks["kernel"].tolist() != ["log"]:
        sys.exit(f"The planted infinity was not the one thing found:\n{recording.trace.checks}")
    if missed := [name for name in calls if scanned[name] > TARGET * plain[name]]:
        sys.exit(f"Missed: the target is {TARGET}× for {', '.join(missed)}.")


if __name__ == "__main__":
    main()
