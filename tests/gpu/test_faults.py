"""Faults that ruin the context."""

import time

import cupy as cp
import numpy as np
import pytest
from gpu import cases
from gpu.cases import _kernel, _ms, _spinner, _sync, line_of
from support.shells import fresh_shell, run, run_failing

import cudaviz

DEAD = (cp.cuda.runtime.CUDARuntimeError, cp.cuda.driver.CUDADriverError)
SOURCE = r"""
extern "C" __global__ void store(char* base, long long offset) { *(int*)(base + offset) = 1; }
extern "C" __global__ void stop() { __trap(); }
"""
FAR = np.int64(2**42)


def trace_of(program, **settings):
    with pytest.raises(DEAD) as caught, cudaviz.record(**settings) as recording:
        program()
        _sync()
    print(*caught.value.__notes__)
    return recording.trace


def wild(length):
    return cp.ndarray(
        length, cp.float32, cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(2**42, 4096, None, 0), 0)
    )


def test_illegal_address(keep, tmp_path):
    trace = keep(trace_of(cases.illegal_address), "fault_illegal_address")
    (finding,) = trace.findings().query("kind == 'fatal_fault'").itertuples()
    assert finding.line == line_of(cases.illegal_address, "cause")
    assert "poke" in finding.message and "restart" in finding.fix
    assert trace.faults.certain.tolist() == [True]
    trace.to_html(tmp_path / "report.html")


@pytest.mark.parametrize("pause_s", [0, 0.4])
@pytest.mark.parametrize(("offset", "error"), [(FAR, "ILLEGAL_ADDRESS"), (1, "MISALIGNED_ADDRESS")])
def test_the_guilty_launch_among_a_thousand(offset, error, pause_s):
    data, spin, store = cp.zeros(64), _spinner(), cp.RawKernel(SOURCE, "store")
    store((1,), (1,), (data, np.int64(0)))

    def program():
        spin((1,), (1,), _ms(100))
        for i in range(1000):
            store((1,), (1,), (data, np.int64(offset if i == 700 else 0)))
        time.sleep(pause_s)

    trace = trace_of(program)
    assert trace.faults.generation.tolist() == [trace.launches.generation[701]]
    assert error in trace.faults.error[0]


def test_a_trap_right_after_the_users_wait():
    stop = cp.RawKernel(SOURCE, "stop")
    trace = trace_of(lambda: (cp.ones(4).get(), stop((1,), (1,), ())))
    assert trace.faults.kernel.tolist() == ["stop"]


def test_an_assertion_that_was_compiled_earlier():
    check = _kernel("check_labels")
    trace = trace_of(lambda: check((1,), (4,), (cp.ones(4, cp.int32), np.int32(0))))
    assert trace.faults.kernel.tolist() == ["check_labels"] and trace.assertions.empty


@pytest.mark.parametrize("checks", [False, True])
def test_one_of_cupys_own_kernels(checks, keep):
    data, spin = cp.ones(8, cp.float32), _spinner()
    cp.negative(data + 1)

    def program():
        spin((1,), (1,), _ms(100))
        for i in range(200):
            cp.negative(wild(8)) if i == 90 else data + 1

    faults = keep(trace_of(program, checks=checks), "fault_in_cupy" + "_checked" * checks).faults
    assert any("negative" in name for name in faults.kernel)
    assert len(faults) == 1 if checks else 1 < len(faults) <= 16


@pytest.mark.parametrize("is_users", [False, True])
def test_waits_spare_progress_markers_and_blur_no_verdict(is_users):
    data, store = cp.ones(8, cp.float32), cp.RawKernel(SOURCE, "store")
    store((1,), (1,), (cp.negative(data + 1), np.int64(0)))
    spin = _spinner()

    def program():
        for _ in range(5):
            for _ in range(13):
                data + 1
            cp.cuda.get_current_stream().synchronize()
        spin((1,), (1,), _ms(100))
        for _ in range(3):
            data + 1
        store((1,), (1,), (data, FAR)) if is_users else cp.negative(wild(8))
        for _ in range(40):
            data + 1

    kernels = trace_of(program).faults.kernel.tolist()
    assert kernels == ["store"] if is_users else len(kernels) == 16 and "negative" in kernels[3]


def test_several_busy_streams_give_suspects(keep):
    data, spin, poke = cp.zeros(8), _spinner(), _kernel("poke")
    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(3)]

    def program():
        with streams[0]:
            spin((1,), (1,), _ms(1))
        with streams[1]:
            spin((1,), (1,), _ms(2000))
        with streams[2]:
            poke((1,), (1,), (data, FAR))

    trace = keep(trace_of(program), "fault_suspects")
    assert trace.faults.kernel.tolist() == ["spin", "poke"] and not trace.faults.certain.any()
    assert "suspects" in trace.findings().message[0]


def test_a_fault_that_the_program_never_met_is_recorded():
    data, poke = cp.zeros(8), _kernel("poke")
    with cudaviz.record() as recording:
        poke((1,), (1,), (data, FAR))
    assert recording.trace.faults.kernel.tolist() == ["poke"]


@pytest.mark.parametrize("magic", ["", "%%cudaviz\n"])
def test_the_verdict_is_under_the_traceback_and_the_magics_live_on(magic, capsys, tmp_path):
    with fresh_shell() as shell:
        run(shell, "%load_ext cudaviz", "from gpu.cases import illegal_address")
        run_failing(shell, f"{magic}illegal_address()")
        verdict = capsys.readouterr().err
        assert verdict.count("Kernel poke, launched at cases.py") == 1 and "restart" in verdict
        run(shell, f"%cudaviz report {tmp_path}/run.html", "%cudaviz show", "%cudaviz off")
        run(shell, "%cudaviz on", "%cudaviz doctor")
