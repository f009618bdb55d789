"""What it costs to assign through a boolean mask, as in `x[x < 0] = 0`."""

import numpy as np
import pandas as pd

from cudaviz.analysis.advice import libraries
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.analysis.time.idle import IdleTime
from cudaviz.analysis.time.lookups import for_each_value, within
from cudaviz.analysis.time.stalls import Stalls
from cudaviz.trace.columns import Ints


def cost_of_masked_assignments(timeline: GpuTimeline, stalls: Stalls, idle: IdleTime) -> Ints:
    """For each stall, its share of the GPU's time and of the idle time that `where` would save."""
    work, advice = timeline.work, libraries().values()
    costs = np.zeros(len(stalls.start), np.int64)
    counts = timeline.kernels_like(each.mask_counting_kernels for each in advice)
    # A function such as `unique` or `cumsum` has the same kernels.
    counts[counts] = for_each_value(
        timeline.stack[counts], lambda stack: not timeline.libraries.function_below_line(stack)
    )
    if not (counts.any() and stalls.scalar.any()):
        return costs
    reads = timeline.kernels_like(each.mask_reading_kernels for each in advice)
    writes = timeline.kernels_like(each.mask_writing_kernels for each in advice)
    counting, reading, writing = (
        pd.unique(timeline.place[each]) for each in (counts, reads, writes)
    )
    # CuPy launches nothing to write through a mask that is false everywhere.
    assigning = np.setdiff1d(counting, np.setdiff1d(reading, writing))
    if not len(assigning):
        return costs
    (items,) = np.nonzero(np.isin(timeline.place, assigning))
    is_masks = (counts | reads | writes)[items] | (items >= work.kernels)
    rows = pd.DataFrame(
        dict(
            cell=timeline.cell[items],
            place=timeline.place[items],
            is_masks=is_masks,
            running=(work.end - work.start)[items] * is_masks,
        )
    )
    lines = rows.groupby(["cell", "place"], as_index=False).agg(
        share=("is_masks", "mean"), running=("running", "sum")
    )
    cell, place = lines["cell"].to_numpy(), lines["place"].to_numpy()
    totals = lines["running"] + lines["share"] * idle.at_lines(cell, place)
    waits = pd.Series(within(stalls.cell, stalls.place)[stalls.scalar])
    shares = waits.map(totals.set_axis(within(cell, place))) / waits.map(waits.value_counts())
    costs[stalls.scalar] = shares.fillna(0).to_numpy(np.int64)
    return costs
