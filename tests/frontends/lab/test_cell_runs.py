import numpy as np
import pytest
from support.paths import CHECKOUT
from support.samples import refuse_a_terabyte
from support.sketch import EPOCH, MS, MiB, Sketch

import cudaviz
from cudaviz.capture.core.ranges import Range
from cudaviz.frontends.lab.cell_runs import CellRuns

RECORDINGS = CHECKOUT / "notebooks" / "recordings"


@pytest.fixture
def sketch():
    return Sketch(unit=MiB)


def batch(sketch, **info):
    return sketch.batch(lacks={"host_memory": "NumPy is not recorded."}, **info)


def test_a_peak_counts_older_memory_and_spans_batches(sketch):
    runs = CellRuns()
    assert runs.add(batch(sketch.older(0, 100).alloc(1, 1, 900).free(1, 1, 900))) == []
    assert runs.add(batch(sketch.pause(MS).begin_cell("a").alloc(1, 2, 30))) == []
    sketch.alloc(1, 3, 20).free(1, 2, 30).free(1, 3, 20).alloc(1, 4, 999, pool="pinned")
    runs.add(batch(sketch))
    (run,) = runs.add(batch(sketch.end_cell().alloc(1, 5, 500)))
    assert (run.peak_used_bytes, run.peak_host_bytes, run.gpu_ns) == (150 * MiB, None, 0)


def test_a_cells_peak_is_that_of_its_fullest_gpu(sketch):
    runs = CellRuns()
    runs.add(batch(sketch.older(0, 100).begin_cell("a").alloc(1, 1, 70, device=1)))
    (run,) = runs.add(batch(sketch.alloc(1, 2, 50, device=1).end_cell()))
    assert run.peak_used_bytes == 120 * MiB


def test_a_pool_is_remembered_from_the_batch_that_described_it(sketch):
    runs = CellRuns()
    runs.add(sketch.add("pools", name="heap", library="acme", memory="host", process=0).batch())
    (run,) = runs.add(sketch.begin_cell("a").alloc(1, 1, 8, pool="heap").end_cell().batch())
    assert (run.peak_used_bytes, run.peak_host_bytes) == (0, 8 * MiB)
    assert run.host_libraries == "acme (host)"


def test_cells_in_one_batch_are_told_apart_and_an_idle_one_has_the_level(sketch):
    runs = CellRuns()
    sketch.begin_cell("a").alloc(1, 1, 2).alloc(1, 2, 6).free(1, 2, 6).end_cell()
    sketch.begin_cell("b", at=10 * MS).alloc(1, 3, 1).end_cell()
    runs.add(batch(sketch.begin_cell("idle", at=20 * MS).end_cell()))
    peaks = {name: run.peak_used_bytes // MiB for name, run in runs.latest.items()}
    assert peaks == {"a": 8, "b": 3, "idle": 3}


def test_work_belongs_to_the_cell_that_launched_it_however_late_it_ends(sketch):
    runs = CellRuns()
    sketch.begin_cell("a").launch(1, 2 * MS).end_cell(at=5 * MS)
    runs.add(batch(sketch.begin_cell("b", at=10 * MS).end_cell(at=15 * MS)))
    sketch.launch(1, 86 * MS, at=3 * MS).copy(1, 1, pageable=False, duration=MS)
    (run,) = runs.add(batch(sketch))
    assert (run.cell_id, run.gpu_ns, runs.latest["b"].gpu_ns) == ("a", 89 * MS, 0)


def test_a_rerun_starts_afresh(sketch):
    runs = CellRuns()
    runs.add(batch(sketch.begin_cell("a").alloc(1, 1, 64).free(1, 1, 64).end_cell()))
    (run,) = runs.add(batch(sketch.begin_cell("a", at=10 * MS).alloc(1, 1, 1).end_cell()))
    assert run.peak_used_bytes == MiB


def test_a_run_awaits_judging_from_its_end_and_again_after_late_work(sketch):
    runs = CellRuns()
    runs.add(batch(sketch.begin_cell("a").alloc(1, 1, 4)))
    assert runs.unjudged == []
    (run,) = runs.add(last := batch(sketch.end_cell(at=5 * MS)))
    assert runs.unjudged == [run]
    runs.judge([run], last)
    assert runs.unjudged == []
    runs.add(batch(sketch.launch(1, 9 * MS, at=3 * MS)))
    assert runs.unjudged == [run]


def test_a_cell_ends_with_the_recording(sketch):
    runs = CellRuns()
    runs.add(batch(sketch.begin_cell("a").alloc(1, 1, 4)))
    (run,) = runs.add(batch(sketch, end_ns=EPOCH + 5 * MS))
    assert (run.end_ns, run.peak_used_bytes) == (EPOCH + 5 * MS, 4 * MiB)


def test_without_a_gpu_its_figures_are_unknown(sketch):
    lacks = dict.fromkeys(("gpu_activity", "device_memory"), "No GPU.")
    sketch.begin_cell("a").alloc(1, 1, 5, pool="numpy").end_cell()
    (run,) = CellRuns().add(sketch.batch(lacks=lacks))
    assert (run.peak_used_bytes, run.peak_host_bytes, run.gpu_ns) == (None, 5 * MiB, None)


def test_a_warning_goes_to_its_own_cell_alone(sketch):
    runs = CellRuns()
    refuse_a_terabyte(sketch.begin_cell("a"), at=MS).end_cell()
    both = batch(sketch.begin_cell("b", at=10 * MS).alloc(1, 1, 1).end_cell())
    runs.judge(runs.add(both), both)

    (warning,) = runs.latest["a"].warnings
    assert (warning["kind"], warning["severity"]) == ("oom_too_large", "error")
    assert warning["place"] == dict(
        file="cell.py", line=2, label="In[1] line 2", source="cp.empty(2**40)", cellId="a"
    )
    assert runs.latest["b"].warnings == []


@pytest.mark.parametrize("children", [False, True])
def test_a_cells_end_reads_only_recent_events(children):
    runs = CellRuns()
    with cudaviz.record(children=children) as recording:
        recording.feed.keep_newest(800_000)
        recording.feed.subscribe(runs.add)
        with Range("In[1]", "cell", "long"):
            np.empty(700 * MiB, np.uint8)
            for size in range(400_000):
                np.empty(size % 997)
        recording.feed.newest()
        with Range("In[2]", "cell", "short"):
            np.empty(2 * MiB, np.uint8)
        newest, whole = recording.feed.newest(), recording.feed.snapshot()
    runs.judge([*runs.latest.values()], newest)

    assert newest.stored("allocator").num_rows < whole.stored("allocator").num_rows / 2
    assert not whole.info.dropped.events
    long, short = runs.latest["long"], runs.latest["short"]
    assert (long.peak_host_bytes, long.judged_whole) == (700 * MiB, False)
    assert (short.peak_host_bytes, short.judged_whole) == (2 * MiB, True)


@pytest.mark.parametrize("lesson", ["leak", "out_of_memory", "stream_overlap", "failing_kernel"])
def test_a_real_cell_agrees_with_its_whole_trace(lesson):
    trace = cudaviz.load(RECORDINGS / f"{lesson}_before.cudaviz")
    runs = CellRuns()
    (run,) = runs.add(whole := trace._tables.replace(ranges=trace.ranges.assign(cell_id="a")))
    runs.judge([run], whole)

    copy_ns = (trace.copies["end_ns"] - trace.copies["start_ns"]).sum()
    assert run.gpu_ns == trace.summary()["kernel_ns"] + copy_ns
    assert run.peak_used_bytes == trace.summary()["peak_used_bytes"]
    kinds = trace.findings().query("severity != 'info'")["kind"].tolist()
    assert [warning["kind"] for warning in run.warnings] == kinds != []


def test_a_cell_is_told_of_memory_that_is_not_followed(sketch):
    runs = CellRuns()
    sketch.begin_cell("a").reserve(1, 0, 900, pool="driver").end_cell()
    runs.judge(runs.add(whole := batch(sketch)), whole)
    assert runs.latest["a"].peak_unfollowed_bytes == 900 * MiB
