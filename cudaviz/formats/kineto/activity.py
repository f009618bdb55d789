"""The profiler's GPU work and waits, joined to host calls by correlation id."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.formats.kineto.lines import Lines
from cudaviz.trace.columns import conform, ints, is_label, known, label_codes
from cudaviz.trace.schema import FLAG, FRAMES, INT, TEXT

_DIRECTION = re.compile(r"\b([HDAP])to([HDAP])\b")
_WAITING_CALL = re.compile(r"(?:cuda|cu|hip)(Device|Ctx|Thread|Stream|Event)Synchronize")
_SYNC_KINDS = {
    "Context Sync": "device",
    "Stream Sync": "stream",
    "Event Sync": "event",
    "Stream Wait Event": "stream_wait_event",
}
_DRIVER_CALLS = {
    "allocate": "Malloc(Managed|Pitch)?|Mem(Alloc|Create|Map|SetAccess)",
    "free": "Free|Mem(Free|Release|Unmap)",
    "allocate_pinned": "MallocHost|(Mem)?Host(Alloc|Malloc|Register)",
    "free_pinned": "(Mem)?(FreeHost|HostFree|HostUnregister)",
    "create_context": "CtxCreate",
    "load_module": r"(Module|Library)Load\w*",
}
_NO_STREAM = (-1, 0xFFFFFFFF)


class Activity:
    def __init__(self, calls: pa.Table, lines: Lines) -> None:
        self._calls = calls
        self._lines = lines

    def launches(self, kernels: pa.Table) -> pa.Table:
        rows = self._work("launches", kernels, kernel=kernels["name"])
        return rows.set_column(0, "generation", pa.array(np.arange(rows.num_rows), INT))

    def copies(self, copies: pa.Table) -> pa.Table:
        return self._work(
            "copies",
            copies,
            kind=_by_name(copies, _copy_kind, TEXT),
            pageable=_by_name(copies, _is_pageable, FLAG),
            device=pc.coalesce(copies["device"], copies["in_device"], copies["pid"]),
            context=pc.coalesce(copies["context"], copies["in_context"]),
        )

    def graph_launches(self, *work: pa.Table) -> pa.Table:
        calls = self._calls.filter(_by_name(self._calls, lambda name: "GraphLaunch" in name, FLAG))
        shared = ["correlation", "stream", "context", "device"]
        nodes = pa.concat_tables(rows.select(shared) for rows in work)
        first_nodes = _matching(nodes, calls["correlation"])
        columns = {column: first_nodes[column] for column in shared} | self._origin(calls)
        times = dict(launch_ns=calls["start_ns"], return_ns=calls["end_ns"])
        rows = conform("graph_launches", columns | times | {"correlation": calls["correlation"]})
        return _in_order(rows, "graph_launches")

    def syncs(self, records: pa.Table) -> pa.Table:
        """Only `cuda_sync` events say what was waited for. Every trace has the host's calls."""
        calls = _matching(self._calls, records["correlation"])
        # CUPTI reports a poll as a wait.
        polls = _by_name(calls, lambda name: "Query" in name, FLAG).fill_null(False)
        told = dict(
            kind=_by_name(records, _SYNC_KINDS.get, TEXT),
            start_ns=pc.coalesce(calls["start_ns"], records["start_ns"]),
            end_ns=pc.coalesce(calls["end_ns"], records["end_ns"]),
            stream=_without(records["stream"], *_NO_STREAM),
            context=records["context"],
            device=records["device"],
            event=_without(records["recorded_by"], -1, 0),
            **self._origin(calls),
        )
        detailed = conform("syncs", told).filter(pc.invert(polls))

        kinds = _by_name(self._calls, _waiting_call_kind, TEXT)
        untold = pc.invert(pc.is_in(self._calls["correlation"], records["correlation"].drop_null()))
        # pyarrow 16 cannot filter an array by a chunked mask.
        waits = pc.and_(untold, kinds.is_valid()).combine_chunks()
        calls = self._calls.filter(waits)
        bare = dict(start_ns=calls["start_ns"], end_ns=calls["end_ns"], **self._origin(calls))
        rows = pa.concat_tables([detailed, conform("syncs", bare | {"kind": kinds.filter(waits)})])
        return _in_order(rows.filter(known(rows, "kind")), "syncs")

    def driver_calls(self) -> pa.Table:
        kinds = _by_name(self._calls, _driver_call_kind, TEXT)
        calls = self._calls.filter(kinds.is_valid())
        times = {column: calls[column] for column in ("start_ns", "end_ns")}
        rows = conform("driver_calls", times | self._origin(calls) | {"kind": kinds.drop_null()})
        return _in_order(rows, "driver_calls")

    def event_records(self, syncs: pa.Table) -> pa.Table:
        """An event goes by the correlation id of the call that recorded it."""
        syncs = syncs.filter(~is_label(syncs, "name", "Context Sync", "Stream Sync"))
        _, firsts = np.unique(ints(syncs, "recorded_by"), return_index=True)
        syncs = syncs.take(firsts)
        calls = _matching(self._calls, syncs["recorded_by"])
        columns = dict(
            time_ns=calls["start_ns"],
            event=syncs["recorded_by"],
            stream=_without(syncs["recorded_on"], *_NO_STREAM),
            context=syncs["context"],
            device=syncs["device"],
            **self._origin(calls),
        )
        rows = conform("event_records", columns)
        return _in_order(rows.filter(known(rows, "time_ns")), "event_records")

    def _work(self, frame: str, records: pa.Table, **own: Any) -> pa.Table:
        calls = _matching(self._calls, records["correlation"])
        columns = {
            name: records[name] for name in FRAMES[frame].columns.keys() & records.schema.names
        }
        columns |= dict(
            launch_ns=calls["start_ns"],
            return_ns=calls["end_ns"],
            device=pc.coalesce(records["device"], records["pid"]),
            stream=pc.coalesce(records["stream"], records["tid"]),
            graph=_without(records["graph"], 0),
            **self._origin(calls),
        )
        return _in_order(conform(frame, columns | own), frame)

    def _origin(self, calls: pa.Table) -> dict[str, Any]:
        return origin(calls, self._lines)


def origin(records: pa.Table, lines: Lines) -> dict[str, Any]:
    """Where on the host each record happened."""
    return dict(
        process=np.zeros(records.num_rows, np.int32),
        thread=records["tid"],
        stack_id=lines.stack_ids(records["tid"], records["start_ns"]),
    )


def _matching(records: pa.Table, correlations: pa.ChunkedArray) -> pa.Table:
    """The first record with each correlation id, or a row of nulls."""
    ids = records["correlation"].combine_chunks()
    return records.take(pc.index_in(_without(correlations, 0), ids, skip_nulls=True))


def _without(values: pa.ChunkedArray, *placeholders: int) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(values, pa.array(placeholders, INT)), None, values)


def _by_name(records: pa.Table, meaning: Callable[[str], Any], kind: pa.DataType) -> pa.Array:
    codes, names = label_codes(records, "name")
    return pa.array([*map(meaning, names), None], kind).take(codes % (len(names) + 1))


def _in_order(rows: pa.Table, frame: str) -> pa.Table:
    times = [rows[column] for column in FRAMES[frame].times]
    # The nodes of a graph share their launch's time.
    keys = pa.table(dict(begins=pc.coalesce(*times), then=times[-1]))
    order = pc.sort_indices(keys, [("begins", "ascending"), ("then", "ascending")])
    return rows.combine_chunks().take(order)


def _copy_kind(name: str) -> str:
    if name.lower().startswith("memset"):
        return "memset"
    if (direction := _DIRECTION.search(name)) is None:
        return "unknown"
    if "P" in direction.groups():
        return "peer"
    return "_to_".join("host" if end == "H" else "device" for end in direction.groups())


def _is_pageable(name: str) -> bool | None:
    """ROCm says only "Host"."""
    if "Pageable" in name:
        return True
    return None if "Host" in name or "Unknown" in name or "(" not in name else False


def _driver_call_kind(name: str) -> str | None:
    kinds = (
        k
        for k, call in _DRIVER_CALLS.items()
        if re.fullmatch(rf"(cuda|cu|hip)({call})(_v\d+)?", name)
    )
    return next(kinds, None)


def _waiting_call_kind(name: str) -> str | None:
    call = _WAITING_CALL.match(name)
    return call and {"Stream": "stream", "Event": "event"}.get(call[1], "device")
