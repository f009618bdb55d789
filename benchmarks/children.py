"""What following adds to the life of one child process, forked or started anew.

python benchmarks/children.py
"""

import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import cudaviz

RUNS = 15


def fork() -> None:
    process = multiprocessing.get_context("fork").Process()
    process.start()
    process.join()


def python(source: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", source], check=True)


def milliseconds(child: Callable[[], object], children: bool) -> float:
    with cudaviz.record(children=children):
        start = time.perf_counter()
        child()
        return 1000 * (time.perf_counter() - start)


def main() -> None:
    for name, child in (
        ("a fork", fork),
        ("python -c pass", python("pass")),
        ("python -c 'import numpy'", python("import numpy")),
    ):
        runs = [(milliseconds(child, False), milliseconds(child, True)) for _ in range(RUNS)]
        alone, followed = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: {followed:.0f} ms followed, {alone:.0f} ms not")


if __name__ == "__main__":
    main()
