"""Threads whose kernels queue behind one another's, because they launch on one stream."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_count, format_duration
from cudaviz.analysis.findings.finding import Finding
from cudaviz.analysis.time.cost_by_line import Tally
from cudaviz.analysis.time.gpu_timeline import Scene, scene_of
from cudaviz.analysis.time.lookups import (
    compact,
    for_each_value,
    is_constant,
    largest,
    numbered,
    sums,
    within,
)
from cudaviz.analysis.time.work import UNKNOWN
from cudaviz.trace.columns import Ints, Mask, ints
from cudaviz.trace.tables import Tables

# A kernel of this many threads fills the largest GPUs, and leaves no room to overlap.
FULL_GPU_THREADS = 2**18


def find(tables: Tables) -> Iterator[Finding]:
    scene = scene_of(tables)
    work = scene.work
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
    could_overlap = np.add.reduceat(running * ~_fills_the_gpu(scene)[items], firsts)

    ahead, behind = slice(None, -1), slice(1, None)
    since = np.maximum(work.launch[first[behind]], work.start[first[ahead]])
    queued = work.end[last[ahead]] - since
    same_line = scene.place[longest[ahead]] == scene.place[longest[behind]]
    # PyTorch runs a backward pass on a thread of its own, which must wait for the forward pass.
    independent = (scene.place[longest] != UNKNOWN) & ~_is_backward(tables, scene, longest)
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
    queue, queues = numbered(within(scene.cell[blocked], work.lane[blocked]))
    line, lines = numbered(within(queue, scene.place[blocker]))
    of_line = largest(line, queued, len(lines))
    leader = blocker[of_line[largest(queue[of_line], sums(line, queued, len(lines)), len(queues))]]
    sizes = np.diff(np.append(firsts, len(items)))
    newly_involved = np.append(True, turns[1:] != turns[:-1] + 1)
    tally = Tally(
        tables,
        place=scene.place[leader][queue],
        cell=scene.cell[blocked],
        start=since[turns],
        end=work.end[last[turns + 1]],
        stack=scene.stack[leader][queue],
        duration=queued,
        occurrences=sizes[turns + 1] + sizes[turns] * newly_involved,
        avoidable=np.minimum(queued, np.minimum(could_overlap[turns], could_overlap[turns + 1])),
        # One wait behind other code may be a handover of results.
        evidence=1 + (same_line[turns] | _both_workers(tables, scene, blocker, blocked)),
    )
    warning = tally.matters(tally["avoidable"]) & (tally["evidence"] > 1)
    for cause in tally.causes(warning, info=tally.matters(tally["duration"])):
        involved = np.append(blocker[cause.members], blocked[cause.members])
        message = (
            f"{format_count(len(pd.unique(work.thread[involved])), 'thread')} launch on one "
            f"stream, {_stream_name(tables, int(work.stream[blocked[cause.worst]]))}, so their "
            f"work runs in turn. It queued for {format_duration(cause['duration'])} behind that "
            "of another thread."
        )
        if 2 * cause["avoidable"] < cause["duration"]:
            message += " These kernels fill the GPU or are brief, so overlap would gain little."
        fix = (
            "If the threads' work is independent, give each its own stream, as "
            "`with cp.cuda.Stream(non_blocking=True):` inside the thread's function, or set "
            "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=1 before importing CuPy."
        )
        yield cause.finding("shared_stream", message, fix)


def _fills_the_gpu(scene: Scene) -> Mask:
    threads = np.ones(scene.launches.num_rows)
    for part in ("grid", "block"):
        for axis in "xyz":
            threads *= compact(scene.launches, f"{part}_{axis}", null=1)
    return scene.work.join(threads >= FULL_GPU_THREADS, 0).astype(bool)


def _threads_named(tables: Tables, prefix: str) -> Ints:
    threads = tables.stored("threads")
    named = [(name or "").startswith(prefix) for name in threads["name"].to_pylist()]
    return within(ints(threads, "process"), ints(threads, "id"))[np.array(named, np.bool_)]


def _is_backward(tables: Tables, scene: Scene, items: Ints) -> Mask:
    by_line = for_each_value(scene.place[items], lambda place: ".backward(" in scene.source(place))
    return by_line | np.isin(scene.work.thread[items], _threads_named(tables, "pt_autograd"))


def _both_workers(tables: Tables, scene: Scene, ones: Ints, others: Ints) -> Mask:
    main = _threads_named(tables, "MainThread")
    return ~np.isin(scene.work.thread[ones], main) & ~np.isin(scene.work.thread[others], main)


def _stream_name(tables: Tables, stream_id: int) -> str:
    streams = tables["streams"]
    for stream in streams[streams["id"].eq(stream_id).fillna(False)].itertuples():
        if not pd.isna(stream.name):
            return f"`{stream.name!s}`"
        if stream.kind == "legacy":
            return "the default one"
    return f"number {stream_id}"
