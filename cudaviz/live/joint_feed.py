"""Recordings of several processes, joined while they run."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cudaviz._util import internal_errors
from cudaviz._util.units import format_duration
from cudaviz.live.clocks import Offset
from cudaviz.live.feed import Broadcaster, Listener
from cudaviz.live.store import Store
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY, TraceInfo
from cudaviz.trace.merging import Renumbering, in_process, interleaved, merged_info
from cudaviz.trace.tables import Tables

_EVERYTHING = (DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY)


@dataclass
class _Member:
    """One process. `row` is its row of `processes`, under the id that it gave itself."""

    store: Store
    offset: Offset
    row: dict[str, Any]
    info: TraceInfo


class JointFeed(Broadcaster):
    """A `Feed` on this process's clock. Its members share `max_bytes` equally."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self.errors = Counter[str]()
        self._max_bytes = max_bytes
        self._renumbering = Renumbering()
        self._members: dict[str, _Member] = {}
        self._unpublished: list[Tables] = []
        self._start_ns = time.time_ns()
        self._end_ns: int | None = None

    def add(self, key: str, name: str, offset: Offset, batches: Sequence[Tables]) -> None:
        """Batches of the process `key`, whose clock `offset` leads to this one."""
        with self.lock:
            if key not in self._members:
                info = TraceInfo()
                self._members[key] = _Member(Store(info), offset, {"id": 0}, info)
                for member in self._members.values():
                    member.store.max_bytes = self._max_bytes // len(self._members)
            member = self._members[key]
            described, member.offset = dict(member.row), offset
            for batch in batches:
                for row in batch.stored("processes").to_pylist():
                    member.row |= row
                member.info = batch.info
                self._keep(key, batch.replace(processes=[]))
            member.row |= dict(name=name, clock_offset_ns=offset.ns, clock_error_ns=offset.error_ns)
            if member.row != described:
                self._describe(key)

    def end(self, key: str) -> None:
        """The process has sent everything."""
        self._close(key, complete=True)

    def lose(self, key: str, note: str) -> None:
        """The process will send no more, although it had more."""
        self._close(key, complete=False, notes=(*self._members[key].info.notes, note))

    def refuse(self, key: str, reason: str) -> None:
        """The process could not record."""
        self._close(key, complete=False, lacks=dict.fromkeys(_EVERYTHING, reason))

    def publish(self, *, last: bool = False) -> None:
        """Tell the listeners of all that was added since the last call, as one batch."""
        with self.lock:
            parts, self._unpublished = self._unpublished, []
            if last:
                self._end_ns = time.time_ns()
            if self.listeners and (parts or last):
                infos = [member.info for member in self._members.values()]
                self._tell(interleaved(parts, self._info(infos)))

    def snapshot(self) -> Tables:
        with self.lock:
            parts = [member.store.snapshot() for member in self._members.values()]
            return interleaved(parts, self._info([part.info for part in parts]))

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        with self.lock:
            # Or else the new listener would get these rows twice.
            self.publish()
            return super().subscribe(listener)

    def _keep(self, key: str, batch: Tables) -> None:
        member = self._members[key]
        batch = self._renumbering.apply(key, in_process(batch, member.row["id"]), member.offset.ns)
        member.store.add(batch)
        self._unpublished.append(batch)

    def _describe(self, key: str) -> None:
        member = self._members[key]
        self._keep(key, Tables({"processes": [member.row]}, member.info))

    def _close(self, key: str, *, complete: bool, **changes: Any) -> None:
        with self.lock:
            member = self._members[key]
            member.row["complete"] = complete
            member.info = member.info.replace(complete=complete, **changes)
            self._describe(key)

    def _info(self, infos: Sequence[TraceInfo]) -> TraceInfo:
        members = self._members.values()
        names = (member.row["name"] for member in members)
        info = merged_info(list(zip(names, infos, strict=True)))
        if not members:
            info = info.replace(lacks=dict.fromkeys(_EVERYTHING, "No worker has joined."))
        notes = info.notes + internal_errors.notes(self.errors)
        if error_ns := max((member.offset.error_ns for member in members), default=0):
            notes += (f"Clocks are aligned to the client's to within {format_duration(error_ns)}.",)
        span = dict(start_ns=self._start_ns, end_ns=self._end_ns)
        return info.replace(title="Dask cluster", notes=notes, **span)
