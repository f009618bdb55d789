"""A trace says what was examined, and a comparison calls nothing gone that could not be seen."""

import json

import numpy as np
import pandas as pd
import pytest
from support.messages import header
from support.paths import CHECKOUT, DATA, PYTORCH
from support.sampled_kernels import H100
from support.sketch import EPOCH, MS, MiB, Sketch

import cudaviz
from cudaviz.analysis import budgets, coverage
from cudaviz.analysis.findings import leak
from cudaviz.trace.info import BLOCKS_OF, Dropped
from cudaviz.trace.pools import PINNED, Pool
from cudaviz.views.html.static_summary import static_html, static_text
from cudaviz.views.text.summary import summary_json, summary_text
from cudaviz.views.viewer.messages import encode_trace

ON = dict(assertions="on", checks="on", nans="on", samples="on", operands="on")
NO_HOST = dict(host_memory="No NumPy.")
NO_GPU = dict(source="numpy", lacks=dict(gpu_activity="No GPU.", device_memory="No GPU."))
BEFORE = {
    "leak": CHECKOUT / "notebooks" / "recordings" / "leak_before.cudaviz",
    "hidden_sync": DATA / "gpu" / "time_boolean_mask.cudaviz",
    "assertion": DATA / "gpu" / "assertion_sites.cudaviz",
    "out_of_bounds": DATA / "gpu" / "checks_overrun.cudaviz",
    "nan": DATA / "gpu" / "checks_softmax.cudaviz",
    "slow_kernel": DATA / "gpu" / "kernels_by_column.cudaviz",
}


def healthy():
    return Sketch().grow(1, 0, MiB).launch(2, MS).sync(3)


def later(sketch=None, **info):
    return (sketch or healthy()).trace(**dict(switches=ON, lacks=NO_HOST, devices=(H100,)) | info)


def status_of(kind, before, after):
    (status,) = set(cudaviz.diff(before, after).findings().query("kind == @kind")["status"])
    return status


@pytest.mark.parametrize(
    ("after", "unchecked"),
    [
        (later, []),
        (lambda: later(switches=ON | dict(checks="off")), ["out_of_bounds"]),
        (lambda: later(switches=ON | dict(checks="in part")), ["out_of_bounds"]),
        (lambda: later(switches=ON | dict(nans="off")), ["nan"]),
        (lambda: later(devices=()), ["slow_kernel"]),
        (lambda: later(switches={}), ["out_of_bounds", "nan"]),
        (lambda: later(switches=ON | dict(assertions="off")), ["assertion"]),
        (
            lambda: later(lacks=dict(gpu_activity="No CUPTI.")),
            ["hidden_sync", "out_of_bounds", "slow_kernel"],
        ),
        (
            lambda: later(notes=("Missing while torch.profiler had CUPTI.",)),
            ["hidden_sync", "slow_kernel"],
        ),
        (
            lambda: later(notes=("Missing while jax.profiler had CUPTI.",)),
            ["hidden_sync", "slow_kernel"],
        ),
        (lambda: later(Sketch(), **NO_GPU), BEFORE),
        (lambda: later(complete=False), BEFORE),
        (lambda: later(lost_events=1), BEFORE),
        (lambda: later(ended_in_error=True), BEFORE),
        (lambda: cudaviz.merge([later(Sketch(), **NO_GPU)] * 2), BEFORE),
        (lambda: cudaviz.merge([cudaviz.load(PYTORCH / "training.pickle")] * 2), BEFORE),
        (
            lambda: later(dropped=Dropped(events=1, until_ns=EPOCH)),
            ["leak", "hidden_sync", "slow_kernel"],
        ),
        (lambda: later(healthy().reserve(4, 2**40, 2**30, pool="driver")), ["leak"]),
        (lambda: cudaviz.load(PYTORCH / "training.pickle"), BEFORE),
        (
            lambda: cudaviz.merge([later(), later(switches={})]),
            ["assertion", "out_of_bounds", "nan"],
        ),
    ],
)
def test_a_finding_is_gone_only_if_it_could_have_been_shown(after, unchecked):
    after = after()
    found = {kind: status_of(kind, cudaviz.load(path), after) for kind, path in BEFORE.items()}
    assert found == {kind: "unchecked" if kind in unchecked else "gone" for kind in BEFORE}


def test_nothing_is_gone_after_a_trap():
    trapped = cudaviz.load(DATA / "gpu" / "assertion_trapped.cudaviz")
    assert status_of("leak", cudaviz.load(BEFORE["leak"]), trapped) == "unchecked"


@pytest.mark.parametrize(
    ("error", "status"),
    [(ValueError(), "unchecked"), (SystemExit("bad"), "unchecked"), (SystemExit(0), "gone")],
)
def test_a_run_that_an_error_ended_shows_no_leak_to_be_gone(error, status, tmp_path):
    kept = []
    with cudaviz.record(host=True) as leaking:
        for _ in range(20):
            kept.append(np.ones(10**6))
            np.ones(10**5)
    with pytest.raises(type(error)), cudaviz.record(host=True, path=tmp_path / "t.cudaviz"):
        raise error
    assert status_of("leak", leaking.trace, cudaviz.load(tmp_path / "t.cudaviz")) == status


def test_a_leak_is_gone_only_where_its_library_is_followed():
    before = cudaviz.load(PYTORCH / "leak.pickle")
    assert status_of("leak", before, cudaviz.load(PYTORCH / "training.pickle")) == "gone"
    changes = cudaviz.diff(before, later())
    assert set(changes.findings().query("kind == 'leak'")["status"]) == {"unchecked"}
    assert "does not follow PyTorch's memory" in " ".join(str(changes).split())
    assert "does not follow PyTorch" in changes._repr_html_()


def test_a_leak_on_the_host_needs_the_hosts_arrays():
    sketch = Sketch(unit=MiB)
    for run in range(6):
        with sketch.cell():
            sketch.alloc(1, 16 * run, 16, pool="numpy")
    assert status_of("leak", sketch.trace(), later()) == "unchecked"
    assert status_of("leak", sketch.trace(), later(Sketch(), **NO_GPU)) == "gone"


def test_a_rule_that_failed_leaves_only_its_own_unchecked(monkeypatch, internal_errors):
    before = {kind: cudaviz.load(path) for kind, path in BEFORE.items()}
    assert len(before["leak"].findings()) and len(before["assertion"].findings())
    monkeypatch.setattr(leak, "find", lambda analysis: 1 / 0)
    after = later()
    assert status_of("leak", before["leak"], after) == "unchecked"
    assert status_of("assertion", before["assertion"], after) == "gone"
    assert "Not examined: leak (the rule failed)" in coverage.examined(after._tables)
    assert internal_errors()


def test_an_unseen_figure_is_no_improvement():
    def unknown(after):
        changes = cudaviz.diff(cudaviz.demo(), after)
        assert "-100" not in str(changes)
        return changes, set(changes.summary().query("change.isna()", engine="python").index)

    memory = {"peak_used_bytes", "peak_reserved_bytes", "final_used_bytes"}
    assert not unknown(later())[1] & {*memory, "launches", "assertions"}
    assert unknown(later(Sketch(), **NO_GPU))[1] >= {*memory, "launches", "busy_ns", "assertions"}
    assert "assertions" in unknown(later(switches=dict(assertions="off")))[1]
    moved, nulls = unknown(later(healthy().reserve(4, 2**40, 2**30, pool="driver")))
    assert nulls >= memory and "launches" not in nulls and "not comparable" in str(moved)
    assert not (moved.by_line()["peak_bytes_change"] < 0).any()
    cut, nulls = unknown(later(dropped=Dropped(events=1, until_ns=EPOCH)))
    assert "launches" not in nulls and not (cut.by_kernel()["launches_change"] < 0).any()


@pytest.mark.parametrize(
    ("info", "is_known"),
    [
        ({}, True),
        (dict(dropped=Dropped(events=1, until_ns=EPOCH)), True),
        (dict(dropped=Dropped(until_ns=EPOCH)), False),
        (dict(complete=False), False),
        (dict(lost_events=1), False),
        (dict(ended_in_error=True), False),
    ],
)
@pytest.mark.parametrize(
    ("budget", "figure"), [("max_launches", "launches"), ("max_memory", "peak_used_bytes")]
)
def test_a_budget_and_a_comparison_trust_the_same_figures(info, is_known, budget, figure):
    after = later(**info)
    (verdict,) = budgets.check(after._tables, {budget: 10**12})
    change = cudaviz.diff(cudaviz.demo(), after).summary()["change"][figure]
    assert (verdict.status == "kept", pd.notna(change)) == (is_known, is_known)


def test_work_without_times_is_still_counted():
    timed = later(healthy().copy(4, MiB))
    tables = timed._tables.tables
    blank = {
        name: tables.stored(name).drop_columns(["start_ns", "end_ns"])
        for name in ("launches", "copies")
    }
    untimed = cudaviz.Trace(tables.replace(**blank))
    whole, part = (cudaviz.diff(cudaviz.demo(), each) for each in (timed, untimed))
    counts = ["launches", "syncs", "copies", "copy_bytes"]
    assert part.summary()["change"][counts].equals(whole.summary()["change"][counts])
    assert part.by_line()["waits_after"].sum() == whole.by_line()["waits_after"].sum() > 0
    assert pd.isna(part.summary()["change"]["busy_ns"])


def test_a_merged_run_that_made_no_array_shows_a_leak_to_be_gone():
    idle = cudaviz.merge([later(Sketch().launch(2, MS))] * 2)
    assert status_of("leak", cudaviz.load(BEFORE["leak"]), idle) == "gone"


def test_unfollowed_memory_that_both_have_hides_no_change():
    def run(size):
        return later(Sketch().grow(1, 0, size).reserve(4, 2**40, 2**30, pool="driver"))

    changes = cudaviz.diff(run(3 * MiB), run(MiB)).summary()["change"]
    assert (changes["peak_used_bytes"], changes["peak_unfollowed_bytes"]) == (-2 * MiB, 0)


@pytest.mark.parametrize(
    "view",
    [
        summary_text,
        static_text,
        static_html,
        lambda analysis: json.loads(summary_json(analysis, []))["examined"],
        lambda analysis: header(encode_trace(analysis))["no_findings"],
        lambda analysis: budgets.check(analysis, {"no_warnings": 0})[0].message,
        lambda analysis: str(cudaviz.diff(*[cudaviz.Trace(analysis)] * 2)),
        lambda analysis: cudaviz.diff(*[cudaviz.Trace(analysis)] * 2)._repr_html_(),
    ],
)
def test_no_findings_says_what_was_examined(view):
    assert (
        "Examined: GPU memory, cached memory, uses of arrays, GPU time, slow kernels, host time, "
        "stream barriers, compiles, "
        "assertions and faults. Not examined: kernel checks and NaNs (they were off)."
    ) in " ".join(view(later(switches=ON | dict(checks="off", nans="off"))._tables).split())


def test_what_a_recording_without_a_gpu_examined():
    with cudaviz.record(assertions="off") as recording:
        pass
    assert recording.trace.info.switches == dict(
        assertions="off", checks="off", nans="off", kernel_lines="off", samples="on", operands="off"
    )
    assert coverage.no_findings(recording.trace._tables) == (
        "No findings. Examined: host memory. Not examined: anything on a GPU (there was no GPU)."
    )


def test_a_span_that_reaches_into_dropped_events_keeps_no_budget():
    trace = later(dropped=Dropped(events=1, until_ns=EPOCH + 5)).between(EPOCH + 2, None)
    assert [v.status for v in budgets.check(trace._tables, {"max_launches": 9})] == ["unmeasured"]


def test_one_duration_and_one_busy_share():
    trace = cudaviz.demo()
    summary, analysis = trace.summary(), trace._tables
    assert summary["busy_share"] == summary["busy_ns"] / summary["duration_ns"]
    assert trace.by_device()["busy_share"].tolist() == [summary["busy_share"]]
    assert "142 ms" in summary_text(analysis) and "88% of the time" in summary_text(analysis)
    assert "(88%)" in static_text(analysis)


def test_a_windows_busy_share_leaves_out_what_reaches_beyond_it():
    trace = Sketch().launch(1, 10 * MS, at=0, delay=0).pause(30 * MS).trace()
    window = trace.between(EPOCH + 9 * MS, EPOCH + 13 * MS)
    assert window.summary()["busy_share"] == window.by_device()["busy_share"][0] == 0.25
    assert pd.isna(trace.between(EPOCH, EPOCH).summary()["busy_share"])


@pytest.mark.parametrize(
    ("pool", "lacks", "statuses"),
    [
        (Pool("torch_pinned", "torch", PINNED), {}, ["kept", "kept"]),
        (Pool("jax", "jax"), {}, ["kept", "unmeasured"]),
        (None, {BLOCKS_OF + "torch": "Its cache is off."}, ["unmeasured", "unmeasured"]),
    ],
)
def test_a_library_without_blocks_is_not_said_to_be_free_of_leaks(pool, lacks, statuses):
    tables = Sketch().alloc(1, 0, MiB).launch(2, MS).sync(3).trace()._tables
    if pool:
        total = dict(action="alloc", pool=pool.name, bytes=MiB, inferred=True, process=0)
        total["time_ns"] = tables.info.end_ns
        tables = tables.extended({"allocator": [total], "pools": [pool._asdict()]})
    tables = tables.replace(tables.info.replace(lacks=tables.info.lacks | lacks))
    limits = budgets.parse_limits(dict(max_memory="1 GiB", no_leaks=True))
    assert [
        each.status for each in budgets.check(cudaviz.Trace(tables)._tables, limits)
    ] == statuses
