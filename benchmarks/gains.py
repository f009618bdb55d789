"""What the first finding says that its fix would gain, beside what following it gains.

Run `python benchmarks/gains.py` on a GPU that nothing else uses, with PyTorch, JAX, Numba and SciPy
installed. The gain is measured without recording, as the median of several turns of each form.
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import cudaviz

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

TURNS = 3


def programs():
    from gpu import array_programs, cases, slow_programs, time_cases
    from support.diagnoses import SLOW

    for name in SLOW:
        program = getattr(slow_programs, name)
        yield name, program, partial(program, fixed=True)
    for name in ("formula", "formula_in_steps", "wide_window"):
        program = getattr(array_programs, name)
        yield name, program, partial(program, fixed=True)
    yield "many_tiny_kernels", cases.many_tiny_kernels, time_cases.graph_replay
    in_turn = time_cases.in_turn
    yield "scalar_read", *(partial(in_turn, f) for f in (time_cases.scalar_read, lambda x: x.sum()))
    yield "threads", cases.threads_share_a_stream, time_cases.threads_with_own_streams
    for program, fix in (
        (time_cases.convergence_check, dict(every=100)),
        (cases.pageable_copy, dict(pinned=True)),
        (time_cases.uploads, dict(pinned=True)),
        (time_cases.waiting_for_kernel, dict(pipelined=True)),
        (time_cases.default_stream_barrier, dict(non_blocking=True)),
        (time_cases.recompiles, dict(as_argument=True)),
    ):
        yield program.__name__, program, partial(program, **fix)


def milliseconds(program, cupy):
    cupy.get_default_memory_pool().free_all_blocks()
    start = time.perf_counter()
    program()
    cupy.cuda.Device().synchronize()
    return (time.perf_counter() - start) * 1e3


def main():
    import torch  # noqa: F401  (before CuPy, as its CUDA libraries must be the ones to load)

    cupy = __import__("cupy")
    print(f"{'program':<32}{'first finding':<24}{'before':>8}{'after':>8}{'gain':>8}", end="")
    print(f"{'estimate':>10}{'ratio':>7}")
    for name, faulty, fixed in programs():
        turns = [[milliseconds(form, cupy) for form in (faulty, fixed)] for _ in range(TURNS)]
        before, after = map(statistics.median, zip(*turns, strict=True))
        cupy.get_default_memory_pool().free_all_blocks()
        with cudaviz.record() as recording:
            faulty()
        first = recording.trace.findings().iloc[0]
        gain, estimate = before - after, first.saves_ns / 1e6
        print(f"{name:<32}{first.kind:<24}{before:8.0f}{after:8.0f}{gain:8.0f}", end="")
        print(f"{estimate:10.0f}{estimate / gain:7.2f}")
    print("Times are in ms. The ratio of estimate to gain must lie from 0.5 to 2.")


if __name__ == "__main__":
    main()
