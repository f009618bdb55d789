"""Kernels for single numbers, each of which costs a launch."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_count, format_duration
from cudaviz.analysis.advice import libraries
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.time.cost_by_line import LOOP_LAUNCHES, CostByLine, in_loops, who_launches
from cudaviz.analysis.time.lookups import compact
from cudaviz.trace.columns import Mask

FEWEST_KERNELS = 100
# A solver rightly keeps its few scalars on the GPU, among its arrays.
_SHARE_OF_A_LOOP = 0.9


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline, work, stalls = analysis.timeline, analysis.work, analysis.stalls
    # An elementwise kernel has a thread for each element.
    is_single = timeline.kernels_like(each.elementwise_kernels for each in libraries().values())
    is_single &= work.join(compact(timeline.launches, "block_x") == 1, 0).astype(bool)
    if is_single.any():
        is_single &= timeline.threads_launched == 1
    if is_single.sum() < FEWEST_KERNELS:
        return
    lines = _lines(analysis, is_single)
    if lines.empty:
        return
    lines = in_loops(lines)
    sample = lines["leader"].to_numpy()
    costs = CostByLine(
        timeline,
        place=timeline.place[sample],
        stack=timeline.stack[sample],
        item=lines["sample"].to_numpy(),
        duration=lines["idle"].to_numpy(),
        **{
            name: lines[name].to_numpy()
            for name in ("cell", "start", "end", "occurrences", "plain")
        },
    )
    warning = costs.matters(costs["duration"]) & (costs["occurrences"] >= FEWEST_KERNELS)
    for cause in costs.causes(warning, info=np.zeros_like(warning)):
        own = lines.iloc[cause.events]
        message = (
            f"{who_launches(cause, own)} {format_count(cause['occurrences'], 'kernel')} for one "
            f"number each, which kept the GPU idle for {format_duration(cause['duration'])}."
        )
        fix = cause.advice.single_numbers if cause["plain"] else cause.advice.single_elements
        # Reading those numbers back is part of the same mistake.
        reads = (
            stalls.scalar
            & (stalls.start >= own["start"].min())
            & (stalls.start <= own["end"].max())
        )
        places = {*own["place"], *(stalls.place[reads] if own["is_alone"].all() else ())}
        covers = tuple(map(timeline.file_and_line, places))
        yield cause.finding("scalar_work", message, fix, saves_ns=cause["duration"], covers=covers)


def _lines(analysis: Analysis, is_single: Mask) -> pd.DataFrame:
    """Those in a loop of little else, and those whose kernels take only Python's numbers."""
    timeline, work = analysis.timeline, analysis.work
    is_plain = timeline.kernels_like(each.plain_number_kernels for each in libraries().values())
    items = work.by_thread.order
    items = items[items < work.kernels]
    kernels = pd.DataFrame(
        dict(
            sample=items,
            cell=timeline.cell[items],
            place=timeline.place[items],
            thread=work.thread[items],
            launch=work.launch[items],
            is_single=is_single[items],
            is_plain=(is_plain & is_single)[items],
            position=np.arange(len(items)),
        )
    )
    lines = kernels.groupby(["cell", "place", "thread"], as_index=False).agg(
        sample=("sample", "first"),
        start=("launch", "min"),
        end=("launch", "max"),
        first=("position", "min"),
        last=("position", "max"),
        launches=("sample", "size"),
        occurrences=("is_single", "sum"),
        plain=("is_plain", "sum"),
    )
    singles = np.append(0, np.cumsum(is_single[items]))
    first, after = lines["first"].to_numpy(), lines["last"].to_numpy() + 1
    lines["is_alone"] = singles[after] - singles[first] >= _SHARE_OF_A_LOOP * (after - first)
    is_mistake = lines["is_alone"] | (lines["plain"] >= LOOP_LAUNCHES)
    lines = lines[is_mistake & (lines["occurrences"] >= LOOP_LAUNCHES)]
    if lines.empty:
        return lines
    idle = analysis.idle.at_lines(lines["cell"].to_numpy(), lines["place"].to_numpy())
    launches = lines.groupby(["cell", "place"])["launches"].transform("sum")
    return lines.assign(idle=(idle * (lines["occurrences"] / launches)).astype(np.int64))
