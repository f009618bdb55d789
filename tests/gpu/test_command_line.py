"""`cudaviz run`, `doctor` and the pytest plugin, on CuPy programs in processes of their own."""

import signal
import subprocess
import sys

import pytest

import cudaviz

KERNEL = '''
import os, signal, sys, time
import cupy as cp
fill = cp.RawKernel(r"""extern "C" __global__ void fill(float* x, int n) {
    assert(threadIdx.x < n);
    x[threadIdx.x] = 1;
}""", "fill")
'''
BUDGETS = """
import pytest

@pytest.mark.cudaviz(max_memory="9 MiB", max_syncs=0, max_launches=1, no_leaks=True)
def test_frugal():
    fill((1,), (32,), (cp.empty(8 << 20, cp.uint8), cp.int32(32)))

kept = []

@pytest.mark.cudaviz(max_memory="9 MiB", max_syncs=0, no_leaks=True)
def test_wasteful():
    kept.append(cp.ones(16 << 20, cp.uint8))
    assert kept[0].max() == 1
"""


def python(folder, *arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=80)


def run(folder, code):
    (folder / "job.py").write_text(KERNEL + code)
    job = python(folder, "cudaviz", "run", "job.py")
    print(job.stderr)
    return job, cudaviz.load(folder / "job.cudaviz")


@pytest.mark.parametrize(("status", "verdict"), [(0, "kept"), (3, "NOT MEASURED")])
def test_a_script_is_recorded_and_held_to_budgets(tmp_path, keep, status, verdict):
    code = f"""
x = cp.empty(8 << 20, cp.uint8)
for _ in range(7):
    fill((1,), (32,), (x, cp.int32(32)))
print(x[:4].get()[3])
sys.exit({status})
"""
    job, trace = run(tmp_path, code)
    assert (job.returncode, job.stdout) == (status, "63\n")
    figures = keep(trace, "command_line").summary()
    assert (figures["launches"], figures["peak_used_bytes"]) == (7, 8 << 20), figures
    assert "7 launches" in job.stderr
    budgets = ("--max-syncs", "1", "--max-launches", "6")
    verdicts = python(tmp_path, "cudaviz", "summary", "job.cudaviz", *budgets)
    assert verdicts.returncode == 1, verdicts
    assert f"max_syncs {verdict}" in verdicts.stdout, verdicts.stdout
    assert "job.py line 11: 7 launches" in verdicts.stdout, verdicts.stdout


def test_an_assertion_that_the_script_never_waited_for_fails_the_run(tmp_path):
    job, trace = run(tmp_path, "fill((1,), (32,), (cp.empty(32, cp.float32), cp.int32(30)))")
    assert job.returncode == 1
    assert "threadIdx.x < n" in job.stderr
    assert trace.assertions["failed_threads"].tolist() == [2], trace.assertions


def test_a_killed_script_leaves_its_launches(tmp_path):
    code = """
fill((1,), (32,), (cp.empty(32, cp.float32), cp.int32(32)))
time.sleep(1.2)
os.kill(os.getpid(), signal.SIGKILL)
"""
    job, trace = run(tmp_path, code)
    assert job.returncode == -signal.SIGKILL
    assert (trace.launches["kernel"].tolist(), trace.info.complete) == (["fill"], False)


def test_budgets_in_pytest(tmp_path):
    (tmp_path / "test_job.py").write_text(KERNEL + BUDGETS)
    # By its module, so that this also works in a checkout that is not installed.
    plugin = ("-p", "no:cudaviz", "-p", "cudaviz.frontends.pytest_plugin")
    output = python(tmp_path, "pytest", *plugin, "test_job.py").stdout
    print(output)
    assert "1 failed, 1 passed" in output
    for expected in ("max_memory EXCEEDED", "line 20: 1 wait", "test_job.kept[0]", "Report: "):
        assert expected in output, expected


def test_the_doctor_finds_everything(tmp_path):
    doctor = python(tmp_path, "cudaviz", "doctor")
    print(doctor.stdout, doctor.stderr)
    assert "Everything that cudaviz needs is here." in doctor.stdout
