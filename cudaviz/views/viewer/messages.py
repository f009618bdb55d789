"""A trace, or one batch of a recording, as the viewer takes it."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.findings import failed_rules, findings
from cudaviz.trace.caveats import caveats
from cudaviz.trace.info import TIMES, TraceInfo
from cudaviz.trace.intervals import extent
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables
from cudaviz.views.viewer import derived_tables
from cudaviz.views.viewer.column_codec import ColumnEncoder


def origin_of(tables: Tables) -> int:
    """The moment that the viewer calls zero."""
    if TIMES in tables.info.lacks:
        return 0
    return extent(tables)[0] if tables.info.start_ns is None else tables.info.start_ns


def encode_trace(analysis: Analysis, origin_ns: int | None = None) -> bytes:
    """A whole trace. It replaces whatever the viewer holds."""
    # First, as a rule that fails adds to the notes.
    found = pa.Table.from_pandas(findings(analysis), preserve_index=False)
    tables = derived_tables.in_event_order(analysis)
    origin_ns = origin_of(tables) if origin_ns is None else origin_ns
    frames = _columns_of(tables) | {
        "blocks": derived_tables.lifetime_rows(analysis.blocks),
        "segments": derived_tables.lifetime_rows(analysis.segments),
        "graph_launches": derived_tables.graph_spans(tables),
        "waits": derived_tables.wait_rows(analysis.waits),
    }
    rows = _rows_of(tables, origin_ns)
    rows["findings"] = _rows(found, ["start_ns", "end_ns"], origin_ns)
    # With what is assumed of pools that the trace does not describe.
    rows["pools"] = [analysis.pools.get(name)._asdict() for name in analysis.pools.names]
    encoder = ColumnEncoder(origin_ns)
    specs = {**FRAMES, **derived_tables.DERIVED}
    return encoder.finish(
        {
            "info": _info(tables.info, origin_ns),
            "summary": analysis.summary(),
            "rows": rows,
            "host_libraries": analysis.pools.host_libraries,
            "failed_rules": failed_rules(analysis),
            "frames": {
                n: encoder.packed(each, specs[n]) for n, each in frames.items() if len(each)
            },
        }
    )


def encode_batch(batch: Tables, origin_ns: int, pause: Callable[[], None] = lambda: None) -> bytes:
    """New rows of a recording. The viewer appends them."""
    encoder = ColumnEncoder(origin_ns, pause)
    return encoder.finish(
        {
            "info": _info(batch.info, origin_ns),
            "rows": _rows_of(batch, origin_ns),
            "frames": {n: encoder.plain(rows, FRAMES[n]) for n, rows in _columns_of(batch).items()},
        }
    )


def _columns_of(tables: Tables) -> dict[str, pa.Table]:
    return {name: rows for name, rows in tables.filled.items() if FRAMES[name].sent == "columns"}


def _rows_of(tables: Tables, origin_ns: int) -> dict[str, list[dict[str, Any]]]:
    frames = {}
    for name, table in tables.filled.items():
        if (spec := FRAMES[name]).sent == "rows":
            sent = [column for column, facts in spec.facts.items() if facts.sent]
            frames[name] = _rows(table.select(sent), spec.having("moment"), origin_ns)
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
