"""What the rules about slow kernels share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cudaviz.analysis.time.cost_by_line import Cause, CostByLine
from cudaviz.analysis.time.gpu_timeline import GpuTimeline

# A shorter kernel is mostly its own start and end.
SHORTEST_NS = 100_000


def has_small_grid(launches: pd.DataFrame) -> "pd.Series[bool]":
    is_small: pd.Series[bool] = 3 * launches["blocks"] <= launches["multiprocessors"]
    return is_small


def causes(timeline: GpuTimeline, launches: pd.DataFrame) -> Iterator[tuple[Cause, Any]]:
    """The lines at which these launches matter, each with its longest one.

    Each launch has the time that a fix `saves`, and says whether its fault `is_sure`.
    """
    for _, own in launches.groupby("kernel", observed=True):
        items = own.index.to_numpy(np.int64)
        costs = CostByLine(
            timeline,
            place=timeline.place[items],
            cell=timeline.cell[items],
            start=timeline.work.start[items],
            end=timeline.work.end[items],
            stack=timeline.stack[items],
            item=items,
            duration=own["duration"].to_numpy(),
            saves=own["saves"].fillna(0).to_numpy(),
            sure=(own["duration"] * own["is_sure"]).to_numpy(),
        )
        for cause in costs.causes(costs.matters(costs["sure"]), costs.matters(costs["duration"])):
            yield cause, own.iloc[cause.worst]
