import pytest
from support.batches import (
    MS,
    ON_A_GPU,
    MiB,
    at,
    batch,
    cell,
    change,
    churn,
    failed_request,
    launch,
)
from support.paths import CHECKOUT

import cudaviz
from cudaviz.frontends.lab import cell_runs
from cudaviz.frontends.lab.cell_runs import CellRuns
from cudaviz.trace.info import TraceInfo

RECORDINGS = CHECKOUT / "notebooks" / "recordings"


def test_a_peak_counts_older_memory_and_spans_batches():
    runs = CellRuns()
    older = [dict(level="block", bytes=100 * MiB, pool="cupy")]
    assert runs.add(batch(baseline=older, allocator=[change(1, 900), change(2, -900)])) == []
    assert runs.add(batch(ranges=[cell("a", 10)], allocator=[change(11, 30)])) == []
    runs.add(batch(allocator=[change(12, 20), change(13, -50), change(14, 999, pool="pinned")]))
    (run,) = runs.add(batch(ranges=[cell("a", 10, 20)], allocator=[change(21, 500)]))
    assert (run.peak_used_bytes, run.peak_host_bytes, run.gpu_ns) == (150 * MiB, None, 0)


def test_cells_in_one_batch_are_told_apart_and_an_idle_one_has_the_level():
    runs = CellRuns()
    ranges = [cell("a", 0, 5), cell("b", 10, 15), cell("idle", 20, 25)]
    runs.add(batch(ranges=ranges, allocator=[change(1, 8), change(2, -6), change(11, 1)]))
    peaks = {name: run.peak_used_bytes // MiB for name, run in runs.latest.items()}
    assert peaks == {"a": 8, "b": 3, "idle": 3}


def test_work_belongs_to_the_cell_that_launched_it_however_late_it_ends():
    runs = CellRuns()
    runs.add(batch(ranges=[cell("a", 0, 5), cell("b", 10, 15)], launches=[launch(1, 2, 4)]))
    copy = dict(launch_ns=at(4), start_ns=at(90), end_ns=at(91))
    (run,) = runs.add(batch(launches=[launch(3, 4, 90)], copies=[copy]))
    assert (run.cell_id, run.gpu_ns, runs.latest["b"].gpu_ns) == ("a", 89 * MS, 0)


def test_a_rerun_starts_afresh():
    runs = CellRuns()
    runs.add(batch(ranges=[cell("a", 0, 5)], allocator=[change(1, 64), change(2, -64)]))
    (run,) = runs.add(batch(ranges=[cell("a", 10, 15)], allocator=[change(11, 1)]))
    assert run.peak_used_bytes == MiB


def test_a_cell_ends_with_the_recording():
    runs = CellRuns()
    runs.add(batch(ranges=[cell("a", 0)], allocator=[change(1, 4)]))
    (run,) = runs.add(batch(ON_A_GPU.replace(end_ns=at(5))))
    assert (run.end_ns, run.peak_used_bytes) == (at(5), 4 * MiB)


def test_without_a_gpu_its_figures_are_unknown():
    info = TraceInfo(lacks=dict.fromkeys(("gpu_activity", "device_memory"), "No GPU."))
    rows = [change(1, 5, pool="numpy")]
    (run,) = CellRuns().add(batch(info, ranges=[cell("a", 0, 5)], allocator=rows))
    assert (run.peak_used_bytes, run.peak_host_bytes, run.gpu_ns) == (None, 5 * MiB, None)


def test_a_warning_goes_to_its_own_cell_alone():
    runs = CellRuns()
    changed = runs.add(batch(ranges=[cell("a", 0, 5)], **failed_request(1)))
    changed += runs.add(batch(ranges=[cell("b", 10, 15)], allocator=[change(11, 1)]))
    runs.judge(changed)

    (warning,) = runs.latest["a"].warnings
    assert (warning["kind"], warning["severity"]) == ("oom_too_large", "error")
    assert warning["place"] == dict(
        file="cell.py", line=2, label="In[1] line 2", source="cp.empty(2**40)", cellId="a"
    )
    assert runs.latest["b"].warnings == []


def test_a_cells_end_reads_only_recent_events(monkeypatch):
    read, findings = [], cell_runs.findings
    monkeypatch.setattr(
        cell_runs, "findings", lambda tables: read.append(tables) or findings(tables)
    )
    runs = CellRuns(recent_bytes=200_000)
    runs.add(batch(ranges=[cell("long", 0)], allocator=[change(1, 700), change(1, -700)]))
    for ms in range(2, 60):
        runs.add(batch(allocator=churn(ms, 1000)))
    ranges = [cell("long", 0, 60), cell("short", 70, 80)]
    runs.judge(runs.add(batch(ranges=ranges, allocator=[change(71, 2)])))

    assert read[0].stored("allocator").num_rows < 58 * 2000 / 2
    long, short = runs.latest["long"], runs.latest["short"]
    assert (long.peak_used_bytes, long.judged_whole) == (700 * MiB, False)
    assert (short.peak_used_bytes, short.judged_whole) == (2 * MiB, True)


@pytest.mark.parametrize("lesson", ["leak", "out_of_memory", "stream_overlap", "failing_kernel"])
def test_a_real_cell_agrees_with_its_whole_trace(lesson):
    trace = cudaviz.load(RECORDINGS / f"{lesson}_before.cudaviz")
    runs = CellRuns()
    (run,) = runs.add(trace._tables.replace(ranges=trace.ranges.assign(cell_id="a")))
    runs.judge([run])

    copy_ns = (trace.copies["end_ns"] - trace.copies["start_ns"]).sum()
    assert run.gpu_ns == trace.summary()["kernel_ns"] + copy_ns
    assert run.peak_used_bytes == trace.summary()["peak_used_bytes"]
    kinds = trace.findings().query("severity != 'info'")["kind"].tolist()
    assert [warning["kind"] for warning in run.warnings] == kinds != []
