"""Labelled spans of time, and dividing a span among them so that no moment counts twice."""

from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cudaviz.trace.columns import Ints, Mask, ints, known
from cudaviz.trace.schema import PARTS

KERNEL, COPY, HOST, LAUNCH, COMPILE, ALLOCATE, START_UP, BETWEEN_CELLS, UNKNOWN = range(len(PARTS))
NONE = -1


class Pieces(NamedTuple):
    start: Ints
    end: Ints
    part: NDArray[np.int8]
    stack: NDArray[np.int32]
    # The row of `samples` that says what the host was doing, or NONE.
    sample: NDArray[np.int32]

    @classmethod
    def of(cls, start: Any, end: Any, part: Any, stack: Any = NONE, sample: Any = NONE) -> Self:
        """A label that is one number holds for all."""
        start, end = np.asarray(start, np.int64), np.asarray(end, np.int64)
        labels = zip((part, stack, sample), (np.int8, np.int32, np.int32), strict=True)
        return cls(start, end, *(np.broadcast_to(np.asarray(a, t), len(start)) for a, t in labels))

    @classmethod
    def of_rows(
        cls, rows: pa.Table, part: Any, start: str = "start_ns", end: str = "end_ns"
    ) -> Self:
        """One for each row. It is empty where a time is unknown."""
        starts = ints(rows, start)
        ends = np.where(known(rows, start), np.maximum(ints(rows, end), starts), 0)
        return cls.of(starts, ends, part, ints(rows, "stack_id", NONE))

    @classmethod
    def joined(cls, *parts: "Pieces") -> Self:
        filled = [part for part in parts if len(part.start)] or [cls.of([], [], NONE)]
        return cls(
            *(filled[0] if len(filled) == 1 else map(np.concatenate, zip(*filled, strict=True)))
        )

    @property
    def length(self) -> Ints:
        return self.end - self.start

    def take(self, chosen: Ints | Mask) -> "Pieces":
        if chosen.dtype == bool and chosen.all():
            return self
        return Pieces._make(column[chosen] for column in self)

    def in_order(self) -> "Pieces":
        is_sorted = (self.start[1:] >= self.start[:-1]).all()
        return self if is_sorted else self.take(np.argsort(self.start, kind="stable"))

    def apart(self) -> "Pieces":
        """In order, each cut to what it adds to those that began before it."""
        pieces = self.take(self.end > self.start).in_order()
        starts = pieces.start.copy()
        np.maximum(starts[1:], np.maximum.accumulate(pieces.end)[:-1], out=starts[1:])
        return pieces._replace(start=starts).take(pieces.end > starts)

    def within(self, starts: Ints, ends: Ints) -> "Pieces":
        """What lies in some spans. Both those and the pieces must be apart and in order."""
        own, cut_starts, cut_ends = _overlaps(self.start, self.end, starts, ends)
        return Pieces(cut_starts, cut_ends, self.part[own], self.stack[own], self.sample[own])

    def relabelled(self, chosen: Mask, part: int) -> "Pieces":
        return self._replace(part=np.where(chosen, np.int8(part), self.part))


def _overlaps(starts: Ints, ends: Ints, lows: Ints, highs: Ints) -> tuple[Ints, Ints, Ints]:
    """For each overlap of two sets of spans: which of the first it is in, its start and its end."""
    firsts = np.searchsorted(highs, starts, side="right")
    counts = np.maximum(np.searchsorted(lows, ends) - firsts, 0)
    own = np.repeat(np.arange(len(starts)), counts)
    other = np.arange(len(own)) + (firsts - np.cumsum(counts) + counts)[own]
    return own, np.maximum(starts[own], lows[other]), np.minimum(ends[own], highs[other])


class Division:
    """A span of time that goes to whoever claims it first."""

    def __init__(self, start_ns: int, end_ns: int) -> None:
        self._span = start_ns, end_ns
        self._free = self._between(Pieces.joined())
        self._claimed: list[Pieces] = []

    def claim(self, pieces: Pieces) -> None:
        pieces = pieces.apart()
        if len(pieces.start) and len(self._free[0]):
            self._claimed.append(pieces.within(*self._free))
            self._free = _overlaps(*self._free, *self._between(pieces))[1:]

    def rest(self, part: int) -> Pieces:
        return Pieces.of(*self._free, part)

    def claimed(self) -> Pieces:
        return Pieces.joined(*self._claimed)

    def _between(self, pieces: Pieces) -> tuple[Ints, Ints]:
        starts, ends = np.append(self._span[0], pieces.end), np.append(pieces.start, self._span[1])
        return starts[starts < ends], ends[starts < ends]
