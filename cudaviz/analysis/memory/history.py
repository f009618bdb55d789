"""The blocks of one kind of memory up to a moment, with the statement that made each."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cudaviz.analysis.memory.blocks import Lifetimes
from cudaviz.analysis.memory.statements import Statements
from cudaviz.trace.columns import Ints, Mask, ints, is_label


@dataclass(frozen=True)
class History:
    """Some of `lifetimes`, oldest first, as things stood once `row` allocator rows had happened.

    Columns are read when first needed: most statements are cleared by a look at two of them.
    """

    lifetimes: Lifetimes
    statements: Statements
    row: int
    positions: Ints = field(repr=False)

    def __len__(self) -> int:
        return len(self.positions)

    def only(self, chosen: Mask | Ints | slice) -> "History":
        return replace(self, positions=self.positions[chosen])

    @cached_property
    def bytes(self) -> Ints:
        return self.lifetimes.columns.bytes[self.positions]

    @cached_property
    def allocated(self) -> Ints:
        """All of the baseline is at -1: a snapshot orders it by address, not by age."""
        return np.maximum(self.lifetimes.columns.allocated[self.positions], -1)

    @cached_property
    def freed(self) -> Ints:
        return self.lifetimes.columns.freed[self.positions]

    @cached_property
    def live(self) -> Mask:
        return self.freed >= self.row

    @cached_property
    def statement(self) -> Ints:
        return self.trait("statement")

    @cached_property
    def _stacks(self) -> Ints:
        return self.column("stack_id")

    def trait(self, name: str) -> Ints:
        return self.statements.trait(name, self._stacks)

    def column(self, name: str) -> Ints:
        return self.lifetimes.column(name, self.positions)

    def cell_runs(self) -> Ints:
        """A number that changes whenever another run of a cell begins."""
        ranges = self.lifetimes.tables.stored("ranges")
        starts = np.sort(ints(ranges, "start_ns")[is_label(ranges, "kind", "cell")])
        run = np.searchsorted(starts, self.column("time_ns"), side="right")
        # Without ranges, or where they were dropped, a new file name still shows a new run.
        return np.where(run > 0, run, -2 - self.trait("cell_file"))
