"""Samples of the lines inside the user's kernels, and what is said where counters are refused."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import cupy as cp
import numpy as np
import pytest
from gpu import kernel_programs as programs
from gpu.kernel_programs import SLOW
from support.kernel_sources import KERNELS

import cudaviz
from cudaviz.debugging.nvrtc import compile_source
from cudaviz.inspection.doctor import diagnosis

# One process at a time can have the counters.
pytestmark = pytest.mark.exclusive

NOBODY = 65534
BY_COLUMN = SLOW["by_column"][0]
GUILTY = KERNELS.split("\n").index("    y[i] = 2 * x[i];") + 1


def sampled(program, *args, **modes):
    with cudaviz.record(kernel_lines=True, **modes) as recording:
        program(*args)
    trace = recording.trace
    print(trace.by_kernel_line().to_string(), trace.info.notes, trace.info.lacks, sep="\n")
    assert not trace.info.notes
    return trace


def top(trace):
    return trace.by_kernel_line().iloc[0]


def test_the_line_that_waits_for_memory(keep):
    trace = keep(sampled(programs.launch, *BY_COLUMN), "kernels_lines_by_column")
    line = top(trace)
    assert (line["kernel"], line["line_number"]) == ("by_column", GUILTY)
    assert (line["source"], line["stall"]) == ("y[i] = 2 * x[i];", "waiting for memory")
    assert line["share"] > 0.5
    assert trace.by_kernel_line()["share"].sum() == pytest.approx(1)
    end_ns = trace.launches["end_ns"].max()
    assert top(trace.between(None, end_ns))["samples"] == line["samples"]
    (finding,) = trace.findings().query("kind == 'slow_kernel'").itertuples()
    assert f"Line {GUILTY} of the kernel" in finding.message


def test_kernels_that_are_older_than_the_recording_and_keep_their_variables():
    source = """__constant__ float factor;
    extern "C" __global__ void grow(float* x) {
        float v = x[blockIdx.x * blockDim.x + threadIdx.x];
        for (int k = 0; k < 2000; k++) v = v * factor + 1;
        x[blockIdx.x * blockDim.x + threadIdx.x] = v;
    }"""
    module, x = cp.RawModule(code=source), cp.zeros(2**24, np.float32)
    cp.ndarray((), np.float32, module.get_global("factor"))[...] = 0.5
    grow = module.get_function("grow")
    grow((2**16,), (256,), (x,))
    for _ in range(2):
        line = top(sampled(lambda: [grow((2**16,), (256,), (x,)) for _ in range(5)]))
        assert (line["line_number"], line["stall"]) == (4, "computing")
    assert float(x[0]) == 2


def test_the_users_text_in_cupys_kernels(keep):
    slow = cp.ElementwiseKernel(
        "T x",
        "T y",
        "T v = x + (T)1;\nfor (int k = 0; k < 50; k++)\n    v = step(v);\ny = v;",
        "relax",
        preamble="template <class T> __device__ T step(T v) {\n    return exp(-v);\n}",
    )
    norm = cp.ReductionKernel(
        "T v", "T total", "pow(v, (T)1.5)", "a + b", "total = sqrt(a)", "0", "size"
    )
    z, x = cp.ones(2**23, np.complex64), cp.ones((4096, 4096))
    norm(x, axis=0), norm(x, axis=1)

    def program():
        for _ in range(10):
            slow(z), norm(x, axis=0), norm(x, axis=1), norm(x)

    lines = keep(sampled(program), "kernels_lines_of_texts").by_kernel_line()
    first = lines[lines["kernel"] == "relax"].iloc[0]
    assert (first["part"], first["line_number"], first["source"]) == (
        "preamble",
        2,
        "return exp(-v);",
    )
    reductions = lines[lines["kernel"].astype(str).str.startswith("size")].dropna(subset="part")
    assert reductions.iloc[0][["part", "source"]].tolist() == ["map_expr", "pow(v, (T)1.5)"]


def test_two_sources_with_one_name_and_a_template_with_an_assertion():
    template = """template <class T> __global__ void work(T* x) {%s
        assert(x);
        T v = x[threadIdx.x];
        for (int k = 0; k < 3000; k++) v = v * v + %s;
        x[threadIdx.x] = v;
    }"""

    def program():
        x = cp.zeros(256, np.float32)
        for gap, number in (("", "0.1f"), ("\n\n", "0.2f")):
            module = cp.RawModule(code=template % (gap, number), name_expressions=["work<float>"])
            module.get_function("work<float>")((2**17,), (256,), (x,))

    lines = sampled(program, checks=True).by_kernel_line().head(2).sort_values("line_number")
    assert lines["line_number"].tolist() == [4, 6]
    assert [text[-5:] for text in lines["source"]] == ["0.1f;", "0.2f;"]


def test_lines_come_in_mid_run_and_only_in_this_mode():
    with cudaviz.record() as outer:
        programs.launch(*BY_COLUMN)
        assert outer.trace.by_kernel_line().empty
        with cudaviz.record(kernel_lines=True) as inner:
            programs.launch(*BY_COLUMN)
            assert top(inner.trace)["line_number"] == GUILTY
        count = inner.trace.kernel_samples["samples"].sum()
        programs.launch(*BY_COLUMN)
    assert outer.trace.kernel_samples["samples"].sum() == count


def test_a_long_run_loses_no_samples():
    lines = sampled(programs.launch, *BY_COLUMN, 5000).by_kernel_line()
    short = sampled(programs.launch, *BY_COLUMN, 50).by_kernel_line()
    assert lines["samples"].sum() == pytest.approx(100 * short["samples"].sum(), rel=0.1)


def test_graphs_and_a_context_that_is_destroyed():
    kernel, stream = cp.RawKernel(KERNELS, "iterate"), cp.cuda.Stream()
    x = cp.ones(2**24, np.float32)

    def program():
        with stream:
            stream.begin_capture()
            kernel((2**16,), (256,), (x, x, np.int32(0)))
            graph = stream.end_capture()
            for _ in range(10):
                graph.launch()
        stream.synchronize()
        with cudaviz.Context.create() as context:
            module = cp.cuda.function.Module()
            module.load(compile_source('extern "C" __global__ void idle() {}', []))
            module.get_function("idle")((1,), (1,), ())
            del module
        context.destroy()

    with cudaviz.record(kernel_lines=True) as recording:
        program()
    assert "step < 600" in top(recording.trace)["source"] and top(recording.trace)["gpu_ns"] > 0
    assert "not sampled in every context" in recording.trace.summary()["notes"]


HOLDER = """
import sys, cupy, cudaviz
cupy.zeros(1)
with cudaviz.record(kernel_lines=True):
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def counters_refused():
    """For want of privileges where the driver asks for them, and else because they are taken."""
    if "RmProfilingAdminOnly: 1" in Path("/proc/driver/nvidia/params").read_text():
        if os.geteuid() == 0:
            os.setuid(NOBODY)
        os.environ.update(HOME=tempfile.mkdtemp(), CUPY_CACHE_IN_MEMORY="1")
        yield
        return
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        yield


def test_the_recording_goes_on_where_counters_are_refused(keep):
    with counters_refused():
        with cudaviz.record(kernel_lines=True) as recording:
            programs.launch(*BY_COLUMN)
        report = diagnosis()
    trace = keep(recording.trace, "kernels_lines_refused")
    print(notes := trace.summary()["notes"], report)
    assert trace.by_kernel_line().empty
    assert trace.by_kernel()["launches"].max() == 30
    assert "NVreg_RestrictProfilingToAdminUsers=0" in notes
    assert "ncu --set full -k by_column -c 1 python" in notes
    assert re.search(r"--  Counters +refused.*\n.*NVreg_Restrict", report)


def test_the_doctor_says_that_counters_are_allowed():
    assert re.search("ok  Counters +allowed", diagnosis())
