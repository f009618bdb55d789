"""What recording adds to `y = x + 1` in PyTorch, beside PyTorch's own two tools.

Run `python benchmarks/torch_overhead.py` on a GPU. turns.py has the method.
torch.profiler is timed as it comes, and for the GPU's activity alone.
"""

from contextlib import contextmanager, nullcontext
from functools import partial

from overhead import OPERATIONS, ROUNDS, timed
from turns import bare_cupti, report, start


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
    "bare CUPTI": bare_cupti,
    "cudaviz": with_cudaviz,
    "memory history": with_memory_history,
    "torch.profiler": with_profiler,
    "torch.profiler, GPU only": with_gpu_profiler,
}


class Worker:
    def __init__(self, mode):
        import torch

        self.x, self.wait, self.mode = torch.ones(1024, device="cuda"), torch.cuda.synchronize, mode
        self.turn()

    def turn(self):
        with MODES[self.mode]():
            timed(self.x, self.wait, 100)
            return timed(self.x, self.wait)


def main():
    turns = {mode: partial(start(Worker, mode), "turn") for mode in MODES}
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
