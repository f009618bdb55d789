"""The host's side of the probes: views of arrays, and the words for a NaN."""

import math
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays

from cudaviz.debugging.checks import nan_words, probes
from cudaviz.debugging.checks.nan_words import INFINITY, NAN, Made
from cudaviz.debugging.checks.views import views_of


def described(array):
    """A NumPy array under the names that CuPy's has."""
    names = {
        name: getattr(array, name) for name in ("shape", "strides", "size", "itemsize", "dtype")
    }
    data = SimpleNamespace(ptr=array.ctypes.data)
    return SimpleNamespace(**names, data=data, _c_contiguous=array.flags.c_contiguous)


def address(packed, position):
    """As `locate` in common.cuh."""
    start, _, _, _, _, axes, *rest = struct.unpack("Qq4B12q", packed)
    for axis in reversed(range(axes)):
        position, index = divmod(position, rest[axis])
        start += index * rest[6 + axis]
    return start


@given(st.data())
def test_a_probe_reaches_each_element_and_its_broadcast_input(data):
    whole = np.zeros(data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=1)))
    cut = tuple(slice(None, None, data.draw(st.sampled_from([1, 2, -1]))) for _ in whole.shape)
    array = whole[(*cut, ...)].transpose(data.draw(st.permutations(range(whole.ndim))))
    shape = [data.draw(st.sampled_from([1, length])) for length in array.shape]
    source = np.zeros(shape[data.draw(st.integers(0, len(shape))) :], np.float32)
    views = views_of(described(array), [described(source)])
    indices = [views.index_of(position) for position in range(array.size)]
    assert sorted(indices) == list(np.ndindex(array.shape))
    for packed, each in zip(
        views.packed, (array, np.broadcast_to(source, array.shape)), strict=True
    ):
        expected = [each[(*index, ...)].ctypes.data for index in indices]
        assert [address(packed, position) for position in range(array.size)] == expected


def test_an_array_with_too_many_axes_has_no_view():
    assert views_of(described(np.zeros([3] * 7)[(np.s_[::2],) * 7])) is None
    assert views_of(described(np.zeros([3] * 7))) is not None


@pytest.mark.parametrize("source", ["checks", "nans"])
def test_the_probes_compile(source):
    binary = probes._binary(source, "75")
    assert binary.startswith(b"\x7fELF")
    assert all(f"cudaviz_{name}".encode() in binary for name in probes._KERNELS[source])


@pytest.mark.parametrize(
    ("operation", "kind", "inputs", "message", "fix"),
    [
        ("exp", INFINITY, [89.0], "from finite inputs", "Subtract the largest"),
        ("true_divide", INFINITY, [1.0, 0], "the inputs are 1.0 and 0", "divisor is 0"),
        ("true_divide", INFINITY, [1e30, 1e-30], "3 infinities", "largest float32"),
        (
            "true_divide",
            NAN,
            [math.inf, math.inf],
            "had infinities but no NaN",
            "made the infinities",
        ),
        ("log", INFINITY, [0.0], "the input is 0.0", "logarithm of 0"),
        ("sqrt", NAN, [-1e-9], "3 NaNs in a (4, 5) float32 array", "cp.maximum(x, 0)"),
        ("copy", INFINITY, [1e300], "A cast made", "wider dtype"),
        ("multiply", INFINITY, [None, 2], "(overwritten) and 2", "Scale the inputs"),
    ],
)
def test_the_fix_fits_the_operation_and_its_inputs(operation, kind, inputs, message, fix):
    named = [(None, value) for value in inputs]
    problem = nan_words.made(Made(operation, kind, 3, (4, 5), np.dtype("f4"), (1, 2), named), False)
    assert "The first is at index (1, 2)" in problem.message
    assert message in problem.message and fix in problem.fix
