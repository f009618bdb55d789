"""Memory of an allocator that is not followed is never zero, and workspaces raise no alarm."""

import html
import re

import pandas as pd
import pytest
from support.messages import header
from support.paths import ALL_RECORDINGS, DATA
from support.samples import churn
from support.sketch import EPOCH, MS, MiB, Sketch

import cudaviz
from cudaviz.analysis import budgets
from cudaviz.frontends.ipython.holder_table import HolderTable
from cudaviz.live.store import Store
from cudaviz.trace.columns import conform, to_pandas
from cudaviz.trace.info import TraceInfo
from cudaviz.views.html.static_summary import static_html, static_text
from cudaviz.views.text.summary import summary_text
from cudaviz.views.viewer.messages import encode_trace

TORCH = DATA / "gpu" / "unfollowed_torch.cudaviz"
DRIVER = dict(pool="driver")
FAR = 2**20


def with_cupy(**options):
    return Sketch(unit=MiB, **options).grow(1, 0, 64)


def told(trace):
    """The peak that is not followed, in MiB, if the trace tells of it."""
    peak = trace.summary()["peak_unfollowed_bytes"]
    return peak / MiB if "unfollowed_memory" in trace._tables.info.lacks else None


def statuses(trace, check=budgets.check, **limits):
    return [verdict.status for verdict in check(trace._tables, budgets.parse_limits(limits))]


def test_the_figures_of_a_pytorch_run():
    trace = cudaviz.load(TORCH)
    taken, summary = trace.allocator["bytes"].sum(), trace.summary()
    assert summary["peak_unfollowed_bytes"] == summary["final_unfollowed_bytes"] == taken > 7 << 30
    assert {summary[f"{n}_bytes"] for n in ("peak_used", "final_used", "peak_reserved")} == {None}
    assert "7.04 GiB" in summary["lacks"]
    assert trace.by_device()["peak_unfollowed_bytes"].tolist() == [taken]
    assert trace.memory_timeline()["used_bytes"].isna().all()
    assert trace.memory_timeline(pool="driver")["reserved_bytes"].max() == taken
    assert [(line.name, max(line.y)) for line in trace.figure().data] == [("not followed", taken)]


@pytest.mark.parametrize(
    "view",
    [
        summary_text,
        static_text,
        static_html,
        lambda analysis: str(header(encode_trace(analysis))["info"]["caveats"]),
        lambda analysis: str(cudaviz.diff(cudaviz.demo(), cudaviz.Trace(analysis))),
        lambda analysis: str(cudaviz.Trace(analysis).figure().layout.annotations[0].text),
    ],
)
def test_every_view_says_how_much_once(view):
    shown = re.sub(r"(\s|<br>)+", " ", html.unescape(view(cudaviz.load(TORCH)._tables)))
    assert shown.count("7.04 GiB of GPU memory at its peak") == 1
    assert "peak 0 B" not in shown


def test_its_budgets():
    trace = cudaviz.load(TORCH)
    assert statuses(trace, max_memory="1 MiB", no_leaks=True) == ["exceeded", "unmeasured"]
    assert statuses(trace, max_memory="8 GiB") == ["kept"]
    (verdict,) = budgets.check(trace._tables, {"max_memory": 1})
    assert verdict.culprits[0].line == 9


def test_what_is_worked_out_is_not_saved(tmp_path):
    trace = cudaviz.load(TORCH)
    assert told(trace)
    trace.save(tmp_path / "again")
    assert list(cudaviz.load(tmp_path / "again").info.lacks) == ["host_memory"]


def test_no_other_recording_is_told_of_any_nor_is_any_part_of_one():
    def parts(trace):
        start, end = trace.info.start_ns, trace.info.end_ns
        if not trace.summary()["peak_unfollowed_bytes"]:
            return [trace]
        return [trace, trace.between((start + end) // 2, None), trace.between(end, None)]

    found = {path.stem for path in ALL_RECORDINGS if any(map(told, parts(cudaviz.load(path))))}
    of_other_libraries = {"slow_numba_on_host_arrays", "slow_torch_cache_emptied"}
    assert found == {"unfollowed_torch", "memory_another_allocator", *of_other_libraries}


@pytest.mark.parametrize("name", ["memory_cublas_workspace", "time_linear_algebra_first"])
def test_workspaces_count_in_no_budget(name):
    trace = cudaviz.load(DATA / "gpu" / f"{name}.cudaviz")
    peak = trace.summary()["peak_used_bytes"]
    assert statuses(trace, max_memory=peak, no_leaks=True) == ["kept", "kept"]


@pytest.mark.parametrize("action", ["segment_alloc", "segment_map"])
def test_beside_arrays_the_joint_peak_is_the_budgets(action):
    sketch = with_cupy()._memory(action, 2, FAR, 1000, **DRIVER)
    trace = sketch._memory("segment_free", 2, FAR, 1000, **DRIVER).grow(3, 64, 100).trace()
    assert (told(trace), trace.summary()["peak_used_bytes"]) == (1000, 164 * MiB)
    assert trace.summary()["final_unfollowed_bytes"] == 0
    assert statuses(trace, max_memory="1064 MiB", no_warnings=True) == ["kept", "unmeasured"]
    assert statuses(trace, max_memory="1063 MiB") == ["exceeded"]


def test_a_small_amount_matters_where_no_array_is_followed():
    sketch = Sketch(unit=MiB).reserve(1, FAR, 20, **DRIVER).alloc(2, 0, 1, pool="numpy")
    assert (told(sketch.trace()), statuses(sketch.trace(), max_memory="2 MiB")) == (
        20,
        ["exceeded"],
    )


def test_each_thread_and_each_device_may_have_its_workspaces():
    threads, devices = with_cupy(), with_cupy()
    for number in range(8):
        at = FAR + 100 * number
        threads.reserve(2, at, 1 / 8, **DRIVER).reserve(2, at + 1, 96, **DRIVER)
        devices.reserve(2, at, 96, device=number, **DRIVER)
    # In one thread, they are the program's own buffers.
    assert told(threads.trace()) == 769
    threads.rows["threads"] = [dict(id=number, process=0) for number in range(8)]
    assert (told(threads.trace()), told(devices.trace())) == (None, None)
    by_device = devices.reserve(3, 2 * FAR, 500, device=5, **DRIVER).trace().by_device()
    assert by_device[["device", "peak_unfollowed_bytes"]].to_numpy().tolist() == [
        [0, 96 * MiB],
        [5, 596 * MiB],
    ]


@pytest.mark.parametrize("pool", ["custom", "cupy", "arena"])
def test_what_a_followed_allocator_hands_out_counts_once(pool):
    def sketch():
        return Sketch(unit=MiB).add("pools", name="arena", draws_on="driver", process=0)

    def hand_out(sketch, *block):
        return (sketch.alloc if pool == "arena" else sketch.grow)(2, *block, pool=pool)

    direct = hand_out(sketch().reserve(2, FAR, 2000, **DRIVER), FAR, 2000).trace()
    assert direct.summary()["peak_unfollowed_bytes"] == 0
    pooled = hand_out(sketch().reserve(1, FAR, 2000, **DRIVER), FAR + 8, 1500).trace()
    assert pooled.summary()["final_unfollowed_bytes"] == 500 * MiB
    assert statuses(pooled, max_memory="2000 MiB") == ["kept"]


def test_an_address_that_is_used_again_cancels_nothing():
    sketch = Sketch(unit=MiB).cache(1, 0, 1000)._memory("segment_free", 1, 0, 1000)
    assert told(sketch.reserve(2, 0, 1000, **DRIVER).trace()) == 1000


@pytest.mark.parametrize("measured_by", ["ledger", "refusal"])
def test_older_memory_that_was_only_measured_is_in_windows_and_merges_too(measured_by):
    sketch = with_cupy().pause(MS)
    if measured_by == "ledger":
        sketch.add("ledger", part="other_allocators", bytes=3000 * MiB, device=0)
    else:
        sketch.refuse(2, 8, driver=3064)
    trace = sketch.pause(MS).trace()
    assert told(trace) == told(trace.between(None, EPOCH + MS // 2)) == 3000
    assert told(cudaviz.merge([trace, with_cupy().trace()])) == 3000


def test_windows_and_merges():
    trace = with_cupy().reserve(2, FAR, 1000, at=2 * MS, **DRIVER).pause(5 * MS).trace()
    assert told(trace.between(None, EPOCH + MS)) is None
    assert told(trace.between(EPOCH + 3 * MS, None)) == 1000
    merged = cudaviz.merge([trace, trace, with_cupy().trace()])
    assert told(merged) == 2000
    assert merged.by_device()["peak_unfollowed_bytes"].tolist() == [1000 * MiB, 1000 * MiB, 0]


def test_a_peak_among_dropped_events_still_counts():
    sketch, store = Sketch().reserve(1, 2**50, 1000 * MiB, **DRIVER), Store(TraceInfo(), 20_000)
    sketch._memory("segment_free", 1, 2**50, 1000 * MiB, **DRIVER)
    for step in range(40):
        store.add(churn(sketch, 50, step * MS).batch())
    trace = cudaviz.Trace(store.snapshot())
    assert "driver" not in set(trace.allocator["pool"])
    assert (told(trace), statuses(trace, max_memory="999 MiB")) == (1000, ["exceeded"])


def test_a_test_may_have_reused_an_older_cache_unseen():
    older = dict(level="segment", addr=FAR * MiB, bytes=1000 * MiB, process=0, device=0, **DRIVER)
    trace = with_cupy().add("baseline", **older).trace()
    for limit, status in (("63 MiB", "exceeded"), ("64 MiB", "unmeasured"), ("2 GiB", "kept")):
        assert statuses(trace, budgets.check_test, max_memory=limit) == [status]


def test_without_cupti_it_is_unknown():
    lacks = dict(gpu_activity="No CUPTI.")
    nothing, arrays = Sketch().trace(lacks=lacks), with_cupy().trace(lacks=lacks)
    assert arrays.summary()["peak_unfollowed_bytes"] is None
    assert statuses(arrays, max_memory="1 GiB", no_leaks=True) == ["kept"] * 2
    assert statuses(nothing, max_memory="1 GiB", no_leaks=True) == ["unmeasured"] * 2


def test_the_table_of_holders():
    def shown(size, *rows):
        frame = to_pandas(conform("holders", rows))
        frame.attrs = {"unfollowed_bytes": size}
        table = HolderTable(frame)
        assert type(table[:1]) is pd.DataFrame
        return repr(table)

    row = dict(kind="unfollowed", bytes=7 << 30, device=1, detail="It is another's.")
    assert shown(0) == "No array that cudaviz follows is live."
    assert "20 MiB of GPU memory belongs to allocators" in shown(20 * MiB)
    assert shown(7 << 30, row).endswith("live.\n7 GiB on GPU 1 is not listed. It is another's.")
    array = dict(kind="variable", bytes=MiB, path="x", fix="del x")
    assert re.match(r"(?s)1 MiB in 1 block.*7 GiB on GPU 1", shown(7 << 30, row, array))
