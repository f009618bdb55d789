"""The peak is one line's intermediates, or those of a broadcast that later lines reduce."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_count
from cudaviz.analysis.advice import libraries
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import NO_EVENTS, Finding
from cudaviz.analysis.memory.dataflow import array_in_words, listed_blocks
from cudaviz.analysis.memory.peak import Moment
from cudaviz.trace.columns import Ints, Mask

WARNING_SHARE = 1 / 2
MOST_LINES = 4
# A library that makes less than this, against the temporaries, has only reduced them.
LIBRARYS_SHARE = 1 / 10
# A broadcast's result has this many times the values of its largest input.
BROADCAST_GROWTH = 4
# Smaller chunks would cost time, and gain little.
SMALLEST_CHUNK_BYTES = 64 * 2**20
# A sum with few results uses little of the GPU, so a short axis is not the one to divide.
FEWEST_ROWS = 16
_MOST_OPERANDS_FOLLOWED = 300


class _Broadcast(NamedTuple):
    result: int
    inputs: list[int]


@dataclass(frozen=True)
class _Intermediates:
    moment: Moment
    broadcast: _Broadcast | None
    # Those that are live at the moment, and their like in every round.
    blocks: pd.DataFrame
    everywhere: Ints
    # Whether some outlive their line.
    have_names: bool

    @property
    def bytes(self) -> int:
        return int(self.blocks["bytes"].sum())


def find(analysis: Analysis) -> Iterator[Finding]:
    peak, moment = analysis.peak, analysis.peak.moment
    # Without one line's intermediates, the peak may be another's.
    found, floor = list[_Intermediates](), peak.bytes
    while moment and len(found) < MOST_LINES and (each := _intermediates(analysis, moment)):
        found.append(each)
        course = peak.course(_all_of(found))
        moment, floor = peak.moment_of(course), int(course.max())
        if moment and moment.site in [earlier.moment.site for earlier in found]:
            break
    if not found:
        return
    chunks = max(_chunks_to_fit(analysis, each, floor) for each in found)
    peaks = [peak.replayed(_all_of(found[:n]), 1 - 1 / chunks) for n in range(len(found) + 1)]
    if not peak.is_worth_lowering(peak.bytes - peaks[-1]):
        return
    for position, each in enumerate(found):
        gain = peaks[position] - peaks[position + 1]
        finding = _finding(analysis, each, chunks, peaks[-1], others=len(found) - 1)
        yield replace(finding, saves_bytes=gain)


def _all_of(found: list[_Intermediates]) -> Ints:
    return np.unique(np.concatenate([NO_EVENTS, *(each.everywhere for each in found)]))


def _intermediates(analysis: Analysis, moment: Moment) -> _Intermediates | None:
    broadcast, named = _broadcast_at(analysis, moment)
    chosen = np.union1d(np.flatnonzero(moment.temporaries), named)
    if not analysis.peak.is_worth_lowering(analysis.blocks.columns.bytes[chosen].sum()):
        return None
    everywhere = _in_every_round(analysis, moment, named)
    return _Intermediates(
        moment, broadcast, analysis.blocks.frame(chosen), everywhere, bool(len(named))
    )


def _chunks_to_fit(analysis: Analysis, each: _Intermediates, floor: int) -> int:
    """So that they fit under the next peak, or else take a tenth of what stays."""
    others = int(analysis.blocks.columns.bytes[each.moment.live].sum()) - each.bytes
    room = max(floor - others, floor // 10, SMALLEST_CHUNK_BYTES)
    chunks = max(2, math.ceil(each.bytes / room))
    return min(chunks, _axis_to_divide(analysis, each.moment, each.blocks, chunks)[1] or chunks)


def _finding(
    analysis: Analysis, each: _Intermediates, chunks: int, lowered: int, others: int
) -> Finding:
    peak, blocks, broadcast = analysis.peak, each.blocks, each.broadcast
    cause, whose = blocks.iloc[-1], "This line's temporaries take"
    if broadcast and each.have_names:
        cause = analysis.blocks.frame(np.array([broadcast.result])).iloc[0]
        whose = "This line's broadcast, and what is made from it, take"
    message = (
        f"{whose} {format_bytes(each.bytes)}, where the peak is {format_bytes(peak.bytes)}: "
        f"{listed_blocks(blocks)}."
    )
    if broadcast:
        inputs = " against ".join(array_in_words(analysis.uses, i) for i in broadcast.inputs)
        message += f" It broadcasts {inputs}."
    axis, length = _axis_to_divide(analysis, each.moment, blocks, chunks)
    along = f" along {axis}" if length else ""
    # A median or a factorisation of chunks is another result.
    made = analysis.blocks.frame(each.moment.of_this_run)
    librarys = made["bytes"][_is_librarys(analysis, made)].sum()
    is_librarys = not broadcast and librarys >= LIBRARYS_SHARE * each.bytes
    fix = "Work" if broadcast else "If the work can be divided, work"
    fix += f" in {min(chunks, length or chunks):,} chunks{along}."
    also = f"With the same at {format_count(others, 'other line')}, the" if others else "The"
    is_costly = peak.is_worth_a_warning(peak.bytes - lowered, WARNING_SHARE)
    fix += f" {also} peak then falls to about {format_bytes(lowered)}."
    largest = blocks.nlargest(1, "bytes").iloc[0]
    if is_librarys and _goes_straight_back(analysis, largest):
        fix = analysis.libraries.of_pool(largest).trial_workspace or fix
    return Finding(
        kind="temporaries",
        severity="warning" if is_costly and not is_librarys else "info",
        file=cause["file"],
        line=cause["line"],
        bytes=each.bytes,
        occurrences=len(blocks),
        message=message,
        fix=fix,
        start_ns=blocks["allocated_ns"].min(),
        end_ns=each.moment.request["time_ns"],
        stack_id=cause["stack_id"],
    )


def _goes_straight_back(analysis: Analysis, block: Any) -> bool:
    """Whether its segment went to the driver as soon as it was freed, which no array's does."""
    if pd.isna(block["freed_row"]):
        return False
    following = analysis.stored("allocator").slice(block["freed_row"] + 1, 1).to_pylist()
    return [(row["action"], row["addr"]) for row in following] == [("segment_free", block["addr"])]


def _broadcast_at(analysis: Analysis, moment: Moment) -> tuple[_Broadcast | None, Ints]:
    """The broadcast behind the largest blocks, and those of them that outlive their line."""
    none = np.zeros(0, np.int64)
    if not analysis.uses.operands.num_rows:
        return None, none
    operands, timeline = analysis.kernel_operands, analysis.timeline
    advice = libraries().values()
    is_elementwise = timeline.kernels_like(each.fusable_kernels for each in advice)
    # The broadcast itself may be gone, as in `abs(a - b) ** 2`.
    is_candidate = (moment.live | moment.of_this_run) & ~moment.unused
    made = operands[operands["is_new"] & is_candidate[operands["block"]]]
    made = made[is_elementwise[made["item"]]]
    inputs = operands[operands["item"].isin(made["item"]) & ~operands["is_new"]]
    widest = made["item"].map(inputs.groupby("item")["elements"].max())
    grown = made[made["elements"] >= BROADCAST_GROWTH * widest]
    if grown.empty or not analysis.peak.is_worth_lowering(2 * grown["bytes"].max()):
        return None, none
    result = grown.nlargest(1, "bytes").iloc[0]
    own = inputs[inputs["item"] == result["item"]]["block"].unique().tolist()
    broadcast = _Broadcast(int(result["block"]), own)
    named = _passed_on(analysis, moment, broadcast.result)
    is_own = (analysis.line_runs.is_temporary & moment.of_this_run)[broadcast.result]
    return (broadcast, named) if is_own or broadcast.result in named else (None, none)


def _passed_on(analysis: Analysis, moment: Moment, first: int) -> Ints:
    """The live arrays of `first`'s size that come of it, and are only read on the way down."""
    operands, runs = analysis.kernel_operands, analysis.line_runs
    # A function may return it to the line that reduces it.
    ends = (
        analysis.blocks.columns.allocated[first],
        runs.rows_before(analysis.uses.last_ns[[first]])[0] - 1,
    )
    times = analysis.work.launch[operands["item"]]
    is_near = np.isin(runs.passage[runs.rows_before(times) - 1], runs.passage[list(ends)])
    near, wide = operands[is_near & (operands["row"] >= analysis.uses.first[first])], {first}
    for _, kernel in near[:_MOST_OPERANDS_FOLLOWED].groupby("item", sort=False):
        if wide.intersection(kernel["block"]):
            is_wide = kernel["elements"] >= near["elements"][near["block"] == first].iloc[0]
            wide.update(kernel["block"][kernel["is_new"] & is_wide])
    own = operands[operands["block"].isin(wide)]
    # A factorisation, or a later round of a loop, needs the whole array.
    is_opaque = analysis.timeline.kernels_like(e.opaque_kernels for e in libraries().values())
    needed = own["block"][is_opaque[own["item"]] | ~own.index.isin(near.index)]
    readers = own.groupby("block")["item"].nunique().drop(needed.unique())
    blocks: Ints = readers.index[readers > 1].to_numpy(np.int64)
    return blocks[moment.live[blocks] & ~runs.is_temporary[blocks]]


def _in_every_round(analysis: Analysis, moment: Moment, named: Ints) -> Ints:
    """The blocks that working in chunks makes smaller, whenever those lines run."""
    runs = analysis.line_runs
    sites = runs.sites_of(analysis.blocks.values("stack_id"))
    of_named = np.isin(sites, sites[named])
    in_memory = analysis.blocks.in_pools(analysis.pools.arrays(moment.memory))
    return np.flatnonzero(in_memory & (of_named | (runs.is_temporary & (sites == moment.site))))


def _axis_to_divide(
    analysis: Analysis, moment: Moment, blocks: pd.DataFrame, chunks: int
) -> tuple[str, int]:
    """An axis in words, and its length, or 0 for none. One that the result keeps is best."""
    shape: Any = blocks.nlargest(1, "bytes")["shape"].iloc[0]
    if not shape:
        return "", 0
    results = analysis.blocks.frame(moment.of_this_run & ~analysis.line_runs.is_temporary)
    kept = {length for each in results["shape"].dropna() for length in each}
    axis = max(
        range(len(shape)),
        key=lambda a: (shape[a] in kept and shape[a] >= FEWEST_ROWS * chunks, shape[a]),
    )
    length = shape[axis]
    words = f"the axis of length {length:,} (axis {axis})"
    if length not in kept and not results.empty:
        words += ", and combine their results"
    elif shape.count(length) > 1:
        words = f"an axis of length {length:,} that the result keeps"
    return (words, length) if length > 1 else ("", 0)


def _is_librarys(analysis: Analysis, blocks: pd.DataFrame) -> Mask:
    stacks = blocks["stack_id"].to_numpy(np.int64, na_value=-1)
    is_inside: Mask = analysis.line_runs.sites_of(stacks) != stacks
    is_inside |= blocks["workspace"].to_numpy(bool, na_value=False)
    return is_inside
