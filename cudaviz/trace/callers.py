"""The user's own frames of a stack, for figures that include what a line or function calls."""

from typing import NamedTuple

from cudaviz.trace.columns import ints
from cudaviz.trace.tables import Tables


class Call(NamedTuple):
    file: str
    line: int
    function: str
    function_line: int | None


class Callers:
    def __init__(self, tables: Tables) -> None:
        stacks = tables.stored("stacks")
        ids, sites = ints(stacks, "id"), ints(stacks, "site", -1)
        self._sites = dict(zip(ids.tolist(), sites.tolist(), strict=True))
        own = stacks.filter(ids == sites)
        self._frames = {
            row["id"]: (Call(*map(row.get, Call._fields)), row["parent"]) for row in own.to_pylist()
        }

    def of(self, stack_id: int) -> list[Call]:
        """Innermost first."""
        calls = []
        while found := self._frames.get(self._sites.get(stack_id)):
            call, stack_id = found
            calls.append(call)
        return calls
