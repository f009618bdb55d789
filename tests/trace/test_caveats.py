"""Every view says the same things about a trace, each once."""

import html
import re

import pytest
from support.messages import header
from support.samples import churn
from support.sketch import MS, MiB, Sketch

import cudaviz
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.findings import leak
from cudaviz.live.store import Store
from cudaviz.trace.caveats import caveats, sentences
from cudaviz.trace.info import Dropped, TraceInfo
from cudaviz.trace.merging import merge_tables
from cudaviz.views.figures import figure
from cudaviz.views.html.static_summary import static_html, static_text
from cudaviz.views.text.summary import summary_text
from cudaviz.views.viewer.messages import encode_trace

# As the first release saved them.
SAVED_NOTES = (
    "The oldest 1,200 events went, to stay within 244 MiB. "
    "Live blocks, peaks, totals and failures are exact.",
    "This recording is incomplete: its process was still running, or died before closing the file.",
)


def plotly_text(view):
    def text(analysis):
        notes = " ".join(note.text for note in figure(analysis, view).layout.annotations)
        return html.unescape(notes.replace("<br>", " "))

    return text


VIEWS = dict(
    text=summary_text,
    static_text=static_text,
    static_html=lambda analysis: html.unescape(static_html(analysis)),
    viewer=lambda analysis: " ".join(
        caveat["sentence"] for caveat in header(encode_trace(analysis))["info"]["caveats"]
    ),
    diff=lambda analysis: str(cudaviz.diff(*[cudaviz.Trace(analysis)] * 2)),
)
FIGURES = {view: plotly_text(view) for view in ("memory", "streams", "assertions")}


def kinds(info):
    return [caveat.kind for caveat in caveats(info)]


def saved_and_troubled(**info):
    notes = (*SAVED_NOTES, *(f"Remark {number} is long. " * 4 + "So." for number in range(8)))
    facts = dict(complete=False, lost_events=3, dropped=Dropped(events=1200), notes=notes)
    return Sketch().alloc(1, 0, MiB).tables(lacks={"gpu_activity": "No CUPTI."}, **facts | info)


@pytest.mark.parametrize("view", VIEWS | FIGURES)
def test_each_view_says_each_thing_once(view):
    tables = saved_and_troubled()
    assert kinds(tables.info) == ["incomplete", "lost", "dropped", "lacks", *["note"] * 8]
    shown = re.sub(r"\s+", " ", (VIEWS | FIGURES)[view](Analysis(tables)))
    assert {shown.count(sentence) for sentence in sentences(tables.info)} == {1}
    assert (shown.count("incomplete"), shown.count("oldest")) == (1, 1)


@pytest.mark.parametrize("view", VIEWS)
def test_a_rule_that_failed_shows(view, monkeypatch, internal_errors):
    monkeypatch.setattr(leak, "find", lambda analysis: 1 / 0)
    shown = re.sub(r"\s+", " ", VIEWS[view](Analysis(Sketch().alloc(1, 0, MiB).tables())))
    assert "cudaviz failed while running the rule leak" in shown and "No findings." not in shown
    assert internal_errors()


def test_a_merge_adds_up_what_was_dropped_and_names_what_is_incomplete():
    whole = saved_and_troubled(rank=1, complete=True, notes=SAVED_NOTES[:1])
    said = dict(caveats(merge_tables([saved_and_troubled(rank=0), whole]).info))
    assert said["incomplete"] == f"rank 0: {SAVED_NOTES[1]}"
    assert said["dropped"].startswith("The oldest 2,400 events went")


def test_a_store_still_notes_what_it_dropped():
    sketch, store = Sketch(), Store(TraceInfo(), 20_000)
    for step in range(40):
        store.add(churn(sketch, 50, step * MS).batch())
    info = store.snapshot().info
    assert info.notes[0].startswith(f"The oldest {info.dropped.events:,} events went")
    assert kinds(info) == ["dropped"]


def test_words_in_a_note_hide_no_fact():
    notes = ("The oldest worker lost an incomplete task, which was dropped.",)
    info = TraceInfo(complete=False, lost_events=1, dropped=Dropped(events=1), notes=notes)
    assert kinds(info) == ["incomplete", "lost", "dropped", "note"]


def test_host_arrays_are_missed_only_where_there_is_nothing_else():
    lacks = dict(host_memory="No arrays.", gpu_activity="No GPU.")
    assert sentences(TraceInfo(lacks=lacks)) == ["No GPU."]
    lacks["device_memory"] = "No GPU."
    assert sentences(TraceInfo(lacks=lacks)) == ["No arrays.", "No GPU."]
