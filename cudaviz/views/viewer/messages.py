"""A trace or a batch as the viewer takes it, with what the browser cannot work out by summing."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.coverage import is_all_clear, no_findings
from cudaviz.analysis.findings import findings, owners_of_findings
from cudaviz.analysis.kernel_names import FAILURES, kernel_names, kernels_in
from cudaviz.analysis.libraries import LIBRARY_NAMES
from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.time.waits import Waits, host_waits
from cudaviz.trace.caveats import caveats
from cudaviz.trace.columns import to_pandas, with_columns
from cudaviz.trace.holders import grouped
from cudaviz.trace.info import TIMES, TraceInfo
from cudaviz.trace.intervals import extent
from cudaviz.trace.schema import END, FRAMES, INT, LABEL, MOMENT, SIZE, Column, FrameSpec
from cudaviz.trace.tables import Tables
from cudaviz.views.viewer.column_codec import ColumnEncoder, packet
from cudaviz.views.viewer.kernel_rows import kernel_figures, listings
from cudaviz.views.viewer.time_rows import TIME, time_rows
from cudaviz.views.viewer.use_rows import USES, use_rows

# A browser cannot take a flood in plain columns, which are ten times as large.
_ROWS_WORTH_PACKING = 40_000
_LONG = FrameSpec(bounded=True, sent="columns")
_LIFETIMES = _LONG.of(
    source=Column(INT, pattern="rising"),
    allocated=Column(INT, near="source"),
    freed=Column(INT, near="allocated"),
    bytes=SIZE,
    offset=INT,
)
_SPAN = dict(start_ns=MOMENT, end_ns=END)
DERIVED = dict(
    blocks=_LIFETIMES,
    segments=_LIFETIMES,
    graph_launches=FRAMES["graph_launches"].of(**_SPAN, nodes=INT),
    waits=_LONG.of(**_SPAN, frame=LABEL, row=INT, waited_frame=LABEL, waited_row=INT),
    time=TIME,
    uses=USES,
    # The bytes that are not followed on one of `gpus`, once so many allocator rows have happened.
    unfollowed=_LONG.of(gpu=INT, rows=INT, bytes=SIZE),
)


def origin_of(tables: Tables) -> int:
    """The moment that the viewer calls zero."""
    if TIMES in tables.info.lacks:
        return 0
    return extent(tables)[0] if tables.info.start_ns is None else tables.info.start_ns


def encode_trace(analysis: Analysis, origin_ns: int | None = None) -> bytes:
    """A whole trace. It replaces whatever the viewer holds."""
    # First, as a rule that fails adds to the notes.
    found = pa.Table.from_pandas(findings(analysis), preserve_index=False)
    tables = in_event_order(analysis)
    origin_ns = origin_of(tables) if origin_ns is None else origin_ns
    frames = _columns_of(tables) | {
        "blocks": lifetime_rows(analysis.blocks),
        "segments": lifetime_rows(analysis.segments),
        "graph_launches": graph_spans(tables),
        "waits": wait_rows(analysis.waits),
        "time": time_rows(analysis.account),
        "uses": use_rows(analysis.uses),
        "unfollowed": unfollowed_rows(analysis),
    }
    rows = _rows_of(tables, origin_ns)
    rows["findings"] = _rows(found, ["start_ns", "end_ns"], origin_ns)
    for row, owners in zip(rows["findings"], owners_of_findings(analysis), strict=True):
        row["owners"] = owners
    if "holders" in rows:
        rows["holders"] = [_known(row) for row in grouped(rows["holders"])]
    # With what is assumed of pools that the trace does not describe.
    rows["pools"] = [analysis.pools.get(name)._asdict() for name in analysis.pools.names]
    encoder = ColumnEncoder(origin_ns)
    specs = {**FRAMES, **DERIVED}
    return encoder.finish(
        {
            "info": _info(tables.info, origin_ns),
            "summary": analysis.summary(),
            "headline": analysis.headline and analysis.headline._asdict(),
            "peak": analysis.peak.explanation and analysis.peak.explanation._asdict(),
            "rows": rows,
            "host_libraries": analysis.pools.host_libraries,
            "library_names": LIBRARY_NAMES,
            "short_names": kernel_names(analysis).shortened,
            "kernel_figures": kernel_figures(analysis),
            "listings": listings(analysis),
            "gpus": _gpus(analysis),
            "no_findings": no_findings(analysis),
            "all_clear": is_all_clear(analysis),
            "frames": {
                n: encoder.packed(each, specs[n]) for n, each in frames.items() if len(each)
            },
        }
    )


def encode_batch(
    batch: Tables,
    origin_ns: int,
    short_names: Callable[[set[str]], Mapping[str, str]] = lambda kernels: {},
) -> bytes:
    """New rows of a recording. `short_names` gives those that are new with the batch's kernels."""

    def header(frames: dict[str, Any]) -> dict[str, Any]:
        launched = frames.get("launches", {}).get("columns", {}).get("kernel", {})
        kernels = {*launched.get("labels", ())} | kernels_in(batch, FAILURES)
        return {
            "info": _info(batch.info, origin_ns),
            "rows": _rows_of(batch, origin_ns),
            "short_names": short_names(kernels),
            "frames": frames,
        }

    if batch.packed:
        frames, size, body = batch.packed.rows.viewer_columns(origin_ns)
        return packet(header(frames), origin_ns, size, body)
    encoder = ColumnEncoder(origin_ns)
    frames = {
        name: (encoder.plain if len(rows) < _ROWS_WORTH_PACKING else encoder.packed)(
            rows, FRAMES[name]
        )
        for name, rows in _columns_of(batch).items()
    }
    return encoder.finish(header(frames))


def _gpus(analysis: Analysis) -> list[dict[str, Any]]:
    figures = {gpu.name: gpu._asdict() for gpu in analysis.gpu_figures}
    return [
        dict(name=gpu.name, owners=gpu.owners, figures=figures.get(gpu.name))
        for gpu in analysis.gpus.all
    ]


def unfollowed_rows(analysis: Analysis) -> pa.Table:
    parts = [DERIVED["unfollowed"].empty]
    for number, gpu in enumerate(analysis.of_each_gpu()):
        if gpu.unfollowed.matters:
            levels = gpu.unfollowed.levels
            rows = np.flatnonzero(np.diff(levels, prepend=0))
            parts.append(
                pa.table(dict(gpu=np.full(len(rows), number), rows=rows, bytes=levels[rows]))
            )
    return pa.concat_tables(parts).combine_chunks()


def _columns_of(tables: Tables) -> dict[str, pa.Table]:
    return {name: rows for name, rows in tables.filled.items() if FRAMES[name].sent == "columns"}


def _rows_of(tables: Tables, origin_ns: int) -> dict[str, list[dict[str, Any]]]:
    frames = {}
    for name in tables.filled:
        if (spec := FRAMES[name]).sent == "rows":
            sent = [column for column, facts in spec.facts.items() if facts.sent]
            frames[name] = _rows(tables.stored(name).select(sent), spec.having("moment"), origin_ns)
    return frames


def _rows(table: pa.Table, moments: list[str], origin_ns: int) -> list[dict[str, Any]]:
    return [
        {
            name: value - origin_ns if name in moments else value
            for name, value in row.items()
            if value is not None
        }
        for row in table.to_pylist()
    ]


def _known(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if value is not None}


def _info(info: TraceInfo, origin_ns: int) -> dict[str, Any]:
    moments = dict(start_ns=info.start_ns, end_ns=info.end_ns, kept_from_ns=info.dropped.until_ns)
    return {
        **{name: at_ns - origin_ns for name, at_ns in moments.items() if at_ns is not None},
        "source": info.source,
        "title": info.title,
        "lacks": info.lacks,
        "caveats": [caveat._asdict() for caveat in caveats(info)],
        "dropped_events": info.dropped.events,
        "devices": info.devices,
        "versions": info.versions,
    }


def in_event_order(analysis: Analysis) -> Analysis:
    """A trace with no times, with each allocator row's number standing in for its time."""
    if TIMES not in analysis.info.lacks:
        return analysis
    allocator = analysis.stored("allocator")
    numbers = np.arange(1, allocator.num_rows + 1)
    info = analysis.tables.info.replace(
        start_ns=0, end_ns=allocator.num_rows + 1, notes=analysis.info.notes
    )
    return Analysis(analysis.replace(info, allocator=with_columns(allocator, time_ns=numbers)))


def lifetime_rows(lifetimes: Lifetimes) -> pa.Table:
    """Blocks or segments, as `LifetimeColumns` describes them."""
    columns = lifetimes.columns
    return pa.table({name: pa.array(getattr(columns, name), INT) for name in _LIFETIMES.columns})


def graph_spans(tables: Tables) -> pa.Table:
    """Each graph launch, with when its first node started and its last one ended."""
    launches = tables.stored("graph_launches")
    if not launches.num_rows:
        return launches
    keys = ["process", "correlation"]
    columns = [*keys, "start_ns", "end_ns"]
    work = pa.concat_tables(tables.stored(name).select(columns) for name in ("launches", "copies"))
    spans = (
        to_pandas(work.filter(work["correlation"].is_valid()))
        .groupby(keys, dropna=False, as_index=False)
        .agg(start_ns=("start_ns", "min"), end_ns=("end_ns", "max"), nodes=("end_ns", "size"))
    )
    joined = to_pandas(launches.select(keys)).merge(spans, how="left", on=keys)
    for name in ("start_ns", "end_ns", "nodes"):
        launches = launches.append_column(name, pa.array(joined[name], INT, from_pandas=True))
    return launches


def wait_rows(waits: Waits) -> pa.Table:
    """Each time that a host thread was blocked, and the work that it waited for."""
    spec = DERIVED["waits"]
    rows = host_waits(waits)[list(spec.columns)]
    return pa.Table.from_pandas(rows, preserve_index=False).cast(spec.arrow)
