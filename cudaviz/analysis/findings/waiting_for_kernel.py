"""A quick copy that seems slow, because it first waits for the kernels queued before it."""

from collections.abc import Iterator

import numpy as np

from cudaviz._util.units import format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import NO_EVENTS, Finding
from cudaviz.analysis.time.cost_by_line import CostByLine, times
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.analysis.time.lookups import largest, numbered, pairs, sums, within
from cudaviz.trace.columns import Ints
from cudaviz.trace.stacks import place

# The share of a call that must pass before its copy starts.
_MOSTLY_WAITING = 0.75


def find(analysis: Analysis, explained: Ints = NO_EVENTS) -> Iterator[Finding]:
    timeline, stalls = analysis.timeline, analysis.stalls
    work = timeline.work
    candidate = stalls.copy >= 0
    candidate[explained] = False
    (chosen,) = np.nonzero(candidate)
    queued = work.start[stalls.copy[chosen]] - stalls.start[chosen]
    length = stalls.end[chosen] - stalls.start[chosen]
    mostly = queued >= _MOSTLY_WAITING * length
    chosen, queued, length = chosen[mostly], np.minimum(queued, length)[mostly], length[mostly]
    awaited = analysis.waits.awaited(stalls.wait[chosen])
    on_kernels = (awaited >= 0) & (awaited < work.kernels)
    chosen, queued, length, awaited = (a[on_kernels] for a in (chosen, queued, length, awaited))
    if not len(chosen):
        return
    start = stalls.start[chosen]
    kernels = _slowest_lines(timeline, awaited, start, start + queued)
    costs = CostByLine(
        timeline,
        place=timeline.place[kernels],
        cell=stalls.cell[chosen],
        start=np.minimum(work.start[kernels], start),
        end=stalls.end[chosen],
        stack=timeline.stack[kernels],
        item=kernels,
        duration=queued,
        blocked=length,
        drained=stalls.drained[chosen] * ~stalls.scalar[chosen],
    )
    warning = costs.matters(costs.habitual("drained"))
    for cause in costs.causes(warning, info=costs.matters(costs["duration"])):
        seen = place(analysis, *timeline.file_and_line(stalls.place[chosen[cause.worst]]))
        message = (
            f"The copy at {seen} seems to take {format_duration(cause['blocked'])}, but for "
            f"{format_duration(cause['duration'])} of that it waited for earlier kernels, chiefly "
            f"`{timeline.kernel_name(kernels[cause.worst])}`"
            f"{', launched at this line' if cause.file else ''}. "
            f"This happened {times(cause['occurrences'])}."
        )
        fix = (
            "Speed up the kernel, not the copy. To time a line by itself, synchronise before and "
            f"after it, or use {cause.advice.benchmark}."
        )
        if cause.severity == "warning":
            message += (
                f" The GPU then sat idle for {format_duration(cause['drained'])} "
                "while the host took its turn."
            )
            fix = (
                "Launch the next step's kernels before the host works on this step's result, so "
                "that both are busy at once. Beyond that, speed up the kernel, not the copy."
            )
        saves_ns = cause["drained"] if cause.severity == "warning" else None
        yield cause.finding("waiting_for_kernel", message, fix, chosen, saves_ns=saves_ns)


def _slowest_lines(timeline: GpuTimeline, longest: Ints, start: Ints, end: Ints) -> Ints:
    """A kernel of the line that ran most in each span: many short kernels may outweigh one long."""
    work = timeline.work
    blamed = longest.copy()
    (open_cases,) = np.nonzero(2 * (work.end[longest] - work.start[longest]) < end - start)
    lanes = work.lane[longest[open_cases]]
    firsts = work.by_lane.count_until(lanes, start[open_cases])
    for owners, positions in pairs(firsts, work.by_lane.count_until(lanes, end[open_cases])):
        spans, items = open_cases[owners], work.by_lane.events_at(positions)
        spans, items = spans[items < work.kernels], items[items < work.kernels]
        running = work.end[items] - np.maximum(work.start[items], start[spans])
        lines, distinct = numbered(within(spans, timeline.place[items]))
        leaders = largest(lines, running, len(distinct))
        cases, each = numbered(spans[leaders])
        best = largest(cases, sums(lines, running, len(distinct)), len(each))
        blamed[each] = items[leaders[best]]
    return blamed
