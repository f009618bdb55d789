"""Shapes and temporaries, recorded from NumPy."""

import numpy as np
import pytest
from support.diagnoses import MiB
from support.shells import fresh_shell, run
from support.sketch import Sketch

import cudaviz
from cudaviz.capture import _native
from cudaviz.trace.arrays import SMALLEST_OPERAND

BROADCAST = "a, b = np.ones((2500, 64), 'f4'), np.ones((512, 64), 'f4')"


def recorded(*cells):
    with fresh_shell() as shell:
        run(shell, "import numpy as np")
        with cudaviz.record(host=True) as recording:
            run(shell, *cells)
    return recording.trace


def temporaries(trace):
    return trace.findings().query("kind == 'temporaries'")


@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (lambda: np.ones((300, 200), "f4"), (300, 200), "float32"),
        (lambda: np.zeros((1000, 1000), bool), (1000, 1000), "bool"),
        (lambda: np.empty((2,) * 20, np.longlong), (2,) * 20, "int64"),
        (lambda: np.arange(10**5).astype("c8"), (10**5,), "complex64"),
    ],
)
def test_blocks_and_holders_have_their_arrays_shape_and_dtype(make, shape, dtype):
    with cudaviz.record(host=True) as recording:
        array = make()
    block = recording.trace.live_blocks(recording.trace.info.end_ns).iloc[0]
    assert (block["shape"], block["dtype"], block["bytes"]) == (shape, dtype, array.nbytes)
    assert block[["last_used_ns", "last_used_line"]].isna().all()
    holder = cudaviz.holders().query("path == 'array'").iloc[0]
    assert (holder["shape"], holder["dtype"]) == (shape, dtype)


def test_what_is_not_seen_being_made_has_no_shape_and_is_no_workspace():
    class Subclass(np.ndarray):
        pass

    with cudaviz.record(host=True) as recording:
        plain, other = np.empty(1000), Subclass((500, 4))
    larger, smaller = recording.trace.live_blocks().itertuples()
    assert (larger.bytes, larger.shape, smaller.shape) == (other.nbytes, None, plain.shape)
    assert recording.trace.live_blocks()["workspace"].isna().tolist() == [True, False]


def test_small_shapes_that_never_repeat_leave_room_for_large_ones():
    with cudaviz.record(host=True, max_bytes="16 MB") as recording:
        for size in range(1, 20_000):
            np.empty(size, np.uint8)
        np.empty((777, 999))
    assert recording.trace.live_blocks()["shape"][0] == (777, 999)
    assert "too many" not in (recording.trace.summary()["notes"] or "")


def test_the_recorder_and_the_analysis_agree_on_what_is_small():
    assert _native.SMALLEST_OPERAND_BYTES == SMALLEST_OPERAND


@pytest.mark.slow
def test_a_broadcast_is_found_and_its_chunks_gain_what_it_says():
    before = recorded(BROADCAST, "d = (a[:, None] - b).sum(axis=2)")
    (row,) = temporaries(before).itertuples()
    assert (row.line, row.severity) == (1, "info")
    (larger,) = temporaries(
        recorded(BROADCAST, "d = np.square(a[:, None] - b).sum(2)")
    ).itertuples()
    assert larger.severity == "warning"
    assert "1 array of (2500, 512, 64) float32" in row.message
    assert "5 chunks along the axis of length 2,500" in row.fix
    after = recorded(
        BROADCAST,
        "d = np.empty((2500, 512), 'f4')",
        "for i in range(0, 2500, 500): d[i : i + 500] = (a[i : i + 500, None] - b).sum(axis=2)",
    )
    gained = before.summary()["peak_host_bytes"] - after.summary()["peak_host_bytes"]
    assert row.saves_bytes == pytest.approx(gained, rel=0.02) and temporaries(after).empty
    assert before.by_line()["peak_bytes"].sum() == before.summary()["peak_host_bytes"]


def test_a_second_peak_caps_the_gain():
    trace = recorded("np.empty(2**30, 'u1').nbytes", "kept = np.empty(600 * 2**20, 'u1')")
    assert list(temporaries(trace)["saves_bytes"]) == [424 * MiB]
    higher = recorded("np.empty(2**30, 'u1').nbytes", "kept = np.empty(1000 * 2**20, 'u1')")
    assert temporaries(higher).empty


def test_a_second_peak_of_temporaries_is_a_second_finding():
    trace = recorded("np.empty(2**30, 'u1').nbytes\nnp.empty(1000 * 2**20, 'u1').nbytes")
    found = temporaries(trace).sort_values("line")
    assert list(found["severity"]) == ["warning"] * 2
    assert list(found["saves_bytes"] // MiB) == [24, 936]


@pytest.mark.parametrize(
    "cell",
    [
        "x = np.empty(2**29, 'u1')\nfor i in range(5): x = np.empty_like(x)",
        "def make(): return np.empty(2**29, 'u1')\nx = make()\ny = make()\ndel x, y",
        "np.empty(2**25, 'u1').nbytes",
    ],
)
def test_results_and_small_peaks_are_left_alone(cell):
    trace = recorded(cell)
    assert temporaries(trace).empty and trace._tables.peak.explanation is None


@pytest.mark.slow
def test_what_a_library_needs_whole_gets_no_warning():
    trace = recorded("x = np.ones(2**26, 'f4')", "np.sort(np.abs(x - 1))[0]")
    (row,) = temporaries(trace).itertuples()
    assert row.severity == "info" and row.fix.startswith("If the work can be divided")


def test_an_empty_array_has_no_dtype():
    with cudaviz.record(host=True) as recording:
        np.empty((0, 5), "i8")
    assert recording.trace.allocator["dtype"].isna().all()


@pytest.mark.slow
def test_a_short_axis_is_not_divided_even_if_the_result_keeps_it():
    trace = recorded("a = np.ones((2**20, 8), 'f4')", "s = (a[:, None] - a[:8]).sum(axis=0)")
    (fix,) = temporaries(trace)["fix"]
    assert "length 1,048,576 (axis 0), and combine their results" in fix


@pytest.mark.parametrize("is_given_back", [True, False])
def test_the_workspace_of_a_trial_cannot_be_divided(is_given_back):
    sketch, pool = Sketch(unit=MiB), dict(pool="torch")
    sketch.grow(1, 0, 64, **pool)
    with sketch.call(2, "_conv_forward", "/env/site-packages/torch/nn/modules/conv.py"):
        sketch.cache(500, 4096, 2048, **pool)
        if is_given_back:
            sketch.event(
                "allocator", 500, **sketch.rows["allocator"][-1] | dict(action="segment_free")
            )
    (fix,) = temporaries(sketch.grow(3, 100, 8, **pool).trace())["fix"]
    assert ("cudnn.benchmark" in fix, "chunks" in fix) == (is_given_back, not is_given_back)
