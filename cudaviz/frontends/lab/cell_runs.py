"""What each run of a notebook cell cost, kept up batch by batch so that no trace is rescanned."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.findings import failed_rules, findings
from cudaviz.frontends.lab.line_costs import Costs, Reading
from cudaviz.trace.columns import Ints, ints, is_label, known, with_columns
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pools import DEVICE, HOST, Pools
from cudaviz.trace.stacks import place, source_lines
from cudaviz.trace.tables import Tables

_KINDS = {DEVICE_MEMORY: DEVICE, HOST_MEMORY: HOST}
_NEVER = np.iinfo(np.int64).max
# A shorter run with no events has too few samples for figures by line.
_WORTH_A_MARGIN_NS = 20_000_000


@dataclass
class CellRun:
    """The latest run of a cell. What the recording cannot know is None."""

    cell_id: str
    start_ns: int
    end_ns: int | None = None
    peak_used_bytes: int | None = None
    peak_host_bytes: int | None = None
    host_libraries: str = ""
    # Of allocators that are not followed, where that is more than libraries' workspaces.
    peak_unfollowed_bytes: int | None = None
    # The durations of the kernels, copies and memsets that it launched, added up.
    gpu_ns: int | None = None
    events: int = 0
    # Its errors and warnings, as rows of the findings.
    warnings: list[dict[str, Any]] = field(default_factory=list)
    # False if it made more events than were kept to look for warnings in.
    judged_whole: bool = True
    failed_rules: list[str] = field(default_factory=list)
    # What the lines of this cell cost, and those of the cells whose functions it called.
    margins: dict[str, Any] | None = None


class CellRuns:
    """Takes a feed's batches in order, the first of which holds everything so far."""

    def __init__(self) -> None:
        self.latest: dict[str, CellRun] = {}
        self._costs: dict[str, Costs] = {}
        self._labels: dict[str, str] = {}
        # A cell whose warnings were only reworded is not among these.
        self._unjudged: set[str] = set()
        self._host_ns = Counter[int]()
        # A pool is described once, in the first batch that has it.
        self._described = Tables()
        self._levels: dict[str, dict[int, int]] = {memory: {} for memory in _KINDS}

    @property
    def unjudged(self) -> list[CellRun]:
        """The finished runs whose figures have changed since they were last judged."""
        return [run for cell in self._unjudged if (run := self.latest[cell]).end_ns is not None]

    def add(self, batch: Tables) -> list[CellRun]:
        """Returns the finished runs whose figures changed. GPU work may end after its cell."""
        mentioned = self._take_ranges(batch)
        changed = mentioned | self._add_memory(batch, mentioned) | self._add_work(batch)
        if batch.info.end_ns is not None:
            # The recording was stopped inside these cells.
            for cell in [cell for cell, run in self.latest.items() if run.end_ns is None]:
                self.latest[cell].end_ns = batch.info.end_ns
                changed.add(cell)
        self._unjudged |= changed
        changed |= self._take_labels(batch)
        return [self.latest[cell] for cell in changed if self.latest[cell].end_ns is not None]

    def judge(self, runs: list[CellRun], newest: Tables) -> None:
        """Give finished runs the errors and warnings whose evidence ends in them, and margins.

        `newest` must have no event that has not been added.
        """
        analysis = Analysis(newest)
        self._unjudged -= {run.cell_id for run in runs}
        if eventful := [run for run in runs if run.events]:
            self._find_warnings(eventful, analysis)
        if costly := [run for run in runs if run.events or _is_long(run)]:
            self._find_margins(costly, analysis)

    def _find_margins(self, runs: list[CellRun], analysis: Analysis) -> None:
        reading = Reading(analysis, self._host_ns)
        self._host_ns = reading.host_ns
        judged = {run.cell_id for run in runs}
        for cell, run in self.latest.items():
            costs, span = self._costs[cell], (run.start_ns, run.end_ns or _NEVER)
            if cell in judged or cell in self._unjudged or run.end_ns is None:
                reading.update_host_time(costs, cell, span)
            if cell in judged:
                reading.update_peak(costs, span, run.peak_used_bytes, run.peak_host_bytes)
                run.margins = reading.as_json(costs)

    def _find_warnings(self, runs: list[CellRun], analysis: Analysis) -> None:
        found = findings(analysis)
        found = found[found["severity"] != "info"]
        starts = np.sort([*(run.start_ns for run in self.latest.values()), _NEVER])
        for run in runs:
            # Work that was still queued when the cell ended is the cell's too.
            until_ns = starts[np.searchsorted(starts, run.start_ns, side="right")]
            own = found[found["end_ns"].between(run.start_ns, until_ns - 1).fillna(False)]
            run.warnings = [_warning(row, analysis) for row in own.to_dict("records")]
            run.judged_whole = (analysis.info.dropped.until_ns or 0) < run.start_ns
            if analysis.unfollowed.matters:
                times = np.maximum.accumulate(ints(analysis.stored("allocator"), "time_ns"))
                first, last = _rows_during(run, times)
                run.peak_unfollowed_bytes = int(analysis.unfollowed.levels[first : last + 1].max())
            run.failed_rules = failed_rules(analysis)

    def _take_labels(self, batch: Tables) -> set[str]:
        """A cell that is run again has a new number, also in the warnings of other cells."""
        changed = set()
        for row in batch.stored("files").to_pylist():
            old, new = self._labels.get(row["file"], row["label"]), row["label"]
            self._labels[row["file"]] = new
            for cell, run in self.latest.items() if old != new else ():
                reworded = [_reworded(warning, old, new) for warning in run.warnings]
                if reworded != run.warnings:
                    run.warnings = reworded
                    changed.add(cell)
        return changed

    def _take_ranges(self, batch: Tables) -> set[str]:
        ranges = batch.stored("ranges")
        cells = ranges.filter(is_label(ranges, "kind", "cell") & known(ranges, "cell_id"))
        rows = cells.select(["cell_id", "start_ns", "end_ns"]).to_pylist()
        for row in sorted(rows, key=lambda row: row["start_ns"]):
            run = self.latest.get(row["cell_id"])
            if run is None or run.start_ns < row["start_ns"]:
                gpu_ns = None if GPU_ACTIVITY in batch.info.lacks else 0
                self.latest[row["cell_id"]] = CellRun(**row, gpu_ns=gpu_ns)
                self._costs[row["cell_id"]] = Costs()
            elif run.start_ns == row["start_ns"]:
                run.end_ns = run.end_ns or row["end_ns"]
        return {row["cell_id"] for row in rows}

    def _add_memory(self, batch: Tables, mentioned: set[str]) -> set[str]:
        baseline, allocator = batch.stored("baseline"), batch.stored("allocator")
        times = np.maximum.accumulate(ints(allocator, "time_ns"))
        self._described = self._described.extended({"pools": batch.stored("pools")})
        pools, rows = Pools(self._described), {}
        for cell, run in self.latest.items():
            first, last = _rows_during(run, times)
            if last > first or cell in mentioned:
                rows[cell] = first, last
                run.events += last - first
                run.host_libraries = pools.host_libraries
        for memory, name in ((DEVICE_MEMORY, "peak_used_bytes"), (HOST_MEMORY, "peak_host_bytes")):
            levels = self._highest_levels(baseline, allocator, memory, pools)
            if memory in batch.info.lacks:
                continue
            for cell, (first, last) in rows.items():
                run = self.latest[cell]
                peak = int(levels[first : last + 1].max())
                setattr(run, name, max(peak, getattr(run, name) or 0))
        return set(rows)

    def _highest_levels(
        self, baseline: pa.Table, allocator: pa.Table, memory: str, pools: Pools
    ) -> Ints:
        """The bytes of the fullest device, or of the host, at the start and after each row."""
        arrays, levels = pools.arrays(_KINDS[memory]), self._levels[memory]
        frames, highest = (baseline, allocator), np.zeros(allocator.num_rows + 1, np.int64)
        devices = [ints(rows, "device") * (memory == DEVICE_MEMORY) for rows in frames]
        for device in {*levels, *pd.unique(np.concatenate(devices)).tolist()}:
            older, newer = (
                with_columns(rows, bytes=ints(rows, "bytes") * (own == device))
                for rows, own in zip(frames, devices, strict=True)
            )
            running = levels.get(device, 0) + running_bytes(older, newer, "block", arrays)
            levels[device], highest = int(running[-1]), np.maximum(highest, running)
        return highest

    def _add_work(self, batch: Tables) -> set[str]:
        work = [batch.stored(name) for name in ("launches", "copies")]
        failures = [batch.stored(name) for name in ("assertions", "faults", "checks")]
        times = np.concatenate(
            [*map(_launch_times, work), *(ints(rows, "time_ns") for rows in failures)]
        )
        if not len(times):
            return set()
        durations = np.zeros(len(times), np.int64)
        timed = np.concatenate([_durations(rows) for rows in work])
        durations[: len(timed)] = timed
        stacks = np.concatenate([ints(rows, "stack_id", -1) for rows in work + failures])
        order = np.argsort(times, kind="stable")
        times, durations, stacks = times[order], durations[order], stacks[order]
        changed = set()
        for cell, run in self.latest.items():
            first, last = _rows_during(run, times)
            if last > first:
                changed.add(cell)
                run.events += last - first
                if run.gpu_ns is not None:
                    run.gpu_ns += int(durations[first:last].sum())
                    self._costs[cell].add_work(stacks[first:last], durations[first:last])
        return changed


def _is_long(run: CellRun) -> bool:
    return (run.end_ns or _NEVER) - run.start_ns >= _WORTH_A_MARGIN_NS


def _rows_during(run: CellRun, times: Ints) -> tuple[int, int]:
    first = np.searchsorted(times, run.start_ns)
    return int(first), int(np.searchsorted(times, run.end_ns or _NEVER, side="right"))


def _launch_times(work: pa.Table) -> Ints:
    return np.asarray(pc.coalesce(work["launch_ns"], work["start_ns"]).fill_null(0), np.int64)


def _durations(work: pa.Table) -> Ints:
    return np.asarray(pc.subtract(work["end_ns"], work["start_ns"]).fill_null(0), np.int64)


def _reworded(warning: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    def changed(part: dict[str, Any], *names: str) -> dict[str, Any]:
        return part | {name: part[name].replace(f"{old} line", f"{new} line") for name in names}

    where = {"place": changed(warning["place"], "label")} if "place" in warning else {}
    return changed(warning, "message", "fix") | where


def _warning(finding: dict[Any, Any], tables: Tables) -> dict[str, Any]:
    """A finding as JSON can hold it, with its line as a viewer's place."""
    warning = {name: finding[name] for name in ("kind", "severity", "message", "fix")}
    file, line = finding["file"], finding["line"]
    if pd.isna(file) or pd.isna(line):
        return warning
    cell_ids = {row["file"]: row["cell_id"] for row in tables.stored("files").to_pylist()}
    where = dict(
        file=file,
        line=int(line),
        label=place(tables, file, line),
        source=source_lines(tables).get((file, line)),
        cellId=cell_ids.get(file),
    )
    return warning | {"place": where}
