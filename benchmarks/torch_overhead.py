"""What recording adds to `y = x + 1` in PyTorch, beside PyTorch's own two tools.

Run `python benchmarks/torch_overhead.py` on a GPU. turns.py has the method.
torch.profiler is timed as it comes, and for the GPU's activity alone.
"""

from contextlib import nullcontext

import overhead
from turns import alternate, bare_cupti, report, start

# torch.profiler takes seconds to stop after more.
ROUNDS = 4
TOOLS = {
    "a second plain process": nullcontext,
    "bare CUPTI": bare_cupti,
    "cudaviz": overhead.with_cudaviz,
    "memory history": overhead.with_memory_history,
    "torch.profiler": overhead.with_profiler,
    "torch.profiler, GPU only": overhead.with_gpu_profiler,
}


def main():
    tools = {"plain": nullcontext} | TOOLS
    workers = {mode: start(overhead.Worker, tool, "torch") for mode, tool in tools.items()}
    figures = alternate(workers, ROUNDS)
    report("one operation, unrecorded", figures["plain"])
    costs = {mode: overhead.added(figures, mode) for mode in TOOLS}
    for profiler in list(TOOLS)[-2:]:
        ratio = costs["cudaviz"] / (costs[profiler] + costs["memory history"])
        print(f"cudaviz / (memory history + {profiler}): {ratio:.2f} (must be 0.67 or less)")


if __name__ == "__main__":
    main()
