"""Kernels, copies and memsets as one set of plain arrays, for the analyses of time."""

import numpy as np
import pyarrow as pa

from cudaviz.analysis.once import computed_once
from cudaviz.analysis.time.lookups import TimeIndex, compact, joined, pick, within
from cudaviz.trace.columns import Ints, Mask, known

UNKNOWN = -1


def threads_of(rows: pa.Table) -> Ints:
    """The thread of each row, as `Work.thread` numbers it."""
    return within(compact(rows, "process"), compact(rows, "thread", UNKNOWN))


class Work:
    """The launches, then the copies, that have GPU times. An index into these is an "item"."""

    def __init__(self, launches: pa.Table, copies: pa.Table) -> None:
        self._frames = launches, copies
        timed = [known(rows, "start_ns") & known(rows, "end_ns") for rows in self._frames]
        # Each item's place among the rows of both frames, unless every row is an item.
        self._timed = None if all(map(np.all, timed)) else np.flatnonzero(np.concatenate(timed))
        self.kernels = int(timed[0].sum())
        self.start = self.column("start_ns")
        self.end, self.launch = self.column("end_ns"), self.column("launch_ns")
        if (self.end < self.start).any():
            self.end = np.maximum(self.end, self.start)
        if (uncalled := self.launch == UNKNOWN).any():
            self.launch = np.where(uncalled, self.start, self.launch)
        self.process = self.column("process", null=0)

    def __len__(self) -> int:
        return len(self.start)

    def column(self, name: str, null: int = UNKNOWN) -> Ints:
        """An integer column that both frames have."""
        return self.join(*(compact(rows, name, null) for rows in self._frames))

    def join(self, of_launches: Ints | Mask | int, of_copies: Ints | Mask | int) -> Ints:
        """Values for the rows of each frame, as values for the items."""
        parts = [
            np.broadcast_to(np.asarray(values, np.int64), rows.num_rows)
            for values, rows in zip((of_launches, of_copies), self._frames, strict=True)
        ]
        return joined(*parts) if self._timed is None else pick(joined(*parts), self._timed)

    def rows(self, items: Ints) -> Ints:
        """Each item's row in its own frame."""
        places = items if self._timed is None else self._timed[items]
        return np.where(items < self.kernels, places, places - self._frames[0].num_rows)

    def copy_items(self, rows: Ints) -> Ints:
        """The items of these rows of `copies`, or -1 for a row without times."""
        places: Ints = rows + self._frames[0].num_rows
        if self._timed is None:
            return places
        items = np.searchsorted(self._timed, places)
        return np.where(np.append(self._timed, -1)[items] == places, items, -1)

    @computed_once
    def stream(self) -> Ints:
        return self.column("stream")

    @computed_once
    def device(self) -> Ints:
        return self.column("device")

    @computed_once
    def thread(self) -> Ints:
        """Unique across processes, so not the id in the frames."""
        return within(self.process, self.column("thread"))

    @computed_once
    def lane(self) -> Ints:
        """The stream, unique across processes."""
        return within(self.process, self.stream)

    @computed_once
    def by_lane(self) -> TimeIndex:
        """Each stream's work in the order that it ended."""
        return TimeIndex(self.lane, self.end)

    @computed_once
    def by_process(self) -> TimeIndex:
        """Each process's work in the order that it ended."""
        return TimeIndex(self.process, self.end)

    @computed_once
    def by_thread(self) -> TimeIndex:
        """Each thread's work in the order that it was launched."""
        return TimeIndex(self.thread, self.launch)
