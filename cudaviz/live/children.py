"""Makes the batches of child processes part of their parent's recording."""

import platform
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from cudaviz.live.uplink import Delivery, Sender
from cudaviz.trace.columns import conform, ints, is_label, with_columns
from cudaviz.trace.info import OPERANDS, SAMPLES, TraceInfo
from cudaviz.trace.memory import live_before
from cudaviz.trace.merging import RenumberingOfChildren, merged_info
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables, concat

# Of the children that have only samples, as a DataLoader's workers do, later ones share one row.
MOST_SAMPLED = 16
# No pid is as large as this.
_SHARED_ID = 1 << 22
_SHARED_NAME = "more workers"
_OF_SAMPLES = ("samples", "threads", "stacks", "sources", "texts", "files")
_FEWEST_ROWS_BETWEEN_PAIRINGS = 4000
_KILLED = "This process was killed. What it had sent is kept, and its last moments are missing."
_SILENT = "This process did not answer when the recording stopped, so its last moments are missing."


@dataclass
class _Child:
    sender: Sender
    info: TraceInfo = field(default_factory=TraceInfo)
    # Its id in `processes`, once it has shown something.
    id: int | None = None
    # The rows that wait for it to have an id of its own.
    held: Tables = field(default_factory=Tables)
    gpus: list[int] | None = None
    has_user_line: bool = False
    # The user's frame that multiprocessing forked it under.
    inherited_sites: set[int] = field(default_factory=set)
    has_ended: bool = False
    # Enough to tell what is live.
    memory: Tables = field(default_factory=Tables)
    mapping_pools: set[str] = field(default_factory=set)
    row: dict[str, Any] = field(default_factory=dict)


class Children:
    def __init__(self, own_id: int, own_stacks: int) -> None:
        self.pids: set[int] = set()
        self._running: dict[int, _Child] = {}
        self._shown: list[_Child] = []
        self._ids, self._sampled = {own_id}, 0
        self._failures: dict[str, None] = {}
        self._renumbering = RenumberingOfChildren(own_stacks)
        self._described: tuple[TraceInfo, TraceInfo] | None = None

    @property
    def running_pids(self) -> list[int]:
        return [child.sender.pid for child in list(self._running.values())]

    def of_parent(self, batch: Tables) -> Tables:
        """Each of the parent's own batches must pass through here."""
        return self._renumbering.of_parent(batch)

    def take(self, delivery: Delivery) -> list[Tables]:
        """The rows that a message adds to the recording."""
        key, sender, batch = delivery
        self._described = None
        if sender is None:
            return self._lose(key, _KILLED, has_exited=True) if key in self._running else []
        if sender.failure:
            why = f"A child process could not record. Install this cudaviz for it: {sender.failure}"
            self._failures[why] = None
            return []
        child = self._running.setdefault(key, _Child(sender))
        self.pids.add(sender.pid)
        child.sender = sender
        if batch is None:
            return []
        child.info = batch.info
        for row in batch.stored("processes").to_pylist():
            child.gpus = row["gpus"]
        parts = self._rows(key, _with_own_lines(child, _with_baseline_as_events(batch)))
        if child.info.end_ns is not None:
            parts += self._end(key, child.info.end_ns if child.info.ends_with_program else None)
        return parts

    def give_up(self) -> list[Tables]:
        """The last rows of those that have not ended, unless they joined only this moment."""
        self._described = None
        silent = [key for key, child in self._running.items() if child.info.start_ns is not None]
        parts = [part for key in silent for part in self._lose(key, _SILENT)]
        self._running.clear()
        return parts

    def described(self, own: TraceInfo) -> TraceInfo:
        """`own`, with what the children say."""
        if self._described is None or self._described[0] != own:
            self._described = own, self._describe(own)
        return self._described[1]

    def _describe(self, own: TraceInfo) -> TraceInfo:
        if not self._shown:
            return own.replace(notes=(*own.notes, *self._failures))
        named = [(each.sender.name, _as_it_counts(each, own)) for each in self._shown]
        joint = merged_info([(own.title or "the parent", own), *named])
        devices = [joint.devices, own.devices, *(info.devices for _, info in named)]
        return own.replace(
            source="cupy" if "cupy" in joint.sources else own.source,
            devices=max(devices, key=len),
            notes=(*joint.notes, *self._failures),
            complete=joint.complete,
            lacks=joint.lacks,
            lost_events=joint.lost_events,
            versions=joint.versions,
            switches=joint.switches,
        )

    def _rows(self, key: int, batch: Tables) -> list[Tables]:
        child, batch = self._running[key], batch.replace(processes=[])
        if child.id in (None, _SHARED_ID):
            stacks = batch.stored("stacks")
            child.has_user_line |= stacks["site"].null_count < stacks.num_rows
            has_events = any(FRAMES[name].times for name in batch.filled.keys() - {"samples"})
            batch = concat([child.held, batch], batch.info)
            if has_events or (child.has_user_line and self._sampled < MOST_SAMPLED):
                self._sampled += not has_events
                self._show(child)
            elif child.has_user_line:
                return self._shared_rows(key, batch)
            else:
                # A launcher or a library's helper, unless more comes.
                child.held = batch.replace(samples=[])
                return []
        return [self._own_rows(key, batch), *self._process_row(child)]

    def _show(self, child: _Child) -> None:
        child.id, child.held = child.sender.pid, Tables()
        while child.id in self._ids:
            child.id += _SHARED_ID
        self._ids.add(child.id)
        self._shown.append(child)

    def _shared_rows(self, key: int, batch: Tables) -> list[Tables]:
        child = self._running[key]
        child.id = _SHARED_ID
        child.held = batch.replace(samples=[], stacks=[], sources=[], texts=[], files=[])
        row = dict(id=_SHARED_ID, name=_SHARED_NAME, host=platform.node(), has_operands=False)
        shared = Tables({name: batch.stored(name) for name in _OF_SAMPLES})
        return [self._own_rows(key, shared), Tables({"processes": [row]})]

    def _own_rows(self, key: int, batch: Tables) -> Tables:
        child, batch = self._running[key], self._renumbering.apply(key, batch)
        owned = {
            name: with_columns(rows, process=np.full(rows.num_rows, child.id, np.int32))
            for name, rows in batch.filled.items()
            if "process" in rows.column_names
        }
        if (events := owned.get("allocator")) is not None:
            maps = events.filter(is_label(events, "action", "segment_map"))
            child.mapping_pools.update(maps["pool"].to_pylist())
            child.memory = child.memory.extended({"allocator": events})
            unpaired, live = (child.memory.stored(n).num_rows for n in ("allocator", "baseline"))
            if unpaired > max(_FEWEST_ROWS_BETWEEN_PAIRINGS, live):
                child.memory = Tables({"baseline": _live(child.memory)})
        return batch.replace(None, **owned)

    def _process_row(self, child: _Child, end_ns: int | None = None) -> list[Tables]:
        """If it has changed."""
        row = dict(
            id=child.id,
            name=child.sender.name,
            host=platform.node(),
            pid=child.sender.pid,
            complete=child.info.complete if child.has_ended else None,
            has_operands=child.info.switches.get(OPERANDS) == "on",
            gpus=child.gpus,
            exit_ns=end_ns,
        )
        is_new, child.row = row != child.row, row
        return [Tables({"processes": [row]})] if is_new else []

    def _lose(self, key: int, note: str, *, has_exited: bool = False) -> list[Tables]:
        child, parts = self._running[key], []
        child.info = child.info.replace(complete=False, notes=(*child.info.notes, note))
        if child.id in (None, _SHARED_ID):
            held = child.held
            self._show(child)
            parts.append(self._own_rows(key, held))
        return parts + self._end(key, child.sender.sent_ns if has_exited else None)

    def _end(self, key: int, exit_ns: int | None) -> list[Tables]:
        child = self._running.pop(key)
        child.has_ended, memory, child.memory = True, child.memory, Tables()
        if child.id in (None, _SHARED_ID):
            return []
        parts = self._process_row(child, exit_ns)
        if exit_ns is not None and memory.filled:
            # Or workers that ran one after another would add up to one peak.
            live = _live(memory).drop_columns(["stack_id", "thread"])
            is_mapped = is_label(live, "pool", *child.mapping_pools)
            segments = np.where(is_mapped, "segment_unmap", "segment_free")
            parts.append(Tables({"allocator": _events(live, "free_completed", segments, exit_ns)}))
        return parts


def _as_it_counts(child: _Child, own: TraceInfo) -> TraceInfo:
    """A process that never used CUDA lacks nothing of the GPU."""
    info = child.info
    if child.sender.uses_gpu:
        return info
    lacks = own.lacks | {key: why for key, why in info.lacks.items() if key == SAMPLES}
    return info.replace(source=own.source, lacks=lacks, switches=own.switches)


def _live(memory: Tables) -> pa.Table:
    return live_before(memory, memory.stored("allocator").num_rows)


def _with_own_lines(child: _Child, batch: Tables) -> Tables:
    """A forked worker still has its parent's frames, but waits for tasks on no line of theirs."""
    if "stacks" not in batch.filled:
        return batch
    stacks = batch.stored("stacks")
    for frame in stacks.filter(is_label(stacks, "function", "_bootstrap")).to_pylist():
        if frame["file"].endswith("multiprocessing/process.py") and frame["site"]:
            child.inherited_sites.add(frame["site"])
    sites = ints(stacks, "site")
    is_blank = np.isin(sites, [0, *child.inherited_sites]) & (sites != ints(stacks, "id"))
    return batch.replace(stacks=with_columns(stacks, site=pa.array(sites, mask=is_blank)))


def _with_baseline_as_events(batch: Tables) -> Tables:
    """What a child held as it joined was not there when the recording began."""
    if "baseline" not in batch.filled:
        return batch
    older = _events(batch.stored("baseline"), "alloc", "segment_alloc", batch.info.start_ns or 0)
    return batch.replace(
        baseline=[], allocator=pa.concat_tables([older, batch.stored("allocator")])
    )


def _events(live: pa.Table, of_block: str, of_segment: Any, time_ns: int) -> pa.Table:
    """An inferred allocator row for each row of a baseline."""
    shared = {name: live[name] for name in live.column_names if name in FRAMES["allocator"].columns}
    actions = np.where(is_label(live, "level", "block"), of_block, of_segment)
    own = dict(time_ns=np.full(len(live), time_ns), inferred=np.ones(len(live), bool))
    rows = conform("allocator", shared | own | dict(action=actions.tolist()))
    return rows.filter(ints(rows, "bytes") >= 0)
