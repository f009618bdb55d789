"""A trace as Chrome trace events."""

from collections.abc import Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from cudaviz._util.files import StrPath, atomic_write
from cudaviz.formats.perfetto.reading import VERSION, Description
from cudaviz.trace.columns import Row, ints, known, label_codes, map_labels
from cudaviz.trace.intervals import time_span
from cudaviz.trace.memory import SIGNS
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.stacks import place
from cudaviz.trace.tables import Tables

_BATCH = 10_000
_COUNTERS = {"block": "used", "segment": "reserved"}
# The column that names an event, and its category. Kineto's words, where it has them.
_LOOKS = {
    "launches": ("kernel", "kernel"),
    "copies": ("kind", "gpu_memcpy"),
    "graph_launches": (None, "cuda_runtime"),
    "syncs": ("kind", "cuda_sync"),
    "compiles": ("name", "compile"),
    "driver_calls": ("kind", "cuda_driver"),
    "samples": (None, "python_function"),
    "ranges": ("name", "user_annotation"),
    "allocator": ("action", "memory"),
    "assertions": ("assertion_msg", "assertion"),
    "faults": ("error", "fault"),
    "checks": ("kind", "check"),
    "context_events": ("kind", "context"),
    "event_records": (None, "event_record"),
    "ooms": (None, "out_of_memory"),
}
# These overlap a thread's other calls.
_OWN_TRACKS = ("ranges", "compiles", "syncs", "driver_calls", "samples")


class Lane(NamedTuple):
    pid: int
    tid: int


class Lanes:
    """A Chrome process for each host process and each of its GPUs, a thread for each lane."""

    def __init__(self, tables: Tables) -> None:
        def names(frame: str) -> dict[tuple[int, int | None], str | None]:
            rows = tables.stored(frame).to_pylist()
            return {(row.get("process") or 0, row["id"]): row["name"] for row in rows}

        self._streams, self._threads = names("streams"), names("threads")
        self._processes = {id: name for (_, id), name in names("processes").items()}
        self._pids: dict[tuple[int, str], int] = {}
        self._lanes: dict[tuple[int, str, int], Lane] = {}
        self._open_ends: dict[Lane, list[int]] = {}

    def group(self, row: Row, *, gpu: bool) -> int:
        device = row.get("device")
        title = "Host" if not gpu else "GPU" if device is None else f"GPU {device}"
        return self._pids.setdefault((row.get("process", 0), title), len(self._pids) + 1)

    def thread(self, row: Row, purpose: str = "") -> Lane:
        thread = row.get("thread")
        name = self._threads.get((row.get("process", 0), thread))
        title = "unknown thread" if thread is None else f"thread {thread}"
        return self._lane(self.group(row, gpu=False), _joined(title, name, purpose), 0)

    def stream(self, row: Row, start_ns: int, end_ns: int) -> Lane:
        """Perfetto drops slices that overlap in one track, so those get further tracks."""
        stream, pid = row.get("stream"), self.group(row, gpu=True)
        name = self._streams.get((row.get("process", 0), stream))
        title = _joined("unknown stream" if stream is None else f"stream {stream}", name)
        ends = self._open_ends.setdefault(self._lane(pid, title, 0), [])
        level = next((level for level, end in enumerate(ends) if end <= start_ns), len(ends))
        ends[level : level + 1] = [end_ns]
        return self._lane(pid, title, level)

    def _lane(self, pid: int, title: str, level: int) -> Lane:
        key = (pid, title, level)
        if key not in self._lanes:
            # Perfetto takes a thread whose tid equals its pid for the process itself.
            self._lanes[key] = Lane(pid, 1_000_000 + len(self._lanes))
        return self._lanes[key]

    def metadata(self) -> Iterator[Row]:
        for (process, title), pid in self._pids.items():
            args = {"name": _joined(title, self._processes.get(process))}
            yield dict(ph="M", name="process_name", pid=pid, tid=0, args=args)
        for (_, title, level), lane in self._lanes.items():
            args = {"name": _joined(title, "overlapping" if level else None)}
            yield dict(ph="M", name="thread_name", **lane._asdict(), args=args)


def _joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def write_perfetto(tables: Tables, path: StrPath) -> None:
    """Times count from `baseTimeNanoseconds`, which keeps their nanoseconds in a float."""
    export = _Export(tables)
    rows = {name: table.num_rows for name, table in tables.filled.items()}
    envelope = dict(
        displayTimeUnit="ns",
        baseTimeNanoseconds=export.base_ns,
        cudaviz=Description(VERSION, tables.info, rows),
    )
    encoder, events, separator = msgspec.json.Encoder(), export.events(), b"\n"
    with atomic_write(path) as file:
        file.write(encoder.encode(envelope).removesuffix(b"}") + b',"traceEvents":[')
        while batch := list(islice(events, _BATCH)):
            file.write(separator + b",\n".join(map(encoder.encode, batch)))
            separator = b",\n"
        file.write(b"\n]}\n")


class _Export:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._lanes = Lanes(tables)
        self._flow_ids = count(1)
        bounds = (tables.info.start_ns, tables.info.end_ns, *time_span(tables))
        times = [bound for bound in bounds if bound is not None]
        self.base_ns, self._end_ns = min(times, default=0), max(times, default=0)
        graphs = _rows(tables.stored("graph_launches"))
        self._graphs = {(row.get("process"), row.get("correlation")) for row in graphs}

    def events(self) -> Iterator[Row]:
        gpu_lanes = self._gpu_lanes()
        for frame in self._tables.filled:
            for index, row in enumerate(_rows(self._tables.arrow(frame))):
                lane = gpu_lanes[frame][index] if frame in gpu_lanes else None
                event = self._event(frame, row, index, lane)
                yield {**event, "frame": frame, "args": row}
                if lane and "launch_ns" in row:
                    yield from self._launch(event, row)
        yield from self._counters()
        yield from self._lanes.metadata()

    def _gpu_lanes(self) -> dict[str, list[Lane | None]]:
        """Lanes are dealt in order of start, while rows are written in their own order."""
        launches, copies = self._tables.stored("launches"), self._tables.stored("copies")
        columns = ["process", "device", "stream", "start_ns", "end_ns"]
        work = pa.concat_tables(rows.select(columns) for rows in (launches, copies))
        ran = np.flatnonzero(known(work, "start_ns") & known(work, "end_ns"))
        ran = ran[np.argsort(ints(work, "start_ns")[ran], kind="stable")]
        lanes: list[Lane | None] = [None] * work.num_rows
        for index, row in zip(ran, _rows(work.take(ran)), strict=True):
            lanes[index] = self._lanes.stream(row, row["start_ns"], row["end_ns"])
        return dict(launches=lanes[: launches.num_rows], copies=lanes[launches.num_rows :])

    def _event(self, frame: str, row: Row, index: int, gpu_lane: Lane | None) -> Row:
        if not FRAMES[frame].times:
            return dict(ph="M", name="cudaviz_row", pid=0, tid=0)
        column, category = _LOOKS.get(frame, (None, frame))
        name = row.get(column or "") or ("graph launch" if frame == "graph_launches" else category)
        if frame == "copies" and name == "memset":
            category = "gpu_memset"
        elif frame == "syncs" and name != "stream_wait_event":
            name = f"wait for {name}"
        elif frame == "samples":
            name = place(self._tables, row.get("file"), row.get("line"))
        if gpu_lane:
            return self._slice(name, category, gpu_lane, row["start_ns"], row["end_ns"])
        lane = self._lanes.thread(row, frame.replace("_", " ") if frame in _OWN_TRACKS else "")
        times = [row[column] for column in FRAMES[frame].times if column in row]
        if FRAMES[frame].open_ended and times:
            end_ns: int = row.get(FRAMES[frame].times[-1], self._end_ns)
            return self._slice(name, category, lane, times[0], end_ns)
        if len(times) == len(FRAMES[frame].times) == 2:
            return self._slice(name, category, lane, *times)
        # Without times, a microsecond stands for each row.
        at = self._microseconds(times[0]) if times else index + 1
        return dict(ph="i", s="t", cat=category, name=name, pid=lane.pid, tid=lane.tid, ts=at)

    def _launch(self, work: Row, row: Row) -> Iterator[Row]:
        """The host's call, and the arrow from it to the GPU's work."""
        lane, start_ns = self._lanes.thread(row), row["launch_ns"]
        if (row.get("process"), row.get("correlation", -1)) not in self._graphs:
            name = "launch" if work["cat"] == "kernel" else "copy"
            end_ns = row.get("return_ns") or start_ns
            call = self._slice(name, "cuda_runtime", lane, start_ns, end_ns)
            shown = ("kernel", "kind", "correlation", "file", "line")
            yield {**call, "args": {key: row[key] for key in shown if key in row}}
        flow = dict(cat="ac2g", name="launch", id=next(self._flow_ids))
        yield dict(ph="s", **flow, pid=lane.pid, tid=lane.tid, ts=self._microseconds(start_ns))
        yield dict(ph="f", bp="e", **flow, pid=work["pid"], tid=work["tid"], ts=work["ts"])

    def _counters(self) -> Iterator[Row]:
        """Used and reserved bytes of each pool on each device."""
        baseline, allocator = self._tables.stored("baseline"), self._tables.stored("allocator")
        columns = ["process", "device", "pool", "bytes"]
        rows = pa.concat_tables(table.select(columns) for table in (baseline, allocator))
        keys = [ints(rows, "process"), ints(rows, "device", -1), label_codes(rows, "pool")[0]]
        owners = np.unique(np.stack(keys, axis=1), axis=0, return_inverse=True)[1].ravel()
        elapsed = (ints(allocator, "time_ns", self.base_ns) - self.base_ns) / 1000
        steps = np.where(known(allocator, "time_ns"), elapsed, np.arange(len(elapsed)) + 1)
        times = np.concatenate((np.zeros(baseline.num_rows), steps))
        for level, title in _COUNTERS.items():
            at_start = map_labels(baseline, "level", {level: 1})
            signs = np.concatenate((at_start, map_labels(allocator, "action", SIGNS[level])))
            changes = signs * ints(rows, "bytes")
            for owner in np.unique(owners[signs != 0]):
                own = np.flatnonzero((owners == owner) & (signs != 0))
                row = next(_rows(rows.slice(own[0], 1)))
                name = f"{row.get('pool', 'memory')} {title}"
                pid = self._lanes.group(row, gpu="device" in row)
                values = np.cumsum(np.append(0, changes[own])).tolist()
                older = int(np.count_nonzero(own < baseline.num_rows))
                for at, value in zip(
                    chain([0], times[own[older:]].tolist()), values[older:], strict=True
                ):
                    yield dict(ph="C", name=name, pid=pid, tid=0, ts=at, args={"bytes": value})

    def _slice(self, name: str, category: str, lane: Lane, start_ns: int, end_ns: int) -> Row:
        span = dict(ts=self._microseconds(start_ns), dur=max(end_ns - start_ns, 0) / 1000)
        return dict(ph="X", cat=category, name=name, pid=lane.pid, tid=lane.tid, **span)

    def _microseconds(self, time_ns: int) -> float:
        return (time_ns - self.base_ns) / 1000


def _rows(table: pa.Table) -> Iterator[Row]:
    """Without their nulls."""
    names = [name for name in table.column_names if table[name].null_count < table.num_rows]
    names = names or table.column_names[:1]
    for batch in table.select(names).to_batches(_BATCH):
        for values in zip(*map(_values, batch.columns), strict=True):
            yield {name: v for name, v in zip(names, values, strict=True) if v is not None}


def _values(column: pa.Array) -> list[object]:
    plain = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    values: list[object] = plain.to_pylist()
    return values
