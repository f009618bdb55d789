"""The events of a Kineto trace that matter, gathered into columns by kind."""

import decimal
import re
from collections import defaultdict
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import field

from cudaviz.formats.chrome.events import Event, decode_args
from cudaviz.trace.schema import INT, TEXT

Triple = tuple[int, int, int]


class Device(msgspec.Struct):
    id: int | None = None
    name: str | None = None
    totalGlobalMem: int | None = None


class Distributed(msgspec.Struct):
    rank: int | None = None


class Envelope(msgspec.Struct):
    schemaVersion: int | None = None
    baseTimeNanoseconds: int = 0
    deviceProperties: list[Device] = []
    computeProperties: list[Device] = []
    distributedInfo: Distributed | None = None
    host_name: str | None = None
    cuda_driver_version: int | str | None = None
    cuda_runtime_version: int | str | None = None
    cupti_version: int | str | None = None


class _Work(msgspec.Struct, gc=False):
    device: int | None = None
    context: int | None = None
    stream: int | None = None
    correlation: int | None = None
    graph: int | None = field(default=None, name="graph id")


class _Kernel(_Work, gc=False):
    grid: Triple | None = None
    block: Triple | None = None
    registers: int | None = field(default=None, name="registers per thread")
    shared_bytes: int | None = field(default=None, name="shared memory")


class _Copy(_Work, gc=False):
    bytes: int | None = None
    source_device: int | None = field(default=None, name="fromDevice")
    source_context: int | None = field(default=None, name="fromContext")
    target_device: int | None = field(default=None, name="toDevice")
    target_context: int | None = field(default=None, name="toContext")
    in_device: int | None = field(default=None, name="inDevice")
    in_context: int | None = field(default=None, name="inContext")


class _Sync(_Work, gc=False):
    recorded_on: int | None = field(default=None, name="wait_on_stream")
    recorded_by: int | None = field(default=None, name="wait_on_cuda_event_record_corr_id")


class _Call(msgspec.Struct, gc=False):
    correlation: int | None = None


class _Memory(msgspec.Struct, gc=False):
    bytes: int = field(name="Bytes")
    device_type: int | None = field(default=None, name="Device Type")
    device: int | None = field(default=None, name="Device Id")
    addr: int | None = field(default=None, name="Addr")
    total_used: int | None = field(default=None, name="Total Allocated")
    total_reserved: int | None = field(default=None, name="Total Reserved")


class _Operator(msgspec.Struct, gc=False):
    call_stack: str | None = field(default=None, name="Call stack")


class _Named(msgspec.Struct, gc=False):
    name: str | None = None


class _Nothing(msgspec.Struct, gc=False):
    pass


_ARGS: dict[str, type[msgspec.Struct]] = {
    "kernel": _Kernel,
    "copy": _Copy,
    "sync": _Sync,
    "call": _Call,
    "memory": _Memory,
    "python": _Nothing,
    "call_stack": _Nothing,
    "annotation": _Nothing,
}
_KINDS = {
    "kernel": "kernel",
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), "copy"),
    "cuda_sync": "sync",
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), "call"),
    "python_function": "python",
    "user_annotation": "annotation",
    **dict.fromkeys(("cpu_op", "operator"), "operator"),
}
# Before Kineto, events had no category and the row told what they were.
_KINDS_BY_ROW: dict[object, str] = {"CPU functions": "annotation", "CUDA functions": "kernel"}
_MEMORY_NAMES = ("[memory]", "[OutOfMemory]")
# Until 2022, annotations were filed among the operators.
_OPERATOR_NAME = re.compile(r"::|Backward\d*$|^detach_?$")
_DIGITS = re.compile(r"-?\d{1,18}")
# Its own context, because the user's may have any precision.
_EXACT = decimal.Context(prec=40, Emax=18, traps=[decimal.Overflow, decimal.InvalidOperation])


class Records:
    """Tables with name, start_ns, end_ns, pid, tid and their kind's arguments."""

    def __init__(self) -> None:
        self.found = False
        self.before_kineto = False
        self.thread_names: dict[int | None, str | None] = {}
        self.process_names: dict[int | None, str | None] = {}
        self._batches: defaultdict[str, list[pa.Table]] = defaultdict(list)

    def add(self, events: list[Event]) -> None:
        by_kind: defaultdict[str | None, list[Event]] = defaultdict(list)
        for event in events:
            if event.ph == "X":
                by_kind[_kind(event.cat)].append(event)
            elif event.ph in ("i", "I") and event.name in _MEMORY_NAMES:
                by_kind["memory"].append(event)
            elif event.ph == "M" and event.name in ("thread_name", "process_name"):
                self._add_name(event)
        for event in by_kind.pop(None, ()):
            if kind := _KINDS_BY_ROW.get(event.pid):
                self.before_kineto = True
                by_kind[kind].append(event)
        self.found = self.found or bool(by_kind)
        self._sort_operators(by_kind.pop("operator", []), by_kind)
        for kind, chosen in by_kind.items():
            if kind and chosen:
                self._batches[kind].append(_table(kind, chosen))

    def take(self, kind: str, base_ns: int) -> pa.Table:
        """All records of a kind by their start, in ns since the epoch. They leave this object."""
        table = pa.concat_tables(self._batches.pop(kind, [_table(kind, [])])).combine_chunks()
        for column in ("start_ns", "end_ns"):
            times = pc.add_checked(table[column], pa.scalar(base_ns, INT))
            table = table.drop_columns(column).append_column(column, times)
        return table.take(pc.sort_indices(table["start_ns"]))

    def _add_name(self, event: Event) -> None:
        name = decode_args([event], _Named)[0].name
        if event.name == "thread_name":
            self.thread_names[_number(event.tid)] = name
        else:
            self.process_names[_number(event.pid)] = name

    @staticmethod
    def _sort_operators(
        operators: list[Event], by_kind: defaultdict[str | None, list[Event]]
    ) -> None:
        for event, args in zip(operators, decode_args(operators, _Operator), strict=True):
            if args.call_stack:
                by_kind["call_stack"].append(msgspec.structs.replace(event, name=args.call_stack))
            if _is_annotation(event.name, event.cat):
                by_kind["annotation"].append(event)


@lru_cache(256)
def _kind(category: str | None) -> str | None:
    return _KINDS.get((category or "").lower())


@lru_cache(4096)
def _is_annotation(name: str | None, category: str | None) -> bool:
    return bool(name and not _OPERATOR_NAME.search(name) and ("#" in name or category != "cpu_op"))


@lru_cache(4096)
def _number(row: int | str | None) -> int | None:
    """A pid or tid, which old traces give as text such as "25738" or "stream 7"."""
    if not isinstance(row, str):
        return row
    digits = _DIGITS.search(row)
    return int(digits[0]) if digits else None


def _table(kind: str, events: list[Event]) -> pa.Table:
    starts, ends = _spans(events, kind)
    columns = dict(
        name=pa.array([event.name for event in events], TEXT).dictionary_encode(),
        start_ns=starts,
        end_ns=ends,
        pid=pa.array([_number(event.pid) for event in events], INT),
        tid=pa.array([_number(event.tid) for event in events], INT),
    )
    if names := _ARGS[kind].__struct_fields__:
        try:
            args = decode_args(events, _ARGS[kind])
        except msgspec.ValidationError as error:
            cause = re.sub(r"\$\[\d+\]", "args", str(error))
            raise ValueError(f"in a {kind} event: {cause}") from None
        for name in names:
            columns |= _columns(name, list(map(attrgetter(name), args)))
    return pa.table(columns)


def _columns(name: str, values: list[Any]) -> dict[str, pa.Array]:
    if name not in ("grid", "block"):
        return {name: pa.array(values, INT)}
    return {
        f"{name}_{axis}": pa.array([triple and triple[index] for triple in values], INT)
        for index, axis in enumerate("xyz")
    }


def _spans(events: list[Event], kind: str) -> tuple[pa.Array, pa.Array]:
    """A negative duration marks an event that had not ended."""
    try:
        starts = pa.array([round(_EXACT.scaleb(event.ts, 3)) for event in events], INT)  # type: ignore[arg-type]
    except (TypeError, ValueError, ArithmeticError):
        raise ValueError(f"a {kind} event has no valid time (ts)") from None
    durations = np.array([event.dur for event in events], dtype=np.float64)
    if kind in ("kernel", "copy") and np.isnan(durations).any():
        raise ValueError(f"a {kind} event has no duration (dur)")
    nanoseconds = pc.round(pc.multiply(pa.array(durations, mask=~(durations >= 0)), 1000.0))
    return starts, pc.add_checked(starts, nanoseconds.cast(INT))
