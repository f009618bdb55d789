"""Threads whose kernels queue behind one another's, because they launch on one stream."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_count, format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.time.cost_by_line import CostByLine
from cudaviz.analysis.time.lookups import (
    is_constant,
    largest,
    numbered,
    sums,
    within,
)
from cudaviz.analysis.time.work import UNKNOWN
from cudaviz.trace.columns import Ints, Mask, ints, is_label

# A kernel of this many threads fills the largest GPUs, and leaves no room to overlap.
FULL_GPU_THREADS = 2**18


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline = analysis.timeline
    work = timeline.work
    if is_constant(work.thread):
        return
    # A turn is a stretch of one thread's work on a stream.
    items = work.by_lane.order
    lane, thread = map(work.by_lane.arranged, (work.lane, work.thread))
    opens = np.append(True, (lane[1:] != lane[:-1]) | (thread[1:] != thread[:-1]))
    (firsts,) = np.nonzero(opens)
    running = (work.end - work.start)[items]
    first, last = items[firsts], items[np.append(firsts[1:], len(items)) - 1]
    longest = items[largest(np.cumsum(opens) - 1, running, len(firsts))]
    could_overlap = np.add.reduceat(
        running * (timeline.threads_launched[items] < FULL_GPU_THREADS), firsts
    )

    ahead, behind = slice(None, -1), slice(1, None)
    since = np.maximum(work.launch[first[behind]], work.start[first[ahead]])
    queued = work.end[last[ahead]] - since
    same_line = timeline.place[longest[ahead]] == timeline.place[longest[behind]]
    # PyTorch runs a backward pass on a thread of its own, which must wait for the forward pass.
    independent = (timeline.place[longest] != UNKNOWN) & ~_is_backward(analysis, longest)
    (turns,) = np.nonzero(
        (lane[firsts][ahead] == lane[firsts][behind])
        & (queued > 0)
        & independent[ahead]
        & independent[behind]
    )
    if not len(turns):
        return
    blocker, blocked = longest[turns], longest[turns + 1]
    queued = queued[turns]
    # All of a stream's queueing in a cell is one cause: its costliest line stands for it.
    queue, queues = numbered(within(timeline.cell[blocked], work.lane[blocked]))
    line, lines = numbered(within(queue, timeline.place[blocker]))
    of_line = largest(line, queued, len(lines))
    leader = blocker[of_line[largest(queue[of_line], sums(line, queued, len(lines)), len(queues))]]
    sizes = np.diff(np.append(firsts, len(items)))
    newly_involved = np.append(True, turns[1:] != turns[:-1] + 1)
    costs = CostByLine(
        timeline,
        place=timeline.place[leader][queue],
        cell=timeline.cell[blocked],
        start=since[turns],
        end=work.end[last[turns + 1]],
        stack=timeline.stack[leader][queue],
        item=blocked,
        duration=queued,
        occurrences=sizes[turns + 1] + sizes[turns] * newly_involved,
        avoidable=np.minimum(queued, np.minimum(could_overlap[turns], could_overlap[turns + 1])),
        # One wait behind other code may be a handover of results.
        evidence=1 + (same_line[turns] | _both_workers(analysis, blocker, blocked)),
    )
    warning = costs.matters(costs["avoidable"]) & (costs["evidence"] > 1)
    for cause in costs.causes(warning, info=costs.matters(costs["duration"])):
        involved = np.append(blocker[cause.events], blocked[cause.events])
        message = (
            f"{format_count(len(pd.unique(work.thread[involved])), 'thread')} launch on one "
            f"stream, {_stream_name(analysis, int(work.stream[blocked[cause.worst]]))}, so their "
            f"work runs in turn. It queued for {format_duration(cause['duration'])} behind that "
            "of another thread."
        )
        if 2 * cause["avoidable"] < cause["duration"]:
            message += " These kernels fill the GPU or are brief, so overlap would gain little."
        fix = "If the threads' work is independent, give each its own stream, "
        fix += f"{cause.advice.stream_for_thread}."
        yield cause.finding("shared_stream", message, fix, saves_ns=cause["avoidable"])


def _threads_named(analysis: Analysis, prefix: str) -> Ints:
    threads = analysis.stored("threads")
    named = [(name or "").startswith(prefix) for name in threads["name"].to_pylist()]
    return within(ints(threads, "process"), ints(threads, "id"))[np.array(named, np.bool_)]


def _is_backward(analysis: Analysis, items: Ints) -> Mask:
    stacks = analysis.libraries.stacks
    ids, parents = ints(stacks, "id"), ints(stacks, "parent", UNKNOWN)
    below = is_label(stacks, "package", "torch.autograd")
    while (callees := ~below & np.isin(parents, ids[below])).any():
        below = below | callees
    by_stack = np.isin(analysis.timeline.stack[items], ids[below])
    return by_stack | np.isin(analysis.work.thread[items], _threads_named(analysis, "pt_autograd"))


def _both_workers(analysis: Analysis, ones: Ints, others: Ints) -> Mask:
    main, threads = _threads_named(analysis, "MainThread"), analysis.work.thread
    return ~np.isin(threads[ones], main) & ~np.isin(threads[others], main)


def _stream_name(analysis: Analysis, stream_id: int) -> str:
    streams = analysis["streams"]
    for stream in streams[streams["id"].eq(stream_id).fillna(False)].itertuples():
        if not pd.isna(stream.name):
            return f"`{stream.name!s}`"
        if stream.kind == "legacy":
            return "the default one"
    return f"number {stream_id}"
