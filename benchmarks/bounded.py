"""The memory of the process during a long recording, beside what its frames would take unpacked.

Run `python benchmarks/bounded.py [EVENTS] [--gpu]`. It records NumPy's allocations, or with --gpu
CuPy's allocations, launches and operands.
"""

import argparse
import random
import resource
from pathlib import Path

import numpy as np

import cudaviz
from cudaviz.live.store import DEFAULT_MAX_BYTES

STEPS = 10
# One of each is made between looks at the count.
SIZES = random.Random(0).choices(range(1, 5000), k=10_000)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def workload(on_gpu):
    """A function that makes some events, and how many."""
    if not on_gpu:
        return lambda: [np.empty(size).size for size in SIZES], 2 * len(SIZES)
    import cupy as cp

    # Large enough for each launch to have two operands, which are not counted as events.
    x = cp.ones(10_000 + max(SIZES))
    return lambda: [(x[size:] + 1).size for size in SIZES], 3 * len(SIZES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", nargs="?", type=float, default=100e6)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    make_events, each_time = workload(options.gpu)
    with cudaviz.record(host=not options.gpu) as sample:
        make_events()
    frames = sample.trace.launches, sample.trace.allocator
    unpacked = sum(frame.memory_usage().sum() for frame in frames) / each_time
    print(f"As pandas frames an event takes {unpacked:.0f} bytes.")
    print(f"max_bytes is {DEFAULT_MAX_BYTES / 1e6:.0f} MB.")

    before, events = resident_bytes(), 0
    with cudaviz.record(host=not options.gpu):
        for step in range(1, STEPS + 1):
            while events < options.events * step / STEPS:
                make_events()
                events += each_time
            grown = resident_bytes() - before
            print(f"{events:>13,} events: {grown / 1e6:5.0f} MB more, {grown / events:5.1f} B each")


if __name__ == "__main__":
    main()
