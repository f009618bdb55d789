"""The findings for real PyTorch snapshots."""

from pathlib import Path

import pytest
from formats.samples import public
from memory.diagnoses import MiB, memory_findings, memory_warnings

import cudaviz

DATA = Path(__file__).parents[1] / "data" / "pytorch"


def test_training_leaves_only_a_workspace():
    assert memory_findings(cudaviz.load(DATA / "training.pickle")).empty


def test_kept_logits_are_a_leak_and_the_workspace_of_their_line_is_not():
    (row,) = memory_warnings(cudaviz.load(DATA / "leak.pickle"))
    assert (row.kind, Path(row.file).name, row.line) == ("leak", "record_torch.py", 19)
    assert (row.occurrences, row.bytes) == (5, 5 * 81_920_000)


def test_fragmentation():
    (row,) = memory_warnings(cudaviz.load(DATA / "fragmented_oom.pickle"))
    assert (row.kind, row.line, row.bytes) == ("oom_fragmentation", 33, 512 * MiB)
    for words in ("1 GiB more is free", "largest free piece is 128 MiB", "2 GiB segment"):
        assert words in row.message


@pytest.mark.parametrize("name", ["2023-history", "2025-from-start", "2026-mid-run"])
def test_other_peoples_training_gets_no_warning(name):
    path, _ = public(f"snapshot-{name}.pickle.gz")
    assert memory_warnings(cudaviz.load(path)) == []
