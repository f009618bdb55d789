"""A Kineto trace's records as frames."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz._util.units import format_count
from cudaviz.formats.kineto.activity import Activity, origin
from cudaviz.formats.kineto.lines import Lines
from cudaviz.formats.kineto.memory import (
    host_frames,
    is_all_on_the_host,
    memory_frames,
    on_gpus,
    on_the_host,
)
from cudaviz.formats.kineto.records import Envelope, Records
from cudaviz.formats.pytorch import resources, stacks_frame
from cudaviz.trace.columns import ints, with_columns
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY, TraceInfo
from cudaviz.trace.intervals import time_span
from cudaviz.trace.tables import Tables

_NO_GPU = "This profile has no GPU events: it was not recorded with ProfilerActivity.CUDA."
_NO_MEMORY = "This profile has no GPU memory events"


def kineto_tables(records: Records, envelope: Envelope, title: str, repairs: int) -> Tables:
    def take(kind: str) -> pa.Table:
        return records.take(kind, int(envelope.baseTimeNanoseconds))

    python_calls, calls, syncs = take("python"), take("call"), take("sync")
    annotations = take("annotation").sort_by([("start_ns", "ascending"), ("end_ns", "descending")])
    all_memory = take("memory").sort_by("start_ns")
    memory = on_gpus(all_memory)
    is_hosts = is_all_on_the_host(all_memory)
    if is_hosts:
        memory = on_the_host(all_memory)
    lines = Lines(python_calls, take("call_stack"))
    activity = Activity(calls, lines)
    launches, copies = activity.launches(take("kernel")), activity.copies(take("copy"))
    for column, values in dict(time_ns=memory["start_ns"], **origin(memory, lines)).items():
        memory = memory.append_column(
            column, [values] if isinstance(values, np.ndarray) else values
        )
    devices = _devices(envelope)
    capacities = {each["id"]: each["total_bytes"] for each in devices}
    frames: dict[str, Any] = dict(
        launches=launches,
        copies=copies,
        graph_launches=activity.graph_launches(launches, copies),
        syncs=activity.syncs(syncs),
        event_records=activity.event_records(syncs),
        driver_calls=activity.driver_calls(),
        samples=lines.samples(),
        ranges=_ranges(annotations, lines),
        **host_frames(memory) if is_hosts else memory_frames(memory, capacities),
    )
    tables = Tables({**frames, "stacks": stacks_frame(lines.builder)})

    lacks = {} if is_hosts else {HOST_MEMORY: "A PyTorch profile holds no NumPy arrays."}
    if not (calls.num_rows or launches.num_rows or copies.num_rows):
        lacks[GPU_ACTIVITY] = _NO_GPU
    if is_hosts or not memory.num_rows:
        lacks[DEVICE_MEMORY] = f"{_NO_MEMORY}{_why_no_memory(envelope, all_memory, is_hosts)}."
    # Python's calls begin while the profiler starts, before it records anything else.
    start_ns, end_ns = time_span(tables.replace(samples=[], driver_calls=[]))
    if start_ns is None:
        start_ns, end_ns = time_span(tables)
    elif end_ns is not None:
        tables = tables.replace(
            **{
                name: _cut(tables.stored(name), start_ns, end_ns)
                for name in ("samples", "driver_calls")
            }
        )
    info = TraceInfo(
        source="kineto",
        title=title,
        start_ns=start_ns,
        end_ns=end_ns,
        lacks=lacks,
        notes=tuple(_notes(records, repairs, memory, python_calls, calls, launches)),
        devices=devices,
        versions=_versions(envelope),
        rank=envelope.distributedInfo.rank if envelope.distributedInfo else None,
    )
    pids = [
        pid for rows in (calls, annotations, memory) for pid in rows["pid"].unique().to_pylist()
    ]
    pid = next(filter(None, pids), None)
    process = dict(id=0, pid=pid, name=records.process_names.get(pid), host=envelope.host_name)
    return tables.replace(
        info,
        streams=resources(tables, "stream", "device", "context"),
        contexts=resources(tables, "context", "device"),
        threads=[
            {**row, "name": records.thread_names.get(row["id"])}
            for row in resources(tables, "thread")
        ],
        processes=[process | {"library": "torch"}],
    )


def _cut(spans: pa.Table, start_ns: int, end_ns: int) -> pa.Table:
    starts, ends = (ints(spans, name).clip(start_ns, end_ns) for name in ("start_ns", "end_ns"))
    return with_columns(spans, start_ns=starts, end_ns=ends).filter(starts < ends)


def _why_no_memory(envelope: Envelope, events: pa.Table, is_hosts: bool) -> str:
    if is_hosts:
        return ", so the memory shown is that of tensors on the host"
    if events.num_rows:
        return " that cudaviz reads, which are those of CUDA and ROCm"
    if envelope.profile_memory:
        return ": nothing was allocated or freed while it ran"
    return ": it was not recorded with profile_memory=True"


def _ranges(annotations: pa.Table, lines: Lines) -> dict[str, Any]:
    return dict(
        **{column: annotations[column] for column in ("name", "start_ns", "end_ns")},
        id=np.arange(annotations.num_rows),
        kind=pa.repeat("annotation", annotations.num_rows),
        **origin(annotations, lines),
    )


def _notes(
    records: Records,
    repairs: int,
    memory: pa.Table,
    python_calls: pa.Table,
    calls: pa.Table,
    launches: pa.Table,
) -> Iterator[str]:
    if repairs:
        yield f"The file is not valid JSON. It was mended in {format_count(repairs, 'place')}."
    if records.before_kineto:
        yield (
            "This profile is from before Kineto: its times count from its start, and its GPU "
            "events are whole operators, which nest, not kernels."
        )
    if python_calls.num_rows:
        yield "PyTorch's profiler gives the line where a function starts, not the line of the call."
    if memory["total_used"].null_count:
        yield (
            "Its memory events have no addresses or totals: blocks cannot be followed, and memory "
            "that was in use throughout is in no figure."
        )
    elif on_the_host(memory).num_rows:
        yield "PyTorch counts a tensor on the host only if a profiler saw it allocated."
    elif memory.num_rows:
        yield "Memory older than the profile, and all segments, are known only as totals."
    asked = pc.match_substring(calls["name"].unique().cast(pa.string()), "LaunchKernel")
    if pc.any(asked).as_py() and not launches.num_rows:
        yield "Kernels were launched, but the profiler got no record of them from the GPU."


def _devices(envelope: Envelope) -> tuple[dict[str, Any], ...]:
    return tuple(
        dict(id=device.id or index, name=device.name, total_bytes=device.totalGlobalMem)
        for index, device in enumerate(envelope.deviceProperties or envelope.computeProperties)
    )


def _versions(envelope: Envelope) -> dict[str, str]:
    versions = dict(
        driver=envelope.cuda_driver_version,
        runtime=envelope.cuda_runtime_version,
        cupti=envelope.cupti_version,
    )
    return {name: str(version) for name, version in versions.items() if version is not None}
