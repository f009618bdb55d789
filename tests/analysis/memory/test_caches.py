"""Cached memory that serves nobody: `split_segment` and `stream_cache`. Sizes are in MiB."""

import pytest
from support.diagnoses import MiB, memory_findings
from support.sketch import Sketch

from cudaviz.analysis.findings import stream_cache


def found(sketch):
    rows = memory_findings(sketch.trace()).itertuples()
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
    assert found(Sketch(unit=MiB).cache(1, 0, segment).alloc(4, 0, pin)) == expected


def test_a_split_segment_that_is_still_put_to_use_is_no_warning():
    sketch = Sketch(unit=MiB).cache(1, 0, 512).alloc(4, 0, 1)
    sketch.alloc(1, 1, 400).free(1, 1, 400)
    assert found(sketch) == [("split_segment", "info", 4, 511)]


def test_a_split_segment_is_weighed_against_its_own_device():
    sketch = Sketch(unit=MiB).cache(1, 0, 512).alloc(4, 0, 1).grow(1, 0, 8_000, device=1)
    assert found(sketch) == [("split_segment", "warning", 4, 511)]
    assert found(sketch.grow(1, 1_000, 8_000)) == [("split_segment", "info", 4, 511)]


def test_a_gap_is_not_trusted_beside_blocks_of_unknown_address():
    sketch = Sketch(unit=MiB).cache(1, 0, 512).alloc(1, 0, 1)
    sketch.older(None, 1)
    assert found(sketch) == []


def one_stream_after_another(count, size=128):
    sketch = Sketch(unit=MiB)
    for stream in range(count):
        sketch.cache(5, 1000 * stream, size, stream=stream)
    return sketch


@pytest.mark.parametrize("batch", [2, 5, 2**18])
def test_a_cache_for_each_finished_stream(batch, monkeypatch):
    monkeypatch.setattr(stream_cache, "_BATCH", batch)
    assert found(one_stream_after_another(4)) == [("stream_cache", "warning", 5, 384)]


def test_small_caches_are_not_reported():
    assert found(one_stream_after_another(4, size=8)) == []


def test_streams_that_go_on_working_need_their_caches():
    sketch = one_stream_after_another(4)
    for stream in range(4):
        sketch.alloc(1, 1000 * stream, 128, stream=stream)
    assert found(sketch) == [("stream_cache", "info", 5, 384)]


def test_arrays_that_are_live_together_need_their_memory():
    sketch = Sketch(unit=MiB)
    for stream in range(3):
        sketch.grow(1, 1000 * stream, 128, stream=stream)
    for stream in range(3):
        sketch.free(1, 1000 * stream, 128, stream=stream)
    assert found(sketch) == []
    assert found(sketch.cache(5, 5000, 64, stream=9)) == [("stream_cache", "info", 5, 64)]


def test_another_devices_cache_could_not_have_served():
    assert (
        found(Sketch(unit=MiB).cache(1, 0, 512, stream=1).cache(1, 0, 512, stream=2, device=1))
        == []
    )
