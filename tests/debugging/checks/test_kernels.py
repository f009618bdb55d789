"""The checks against the installed CuPy, as far as that needs no GPU.

tests/packaging runs this again with the oldest and the newest CuPy.
"""

import gc

import cupy
import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib

import cudaviz
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.sources.cupy import CupySource
from cudaviz.debugging.checks import CheckSource, cupy_calls, kernels, wrapped_indices
from cudaviz.debugging.checks.signature import CType

KERNEL = 'extern "C" __global__ void k(float* out) { out[0] = 1; }'
CHECKED = Settings.checked("off", True, False, None, None, ())


def parameters(source):
    load_nvidia_dynamic_lib("nvrtc")  # CuPy 13 does not look in wheels.
    return kernels._compiled("k", source, (), (), "80", (8,))


@pytest.fixture
def source():
    source = CheckSource(SourceContext(print, print))
    source.attach()
    yield source
    source.detach(is_idle=True)


def test_a_kernel_that_includes_a_header_of_cupys_keeps_its_parameters():
    (out,) = found = parameters(f"#include <cupy/complex.cuh>\n{KERNEL}")
    assert (out.name, out.type, out.use.mode) == ("out", CType("f", 4), "write")
    assert kernels.what_is_unchecked("k", found) is None


def test_a_source_that_cannot_be_compiled_again_is_said_to_be_unchecked():
    sentence = kernels.what_is_unchecked("k", parameters(f"#include <only_for_nvcc.h>\n{KERNEL}"))
    assert "`k`" in sentence and "types" in sentence and "races" in sentence


def test_each_kernel_that_takes_indices_has_the_parameters_that_are_checked():
    known = {
        each.name: each
        for each in gc.get_objects()
        if type(each) is cupy.ElementwiseKernel and each.name in wrapped_indices._KERNELS
    }
    assert set(known) == set(wrapped_indices._KERNELS)
    for kernel in known.values():
        indices, length = wrapped_indices.indices_and_length(kernel, kernel.in_params)
        assert not (indices.raw or length.raw) and length.name in kernel.operation


def test_the_hooks_on_the_allocators_fit():
    source = CupySource(SourceContext(print, print))
    source.attach()
    source.detach(is_idle=True)
    assert source.context.lacks == {} and source.context.versions["cupy"] == cupy.__version__


def test_every_way_to_run_an_fft_is_watched(source):
    ways = [name for name in vars(cupy.fft._fft) if name.startswith(("_exec_", "_maybe_"))]
    source.adjust([CHECKED])
    assert ways and all(hasattr(getattr(cupy.fft._fft, name), "__wrapped__") for name in ways)


def test_checks_that_do_not_fit_say_so_and_leave_nothing(source, monkeypatch):
    monkeypatch.delattr(cupy.fft._fft, "_exec_fftn")
    with pytest.raises(cudaviz.RecordingError, match=r"do not fit CuPy .*_exec_fftn"):
        source.adjust([CHECKED])
    assert not hasattr(cupy.fft._fft._exec_fft, "__wrapped__")


@pytest.mark.filterwarnings("error")
def test_a_check_that_fails_spares_a_program_whose_warnings_are_errors(internal_errors):
    with cupy_calls.Harmless():
        raise KeyError("stream")
    assert "checking a call" in internal_errors()[0]


def test_a_cupy_newer_than_the_checks_is_noted(source, monkeypatch):
    monkeypatch.setattr(cupy_calls, "NEWEST_KNOWN_CUPY", (13, 0))
    source.adjust([CHECKED])
    assert any(
        f"CuPy {cupy.__version__} runs in a new way" in note for note in source.context.notes
    )
