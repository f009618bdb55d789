"""Time and memory of loading a Kineto trace, against HolisticTraceAnalysis 0.5.

    python benchmarks/kineto_loading.py TRACE.json.gz --peer-python PEER_VENV/bin/python

Each load runs in a fresh process, the two alternating. The time leaves imports out. The memory is
the process's peak resident size, with imports and then without.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

MEASURE = """
import json, resource, sys, time
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
path = sys.argv[1]
{imports}
imported, start, cpu = peak(), time.perf_counter(), time.process_time()
{load}
seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
print(json.dumps([seconds, cpu, peak(), peak() - imported]))
"""
CUDAVIZ = MEASURE.format(
    imports="import cudaviz, cudaviz.formats.reader; cudaviz.Trace",
    load="trace = cudaviz.load(path); trace.launches, trace.copies, trace.allocator",
)
# One process is the peer's quickest way for a single file, and keeps its memory in sight.
PEER = MEASURE.format(
    imports="from hta.common.trace import Trace",
    load="trace = Trace(trace_files={0: path}); trace.load_traces(use_multiprocessing=False)",
)
FIGURES = ("seconds", "CPU seconds", "peak MiB", "MiB above imports")


def measure(python: str, program: str, path: Path) -> list[float]:
    done = subprocess.run([python, "-c", program, path.resolve()], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{python} could not load {path}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def spread(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="one that can import hta")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    ours, theirs = [], []
    for _ in range(options.runs):
        ours.append(measure(sys.executable, CUDAVIZ, options.trace))
        theirs.append(measure(options.peer_python, PEER, options.trace))
    print(f"{'median (range)':20}{'cudaviz':>28}{'HolisticTraceAnalysis':>28}{'ratio':>8}")
    columns = zip(FIGURES, zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
    for figure, own, peer in columns:
        ratio = statistics.median(own) / statistics.median(peer)
        print(f"{figure:20}{spread(own):>28}{spread(peer):>28}{ratio:8.2f}")


if __name__ == "__main__":
    main()
