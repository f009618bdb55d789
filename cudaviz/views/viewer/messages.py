"""A trace, or one batch of a recording, as the viewer takes it."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.analysis.findings import findings
from cudaviz.analysis.summary import summary
from cudaviz.trace.info import TIMES, TraceInfo
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables
from cudaviz.views.viewer import derived_tables
from cudaviz.views.viewer.column_codec import Packer

_WHO = ("process", "thread", "device", "stack_id", "file", "line")
_WORK = ("launch_ns", "start_ns", "end_ns", "stream", "context", "graph", *_WHO)
_BLOCK = ("addr", "bytes", "stream", "pool", "process", "device", "stack_id", "file", "line")
_SHAPE = ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z")
# Frames that can be long travel as columns, and only those that the viewer reads.
_COLUMNS = {
    "allocator": ("time_ns", "action", *_BLOCK),
    "baseline": ("time_ns", "level", *_BLOCK),
    "launches": ("generation", "kernel", *_SHAPE, "registers", "shared_bytes", *_WORK),
    "copies": ("kind", "bytes", "pageable", "source_device", "target_device", *_WORK, "return_ns"),
    "graph_launches": ("launch_ns", "return_ns", "stream", "context", *_WHO),
    "syncs": ("kind", "start_ns", "end_ns", "stream", *_WHO),
    "compiles": ("name", "start_ns", "end_ns", "cached", *_WHO),
    "context_events": ("time_ns", "kind", "context", "peer", *_WHO),
    "ranges": ("name", "start_ns", "end_ns", "kind", "id", "cell_id", *_WHO),
    "stacks": ("id", "parent", "file", "line", "function", "site"),
}
_ROWS = (
    *("assertions", "faults", "checks", "ooms", "streams", "contexts", "threads", "processes"),
    *("sources", "files", "holders", "ledger"),
)


@dataclass(frozen=True)
class Digest:
    """A trace with what Python makes of it, worked out once for all that show it."""

    tables: Tables
    summary: dict[str, Any]
    findings: pd.DataFrame

    @classmethod
    def of(cls, tables: Tables) -> "Digest":
        return cls(tables, summary(tables), findings(tables))


def origin_of(tables: Tables) -> int:
    """The moment that the viewer calls zero."""
    if TIMES in tables.info.lacks:
        return 0
    if tables.info.start_ns is not None:
        return tables.info.start_ns
    firsts = (
        pc.min(table[column]).as_py()
        for name, table in tables.filled.items()
        for column in FRAMES[name].times
    )
    return min((first for first in firsts if first is not None), default=0)


def encode_trace(digest: Digest, origin_ns: int | None = None) -> bytes:
    """A whole trace. It replaces whatever the viewer holds."""
    tables = derived_tables.in_event_order(digest.tables)
    origin_ns = origin_of(tables) if origin_ns is None else origin_ns
    frames = _columns_of(tables) | {
        "blocks": derived_tables.lifetime_rows(digest.tables, "block"),
        "segments": derived_tables.lifetime_rows(digest.tables, "segment"),
        "graph_launches": derived_tables.graph_spans(tables),
        "waits": derived_tables.wait_rows(digest.tables),
    }
    packer = Packer(origin_ns)
    found = pa.Table.from_pandas(digest.findings, preserve_index=False)
    return packer.finish(
        {
            "info": _info(tables.info, origin_ns),
            "summary": digest.summary,
            "rows": _rows_of(tables, origin_ns) | {"findings": _rows(found, origin_ns)},
            "frames": {name: packer.packed(frame) for name, frame in frames.items() if len(frame)},
        }
    )


def encode_batch(batch: Tables, origin_ns: int) -> bytes:
    """New rows of a recording. The viewer appends them."""
    packer = Packer(origin_ns)
    return packer.finish(
        {
            "info": _info(batch.info, origin_ns),
            "rows": _rows_of(batch, origin_ns),
            "frames": {name: packer.plain(frame) for name, frame in _columns_of(batch).items()},
        }
    )


def _columns_of(tables: Tables) -> dict[str, pa.Table]:
    filled = tables.filled
    return {name: filled[name].select(_COLUMNS[name]) for name in _COLUMNS if name in filled}


def _rows_of(tables: Tables, origin_ns: int) -> dict[str, list[dict[str, Any]]]:
    return {name: _rows(tables.filled[name], origin_ns) for name in _ROWS if name in tables.filled}


def _rows(table: pa.Table, origin_ns: int) -> list[dict[str, Any]]:
    moments = {"time_ns", "start_ns", "end_ns", "created_ns", "destroyed_ns"}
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
        "complete": info.complete,
        "lacks": info.lacks,
        "notes": info.notes,
        "lost_events": info.lost_events,
        "dropped_events": info.dropped.events,
        "devices": info.devices,
        "versions": info.versions,
    }
