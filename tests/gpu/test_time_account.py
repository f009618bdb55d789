"""The account of time, and the findings that rest on it."""

import traceback
import warnings

import cupy as cp
import numpy as np
import pytest
from cupyx.profiler import benchmark
from gpu import slow_programs
from gpu.cases import MiB, _ms, _pool, _spinner, _sync
from support.diagnoses import LOOKALIKES, SLOW, check_corrected, check_slow

import cudaviz

MS = 10**6
OF_OTHER_LIBRARIES = {
    "torch": ("loader", "torch_cache_emptied"),
    "jax": ("jax_compiles_for_each_shape",),
    "numba": ("numba_on_host_arrays", "numba_small_kernels"),
}
OF_CUPY = [name for name in SLOW if not any(name in each for each in OF_OTHER_LIBRARIES.values())]


def recorded(program, **options):
    _pool().free_all_blocks()
    with cudaviz.record() as recording:
        program(**options)
    return recording.trace


def parts_of(trace):
    return trace.time_account().groupby("part", observed=False)["duration_ns"].sum()


# These depend on when the GPU is idle. They share a process to pay for its start once.
@pytest.mark.exclusive
@pytest.mark.parametrize("library", ["cupy", *OF_OTHER_LIBRARIES])
def test_the_first_finding_is_the_fix_that_gains_most(keep, library):
    pytest.importorskip(library)
    failures = []
    for name in OF_OTHER_LIBRARIES.get(library, OF_CUPY):
        program = getattr(slow_programs, name)
        try:
            # The first run is as a user meets it, with whatever is used for the first time.
            check_slow(keep(recorded(program), f"slow_{name}_first"), name)
            check_slow(keep(recorded(program), f"slow_{name}"), name)
            check_corrected(keep(recorded(program, fixed=True), f"slow_{name}_fixed"), name)
        except Exception:
            failures.append(f"{name}: {traceback.format_exc()}")
    assert not failures, "\n".join(failures)


@pytest.mark.exclusive
def test_programs_that_only_look_slow(keep):
    pytest.importorskip("matplotlib")
    for name in LOOKALIKES:
        check_corrected(keep(recorded(getattr(slow_programs, name)), f"slow_{name}"), name)


def test_the_context_and_a_librarys_modules_are_start_up(keep):
    with cudaviz.record() as recording:
        matrix = cp.ones((256, 256))
        (matrix @ matrix).get()
    trace = keep(recording.trace, "start_up")
    calls = trace.driver_calls
    assert {"create_context", "load_module", "allocate"} <= set(calls.kind)
    assert (calls.kind == "create_context").sum() == 1 and set(calls.file) == {__file__}
    creating = calls[calls.kind == "create_context"].eval("end_ns - start_ns").item()
    assert parts_of(trace)["start_up"] > creating > 10 * MS


def test_a_wait_for_the_gpu_and_a_hot_loop_are_not_sampled():
    spin, values = _spinner(), cp.ones(1024)
    values + 1
    with cudaviz.record() as recording:
        for _ in range(20_000):
            values + 1
        spin((1,), (1,), _ms(200))
        _sync()
    trace = recording.trace
    samples, wait = trace.samples, trace.syncs.iloc[-1]
    assert not ((samples.end_ns > wait.start_ns + MS) & (samples.start_ns < wait.end_ns - MS)).any()
    line = trace.by_line().nlargest(1, "launches").iloc[0]
    sampled_ns = samples[samples.line == line.line].eval("end_ns - start_ns").sum()
    assert sampled_ns < line.host_ns / 2


def test_an_upload_is_known_to_return_a_download():
    values = cp.random.default_rng(0).random(MiB)
    with cudaviz.record() as recording:
        fetched = values.get()
        cp.asarray(fetched + 1)
        cp.asarray(fetched.copy())
        cp.asarray(np.ones(4))
    uploads = recording.trace.copies.query("kind == 'host_to_device'")
    assert list(uploads.returning[:2]) == [False, True] and uploads.returning[2:].isna().all()


def test_an_upload_is_known_to_repeat_another():
    values, sparse = np.random.default_rng(0).random(MiB), np.zeros(MiB)
    with cudaviz.record() as recording:
        for each in (values, values + 1, values.copy(), sparse, sparse, np.ones(4)):
            cp.asarray(each)
    repeated = recording.trace.copies.query("kind == 'host_to_device'").repeated
    assert list(repeated[:5]) == [False, False, True, False, False] and repeated[5:].isna().all()


@pytest.mark.exclusive
def test_a_benchmark_that_recording_distorts_is_said_to_be_so_once():
    small, large = cp.ones(1024), cp.ones(128 * MiB)
    small + 1
    with cudaviz.record(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        benchmark(cp.add, (large, 1), n_repeat=20)
        assert not said
        for _ in range(2):
            benchmark(cp.add, (small, 1), n_repeat=200)
    (warning,) = said
    assert "cupyx.profiler.benchmark reads too high" in str(warning.message)
    assert "by_kernel" in str(warning.message)
