"""What a trace says of its allocators survives loading and merging, and reaches the views."""

import pytest
from support import samples
from support.files import rows
from support.paths import DATA, PYTORCH
from support.sketch import MiB, Sketch

from cudaviz import Trace, load
from cudaviz.analysis.analysis import Analysis
from cudaviz.formats import reader
from cudaviz.trace.merging import merge_tables
from cudaviz.trace.pools import with_pools
from cudaviz.views.html.static_summary import static_text
from cudaviz.views.text.summary import summary_text


@pytest.mark.parametrize("name", ["training.pickle", "profile.json.gz"])
def test_pytorchs_readers_describe_their_own_pools(name, monkeypatch):
    monkeypatch.setattr(reader, "with_pools", lambda tables: tables)
    pools = reader.read_trace(PYTORCH / name)["pools"]
    assert rows(pools, "name", "library", "splits_segments") == [("torch", "torch", True)]


def test_an_older_file_gets_only_the_pools_that_have_rows():
    tables = Sketch().alloc(1, 0, 1, pool="numpy").alloc(1, 1, 1, pool="pinned").tables()
    tables = tables.replace(allocator=tables.stored("allocator").slice(1))
    assert rows(with_pools(tables)["pools"], "name", "library") == [("pinned", "cupy")]


def test_a_merge_keeps_each_process_pools_also_where_a_part_describes_none():
    plain = Sketch().alloc(1, 0, MiB).tables()
    merged = Trace(merge_tables([plain, samples.unknown_pools(), samples.unknown_pools()]))
    described = rows(merged.pools, "process", "name", "library")
    assert {(0, "cupy", "cupy"), (1, "heap", "acme"), (2, "heap", "acme")} <= set(described)
    assert len(described) == 11
    assert merged.summary()["peak_host_bytes"] == 16 * MiB


def test_the_views_name_the_library_of_the_hosts_arrays():
    tables = samples.unknown_pools()
    assert "peak 2 MiB on the GPU, peak 8 MiB in acme" in static_text(Analysis(tables))
    assert "acme (host) memory" in summary_text(Analysis(tables))
    lines = {line.name: max(line.y) // MiB for line in Trace(tables).figure("memory").data}
    assert lines == {"used": 2, "pinned": 4, "acme (host)": 8}


def test_a_recording_from_a_gpu_describes_every_pool_that_was_followed():
    pools = load(DATA / "gpu" / "version_1_with_pools.cudaviz").pools.set_index("name")
    assert pools["library"].to_dict() == {
        "driver": "cuda",
        **dict.fromkeys(["cupy", "async", "unpooled", "custom", "pinned"], "cupy"),
    }
    assert (pools.loc["cupy", "draws_on"], pools.loc["pinned", "memory"]) == ("driver", "pinned")
