"""The findings for recordings of tests/gpu that were made on a real GPU."""

import pytest
from support.diagnoses import DIAGNOSES, HEALTHY, WHOLE_CARD, MiB, check_diagnosis, memory_warnings
from support.paths import DATA

import cudaviz
from cudaviz.analysis.oom_verdict import verdict


def recording(name):
    return cudaviz.load(DATA / "gpu" / f"memory_{name}.cudaviz")


@pytest.mark.parametrize("name", DIAGNOSES | WHOLE_CARD)
def test_diagnosis(name):
    check_diagnosis(recording(name), (DIAGNOSES | WHOLE_CARD)[name])


@pytest.mark.parametrize("name", [*HEALTHY, "rerun_rebound"])
def test_healthy(name):
    assert memory_warnings(recording(name)) == []


@pytest.mark.parametrize("name", ["rerun_appended", "rerun_shown"])
def test_reruns_of_a_cell(name):
    (row,) = memory_warnings(recording(name))
    assert (row.kind, row.line, row.bytes) == ("leak", 1, 128 * MiB)
    assert "4 runs of its cell" in row.message


def test_fragmentation_that_is_older_than_the_recording():
    (row,) = memory_warnings(recording("older_fragmentation"))
    assert "768 MiB segment from before the recording" in row.message


def test_merged_processes_keep_their_own_diagnoses():
    names = ("history_of_results", "fragmentation", "small_array_pins_block", "cached_blocks")
    found = memory_warnings(cudaviz.merge(map(recording, names)))
    assert [row.kind for row in found] == ["oom_fragmentation", "split_segment", "leak"]


def test_the_verdict_names_the_holders():
    text = verdict(recording("verdict")._tables)
    assert '300 MiB  tables["big"] (from In[3] line 1)' in text
    assert "128 MiB  Out[4] (output history, from In[4] line 1)" in text
