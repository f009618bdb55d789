"""What recording operands and shapes adds to `y = x + 1`, beside a recording without them.

Run `python benchmarks/operands.py` on a GPU that nothing else uses. The two take short turns in one
recording, since the host's speed drifts by more than the difference. The recorder's background work
is spread over both, so it is timed apart, and added.
"""

import statistics
import time

import cupy
from overhead import timed

import cudaviz
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.sources.cupy.allocators import watch_arrays

TURNS, OPERATIONS = 150, 1000
SIZES = {"4 KiB, with shapes alone": 2**10, "256 KiB, with operands too": 2**16}


def switch(is_on):
    _native.allow_operands(is_on)
    if is_on:
        watch_arrays()
    else:
        _native.restore_cupy_arrays()


def turn(x, is_on):
    """Microseconds for each operation: in the user's thread, and to store its events."""
    switch(is_on)
    spent = timed(x, cupy.cuda.Device().synchronize, OPERATIONS)
    start = time.perf_counter()
    lifecycle.current().collect()
    return spent, (time.perf_counter() - start) / OPERATIONS * 1e6


def main():
    for name, size in SIZES.items():
        x = cupy.ones(size, "f4")
        with cudaviz.record():
            pairs = [(turn(x, False), turn(x, True)) for _ in range(TURNS)]
        print(name)
        for part, label in enumerate(("in the user's thread", "to store")):
            added = [on[part] - off[part] for off, on in pairs]
            low, middle, high = statistics.quantiles(added, n=4)
            base = statistics.median(off[part] for off, _ in pairs)
            print(f"  {label:<22}{middle:+6.2f} µs on {base:5.2f} ({low:+.2f} to {high:+.2f})")


if __name__ == "__main__":
    main()
