"""Occupancy, bandwidth and the findings about slow kernels, which need no counters."""

import inspect

import cupy as cp
import numpy as np
import pandas as pd
import pytest
from cuda.bindings import driver
from gpu import kernel_programs as programs
from gpu.cases import line_of
from gpu.kernel_programs import HEALTHY, SLOW, N
from support.kernel_sources import KERNELS

import cudaviz

KINDS = ("small_grid", "slow_kernel")
FIGURES = ["short_name", "launches", "mean_ns", "occupancy", "local_bytes", "bandwidth_share"]


def recorded(program, *args, **kwargs):
    with cudaviz.record() as recording:
        result = program(*args, **kwargs)
    trace = recording.trace
    print(trace.by_kernel()[FIGURES].to_string(), *trace.info.notes, sep="\n")
    for row in trace.findings().itertuples():
        print(row.severity, row.kind, row.line, row.saves_ns, row.message, row.fix)
    assert not trace.info.notes
    return trace, result


def warnings_of(trace):
    found = trace.findings()
    return list(found[found["kind"].isin(KINDS) & (found["severity"] != "info")].itertuples())


@pytest.mark.exclusive
@pytest.mark.parametrize("name", SLOW)
def test_a_slow_kernel_of_the_users(name, keep):
    arguments, kind, words = SLOW[name]
    trace, _ = recorded(programs.launch, *arguments)
    (warning,) = warnings_of(keep(trace, f"kernels_{name}"))
    assert (warning.kind, warning.line) == (kind, line_of(programs.launch, "launch"))
    assert words in warning.message


@pytest.mark.exclusive
@pytest.mark.parametrize("name", ["centres", "bounding_box", "spread", "own_reduction"])
def test_the_advice_for_a_reduction_keeps_its_result_and_saves_what_it_says(name, keep):
    program = getattr(programs, name)
    program(fixed=True)
    slow, result = recorded(program)
    quick, same = recorded(program, fixed=True)
    (warning,) = warnings_of(keep(slow, f"kernels_{name}"))
    assert (warning.kind, warning.line) == ("small_grid", line_of(program, "cause"))
    assert not warnings_of(keep(quick, f"kernels_{name}_fixed"))
    np.testing.assert_allclose(same, result)
    saved_ns = slow.summary()["kernel_ns"] - quick.summary()["kernel_ns"]
    assert warning.saves_ns == pytest.approx(saved_ns, rel=0.25)


@pytest.mark.exclusive
def test_an_elementwise_kernel_that_is_older_than_the_recording(keep):
    programs.transposing()
    (warning,) = warnings_of(keep(recorded(programs.transposing)[0], "kernels_transposing"))
    assert (warning.kind, warning.line) == ("slow_kernel", line_of(programs.transposing, "cause"))
    assert "strided" in warning.message
    assert not warnings_of(recorded(programs.transposing, fixed=True)[0])


@pytest.mark.exclusive
def test_healthy_kernels_get_no_warning_and_a_bandwidth_only_if_they_stream(keep):
    wrong = []
    for name, (arguments, passes) in HEALTHY.items():
        trace = keep(recorded(programs.launch, *arguments)[0], f"kernels_{name}")
        row = trace.by_kernel().set_index("kernel").loc[arguments[0]]
        moved = row["bytes_per_s"] * row["gpu_ns"] / 1e9 / row["launches"]
        if warnings_of(trace) or (None if pd.isna(moved) else round(moved / (4 * N), 2)) != passes:
            wrong.append(name)
    assert not wrong
    assert not warnings_of(keep(recorded(programs.side_by_side)[0], "kernels_side_by_side"))


@pytest.mark.exclusive
def test_the_bandwidth_of_cupys_own_kernels(keep):
    def program():
        x, small, square = cp.ones(N, "f4"), cp.ones(2**20, "f8"), cp.ones((8192, 8192), "f4")
        for _ in range(5):
            x * x, x.sum(), square @ square, cp.sqrt(x[::2]), small - 1, -x[: N // 2]
            square[:, :4096].max(axis=0)
            x += 1

    table = keep(recorded(program)[0], "kernels_of_cupy").by_kernel()
    table = table.dropna(subset="bytes_per_s").set_index("short_name")
    passes = (table["bytes_per_s"] * table["gpu_ns"] / 1e9 / table["launches"] / (4 * N)).round(1)
    claims = {name.removeprefix("cupy_").split("_")[0][:12]: each for name, each in passes.items()}
    assert claims == dict(multiply=2, add=2, DeviceReduce=1, fill=claims["fill"])


def test_occupancy_is_that_of_cudas_calculator():
    x, expected = cp.ones(2**20, np.float32), {}
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR
    _, most_threads = driver.cuDeviceGetAttribute(attribute, 0)
    shapes = [(32, 0, -1), (96, 0, -1), (100, 9000, -1), (256, 40_000, -1), (128, 20_000, 25)]
    with cudaviz.record() as recording:
        for number, (threads, shared, carveout) in enumerate([*shapes, (640, 0, -1)]):
            for name in ("scale", "sorts"):
                own = f"{name}_{number}"
                kernel = cp.RawKernel(KERNELS.replace(f" {name}(", f" {own}("), own)
                kernel.preferred_shared_memory_carveout = carveout
                threads = min(threads, kernel.max_threads_per_block)
                kernel((3,), (threads,), (x, x.copy(), np.int32(4096)), shared_mem=shared)
                _, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    kernel.kernel.ptr, threads, shared
                )
                share = blocks * -(-threads // 32) * 32 / most_threads
                expected[own] = (share, 3, kernel.local_size_bytes)
    table = recording.trace.by_kernel().set_index("kernel").loc[list(expected)]
    print(table[["occupancy", "occupancy_limit", "local_bytes"]])
    figures = table[["occupancy", "multiprocessors_used", "local_bytes"]].itertuples(index=False)
    assert list(map(tuple, figures)) == list(expected.values())
    assert {"block size", "shared memory"} <= set(table["occupancy_limit"].dropna())


def test_a_later_recording_knows_the_kernels_of_an_earlier_one():
    arguments = HEALTHY["scale"][0]
    with cudaviz.record() as outer:
        programs.launch(*arguments)
        assert len(outer.trace.functions)
        with cudaviz.record() as inner:
            programs.launch(*arguments)
    assert inner.trace.functions.set_index("kernel").loc["scale", "flow"] == "straight"


def refusal(launch):
    with pytest.raises(Exception, match="CUDA_ERROR") as raised, cudaviz.record() as recording:
        launch()
    (finding,) = recording.trace.findings().query("kind == 'bad_launch'").itertuples()
    print(finding.message, finding.fix)
    assert raised.value.__notes__ == [f"cudaviz: {finding.message}\n{finding.fix}"]
    assert (finding.severity, finding.file) == ("error", inspect.getsourcefile(refusal))
    return recording.trace, f"{finding.message} {finding.fix}"


def arguments():
    return cp.ones(4096, np.float32), cp.ones(4096, np.float32), np.int32(256)


@pytest.mark.parametrize(
    ("name", "grid", "block", "shared", "words"),
    [
        (
            "shared",
            (1,),
            (256,),
            65536,
            ["65,536", "49,152", "max_dynamic_shared_size_bytes = 65536"],
        ),
        ("shared_of_the_card", (1,), (256,), 2**20, ["1,048,576", "this card allows"]),
        ("threads", (1,), (64, 32), 0, ["2,048", "1,024"]),
        ("depth", (1,), (1, 1, 128), 0, ["128 in z", "64"]),
        ("grid", (1, 70_000), (32,), 0, ["70,000 in y", "65,535"]),
    ],
)
def test_a_refused_launch(name, grid, block, shared, words, keep):
    scale = cp.RawKernel(KERNELS, "scale")
    trace, said = refusal(lambda: scale(grid, block, arguments(), shared_mem=shared))
    keep(trace, f"kernels_refused_{name}")
    assert [each for each in ["`scale`", *words] if each not in said] == []


GREEDY = """extern "C" __global__ void %s greedy(const float* x, float* y, int n) {
    float own[100];
    _Pragma("unroll") for (int k = 0; k < 100; k++) own[k] = x[k + threadIdx.x];
    for (int turn = 0; turn < n; turn++)
        _Pragma("unroll") for (int k = 0; k < 100; k++) own[k] = own[k] * own[(k + 7) %% 100];
    _Pragma("unroll") for (int k = 0; k < 100; k++) y[k + threadIdx.x] = own[k];
}"""


def test_too_many_registers_and_the_advice_for_them(keep):
    greedy = cp.RawKernel(GREEDY % "", "greedy")
    trace, said = refusal(lambda: greedy((1,), (1024,), arguments()))
    keep(trace, "kernels_refused_registers")
    assert f"at {greedy.num_regs} registers a thread" in said and "limit is 65,536" in said
    assert "--maxrregcount=64" in said
    cp.RawKernel(GREEDY % "", "greedy", ("--maxrregcount=64",))((1,), (1024,), arguments())


def test_launch_bounds():
    bounded = cp.RawKernel(GREEDY % "__launch_bounds__(128)", "greedy")
    _, said = refusal(lambda: bounded((1,), (256,), arguments()))
    assert "256 threads, and this kernel may have 128, as its `__launch_bounds__` say" in said


def test_an_empty_grid():
    """A RawKernel makes it one block, and Numba refuses it by itself."""
    function = cp.RawKernel('extern "C" __global__ void nothing() {}', "nothing").kernel
    launch = cp.cuda.driver.launchKernel
    _, said = refusal(lambda: launch(function.ptr, 100 // 256, 1, 1, 256, 1, 1, 0, 0, 0, 0))
    assert "grid (0, 1, 1) is empty" in said


def test_a_cooperative_launch_that_does_not_fit():
    source = 'extern "C" __global__ void nothing() {}'
    function = cp.RawKernel(source, "nothing").kernel
    launch = cp.cuda.driver.launchCooperativeKernel
    _, said = refusal(lambda: launch(function.ptr, 100_000, 1, 1, 1024, 1, 1, 0, 0, 0))
    assert "All 100,000 blocks of a cooperative launch" in said


def test_another_error_gets_no_verdict_of_an_earlier_launch():
    scale = cp.RawKernel(KERNELS, "scale")
    with pytest.raises(ValueError) as raised, cudaviz.record():
        with pytest.raises(cp.cuda.driver.CUDADriverError):
            scale((1,), (2048,), arguments())
        raise ValueError("invalid argument")
    assert not hasattr(raised.value, "__notes__")
