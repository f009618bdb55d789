"""A loop that gets its memory from the driver in every round, where a pool should have served."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_count, format_duration
from cudaviz.analysis.advice import libraries
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.time.cost_by_line import HABIT, Cause, CostByLine, subject
from cudaviz.analysis.time.lookups import TimeIndex, for_each_value
from cudaviz.analysis.time.work import UNKNOWN, threads_of
from cudaviz.trace.columns import Mask, ints, is_label, known
from cudaviz.trace.host_time import ALLOCATING, FREEING
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pieces import ALLOCATE
from cudaviz.trace.stacks import place

# A model's first pass goes from small layers to large ones, and the next finds them all cached.
MOST_SIZES_OF_A_CALL = 32


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline, calls = analysis.timeline, _calls(analysis)
    if len(calls) < HABIT or not len(analysis.work):
        return
    calls = _blamed(calls.assign(**_facts(analysis, calls)))
    if calls["rounds"].sum() < HABIT:
        return
    process, start, end = (calls[name].to_numpy() for name in ("process", "start", "end"))
    costs = CostByLine(
        timeline,
        place=timeline.places_of_stacks(calls["blamed"].to_numpy()),
        cell=calls["cell"].to_numpy(),
        start=start,
        end=end,
        stack=calls["blamed"].to_numpy(),
        item=analysis.work.by_thread.first_after(calls["thread"].to_numpy(), start),
        duration=analysis.idle.in_part(ALLOCATE, process, start, end),
        occurrences=~calls["is_free"].to_numpy(),
        **{name: calls[name].to_numpy() for name in ("rounds", "emptied", "outgrown")},
    )
    warning = costs.matters(costs.habitual("duration")) & (costs["rounds"] >= HABIT)
    for cause in costs.causes(warning, info=np.zeros_like(warning)):
        own = calls.iloc[cause.events]
        stack = int(own["stack"][~own["is_free"]].mode()[0])
        (at,) = timeline.places_of_stacks(np.array([stack]))
        if _has_settled(analysis, own, at):
            continue
        allocating = timeline.file_and_line(at)
        message, fix = _advice(analysis, cause, stack, place(analysis, *allocating))
        yield cause.finding("pool_churn", message, fix, saves_ns=cause["duration"])


def _has_settled(analysis: Analysis, calls: pd.DataFrame, at: int) -> bool:
    """Whether the program came back to the line as often again without them, as after tuning."""
    work, timeline = analysis.work, analysis.timeline
    own = np.flatnonzero(timeline.cell == calls["cell"].iloc[-1])
    own = own[np.argsort(work.launch[own], kind="stable")]
    is_there = timeline.place[own] == at
    visits = work.launch[own][is_there & ~np.append(False, is_there[:-1])]
    is_later = visits > calls["end"].max()
    # A visit's first launch comes after its allocation.
    return bool(is_later.sum() > max((~is_later).sum(), 1))


def _calls(analysis: Analysis) -> pd.DataFrame:
    rows = analysis.stored("driver_calls")
    rows = rows.filter(is_label(rows, "kind", *ALLOCATING, *FREEING) & known(rows, "end_ns"))
    process, start = ints(rows, "process"), ints(rows, "start_ns")
    return pd.DataFrame(
        dict(
            process=process,
            thread=threads_of(rows),
            cell=analysis.timeline.cells(process, start),
            start=start,
            end=ints(rows, "end_ns"),
            stack=ints(rows, "stack_id", UNKNOWN),
            is_free=is_label(rows, "kind", *FREEING),
            is_pinned=is_label(rows, "kind", "allocate_pinned", "free_pinned"),
        )
    )


def _facts(analysis: Analysis, calls: pd.DataFrame) -> dict[str, Mask]:
    """Which frees empty a pool's cache, and which allocations found a cache of too small blocks."""
    allocator, pools = analysis.stored("allocator"), analysis.pools
    stack, is_free = calls["stack"].to_numpy(), calls["is_free"].to_numpy()
    stacks, caching = ints(allocator, "stack_id", UNKNOWN), pools.splitting.rows_in(allocator)
    emptying = {each.emptying_function for each in libraries().values()}
    of_a_pool = np.isin(stack, stacks[caching & is_label(allocator, "action", "segment_free")])
    of_a_pool |= for_each_value(
        stack, lambda each: analysis.libraries.function_below_line(each) in emptying - {None}
    )
    # A pool that is at its limit empties itself, inside the call that asks it for more.
    retries = of_a_pool & np.isin(stack, stack[is_free]) & np.isin(stack, stack[~is_free])

    (rows,) = np.nonzero(caching & is_label(allocator, "action", "segment_alloc"))
    reserved, used = (
        running_bytes(analysis.stored("baseline"), allocator, level, pools.splitting)[rows]
        for level in ("segment", "block")
    )
    sizes = pd.Series(ints(allocator, "bytes")[rows])
    largest_before = sizes.groupby(stacks[rows]).cummax().groupby(stacks[rows]).shift()
    is_too_large = np.asarray((reserved - used >= sizes) & (sizes > largest_before))
    if is_too_large.sum() >= HABIT:
        runs = pd.Series(analysis.line_runs.run[rows]).where(is_too_large)
        is_brief = runs.map(runs.value_counts()) <= MOST_SIZES_OF_A_CALL
        is_too_large = is_too_large & ~np.asarray(runs.duplicated() & is_brief & (runs >= 0))
    segments = TimeIndex(threads_of(allocator)[rows], ints(allocator, "time_ns")[rows])
    made = segments.first_after(calls["thread"].to_numpy(), calls["start"].to_numpy())
    grows = np.append(is_too_large, False)[made] & (np.append(stacks[rows], 0)[made] == stack)
    return dict(empties=is_free & of_a_pool & ~retries, outgrown=~is_free & (grows | retries))


def _blamed(calls: pd.DataFrame) -> pd.DataFrame:
    """The calls that are part of a churn, each with the stack that causes it."""
    is_free, stack = calls["is_free"], calls["stack"]
    series = [calls["cell"], calls["is_pinned"]]
    freer, allocator = (stack.where(own).groupby(series).ffill() for own in (is_free, ~is_free))
    emptied = calls["empties"].astype(float).where(is_free).groupby(series).ffill() > 0
    emptied &= ~calls["outgrown"]
    follows_a_free = is_free.groupby(series).shift(fill_value=False) & ~is_free
    calls = calls.assign(
        blamed=freer.where(emptied, allocator).fillna(stack).astype(np.int64),
        emptied=emptied & ~is_free,
        rounds=follows_a_free | calls["outgrown"],
    )
    return calls[freer.notna() | calls["outgrown"]]


def _advice(analysis: Analysis, cause: Cause, stack: int, allocating: str) -> tuple[str, str]:
    advice, count = cause.advice, cause["occurrences"]
    trips = f"to the driver for memory {format_count(count, 'time')}"
    cost = f"The GPU stood idle for {format_duration(cause['duration'])} in the driver's calls."
    if 2 * cause["emptied"] > count:
        return (
            f"{subject(cause)} empties the pool in every round, so {allocating} goes {trips}. "
            + cost,
            "Delete this call, or make it once after the loop. The pool reuses what it has cached, "
            "and empties itself before it runs out of memory.",
        )
    allocator = analysis.stored("allocator")
    own = allocator.filter(ints(allocator, "stack_id", UNKNOWN) == stack)
    is_cached = (analysis.pools.splitting.rows_in(own) & is_label(own, "action", "alloc")).any()
    if is_cached and advice.emptied_inside and is_label(own, "action", "segment_free").any():
        return (
            f"{subject(cause)} has the pool emptied inside the call, so it goes {trips}. {cost}",
            advice.emptied_inside,
        )
    if 2 * cause["outgrown"] > count:
        return (
            f"{subject(cause)} asks for larger blocks than the pool has cached, so it goes "
            f"{trips}. {cost}",
            "Make an array of the largest size once, before the loop, and work in slices of it, or "
            "round the sizes up to a few. Gather parts in a list and join them once.",
        )
    is_arrays = analysis.pools.arrays().rows_in(own).any() and not is_cached
    return (
        f"{subject(cause)} goes {trips}, and no pool keeps what is freed for the next round. "
        + cost,
        advice.use_a_pool if is_arrays else advice.reuse_buffers,
    )
