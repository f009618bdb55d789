"""What the GPU's work says about blocks, beyond having been given them."""

import numpy as np
import pandas as pd

from cudaviz.analysis.advice import libraries
from cudaviz.analysis.memory.uses import NEVER, Uses
from cudaviz.analysis.once import computed_once
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.trace.arrays import rows_of_ids
from cudaviz.trace.columns import Ints, ints, is_label
from cudaviz.trace.schema import EXPOSURES

# Reading less than this part of a block, as through a small view, is no use of the rest.
_PARTS_OF_A_USE = 64
_WIDEST_ITEM = 16


class WorkOnBlocks:
    def __init__(self, uses: Uses, timeline: GpuTimeline) -> None:
        self.uses, self._timeline = uses, timeline

    @computed_once
    def computing_stacks(self) -> Ints:
        """Those that launched a kernel which does more than put data in place."""
        timeline, kernels = self._timeline, slice(self._timeline.work.kernels)
        is_placing = timeline.kernels_like(each.placing_kernels for each in libraries().values())
        return pd.unique(timeline.stack[kernels][~is_placing[kernels]])

    def last_use_ns(self, blocks: Ints) -> Ints:
        """When work was last given each block, and may have touched a real part of it."""
        uses, timeline, work = self.uses, self._timeline, self._timeline.work
        rows = np.flatnonzero(np.isin(uses.block, blocks))
        operands = uses.operands.take(rows)
        is_elementwise = timeline.kernels_like(e.elementwise_kernels for e in libraries().values())
        reach = np.where(is_elementwise, timeline.threads_launched * _WIDEST_ITEM, -1)
        reach = np.maximum(reach, work.join(-1, ints(timeline.copies, "bytes", -1)))
        calls = rows_of_ids(work.column("correlation"), ints(operands, "correlation", -1))
        reach = np.where(is_label(operands, "kind", "graph"), -1, np.append(reach, -1)[calls])
        counts = (reach < 0) | (reach * _PARTS_OF_A_USE >= ints(operands, "bytes"))
        counts &= ~is_label(operands, "kind", *EXPOSURES)
        last = np.where(uses.last[blocks] < 0, uses.last_ns[blocks], NEVER)
        own = rows_of_ids(blocks, uses.block[rows[counts]])
        np.maximum.at(last, own, ints(operands, "time_ns")[counts])
        return last
