"""Traces of several processes as one."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz._util.units import format_count
from cudaviz.errors import ArgumentError
from cudaviz.trace.columns import Ints, ints, known, reordered, with_columns
from cudaviz.trace.gpus import cards_of
from cudaviz.trace.info import (
    DEVICE_MEMORY,
    HOST_MEMORY,
    IN_PART,
    OPERANDS,
    TIMES,
    Dropped,
    TraceInfo,
)
from cudaviz.trace.lines import with_line_ids
from cudaviz.trace.pools import with_pools
from cudaviz.trace.schema import FRAMES, STACK, IdKind
from cudaviz.trace.tables import Tables, join_rows
from cudaviz.trace.unfollowed import with_measured_memory

_MOST_NAMES = 4


def merge_tables(traces: Sequence[Tables]) -> Tables:
    """Whole traces joined, each process with ids of its own. Times stay as they were recorded."""
    if not traces:
        raise ArgumentError("There is nothing to merge. Give at least one trace.")
    traces = [*map(with_measured_memory, traces)]
    renumbering = Renumbering()
    parts = [
        renumbering.apply(number, _self_contained(with_line_ids(with_pools(tables)), number))
        for number, tables in enumerate(traces)
    ]
    infos = [(_name_of(part), part.info) for part in parts]
    info = merged_info(infos)
    parts = [_with_cards(part, info) for part in parts]
    notes = (*info.notes, *_clock_notes(parts), *_notes_on_spans([part.info for part in parts]))
    taken = [n for n in FRAMES if FRAMES[n].as_taken and any(n in part.filled for part in parts)]
    if len(parts) > 1 and taken:
        notes += (f"The frames that describe one process were left out: {', '.join(taken)}.",)
        parts = [part.replace(None, **dict.fromkeys(taken, ())) for part in parts]
    return interleaved(parts, info.replace(notes=tuple(dict.fromkeys(notes))))


def interleaved(parts: Sequence[Tables], info: TraceInfo) -> Tables:
    """Renumbered parts as one trace, in time order. The rows of each part keep their order."""
    frames = {}
    for name, spec in FRAMES.items():
        pieces = [part.stored(name) for part in parts if name in part.filled]
        if pieces and len(spec.times) == 1:
            times = [np.maximum.accumulate(ints(piece, spec.times[0])) for piece in pieces]
            order = np.argsort(np.concatenate(times), kind="stable")
            frames[name] = reordered(pa.concat_tables(pieces), order)
        elif pieces:
            frames[name] = join_rows(name, pieces)
    return Tables(frames, info)


def in_time_order(tables: Tables, processes: pa.Table | None = None) -> Tables:
    """For a recording whose children's rows came late. Those of each process keep their order."""
    if len(tables.stored("processes") if processes is None else processes) <= 1:
        return tables
    frames = {}
    for name, rows in tables.filled.items():
        if len(FRAMES[name].times) == 1:
            times = rising_times(rows, FRAMES[name].times[0])
            frames[name] = reordered(rows, np.argsort(times, kind="stable"))
    return tables.replace(None, **frames)


def rising_times(rows: pa.Table, column: str) -> Ints:
    """Times that never fall within a process."""
    return pd.Series(ints(rows, column)).groupby(ints(rows, "process")).cummax().to_numpy()


def in_process(tables: Tables, process: int) -> Tables:
    """`tables` with `process` filled in wherever it is blank."""
    frames = {
        name: with_columns(table, process=table["process"].fill_null(process))
        for name, table in tables.filled.items()
        if "process" in table.column_names and table["process"].null_count
    }
    return tables.replace(None, **frames)


def by_process(tables: Tables) -> list[Tables]:
    """The rows of each process, with all that belongs to none, such as the stacks."""
    parts: dict[int, dict[str, pa.Table]] = {
        id: {} for id in tables.stored("processes")["id"].to_pylist()
    }
    for name, rows in tables.filled.items():
        if "process" in rows.column_names:
            owners = ints(rows, "process", -1)
            groups = pd.Series(owners).groupby(owners).indices
            for process, own in parts.items():
                own[name] = rows.take(groups.get(process, owners[:0]))
    return [tables.replace(None, **own) for own in parts.values()]


def before_exits(tables: Tables) -> Tables:
    """Without the frees that stand for the exit of a child process."""
    processes, events = tables.stored("processes"), tables.stored("allocator")
    if processes["exit_ns"].null_count == processes.num_rows:
        return tables
    exits = processes["exit_ns"].take(pc.index_in(events["process"], processes["id"]))
    is_exit = pc.and_(pc.equal(events["time_ns"], exits), events["inferred"])
    return tables.replace(allocator=events.filter(pc.invert(is_exit.fill_null(False))))


def merged_info(named: Sequence[tuple[str, TraceInfo]]) -> TraceInfo:
    """What the parts' infos say together. A sentence that is not true of all says of which."""
    infos = [info for _, info in named]
    devices: list[dict[str, Any]] = []
    for info in infos:
        devices += [device for device in info.devices if device not in devices]
    return TraceInfo(
        source="merged",
        title=infos[0].title if len({info.title for info in infos}) == 1 else None,
        start_ns=min((info.start_ns for info in infos if info.start_ns is not None), default=None),
        end_ns=max((info.end_ns for info in infos if info.end_ns is not None), default=None),
        complete=all(info.complete for info in infos),
        lacks=_merged_lacks(named),
        notes=_attributed([(name, info.notes) for name, info in named]),
        lost_events=sum(info.lost_events for info in infos),
        dropped=_merged_dropped([info.dropped for info in infos]),
        devices=tuple(devices),
        versions=_merged_versions([info.versions for info in infos]),
        switches={
            name: state if all(each.switches.get(name) == state for each in infos) else "in part"
            for info in infos
            for name, state in info.switches.items()
        },
        ended_in_error=any(info.ended_in_error for info in infos),
        ends_with_program=all(info.ends_with_program for info in infos),
        merged_from=tuple(sorted({source for info in infos for source in info.sources})),
    )


def listed(names: Sequence[str]) -> str:
    """A few names in full, and a count of the rest."""
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _self_contained(tables: Tables, number: int) -> Tables:
    """A trace with a named row for each process, and a row for each stream that it uses."""
    info = tables.info
    processes = {row["id"]: row for row in tables.stored("processes").to_pylist()}
    used = [
        process
        for table in tables.filled.values()
        if "process" in table.column_names
        for process in table["process"].unique().drop_null().to_pylist()
    ]
    for process in used or list(processes) or [0]:
        processes.setdefault(process, {"id": process})
    for row in processes.values():
        if info.source != "merged":
            row["name"] = _process_name(row, info, number)
        if row.get("has_operands") is None:
            row["has_operands"] = info.switches.get(OPERANDS) == "on"
        if row.get("complete") is None or (len(processes) == 1 and not info.complete):
            row["complete"] = info.complete
    tables = in_process(tables, next(iter(processes)))
    return tables.replace(processes=list(processes.values()), streams=_all_streams(tables))


def _with_cards(part: Tables, joint: TraceInfo) -> Tables:
    processes = part.stored("processes")
    places = [
        [joint.devices.index(card) if card in joint.devices else -1 for card in cards_of(part, id)]
        for id in processes["id"].to_pylist()
    ]
    return part.replace(processes=with_columns(processes, cards=places))


def _process_name(row: Mapping[str, Any], info: TraceInfo, number: int) -> str:
    if info.rank is not None:
        return f"rank {info.rank}"
    name = row.get("name") or info.title or "trace"
    return f"{name} ({number + 1})"


def _all_streams(tables: Tables) -> pa.Table:
    streams = tables.stored("streams")
    seen, added = set(streams["id"].to_pylist()), []
    for name in ("launches", "copies"):
        work = tables.stored(name)
        rows = np.flatnonzero(known(work, "stream"))
        firsts = rows[~pd.Series(ints(work, "stream")[rows]).duplicated().to_numpy()]
        for row in work.select(["stream", "device", "context", "process"]).take(firsts).to_pylist():
            if (stream := row.pop("stream")) not in seen:
                seen.add(stream)
                added.append({"id": stream, **row})
    return pa.concat_tables([streams, pa.Table.from_pylist(added, streams.schema)])


def _name_of(part: Tables) -> str:
    return listed(part.stored("processes")["name"].to_pylist())


def _attributed(sentences: Sequence[tuple[str, Sequence[str]]]) -> tuple[str, ...]:
    speakers: dict[str, list[str]] = {}
    for name, said in sentences:
        for sentence in dict.fromkeys(said):
            speakers.setdefault(sentence, []).append(name)
    return tuple(
        sentence if len(names) == len(sentences) else f"{listed(names)}: {sentence}"
        for sentence, names in speakers.items()
    )


def _merged_lacks(named: Sequence[tuple[str, TraceInfo]]) -> dict[str, str]:
    lacks = {}
    for key in dict.fromkeys(key for _, info in named for key in info.lacks):
        reasons = [(name, [info.lacks[key]] if key in info.lacks else []) for name, info in named]
        # Rows without times cannot be placed among the others, so they cost the whole its times.
        wholly = key == TIMES or key.endswith(IN_PART) or all(said for _, said in reasons)
        lacks[key if wholly else key + IN_PART] = " ".join(_attributed(reasons))
    unordered = TIMES in lacks or any(info.dropped.events for _, info in named)
    if unordered and len(named) > 1:
        cause = "Some events have no times" if TIMES in lacks else "Older events were dropped"
        for key in (DEVICE_MEMORY, HOST_MEMORY):
            lacks.setdefault(key + IN_PART, f"{cause}, so the joint peak may have been higher.")
    return lacks


def _merged_dropped(parts: Sequence[Dropped]) -> Dropped:
    figures: dict[str, Any] = {}
    for name in (field.name for field in msgspec.structs.fields(Dropped)):
        values = [value for part in parts if (value := getattr(part, name)) is not None]
        # Peaks and busy spans of different processes need not coincide, or may overlap.
        adds_up = not name.startswith(("peak_", "until_", "busy_"))
        if values:
            figures[name] = sum(values) if adds_up else max(values)
    return Dropped(**figures)


def _merged_versions(parts: Sequence[Mapping[str, str]]) -> dict[str, str]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: ", ".join(dict.fromkeys(part[name] for part in parts if name in part))
        for name in names
    }


def _clock_notes(parts: Sequence[Tables]) -> list[str]:
    hosts = [host for part in parts for host in part.stored("processes")["host"].to_pylist()]
    if len(parts) == 1 or (len(set(hosts)) == 1 and None not in hosts):
        return []
    whose = "unknown hosts" if None in hosts else format_count(len(set(hosts)), "host")
    return [
        f"Times are as the clocks of {whose} gave them. Files hold nothing to align clocks by, "
        "so the error between hosts is unknown."
    ]


def _notes_on_spans(infos: Sequence[TraceInfo]) -> list[str]:
    starts = [info.start_ns for info in infos if info.start_ns is not None]
    ends = [info.end_ns for info in infos if info.end_ns is not None]
    if not starts or not ends or max(starts) <= min(ends):
        return []
    return [
        "Some of these traces ended before others began. What a process held at its start or "
        "its end counts for the whole span, so the joint peak may be too high."
    ]


class Renumbering:
    """Rewrites whole traces, or recordings batch by batch, so that they can be concatenated."""

    def __init__(self) -> None:
        # Where each run of ids went. The same id from the same source always gets the same number.
        self._runs: defaultdict[IdKind, dict[tuple[Hashable, int], int]] = defaultdict(dict)

    def apply(self, source: Hashable, tables: Tables, offset_ns: int = 0) -> Tables:
        """`tables` with ids of its own, and with `offset_ns` added to its times."""
        # Processes go first, so that they are numbered in the order of their rows.
        names = sorted(tables.filled, key=lambda name: name != "processes")
        frames = {name: self._frame(source, name, tables.stored(name), offset_ns) for name in names}
        info = tables.info
        start_ns, end_ns, until_ns = (
            None if at_ns is None else at_ns + offset_ns
            for at_ns in (info.start_ns, info.end_ns, info.dropped.until_ns)
        )
        dropped = msgspec.structs.replace(info.dropped, until_ns=until_ns)
        return Tables(frames, info.replace(start_ns=start_ns, end_ns=end_ns, dropped=dropped))

    def _frame(self, source: Hashable, name: str, table: pa.Table, offset_ns: int) -> pa.Table:
        if name in ("streams", "contexts"):
            table = _named_by_old_id(name, table)
        if "graph" in table.column_names and pc.min(table["graph"]).as_py() == 0:
            in_graph = pc.not_equal(table["graph"], 0)
            table = with_columns(table, graph=pc.if_else(in_graph, table["graph"], None))
        changed = {}
        for column, facts in FRAMES[name].facts.items():
            if table[column].null_count == table.num_rows:
                continue
            if isinstance(role := facts.role, IdKind):
                changed[column] = self._ids(source, role, table, column)
            elif offset_ns and role == "moment":
                changed[column] = pc.add(table[column], offset_ns)
        return with_columns(table, **changed)

    def _ids(self, source: Hashable, kind: IdKind, table: pa.Table, column: str) -> pa.Array:
        valid, moves = known(table, column), self._runs[kind]
        runs, positions = np.divmod(ints(table, column)[valid], kind.run_length)
        codes, distinct = pd.factorize(runs, sort=True)
        moved = [moves.setdefault((source, run), len(moves)) for run in distinct.tolist()]
        ids = np.zeros(len(valid), np.int64)
        ids[valid] = (np.array(moved, int)[codes] + kind.first_run) * kind.run_length + positions
        return pa.array(ids, mask=~valid)


class RenumberingOfChildren(Renumbering):
    """Leaves a parent's ids as they are, by giving its children ones that it never reaches.

    Readers make tables as long as the largest stack id, so those alone are shared out in turn.
    """

    _FIRST_ID, _FIRST_OF_EVENTS, _RUN_OF_EVENTS = 10**9, 10**12, 1000

    def __init__(self, parents_stacks: int) -> None:
        super().__init__()
        self._stack = cast(IdKind, STACK.role)
        runs = range(parents_stacks // self._stack.run_length + 1)
        self._runs[self._stack] = {(None, run): run for run in runs}

    def of_parent(self, tables: Tables) -> Tables:
        frames = {}
        for name, rows in tables.filled.items():
            columns = FRAMES[name].having(self._stack)
            ids = {column: self._ids(None, self._stack, rows, column) for column in columns}
            frames[name] = with_columns(rows, **ids)
        return Tables(frames, tables.info)

    def _ids(self, source: Hashable, kind: IdKind, table: pa.Table, column: str) -> pa.Array:
        ids = super()._ids(source, kind, table, column)
        first = self._FIRST_OF_EVENTS if kind.run_length >= self._RUN_OF_EVENTS else self._FIRST_ID
        return ids if kind == self._stack else pc.add(ids, first)


def _named_by_old_id(frame: str, table: pa.Table) -> pa.Table:
    """A lane keeps the label that it had in its own trace."""
    rows: list[dict[str, Any]] = table.to_pylist()
    for row in rows:
        if row.get("kind") not in ("legacy", "per_thread") and not row.get("primary"):
            row["name"] = row["name"] or f"{frame.removesuffix('s')} {row['id']}"
    return pa.Table.from_pylist(rows, table.schema)
