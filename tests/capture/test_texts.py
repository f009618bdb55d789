"""The whole text of the user's files and cells, which the Source view shows."""

import runpy

import pytest

import cudaviz
from cudaviz.trace.scrub import without_source

TEXT = "# café\nimport numpy as np\n\nkept = np.ones(1000)\nunused = lambda: 0\n"


def texts_after(path, then=lambda: None):
    with cudaviz.record(host=True) as recording:
        runpy.run_path(str(path))
        recording.trace  # noqa: B018
        then()
    tables = recording.trace._tables
    return {row["file"]: row["text"] for row in tables.stored("texts").to_pylist()}, tables


@pytest.mark.parametrize(
    ("first", "encoding", "newline"),
    [("", "utf-8", "\n"), ("", "utf-8-sig", "\r\n"), ("# coding: cp1252\n", "cp1252", "\r\n")],
)
def test_a_file_is_kept_as_it_was_when_it_ran(tmp_path, first, encoding, newline):
    path = tmp_path / "job.py"
    path.write_text(first + TEXT, encoding, newline=newline)
    texts, tables = texts_after(path, then=lambda: path.write_text("edited = True"))
    assert texts[str(path)] == first + TEXT
    assert not without_source(tables).stored("texts")


def test_of_a_huge_file_only_the_lines_that_ran_are_kept(tmp_path):
    path = tmp_path / "generated.py"
    path.write_text(TEXT + "# filler\n" * 50_000, "utf-8")
    texts, tables = texts_after(path)
    assert str(path) not in texts
    assert "kept = np.ones(1000)" in tables.stored("sources")["text"].to_pylist()
