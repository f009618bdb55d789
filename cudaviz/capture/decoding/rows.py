"""Native records as columns of the schema."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cudaviz.capture._native import ActivityKind, CallKind, Pool
from cudaviz.capture.decoding.resources import ResourceBook
from cudaviz.capture.decoding.work import Records, Work
from cudaviz.capture.native import UNKNOWN
from cudaviz.trace.columns import Mask, labels_from
from cudaviz.trace.schema import ACTIONS

Columns = dict[str, Any]

_POOLS = [pool.name for pool in Pool]
_CALL_KINDS = [kind.name for kind in CallKind]
_COPY_KINDS = ["host_to_device", "device_to_host", "device_to_device", "host_to_host", "peer"]
_COPY_KINDS += ["memset", "unknown"]
# CUpti_ActivityMemcpyKind, as places in _COPY_KINDS. A CUDA array is device memory.
_COPY_KIND_CODES = np.full(256, _COPY_KINDS.index("unknown"))
_COPY_KIND_CODES[1:11] = [0, 1, 0, 1, 2, 2, 2, 2, 3, 4]
_PAGEABLE = 1  # CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE
_LAUNCH_SHAPE = ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z")


def _masked(values: NDArray[Any], unknown: Mask) -> pa.Array:
    return pa.array(np.ascontiguousarray(values), mask=unknown if unknown.any() else None)


def _optional(values: NDArray[Any], blank: int = UNKNOWN) -> pa.Array:
    values = np.ascontiguousarray(values)
    return _masked(values, values == blank)


class RowMaker:
    def __init__(self, process: int, resources: ResourceBook) -> None:
        self.names: list[str | None] = [None]
        self._process, self._resources = process, resources

    def allocator(self, records: Records) -> Columns:
        return {"action": labels_from(records["action"], ACTIONS), **self._memory(records)}

    def baseline(self, records: Records) -> Columns:
        records = records[np.lexsort((records["addr"], records["time_ns"]))]
        is_segment = (records["action"] != ACTIONS.index("alloc")).astype(np.int32)
        return {"level": labels_from(is_segment, ["block", "segment"]), **self._memory(records)}

    def launches(self, work: Work) -> Columns:
        activities = work.activities
        return {
            **self._work(work),
            "generation": _optional(work.calls["generation"]),
            "kernel": self._labels(activities["name"]),
            **{
                column: _masked(activities[column], ~work.reported)
                for column in (*_LAUNCH_SHAPE, "shared_bytes", "registers")
            },
        }

    def copies(self, work: Work) -> Columns:
        activities = work.activities
        is_memset = activities["kind"] == ActivityKind.memset
        kinds = _COPY_KIND_CODES[activities["copy_kind"]]
        kinds[is_memset] = _COPY_KINDS.index("memset")
        is_named = work.calls["source_context"] != work.calls["target_context"]
        is_peer = is_named | (activities["kind"] == ActivityKind.peer_copy)
        kinds[is_peer] = _COPY_KINDS.index("peer")
        pageable = (activities["source_memory"] == _PAGEABLE) | (
            activities["target_memory"] == _PAGEABLE
        )
        columns = {
            **self._work(work),
            "kind": labels_from(kinds, _COPY_KINDS),
            "bytes": _optional(activities["bytes"]),
            "pageable": pageable,
        }
        if is_peer.any():
            for end in ("source", "target"):
                contexts = np.where(
                    is_named,
                    work.calls[f"{end}_context"],
                    self._resources.context_ids(activities[f"{end}_context"]),
                )
                devices = np.where(
                    is_named, self._resources.devices_of(contexts), activities[f"{end}_device"]
                )
                columns[f"{end}_device"] = _masked(devices, ~is_peer | (devices == UNKNOWN))
                columns[f"{end}_context"] = _masked(contexts, ~is_peer | (contexts == UNKNOWN))
        return columns

    def host_calls(self, calls: Records) -> dict[str, Columns]:
        """The frames of the calls that need no answer from the GPU."""
        kinds = calls["kind"]
        is_wait = (kinds >= CallKind.device) & (kinds < CallKind.create)
        frames = {}
        for frame, chosen, fields in (
            (
                "graph_launches",
                kinds == CallKind.graph_launch,
                dict(launch_ns="start_ns", return_ns="end_ns", correlation="correlation"),
            ),
            (
                "event_records",
                kinds == CallKind.event_record,
                dict(time_ns="end_ns", event="operand"),
            ),
            ("syncs", is_wait, dict(start_ns="start_ns", end_ns="end_ns", event="operand")),
            ("context_events", kinds >= CallKind.create, dict(time_ns="end_ns", peer="operand")),
        ):
            if not chosen.any():
                continue
            rows = calls[chosen]
            columns = {column: _optional(rows[field]) for column, field in fields.items()}
            columns |= self._origin(rows) | {"context": _optional(rows["context"])}
            if frame != "context_events":
                columns["stream"] = _optional(rows["stream"])
            if frame in ("syncs", "context_events"):
                columns["kind"] = labels_from(rows["kind"], _CALL_KINDS)
            frames[frame] = columns
        return frames

    def ranges(self, records: Records) -> Columns:
        return {
            **self._origin(records),
            "name": self._labels(records["name"]),
            "start_ns": _optional(records["start_ns"]),
            "end_ns": _optional(records["end_ns"]),
            "kind": labels_from(np.zeros(len(records), np.int32), ["nvtx"]),
        }

    def _memory(self, records: Records) -> Columns:
        numbers = ("time_ns", "addr", "bytes", "requested_bytes", "stream")
        return {
            **self._origin(records),
            **{column: _optional(records[column]) for column in numbers},
            "pool": labels_from(records["pool"], _POOLS),
            "inferred": np.ascontiguousarray(records["inferred"]),
        }

    def _work(self, work: Work) -> Columns:
        calls, activities = work.calls, work.activities
        streams, contexts, devices = (calls[key].copy() for key in ("stream", "context", "device"))
        # A graph's nodes may run anywhere. For other work the call already says where.
        placed = work.reported & ((calls["kind"] == CallKind.graph_launch) | (streams == UNKNOWN))
        if placed.any():
            streams[placed] = self._resources.stream_ids(activities[placed])
            contexts[placed] = self._resources.context_ids(activities["context"][placed])
            devices[placed] = activities["device"][placed]
        return {
            **self._origin(calls),
            "launch_ns": _optional(calls["start_ns"]),
            "return_ns": _optional(calls["end_ns"]),
            "start_ns": _optional(activities["start_ns"], 0),
            "end_ns": _optional(activities["end_ns"], 0),
            "stream": _optional(streams),
            "context": _optional(contexts),
            "device": _optional(devices),
            "graph": _optional(activities["graph"], 0),
            "correlation": np.maximum(calls["correlation"], activities["correlation"]),
        }

    def _origin(self, records: Records) -> Columns:
        columns = {
            "process": np.full(len(records), self._process, np.int32),
            "thread": _optional(records["thread"]),
            "stack_id": _optional(records["stack"], 0),
        }
        if "device" in (records.dtype.names or ()):
            columns["device"] = _optional(records["device"])
        return columns

    def _labels(self, ids: NDArray[np.uint32]) -> pa.Array:
        distinct, inverse = np.unique(ids, return_inverse=True)
        texts = pa.array([self.names[each] for each in distinct.tolist()], pa.string())
        # Two symbols can demangle to the same name.
        return texts.dictionary_encode().take(inverse)
