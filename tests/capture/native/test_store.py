"""The native store, held equal to live/store.py on recordings from real GPUs."""

import io
import random

import msgspec
import numpy as np
import pandas as pd
import pytest
from support.paths import DATA

import cudaviz
from cudaviz.capture import _native
from cudaviz.capture.core.native_rows import tables_of
from cudaviz.formats import container
from cudaviz.live.store import fold
from cudaviz.trace.columns import ints
from cudaviz.trace.info import Dropped, TraceInfo
from cudaviz.trace.intervals import time_span
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables, concat

RECORDINGS = sorted(path.relative_to(DATA) for path in (DATA / "gpu").rglob("*.cudaviz"))
PARTS, MOST_ROWS = 5, 30_000


def as_rows(tables):
    return {name: rows.to_pylist() for name, rows in tables.filled.items()}


def in_parts(tables):
    """The lasting frames, and the others in the order in which their rows ended."""
    lasting = {name: rows for name, rows in tables.filled.items() if not FRAMES[name].bounded}
    ends = {
        name: np.max([ints(rows, column) for column in FRAMES[name].times], axis=0)
        for name, rows in tables.filled.items()
        if FRAMES[name].bounded
    }
    if "allocator" in ends:
        ends["allocator"] = np.maximum.accumulate(ends["allocator"])
    edges = np.quantile(np.concatenate([*ends.values()]), np.linspace(0, 1, PARTS + 1)[1:-1])
    parts = [
        {n: tables.stored(n).filter(np.searchsorted(edges, at) == part) for n, at in ends.items()}
        for part in range(PARTS)
    ]
    return Tables(lasting, tables.info), [each for each in map(Tables, parts) if each.filled]


def live_blocks(tables):
    rows = tables["baseline"].query("level == 'block'").astype("string").fillna("")
    return rows.sort_values([*rows.columns]).reset_index(drop=True)


def reserved(tables):
    """Python joins the mappings that lie end to end."""
    segments = tables["baseline"].query("level == 'segment'")
    return segments.groupby("pool", observed=True).bytes.sum().to_dict()


def assert_same_folds(tables):
    lasting, parts = in_parts(tables)
    process = tables.stored("processes")["id"][0].as_py()
    native, dropped = _native.Store(process, tables.info.start_ns, 2**40), Dropped()
    native.add(as_rows(lasting))
    for part in parts:
        native.add(as_rows(part))
        native.pack()
    while len(parts) > 1:

        def starting_before(time_ns):
            firsts = (time_span(part.replace(ranges=[]))[0] for part in parts)
            return [p for p, at in zip(parts, firsts, strict=True) if (at or time_ns) < time_ns]

        lasting, dropped = fold(lasting, dropped, parts.pop(0), starting_before)
        native.drop_oldest()
        kept = tables_of(native.copy())
        assert native.dropped() == msgspec.structs.asdict(dropped)
        pd.testing.assert_frame_equal(live_blocks(kept), live_blocks(lasting))
        assert reserved(kept) == reserved(lasting)
        figures = ["duration_ns", "host_ns"]
        ours, theirs = (
            each["dropped_time"]
            .astype({"part": "string"})
            .groupby(["part", "stack_id"], dropna=False)[figures]
            .sum()
            for each in (kept, lasting)
        )
        pd.testing.assert_frame_equal(ours, theirs)
        peaks = ["peak_used_bytes", "peak_reserved_bytes", "peak_unfollowed_bytes"]
        assert [*kept["dropped_peaks"][peaks].sum()] == [*lasting["dropped_peaks"][peaks].sum()]


def is_of_one_recorder(tables):
    processes, info = tables.stored("processes"), tables.info
    is_whole = not info.dropped.events and not info.is_unknown("gpu_activity")
    is_native = processes.num_rows == 1 and processes["id"] == processes["pid"]
    is_short = sum(rows.num_rows for rows in tables.filled.values()) < MOST_ROWS
    return is_whole and is_native and is_short and {"pools", "samples"} <= tables.filled.keys()


@pytest.mark.slow
@pytest.mark.parametrize("step", [pytest.param(1, id="all"), pytest.param(17, id="some")])
def test_recordings_fold_alike(step):
    recordings = {path: cudaviz.load(DATA / path)._tables for path in RECORDINGS[::step]}
    fitting = {path: tables for path, tables in recordings.items() if is_of_one_recorder(tables)}
    assert len(fitting) > 100 // step
    for path, tables in fitting.items():
        print(path)
        assert_same_folds(tables)


@pytest.mark.parametrize("path", RECORDINGS[:: len(RECORDINGS) // 12], ids=str)
def test_every_kind_of_column_comes_back_from_memory_and_from_the_file(path):
    tables = cudaviz.load(DATA / path)._tables
    frames = {name: rows.slice(0, 2000) for name, rows in tables.filled.items()}
    tables = Tables(frames).replace(baseline=[], dropped_time=[], dropped_peaks=[])
    store = _native.Store(1, 0, 2**40)
    store.add(as_rows(tables))
    store.pack()
    back = tables_of(store.copy())
    for rows in back.filled.values():
        rows.validate(full=True)
    assert as_rows(back) == as_rows(tables)

    spool = _native.Spool()
    spool.add(as_rows(tables))
    start = container.header(sealed=True) + container.info_chunk(tables.info)
    file = io.BytesIO(start + spool.take_unwritten() + container.end_mark())
    assert as_rows(container.read(file, "the spool")) == as_rows(tables)


def test_extreme_numbers_and_odd_texts_are_kept():
    numbers = [0, None, 2**63 - 1, 1 - 2**63, 0, 0, None, -1, *random.choices(range(3), k=50)]
    names = ["", None, "é\0x", "a" * 70_000, "\udc80"]
    store = _native.Store(1, 0, 2**40)
    for _ in range(2):
        store.add({"compiles": [dict(template=each) for each in numbers]})
        store.add({"ranges": [dict(name=each) for each in names]})
        store.pack()
    back = tables_of(store.copy())
    assert back.stored("compiles")["template"].to_pylist() == 2 * numbers
    assert back.stored("ranges")["name"].to_pylist() == 2 * [*names[:-1], "?"]


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        ({"nothing": [{}]}, IndexError),
        ({"ranges": [dict(colour=1)]}, IndexError),
        ({"ranges": [dict(name=1)]}, TypeError),
        ({"ranges": [dict(id="one")]}, ValueError),
    ],
)
def test_a_row_that_does_not_fit_is_refused(rows, error):
    with pytest.raises(error):
        _native.Store(1, 0, 2**40).add(rows)


def test_streams_that_come_and_go_do_not_pile_up():
    store = _native.Store(1, 1, 200_000)
    for number in range(1, 20_000):
        stream = dict(id=number, created_ns=10 * number)
        store.add({"streams": [stream, stream | dict(destroyed_ns=10 * number + 9)]})
        wait = dict(start_ns=10 * number + 1, end_ns=10 * number + 2, stream=number)
        store.add({"syncs": [wait]})
    kept = concat([tables_of(store.copy())], TraceInfo())
    assert set(kept["syncs"].stream) <= set(kept["streams"].id)
    assert len(kept["streams"]) < 5000
