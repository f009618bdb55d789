"""The allocator's rows, divided into runs: one for each time that a line of the user's ran."""

import numpy as np
import pandas as pd

from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.once import computed_once
from cudaviz.analysis.time.lookups import within
from cudaviz.trace.arrays import rows_of_ids
from cudaviz.trace.columns import Ints, Mask, ints, label_codes

NONE = -1


class LineRuns:
    """A "site" is the id of a stack that ends in the user's line."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self._lifetimes, self._stacks = lifetimes, lifetimes.tables.stored("stacks")
        self._rows = lifetimes.tables.stored("allocator")

    def sites_of(self, stack_ids: Ints) -> Ints:
        return self._look_up(ints(self._stacks, "site", NONE), stack_ids)

    @computed_once
    def site(self) -> Ints:
        """Of each allocator row."""
        return self.sites_of(ints(self._rows, "stack_id", NONE))

    @computed_once
    def run(self) -> Ints:
        """Of each allocator row, and NONE after the last."""
        return self._numbered(self.site)

    @computed_once
    def passage(self) -> Ints:
        """As `run`, for each way down through one function, in which no line runs again."""
        stacks = self._stacks
        calls = within(ints(stacks, "parent", NONE), label_codes(stacks, "file")[0])
        calls = pd.factorize(within(pd.factorize(calls)[0], ints(stacks, "function_line")))[0]
        return self._numbered(self._look_up(calls, self.site))

    @computed_once
    def made_in(self) -> Ints:
        """The run of each block."""
        return self.run[np.maximum(self._lifetimes.columns.allocated, NONE)]

    @computed_once
    def is_temporary(self) -> Mask:
        """Which blocks were made and freed in one run."""
        columns, made_in = self._lifetimes.columns, self.made_in
        is_temporary: Mask = (made_in != NONE) & (made_in == self.run[columns.freed])
        if self._rows["instruction"].null_count:
            # Without instructions, the rounds of a loop of one line are one run. What looks like a
            # temporary may then be the result of the round before, and so of its size.
            results = np.zeros(len(self.run), np.int64)
            np.maximum.at(results, made_in[~is_temporary], columns.bytes[~is_temporary])
            is_told = np.append(ints(self._rows, "instruction", NONE) != NONE, False)
            is_told = is_told[np.maximum(columns.allocated, NONE)]
            is_temporary &= is_told | (columns.bytes > 2 * results[made_in])
        return is_temporary

    def rows_before(self, times_ns: Ints) -> Ints:
        """How many allocator rows had happened at each time."""
        return np.searchsorted(self._times, times_ns, side="right")

    @computed_once
    def _times(self) -> Ints:
        return np.maximum.accumulate(ints(self._rows, "time_ns"))

    def _look_up(self, by_stack: Ints, stack_ids: Ints) -> Ints:
        return np.append(by_stack, NONE)[rows_of_ids(ints(self._stacks, "id"), stack_ids)]

    def _numbered(self, places: Ints) -> Ints:
        """A new number wherever a thread goes to another place, or back in its bytecode."""
        threads = within(ints(self._rows, "process"), ints(self._rows, "thread", NONE))
        order = np.argsort(threads, kind="stable")
        instructions = ints(self._rows, "instruction", NONE)[order]
        # The driver's rows have none, and lie inside a run.
        told = np.flatnonzero(instructions != NONE)
        begins = np.zeros(len(order), bool)
        begins[told] = np.diff(instructions[told], prepend=0) < 0
        for values in (threads, places):
            begins |= np.diff(values[order], prepend=NONE) != 0
        numbers = np.full(len(places) + 1, NONE)
        numbers[order] = np.where(places[order] == NONE, NONE, np.cumsum(begins) - begins[:1])
        return numbers
