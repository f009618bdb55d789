"""One process's blocks in the order of their making, with the statement that made each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.once import computed_once
from cudaviz.trace.columns import Ints, Mask, ints, is_label, label_codes
from cudaviz.trace.lines import same_lines
from cudaviz.trace.pools import DEVICE, HOST, PINNED
from cudaviz.trace.tables import Tables


class _Call(NamedTuple):
    """Numbers that are equal for stacks that are alike in one way, and -1 where none applies."""

    # The same lines in all frames, in the user's frames, and in the innermost of those.
    path: int = -1
    statement: int = -1
    line: int = -1
    # The file of the cell that is running, which some shells name anew for each run.
    cell_file: int = -1
    # Whether a library's frames are below the user's line.
    in_library: bool = False


def _calls_of(tables: Tables) -> Ints:
    """A `_Call` for each stack id. The last is for an unknown stack."""
    same, cells = same_lines(tables), set(tables.stored("files")["file"].to_pylist())
    calls, numbers = dict[int, _Call](), dict[object, int]()

    def number(*key: object) -> int:
        return numbers.setdefault(key, len(numbers))

    # Callers are interned before their callees.
    for frame in tables.stored("stacks").sort_by("id").to_pylist():
        call, file, function = calls.get(frame["parent"], _Call()), frame["file"], frame["function"]
        line = number(same.get((file, frame["line"]), (file, frame["line"])))
        if frame["site"] != frame["id"]:
            call = call._replace(in_library=True)
        # What called a cell, or the user's code at all, is no part of the statement.
        elif file in cells and (function or "").startswith(("<module>", "<cell line: ")):
            call = _Call(-1, line, line, number(file))
        elif call.line < 0:
            call = _Call(-1, line, line)
        else:
            call = _Call(call.path, number(call.statement, line), line, call.cell_file)
        calls[frame["id"]] = call._replace(path=number("path", call.path, line))
    by_id = np.full((max(calls, default=0) + 2, len(_Call._fields)), _Call(), np.int64)
    by_id[list(calls)] = np.reshape(list(calls.values()), (-1, len(_Call._fields)))
    return by_id


@dataclass(frozen=True)
class History:
    """Some of `lifetimes`, oldest first, as things stood once `row` allocator rows had happened.

    Columns are read when first needed: most statements are cleared by a look at two of them.
    """

    lifetimes: Lifetimes
    calls: Ints
    row: int
    memory: str
    positions: Ints

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: Mask | Ints | slice) -> "History":
        return replace(self, positions=self.positions[chosen])

    @computed_once
    def bytes(self) -> Ints:
        return self.lifetimes.columns.bytes[self.positions]

    @computed_once
    def allocated(self) -> Ints:
        """All of the baseline is at -1: a snapshot orders it by address, not by age."""
        return np.maximum(self.lifetimes.columns.allocated[self.positions], -1)

    @computed_once
    def freed(self) -> Ints:
        return self.lifetimes.columns.freed[self.positions]

    @computed_once
    def live(self) -> Mask:
        return self.freed >= self.row

    @computed_once
    def kept(self) -> "History":
        return self[self.live]

    @computed_once
    def requested(self) -> Ints:
        """The bytes before the pool rounded them up, where that is known."""
        requested = self.column("requested_bytes")
        return np.where(requested > 0, requested, self.bytes)

    @computed_once
    def stacks(self) -> Ints:
        return self.column("stack_id")

    @computed_once
    def statement(self) -> Ints:
        return self.call("statement")

    def call(self, field: str) -> Ints:
        """A field of `_Call` for each block."""
        by_stack: Ints = self.calls[:, _Call._fields.index(field)]
        return by_stack[np.minimum(self.stacks, len(by_stack) - 1)]

    def column(self, name: str) -> Ints:
        return self.lifetimes.column(name, self.positions)

    def count_until(self, others: "History") -> Ints:
        """How many of these had been made once each of `others` was."""
        return np.searchsorted(self.allocated, others.allocated, side="right")

    def between(self, others: "History") -> "History":
        """Those made after the first of `others`, up to the last."""
        return self[slice(*self.count_until(others)[[0, -1]])]

    def labels(self, name: str) -> Ints:
        """A number for each block's `shape` or `dtype`, or -1 where it is unknown."""
        return label_codes(self.lifetimes.rows, name)[0][
            self.lifetimes.columns.source[self.positions]
        ]

    def cell_runs(self) -> Ints:
        """A number that changes whenever another run of a cell begins."""
        tables = self.lifetimes.tables
        ranges, told = tables.stored("ranges"), np.array(tables.info.cell_starts_ns, np.int64)
        starts = np.union1d(ints(ranges, "start_ns")[is_label(ranges, "kind", "cell")], told)
        run = np.searchsorted(starts, self.column("time_ns"), side="right")
        # Without ranges, or where they were dropped, a new file name still shows a new run.
        return np.where(run > 0, run, -2 - self.call("cell_file"))


def histories(
    lifetimes: Lifetimes, row: int, smallest_bytes: int, by_device: bool
) -> Iterator[History]:
    """One for each process, GPU and kind of memory, unless less than `smallest_bytes` is live."""
    tables, columns, live = lifetimes.tables, lifetimes.columns, lifetimes.live_before(row)
    if columns.bytes[live].sum() < smallest_bytes:
        return
    calls, followed = _calls_of(tables), (columns.allocated < row) & lifetimes.has_address()
    for memory in (DEVICE, HOST, PINNED):
        chosen = followed & lifetimes.in_pools(lifetimes.pools.arrays(memory))
        blocks = History(lifetimes, calls, row, memory, np.flatnonzero(chosen))
        processes = np.unique(blocks.kept.column("process"))
        is_alone = tables.stored("processes").num_rows <= 1 and len(processes) == 1
        for process in processes:
            own = blocks if is_alone else blocks[blocks.column("process") == process]
            if by_device and memory == DEVICE:
                devices = own.column("device")
                yield from (own[devices == device] for device in np.unique(devices[own.live]))
            else:
                yield own


def among(numbers: Ints, chosen: Ints) -> Mask:
    """`np.isin` for small numbers from -1 up, which is several times quicker."""
    table = np.zeros(max(numbers.max(initial=0), chosen.max(initial=0)) + 2, dtype=bool)
    table[chosen] = True
    return table[numbers]
