"""Time and memory of `findings()` on real recordings repeated to 1 and 10 million events.

    python benchmarks/findings.py [--rules] [--events 1000000 10000000] [RECORDING ...]

Each figure is the best of `--repeats` fresh processes. Time is CPU time, which other work on the
machine disturbs least. Memory is the peak above the trace's own.
"""

import argparse
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

from bounded import resident_bytes
from repeated import count_events, repeated

import cudaviz
from cudaviz._util.units import format_bytes
from cudaviz.analysis import findings as rules

DATA = Path(__file__).parents[1] / "tests" / "data" / "gpu"
# Launches with their allocations, then a trace full of waits, streams and threads in turn.
RECORDINGS = ["many_tiny_kernels", "convergence_check", "boolean_mask", "threads_share_a_stream"]


def measure(path: Path, events: int) -> dict:
    short = cudaviz.load(path)
    short.findings()  # Imports are not what is measured.
    tables = repeated(short._tables, events)
    trace = cudaviz.Trace(tables)
    before = peak = resident_bytes()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, resident_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    seconds = {}

    def timed(name, *arguments):
        start = time.process_time()
        found = run(name, *arguments)
        seconds[name] = time.process_time() - start
        return found

    run, rules._run = rules._run, timed
    start = time.process_time()
    trace.findings()
    seconds["frame"] = time.process_time() - start - sum(seconds.values())
    done.set()
    watcher.join()
    return {"events": count_events(tables), "seconds": seconds, "bytes": peak - before}


def in_fresh_process(path: Path, events: int) -> dict:
    command = [sys.executable, __file__, "--child", "--events", str(events), "--", str(path)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", nargs="*", type=Path)
    parser.add_argument("--events", nargs="+", type=int, default=[10**6, 10**7])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rules", action="store_true", help="show each slow rule's time")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.recordings[0], options.events[0])))
        return
    for path in options.recordings or [DATA / f"time_{name}.cudaviz" for name in RECORDINGS]:
        smallest = None
        for events in options.events:
            runs = [in_fresh_process(path, events) for _ in range(options.repeats)]
            best = min(runs, key=lambda run: sum(run["seconds"].values()))
            seconds, size = sum(best["seconds"].values()), min(run["bytes"] for run in runs)
            line = f"{path.stem:28} {best['events']:>11,} events {seconds:6.2f} s"
            line += f" {format_bytes(size):>9}"
            if smallest:
                line += f"   {seconds / smallest[0]:.1f}× the time"
                line += f", {size / max(smallest[1], 1):.1f}× the memory"
            smallest = smallest or (seconds, size)
            print(line, flush=True)
            if options.rules:
                # The first rule to need a shared table pays for it.
                slow = {name: s for name, s in best["seconds"].items() if s > seconds / 50}
                print("    " + ", ".join(f"{name} {s:.2f}" for name, s in slow.items()))


if __name__ == "__main__":
    main()
