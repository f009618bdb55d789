"""The account's idle time, in the form that the rules need: by cell, line and gap."""

import re
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cudaviz.analysis.libraries import call_of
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
    # Imports, starting processes, timing, tests' assertions, debugging and cudaviz itself.
    ASIDE = auto()


FIRST_USES = (COMPILE, START_UP)
_PLOTTERS = {"matplotlib", "seaborn", "plotly", "bokeh", "altair", "holoviews", "pyvista"}
# Both match a package and a function. The standard library's frames have no package.
_ASIDES = re.compile(
    r" (_find_and_load|_Popen|timeit|autorange|trace_dispatch)|IPython\S* timeit"
    r"|ipykernel raw_input|torch\S* (_shutdown_workers|\w*(timeit|autorange))"
    r"|(cupy|numpy|torch)\.testing\S* \w+"
    r"|cupyx\S* (benchmark|_repeat)|(triton|torch|jax)\S* \w*(bench|autotun)\w*"
)
_COMPILERS = re.compile(
    r"((cupyx?|jax|triton|warp|taichi|pycuda|cuda)\b|numba|torch\._(dynamo|inductor))\S* "
    r"\w*compile\w*"
)
# What a library may do on the host as it loads itself, with no Python frame to show for it.
_LONGEST_LOAD_NS = 3_000_000_000


class Doing(NamedTuple):
    # The user's frame whose function also feeds the GPU, as a stack's id.
    caller: int
    activity: Activity
    # The packages and functions that it called, outermost first.
    called: list[tuple[str, str]]
    # Whether the innermost frame is a library's.
    in_library: bool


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
        idle = pd.Series(np.append(lengths, -rows["duration"]))
        return idle.groupby(lines).sum().astype(int)

    def has_samples_of(self, least_ns: int) -> bool:
        """Whether a rule that rests on `sampled` can find anything. This is cheap."""
        samples = self._timeline.tables.stored("samples")
        sampled_ns = (ints(samples, "end_ns") - ints(samples, "start_ns")).sum()
        return bool(self._timeline.work.kernels and sampled_ns >= least_ns)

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
                    innermost=timeline.places_of_stacks(distinct)[codes],
                    in_library=np.array([each.in_library for each in doing], bool)[codes],
                )
            )

        rows = located((pieces.part == HOST) & (pieces.sample != NONE))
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
            is_first_use=_is_first_use(rows, located(pieces.part == START_UP)),
        )

    def doing(self, stack: int) -> Doing:
        if stack not in self._doing:
            frames = self._timeline.libraries.frames_of(stack)
            users = [at for at, frame in enumerate(frames) if frame["site"] == frame["id"]]
            feeding = [at for at in users if call_of(frames[at]) in self._feeding_calls]
            at = (feeding or users or [len(frames)])[-1]
            called = [
                (frame["package"] or "", frame["function"] or "")
                for frame in frames[at + 1 :]
                if frame["site"] != frame["id"]
            ]
            is_own = stack in self._timeline.libraries.own_work
            self._doing[stack] = Doing(
                frames[at]["id"] if users else NONE,
                Activity.ASIDE if is_own else _activity(called),
                called,
                in_library=any(frame["site"] != frame["id"] for frame in frames[-1:]),
            )
        return self._doing[stack]

    @computed_once
    def _feeding_calls(self) -> set[tuple[Any, ...]]:
        timeline = self._timeline
        stacks = pd.unique(timeline.stack[: timeline.work.kernels]).tolist()
        return {call_of(frame) for stack in stacks for frame in timeline.libraries.frames_of(stack)}


def _activity(called: list[tuple[str, str]]) -> Activity:
    calls = [" ".join(call) for call in called]
    if any(map(_ASIDES.fullmatch, calls)):
        return Activity.ASIDE
    if _PLOTTERS.intersection(package.partition(".")[0] for package, _ in called):
        return Activity.PLOTTING
    return Activity.COMPILING if any(map(_COMPILERS.fullmatch, calls)) else Activity.WORK


def _is_first_use(rows: pd.DataFrame, start_ups: pd.DataFrame) -> "pd.Series[bool]":
    """A library that is used for the first time also loads itself, on any thread."""
    lines, starting = (
        within(each["gap"].to_numpy(), each["innermost"].to_numpy()) for each in (rows, start_ups)
    )
    is_brief = (rows["end"] - rows["start"]).groupby(lines).transform("sum") <= _LONGEST_LOAD_NS
    is_beside = rows["gap"].isin(start_ups["gap"][start_ups["innermost"] == NONE])
    is_at_line = pd.Series(np.isin(lines, starting))
    return (is_at_line & (is_brief | rows["in_library"])) | (is_beside & rows["in_library"])
