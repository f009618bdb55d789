"""Work on the legacy default stream, which waits for all blocking streams and holds them all up."""

from collections.abc import Iterator

import numpy as np

from cudaviz._util.units import format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.time.cost_by_line import CostByLine, subject, times
from cudaviz.analysis.time.lookups import TimeIndex, largest, numbered, sums, within
from cudaviz.trace.columns import Ints, ints, is_label

_NON_BLOCKING = 1


def find(analysis: Analysis) -> Iterator[Finding]:
    streams = analysis.stored("streams")
    ids, flags = ints(streams, "id"), ints(streams, "creation_flags", _NON_BLOCKING)
    legacy = is_label(streams, "kind", "legacy")
    blocking = is_label(streams, "kind", "created") & (flags & _NON_BLOCKING == 0)
    blocking |= is_label(streams, "kind", "per_thread")
    if not (legacy.any() and blocking.any()):
        return
    timeline = analysis.timeline
    work = timeline.work
    on_default, on_blocking = np.isin(work.stream, ids[legacy]), np.isin(work.stream, ids[blocking])
    if not (on_default.any() and on_blocking.any()):
        return

    # In launch order, each context's work falls into phases: default, others, default, ...
    (items,) = np.nonzero(on_default | on_blocking)
    context = within(work.process, work.column("context"))[items]
    order = TimeIndex(context, work.launch[items]).order
    items, context = items[order], context[order]
    default, lane = on_default[items], work.lane[items]
    launch, start, end = work.launch[items], work.start[items], work.end[items]
    new_context = np.append(True, context[1:] != context[:-1])
    opens = new_context | np.append(True, default[1:] != default[:-1])
    phase, (firsts,) = np.cumsum(opens) - 1, np.nonzero(opens)
    phases = len(firsts)
    phase_end = np.maximum.reduceat(end, firsts)
    before = np.where(new_context[firsts], -1, np.arange(phases) - 1)
    # A last entry stands for "no such phase", so that -1 can index these.
    before, phase_end = np.append(before, -1), np.append(phase_end, 0)

    # A share is one stream's work in one phase. Only its first item can be held up.
    previous = TimeIndex(lane, launch).previous()
    ready = np.where(previous < 0, launch, np.maximum(launch, end[previous]))
    share, shares = numbered(within(phase, lane))
    heads = largest(share, -np.arange(len(items)), len(shares))
    running = sums(share, end - start, len(shares))
    own, last, before_last = phase[heads], before[phase[heads]], before[before[phase[heads]]]
    held = np.clip(np.minimum(phase_end[last], start[heads]) - ready[heads], 0, running)
    # A stream that ran just before the barrier as well is likely to be joined by it on purpose.
    rejoins = (previous[heads] >= 0) & (phase[previous[heads]] == before_last)
    by_others = np.clip(phase_end[before_last] - ready[heads], 0, held) * ~rejoins * ~default[heads]
    alone = np.append(np.bincount(own, minlength=phases) == 1, False)
    taking_turns = held * (alone[own] & alone[last])

    barrier = np.where(default[heads], own, last)
    barriers: Ints = np.unique(barrier[held > 0])

    def per_barrier(lost: Ints) -> Ints:
        worst: Ints = np.zeros(phases + 1, np.int64)
        np.maximum.at(worst, barrier, lost)
        return worst[barriers]

    culprits = largest(phase, end - ready, phases)[barriers]
    costs = CostByLine(
        timeline,
        place=timeline.place[items[culprits]],
        cell=timeline.cell[items[culprits]],
        start=launch[culprits],
        end=phase_end[np.minimum(barriers + 1, phases - 1)],
        stack=timeline.stack[items[culprits]],
        item=items[culprits],
        duration=per_barrier(held),
        by_others=per_barrier(by_others),
        taking_turns=per_barrier(taking_turns),
    )
    warning = costs.matters(costs["by_others"]) | costs.matters(costs.habitual("taking_turns"))
    for cause in costs.causes(warning, info=costs.matters(costs["duration"])):
        message = (
            f"{subject(cause)} runs on the default stream, which waits for every blocking stream "
            f"and makes each wait for it. That happened {times(cause['occurrences'])}, and kept "
            f"{format_duration(cause['duration'])} of work from overlapping."
        )
        if cause.severity == "info":
            message += " If the streams need each other's results, that is as it should be."
        advice = cause.advice
        fix = (
            f"Run this line {advice.on_stream}, or make the other streams {advice.new_stream}. "
            f"Where one needs another's result, say so with {advice.wait_for_stream}."
        )
        saves_ns = max(cause["by_others"], cause["taking_turns"]) or None
        yield cause.finding("default_stream_barrier", message, fix, saves_ns=saves_ns)
