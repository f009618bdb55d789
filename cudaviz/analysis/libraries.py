"""Which library an event belongs to, by what was recorded of it."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cudaviz.analysis.advice import advice_for, libraries
from cudaviz.analysis.advice.neutral import Advice
from cudaviz.analysis.once import computed_once
from cudaviz.trace.columns import ints, label_codes
from cudaviz.trace.pools import Pools, with_pools
from cudaviz.trace.stacks import with_packages
from cudaviz.trace.tables import Tables


class Call(NamedTuple):
    """A frame of a stack. Only a library's has a package."""

    package: str
    function: str
    is_users: bool


def library_of_kernel(name: str) -> str | None:
    """Only a library's own kernels have its mark in their names."""
    marked = (each for each in libraries().values() if each.kernels)
    return next((each.library for each in marked if re.search(each.kernels or "", name)), None)


class Libraries:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._pools = tables, Pools(tables)
        self.stacks = with_packages(tables).stored("stacks")
        self._ids = pd.Index(ints(self.stacks, "id"))

    def of_pool(self, row: Any) -> Advice:
        """For a row about memory."""
        return advice_for(self._pools.get(row["pool"], row["process"]).library)

    def of_work(self, process: int, stack_id: int | None, time_ns: int | None) -> Advice:
        """For a launch, a copy or a wait: by its stack, its line's kernels, or its process."""
        called = {call.package.partition(".")[0] for call in self.calls_below_line(stack_id)}
        for advice in libraries().values():
            if called.intersection(advice.packages):
                return advice
        kernels, sites = self._marked_kernels, ints(self.stacks, "site", -1)
        site = sites[(self._ids == stack_id) & (sites >= 0)]
        chosen = kernels[kernels["stack_id"].isin(self._ids[np.isin(sites, site)])]
        if chosen.empty and process not in self._declared:
            chosen = kernels[kernels["process"] == process]
        # One process may use two libraries. Then it is the one that it used last.
        earlier = chosen["library"][chosen["launch_ns"] <= (time_ns or 0)]
        return advice_for([*earlier[-1:], *chosen["library"][:1], self.of_process(process)][0])

    def of_process(self, process: int) -> str | None:
        """The library that its file names, or that has its arrays, or that ran its kernels."""
        kernels = self._marked_kernels
        ran = iter(kernels["library"][kernels["process"] == process])
        return self._declared.get(process) or self._allocating.get(process) or next(ran, None)

    def calls(self, stack_id: int | None) -> list[Call]:
        """Innermost first."""
        calls: list[Call] = []
        while stack_id in self._ids and len(calls) < len(self._ids):
            (row,) = self.stacks.slice((self._ids == stack_id).argmax(), 1).to_pylist()
            calls.append(Call(row["package"] or "", row["function"] or "", row["site"] == stack_id))
            stack_id = row["parent"]
        return calls

    def calls_below_line(self, stack_id: int | None) -> list[Call]:
        """What the user's line called, innermost first. Nothing if the stack has no such line."""
        calls = self.calls(stack_id)
        return calls[: next((at for at, call in enumerate(calls) if call.is_users), 0)]

    @computed_once
    def _marked_kernels(self) -> pd.DataFrame:
        """Launches whose kernel tells its library, less those that only repeat the one before."""
        launches, marks = self._tables.stored("launches"), [None, *libraries()]
        codes, names = label_codes(launches, "kernel")
        mark = np.array([*(marks.index(library_of_kernel(n)) for n in names), 0], np.int8)[codes]
        marked = launches.select(["process", "stack_id", "launch_ns"]).filter(mark > 0)
        rows = pd.DataFrame({name: ints(marked, name) for name in marked.column_names}, copy=False)
        mark = mark[mark > 0]
        is_new = ~rows["stack_id"].duplicated() | (np.diff(mark, prepend=0) != 0)
        is_new |= np.diff(rows["process"], prepend=-1) != 0
        return rows[is_new].assign(library=np.array(marks, object)[mark[is_new]])

    @computed_once
    def _declared(self) -> dict[int, str]:
        rows = self._tables.stored("processes").to_pylist()
        return {row["id"]: row["library"] for row in rows if row["library"]}

    @computed_once
    def _allocating(self) -> dict[int, str | None]:
        rows, arrays = with_pools(self._tables).stored("pools").to_pylist(), self._pools.arrays()
        return {row["process"] or 0: row["library"] for row in rows[::-1] if row["name"] in arrays}
