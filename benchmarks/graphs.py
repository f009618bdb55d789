"""What recording adds to the replay of a graph of 1,000 tiny kernels, beside CUPTI alone.

Run `python benchmarks/graphs.py` on a GPU. turns.py has the method.
"""

import contextlib
import statistics
import time

from turns import bare_cupti, report, start

ROUNDS, KERNELS, REPLAYS = 9, 1000, 300


class Worker:
    def __init__(self) -> None:
        import cupy

        self.x, self.stream = cupy.zeros(1), cupy.cuda.Stream(non_blocking=True)
        self.x += 1
        with self.stream:
            self.stream.begin_capture()
            for _ in range(KERNELS):
                self.x += 1
            self.graph = self.stream.end_capture()

    def replay(self, times: int) -> float:
        """Microseconds for each."""
        began = time.perf_counter()
        for _ in range(times):
            self.graph.launch(self.stream)
        self.stream.synchronize()
        return (time.perf_counter() - began) / times * 1e6

    def turn(self, mode: str) -> float:
        import cudaviz

        tool = {"bare CUPTI": bare_cupti, "cudaviz": cudaviz.record}.get(
            mode, contextlib.nullcontext
        )
        with tool() as recording:
            self.replay(REPLAYS // 10)
            spent = self.replay(REPLAYS)
        if mode == "cudaviz":
            assert recording.trace.launches.end_ns.count() == KERNELS * REPLAYS * 11 // 10
        return spent


def main() -> None:
    workers = {mode: start(Worker) for mode in ("plain", "plain again", "bare CUPTI", "cudaviz")}
    for ask in workers.values():
        ask("replay", 1)
    rounds = [{mode: ask("turn", mode) for mode, ask in workers.items()} for _ in range(ROUNDS)]
    for mode in workers:
        report(f"one replay, {mode}", [each[mode] for each in rounds])
    ratio = statistics.median(each["cudaviz"] / each["bare CUPTI"] for each in rounds)
    print(f"cudaviz / bare CUPTI: {ratio:.2f} (must be 1.05 or less)")


if __name__ == "__main__":
    main()
