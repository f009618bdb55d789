"""Cached memory that serves nobody: `split_segment` and `stream_cache`. Sizes are in MiB."""

import pytest
from support.diagnoses import MiB, memory_findings
from support.events import Events

from cudaviz.analysis.findings import stream_cache


def found(events):
    rows = memory_findings(events.trace).itertuples()
    return [(row.kind, row.severity, row.line, row.bytes / MiB) for row in rows]


@pytest.mark.parametrize(
    ("segment", "pin", "expected"),
    [
        (512, 1, [("split_segment", "warning", 4, 511)]),
        (64, 1, [("split_segment", "info", 4, 63)]),
        (16, 1, []),
        (512, 256, []),
    ],
)
def test_a_small_block_in_a_large_segment(segment, pin, expected):
    assert found(Events().cache(0, segment).add("alloc", 0, pin, line=4)) == expected


def test_a_split_segment_that_is_still_put_to_use_is_no_warning():
    events = Events().cache(0, 512).add("alloc", 0, 1, line=4)
    events.add("alloc", 1, 400).add("free_completed", 1, 400)
    assert found(events) == [("split_segment", "info", 4, 511)]


def test_a_split_segment_is_weighed_against_its_own_device():
    events = Events().cache(0, 512).add("alloc", 0, 1, line=4).grow(0, 8_000, device=1)
    assert found(events) == [("split_segment", "warning", 4, 511)]
    assert found(events.grow(1_000, 8_000)) == [("split_segment", "info", 4, 511)]


def test_a_gap_is_not_trusted_beside_blocks_of_unknown_address():
    events = Events().cache(0, 512).add("alloc", 0, 1)
    events.frames["baseline"] = [dict(level="block", pool="cupy", device=0, process=0, bytes=MiB)]
    assert found(events) == []


def one_stream_after_another(count, size=128):
    events = Events()
    for stream in range(count):
        events.cache(1000 * stream, size, line=5, stream=stream)
    return events


@pytest.mark.parametrize("batch", [2, 5, 2**18])
def test_a_cache_for_each_finished_stream(batch, monkeypatch):
    monkeypatch.setattr(stream_cache, "_BATCH", batch)
    assert found(one_stream_after_another(4)) == [("stream_cache", "warning", 5, 384)]


def test_small_caches_are_not_reported():
    assert found(one_stream_after_another(4, size=8)) == []


def test_streams_that_go_on_working_need_their_caches():
    events = one_stream_after_another(4)
    for stream in range(4):
        events.add("alloc", 1000 * stream, 128, stream=stream)
    assert found(events) == [("stream_cache", "info", 5, 384)]


def test_arrays_that_are_live_together_need_their_memory():
    events = Events()
    for stream in range(3):
        events.grow(1000 * stream, 128, stream=stream)
    for stream in range(3):
        events.add("free_completed", 1000 * stream, 128, stream=stream)
    assert found(events) == []
    assert found(events.cache(5000, 64, line=5, stream=9)) == [("stream_cache", "info", 5, 64)]


def test_another_devices_cache_could_not_have_served():
    assert found(Events().cache(0, 512, stream=1).cache(0, 512, stream=2, device=1)) == []
