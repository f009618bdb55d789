"""Who may ask for an array's address without hiding its uses. The array's memory is never read."""

import cupy
import pytest

import cudaviz
from cudaviz.capture import _native
from cudaviz.capture.sources.cupy.allocators import watch_arrays

ADDRESS, SIZE = 1 << 40, 1 << 20


@pytest.fixture(autouse=True)
def hooks():
    watch_arrays()
    yield
    _native.restore_cupy_arrays()


def read_through(modules, array):
    """Ask for the address in the last of these modules, each called by the one before."""
    first, *rest = modules
    names = dict(__name__=first, array=array, inner=rest and read_through(rest, array))
    return eval("lambda: inner()" if rest else "lambda: array.data.ptr", names)


@pytest.mark.parametrize(
    ("modules", "is_noted"),
    [
        (["__main__"], True),
        (["cupy.linalg._solve"], False),
        (["cupyx.scipy.sparse"], False),
        (["cupyx.distributed._nccl_comm"], True),
        (["cupy.fft._fft_nvmath", "nvmath.fft.fft", "nvmath.internal.tensor_ifc_cupy"], False),
        (["__main__", "nvmath.fft.fft", "nvmath.internal.tensor_ifc_cupy"], True),
        (["cupy.lib._shape_base", "__main__"], True),
    ],
)
def test_only_an_address_that_leaves_cupy_is_noted(modules, is_noted):
    memory = cupy.cuda.UnownedMemory(ADDRESS, SIZE, None, 0)
    array = cupy.ndarray(SIZE, "u1", cupy.cuda.MemoryPointer(memory, 0))
    with cudaviz.record() as recording:
        _native.note_block(_native.pool_id("custom"), ADDRESS, SIZE, 0)
        assert read_through(modules, array)() == ADDRESS
    assert recording.trace.operands["kind"].tolist() == ["address"] * is_noted
