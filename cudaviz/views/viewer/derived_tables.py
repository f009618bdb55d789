"""What the browser cannot work out by filtering and summing, as further tables."""

import numpy as np
import pyarrow as pa

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.memory.blocks import Lifetimes
from cudaviz.analysis.time.waits import Waits, host_waits
from cudaviz.trace.columns import to_pandas, with_columns
from cudaviz.trace.info import TIMES
from cudaviz.trace.schema import END, FRAMES, INT, LABEL, MOMENT, SIZE, Column, FrameSpec
from cudaviz.trace.tables import Tables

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
)


def in_event_order(analysis: Analysis) -> Analysis:
    """A trace with no times, with each allocator row's number standing in for its time."""
    if TIMES not in analysis.info.lacks:
        return analysis
    allocator = analysis.stored("allocator")
    numbers = np.arange(1, allocator.num_rows + 1)
    info = analysis.info.replace(start_ns=0, end_ns=allocator.num_rows + 1)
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
