"""The account's idle time, in the form that the rules need: by cell, line and gap."""

import re
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cudaviz.analysis.once import computed_once
from cudaviz.analysis.time.account import TimeAccount
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.analysis.time.lookups import Coverage, TimeIndex, within
from cudaviz.trace.columns import Ints, ints, known
from cudaviz.trace.pieces import BETWEEN_CELLS, COMPILE, HOST, NONE, START_UP, Pieces


class Activity(IntEnum):
    """What a sampled stack shows the host doing."""

    WORK = auto()
    PLOTTING = auto()
    COMPILING = auto()
    # Imports, starting processes, timing, debugging and cudaviz itself.
    ASIDE = auto()


FIRST_USES = (COMPILE, START_UP)
_PLOTTERS = {"matplotlib", "seaborn", "plotly", "bokeh", "altair", "holoviews", "pyvista"}
_ASIDES = re.compile(
    r"_find_and_load|_Popen|_shutdown_workers|timeit|_repeat|autorange|raw_input|trace_dispatch"
    r"|_?bench(mark)?\w*|\w*autotun\w*"
)


class Doing(NamedTuple):
    # The user's frame whose function also feeds the GPU, as a stack's id.
    caller: int
    activity: Activity
    # The packages and functions that it called, outermost first.
    called: list[tuple[str, str]]


class IdleTime:
    """A "gap" is the time from the start of one kernel to the start of the next."""

    def __init__(self, timeline: GpuTimeline, account: TimeAccount) -> None:
        self._timeline, self._account = timeline, account
        self._doing: dict[int, Doing] = {}

    @computed_once
    def _pieces(self) -> tuple[Ints, Pieces]:
        """With the process of each."""
        idle = {
            process: pieces.take((pieces.part >= HOST) & (pieces.part < BETWEEN_CELLS))
            for process, pieces in self._account.by_process.items()
        }
        counts = [len(pieces.start) for pieces in idle.values()]
        return np.repeat(np.array(list(idle), np.int64), counts), Pieces.joined(*idle.values())

    def in_part(self, part: int, process: Ints, starts: Ints, ends: Ints) -> Ints:
        """How much of each span the GPU was idle for that reason."""
        processes, pieces = self._pieces
        own = pieces.part == part
        spans = Coverage(processes[own], pieces.start[own], pieces.end[own])
        return spans.between(process, starts, ends)

    def at_lines(self, cell: Ints, place: Ints) -> Ints:
        """How long the GPU was idle at each line in its cell, first uses apart."""
        totals = self._by_line.reindex(within(cell, place), fill_value=0)
        return np.asarray(totals, np.int64)

    @computed_once
    def _by_line(self) -> "pd.Series[int]":
        (processes, pieces), timeline = self._pieces, self._timeline
        lines = within(
            timeline.cells(processes, pieces.start), timeline.places_of_stacks(pieces.stack)
        )
        lengths = pieces.length * ~np.isin(pieces.part, FIRST_USES)
        rows = self.sampled[
            self.sampled["is_first_use"] | (self.sampled["activity"] != Activity.WORK)
        ]
        places = timeline.places_of_stacks(rows["stack"].to_numpy())
        lines = np.append(lines, within(rows["cell"].to_numpy(), places))
        return pd.Series(np.append(lengths, -rows["duration"])).groupby(lines).sum()

    @computed_once
    def sampled(self) -> pd.DataFrame:
        """A row for each sampled piece. `following` is its cell's next kernel, or -1."""
        (processes, pieces), timeline = self._pieces, self._timeline
        work, samples = timeline.work, timeline.tables.stored("samples")
        kernels = TimeIndex(work.process[: work.kernels], work.start[: work.kernels])

        def located(chosen: Any) -> pd.DataFrame:
            process, own = processes[chosen], pieces.take(chosen)
            distinct, codes = np.unique(own.stack, return_inverse=True)
            doing = [self.doing(stack) for stack in distinct.tolist()]
            return pd.DataFrame(
                dict(
                    process=process,
                    start=own.start,
                    end=own.end,
                    stack=own.stack.astype(np.int64),
                    sample=own.sample,
                    cell=timeline.cells(process, own.start),
                    gap=kernels.count_until(process, own.start),
                    place=timeline.places_of_stacks(np.array([d.caller for d in doing], int))[
                        codes
                    ],
                    activity=np.array([each.activity for each in doing], int)[codes],
                )
            )

        rows = located((pieces.part == HOST) & (pieces.sample != NONE))
        first_uses = located(np.isin(pieces.part, FIRST_USES))
        process, start = rows["process"].to_numpy(), rows["start"].to_numpy()
        cells = np.append(timeline.cell, NONE)
        before, following = kernels.last_until(process, start), kernels.first_after(process, start)
        lengths = np.maximum(ints(samples, "end_ns") - ints(samples, "start_ns"), 1)
        # Without the thread's clock, it is taken to compute.
        cpu_shares = np.where(known(samples, "cpu_ns"), ints(samples, "cpu_ns") / lengths, 1)
        duration = rows["end"] - rows["start"]
        return rows.assign(
            duration=duration,
            cpu=(duration * cpu_shares[rows["sample"]]).astype(np.int64),
            following=np.where(cells[following] == rows["cell"], following, NONE),
            is_between=(cells[before] == rows["cell"]) & (cells[following] == rows["cell"]),
            # A library that is used for the first time also loads itself, on any thread.
            is_first_use=np.isin(_gaps_of_lines(rows), _gaps_of_lines(first_uses))
            | rows["gap"].isin(first_uses["gap"][first_uses["place"] == NONE]),
        )

    def doing(self, stack: int) -> Doing:
        if stack not in self._doing:
            frames = self._timeline.libraries.frames_of(stack)
            users = [at for at, frame in enumerate(frames) if frame["site"] == frame["id"]]
            feeding = [at for at in users if _call_of(frames[at]) in self._feeding_calls]
            at = (feeding or users or [len(frames)])[-1]
            called = [
                (frame["package"] or "", frame["function"] or "")
                for frame in frames[at + 1 :]
                if frame["site"] != frame["id"]
            ]
            self._doing[stack] = Doing(
                frames[at]["id"] if users else NONE, _activity(called), called
            )
        return self._doing[stack]

    @computed_once
    def _feeding_calls(self) -> set[tuple[Any, ...]]:
        timeline = self._timeline
        stacks = pd.unique(timeline.stack[: timeline.work.kernels]).tolist()
        return {
            _call_of(frame) for stack in stacks for frame in timeline.libraries.frames_of(stack)
        }


def _call_of(frame: dict[str, Any]) -> tuple[Any, ...]:
    """The same for every line of one function, as it was called from one place."""
    return frame["parent"], frame["file"], frame["function"]


def _activity(called: list[tuple[str, str]]) -> Activity:
    packages = [package.partition(".")[0] for package, _ in called]
    if packages[:1] == ["cudaviz"] or any(_ASIDES.fullmatch(function) for _, function in called):
        return Activity.ASIDE
    if _PLOTTERS.intersection(packages):
        return Activity.PLOTTING
    # The standard library's frames, as of `re.compile`, have no package.
    is_compiling = any(package and "compile" in function for package, function in called)
    return Activity.COMPILING if is_compiling else Activity.WORK


def _gaps_of_lines(rows: pd.DataFrame) -> Ints:
    return within(rows["gap"].to_numpy(), rows["place"].to_numpy())
