"""Time of `cudaviz.holders()` in heaps of a million objects, against one `gc.collect()`.

    python benchmarks/holders.py [--objects 1000000] [HEAP ...]

The arrays are CuPy's where there is a GPU, and NumPy's elsewhere. Each figure is the best of
`--repeats` calls.
"""

import argparse
import gc
import time
from collections.abc import Callable

import numpy as np

import cudaviz
from cudaviz.capture.driver.gpus import why_no_gpu


class Record:
    def __init__(self, value: object) -> None:
        self.value = value


def chain(objects: int, array: Callable[[], object]) -> object:
    link = array()
    for _ in range(objects):
        link = [link]
    return link


# Each makes about `n` objects, with arrays among them.
HEAPS = {
    "lists": lambda n, array: [[[i] for i in range(n)], [array() for _ in range(100)]],
    "dicts": lambda n, array: [{"id": i, "tags": []} for i in range(n // 2)] + [array()],
    "instances": lambda n, array: [Record(array() if i % 1000 == 0 else i) for i in range(n)],
    "tuples": lambda n, array: [(i, str(i)) for i in range(n)] + [(array(),)],
    "many_arrays": lambda n, array: [[[i] for i in range(n)], [array() for _ in range(10_000)]],
    "one_shared_array": lambda n, array: list(map(Record, [array()] * n)),
    "views_of_one_array": lambda n, array: [[[i] for i in range(n)], list(array()[:, None])],
    "one_long_chain": chain,
}


def best_seconds(function: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("heaps", nargs="*", help=", ".join(HEAPS))
    parser.add_argument("--objects", type=int, default=10**6)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    xp = np if why_no_gpu() else __import__("cupy")
    print(f"{xp.__name__} arrays")
    for name in options.heaps or HEAPS:
        heap = HEAPS[name](options.objects, lambda: xp.empty(4096, "u1"))
        found = cudaviz.holders()["path"].str.contains("heap").sum()
        seconds = best_seconds(cudaviz.holders, options.repeats)
        collection = best_seconds(gc.collect, options.repeats)
        ratio = f"{seconds / collection:.0f}× a collection"
        print(f"{name:20}{found:>7,} blocks {seconds:5.2f} s, {ratio}", flush=True)
        del heap


if __name__ == "__main__":
    main()
