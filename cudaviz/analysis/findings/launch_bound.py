"""Kernels so short that the GPU finishes each before the host has launched the next."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_duration, format_list
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.once import computed_once
from cudaviz.analysis.time.cost_by_line import (
    HABIT,
    LOOP_LAUNCHES,
    MATTERS_SHARE,
    Cause,
    CostByLine,
    in_loops,
    named,
    who_launches,
)
from cudaviz.analysis.time.lookups import (
    Coverage,
    TimeIndex,
    for_each_value,
    largest,
    numbered,
    sums,
    within,
)
from cudaviz.analysis.time.work import UNKNOWN, threads_of
from cudaviz.trace.columns import Ints, Mask, ints, label_codes
from cudaviz.trace.host_time import DISPATCH_NS

WARNING_LAUNCHES = 1000
INFO_LAUNCHES = 200
# The user's own kernels are already fused. What is left to try is more work, so must gain more.
OWN_KERNEL_LAUNCHES = 5000
# A longer time between two launches is the host doing something other than launching.
LONGEST_INTERVAL_NS = 500_000
# Fusing is advised if it takes away at least this share of the kernels that it reaches.
_LEAST_FUSED_SHARE = 0.25
# Below this share of the idle time, a call of a library is one step of the user's own loop.
_SHARE_OF_ONE_CALL = 0.7
# A line that runs fewer times in a round may only be that of a helper with several callers.
_INNER_ROUNDS = 8
_MOST_LAUNCHES_FOLLOWED = 1_000_000
# Where the host waited for more than this share of the idle time, the waits are the cause.
_WAITING_SHARE = 0.5
_BATCH = "batch the small arrays into a large one"


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline = analysis.timeline
    work = timeline.work
    if len(work) < INFO_LAUNCHES:
        return
    lines = _lines_that_starve_the_gpu(analysis)
    if lines.empty:
        return
    lines = in_loops(lines)
    cell, start, end, loop, sample = (
        lines[name].to_numpy() for name in ("cell", "start", "end", "loop", "leader")
    )
    costs = CostByLine(
        timeline,
        place=timeline.place[sample],
        cell=cell,
        start=start,
        end=end,
        stack=timeline.stack[sample],
        item=lines["sample"].to_numpy(),
        duration=lines["idle"].to_numpy(),
        **{name: lines[name].to_numpy() for name in ("occurrences", "running", "own", "copies")},
        waiting=_waiting(analysis, work.thread[sample], loop, start, end)
        * (sample == lines["sample"].to_numpy()),
    )
    idle, launches = costs["duration"], costs["occurrences"]
    costly = costs.matters(idle) & (costs["waiting"] < _WAITING_SHARE * idle)
    warning = costly & (launches >= WARNING_LAUNCHES)
    kernels = launches - costs["copies"]
    warning &= (costs["own"] < np.maximum(kernels, 1)) | (kernels >= OWN_KERNEL_LAUNCHES)
    for cause in costs.causes(warning, info=costly & (launches >= INFO_LAUNCHES)):
        count, own = cause["occurrences"], lines.iloc[cause.events]
        launched = ["kernels"] * (cause["copies"] < count) + ["copies"] * (cause["copies"] > 0)
        message = (
            f"{who_launches(cause, own)} {count:,} {format_list(launched)} of "
            f"{format_duration(cause['running'] / count)} on average. The GPU ran them in "
            f"{format_duration(cause['running'])} and sat idle for "
            f"{format_duration(cause['duration'])}, waiting for the host to launch the next."
        )
        fix, share = _fix(analysis, cause, own[own["cell"] == cell[cause.worst]])
        saves_ns = None if share is None else int(share * cause["duration"])
        yield cause.finding("launch_bound", message, fix, saves_ns=saves_ns)


def _fix(analysis: Analysis, cause: Cause, lines: pd.DataFrame) -> tuple[str, float | None]:
    """What these launches allow, and the share of the idle time that it takes away, if known."""
    advice, timeline, loop = cause.advice, analysis.timeline, _Loop(analysis, cause, lines)
    by_place = lines.groupby("place")["idle"].sum()
    is_one_call = by_place.max() >= _SHARE_OF_ONE_CALL * lines["idle"].sum()
    if (function := loop.library_function(cause.stack_id)) and is_one_call:
        fix = (
            f"`{function}` launches these kernels itself. Give each call more work, as one batch "
            "in the place of many small arrays, or have it take fewer steps. "
            + advice.small_on_the_host
        )
        return fix.rstrip(), 1
    calls = _called(analysis, lines)
    for pattern, fix in advice.starving_calls.items():
        if any(re.search(pattern, called) for called in calls):
            return fix, 1
    ways = [_BATCH]
    are_own = 0 < cause["own"] == cause["occurrences"] - cause["copies"]
    if are_own:
        ways = ["Give each launch more work, by batching or by looping inside the kernel"]
    elif loop.fusable:
        at = (
            f" at {named(timeline, loop.fusable)}"
            if len(loop.fusable) < len(by_place) or loop.opaque
            else ""
        )
        ways.insert(0, advice.fuse.format(at=at))
    if loop.opaque:
        at = named(timeline, loop.opaque[:1])
        why = f" The call of cuBLAS or a library like it at {at} has to stay a launch of its own."
    elif loop.waits:
        why = ""
    else:
        ways.append(advice.graph)
        why = (
            " A replay repeats the same addresses and Python numbers, so the body must update its "
            "arrays in place and read nothing back."
        )
    if is_inner := ways == [_BATCH] and loop.inner_rounds >= _INNER_ROUNDS:
        why = (
            f" This line runs {loop.inner_rounds:,} times in each round of the outer loop. If "
            f"those runs do not need each other's results, do them as one, along a new axis.{why}"
        )
    why += advice.cost_of_fusing * bool(loop.fusable)
    fix = format_list(ways, ", or ")
    share: float | None = 1
    if is_inner:
        share = by_place.max() / by_place.sum() * (1 - 1 / loop.inner_rounds)
    elif (loop.opaque or loop.waits) and not are_own:
        # Nothing tells whether the arrays can be batched at all.
        share = loop.fused_share if loop.fusable else None
    return f"{fix[0].upper()}{fix[1:]}.{why}", share


def _called(analysis: Analysis, lines: pd.DataFrame) -> set[str]:
    """Each "package.function" that a line of the loop runs under."""
    stacks = analysis.timeline.stack[lines["sample"]].tolist()
    frames = (frame for stack in stacks for frame in analysis.libraries.frames_of(stack))
    return {f"{frame['package']}.{frame['function']}" for frame in frames}


class _Loop:
    """What one loop launched. Its places are the costliest first."""

    def __init__(self, analysis: Analysis, cause: Cause, lines: pd.DataFrame) -> None:
        timeline, work = analysis.timeline, analysis.work
        self._advice, self._libraries = cause.advice, analysis.libraries
        idle = lines.groupby("place", sort=False)["idle"].sum().sort_values(ascending=False)
        during = (work.launch >= lines["start"].min()) & (work.launch <= lines["end"].max())
        during &= np.isin(work.thread, work.thread[lines["sample"]])
        opaque = during & timeline.kernels_like([cause.advice.opaque_kernels])
        self.opaque: list[int] = pd.Series(timeline.place[opaque]).value_counts().index.tolist()
        self._timeline, self._during, self._costliest = timeline, during, idle.index[0]
        # A graph can hold no wait.
        waits = np.isin(analysis.stalls.resumed, np.flatnonzero(during))
        self.waits = waits.sum() >= LOOP_LAUNCHES

        (items,) = np.nonzero(
            during & timeline.launched_by_host & np.isin(timeline.place, idle.index)
        )
        names = work.join(label_codes(timeline.launches, "kernel")[0], UNKNOWN)[items]
        kernels = pd.DataFrame(dict(place=timeline.place[items], name=names))
        counts = kernels.value_counts()
        rounds = counts[counts >= min(LOOP_LAUNCHES, counts.max())].min()
        pattern = cause.advice.fusable_kernels
        # A fused kernel can neither call a library nor count a mask.
        masks = during & timeline.kernels_like([cause.advice.mask_counting_kernels])
        is_closed = np.isin(
            timeline.place[items], [*self.opaque, *pd.unique(timeline.place[masks])]
        )
        can_fuse = timeline.kernels_like([pattern or "."])[items] & ~is_closed
        can_fuse &= for_each_value(timeline.stack[items], lambda s: not self.library_function(s))
        can_fuse &= self._has_a_neighbour(timeline.stack[items], can_fuse)
        fusable = pd.Series(can_fuse).groupby(kernels["place"]).sum().reindex(idle.index)
        gained = max(1 - rounds / max(fusable.sum(), 1), 0)
        if len(counts) == 1:
            # A line such as `a + b + c` has one kernel twice, and nothing tells its rounds apart.
            gained = 0.5
        shares = fusable / kernels["place"].value_counts()
        self.fused_share = float((idle * shares).sum() / idle.sum() * gained)
        is_worth_it = gained >= _LEAST_FUSED_SHARE and self.fused_share >= MATTERS_SHARE
        self.fusable: list[int] = idle.index[fusable > 0].tolist() if is_worth_it else []

    @computed_once
    def inner_rounds(self) -> int:
        """How often the costliest line runs for each round of the loop around its own."""
        order = self._timeline.work.by_thread.order
        places = self._timeline.place[order[self._during[order]][:_MOST_LAUNCHES_FOLLOWED]]
        runs = places[np.append(True, places[1:] != places[:-1])]
        so_far = pd.Series(np.cumsum(runs == self._costliest))
        between = so_far.groupby(runs).diff().groupby(runs).agg(["median", "count"])
        outer = between["median"][(between["median"] > 1) & (between["count"] >= HABIT)]
        return int(outer.min()) if len(outer) else 1

    def _has_a_neighbour(self, stacks: Ints, can_fuse: Mask) -> Mask:
        """Whether the kernel before or after can be fused too, and is in the same function."""
        codes, distinct = numbered(stacks)
        numbers: dict[object, int] = {}
        calls = (self._libraries.users_call(stack) for stack in distinct.tolist())
        call = np.array([numbers.setdefault(each, len(numbers)) for each in calls])[codes]
        joins = can_fuse[1:] & can_fuse[:-1] & (call[1:] == call[:-1])
        return np.asarray(np.append(joins, False) | np.append(False, joins))

    def library_function(self, stack_id: int | None) -> str | None:
        """The function that the user's line called, if fusing cannot reach into it."""
        function, allowed = (
            self._libraries.function_below_line(stack_id),
            self._advice.fusable_calls,
        )
        return None if re.fullmatch(allowed, function or "") else function


def _lines_that_starve_the_gpu(analysis: Analysis) -> pd.DataFrame:
    """Totals for each line, cell and GPU where the GPU mostly idled from one launch to the next."""
    timeline = analysis.timeline
    work = timeline.work
    (items,) = np.nonzero(timeline.launched_by_host)
    previous, launch = work.by_thread.previous()[items], work.launch[items]
    since = np.where(previous < 0, launch, work.launch[previous])
    # After a copy with the host the time may have gone to a wait, which is another rule's to judge.
    is_other = (previous >= work.kernels) & ~timeline.launched_by_host[previous]
    is_other |= launch - since > LONGEST_INTERVAL_NS
    (long,) = np.nonzero(~is_other & (launch - since > DISPATCH_NS))
    is_other[long] = _ran_another_line(analysis, items[long], since[long])
    since = np.where(is_other, launch, since)
    line, distinct = numbered(timeline.lines_by_gpu(items))
    size = len(distinct)
    sample = items[largest(line, -launch, size)]
    # The commonest stack, as the first may be that of a first use.
    stacks, distinct_stacks = numbered(within(line, timeline.stack[items]))
    commonest = largest(line, np.bincount(stacks, minlength=len(distinct_stacks))[stacks], size)
    lines = pd.DataFrame(
        {
            "sample": items[commonest],
            "place": timeline.place[sample],
            "cell": timeline.cell[sample],
            "start": work.launch[sample],
            "end": launch[largest(line, launch, size)],
            "occurrences": np.bincount(line, minlength=size),
            "own": np.bincount(line[timeline.own_kernel[items]], minlength=size),
            "copies": np.bincount(line[items >= work.kernels], minlength=size),
            "running": sums(line, work.end[items] - work.start[items], size),
            "launching": sums(line, launch - since, size),
            "idle": sums(line, timeline.idle_ns(items, since, launch), size),
        }
    )
    return lines[(lines["occurrences"] >= LOOP_LAUNCHES) & (2 * lines["idle"] > lines["launching"])]


def _ran_another_line(analysis: Analysis, items: Ints, since: Ints) -> Mask:
    """Whether a sample shows each item's thread at another line before it launched."""
    timeline, work, samples = analysis.timeline, analysis.work, analysis.stored("samples")
    index = TimeIndex(threads_of(samples), ints(samples, "start_ns"))
    latest = index.last_until(work.thread[items], work.launch[items])
    ends, stacks = (
        np.append(ints(samples, c, UNKNOWN), UNKNOWN)[latest] for c in ("end_ns", "stack_id")
    )
    return np.asarray((ends > since) & (timeline.places_of_stacks(stacks) != timeline.place[items]))


def _waiting(analysis: Analysis, thread: Ints, loop: Ints, start: Ints, end: Ints) -> Ints:
    """For each line, how long its thread was blocked during its loop."""
    waits = analysis.waits.table
    blocked = Coverage(threads_of(waits), ints(waits, "start_ns"), ints(waits, "end_ns"))
    size = int(loop[-1]) + 1
    first, last = start[largest(loop, -start, size)], end[largest(loop, end, size)]
    return blocked.between(thread, first[loop], last[loop])
