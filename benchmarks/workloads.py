"""The slowdown of three real programs under `%load_ext cudaviz` and `%%cudaviz`, beside bare CUPTI.

Run `python benchmarks/workloads.py` on a GPU. turns.py has the method. The live view makes and
packs all its messages, but no browser takes them.
"""

import contextlib
import io
import statistics
import time

import cupy as cp
from IPython.core.interactiveshell import InteractiveShell
from turns import PIECES, alternate, bare_cupti, start, take_turns

import cudaviz

ROUNDS, TURN_S = 7, 0.5 / PIECES
MODES = ("plain", "plain again", "bare CUPTI", "cudaviz")
MEDIAN_KERNEL_NS = 100_000
SMALL = 10_000


def conjugate_gradient(size):
    def laplacian(x):
        y = 2.01 * x
        y[1:] -= x[:-1]
        y[:-1] -= x[1:]
        return y

    b = cp.random.default_rng(0).random(size)

    def solve():
        x, r = cp.zeros_like(b), b.copy()
        p, norm = r.copy(), r @ r
        for _ in range(10):
            ap = laplacian(p)
            step = norm / (p @ ap)
            x += step * p
            r -= step * ap
            norm, previous = r @ r, norm
            if float(norm) < 1e-20:
                break
            p = r + norm / previous * p

    return solve


def fft_filter(size):
    images = cp.random.default_rng(0).random((max(1, size // 128**2), 128, 128), cp.float32)
    gain = cp.exp(-50 * (cp.fft.fftfreq(128)[:, None] ** 2 + cp.fft.rfftfreq(128) ** 2)).astype(
        "f4"
    )
    return lambda: float(cp.fft.irfft2(cp.fft.rfft2(images) * gain).clip(0, 1)[0, 0, 0])


def k_means(size, clusters=16):
    points = cp.random.default_rng(0).random((size // clusters, 16), cp.float32)
    ids = cp.arange(clusters)

    def fit():
        centres = points[:clusters].copy()
        for _ in range(5):
            distances = (centres * centres).sum(axis=1) - 2 * (points @ centres.T)
            members = (distances.argmin(axis=1)[:, None] == ids).astype(cp.float32)
            centres = members.T @ points / cp.maximum(members.sum(axis=0), 1)[:, None]
        centres.get()

    return fit


# Workers get a name, since IPython replaces the `__main__` in which a pickled function is sought.
WORKLOADS = {each.__name__: each for each in (conjugate_gradient, fft_filter, k_means)}


def median_kernel_ns(step):
    step()
    with cudaviz.record() as recording:
        step()
    launches = recording.trace.launches
    return float((launches.end_ns - launches.start_ns).median())


def sized_for_target(workload):
    size = 2**24
    for _ in range(3):
        size = min(2**28, int(size * MEDIAN_KERNEL_NS / median_kernel_ns(workload(size))))
        cp.get_default_memory_pool().free_all_blocks()
    return size


def seconds(step, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    cp.cuda.Device().synchronize()
    return time.perf_counter() - start


class Worker:
    def __init__(self, mode):
        self.mode, self.shell = mode, InteractiveShell.instance()

    def plan(self, name, is_small):
        workload = WORKLOADS[name]
        size = SMALL if is_small else sized_for_target(workload)
        step = workload(size)
        kernel_us = median_kernel_ns(step) / 1000
        return size, max(1, round(TURN_S / seconds(step, 10) * 10)), kernel_us

    def prepare(self, name, size, repeats):
        self.shell.user_ns["run"] = None
        cp.get_default_memory_pool().free_all_blocks()
        step = WORKLOADS[name](size)
        step()

        def turn():
            # The GPU takes a while to come back from another process.
            cp.zeros(1).get()
            return seconds(step, repeats)

        self.shell.user_ns["run"] = lambda: take_turns(turn)

    def measure(self):
        is_ours = self.mode == "cudaviz"
        cells = ["%load_ext cudaviz", "%%cudaviz\nrun()", "%unload_ext cudaviz"]
        tool = bare_cupti if self.mode == "bare CUPTI" else contextlib.nullcontext
        with contextlib.redirect_stdout(io.StringIO()), tool():
            for cell in cells if is_ours else ["run()"]:
                self.shell.run_cell(cell).raise_error()


def main():
    workers = {mode: start(Worker, mode) for mode in MODES}
    for is_small in (False, True):
        for name in WORKLOADS:
            size, repeats, kernel_us = workers["cudaviz"]("plan", name, is_small)
            for ask in workers.values():
                ask("prepare", name, size, repeats)
            figures = alternate(workers, ROUNDS)
            print(f"{name}, median kernel {kernel_us:.1f} µs")
            for mode in MODES[1:]:
                pairs = zip(figures[mode], figures["plain"], strict=True)
                percents = [100 * (ours / plain - 1) for ours, plain in pairs]
                low, middle, high = statistics.quantiles(percents, n=4)
                print(f"  {mode:<12}{middle:+6.1f}% (quartiles {low:+.1f} to {high:+.1f})")
    print("At 100 µs it must be 3% or less, and the aim is 1%. At 1 µs those are 30% and 20%.")


if __name__ == "__main__":
    main()
