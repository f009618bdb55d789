"""From single losses of time to one finding for each line, judged by what it cost its cell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from cudaviz._util.units import format_count, format_list
from cudaviz.analysis.advice.neutral import Advice
from cudaviz.analysis.finding import Finding, Severity
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.analysis.time.lookups import (
    constant,
    is_constant,
    largest,
    numbered,
    reach_in_order,
    sums,
    within,
)
from cudaviz.analysis.time.work import UNKNOWN
from cudaviz.trace import stacks
from cudaviz.trace.columns import Ints, Mask
from cudaviz.trace.lines import same_lines
from cudaviz.trace.memory import Owner

MATTERS_NS = 10_000_000
MATTERS_SHARE = 0.1
# Anything may happen once or twice, as a warm-up or as the reading of a result.
HABIT = 3
MOST_REMARKS = 5
# A line that launches less often than this is not part of a loop.
LOOP_LAUNCHES = 20
_MOST_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class Cause(Finding):
    """The losses at one line, as a finding that its rule has yet to name and word."""

    kind: str = ""
    message: str = ""
    fix: str = ""
    source: str
    advice: Advice
    totals: Mapping[str, int]
    # `events` and this are positions among the losses given to the CostByLine.
    worst: int

    def __getitem__(self, figure: str) -> int:
        return self.totals[figure]

    def finding(
        self, kind: str, message: str, fix: str, among: Ints | None = None, **fields: Any
    ) -> Finding:
        """`among` is the stall that each loss was."""
        events = self.events if among is None else among[self.events]
        return replace(self, kind=kind, message=message, fix=fix, events=events, **fields)


class CostByLine:
    """Losses added up for each line in each cell. `costs[figure]` has a total for each such pair.

    `figures` must hold `duration`. Each loss is one occurrence unless `occurrences` says more.
    `item` is the work that tells which GPU each was on. Without it, it is on all of its cell's.
    """

    def __init__(
        self,
        timeline: GpuTimeline,
        *,
        place: Ints,
        cell: Ints,
        start: Ints,
        end: Ints,
        stack: Ints,
        item: Ints | None = None,
        **figures: Ints | Mask,
    ) -> None:
        self._timeline = timeline
        self._start, self._end, self._stack, self._item = start, end, stack, item
        self._figures = {"occurrences": constant(1, len(place))} | {
            name: np.asarray(values, np.int64) for name, values in figures.items()
        }
        self._pair, distinct = numbered(within(cell, place))
        self._size = len(distinct)
        self._losses = sums(self._pair, constant(1, len(place)), self._size)
        self._worst = largest(self._pair, self._figures["duration"], self._size)
        self.place, self.cell = place[self._worst], cell[self._worst]

    def __getitem__(self, figure: str) -> Ints:
        return sums(self._pair, self._figures[figure], self._size)

    def habitual(self, figure: str) -> Ints:
        """The total where it comes of a habit and not of one occasion, and otherwise 0."""
        values, total = self._figures[figure], self[figure]
        times = sums(self._pair, (values > 0).astype(np.int64), self._size)
        rest = total - values[largest(self._pair, values, self._size)]
        return np.where((times >= HABIT) & (2 * rest >= total), total, 0)

    def matters(self, cost: Ints) -> Mask:
        large: Mask = cost >= MATTERS_NS
        if large.any():
            large &= cost >= MATTERS_SHARE * self._timeline.working_ns[self.cell]
        return large

    def matter_together(self, cost: Ints) -> Mask:
        """Also the lines of a cell that each have a third of what matters, and together all."""
        if not (large := cost >= MATTERS_NS).any():
            return large
        least_ns = MATTERS_SHARE * self._timeline.working_ns[self.cell]
        large &= 3 * cost >= least_ns
        of_cells = sums(self.cell, cost * large, self._timeline.cell_count)
        return np.asarray(large & (of_cells[self.cell] >= least_ns))

    def causes(self, warning: Mask, info: Mask) -> list[Cause]:
        """Every line with a warning in some cell, and the costliest of those with a remark."""
        if not (warning | info).any():
            return []
        line, size = self._same_lines()
        warned = np.bincount(line[warning], minlength=size) > 0
        remarked = (np.bincount(line[info], minlength=size) > 0) & ~warned
        totals = {name: sums(line, self[name], size) for name in self._figures}
        by_cost = np.argsort(-totals["duration"], kind="stable")
        chosen = [*by_cost[warned[by_cost]], *by_cost[remarked[by_cost]][:MOST_REMARKS]]
        # The evidence is the latest cell in which the line earned its severity.
        earned = np.where(warned[line], warning, info)
        shown = largest(line, np.where(earned, self._start[self._worst], UNKNOWN), size)
        # A stable sort of small integers takes linear time.
        line_of_loss = line.astype(np.min_scalar_type(size))[self._pair]
        order = np.argsort(line_of_loss, kind="stable")
        bounds = np.append(0, np.cumsum(sums(line, self._losses, size)))
        return [
            self._cause(
                "warning" if warned[each] else "info",
                {name: int(values[each]) for name, values in totals.items()},
                order[bounds[each] : bounds[each + 1]],
                int(shown[each]),
            )
            for each in chosen
        ]

    def _same_lines(self) -> tuple[Ints, int]:
        """A number for each pair's line. Processes share a line only if they share a library."""
        timeline = self._timeline
        latest: Mapping[Any, object] = same_lines(timeline.tables)
        library = cache(timeline.libraries.of_process)
        numbers: dict[object, int] = {}
        lines = []
        for place, cell in zip(map(timeline.file_and_line, self.place), self.cell, strict=True):
            key = latest.get(place, place), library(timeline.process_of(cell))
            lines.append(numbers.setdefault(key, len(numbers)))
        return np.array(lines), len(numbers)

    def _cause(self, severity: Severity, totals: dict[str, int], members: Ints, pair: int) -> Cause:
        place, worst = self.place[pair], int(self._worst[pair])
        evidence = members[self._pair[members] == pair]
        stack_id = None if self._stack[worst] == UNKNOWN else int(self._stack[worst])
        process = self._timeline.process_of(self.cell[pair])
        file, line = self._timeline.file_and_line(place)
        return Cause(
            severity=severity,
            file=file,
            line=line,
            bytes=totals.get("bytes") or None,
            duration_ns=totals["duration"],
            occurrences=totals["occurrences"],
            source=self._timeline.source(place),
            advice=self._timeline.libraries.of_work(process, stack_id, self._start[worst]),
            totals=totals,
            events=members,
            worst=worst,
            start_ns=int(self._start[evidence].min()),
            end_ns=int(self._end[evidence].max()),
            stack_id=stack_id,
            owners=self._owners(members),
        )

    def _owners(self, members: Ints) -> tuple[Owner, ...]:
        """Those that had a real share of these losses."""
        timeline, work = self._timeline, self._timeline.work
        if is_constant(work.process) and is_constant(work.device):
            return tuple(zip(work.process[:1].tolist(), work.device[:1].tolist(), strict=True))
        items = constant(-1, len(members)) if self._item is None else self._item[members]
        items, costs = items[items >= 0], self._figures["duration"][members][items >= 0]
        if not len(items):
            items = np.flatnonzero(np.isin(timeline.cell, self.cell[self._pair[members]]))
            costs = constant(0, len(items))
        totals = pd.Series(costs).groupby([work.process[items], work.device[items]]).sum()
        chosen = totals.index[totals >= MATTERS_SHARE * totals.max()]
        return tuple((int(process), int(device)) for process, device in chosen)


def in_loops(lines: pd.DataFrame) -> pd.DataFrame:
    """Lines that take turns are one `loop`, and so one cause. Its costliest line stands for it.

    Each line has a `place`, a `cell`, a `start`, an `end`, its `idle` time and a `sample` of its
    launches. `leader` is that of the costliest.
    """
    lines = lines.sort_values(["cell", "start"], ignore_index=True)
    cell, start, end = (lines[name].to_numpy() for name in ("cell", "start", "end"))
    loop = np.cumsum(reach_in_order(cell, start, end) <= start) - 1
    # PyTorch's backward thread has no line, and should not stand for a loop that has one.
    costs = np.where(lines["place"] == UNKNOWN, -1, lines["idle"])
    leaders = largest(loop, costs, int(loop[-1]) + 1)
    return lines.assign(loop=loop, leader=lines["sample"].to_numpy()[leaders[loop]])


def who_launches(cause: Cause, lines: pd.DataFrame) -> str:
    return who_does(cause, lines.groupby("cell")["place"], "launches", "launch")


def who_does(cause: Cause, places_by_cell: Any, one_does: str, several_do: str) -> str:
    """How a message about the lines of a loop begins."""
    others = places_by_cell.nunique().max() - 1
    if cause.file and others:
        return f"This line and {format_count(others, 'other')} in its loop {several_do}"
    return f"{subject(cause)} {one_does}"


def named(timeline: GpuTimeline, places: Sequence[int]) -> str:
    """The first few of these lines, and a count of the rest."""
    shown = places[:_MOST_NAMED] if len(places) > _MOST_NAMED + 1 else places
    names = [stacks.place(timeline.tables, *timeline.file_and_line(each)) for each in shown]
    rest = len(places) - len(shown)
    return format_list(names + [format_count(rest, "other line")] * bool(rest))


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def subject(cause: Cause) -> str:
    """How a message begins. Some traces hold no Python stacks."""
    return "This line" if cause.file else "Code at an unknown line"
