"""Which exceptions get an out-of-memory verdict, and for which request."""

import numpy as np
import pytest

import cudaviz
from cudaviz import _recording
from cudaviz.capture.core import lifecycle
from cudaviz.capture.core.source import Source

MiB = 2**20


class Arena(Source):
    needs_gpu = False


@pytest.fixture(autouse=True)
def _arena(monkeypatch):
    monkeypatch.setattr(_recording, "_SOURCES", (*_recording._SOURCES, Arena))


def refuse(size, error=None):
    """As an allocator's hook notes a refusal, and Thrust then reports it, at one line."""
    emit = lifecycle.current().sources[-1].context.emit
    row = dict(bytes=size * MiB, pool="arena", limit_bytes=MiB)
    emit("ooms", **row) or throw(error or MemoryError("std::bad_alloc"))


def throw(error):
    raise error


def verdict_of(action):
    with pytest.raises(Exception) as caught, cudaviz.record(host=False):
        action()
    return "".join(getattr(caught.value, "__notes__", ()))


def library_error(module, message):
    return type("Error", (RuntimeError,), {"__module__": module})(message)


def test_a_bare_memory_error():
    assert "64 MiB was refused at test_explaining_errors.py" in verdict_of(lambda: refuse(64))


@pytest.mark.parametrize("wrap", ["cause", "context", "both", "group"])
def test_an_error_that_another_wraps(wrap):
    def action():
        try:
            refuse(64)
        except MemoryError as error:
            if wrap == "context":
                raise KeyError from None
            if wrap == "both":
                raise KeyError from ValueError()
            kept = error
        if wrap == "group":
            raise ExceptionGroup("tasks", [ValueError(), kept])
        raise KeyError from kept

    assert "64 MiB was refused" in verdict_of(action)


@pytest.mark.parametrize(
    "fail",
    [
        lambda: np.empty(2**55),
        lambda: bytearray(2**60),
        lambda: throw(MemoryError("std::bad_alloc")),
        lambda: throw(ValueError("CUDA out of memory")),
        lambda: throw(library_error("cupy_backends.nccl", "NCCL_ERROR_SYSTEM_ERROR")),
        lambda: throw(library_error("jaxlib", "RESOURCE_EXHAUSTED: Out of memory")),
    ],
)
def test_another_error_does_not_get_the_verdict_of_an_earlier_request(fail):
    def action():
        with pytest.raises(MemoryError):
            refuse(64)
        fail()

    assert verdict_of(action) == ""


def test_the_verdict_is_for_the_errors_own_request_and_not_the_latest():
    def action():
        try:
            refuse(64)
        finally:
            lifecycle.current().sources[-1].context.emit("ooms", bytes=MiB, pool="arena")

    assert "64 MiB was refused" in verdict_of(action)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("cupy_backends.cuda.api.runtime", "cudaErrorMemoryAllocation: out of memory"),
        ("cupy_backends.cuda.api.driver", "CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
        ("cupy_backends.cuda.libs.cublas", "CUBLAS_STATUS_ALLOC_FAILED"),
        ("cupy_backends.cuda.libs.cusolver", "CUSOLVER_STATUS_ALLOC_FAILED"),
        ("cupy_backends.cuda.libs.curand", "CURAND_STATUS_ALLOCATION_FAILED"),
        ("cupy.cuda.cufft", "CUFFT_ALLOC_FAILED"),
        ("torch", "CUDA out of memory. Tried to allocate 2.00 GiB."),
        ("rmm", "std::bad_alloc: out_of_memory: RMM failure: Maximum pool size exceeded"),
    ],
)
def test_a_librarys_own_request(module, message):
    def action():
        with pytest.raises(MemoryError):
            refuse(64)
        throw(library_error(module, message))

    text = verdict_of(action)
    assert "A call at test_explaining_errors.py line" in text and "64 MiB" not in text


def test_pinned_memory_is_the_hosts():
    names = {"error": library_error("cupy_backends", "cudaErrorMemoryAllocation: out of memory")}
    exec(compile("def hostAlloc(): raise error", "cupy_backends/runtime.pyx", "exec"), names)
    assert verdict_of(names["hostAlloc"]) == ""
