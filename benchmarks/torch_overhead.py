"""What recording adds to `y = x + 1` in PyTorch, beside PyTorch's own two tools.

Run `python benchmarks/torch_overhead.py` on a GPU. The method is that of overhead.py.
torch.profiler is timed as it comes, and for the GPU's activity alone.
"""

import multiprocessing
import os
from contextlib import contextmanager, nullcontext, suppress

from overhead import OPERATIONS, ROUNDS, report, timed


@contextmanager
def with_cudaviz():
    import cudaviz

    with cudaviz.record() as recording:
        yield
    trace = recording.trace
    assert len(trace.launches) == (trace.allocator.action == "alloc").sum() == OPERATIONS + 100


@contextmanager
def with_memory_history():
    from torch.cuda.memory import _record_memory_history

    _record_memory_history(stacks="python")
    yield
    _record_memory_history(None)


def with_profiler(**options):
    from torch.profiler import profile

    return profile(**options)


def with_gpu_profiler():
    from torch.profiler import ProfilerActivity

    return with_profiler(activities=[ProfilerActivity.CUDA])


MODES = {
    "plain": nullcontext,
    "cudaviz": with_cudaviz,
    "memory history": with_memory_history,
    "torch.profiler": with_profiler,
    "torch.profiler, GPU only": with_gpu_profiler,
}


def serve(connection, mode):
    import torch

    x = torch.ones(1024, device="cuda")

    def turn():
        with MODES[mode]():
            timed(x, torch.cuda.synchronize, 100)
            return timed(x, torch.cuda.synchronize)

    turn()
    cores = sorted(os.sched_getaffinity(0))[-4:]
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):
            os.sched_setaffinity(int(thread), cores)
    with suppress(EOFError):
        while connection.recv():
            connection.send(turn())


def start(mode):
    ours, theirs = multiprocessing.Pipe()
    spawning = multiprocessing.get_context("spawn")
    spawning.Process(target=serve, args=(theirs, mode), daemon=True).start()

    def turn():
        ours.send(True)
        return ours.recv()

    return turn


def main():
    turns = {mode: start(mode) for mode in MODES}
    for turn in turns.values():
        turn()
    plain = turns.pop("plain")
    bases, added = [], {mode: [] for mode in turns}
    for _ in range(ROUNDS):
        for mode, turn in turns.items():
            bases.append(plain())
            added[mode].append(turn() - bases[-1])
    report("one operation, unrecorded", bases)
    costs = {mode: report(f"added by {mode}", figures) for mode, figures in added.items()}
    for profiler in list(MODES)[-2:]:
        ratio = costs["cudaviz"] / (costs[profiler] + costs["memory history"])
        print(f"cudaviz / (memory history + {profiler}): {ratio:.2f} (must be 0.67 or less)")


if __name__ == "__main__":
    main()
