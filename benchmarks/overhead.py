"""What recording adds to `y = x + 1` (an allocation, a launch and a free), beside its peers.

Run `python benchmarks/overhead.py` on a GPU, with PyTorch installed for its two tools. turns.py has
the method.
"""

import importlib.util
import sys
import time
from contextlib import contextmanager, nullcontext

from turns import PIECES, alternate, bare_cupti, report, start, take_turns

ROUNDS, OPERATIONS = 9, 25_000 // PIECES
# These wake the GPU and the caches up after another process's turn.
UNTIMED = 20
NOTEBOOK_DEPTH = 25
# torch.profiler makes two events of each, and cudaviz three.
OPERATIONS_BEFORE_STOP = 100_000


def timed(x, wait, operations, depth=NOTEBOOK_DEPTH):
    """Microseconds for each operation."""
    if depth:
        return timed(x, wait, operations, depth - 1)
    wait()
    start = time.perf_counter()
    for _ in range(operations):
        y = x + 1  # noqa: F841
    wait()
    return (time.perf_counter() - start) / operations * 1e6


def with_cudaviz():
    import cudaviz

    return cudaviz.record()


def with_line_profile_hook():
    from cupy.cuda.memory_hooks import LineProfileHook

    return LineProfileHook()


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


class Worker:
    def __init__(self, tool=nullcontext, library="cupy"):
        if library == "torch" or tool is with_gpu_profiler:
            import torch  # Before CuPy, as its CUDA libraries must be the ones to load.
        if library == "torch":
            self.x, self.wait = torch.ones(1024, device="cuda"), torch.cuda.synchronize
        else:
            import cupy

            self.x, self.wait = cupy.ones(1024, "f4"), cupy.cuda.Device().synchronize
        self.tool, self.count = tool, 0
        self.operations = OPERATIONS // 10 if tool is with_line_profile_hook else OPERATIONS
        self.turn()

    def turn(self):
        self.count += UNTIMED + self.operations
        timed(self.x, self.wait, UNTIMED)
        return timed(self.x, self.wait, self.operations)

    def measure(self):
        self.count = 0
        with self.tool() as running:
            take_turns(self.turn)
        if self.tool is with_cudaviz:
            trace = running.trace
            assert len(trace.launches) == (trace.allocator.action == "alloc").sum() == self.count

    def put_tool_down(self):
        self.tool = nullcontext

    def stop_to_frames(self):
        with self.tool() as running:
            timed(self.x, self.wait, OPERATIONS_BEFORE_STOP)
            start = time.perf_counter()
        if self.tool is with_cudaviz:
            events = len(running.trace.launches) + len(running.trace.allocator)
        else:
            events = len(running.events())
        return events, time.perf_counter() - start


def added(figures, mode, base="plain"):
    differences = [ours - plain for ours, plain in zip(figures[mode], figures[base], strict=True)]
    return report(f"added by {mode}", differences)


def main():
    has_torch = importlib.util.find_spec("torch") is not None and "--no-torch" not in sys.argv
    tools = {
        "a second plain process": nullcontext,
        "bare CUPTI": bare_cupti,
        "cudaviz": with_cudaviz,
        "LineProfileHook": with_line_profile_hook,
    }
    if has_torch:
        tools["torch.profiler"] = with_gpu_profiler
    workers = {"plain": start(Worker)} | {mode: start(Worker, tool) for mode, tool in tools.items()}
    if has_torch:
        workers["plain PyTorch"] = start(Worker, nullcontext, "torch")
        workers["memory history"] = start(Worker, with_memory_history, "torch")
    figures = alternate(workers, ROUNDS)
    report("one operation, unrecorded", figures["plain"])
    costs = {mode: added(figures, mode) for mode in tools}
    if has_torch:
        history = added(figures, "memory history", "plain PyTorch")

    events, seconds = sorted(workers["cudaviz"]("stop_to_frames") for _ in range(3))[1]
    workers["cudaviz"]("put_tool_down")
    pair = {"plain": workers["plain"], "cudaviz, once it has stopped": workers["cudaviz"]}
    added(alternate(pair, ROUNDS), "cudaviz, once it has stopped")
    ours = costs["cudaviz"]
    print(f"cudaviz / bare CUPTI: {ours / costs['bare CUPTI']:.2f}")
    times_cheaper = costs["LineProfileHook"] / ours
    print(f"cudaviz / LineProfileHook: 1/{times_cheaper:.1f} (must be 1/6 or less)")
    print(f"from stop to frames, cudaviz: {seconds * 1e3:.0f} ms for {events:,} events")
    if not has_torch:
        return
    profiler = costs["torch.profiler"]
    print(f"cudaviz / PyTorch's two tools: {ours / (profiler + history):.2f} (must be 1 or less)")
    print(f"cudaviz / torch.profiler alone: {ours / profiler:.2f} (must be 1 or less, aim 0.75)")
    events, theirs = workers["torch.profiler"]("stop_to_frames")
    print(f"from stop to events(), torch.profiler: {theirs:.1f} s for {events:,} events")
    print(f"cudaviz is {theirs / seconds:.0f} times as quick (must be 200, aim 500)")


if __name__ == "__main__":
    main()
