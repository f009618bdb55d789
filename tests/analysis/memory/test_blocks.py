"""Lifetimes and live blocks, on written-out events with exact byte counts."""

import random

import pandas as pd
import pytest

from cudaviz import ArgumentError, Trace
from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.memory.timeline import memory_timeline
from cudaviz.trace.info import Dropped, TraceInfo
from cudaviz.trace.tables import Tables

STACKS = [dict(id=n, file="a.py", line=10 * n, function="f", site=n) for n in (1, 2)]


def trace(*events, baseline=(), pool="cupy", **info):
    rows = [
        dict(time_ns=100 + n, action=action, addr=addr, bytes=size, pool=pool, stack_id=1)
        for n, (action, addr, size) in enumerate(events)
    ]
    older = [dict(level="block", pool=pool) | row for row in baseline]
    frames = {"allocator": rows, "baseline": older, "stacks": STACKS}
    return Tables(frames, TraceInfo(**{"start_ns": 100} | info))


def lifetimes(tables, level="block"):
    return Lifetimes.of(tables, level).frame()


def rows(frame, *columns):
    return [
        tuple(None if pd.isna(value) else value for value in row)
        for row in frame[list(columns)].itertuples(index=False)
    ]


def live_after(frame, row):
    live = (frame["allocated_row"].fillna(-1) < row) & (frame["freed_row"].fillna(row) >= row)
    return frame["bytes"][live].sum()


def test_a_reused_address_gives_two_lifetimes():
    tables = trace(("alloc", 8, 512), ("free_completed", 8, 512), ("alloc", 8, 1024))
    assert rows(lifetimes(tables), "bytes", "allocated_ns", "freed_ns", "freed_row", "line") == [
        (512, 100, 101, 1, 10),
        (1024, 102, None, None, 10),
    ]


def test_older_blocks_are_marked_and_dropped_ones_are_not():
    baseline = [dict(addr=8, bytes=1), dict(addr=16, bytes=2, time_ns=60, stack_id=2)]
    tables = trace(("free_completed", 8, 1), baseline=baseline, start_ns=50)
    assert rows(lifetimes(tables), "older", "allocated_row", "freed_ns", "line") == [
        (True, None, 100, None),
        (False, None, None, 20),
    ]


def test_a_free_is_taken_out_of_a_total_and_does_not_lend_its_line():
    tables = trace(("free_completed", 8, 300), baseline=[dict(bytes=1000)])
    assert rows(lifetimes(tables), "addr", "bytes", "older", "freed_row", "line") == [
        (8, 300, True, 0, None),
        (None, 700, True, None, None),
    ]


def test_partly_unmapped_segments_are_cut():
    tables = trace(("segment_map", 0, 100), ("segment_map", 100, 100), ("segment_unmap", 0, 130))
    assert rows(lifetimes(tables, "segment"), "addr", "bytes", "freed_row") == [
        (0, 100, 2),
        (100, 30, 2),
        (130, 70, None),
    ]


@pytest.mark.parametrize("addressed", [True, False])
def test_lifetimes_add_up_to_the_timeline_after_every_row(addressed):
    chance = random.Random(4)
    live = {addr: chance.choice((1, 2, 3)) for addr in range(20)}
    baseline, events = [dict(bytes=sum(live.values()))], []
    for _ in range(300):
        addr = chance.randrange(40)
        action = "free_completed" if addr in live else "alloc"
        size = live.pop(addr) if addr in live else live.setdefault(addr, chance.choice((1, 2, 3)))
        events.append((action, addr if addressed else None, size))
    tables = trace(*events, baseline=baseline)
    frame = lifetimes(tables)
    assert [live_after(frame, row) for row in range(301)] == list(
        memory_timeline(tables)["used_bytes"]
    )
    assert frame["inferred"].any() != addressed


def test_live_blocks_at_the_peak_and_at_a_moment():
    tables = trace(("alloc", 1, 5), ("alloc", 2, 7), ("free_completed", 1, 5), ("alloc", 3, 1))
    assert list(Trace(tables).live_blocks()["bytes"]) == [7, 5]
    assert list(Trace(tables).live_blocks(102)["bytes"]) == [7]
    assert list(Trace(tables).live_blocks(103)["bytes"]) == [7, 1]
    assert Trace(tables).live_blocks(99).empty


def test_numpy_blocks_stand_in_only_where_there_are_no_device_arrays():
    host = trace(("alloc", 1, 5), ("free_completed", 1, 5), pool="numpy")
    assert rows(Trace(host).live_blocks(), "pool", "bytes") == [("numpy", 5)]
    both = host.replace(baseline=[dict(level="block", pool="cupy", addr=9, bytes=2)])
    assert rows(Trace(both).live_blocks(), "pool", "bytes") == [("cupy", 2)]


def test_an_empty_trace_has_the_same_columns():
    assert list(Trace(Tables()).live_blocks()) == list(Trace(trace(("alloc", 1, 5))).live_blocks())


def test_moments_that_cannot_be_answered_say_why():
    with pytest.raises(ArgumentError, match="were dropped"):
        Trace(trace(dropped=Dropped(events=1, until_ns=100))).live_blocks(50)
    with pytest.raises(ArgumentError, match="No times here"):
        Trace(trace(lacks={"times": "No times here."})).live_blocks(50)
    with pytest.raises(ArgumentError, match="nanoseconds"):
        Trace(trace()).live_blocks("noon")


def test_the_blocks_of_a_counter_add_up_to_it_at_every_moment():
    start, counted = 100, dict(pool="jax", inferred=True)
    changes = [300, 500, -600, 50, -320, 70]
    rows = [
        dict(counted, time_ns=start + 10 + step, bytes=abs(change))
        | dict(action="alloc" if change > 0 else "free_completed")
        for step, change in enumerate(changes)
    ]
    baseline = [dict(counted, level="block", bytes=100)]
    counter = Trace(trace().replace(allocator=rows, baseline=baseline))
    live = [counter.live_blocks(start + 10 + step) for step in range(len(changes))]
    assert [blocks.bytes.sum() for blocks in live] == [400, 900, 300, 350, 30, 100]
    assert [blocks.bytes[blocks.older].sum() for blocks in live] == [100] * 4 + [30] * 2
