"""The time of `import cudaviz` in a fresh process, beside `import numpy`. Fails above 100 ms.

python benchmarks/importing.py
"""

import statistics
import subprocess
import sys

RUNS = 15
TARGET_MS = 100


def milliseconds(module: str) -> float:
    program = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", program]))


def main() -> None:
    runs = [(milliseconds("cudaviz"), milliseconds("numpy")) for _ in range(RUNS)]
    ours, numpy = map(statistics.median, zip(*runs, strict=True))
    print(f"import cudaviz: {ours:.1f} ms, {ours / numpy:.2f} of numpy's {numpy:.0f} ms")
    if ours > TARGET_MS:
        sys.exit(f"That is over the target of {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
