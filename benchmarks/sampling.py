"""How exact the host time of a line is, beside py-spy, and what sampling costs.

Run `python benchmarks/sampling.py`. It uses py-spy if that is on PATH and may read the process.
With `--gpu` the lines lie between launches, and the cost to `y = x + 1` is measured too.
"""

import collections
import inspect
import queue
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import cudaviz
from cudaviz.capture import _native

ROUNDS, TURNS, PY_SPY_RATE = 100, 400, 500
HAS_GPU = "--gpu" in sys.argv


def known_lines(launch):
    """Each line's seconds by the clock."""
    values, items, clock = (
        np.random.default_rng(0).random(500_000),
        queue.Queue(),
        time.perf_counter,
    )
    times = []
    with tempfile.TemporaryFile() as file:
        file.write(bytes(32 << 20))
        for _ in range(ROUNDS):
            threading.Timer(0.005, items.put, (None,)).start()
            file.seek(0)
            launch()
            times.append([clock()])
            items.get(), times[-1].append(clock())  # a queue
            time.sleep(0.01), times[-1].append(clock())  # a sleep
            len(file.read()), times[-1].append(clock())  # reading a file
            sum(range(300_000)), times[-1].append(clock())  # C with the GIL
            len(np.sin(values)), times[-1].append(clock())  # C without the GIL
            [n * n for n in range(100_000)].clear(), times[-1].append(clock())  # Python
    return np.diff(times).sum(axis=0)


def tagged():
    lines, first = inspect.getsourcelines(known_lines)
    tags = (re.search(r"  # (.+)", line) for line in lines)
    return {first + offset: tag[1] for offset, tag in enumerate(tags) if tag}


def launcher():
    if not HAS_GPU:
        return lambda: None
    import cupy

    x = cupy.ones(1024, "f4")
    x + 1
    return lambda: x + 1


def by_cudaviz():
    launch = launcher()
    with cudaviz.record(host=False) as recording:
        truth = known_lines(launch)
    lines = recording.trace.by_line().query("file == @__file__").set_index("line")["host_ns"]
    return [lines[line] / 1e9 for line in tagged()] / truth, truth


def by_py_spy():
    with tempfile.NamedTemporaryFile("r") as stacks:
        options = [
            "--idle",
            "--nonblocking",
            "--rate",
            str(PY_SPY_RATE),
            "--format",
            "raw",
            "--output",
            stacks.name,
        ]
        program = [sys.executable, __file__, "--lines", *sys.argv[1:]]
        done = subprocess.run(
            ["py-spy", "record", *options, "--", *program], capture_output=True, text=True
        )
        counts = collections.Counter()
        for row in stacks:
            if found := re.search(rf"known_lines \(.*?{Path(__file__).name}:(\d+)\)", row):
                counts[int(found[1])] += int(row.split()[-1])
    if not (truth := re.search("^seconds (.+)", done.stdout, re.M)):
        return None
    return [counts[line] / PY_SPY_RATE for line in tagged()] / np.array(truth[1].split(), float)


def python_loop():
    total = 0
    for number in range(200_000):
        total += number
        total -= 1


def added_by_sampling(work):
    """Brief turns with and without samples alternate, since a shared host's speed drifts."""

    def seconds(is_sampled):
        _native.sample(_native.Threads.users_and_main if is_sampled else _native.Threads.none)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    with cudaviz.record(host=False):
        turns = [{on: seconds(on) for on in (turn % 2, 1 - turn % 2)} for turn in range(TURNS)]
    percents = [100 * (turn[1] / turn[0] - 1) for turn in turns]
    low, middle, high = statistics.quantiles(percents, n=4)
    return f"{middle:+.2f}% (quartiles {low:+.2f} to {high:+.2f})"


def main():
    if "--lines" in sys.argv:
        return print("seconds", *known_lines(launcher()))
    (ours, truth), theirs = by_cudaviz(), by_py_spy() if shutil.which("py-spy") else None
    print(f"{'line':<20}{'ms a round':>11}{'cudaviz':>9}{'py-spy':>9}   (must be within 10%)")
    for at, tag in enumerate(tagged().values()):
        peer = "not run" if theirs is None else f"{theirs[at] - 1:+.1%}"
        print(f"{tag:<20}{truth[at] / ROUNDS * 1e3:11.1f}{ours[at] - 1:+9.1%}{peer:>9}")
    print("added to a pure Python loop:", added_by_sampling(python_loop), "(must be under 1%)")
    if HAS_GPU:
        launch = launcher()
        print("added to y = x + 1:", added_by_sampling(lambda: [launch().size for _ in range(500)]))
    return None


if __name__ == "__main__":
    main()
