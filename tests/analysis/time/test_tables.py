"""Host waits, and the tables by kernel, line, stream and device."""

import numpy as np
import pandas as pd
from hypothesis import given, settings, strategies as st
from support.sketch import MS, US, MiB, Sketch

from cudaviz import Trace
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.time.lookups import Coverage, TimeIndex
from cudaviz.analysis.time.waits import host_waits
from cudaviz.trace.tables import Tables


def test_a_wait_names_the_work_that_filled_it():
    sketch = Sketch()
    sketch.launch(1, 50 * MS, stream=12)
    sketch.launch(2, 20 * MS, stream=11)
    sketch.launch(3, 5 * US, stream=11)
    sketch.get(4, 4, stream=11)
    sketch.copy(5, 4096 * MiB, stream=11, pageable=False)
    sketch.sync(6)
    waits = host_waits(Analysis(sketch.tables()).waits)
    columns = ["kind", "frame", "row", "waited_frame", "waited_row", "line"]
    assert waits[columns].astype(object).fillna("-").to_numpy().tolist() == [
        ["copy", "copies", 0, "launches", 1, 4],
        ["stream", "syncs", 0, "-", "-", 4],
        ["device", "syncs", 1, "copies", 1, 6],
    ]


def test_rows_without_times_do_not_shift_the_others():
    timed = dict(launch_ns=0, start_ns=10, end_ns=MS, stream=1)
    syncs = [
        dict(kind="stream_wait_event", start_ns=5, end_ns=6, stream=1),
        dict(kind="stream", start_ns=20, end_ns=MS + 5, stream=1),
    ]
    waits = host_waits(
        Analysis(Tables({"launches": [dict(launch_ns=0), timed], "syncs": syncs})).waits
    )
    assert waits[["row", "waited_row"]].to_numpy().tolist() == [[1, 1]]


def test_an_event_waits_only_for_what_came_before_its_record():
    def launch(at, start, end, stream):
        return dict(launch_ns=at, start_ns=start, end_ns=end, stream=stream)

    tables = Tables(
        {
            "launches": [launch(0, 0, 9 * MS, 2), launch(1, 3 * MS, 9 * MS, 1)],
            "event_records": [dict(time_ns=2, event=7, stream=1)],
            "syncs": [dict(kind="event", event=7, start_ns=MS, end_ns=9 * MS)],
        }
    )
    assert host_waits(Analysis(tables).waits).waited_row.tolist() == [1]


def test_totals_by_kernel_and_by_line():
    sketch = Sketch({3: "  x.get()"})
    sketch.launch(1, 10 * MS, kernel="a")
    sketch.launch(2, 30 * MS, kernel="a")
    sketch.launch(2, MS, kernel="b")
    sketch.get(3, 1000)
    sketch.alloc(2, 0, 512)
    trace = Trace(sketch.tables())
    kernels = trace.by_kernel()
    figures = kernels[["kernel", "launches", "gpu_ns", "mean_ns", "max_ns", "line"]]
    assert figures.to_numpy().tolist() == [
        ["a", 2, 40 * MS, 20 * MS, 30 * MS, 2],
        ["b", 1, MS, MS, MS, 2],
    ]
    lines = trace.by_line().set_index("line")
    assert lines.index.tolist() == [2, 1, 3]
    assert lines.loc[2, ["launches", "gpu_ns", "allocated_bytes"]].tolist() == [2, 31 * MS, 512]
    assert lines.loc[3, ["source", "copies", "copy_bytes"]].tolist() == ["x.get()", 1, 1000]
    assert lines.waits.tolist() == [0, 0, 1]
    assert 40.9 * MS < lines.host_wait_ns[3] == lines.host_wait_ns.sum() < 41.1 * MS
    assert 40.9 * MS < kernels.host_wait_ns.sum() <= 41 * MS


def test_what_is_unknown_is_null():
    where = dict(file="a.py", line=1)
    copy = dict(kind="host_to_device", start_ns=0, end_ns=5, **where)
    trace = Trace(Tables({"launches": [dict(kernel="lost", **where)], "copies": [copy]}))
    (line,) = trace.by_line().itertuples()
    assert (line.launches, line.copy_ns) == (1, 5)
    assert pd.isna(line.kernel_ns) and pd.isna(line.copy_bytes)
    assert trace.by_kernel()[["gpu_ns", "host_wait_ns"]].isna().all(axis=None)


def test_an_empty_trace_has_empty_tables_with_the_same_columns():
    sketch = Sketch()
    sketch.launch(1, MS)
    for table in ("by_kernel", "by_line", "by_stream", "by_device"):
        empty, filled = (getattr(Trace(t), table)() for t in (Tables(), sketch.tables()))
        assert empty.empty and list(empty) == list(filled)
        assert not set(filled) & set(dir(pd.DataFrame))


SPANS = st.lists(
    st.tuples(st.integers(0, 1), st.integers(0, 2), st.integers(0, 60), st.integers(0, 25)),
    min_size=1,
    max_size=14,
)


@given(SPANS)
@settings(max_examples=60, deadline=None, derandomize=True)
def test_busy_idle_and_overlapped_time_match_a_count_of_ticks(spans):
    busy = np.zeros((2, 3, 100), bool)
    for device, stream, start, length in spans:
        busy[device, stream, start : start + length] = True
    rows = [dict(device=d, stream=3 * d + s, start_ns=t, end_ns=t + n) for d, s, t, n in spans]
    trace = Trace(Tables({"launches": rows[::2], "copies": rows[1::2]}))
    span = max(row["end_ns"] for row in rows) - min(row["start_ns"] for row in rows)
    crowded = busy.sum(axis=1) > 1
    for row in trace.by_stream().itertuples():
        ticks = busy[row.device, row.stream % 3]
        assert (row.busy_ns, row.idle_ns) == (ticks.sum(), span - ticks.sum())
        assert row.overlapped_ns == (ticks & crowded[row.device]).sum()
    for row in trace.by_device().itertuples():
        assert row.busy_ns == busy[row.device].any(axis=0).sum() == span - row.idle_ns
        assert row.overlapped_ns == crowded[row.device].sum()


def test_lookups_survive_a_year_of_very_many_streams():
    groups = np.arange(100_000)
    starts = groups * (365 * 86_400 * 10**9 // len(groups))
    covered = Coverage(groups, starts, starts + MS).between(groups, starts - MS, starts + 2 * MS)
    assert np.abs(covered - MS).max() < 2 * US
    assert (TimeIndex(groups, starts).last_until(groups, starts + MS) == groups).all()
    assert TimeIndex(groups, starts).last_until(np.array([-5]), starts[-1:]).tolist() == [-1]
