"""Arrays that are not in C order, against kernels that the real NVRTC compiled."""

from functools import cache

import numpy as np
import pytest

from cudaviz.debugging.checks.arguments import judge
from cudaviz.debugging.checks.layout import DeviceArray
from cudaviz.debugging.checks.signature import Program

SOURCE = r"""
#define K extern "C" __global__ void
#define I (blockIdx.x * blockDim.x + threadIdx.x)
#define J (blockIdx.y * blockDim.y + threadIdx.y)
K columns(int m, int k, const float* A, const float* B, float* C) {
    int i = threadIdx.x, j = blockIdx.x;
    float sum = 0;
    for (int l = 0; l < k; l++) sum += A[i + l * m] * B[l + j * k];
    C[i + j * m] = sum;
}
K rows(int k, int n, const float* A, const float* B, float* C) {
    float sum = 0;
    for (int l = 0; l < k; l++) sum += A[I * k + l] * B[l * n + J];
    C[I * n + J] = sum;
}
K column_gemv(int m, int n, const float* A, const float* x, float* y) {
    for (int j = 0; j < n; j++) y[I] += A[I + (size_t)j * m] * x[j];
}
K row_gemv(int m, int n, const float* A, const float* x, float* y) {
    for (int j = 0; j < n; j++) y[I] += A[I * n + j] * x[j];
}
K to_rows(int m, int n, const float* A, float* B) { B[I * n + J] = A[I + J * m]; }
K fixed_columns(const float* A, float* B) { B[I * 5 + J] = A[I + J * 8]; }
K volume(int a, int b, float* V) { V[threadIdx.x + a * (blockIdx.x + b * blockIdx.y)] = I; }
K interior(int n, float* u) { u[J * (n + 2) + I] = I; }
K clamped(int s, int last, const float* x, float* y) { y[I] = x[min((int)I * s, last)]; }
K half_rows(int n, const float* A, float* y) { y[I] = A[I * (n / 2 + 1)]; }
K every_other(const float* x, float* y) { y[I] = x[2 * I]; }
K backwards(const float* x, float* y) { y[I] = x[-(int)I]; }
K strided(int s, const float* x, float* y) { y[I] = x[I * s]; }
K described(const long long* meta, const float* x, float* y) { y[I] = x[I * meta[0]]; }
K copy(int n, const float* x, float* y) { if (I < n) y[I] = x[I]; }
K copy_in_strides(int n, const float* x, float* y) {
    for (int i = I; i < n; i += blockDim.x * gridDim.x) y[i] = x[i];
}
K copy_alone(int n, const float* x, float* y) { for (int i = 0; i < n; i++) y[i] = x[i]; }
K scale(int n, float* x, const float* by) { if (I < n) x[I] *= by[0]; }
K add_bias(int n, float* A, const float* bias) { A[I] += bias[I % n]; }
K row_sums(const float* A, float* sums) { atomicAdd(sums + I / 5, A[I]); }
K total(int n, const float* x, float* sum) { if (I < n) atomicAdd(sum, x[I]); }
"""


@cache
def program():
    return Program(SOURCE, (), "80", {})


def c(*shape):
    return np.zeros(shape, "f4")


def f(*shape):
    return np.zeros(shape, "f4", order="F")


def t(*shape):
    """A transposed view."""
    return c(*shape[::-1]).T


def on_gpu(value):
    if isinstance(value, int):
        return np.int32(value)
    facts = value.dtype, value.shape, value.strides, value.flags.c_contiguous
    return DeviceArray(*facts, is_view=value.base is not None)


def warned(kernel, arguments, parameters=None):
    problems = judge(kernel, parameters or program().parameters(kernel), [*map(on_gpu, arguments)])
    return [position for position, problem in problems if problem.severity != "info"]


CORRECT = [
    ("columns", 8, 5, f(8, 5), f(5, 7), f(8, 7)),
    ("columns", 8, 5, t(8, 5), t(5, 7), c(7, 8)),
    ("columns", 6, 6, f(6, 6), f(6, 6), c(6, 6)),
    ("columns", 6, 6, t(6, 6), t(6, 6), t(6, 6)),
    ("column_gemv", 8, 5, t(8, 5), c(5), c(8)),
    ("column_gemv", 8, 8, f(8, 8), c(8), c(8)),
    ("column_gemv", 8, 5, f(8, 9)[:6, :5], c(5), c(6)),
    ("row_gemv", 6, 9, c(6, 9)[:, :5], c(9), c(6)),
    ("to_rows", 8, 5, t(8, 5), c(8, 5)),
    ("fixed_columns", t(8, 5), c(8, 5)),
    ("volume", 4, 3, t(4, 3, 5)),
    ("interior", 6, c(8, 8)[1:-1, 1:-1]),
    ("clamped", 3, 21, c(24)[::3], c(8)),
    ("every_other", c(16)[::2], c(8)),
    ("backwards", c(8)[::-1], c(8)),
    ("strided", 8, c(8, 8)[:, 2], c(8)),
    ("strided", 0, np.broadcast_to(c(1), (8,)), c(8)),
    ("described", np.zeros(1, "i8"), c(16)[::2], c(8)),
    ("copy", 40, t(8, 5), f(8, 5)),
    ("copy", 40, f(8, 5), c(40)),
    ("scale", 40, t(8, 5), c(1)),
    ("total", 40, t(8, 5), c(1)),
]
# Each with the arguments that are wrong.
WRONG = [
    ([2], "rows", 5, 7, t(8, 5), c(5, 7), c(8, 7)),
    ([3], "rows", 5, 7, c(8, 5), f(5, 7), c(8, 7)),
    ([2, 3, 4], "rows", 5, 7, f(8, 5), f(5, 7), f(8, 7)),
    ([2], "rows", 6, 6, t(6, 6), c(6, 6), c(6, 6)),
    ([2], "rows", 6, 6, f(6, 6), c(6, 6), c(6, 6)),
    ([1], "add_bias", 5, t(8, 5), c(5)),
    ([0], "row_sums", t(8, 5), c(8)),
    ([2], "row_gemv", 8, 5, f(8, 5), c(5), c(8)),
    ([2], "row_gemv", 8, 8, t(8, 8), c(8), c(8)),
    ([2], "row_gemv", 8, 5, c(8, 9)[:, :5], c(5), c(8)),
    ([2], "column_gemv", 6, 5, f(8, 9)[:6, :5], c(5), c(6)),
    ([1], "half_rows", 8, c(8, 9)[:, :5], c(8)),
    ([0], "every_other", c(24)[::3], c(8)),
    ([1], "copy", 6, t(3, 2), c(6)),
    ([1], "copy", 40, f(8, 5), c(8, 5)),
    ([2], "copy", 40, c(8, 5), t(8, 5)),
    ([1], "copy", 8, c(8)[::-1], c(8)),
    ([1], "copy_in_strides", 8, c(16)[::2], c(8)),
    ([1], "copy_in_strides", 40, t(8, 5), c(40)),
    ([1], "copy_alone", 8, c(16)[::2], c(8)),
    ([1], "scale", 20, c(8, 5)[::2], c(1)),
    ([1], "total", 40, np.broadcast_to(c(5), (8, 5)), c(1)),
]


@pytest.mark.parametrize("case", CORRECT, ids=lambda case: case[0])
def test_a_correct_launch_has_no_warning(case):
    assert warned(case[0], case[1:]) == []


@pytest.mark.parametrize("case", WRONG, ids=lambda case: case[1])
def test_a_mistake_is_caught(case):
    assert warned(case[1], case[2:]) == case[0]


def test_without_the_code_the_other_arrays_decide():
    parameters = [each._replace(indexing=None) for each in program().parameters("columns")]
    assert warned("columns", (8, 5, t(8, 5), t(5, 7), t(8, 7)), parameters) == []
    assert warned("columns", (8, 5, f(8, 5), c(5, 7), c(8, 7)), parameters) == []
    assert warned("columns", (8, 5, t(8, 5), c(5, 7), c(8, 7)), parameters) == [2]
