import json
from collections import Counter

import pytest
from support.files import EPOCH_NS, assert_same_frames, load_bytes, random_tables
from support.paths import PYTORCH

import cudaviz
from cudaviz import TraceFormatError
from cudaviz.trace.pools import with_pools
from cudaviz.trace.tables import Tables


def exported(trace, folder):
    trace.to_perfetto(folder / "out.json")
    return json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize("seed", range(6))
def test_load_reads_every_frame_back(tmp_path, seed):
    tables = with_pools(random_tables(seed))
    exported(cudaviz.Trace(tables), tmp_path)
    loaded = cudaviz.load(tmp_path / "out.json")
    assert loaded.info == tables.info
    assert_same_frames(loaded._tables, tables)


def test_an_empty_trace_reads_back(tmp_path):
    assert exported(cudaviz.Trace(Tables()), tmp_path)["traceEvents"] == []
    assert cudaviz.load(tmp_path / "out.json").launches.empty


def test_streams_flows_and_counters(tmp_path):
    trace = cudaviz.load(PYTORCH / "profile.json.gz")
    document = exported(trace, tmp_path)
    events = document["traceEvents"]
    lanes = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    kernels = [event for event in events if event.get("cat") == "kernel"]
    assert {lanes[e["pid"], e["tid"]].split(",")[0] for e in kernels} == {"stream 7"}
    starts = [document["baseTimeNanoseconds"] + round(event["ts"] * 1000) for event in kernels]
    assert starts == list(trace.launches["start_ns"])

    slices = {(e["pid"], e["tid"], e["ts"]) for e in events if e["ph"] == "X"}
    flows = [event for event in events if event["ph"] in "sf"]
    assert all((e["pid"], e["tid"], e["ts"]) in slices for e in flows)
    assert Counter(Counter(e["id"] for e in flows).values()) == {2: 238 + 55}

    used = [e["args"]["bytes"] for e in events if e["ph"] == "C" and e["name"] == "torch used"]
    summary = trace.summary()
    assert (max(used), used[-1]) == (summary["peak_used_bytes"], summary["final_used_bytes"])
    assert_same_frames(cudaviz.load(tmp_path / "out.json")._tables, trace._tables)


def test_work_that_overlaps_in_a_stream_gets_a_second_track(tmp_path):
    spans = [(0, 10), (5, 15), (10, 20)]
    launches = [dict(stream=1, start_ns=EPOCH_NS + a, end_ns=EPOCH_NS + b) for a, b in spans]
    events = exported(cudaviz.Trace(Tables({"launches": launches})), tmp_path)["traceEvents"]
    first, second, third = (event["tid"] for event in events if event["ph"] == "X")
    assert first == third != second


def test_an_edited_or_newer_export_is_refused(tmp_path):
    document = exported(cudaviz.Trace(Tables({"launches": [dict(generation=0)]})), tmp_path)
    for change, cause in (
        ({"traceEvents": []}, "launches has 0 rows instead of 1"),
        ({"cudaviz": {"version": 2}}, "Upgrade"),
    ):
        with pytest.raises(TraceFormatError, match=cause):
            load_bytes(tmp_path, json.dumps(document | change).encode())
