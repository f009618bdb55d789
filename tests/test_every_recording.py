"""Every recording gives all its results, and a verdict's figures add up.

This needs only pytest and cudaviz's own dependencies, so that it can run on their oldest versions.
"""

import json
import logging
import re
from pathlib import Path

import pandas as pd
import pytest

import cudaviz
from cudaviz.analysis import oom_verdict
from cudaviz.analysis.findings import failed_rules
from cudaviz.analysis.kernels import fault_verdict
from cudaviz.frontends.cli import main

CHECKOUT = Path(__file__).parents[1]
FILES = sorted(
    path
    for folder in ("tests/data/gpu", "tests/data/pytorch", "notebooks/recordings", "cudaviz/data")
    for pattern in ("*.cudaviz", "*.pickle", "profile*.json.gz")
    for path in (CHECKOUT / folder).glob(pattern)
)
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
SIZE = rf"([\d,.]+) ({'|'.join(UNITS)})\b"
MAGIC = r"%%?(cudaviz|load_ext)"
BESIDE_THE_COMMAND = r"`cudaviz\s+run\s+(--\w+)`\s+or\s+`%cudaviz\s+on\s+\1`"

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::FutureWarning")]


def sizes(pattern, text):
    found = re.findall(pattern.format(size=SIZE), text, re.MULTILINE)
    return [float(number.replace(",", "")) * UNITS[unit] for number, unit in found]


def check_verdict(analysis, failure):
    text = oom_verdict.verdict(analysis, failure)
    listed = sum(sizes(r"^ {{4,}}{size}", text))
    elsewhere = sum(sizes(r"{size} of it in other pools", text))
    # Each figure has three digits.
    assert listed - elsewhere == pytest.approx(failure.used, abs=listed / 100), text


def test_the_recordings_are_found():
    assert len(FILES) > 100


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_recording_gives_all_its_results(path, tmp_path, capsys, caplog):
    trace = cudaviz.load(path)
    analysis = trace._tables

    findings = trace.findings()
    assert failed_rules(analysis) == []
    manual = (CHECKOUT / "docs/findings.md").read_text()
    assert [kind for kind in findings["kind"] if f"| [`{kind}`]" not in manual] == []
    assert not (findings["message"] + findings["fix"]).str.contains(r"<NA>|\bnan\b").any()
    assert findings["kind"].astype(str).str.startswith("oom_").any() == bool(len(trace.ooms))
    for failure in analysis.failed_requests:
        check_verdict(analysis, failure)
    assert bool(fault_verdict.verdict(analysis)) == bool(len(trace.faults))

    json.dumps(trace.summary(), allow_nan=False)
    for table in (
        "memory_timeline",
        "live_blocks",
        "by_kernel",
        "by_kernel_line",
        "by_line",
        "by_function",
        "by_stream",
    ):
        assert isinstance(getattr(trace, table)(), pd.DataFrame)
    assert trace.time_account()["duration_ns"].sum() == (trace.summary()["duration_ns"] or 0)
    for view in ("memory", "streams", "assertions"):
        assert json.loads(trace.figure(view).to_json())["layout"]
    for source in (True, False):
        trace.to_html(tmp_path / "report.html", source=source)
        assert "</html>" in (tmp_path / "report.html").read_text()

    assert main(["summary", str(path)]) == 0
    text = " ".join([capsys.readouterr().out, *findings["fix"]])
    assert not re.search(MAGIC, re.sub(BESIDE_THE_COMMAND, "", text))
    assert [row.getMessage() for row in caplog.records if row.levelno >= logging.WARNING] == []
