"""One analysis for a trace, which threads share, and rules that cannot spoil it."""

import copy
import gc
import json
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from support.messages import inflated
from support.paths import DATA

import cudaviz
from cudaviz._trace import analysis_of
from cudaviz.analysis import analysis as analysis_module, findings as rules
from cudaviz.analysis.budgets import check
from cudaviz.analysis.findings import hidden_sync, leak
from cudaviz.analysis.time import gpu_timeline
from cudaviz.views.text.summary import summary_json, summary_text
from cudaviz.views.viewer.messages import encode_trace

PATIENCE_S = 60
RULE = """
from cudaviz.analysis.findings.finding import Finding

def find(tables):
    yield Finding(kind="counted", severity="info", message=str(len(tables["launches"])), fix="")
"""


def recording(name="time_boolean_mask"):
    return cudaviz.load(DATA / "gpu" / f"{name}.cudaviz")


@pytest.fixture
def drop_in(tmp_path, monkeypatch):
    """Adds a module to the folder of rules."""

    def add(source):
        (tmp_path / "dropped_in.py").write_text(source)
        monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path)])

    yield add
    sys.modules.pop(f"{rules.__name__}.dropped_in", None)


def test_threads_and_views_of_one_trace_share_each_result(monkeypatch, tmp_path):
    calls, find_stalls, find = [], analysis_module.find_stalls, leak.find
    monkeypatch.setattr(
        analysis_module, "find_stalls", lambda *given: calls.append("stalls") or find_stalls(*given)
    )
    monkeypatch.setattr(leak, "find", lambda analysis: calls.append("leak") or find(analysis))
    trace, together = recording(), threading.Barrier(4)

    def ask(_):
        together.wait(PATIENCE_S)
        return trace.findings()

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(ask, range(4))
    trace.to_html(tmp_path / "report.html")
    cudaviz.diff(trace, trace)
    check(analysis_of(trace), {"no_warnings": 0})
    summary_text(analysis_of(trace))
    assert sorted(calls) == ["leak", "stalls"]
    assert len(first) and all(first.equals(other) for other in others)


def test_a_thread_in_the_middle_of_one_trace_holds_up_no_other(monkeypatch):
    expected = recording().findings(), recording("time_pageable_copy").findings()
    inside, go_on, reach = threading.Event(), threading.Event(), gpu_timeline.reach_in_order

    def slow_at_first(*spans):
        if not inside.is_set():
            inside.set()
            assert go_on.wait(PATIENCE_S)
        return reach(*spans)

    monkeypatch.setattr(gpu_timeline, "reach_in_order", slow_at_first)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(recording().findings)
        assert inside.wait(PATIENCE_S)
        assert recording("time_pageable_copy").findings().equals(expected[1])
        assert not held.done()
        go_on.set()
        assert held.result().equals(expected[0])


@pytest.mark.parametrize("name", ["time_boolean_mask", "memory_fragmentation"])
def test_results_go_with_their_trace_without_the_cyclic_collector(name):
    trace = recording(name)
    analysis = analysis_of(trace)
    gc.disable()
    try:
        trace.findings(), trace.by_line(), trace.summary()
        held = (analysis, analysis.tables, analysis.timeline, analysis.stalls, analysis.blocks)
        remaining = list(map(weakref.ref, held))
        del trace, analysis, held
        assert [each() for each in remaining] == [None] * len(remaining)
    finally:
        gc.enable()


@pytest.mark.parametrize("method", ["findings", "by_line", "by_kernel"])
def test_an_edit_of_a_result_stays_with_its_caller(method):
    read = getattr(recording(), method)
    edited, expected = read(), read().copy(deep=True)
    edited.loc[0, "line"] = -5
    del edited["file"]
    pd.testing.assert_frame_equal(read(), expected)


def test_an_edit_of_the_summary_stays_with_its_caller():
    trace = recording()
    trace.summary().clear()
    assert trace.summary()["launches"] == len(trace.launches)


def test_an_analysed_trace_pickles_as_the_first_release_did():
    trace = recording()
    found = trace.findings()
    older = cudaviz.Trace.__new__(cudaviz.Trace)
    older.__setstate__({"_tables": analysis_of(trace).tables})
    assert list(trace.__getstate__()) == ["_tables"]
    for again in (pickle.loads(pickle.dumps(trace)), copy.deepcopy(trace), older):
        assert again.findings().equals(found)


def test_a_rule_is_found_by_being_there(drop_in):
    drop_in(RULE)
    trace = recording()
    (row,) = trace.findings().query("kind == 'counted'").itertuples()
    assert row.message == str(len(trace.launches))
    assert trace.info.notes == recording().info.notes


@pytest.mark.parametrize(
    "source",
    [RULE + "    1 / 0", "import a_missing_module", RULE.replace('fix=""', 'fix="", line="ten"')],
    ids=["raises", "does not import", "gives a bad value"],
)
def test_a_broken_rule_costs_only_its_own_findings(drop_in, internal_errors, tmp_path, source):
    expected = recording().findings()
    drop_in(source)
    trace = recording()
    assert trace.findings().equals(expected)
    assert "the rule dropped_in" in trace.info.notes[-1]
    assert trace.info.notes[-1] in trace.summary()["notes"]
    (report,) = internal_errors()
    assert "Traceback" in report
    # The fault is this analysis's, not the recording's.
    trace.save(tmp_path / "saved.cudaviz")
    assert cudaviz.load(tmp_path / "saved.cudaviz").info.notes == recording().info.notes


def report_of(trace, path, **options):
    trace.to_html(path, **options)
    return path.read_text()


@pytest.mark.parametrize(
    "view",
    [
        lambda trace, _: summary_text(analysis_of(trace)),
        lambda trace, _: json.loads(summary_json(analysis_of(trace), []))["notes"],
        lambda trace, _: str(cudaviz.diff(trace, trace)),
        lambda trace, _: trace.show()._still["text/html"],
        lambda trace, _: inflated(encode_trace(analysis_of(trace))).decode("latin-1"),
        lambda trace, path: report_of(trace, path),
        lambda trace, path: report_of(trace, path, source=False),
    ],
    ids=["text", "json", "diff", "widget", "viewer", "report", "report without source"],
)
def test_each_view_says_that_a_rule_failed(drop_in, internal_errors, tmp_path, view):
    drop_in(RULE + "    1 / 0")
    shown = " ".join(view(recording(), tmp_path / "report.html").split())
    assert "cudaviz failed while running the rule dropped_in (ZeroDivisionError)" in shown
    assert len(internal_errors()) == 1


@pytest.mark.parametrize(
    ("rule", "no_leaks", "no_warnings"),
    [(leak, "unmeasured", "unmeasured"), (hidden_sync, "kept", "unmeasured")],
)
def test_a_budget_is_not_kept_by_a_rule_that_failed(
    monkeypatch, internal_errors, rule, no_leaks, no_warnings
):
    def statuses():
        limits = {"no_leaks": 0, "no_warnings": 0}
        return [each.status for each in check(analysis_of(recording("time_batched")), limits)]

    assert statuses() == ["kept", "kept"]
    monkeypatch.setattr(rule, "find", lambda analysis: 1 / 0)
    assert statuses() == [no_leaks, no_warnings]
    assert len(internal_errors()) == 1


def test_a_cost_is_still_told_if_the_rule_that_comes_first_fails(monkeypatch, internal_errors):
    assert "waiting_for_kernel" not in set(recording().findings()["kind"])
    monkeypatch.setattr(hidden_sync, "find", lambda analysis: 1 / 0)
    assert "waiting_for_kernel" in set(recording().findings()["kind"])
    assert len(internal_errors()) == 1
