"""What recording adds to `y = x + 1` (an allocation, a launch and a free), beside its peers.

Run `python benchmarks/overhead.py` on a GPU, with PyTorch installed for its two tools. turns.py has
the method. A turn is several times as long as the collector's period.
"""

import importlib.util
import sys
import time

from turns import bare_cupti, report, start

ROUNDS = 9
OPERATIONS = 25_000
NOTEBOOK_DEPTH = 25
# torch.profiler makes two events of each, and cudaviz three.
OPERATIONS_BEFORE_STOP = 100_000


def timed(x, wait, operations=OPERATIONS, depth=NOTEBOOK_DEPTH):
    """Microseconds for each operation."""
    if depth:
        return timed(x, wait, operations, depth - 1)
    wait()
    start = time.perf_counter()
    for _ in range(operations):
        y = x + 1  # noqa: F841
    wait()
    return (time.perf_counter() - start) / operations * 1e6


class Worker:
    def __init__(self, mode):
        if mode in ("torch_profiler", "memory_history"):
            import torch  # Before CuPy, as its CUDA libraries must be the ones to load.
        import cupy

        self.wait = cupy.cuda.Device().synchronize
        if mode == "memory_history":
            self.x = torch.ones(1024, device="cuda")
        else:
            self.x = cupy.ones(1024, "f4")
        getattr(self, mode)()

    def plain(self, operations=OPERATIONS):
        return timed(self.x, self.wait, operations)

    a_second_plain_process = plain

    def bare_cupti(self):
        with bare_cupti():
            self.plain(100)
            return self.plain()

    def cudaviz(self):
        import cudaviz

        with cudaviz.record() as recording:
            self.plain(100)
            spent = self.plain()
        assert recording.trace.summary()["launches"] == OPERATIONS + 100
        return spent

    def line_profile_hook(self):
        from cupy.cuda.memory_hooks import LineProfileHook

        with LineProfileHook():
            return self.plain(OPERATIONS // 10)

    def torch_profiler(self):
        with self._profile():
            self.plain(100)
            return self.plain()

    def memory_history(self):
        from torch.cuda.memory import _record_memory_history

        _record_memory_history(stacks="python")
        spent = self.plain()
        _record_memory_history(None)
        return spent

    def cudaviz_stop(self):
        import cudaviz

        with cudaviz.record() as recording:
            self.plain(OPERATIONS_BEFORE_STOP)
            start = time.perf_counter()
        trace = recording.trace
        return len(trace.launches) + len(trace.allocator), time.perf_counter() - start

    def torch_profiler_stop(self):
        with self._profile() as profile:
            self.plain(OPERATIONS_BEFORE_STOP)
            start = time.perf_counter()
        return len(profile.events()), time.perf_counter() - start

    def _profile(self):
        from torch.profiler import ProfilerActivity, profile

        return profile(activities=[ProfilerActivity.CUDA])


def main():
    has_torch = importlib.util.find_spec("torch") is not None and "--no-torch" not in sys.argv
    modes = [
        "plain",
        "a_second_plain_process",
        "bare_cupti",
        "cudaviz",
        "line_profile_hook",
        *["torch_profiler", "memory_history"] * has_torch,
    ]
    workers = {mode: start(Worker, mode) for mode in modes}
    for ask in workers.values():
        ask("plain")

    bases, after_stopping, added = [], [], {mode: [] for mode in modes[1:]}
    for _ in range(ROUNDS):
        for mode in added:
            # A process that has run torch.profiler stays slower, so the base is another's.
            base = workers[mode if mode == "memory_history" else "plain"]("plain")
            added[mode].append(workers[mode](mode) - base)
            if mode == "cudaviz":
                bases.append(base)
                after_stopping.append(workers[mode]("plain") - base)

    report("one operation, unrecorded", bases)
    costs = {mode: report(f"added by {mode}", figures) for mode, figures in added.items()}
    report("added after cudaviz has stopped", after_stopping)
    times_cheaper = costs["line_profile_hook"] / costs["cudaviz"]
    print(f"cudaviz / bare CUPTI: {costs['cudaviz'] / costs['bare_cupti']:.2f}")
    print(f"cudaviz / LineProfileHook: 1/{times_cheaper:.1f} (must be 1/6 or less)")
    events, seconds = sorted(workers["cudaviz"]("cudaviz_stop") for _ in range(3))[1]
    print(f"from stop to frames, cudaviz: {seconds * 1e3:.0f} ms for {events:,} events")
    if not has_torch:
        return
    both = costs["torch_profiler"] + costs["memory_history"]
    print(f"cudaviz / PyTorch's two tools: {costs['cudaviz'] / both:.2f} (must be 1 or less)")
    alone = costs["cudaviz"] / costs["torch_profiler"]
    print(f"cudaviz / torch.profiler alone: {alone:.2f} (must be 1 or less, aim 0.75)")
    events, theirs = workers["torch_profiler"]("torch_profiler_stop")
    print(f"from stop to events(), torch.profiler: {theirs:.1f} s for {events:,} events")
    print(f"cudaviz is {theirs / seconds:.0f} times as quick (must be 200, aim 500)")


if __name__ == "__main__":
    main()
