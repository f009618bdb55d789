"""Which calls were given each block, and when it was last used."""

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.once import computed_once
from cudaviz.trace.arrays import SMALLEST_OPERAND, last_rows, rows_of_ids
from cudaviz.trace.columns import Ints, Mask, ints, is_label, to_pandas
from cudaviz.trace.info import OPERANDS
from cudaviz.trace.schema import EXPOSURES
from cudaviz.trace.stacks import places_of

NEVER = -1


class Uses:
    """Arrays have a value for each of `lifetimes`, unless they say otherwise."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self.lifetimes, self.operands = lifetimes, lifetimes.tables.stored("operands")
        self._count = len(lifetimes.columns.bytes)

    @property
    def are_recorded(self) -> bool:
        return bool(self.is_recorded.any())

    @computed_once
    def is_recorded(self) -> Mask:
        """Whether its process had no launch or copy missed, so that no use means something."""
        tables = self.lifetimes.tables
        processes = tables.stored("processes")
        with_operands = ints(processes, "id")[ints(processes, "has_operands") > 0]
        if tables.info.switches.get(OPERANDS) == "on" or not len(with_operands):
            return np.broadcast_to(tables.info.switches.get(OPERANDS) == "on", self._count)
        return np.isin(self.lifetimes.values("process"), with_operands)

    @computed_once
    def block(self) -> Ints:
        """For each operand, its position among `lifetimes`, or -1."""
        if not self.operands.num_rows:
            return np.zeros(0, np.int64)
        return rows_of_ids(self.lifetimes.values("block"), ints(self.operands, "block", -1))

    @computed_once
    def first(self) -> Ints:
        """A row of `operands`, or -1."""
        from_the_end = last_rows(self.block[::-1], self._count)
        return np.where(from_the_end < 0, -1, len(self.block) - 1 - from_the_end)

    @computed_once
    def last(self) -> Ints:
        """A row of `operands`, or -1."""
        return last_rows(self.block, self._count)

    @computed_once
    def last_ns(self) -> Ints:
        return self._of_last_use("time_ns", "last_used_ns")

    @computed_once
    def last_stack(self) -> Ints:
        return self._of_last_use("stack_id", "last_used_stack_id")

    @computed_once
    def is_exposed(self) -> Mask:
        """Which can be reached unseen: through a pointer on the GPU, a graph or another process."""
        exposed = np.append(self._earlier("exposed") > 0, False)
        exposed[self.block[is_label(self.operands, "kind", *EXPOSURES)]] = True
        return exposed[:-1]

    @computed_once
    def are_known(self) -> Mask:
        """Which had every use since they were made recorded, and cannot be reached unseen."""
        lifetimes = self.lifetimes
        if not self.are_recorded:
            return np.zeros(self._count, bool)
        known = lifetimes.in_pools(lifetimes.pools.arrays()) & ~self.is_exposed
        known &= (lifetimes.columns.bytes >= SMALLEST_OPERAND) & (lifetimes.values("block") >= 0)
        # The baseline also has what the recording saw made, once events were dropped.
        info = lifetimes.tables.info
        was_dropped = (lifetimes.values("time_ns") >= (info.start_ns or 0)) & bool(
            info.dropped.events
        )
        known &= self.is_recorded & ((lifetimes.columns.allocated >= 0) | was_dropped)
        return known

    def of(self, position: int) -> pa.Table:
        """The operands of one block."""
        return self.operands.filter(self.block == position)

    def frame(self, chosen: Mask | Ints) -> pd.DataFrame:
        """`lifetimes.frame`, with the last uses. A small block may have had later ones."""
        is_told = self.lifetimes.columns.bytes[chosen] >= SMALLEST_OPERAND
        times, stacks = (
            np.where(is_told, v[chosen], NEVER) for v in (self.last_ns, self.last_stack)
        )
        places = places_of(self.lifetimes.tables, stacks)
        added = dict(
            last_used_ns=pa.array(times, mask=times == NEVER),
            last_used_file=places["file"],
            last_used_line=places["line"],
        )
        return self.lifetimes.frame(chosen).join(to_pandas(pa.table(added)))

    def _of_last_use(self, column: str, earlier: str) -> Ints:
        values = np.append(ints(self.operands, column, NEVER), NEVER)
        return np.where(self.last < 0, self._earlier(earlier), values[self.last])

    def _earlier(self, column: str) -> Ints:
        """A column that only the baseline has."""
        values = np.append(ints(self.lifetimes.tables.stored("baseline"), column, NEVER), NEVER)
        return values[np.minimum(self.lifetimes.columns.source, len(values) - 1)]
