"""Time added up by kernel, line, stream and device.

Streams and devices share one span, from the first start to the last end of any GPU work in the
trace, so `busy_ns + idle_ns` is the same for each. `busy_share` is of the trace's duration, as the
summary's is.
"""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.analysis.kernel_names import kernel_names
from cudaviz.analysis.summary import memory_figures, recorded_span
from cudaviz.analysis.time.account import TimeAccount
from cudaviz.analysis.time.lookups import Coverage, TimeIndex, reach_in_order, sums, within
from cudaviz.analysis.time.waits import Waits, waits_by_line
from cudaviz.analysis.time.work import UNKNOWN, Work
from cudaviz.trace.columns import Ints, ints, is_label, known, to_pandas
from cudaviz.trace.gpus import Gpus
from cudaviz.trace.info import GPU_ACTIVITY, TraceInfo
from cudaviz.trace.stacks import source_lines
from cudaviz.trace.tables import Tables
from cudaviz.trace.unfollowed import Unfollowed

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
    names = kernel_names(tables)
    table["short_name"] = pd.array(
        [None if pd.isna(kernel) else names(kernel) for kernel in table["kernel"]], "string"
    )
    return table.sort_values(["gpu_ns", "launches"], ascending=False, ignore_index=True)


def by_line(
    tables: Tables, waits: Waits, account: TimeAccount, at_peak: pd.DataFrame | None
) -> pd.DataFrame:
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
    if account.is_sampled:
        parts.append(
            account.located(account.host_totals)[[*_PLACE, "host_ns"]].astype({"file": "string"})
        )
    parts += [] if at_peak is None else [at_peak]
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
    for name in ("host_ns", "peak_bytes"):
        table[name] = table.pop(name) if name in table else pd.Series(pd.NA, table.index, "Int64")
    texts = source_lines(tables)
    sources = [texts.get(place) for place in zip(table["file"], table["line"], strict=True)]
    table.insert(
        2, "source", pd.Series([text and text.strip() for text in sources], dtype="string")
    )
    table.insert(3, "gpu_ns", table["kernel_ns"] + table["copy_ns"])
    return table.astype({"file": "category"}).sort_values(
        ["gpu_ns", "host_wait_ns", "allocated_bytes", "host_ns"], ascending=False, ignore_index=True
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


def by_stream(tables: Tables, work: Work) -> pd.DataFrame:
    """One row for each stream that did work. It overlaps while another on its device is busy."""
    lanes, table = _group(process=work.process, device=work.device, stream=work.stream)
    starts, ends = _without_self_overlap(lanes, work)
    devices = within(work.process, work.device)
    overlapped = Coverage(*_crowded(devices, starts, ends)).between(devices, starts, ends)
    table = _with_times(table, tables, work, lanes, (starts, ends), overlapped)
    streams = tables["streams"].dropna(subset="id").drop_duplicates("id", keep="last")
    facts = streams.set_index("id").reindex(table["stream"])
    for position, name in enumerate(("name", "context"), start=3):
        table.insert(position, name, facts[name].array)
    return table


def by_device(tables: Tables, work: Work, unfollowed: Unfollowed, gpus: Gpus) -> pd.DataFrame:
    """One row for each process's device. It overlaps while two of its streams are busy."""
    devices, table = _group(process=work.process, device=work.device)
    lanes, _ = _group(device=devices, stream=work.stream)
    crowded = Coverage(*_crowded(devices, *_without_self_overlap(lanes, work)))
    starts, ends = _without_self_overlap(devices, work)
    overlapped = crowded.between(devices, starts, ends)
    table = _with_times(table, tables, work, devices, (starts, ends), overlapped)
    _, one_of_each_lane = np.unique(lanes, return_index=True)
    streams = np.bincount(devices[one_of_each_lane], minlength=len(table))
    table.insert(2, "streams", pd.Series(streams, dtype="Int64"))
    return _with_memory(table, tables.info, work, unfollowed, gpus)


def _with_memory(
    table: pd.DataFrame, info: TraceInfo, work: Work, unfollowed: Unfollowed, gpus: Gpus
) -> pd.DataFrame:
    """A device that did no work gets a row too, if it has arrays or much other memory."""
    owners = [*map(tuple, table[["process", "device"]].fillna(UNKNOWN).to_numpy(int).tolist())]
    memory = {}
    for gpu in gpus.all:
        for own in gpu.by_process:
            part = gpus.only(own)
            memory[own[0]] = memory_figures(part.replace(part.info.replace(lacks=info.lacks)))
    holding = [
        o for o, own in memory.items() if own["peak_used_bytes"] or own["peak_reserved_bytes"]
    ]
    if idle := sorted({*holding, *unfollowed.owners} - {*owners}):
        rows = pd.DataFrame(idle, columns=["process", "device"], dtype="Int64")
        nothing: Any = pd.NA if GPU_ACTIVITY in info.lacks else 0
        rows = rows.mask(rows == UNKNOWN).assign(**dict.fromkeys(table.columns[2:], nothing))
        rows["idle_ns"] += _span_ns(work)
        table = pd.concat([table, rows.astype(table.dtypes)], ignore_index=True)
    owners += idle
    peaks = {
        "peak_unfollowed_bytes": [
            unfollowed.peaks.get(owner, 0 if unfollowed.is_known else None) for owner in owners
        ]
    }
    for name in ("peak_used_bytes", "peak_reserved_bytes"):
        peaks[name] = [
            None if gpus.has_unplaced_peak else memory.get(o, {}).get(name) for o in owners
        ]
    table = table.assign(**{name: pd.array(each, dtype="Int64") for name, each in peaks.items()})
    return table.sort_values(["process", "device"], ignore_index=True)


def _group(**keys: Ints) -> tuple[Ints, pd.DataFrame]:
    groups = pd.DataFrame(keys, copy=False).groupby(list(keys))
    table = groups.size().index.to_frame(index=False).astype("Int64")
    return np.asarray(groups.ngroup(), np.int64), table.mask(table == UNKNOWN)


def _reach_before(groups: Ints, starts: Ints, ends: Ints) -> Ints:
    """For each span, the latest end among those of its group that started before it."""
    order = TimeIndex(groups, starts).order
    before = np.empty_like(starts)
    before[order] = reach_in_order(groups[order], starts[order], ends[order])
    return before


def _without_self_overlap(groups: Ints, work: Work) -> tuple[Ints, Ints]:
    # A graph's nodes can overlap though they are reported on one stream.
    return np.clip(_reach_before(groups, work.start, work.end), work.start, work.end), work.end


def _crowded(groups: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
    """The spans in which two or more of a group's spans run."""
    return groups, starts, np.clip(_reach_before(groups, starts, ends), starts, ends)


def _with_times(
    table: pd.DataFrame,
    tables: Tables,
    work: Work,
    groups: Ints,
    busy: tuple[Ints, Ints],
    overlapped: Ints,
) -> pd.DataFrame:
    size = len(table)
    busy_ns = sums(groups, busy[1] - busy[0], size)
    figures = {
        "launches": np.bincount(groups[: work.kernels], minlength=size),
        "copies": np.bincount(groups[work.kernels :], minlength=size),
        "busy_ns": busy_ns,
        "idle_ns": _span_ns(work) - busy_ns,
        "overlapped_ns": sums(groups, overlapped, size),
    }
    table = table.assign(**{name: pd.array(each, dtype="Int64") for name, each in figures.items()})
    shares, span = np.full(size, np.nan), recorded_span(tables)
    # What was dropped is known only for the whole trace.
    if span and span[0] < span[1] and tables.info.dropped.until_ns is None:
        starts, ends = (times.clip(*span) for times in busy)
        shares = sums(groups, ends - starts, size) / (span[1] - span[0])
    return table.assign(busy_share=pd.array(shares, dtype="Float64"))


def _span_ns(work: Work) -> int:
    return int(work.end.max() - work.start.min()) if len(work) else 0
