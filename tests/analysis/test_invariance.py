"""Over every recording in the repository, findings rest on facts and not on the user's words."""

import html
import re

import pytest
from support.paths import ALL_RECORDINGS, DATA, PYTORCH
from support.processes import command

import cudaviz
from cudaviz.trace.scrub import without_folders, without_source

pytestmark = pytest.mark.slow

RECORDINGS = [*ALL_RECORDINGS, *sorted([*PYTORCH.glob("*.pickle*"), *PYTORCH.glob("*.json.gz")])]


def verdicts(trace):
    found = trace.findings()
    return sorted(
        found[["kind", "severity", "line", "saves_bytes"]].astype(str).to_numpy().tolist()
    )


def renamed(tables, new_name):
    """With other names for the user's functions, and for every word of the source."""
    names = {}

    def other(name):
        return names.setdefault(name, new_name % len(names))

    stacks = tables.stored("stacks").to_pylist()
    for row in stacks:
        if row["id"] == row["site"] and row["function"].isidentifier():
            row["function"] = other(row["function"])
    sources = [
        row | {"text": re.sub(r"\b[^\W\d]\w*", lambda word: other(word[0]), row["text"])}
        for row in tables.stored("sources").to_pylist()
    ]
    return cudaviz.Trace(tables.replace(stacks=stacks, sources=sources))


@pytest.fixture(scope="module", params=RECORDINGS, ids=lambda path: path.name)
def trace(request):
    return cudaviz.load(request.param)


@pytest.fixture(scope="module")
def scrubbed(trace):
    return cudaviz.Trace(without_source(without_folders(trace._tables)))


def test_scrubbing_changes_no_finding(trace, scrubbed, tmp_path):
    scrubbed.save(tmp_path / "scrubbed.cudaviz")
    assert verdicts(scrubbed) == verdicts(trace)
    assert verdicts(cudaviz.load(tmp_path / "scrubbed.cudaviz")) == verdicts(trace)


def test_scrubbed_findings_quote_no_source(trace, scrubbed):
    said = "\n".join(scrubbed.findings()[["message", "fix"]].astype(str).to_numpy().flat)
    code = [text.partition("#")[0].strip() for text in trace._tables["sources"]["text"]]
    # Advice may happen to name a library's call that is a whole line of the program.
    assert [text for text in code if re.search(r" \S", text) and text in said] == []


@pytest.mark.parametrize("new_name", ["build_%d", "warm_up_and_compile_%d"])
def test_renaming_every_function_and_variable_changes_no_finding(trace, new_name):
    assert verdicts(renamed(trace._tables, new_name)) == verdicts(trace)


def test_a_report_without_source_still_has_the_leak_of_a_rerun_cell(tmp_path):
    recording = DATA / "gpu" / "memory_rerun_appended.cudaviz"
    command("report", "--no-source", recording, "-o", tmp_path / "report.html")
    page = html.unescape((tmp_path / "report.html").read_text())
    assert "128 MiB in 4 blocks is still live after 4 runs of its cell" in page
    assert "kept.append" not in page
