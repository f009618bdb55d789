"""The findings for real PyTorch snapshots."""

import gzip
import io
import pickle
from pathlib import Path

import pytest
from support.diagnoses import MiB, memory_findings, memory_warnings
from support.files import load_pickled, public
from support.paths import DATA

import cudaviz

RECORDINGS = DATA / "pytorch"


class PlainData(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"{module}.{name}")


def test_training_leaves_only_a_workspace():
    assert memory_findings(cudaviz.load(RECORDINGS / "training.pickle")).empty


def test_kept_logits_are_a_leak_and_the_workspace_of_their_line_is_not():
    (row,) = memory_warnings(cudaviz.load(RECORDINGS / "leak.pickle"))
    assert (row.kind, Path(row.file).name, row.line) == ("leak", "record_torch.py", 19)
    assert (row.occurrences, row.bytes) == (5, 5 * 81_920_000)


def test_fragmentation():
    (row,) = memory_warnings(cudaviz.load(RECORDINGS / "fragmented_oom.pickle"))
    assert (row.kind, row.line, row.bytes) == ("oom_fragmentation", 33, 512 * MiB)
    for words in ("1 GiB more is free", "largest free piece is 128 MiB", "2 GiB segment"):
        assert words in row.message


@pytest.mark.parametrize("name", ["2023-history", "2025-from-start", "2026-mid-run"])
def test_other_peoples_training_gets_no_warning(name):
    path, _ = public(f"snapshot-{name}.pickle.gz")
    assert memory_warnings(cudaviz.load(path)) == []


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5])
@pytest.mark.parametrize("name", ["2025-from-start", "2026-mid-run"])
def test_a_history_that_wrapped_inside_an_optimisers_step_gets_no_warning(tmp_path, name, share):
    path, _ = public(f"snapshot-{name}.pickle.gz")
    snapshot = PlainData(io.BytesIO(gzip.decompress(path.read_bytes()))).load()
    history = snapshot["device_traces"][0]
    del history[: -int(len(history) * share)]
    assert memory_warnings(load_pickled(tmp_path, snapshot)) == []


def one_block_in_a_segment(history, **keys):
    blocks = [dict(size=MiB, state="active_allocated"), dict(size=999 * MiB, state="inactive")]
    segment = dict(address=0, total_size=1000 * MiB, stream=0, blocks=blocks, **keys)
    return dict(segments=[segment], device_traces=[history])


@pytest.mark.parametrize("expandable", [False, True])
def test_an_expandable_segment_is_never_stuck(tmp_path, expandable):
    refused = dict(action="oom", size=1010 * MiB, device_free=20 * MiB)
    trace = load_pickled(tmp_path, one_block_in_a_segment([refused], is_expandable=expandable))
    found = trace.findings().set_index("kind")
    assert ("split_segment" in found.index) != expandable
    assert ("expandable_segments:True" in found.loc["oom_fragmentation", "fix"]) != expandable


def test_a_request_that_an_empty_pool_could_not_meet_is_too_large(tmp_path):
    refused = dict(action="oom", size=100_000 * MiB, device_free=9_000 * MiB)
    (row,) = memory_warnings(load_pickled(tmp_path, one_block_in_a_segment([refused])))
    assert row.kind == "oom_too_large"
    assert "10 times what the GPU could give if this pool were empty" in row.message
