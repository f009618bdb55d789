"""What the summaries say of time."""

import json

import pytest
from support.sketch import MS, Sketch

from cudaviz.views.html.static_summary import static_html, static_text
from cudaviz.views.text.summary import summary_json, summary_text

SENTENCE = "The GPU was idle for 75% of 2 s; 67% of that at train.py line 1, `x = read('<b>')`."


@pytest.fixture
def analysis(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    sketch = Sketch("x = read('<b>')\nstep(x)").work(1, 1000 * MS).compile(2, "step", 500 * MS)
    return sketch.launch(2, 500 * MS, kernel="void step<float>(float*)").trace()._tables


def test_it_opens_with_a_sentence_and_a_bar(analysis):
    assert summary_text(analysis).splitlines()[:3] == [
        SENTENCE,
        f"  [{'#' * 14}{'.' * 28}{'c' * 14}]",
        "  # kernel 25%, . host 50%, c compile 25%",
    ]
    assert static_html(analysis).startswith("<p>The GPU was idle for 75%")
    assert "<b>&#x27;" not in static_html(analysis) and SENTENCE in static_text(analysis)


def test_it_lists_the_costliest_lines_and_kernels(analysis):
    text = " ".join(summary_text(analysis).split())
    assert "Costliest lines 1 s 50% " in text and "50% host train.py line 1 x = read('<b>')" in text
    assert "Costliest kernels 500 ms 1 launch train.py line 2 step " in text


@pytest.mark.parametrize("view", [summary_text, static_text, static_html])
def test_a_remark_with_nothing_to_do_is_folded_away(analysis, view):
    text = view(analysis)
    assert "1 remark needs no fix: compile_time." in text and "first use" not in text


def test_json_has_the_account_and_every_finding(analysis):
    summary = json.loads(summary_json(analysis, []))
    assert sum(row["duration_ns"] for row in summary["time_account"]) == summary["duration_ns"]
    found = {row["kind"]: row["actionable"] for row in summary["findings"]}
    assert found == dict(host_bound=True, compile_time=False)
