"""GPU time and host waits, added up by kernel and by line."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.analysis.time.lookups import Coverage
from cudaviz.analysis.time.waits import Waits, waits_by_line
from cudaviz.trace.columns import ints, is_label, known, to_pandas
from cudaviz.trace.stacks import source_lines
from cudaviz.trace.tables import Tables

_PLACE = ["file", "line"]


def by_kernel(tables: Tables, waits: Waits) -> pd.DataFrame:
    """One row for each kernel, the most GPU time first."""
    launches = tables.arrow("launches")
    rows = to_pandas(
        pa.table(
            {
                **{name: launches[name] for name in ("kernel", *_PLACE)},
                "gpu_ns": _durations(launches),
                "queue_ns": pc.max_element_wise(
                    pc.subtract(launches["start_ns"], launches["launch_ns"]), 0, skip_nulls=False
                ),
                "host_wait_ns": _waits_by_launch(tables, waits),
            }
        )
    )
    kernels = rows.groupby("kernel", observed=True, dropna=False)
    times = kernels["gpu_ns"]
    totals = pd.DataFrame(
        {
            "launches": kernels.size(),
            "gpu_ns": times.sum(min_count=1),
            "mean_ns": times.mean().round(),
            "min_ns": times.min(),
            "max_ns": times.max(),
            "queue_ns": kernels["queue_ns"].sum(min_count=1),
            "host_wait_ns": kernels["host_wait_ns"].sum(min_count=1),
        }
    ).astype("Int64")
    places = rows.groupby(["kernel", *_PLACE], observed=True, dropna=False)["gpu_ns"].sum()
    busiest = places.sort_values(ascending=False).reset_index().drop_duplicates("kernel")
    table = totals.reset_index().merge(busiest[["kernel", *_PLACE]], on="kernel", how="left")
    return table.sort_values(["gpu_ns", "launches"], ascending=False, ignore_index=True)


def by_line(tables: Tables, waits: Waits) -> pd.DataFrame:
    """One row for each line of the user's, the most GPU time first."""
    launches, copies, compiles, allocator = (
        tables.arrow(name) for name in ("launches", "copies", "compiles", "allocator")
    )
    moves = copies.filter(~is_label(copies, "kind", "memset"))
    allocations = allocator.select([*_PLACE, "bytes"]).filter(
        is_label(allocator, "action", "alloc")
    )
    parts = [
        _totals(launches, "launches", kernel_ns=_durations(launches)),
        _totals(copies, None, copy_ns=_durations(copies)),
        _totals(moves, "copies", copy_bytes=moves["bytes"]),
        waits_by_line(waits).astype({"file": "string"}),
        _totals(waits.table, None, host_wait_ns=_durations(waits.table)),
        _totals(compiles, None, compile_ns=_durations(compiles)),
        _totals(allocations, "allocations", allocated_bytes=allocations["bytes"]),
    ]
    figures = [name for part in parts for name in part.columns if name not in _PLACE]
    # A line that did none of a thing has 0 of it. Null stays for what the trace does not know.
    rows = pd.concat(
        part.reindex(columns=[*_PLACE, *figures], fill_value=0).astype(
            dict.fromkeys(figures, "Int64")
        )
        for part in parts
    )
    lines = rows.groupby(_PLACE, dropna=False)
    unknown = rows[figures].isna().groupby([rows[name] for name in _PLACE], dropna=False).any()
    table = lines.sum().mask(unknown.to_numpy(bool)).reset_index()
    texts = source_lines(tables)
    sources = [texts.get(place) for place in zip(table["file"], table["line"], strict=True)]
    table.insert(
        2, "source", pd.Series([text and text.strip() for text in sources], dtype="string")
    )
    table.insert(3, "gpu_ns", table["kernel_ns"] + table["copy_ns"])
    return table.astype({"file": "category"}).sort_values(
        ["gpu_ns", "host_wait_ns", "allocated_bytes"], ascending=False, ignore_index=True
    )


def _durations(rows: pa.Table) -> pa.ChunkedArray:
    return pc.subtract(rows["end_ns"], rows["start_ns"])


def _totals(rows: pa.Table, count: str | None, **figures: pa.ChunkedArray) -> pd.DataFrame:
    frame = to_pandas(pa.table({**{name: rows[name] for name in _PLACE}, **figures}))
    lines = frame.groupby(_PLACE, observed=True, dropna=False)
    totals = lines.sum(min_count=1)
    if count:
        totals.insert(0, count, lines.size().to_numpy())
    return totals.reset_index().astype({"file": "string"})


def _waits_by_launch(tables: Tables, waits: Waits) -> pa.Array:
    """For each launch, how long it ran while a thread of its process was blocked."""
    launches = tables.stored("launches")
    waiting = Coverage(*(ints(waits.table, name) for name in ("process", "start_ns", "end_ns")))
    spans = (ints(launches, name) for name in ("process", "start_ns", "end_ns"))
    timed = known(launches, "start_ns") & known(launches, "end_ns")
    return pa.array(waiting.between(*spans), mask=~timed)
