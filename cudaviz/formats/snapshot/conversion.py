"""A snapshot's records as frames."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz._util.gc_pause import gc_paused
from cudaviz._util.units import format_count
from cudaviz.formats.file_errors import corrupt, not_a_trace
from cudaviz.formats.pytorch import resources, stack_builder, stacks_frame
from cudaviz.formats.snapshot.records import (
    Annotation,
    Entry,
    FrameRecord,
    Frames,
    Inferred,
    PinnedMemory,
    Segment,
    Snapshot,
)
from cudaviz.formats.snapshot.rewinding import rewind
from cudaviz.formats.snapshot.unpickling import load_plain_data
from cudaviz.formats.source import Source
from cudaviz.trace.columns import conform, is_label, known
from cudaviz.trace.info import EXPANDABLE, GPU_ACTIVITY, HOST_MEMORY, TIMES, TraceInfo
from cudaviz.trace.intervals import time_span
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.merging import interleaved
from cudaviz.trace.pools import PINNED, TORCH, Pool, PoolSet
from cudaviz.trace.schema import ACTIONS, FRAMES, INT, SMALL
from cudaviz.trace.stacks import Frame
from cudaviz.trace.tables import Tables

_PINNED = Pool("pinned", TORCH.library, PINNED)
_NATIVE_FILE = re.compile(r"^\?*$|\.(c|cc|cpp|cxx|cu|cuh|h|hpp|inc|tcc|S|o|dll|so(\.\d+)*)$")


class _Stacks:
    """Interns the Python frames of entries. C++ frames are left out."""

    def __init__(self) -> None:
        self.builder = stack_builder(shortened=False)
        self._by_identities: dict[tuple[int, ...], int | None] = {}

    def id_of(self, frames: Frames) -> int | None:
        if not frames:
            return None
        if not isinstance(frames, list | tuple):
            raise ValueError("an entry's frames are not a list")
        identities = tuple(map(id, frames))
        if identities not in self._by_identities:
            self._by_identities[identities] = self.builder.intern(
                Frame(frame.filename, frame.line or 0, frame.name)
                for frame in reversed(msgspec.convert(frames, list[FrameRecord]))
                if not _NATIVE_FILE.search(frame.filename)
            )
        return self._by_identities[identities]


def snapshot_tables(snapshot: Snapshot, pinned: PinnedMemory | None, title: str) -> Tables:
    """Raises ValueError where the snapshot contradicts itself."""
    stacks = _Stacks()
    baselines, histories, ooms = [FRAMES["baseline"].empty], [], []
    unknown_actions: set[str] = set()
    pools = {}
    for pool, device, segments, entries in _allocators(snapshot, pinned or PinnedMemory()):
        unknown_actions |= {entry.action for entry in entries} - {*ACTIONS, "annotate"}
        rewound = rewind(segments, [entry for entry in entries if entry.action in ACTIONS])
        owner = dict(pool=pool.name, device=device, process=0)
        levels = ["segment"] * len(rewound.segments) + ["block"] * len(rewound.blocks)
        start = _columns(rewound.segments + rewound.blocks, owner, stacks)
        baselines.append(conform("baseline", {**start, "level": levels}))
        actions = [entry.action for entry in rewound.history]
        rows = _columns(rewound.history, owner, stacks)
        histories.append(conform("allocator", {**rows, "action": actions}))
        ooms += _ooms(baselines[-1], histories[-1], rewound.history, str(pool.name))
        if segments or entries:
            pools[pool] = dict(pool._asdict(), process=0)

    parts = [Tables({"allocator": history}) for history in histories]
    frames = dict(
        baseline=pa.concat_tables(baselines).combine_chunks(),
        allocator=interleaved(parts, TraceInfo()).stored("allocator"),
        ooms=sorted(ooms, key=lambda row: row["time_ns"] or 0),
        ranges=_ranges(snapshot.external_annotations),
        pools=list(pools.values()),
        stacks=stacks_frame(stacks.builder),
    )
    tables = Tables(frames)
    info = _describe(tables, snapshot, title, unknown_actions)
    if pinned is None:
        note = "Pinned host memory was left out, as this cudaviz does not know its layout."
        info = info.replace(notes=(*info.notes, note))
    return tables.replace(info, streams=_streams(tables))


def _allocators(
    snapshot: Snapshot, pinned: PinnedMemory
) -> Iterator[tuple[Pool, int | None, list[Segment], list[Entry]]]:
    traces = dict(enumerate(snapshot.device_traces))
    devices = {segment.device for segment in snapshot.segments}
    for device in sorted(devices | {device for device, trace in traces.items() if trace}):
        segments = [segment for segment in snapshot.segments if segment.device == device]
        yield TORCH, device, segments, traces.get(device, [])
    parts = ([part] if isinstance(part, Entry) else part for part in pinned.host_traces)
    yield _PINNED, None, pinned.host_segments, [entry for part in parts for entry in part]


def _columns(entries: list[Entry], owner: dict[str, Any], stacks: _Stacks) -> dict[str, Any]:
    def sizes(*left_out: str) -> pa.Array:
        return pa.array([None if e.action in left_out else e.size for e in entries], INT)

    # In an oom, `addr` is the device's free bytes; a snapshot entry's numbers mean nothing.
    addresses = [None if entry.action in ("oom", "snapshot") else entry.addr for entry in entries]
    segment_actions = (action for action in ACTIONS if action.startswith("segment"))
    return dict(
        time_ns=pc.multiply(pa.array([entry.time_us for entry in entries], INT), 1000),
        addr=pa.array(addresses, INT),
        bytes=sizes("snapshot"),
        requested_bytes=sizes("snapshot", "oom", *segment_actions),
        stream=pa.array([entry.stream for entry in entries], INT),
        inferred=[isinstance(entry, Inferred) for entry in entries],
        stack_id=pa.array([stacks.id_of(entry.frames) for entry in entries], SMALL),
        **{column: pa.repeat(value, len(entries)) for column, value in owner.items()},
    )


def _ooms(
    baseline: pa.Table, history: pa.Table, entries: list[Entry], pool: str
) -> list[dict[str, Any]]:
    failures = np.flatnonzero(is_label(history, "action", "oom"))
    used, reserved = (
        running_bytes(baseline, history, each, PoolSet.named(pool)) for each in ("block", "segment")
    )
    shared = ["time_ns", "bytes", "pool", "stream", "process", "device", "stack_id"]
    return [
        dict(
            **row,
            used_bytes=int(used[index]),
            reserved_bytes=int(reserved[index]),
            device_free_bytes=entries[index].device_free,
        )
        for index, row in zip(
            failures, history.select(shared).take(failures).to_pylist(), strict=True
        )
    ]


def _ranges(annotations: list[Annotation]) -> list[dict[str, Any]]:
    ranges: list[dict[str, Any]] = []
    started: defaultdict[tuple[int | None, str], list[dict[str, Any]]] = defaultdict(list)
    for annotation in annotations:
        same = started[annotation.device, annotation.name]
        if annotation.stage == "START":
            row = dict(name=annotation.name, kind="annotation", device=annotation.device, process=0)
            ranges.append({**row, "id": len(ranges), "start_ns": annotation.time_us * 1000})
            same.append(ranges[-1])
        elif annotation.stage == "END" and same:
            same.pop()["end_ns"] = annotation.time_us * 1000
    return sorted(ranges, key=lambda row: row["start_ns"])


def _streams(tables: Tables) -> list[dict[str, Any]]:
    """A snapshot knows a stream by its handle. Every device's default stream has the handle 0."""
    kinds = {0: "legacy", 1: "legacy", 2: "per_thread"}
    return [
        {**row, "handle": row["id"], "kind": kinds.get(row["id"], "created")}
        for row in resources(tables, "stream", "device")
    ]


def _describe(
    tables: Tables, snapshot: Snapshot, title: str, unknown_actions: set[str]
) -> TraceInfo:
    allocator = tables.stored("allocator")
    lacks = {
        GPU_ACTIVITY: "A memory snapshot holds no kernels or copies.",
        HOST_MEMORY: "A memory snapshot holds no NumPy arrays.",
    }
    start_ns = end_ns = None
    if allocator.num_rows and known(allocator, "time_ns").all():
        start_ns, end_ns = time_span(tables)
    else:
        lacks[TIMES] = "This snapshot has no times, only the order of its events."
    return TraceInfo(
        source="snapshot",
        title=title,
        start_ns=start_ns,
        end_ns=end_ns,
        lacks=lacks,
        notes=tuple(_notes(tables, TIMES in lacks, unknown_actions)),
        devices=_devices(snapshot.segments),
    )


def _notes(tables: Tables, timeless: bool, unknown_actions: set[str]) -> Iterator[str]:
    allocator = tables.stored("allocator")
    if not allocator.num_rows:
        yield (
            "This snapshot has no history, so its peaks are its final state. To get one, call "
            "torch.cuda.memory._record_memory_history() early in the program."
        )
    elif tables.stored("baseline").num_rows:
        yield (
            "The history began with memory already in use. That state was rebuilt from the end; "
            "earlier peaks are unknown."
        )
    if inferred := pc.sum(allocator["inferred"]).as_py():
        yield (
            f"The history skips {format_count(inferred, 'entry', 'entries')} that the others "
            "prove. Their times are inferred, so peaks are estimates."
        )
    if timeless and pc.count_distinct(allocator["device"]).as_py() > 1:
        yield "Without times, the devices' events cannot be interleaved, so one follows another."
    if unknown_actions:
        yield f"Entries of unknown actions were left out: {', '.join(sorted(unknown_actions))}."


def _devices(segments: list[Segment]) -> tuple[dict[str, Any], ...]:
    """`allocated_bytes` is torch.cuda.memory_allocated(): rounded, and known only at the end."""
    allocated: dict[int, int] = {}
    for segment in segments:
        sizes = (block.size for block in segment.blocks if block.state == "active_allocated")
        allocated[segment.device] = allocated.get(segment.device, 0) + sum(sizes)
    expandable = {segment.device for segment in segments if segment.is_expandable}
    return tuple(
        dict(id=id, allocated_bytes=size, **({EXPANDABLE: True} if id in expandable else {}))
        for id, size in sorted(allocated.items())
    )


def read_snapshot(source: Source) -> Tables:
    with gc_paused():
        data = load_plain_data(source)
        # Pickling torch.cuda.memory_snapshot() gives the segments alone.
        if isinstance(data, list) and all(isinstance(x, dict) and "blocks" in x for x in data[:1]):
            data = {"segments": data}
        if not isinstance(data, dict) or "segments" not in data:
            raise not_a_trace(source.name, "it is a pickle, but not of a memory snapshot")
        try:
            pinned = _pinned_memory(data)
            data = msgspec.convert(data, Snapshot)
            return snapshot_tables(data, pinned, PurePath(source.name).name)
        except (msgspec.ValidationError, ValueError, OverflowError) as error:
            raise corrupt(source.name, error) from None


def _pinned_memory(data: object) -> PinnedMemory | None:
    """None if its layout is unknown, which must not cost the user the devices' memory."""
    try:
        return msgspec.convert(data, PinnedMemory)
    except msgspec.ValidationError:
        return None
