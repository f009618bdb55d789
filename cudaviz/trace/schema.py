"""The one schema, shared by every source. docs/frames.md says what each column means."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

INT = pa.int64()
SMALL = pa.int32()
FLAG = pa.bool_()
TEXT = pa.string()
LABEL = pa.dictionary(pa.int32(), pa.string())
INTS = pa.list_(pa.int64())
# Within this, differences of times and ends of address ranges stay inside 64 bits.
LARGEST = (1 << 62) - 1

ACTIONS = (
    "alloc",
    "free_requested",
    "free_completed",
    "segment_alloc",
    "segment_free",
    "segment_map",
    "segment_unmap",
    "snapshot",
    "oom",
)

HOST_POOL = "numpy"
PINNED_POOL = "pinned"
DRIVER_POOL = "driver"
TORCH_POOL = "torch"


@dataclass(frozen=True)
class FrameSpec:
    """The columns of one frame, and how its rows sit in time."""

    columns: Mapping[str, pa.DataType]
    # Time columns, earliest first. A row spans from its first known one to its last.
    times: tuple[str, ...] = ()
    # Files are append-only, so a later row replaces an earlier one with the same key.
    key: tuple[str, ...] = ()

    @cached_property
    def arrow(self) -> pa.Schema:
        return pa.schema(self.columns)

    @cached_property
    def empty(self) -> pa.Table:
        return self.arrow.empty_table()


_ORIGIN = dict(process=SMALL, thread=INT, device=SMALL, stack_id=SMALL, file=LABEL, line=SMALL)
_BLOCK = dict(addr=INT, bytes=INT, requested_bytes=INT, stream=INT, pool=LABEL, inferred=FLAG)
_GPU_WORK = dict(launch_ns=INT, return_ns=INT, start_ns=INT, end_ns=INT, stream=INT, context=INT)
_GPU_TIMES = ("launch_ns", "start_ns", "end_ns")
_RESOURCE = dict(
    id=INT,
    handle=INT,
    name=TEXT,
    device=SMALL,
    priority=SMALL,
    creation_flags=SMALL,
    created_ns=INT,
    destroyed_ns=INT,
    process=SMALL,
)

FRAMES: Mapping[str, FrameSpec] = {
    "allocator": FrameSpec(dict(time_ns=INT, action=LABEL, **_BLOCK, **_ORIGIN), ("time_ns",)),
    # Live before the first allocator row. `level` is "block" or "segment". A null `addr` stands
    # for bytes known only as a total; `time_ns` is when it was allocated, where that is known.
    "baseline": FrameSpec(dict(time_ns=INT, level=LABEL, **_BLOCK, **_ORIGIN)),
    "ooms": FrameSpec(
        dict(
            time_ns=INT,
            bytes=INT,
            pool=LABEL,
            stream=INT,
            used_bytes=INT,
            reserved_bytes=INT,
            limit_bytes=INT,
            device_free_bytes=INT,
            device_total_bytes=INT,
            driver_bytes=INT,
            process_bytes=INT,
            other_process_bytes=INT,
            **_ORIGIN,
        ),
        ("time_ns",),
    ),
    "launches": FrameSpec(
        dict(
            generation=INT,
            kernel=LABEL,
            **_GPU_WORK,
            grid_x=INT,
            grid_y=INT,
            grid_z=INT,
            block_x=SMALL,
            block_y=SMALL,
            block_z=SMALL,
            graph=INT,
            correlation=INT,
            shared_bytes=SMALL,
            registers=SMALL,
            **_ORIGIN,
        ),
        _GPU_TIMES,
    ),
    "copies": FrameSpec(
        dict(
            kind=LABEL,
            bytes=INT,
            pageable=FLAG,
            **_GPU_WORK,
            graph=INT,
            correlation=INT,
            source_device=SMALL,
            source_context=INT,
            target_device=SMALL,
            target_context=INT,
            **_ORIGIN,
        ),
        _GPU_TIMES,
    ),
    # A graph's nodes are the launches and copies that share its launch's `correlation`.
    "graph_launches": FrameSpec(
        dict(launch_ns=INT, return_ns=INT, stream=INT, context=INT, correlation=INT, **_ORIGIN),
        ("launch_ns", "return_ns"),
    ),
    "syncs": FrameSpec(
        dict(kind=LABEL, start_ns=INT, end_ns=INT, stream=INT, context=INT, event=INT, **_ORIGIN),
        ("start_ns", "end_ns"),
    ),
    # A wait on `event` refers to that event's latest record before the wait.
    "event_records": FrameSpec(
        dict(time_ns=INT, event=INT, stream=INT, context=INT, **_ORIGIN), ("time_ns",)
    ),
    "compiles": FrameSpec(
        dict(name=LABEL, start_ns=INT, end_ns=INT, cached=FLAG, **_ORIGIN), ("start_ns", "end_ns")
    ),
    "assertions": FrameSpec(
        dict(
            assertion_msg=TEXT,
            filename=TEXT,
            function_name=TEXT,
            line_number=SMALL,
            caller=INT,
            block_id=INTS,
            thread_id=INTS,
            failed_threads=INT,
            time_ns=INT,
            kernel=LABEL,
            stream=INT,
            trapped=FLAG,
            # The kernel's lines around the assertion, starting at `source_line`.
            source=TEXT,
            source_line=SMALL,
            grid=INTS,
            # Failing threads in equal parts of the grid, row by row. Columns divide blockIdx.x,
            # rows divide blockIdx.y + gridDim.y * blockIdx.z.
            grid_map=INTS,
            grid_map_columns=SMALL,
            **_ORIGIN,
        ),
        ("time_ns",),
    ),
    # The launches that may have caused a fatal fault. `certain` if there is only one.
    "faults": FrameSpec(
        dict(
            time_ns=INT,
            error=LABEL,
            generation=INT,
            kernel=LABEL,
            stream=INT,
            certain=FLAG,
            **_ORIGIN,
        ),
        ("time_ns",),
    ),
    # What the opt-in checks caught. `related_stack_id` is the other access of a race.
    "checks": FrameSpec(
        dict(
            time_ns=INT,
            kind=LABEL,
            severity=LABEL,
            generation=INT,
            kernel=LABEL,
            stream=INT,
            argument=SMALL,
            parameter=LABEL,
            bytes=INT,
            message=TEXT,
            fix=TEXT,
            cause=LABEL,
            occurrences=INT,
            allocation_stack_id=SMALL,
            related_stack_id=SMALL,
            **_ORIGIN,
        ),
        ("time_ns",),
    ),
    # `kind` is "legacy" (the default stream), "per_thread", "created", "graph" or null.
    "streams": FrameSpec(dict(**_RESOURCE, context=INT, kind=LABEL), key=("id",)),
    "contexts": FrameSpec(dict(**_RESOURCE, primary=FLAG), key=("id",)),
    "context_events": FrameSpec(
        dict(time_ns=INT, kind=LABEL, context=INT, peer=INT, **_ORIGIN), ("time_ns",)
    ),
    # `kind` is "cell", "user", "nvtx", "annotation" or "task". `end_ns` is null while it is open.
    "ranges": FrameSpec(
        dict(name=LABEL, start_ns=INT, end_ns=INT, kind=LABEL, id=INT, cell_id=LABEL, **_ORIGIN),
        ("start_ns", "end_ns"),
        key=("id",),
    ),
    "threads": FrameSpec(dict(id=INT, process=SMALL, name=TEXT), key=("process", "id")),
    "processes": FrameSpec(
        dict(
            id=SMALL,
            name=TEXT,
            host=TEXT,
            pid=SMALL,
            clock_offset_ns=INT,
            clock_error_ns=INT,
            complete=FLAG,
        ),
        key=("id",),
    ),
    "pools": FrameSpec(
        dict(
            name=TEXT,
            library=LABEL,
            memory=LABEL,
            draws_on=TEXT,
            holds_arrays=FLAG,
            splits_segments=FLAG,
            process=SMALL,
        ),
        key=("process", "name"),
    ),
    # A tree of Python frames: a stack is its innermost frame's id. `site` is the id of the
    # innermost frame of the user's at or above this one.
    "stacks": FrameSpec(
        dict(id=SMALL, parent=SMALL, file=LABEL, line=SMALL, function=LABEL, site=SMALL),
        key=("id",),
    ),
    "sources": FrameSpec(dict(file=LABEL, line=SMALL, text=TEXT)),
    # What to call a file whose name means nothing to the user, such as a notebook cell's.
    "files": FrameSpec(dict(file=TEXT, label=TEXT, cell_id=TEXT), key=("file",)),
    # What cudaviz.holders() and cudaviz.ledger() said when the trace was taken, if asked.
    "holders": FrameSpec(
        dict(
            kind=LABEL,
            path=TEXT,
            bytes=INT,
            file=LABEL,
            line=SMALL,
            fix=TEXT,
            addr=INT,
            pool=LABEL,
            device=SMALL,
            detail=TEXT,
        )
    ),
    "ledger": FrameSpec(dict(part=LABEL, bytes=INT, device=SMALL, inferred=FLAG, detail=TEXT)),
}
