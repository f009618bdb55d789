"""Where a NaN or an infinity began, with `nans=True`."""

import inspect
import pickle
import threading
import time

import cupy as cp
import cupyx.scipy.interpolate
import cupyx.scipy.ndimage
import numpy as np
import pytest
from gpu import cases, healthy_programs

import cudaviz

FLOATS = ["float16", "float32", "float64", "complex64", "complex128"]
ROOTS = """extern "C" __global__ void roots(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = sqrtf(x[i]);
}"""


def here(offset=0):
    return inspect.currentframe().f_back.f_lineno + offset


def scanning(**modes):
    return cudaviz.record(nans=True, **modes)


def found(recording, severity="warning"):
    frame = recording.trace.findings().query("kind == 'nan'")
    for row in frame.itertuples():
        print(row.severity, row.line, row.occurrences, row.message, row.fix)
    print(recording.trace.info.notes)
    return list(frame[frame["severity"] == severity].itertuples())


def rows(recording):
    found(recording)
    checks = recording.trace.checks.query("severity == 'warning'")
    return [
        (row.kernel, row.cause, row.elements, tuple(map(int, index if index is not None else ())))
        for row, index in zip(checks.itertuples(), checks["index"], strict=True)
    ]


def leave_in_the_pool(value, size=4096):
    junk = cp.full(size, value, np.float32) * 1
    return junk.data.ptr


@pytest.mark.parametrize("checks", [False, True])
def test_a_softmax_that_overflows(checks, keep):
    with scanning(checks=checks) as recording:
        logits = cp.linspace(-120, 120, 4096 * 1000, dtype=np.float32).reshape(4096, 1000)
        weights, line = cp.exp(logits), here()
        shares = weights / (weights.sum(axis=1, keepdims=True) + 1e-30)
        loss = float((shares * 2 + 1)[:, 0].mean())
    overflow, invalid = found(recording)
    first = np.unravel_index(int(cp.isinf(weights).argmax()), weights.shape)
    assert np.isnan(loss) and (overflow.line, invalid.line) == (line, line + 1)
    assert f"`exp` made {int(cp.isinf(weights).sum()):,} infinities" in overflow.message
    assert f"index {tuple(map(int, first))}, where the input is 88.7" in overflow.message
    assert f"made {int(cp.isnan(shares).sum()):,} NaNs" in invalid.message
    assert "the inputs are inf and inf" in invalid.message
    keep(recording.trace, "checks_softmax")


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_precision_and_layout(dtype):
    with scanning() as recording:
        expected = []
        for shape, cut, at in [
            ((100_003,), np.s_[:], (100_002,)),
            ((100_003,), np.s_[1:], (77,)),
            ((300, 257), np.s_[:], (123, 45)),
            ((30, 40, 50), np.s_[::2, 5:, ::-3], (3, 2, 1)),
            ((), np.s_[...], ()),
        ]:
            x, out = cp.ones(shape, dtype)[cut], cp.zeros(shape, dtype)[cut]
            x[at] = 0
            cp.divide(x, x, out=out)
            assert len(recording.trace.checks) > len(expected)
            expected.append(("true_divide", "nan", 1, at))
    assert rows(recording) == expected


def test_a_new_nan_among_missing_values_and_inputs_that_are_broadcast():
    with scanning() as recording:
        table = cp.asarray([[np.nan, 4.0, 1.0], [9.0, 1.0, np.nan]])
        cp.power(table - 3, cp.asarray([1, 0.5, 2], np.float32))
    (warning,), (remark,) = found(recording), found(recording, "info")
    assert "made 1 NaN" in warning.message
    assert "index (1, 1), where the inputs are -2.0 and 0.5" in warning.message
    assert "2 NaNs in a (2, 3) float64 array came from the host" in remark.message
    assert not remark.actionable


@pytest.mark.parametrize(("size", "shown"), [(1000, "3.0"), (2**22, "(overwritten)")])
def test_in_place(size, shown):
    with scanning() as recording:
        x, y = cp.full(size, 3.0), cp.ones(size)
        y[7] = 0
        x /= y
        x *= 2
        x += 1
    assert rows(recording) == [("true_divide", "infinity", 1, (7,))]
    assert f"the inputs are {shown} and 0.0" in found(recording)[0].message


def test_new_infinities_among_old_ones_in_a_kernel_that_chooses():
    x = cp.asarray([np.inf] * 5 + [1e300] * 3 + [1.0])
    with scanning() as recording:
        cp.ElementwiseKernel("", "float64 y", "if (y > 2) y *= y")(x)
    assert rows(recording) == [("kernel", "infinity", 3, (5,))]


def test_what_cupy_makes_on_purpose_is_no_warning_and_its_functions_can_be_pickled():
    v = cp.linspace(0, 1, 64)
    with scanning() as recording:
        cp.nanmedian(v), cupyx.scipy.interpolate.PchipInterpolator(v, v * 0)(v)
        assert pickle.loads(pickle.dumps(cp.linalg.solve)) is cp.linalg.solve
    assert not found(recording)
    assert [each.actionable for each in found(recording, "info")] == [False]


OPERATIONS = {
    "sum": lambda x: x.sum(),
    "sum_of_rows": lambda x: cp.sum(x, axis=0),
    "prod": lambda x: cp.prod(x, axis=1),
    "cumsum": lambda x: cp.cumsum(x),
    "std": lambda x: cp.triu(x).std(),
    "matmul": lambda x: x @ x,
    "matmul_function": lambda x: cp.matmul(x[None], x[None]),
    "dot": lambda x: cp.dot(x[0], x[1]),
    "einsum": lambda x: cp.einsum("ij,jk", x, x),
    "fft": lambda x: cp.fft.fft(x),
    "rfft2": lambda x: cp.fft.rfft2(x),
    "cast": lambda x: x.astype(np.float16),
    "norm": lambda x: cp.linalg.norm(x),
    "cholesky": lambda x: cp.linalg.cholesky(-x),
    "filter": lambda x: cupyx.scipy.ndimage.convolve(x, cp.ones((3, 3))),
    "fused": cp.fuse(kernel_name="fused")(lambda x: x * x + 1),
    "elementwise": cp.ElementwiseKernel("T x", "T y", "y = x * x"),
    "reduction": cp.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0"),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_kind_of_operation_is_blamed_only_where_it_begins(name):
    operate = OPERATIONS[name]
    large, missing = cp.full((64, 64), 3e38, np.float32), cp.full((64, 64), np.nan, np.float32)
    with scanning() as recording:
        operate(missing)
    assert not found(recording)
    with scanning() as recording:
        operate(large) + 1
    assert [each.file for each in found(recording)][:1] == [__file__]
    assert len({each.line for each in found(recording)}) == 1


def test_values_that_are_put_in_on_purpose_are_remarks():
    with scanning() as recording:
        scores = cp.where(cp.tri(64) > 0, cp.ones((64, 64)), -cp.inf)
        weights = cp.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        gaps = cp.full(100, cp.nan)
        gaps[::2] = 1
        weights[weights > 0.5] = np.nan
        cp.nanmean(gaps), cp.nansum(weights), cp.minimum(weights, np.inf), cp.sort(gaps)
        cp.nanmax(gaps), cp.nan_to_num(gaps), gaps.copy() * 2
        gaps.set(np.full(100, np.inf))
    assert not found(recording)
    assert len(found(recording, "info")) == 4


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_memory_that_was_never_written_is_not_blamed(junk):
    roots, x = cp.RawKernel(ROOTS, "roots"), cp.ones(4096, np.float32)
    some = cp.ElementwiseKernel("T x", "T y", "if (i < 10) y = x")
    for operate in (
        lambda: roots((16,), (256,), (x, cp.empty_like(x), np.int32(100))),
        lambda: some(x),
        lambda: some(x, cp.empty_like(x)),
        lambda: cp.empty_like(x) + 1,
        lambda: cp.add(x, 1, out=cp.empty_like(x)),
        lambda: cp.empty_like(x)[:10].fill(1),
    ):
        leave_in_the_pool(junk)
        assert not bool(cp.isfinite(cp.empty_like(x)).any())
        with scanning() as recording:
            operate()
        assert recording.trace.checks.empty


def test_large_garbage_that_overflows_is_not_blamed():
    leave_in_the_pool(3e38, 2**20)
    with scanning() as recording:
        doubled = cp.empty(2**20, np.float32) * 2
    assert bool(cp.isinf(doubled).all()) and not found(recording)


def test_a_raw_kernel_is_blamed_also_over_missing_values():
    roots, x = cp.RawKernel(ROOTS, "roots"), cp.ones(4096, np.float32)
    x[[5, 9]], y = -1, cp.full(4096, np.nan, np.float32)
    with scanning() as recording:
        for _ in range(3):
            roots((16,), (256,), (x, y, np.int32(100)))
        roots((16,), (256,), (y, x, np.int32(4096)))
    assert rows(recording) == [("roots", "nan", 2, (5,))]
    assert not recording.trace.info.notes


def test_it_says_when_it_cannot_tell():
    roots, x = cp.RawKernel(ROOTS, "roots"), -cp.ones(256, np.float32)
    y = cp.sqrt(x)
    with scanning() as recording:
        roots((1,), (256,), (x, y, np.int32(256)))
    assert not found(recording)
    assert "Give it `cp.zeros` to find out" in recording.trace.summary()["notes"]


def test_the_host_does_not_wait():
    spin, x = cases._spinner(), cp.zeros(2**20)
    with scanning() as recording:
        for duration in (1, 1000):
            spin((1,), (1,), cases._ms(duration))
            y = 1 / x
            y *= 2
            y.sum()
            is_queued = not cp.cuda.get_current_stream().done
    assert is_queued and len(found(recording)) == 1
    assert set(recording.trace.launches["kernel"].str.startswith("cudaviz")) == {False}


def test_threads_streams_graphs_errors_and_more_operations_than_slots():
    def work():
        with cp.cuda.Stream(non_blocking=True) as stream:
            x = cp.zeros(10)
            for _ in range(3000):
                cp.log(x)
            stream.begin_capture()
            cp.log(x, out=x)
            stream.end_capture().launch()
            stream.synchronize()

    with scanning() as recording:
        threads = [threading.Thread(target=work) for _ in range(2)]
        for thread in threads:
            thread.start()
            time.sleep(0.01)
        for thread in threads:
            thread.join()
        x = cp.ones(3)
        with pytest.raises(ValueError, match="broadcast"):
            x += cp.ones(4)
    assert [each.occurrences for each in found(recording)] == [6000]


@pytest.mark.parametrize(
    "name",
    [
        "libraries",
        "exploration",
        "heat_equation",
        "conjugate_gradient",
        "k_means",
        "linear_algebra",
    ],
)
def test_healthy_programs_get_no_warning_from_either_mode(name):
    with scanning(checks=True) as recording:
        getattr(healthy_programs, name)()
    print(checks := recording.trace.checks[["kind", "severity", "line", "message"]].to_string())
    assert set(recording.trace.checks["severity"]) <= {"info"}, checks
