"""The Python stack that a thread was in at a moment."""

import re
from functools import cache

import numpy as np
import pyarrow as pa

from cudaviz.formats.pytorch import BUILT_IN, stack_builder
from cudaviz.trace.columns import Ints, conform, ints, known, label_codes
from cudaviz.trace.schema import FRAMES, INT, SMALL
from cudaviz.trace.stacks import Frame

_PLACE = re.compile(r"(.*)\((-?\d{1,9})\): (.*)", re.DOTALL)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# An unescaped Windows path such as torch\nn\functional.py is valid JSON with another meaning.
_UNESCAPED = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_STILL_RUNNING = np.iinfo(np.int64).max
_SAMPLE_NS = 100_000


class Lines:
    """From nested Python calls or, in older traces, operators that each name a whole stack."""

    def __init__(self, python_calls: pa.Table, call_stacks: pa.Table) -> None:
        self._nested = python_calls.num_rows > 0
        scopes = python_calls if self._nested else call_stacks
        scopes = scopes.filter(known(scopes, "name"))
        threads, starts = ints(scopes, "tid"), ints(scopes, "start_ns")
        ends = ints(scopes, "end_ns", _STILL_RUNNING)
        order = np.lexsort((-ends, starts, threads))
        self._threads, self._starts, self._ends = threads[order], starts[order], ends[order]
        codes, names = label_codes(scopes, "name")
        self._codes = codes[order]
        self._frames = cache(lambda code: _frames(names[code], self._nested))
        self._parents = _enclosing(self._threads, self._starts, self._ends)
        self._stack_ids: dict[int, int | None] = {-1: None}
        self.builder = stack_builder(shortened=self._nested or not _has_full_paths(names))

    def stack_ids(self, threads: pa.ChunkedArray, times: pa.ChunkedArray) -> pa.Array:
        asked = pa.table(dict(thread=threads, time=times))
        valid = known(asked, "thread") & known(asked, "time")
        thread_of, time_of = ints(asked, "thread"), ints(asked, "time")
        scopes = np.full(len(valid), -1)
        for thread in np.unique(self._threads):
            rows = valid & (thread_of == thread)
            scopes[rows] = self._innermost(thread, time_of[rows])
        distinct, inverse = np.unique(scopes, return_inverse=True)
        return pa.array([self._stack_of(scope) for scope in distinct.tolist()], SMALL).take(inverse)

    def samples(self) -> pa.Table:
        """What each thread was running, without the calls that are too brief to matter."""
        parts = [FRAMES["samples"].empty]
        for thread in np.unique(self._threads):
            own = self._threads == thread
            edges = np.unique(np.append(self._starts[own], self._ends[own]))
            edges = edges[edges != _STILL_RUNNING]
            edges = edges[np.append(np.diff(edges // _SAMPLE_NS) > 0, True)]
            threads = pa.chunked_array([np.full(len(edges) - 1, thread)], INT)
            stacks = self.stack_ids(threads, pa.chunked_array([edges[:-1] + 1], INT))
            (firsts,) = np.nonzero(np.diff(np.asarray(stacks.fill_null(0)), prepend=-1))
            spans = dict(start_ns=edges[firsts], end_ns=edges[np.append(firsts, -1)[1:]])
            origin = dict(thread=threads.take(firsts), process=np.zeros(len(firsts), np.int32))
            rows = conform("samples", spans | origin | {"stack_id": stacks.take(firsts)})
            parts.append(rows.filter(known(rows, "stack_id")))
        return pa.concat_tables(parts).sort_by("start_ns")

    def _innermost(self, thread: int, times: Ints) -> Ints:
        first = np.searchsorted(self._threads, thread, "left")
        last = np.searchsorted(self._threads, thread, "right")
        started = np.searchsorted(self._starts[first:last], times, "right")
        scopes = np.where(started > 0, first + started - 1, -1)
        rows = np.arange(len(times))
        while len(rows := rows[(scopes[rows] >= 0) & (self._ends[scopes[rows]] < times[rows])]):
            scopes[rows] = self._parents[scopes[rows]]
        return scopes

    def _stack_of(self, scope: int) -> int | None:
        chain = []
        while scope not in self._stack_ids:
            chain.append(scope)
            scope = int(self._parents[scope]) if self._nested else -1
        stack_id = self._stack_ids[scope]
        for scope in reversed(chain):
            for frame in self._frames(self._codes[scope]):
                stack_id = self.builder.child(stack_id, frame)
            self._stack_ids[scope] = stack_id
        return stack_id


def _has_full_paths(call_stacks: list[str]) -> bool:
    return any("-packages" in stack for stack in call_stacks)


def _enclosing(threads: Ints, starts: Ints, ends: Ints) -> Ints:
    """For scopes in order, the one that each lies in, or -1."""
    parents = np.full(len(starts), -1)
    open_scopes: list[tuple[int, int, int]] = []
    for index, (thread, start, end) in enumerate(
        zip(threads.tolist(), starts.tolist(), ends.tolist(), strict=True)
    ):
        while open_scopes and (open_scopes[-1][0] != thread or open_scopes[-1][1] <= start):
            open_scopes.pop()
        if open_scopes:
            parents[index] = open_scopes[-1][2]
        open_scopes.append((thread, end, index))
    return parents


def _frames(name: str, single: bool) -> list[Frame]:
    """Outermost first. A call stack is written innermost first."""
    return [_frame(part) for part in ([name] if single else name.split(";")[::-1]) if part]


def _frame(name: str) -> Frame:
    if place := _PLACE.fullmatch(name):
        return Frame(place[1].translate(_UNESCAPED), int(place[2]), place[3])
    return Frame(BUILT_IN, 0, _ADDRESS.sub("", name))
