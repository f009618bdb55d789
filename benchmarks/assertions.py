"""Kernels whose assertions pass, with CUDA's own `assert` and with cudaviz's, modes alternated.

Run `python benchmarks/assertions.py` on a GPU. One recording times both, so only kernels differ.
"""

import statistics

import cupy as cp
import numpy as np

import cudaviz

ROUNDS = 30
ITEMS = 2**25
TARGET_PERCENT = 2
SOURCE = r"""
extern "C" __global__ void gather(const float* table, const int* index, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    assert(index[i] >= 0 && index[i] < n);
    out[i] = table[index[i]];
}
extern "C" __global__ void iterate(const float* table, const int* index, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float x = table[i];
    for (int step = 0; step < 64; ++step) {
        assert(x >= 0 && x <= 1);
        x = 3.9f * x * (1 - x);
    }
    out[i] = x;
}
"""


def compiled(assertions):
    with cudaviz.record(assertions=assertions):
        # CuPy remembers a module by its source.
        module = cp.RawModule(code=f"{SOURCE}// {assertions}")
        return [module.get_function(name) for name in ("gather", "iterate")]


def main():
    table = cp.random.default_rng(0).random(ITEMS, cp.float32)
    arguments = (table, cp.arange(ITEMS, dtype=cp.int32), cp.empty_like(table), np.int32(ITEMS))
    for pair in zip(compiled("off"), compiled("recover"), strict=True):
        with cudaviz.record() as recording:
            for kernel in pair * ROUNDS:
                kernel((ITEMS // 256,), (256,), arguments)
        launches = recording.trace.launches
        spent = (launches.end_ns - launches.start_ns).tolist()
        plain, ours = statistics.median(spent[::2]), statistics.median(spent[1::2])
        print(
            f"{launches.kernel[0]}: plain {plain / 1e3:.1f} µs, cudaviz {ours / 1e3:.1f} µs, "
            f"{(ours / plain - 1) * 100:+.2f}% (must be under {TARGET_PERCENT}%); "
            f"registers {launches.registers[0]} and {launches.registers[1]}"
        )


if __name__ == "__main__":
    main()
