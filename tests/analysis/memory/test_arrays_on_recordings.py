"""The findings about arrays, on recordings of tests/gpu/array_programs.py."""

import pytest
from support.array_diagnoses import (
    HARD_TO_DELETE,
    LEAKING,
    LOOKALIKES,
    WASTEFUL,
    array_findings,
    check_deletion,
    check_leaking,
    check_lookalike,
    check_mended,
    check_sorting,
    check_wasteful,
)
from support.diagnoses import MiB
from support.paths import DATA

import cudaviz
from cudaviz.live.store import fold
from cudaviz.trace.info import Dropped
from cudaviz.views.text.summary import summary_text


def load(name):
    return cudaviz.load(DATA / "gpu" / f"arrays_{name}.cudaviz")


def changed(trace, **info):
    return cudaviz.Trace(trace._tables.tables.replace(trace.info.replace(**info)))


@pytest.mark.parametrize("name", WASTEFUL)
def test_waste_is_found(name):
    check_wasteful(load(name), name)


@pytest.mark.parametrize("name", ["stages", "formula", "wide_window"])
def test_its_fix_is_left_alone(name):
    check_mended(load(f"{name}_fixed"), name)


@pytest.mark.parametrize(
    "name", ["stages", "stages_in_helpers", "wide_window", "broadcast_before_a_second_peak"]
)
def test_the_estimate_is_what_the_fix_gained(name):
    before, after = (load(each).summary()["peak_used_bytes"] for each in (name, f"{name}_fixed"))
    warnings = array_findings(load(name)).query("severity == 'warning'")
    assert warnings["saves_bytes"].sum() == pytest.approx(before - after, rel=0.01)


@pytest.mark.parametrize("name", ["formula", "wide_window"])
def test_many_older_arrays_change_no_finding(name):
    whole = load(name)
    trace = whole.between(whole.allocator["time_ns"].iloc[len(whole.allocator) // 4], None)
    tables = trace._tables.tables
    older = tables.stored("baseline").to_pylist()
    block = next(row for row in older if row["level"] == "block") | dict(bytes=1, block=None)
    older += [block | dict(addr=512 * at) for at in range(1, 2 * len(whole.allocator))]
    crowded = cudaviz.Trace(tables.replace(baseline=older)).findings()
    assert list(crowded["kind"]) == list(trace.findings()["kind"]) != []


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_wasteful(name):
    check_lookalike(load(name), name)


@pytest.mark.parametrize("name", LEAKING)
def test_what_piles_up_and_is_never_used(name):
    check_leaking(load(name), name)


@pytest.mark.parametrize("name", HARD_TO_DELETE)
def test_a_deletion_is_worded_so_that_it_breaks_nothing(name):
    check_deletion(load(name), name)


def test_one_remark_stands_for_its_kind_in_a_short_summary():
    cut_short = changed(load("stages"), ended_in_error=True)._tables
    whole, short = (summary_text(cut_short, most).count("info: stale_array") for most in (None, 5))
    assert whole > short == 1


def test_a_refused_sort_names_its_copy_and_its_workspace():
    check_sorting(load("sorting"))


def test_the_peak_is_explained_and_told_by_line():
    trace = load("stages")
    explanation = trace._tables.peak.explanation
    assert explanation.parts == dict(in_use=768 * MiB, unused=768 * MiB)
    assert "768 MiB in use, 768 MiB not used again." in " ".join(
        summary_text(trace._tables).split()
    )
    lines = trace.by_line().query("peak_bytes > 0")
    assert list(lines["peak_bytes"]) == [384 * MiB] * 4
    assert load("stages_fixed")._tables.peak.explanation is None


def test_live_blocks_have_their_arrays_and_last_uses():
    trace = load("stages")
    first, second, *_ = trace.live_blocks().itertuples()
    assert (first.shape, first.dtype, first.workspace) == ((96, 1024, 1024), "float32", False)
    assert first.last_used_line == second.line
    assert first.last_used_ns == trace.operands.query("block == @first.block")["time_ns"].max()


def test_an_array_that_outlives_its_cell_is_only_a_remark():
    trace = load("in_a_cell")
    found = array_findings(trace)
    assert list(found["severity"]) == ["info", "info"]
    assert all(fix.startswith("If no later code needs it") for fix in found["fix"])


def test_a_span_does_not_take_its_end_for_the_programs():
    trace = changed(load("stages"), ends_with_program=True)
    span = trace.between(None, trace.launches["launch_ns"].max())
    assert set(array_findings(span)["severity"]) == {"info"}


@pytest.mark.parametrize("state", ["off", "in part"])
def test_with_operands_missing_no_array_is_called_unused(state):
    trace = changed(load("stages"), switches=dict(operands=state))
    assert array_findings(trace).empty and trace._tables.peak.explanation is None
    assert (
        "uses of arrays" in " ".join(summary_text(trace._tables).split()).split("Not examined")[1]
    )


def test_a_span_knows_the_last_uses_before_it():
    trace = load("stages")
    span = trace.between(trace.launches["launch_ns"].max(), None)
    columns = ["block", "last_used_ns", "last_used_line"]
    assert span.live_blocks()[columns].equals(trace.live_blocks()[columns])


def dropping_until(trace, time_ns):
    """As the store leaves a recording once its events before a moment have gone."""
    tables, kept = trace._tables.tables, trace.between(time_ns + 1, None)._tables.tables
    lasting = tables.replace(baseline=[])
    lasting, dropped = fold(lasting, Dropped(), trace.between(None, time_ns)._tables, lambda _: [])
    info = tables.info.replace(dropped=dropped)
    return cudaviz.Trace(kept.replace(info, baseline=lasting.stored("baseline")))


def test_a_last_use_outlives_dropped_events():
    trace = load("stages")
    raw = trace.live_blocks()["line"][0]
    rest = dropping_until(trace, trace.launches["launch_ns"].iloc[2])
    assert rest.live_blocks()["last_used_ns"].equals(trace.live_blocks()["last_used_ns"])
    assert raw in set(array_findings(rest).query("severity == 'warning'")["line"])


def test_an_address_that_left_sight_is_remembered_after_its_events():
    trace = load("rows_in_a_table")
    rest = dropping_until(trace, trace.operands.query("kind == 'table'")["time_ns"].max() + 1)
    assert rest.baseline["exposed"].sum() == 2 and array_findings(rest).empty


def test_merging_keeps_each_processs_blocks_apart():
    trace = load("stages")
    merged = cudaviz.merge([trace, trace])
    assert merged.operands["block"].nunique() == 2 * trace.operands["block"].nunique()
    assert merged.live_blocks()["last_used_line"].notna().all()
