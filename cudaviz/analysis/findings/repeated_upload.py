"""A loop that sends the GPU the same data in each round."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.time.cost_by_line import HABIT, CostByLine, subject, times
from cudaviz.analysis.time.lookups import Coverage, within
from cudaviz.trace.columns import ints


def find(analysis: Analysis) -> Iterator[Finding]:
    timeline, work = analysis.timeline, analysis.work
    (items,) = np.nonzero(timeline.repeated_upload)
    if len(items) < HABIT:
        return
    cell, place = timeline.cell[items], timeline.place[items]
    # The line's idle time has the staging and the allocating, and is shared by all that it queues.
    queued = pd.Series(within(timeline.cell, timeline.place)).value_counts()
    idle = analysis.idle.at_lines(cell, place) // queued[within(cell, place)].to_numpy()
    gpus, kernels = within(work.process, work.device), slice(work.kernels)
    computing = Coverage(gpus[kernels], work.start[kernels], work.end[kernels])
    start, end = work.start[items], work.end[items]
    costs = CostByLine(
        timeline,
        place=place,
        cell=cell,
        start=work.launch[items],
        end=end,
        stack=timeline.stack[items],
        item=items,
        duration=idle + end - start - computing.between(gpus[items], start, end),
        bytes=ints(timeline.copies, "bytes")[work.rows(items)],
    )
    warning = costs.matters(costs.habitual("duration"))
    for cause in costs.causes(warning, info=np.zeros_like(warning)):
        count = cause["occurrences"]
        yield cause.finding(
            "repeated_upload",
            f"{subject(cause)} uploads {format_bytes(cause['bytes'] / count)} that seem to be the "
            f"same as before, {times(count)}. That took {format_duration(cause['duration'])} in "
            "which the GPU ran no kernel.",
            f"{cause.advice.upload_once} If a small part of it changes, send only that part.",
            saves_ns=cause["duration"],
        )
