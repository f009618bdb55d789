"""Native records as frames of the schema."""

import numpy as np
import pyarrow as pa

from cudaviz.capture import _native
from cudaviz.capture.core.decoding.records import Column, Labels, Numbers, Records, table, where
from cudaviz.capture.core.decoding.resources import ResourceBook
from cudaviz.capture.driver.cuda import error_name
from cudaviz.trace.columns import Row
from cudaviz.trace.schema import ACTIONS, FRAMES, OPERAND_KINDS

_CALL_KINDS = [kind.name for kind in _native.CallKind]
# By CUpti_ActivityMemcpyKind. A CUDA array is device memory.
_COPY_KINDS = {
    **dict.fromkeys((1, 3), "host_to_device"),
    **dict.fromkeys((2, 4), "device_to_host"),
    **dict.fromkeys((5, 6, 7, 8), "device_to_device"),
    9: "host_to_host",
    _native.PEER_COPY: "peer",
    _native.MEMSET: "memset",
}
_SHAPE = (
    "grid_x",
    "grid_y",
    "grid_z",
    "block_x",
    "block_y",
    "block_z",
    "shared_bytes",
    "registers",
)
# The calls that need no answer from the GPU: their kinds, and the field for each column.
_HOST_FRAMES = {
    "graph_launches": (
        (_native.CallKind.graph_launch, _native.CallKind.graph_launch),
        dict(launch_ns="start_ns", return_ns="end_ns", correlation="correlation", stream="stream"),
    ),
    "event_records": (
        (_native.CallKind.event_record, _native.CallKind.event_record),
        dict(time_ns="end_ns", event="operand", stream="stream"),
    ),
    "syncs": (
        (_native.CallKind.device, _native.CallKind.stream_wait_event),
        dict(start_ns="start_ns", end_ns="end_ns", event="operand", stream="stream"),
    ),
    "context_events": (
        (_native.CallKind.create, _native.CallKind.peer_disable),
        dict(time_ns="end_ns", peer="operand"),
    ),
    "driver_calls": (
        (_native.CallKind.allocate, _native.CallKind.load_module),
        dict(start_ns="start_ns", end_ns="end_ns"),
    ),
}


class RowMaker:
    def __init__(self, process: int, resources: ResourceBook) -> None:
        self.names: list[str | None] = [None]
        self._process, self._resources = process, resources

    def allocator(self, records: Records) -> pa.Table:
        action = Labels(records["action"], ACTIONS.__getitem__)
        columns = self._memory(records) | dict(instruction=Numbers(records["instruction"]))
        return table("allocator", len(records), action=action, **columns)

    def baseline(self, records: Records) -> pa.Table:
        records = records[np.lexsort((records["addr"], records["time_ns"]))]
        level = Labels(
            records["action"], lambda code: "block" if ACTIONS[code] == "alloc" else "segment"
        )
        return table("baseline", len(records), level=level, **self._memory(records))

    def operands(self, records: Records) -> pa.Table:
        numbers = (
            "time_ns",
            "generation",
            "argument",
            "block",
            "addr",
            "bytes",
            "offset",
            "elements",
            "device",
        )
        return table(
            "operands",
            len(records),
            kind=Labels(records["kind"], OPERAND_KINDS.__getitem__),
            correlation=Numbers(records["correlation"], 0),
            **{column: Numbers(records[column]) for column in numbers},
            **self._origin(records),
        )

    def launches(self, work: Records) -> pa.Table:
        activities = work["activity"]
        return table(
            "launches",
            len(work),
            generation=Numbers(work["generation"]),
            function=Numbers(work["call"]["function"]),
            kernel=Labels(activities["name"], self.names.__getitem__),
            **{column: Numbers(activities[column]) for column in _SHAPE},
            **self._work(work),
        )

    def functions(self, records: Records) -> list[Row]:
        return [
            dict(
                id=id,
                process=self._process,
                kernel=self.names[name],
                local_bytes=None if local_bytes < 0 else local_bytes,
                carveout=None if carveout < 0 else carveout,
            )
            for _, id, name, local_bytes, carveout in records.tolist()
        ]

    def refused_launches(self, records: Records) -> pa.Table:
        numbers = FRAMES["refused_launches"].columns.keys() & set(records.dtype.names or ())
        columns: dict[str, Column] = {column: Numbers(records[column]) for column in numbers}
        return table(
            "refused_launches",
            len(records),
            error=Labels(records["status"], error_name),
            kernel=Labels(records["name"], self.names.__getitem__),
            **columns | self._origin(records),
        )

    def copies(self, work: Records) -> pa.Table:
        activities = work["activity"]
        has_peers = _native.PEER_COPY in _native.distinct(activities["copy_kind"])
        return table(
            "copies",
            len(work),
            kind=Labels(activities["copy_kind"], lambda code: _COPY_KINDS.get(code, "unknown")),
            bytes=Numbers(activities["bytes"]),
            pageable=Numbers(activities["pageable"]),
            returning=Numbers(work["call"]["returning"]),
            **self._work(work),
            **(self._peer_ends(work) if has_peers else {}),
        )

    def host_calls(self, calls: Records) -> dict[str, pa.Table]:
        frames = {}
        for frame, (kinds, fields) in _HOST_FRAMES.items():
            if len(rows := where(calls, calls["kind"], *kinds)):
                frames[frame] = table(
                    frame,
                    len(rows),
                    kind=Labels(rows["kind"], _CALL_KINDS.__getitem__),
                    context=Numbers(rows["context"]),
                    device=Numbers(rows["device"]),
                    **{column: Numbers(rows[field]) for column, field in fields.items()},
                    **self._origin(rows),
                )
        return frames

    def ranges(self, records: Records) -> pa.Table:
        return table(
            "ranges",
            len(records),
            name=Labels(records["name"], self.names.__getitem__),
            start_ns=Numbers(records["start_ns"]),
            end_ns=Numbers(records["end_ns"]),
            kind=Labels(records["thread"], lambda _: "nvtx"),
            **self._origin(records),
        )

    def samples(self, records: Records) -> pa.Table:
        times = {column: Numbers(records[column]) for column in ("start_ns", "end_ns", "cpu_ns")}
        return table("samples", len(records), **times, **self._origin(records))

    def _memory(self, records: Records) -> dict[str, Column]:
        numbers = ("time_ns", "addr", "bytes", "requested_bytes", "stream", "device", "inferred")
        array_types = records["contents"]["array_type"]
        return {
            **{column: Numbers(records[column]) for column in (*numbers, "block")},
            "pool": Labels(records["pool"], _native.pool_name),
            "shape": Labels(array_types, lambda name: self._array_type(name)[0] or None),
            "dtype": Labels(array_types, lambda name: self._array_type(name)[2] or None),
            "workspace": Numbers(records["contents"]["is_workspace"]),
            **self._origin(records),
        }

    def _array_type(self, name: int) -> tuple[str, str, str]:
        return (self.names[name] or "").rpartition(" ")

    def _work(self, work: Records) -> dict[str, Column]:
        calls, activities = work["call"], work["activity"]
        return {
            "launch_ns": Numbers(calls["start_ns"]),
            "return_ns": Numbers(calls["end_ns"]),
            **{
                column: Numbers(activities[column], 0)
                for column in ("start_ns", "end_ns", "graph", "correlation")
            },
            **self._place(work),
            **self._origin(calls),
        }

    def _place(self, work: Records) -> dict[str, Column]:
        """A graph's nodes may run anywhere. For other work the call already says where."""
        place = {column: work["call"][column] for column in ("stream", "context", "device")}
        if True in _native.distinct(unplaced := work["is_unplaced"]):
            place = {column: values.copy() for column, values in place.items()}
            activities = work["activity"][unplaced]
            place["stream"][unplaced] = self._resources.stream_ids(activities)
            place["context"][unplaced] = self._resources.context_ids(activities["context"])
            place["device"][unplaced] = activities["device"]
        return {column: Numbers(values) for column, values in place.items()}

    def _peer_ends(self, work: Records) -> dict[str, Column]:
        calls, activities, columns = work["call"], work["activity"], {}
        is_named = calls["source_context"] != _native.UNKNOWN
        for end in ("source", "target"):
            reported = self._resources.context_ids(activities[f"{end}_context"])
            contexts = np.where(is_named, calls[f"{end}_context"], reported)
            devices = np.where(
                is_named, self._resources.devices_of(contexts), activities[f"{end}_device"]
            )
            for column, values in ((f"{end}_context", contexts), (f"{end}_device", devices)):
                columns[column] = np.where(
                    activities["copy_kind"] == _native.PEER_COPY, values, _native.UNKNOWN
                )
        return {column: Numbers(values) for column, values in columns.items()}

    def _origin(self, records: Records) -> dict[str, Column]:
        return dict(
            process=self._process,
            thread=Numbers(records["thread"]),
            stack_id=Numbers(records["stack"], 0),
        )
