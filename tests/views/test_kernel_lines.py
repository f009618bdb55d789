"""Kernels' figures and sampled lines: as text, as static HTML, and as the viewer is sent them."""

import re

from support import samples
from support.messages import header
from support.sampled_kernels import ADD, H100, HOT_LINE, STRIDED, sampled_kernels

from cudaviz.analysis.analysis import Analysis
from cudaviz.trace.scrub import without_source
from cudaviz.views.html.report import render_report
from cudaviz.views.html.static_summary import static_html, static_text
from cudaviz.views.text.summary import summary_text
from cudaviz.views.viewer.messages import encode_trace


def sent(tables):
    return header(encode_trace(Analysis(tables)))


def test_the_text_lists_the_costliest_lines_of_the_users_kernels(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    expected = f"""Costliest kernel lines
  72 ms  90%  of strided, line 14: waiting for memory
              | {" ".join(HOT_LINE.split())}
   8 ms  10%  of strided, line 15: computing
              | out[i] = total;
   3 ms  75%  of squared, generated code: waiting for memory
   1 ms  25%  of squared, line 1 of its operation: computing
              | z = SQUARE(y)"""
    analysis = Analysis(sampled_kernels())
    assert expected in summary_text(analysis)
    assert expected in static_text(analysis)


def test_a_kernels_source_stays_text_in_the_static_page():
    page = static_html(Analysis(sampled_kernels()))
    assert "<b>90% of strided</b>, line 14, 72 ms, waiting for memory: <code>total +=" in page
    assert "&lt;img src=x" in page
    assert "<img src=x" not in page


def test_a_report_without_source_keeps_the_numbers_and_no_text():
    page = render_report(Analysis(sampled_kernels()), source=False)
    static = re.search("<noscript>(.*?)</noscript>", page, re.DOTALL)[1]
    assert "line 14, 72 ms, waiting for memory</li>" in static
    assert "total +=" not in static
    (code,) = sent(without_source(sampled_kernels()))["listings"][0]["parts"]
    assert [(line["number"], line["source"]) for line in code["lines"]] == [(14, None), (15, None)]


def test_the_viewer_gets_each_listing_whole_and_the_costliest_first():
    strided, library, squared = sent(sampled_kernels())["listings"]
    assert [line["source"] for line in strided["parts"][0]["lines"]] == STRIDED
    assert [line["share"] for line in strided["parts"][0]["lines"][12:]] == [0, 0.9, 0.1, 0]
    assert (library["kernel"], library["parts"], library["elsewhere"]["share"]) == (ADD, [], 1)
    assert [part["name"] for part in squared["parts"]] == ["preamble", "operation"]
    assert (strided["is_rough"], squared["is_rough"]) == (False, True)


def test_the_viewer_gets_known_figures_and_the_cards_count_only_if_all_share_it():
    assert sent(sampled_kernels())["kernel_figures"][0] == dict(
        kernel="strided",
        occupancy=0.25,
        occupancy_limit="registers",
        multiprocessors_used=132,
        multiprocessors=132,
        local_bytes=256,
    )
    mixed = sampled_kernels(devices=(H100, H100 | dict(name="H100 PCIe", multiprocessors=114)))
    assert "multiprocessors" not in sent(mixed)["kernel_figures"][0]


def test_an_older_trace_shows_nothing_of_either():
    tables = samples.solver()
    assert sent(tables)["kernel_figures"] == sent(tables)["listings"] == []
    assert "kernel lines" not in summary_text(Analysis(tables)) + static_html(Analysis(tables))
