"""A finished trace, played back as if it were being recorded."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow.compute as pc
from IPython.display import display

from cudaviz.errors import ArgumentError
from cudaviz.live.feed import Broadcaster
from cudaviz.trace.columns import Ints
from cudaviz.trace.info import TIMES
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables
from cudaviz.views.live.widget import TraceView

_BATCH_SECONDS = 0.1
_NOTE = "This is a replay of an earlier recording. Nothing is running now."


class Replay(Broadcaster):
    """A `Feed` whose rows arrive in the order in which they ended."""

    def __init__(self, tables: Tables) -> None:
        super().__init__()
        if TIMES in tables.info.lacks:
            raise ArgumentError(f"{tables.info.lacks[TIMES]} Use show() in place of a replay.")
        self._tables = tables.replace(tables.info.replace(notes=(_NOTE, *tables.info.notes)))
        self._arrivals = {name: _arrivals(tables, name) for name in tables.filled}
        times = np.concatenate([[0], *self._arrivals.values()])
        self._last_ns = int(times.max())
        self._first_ns = int(times[times > 0].min()) if self._last_ns else 0
        self._now_ns = 0
        self._ended = False

    def snapshot(self) -> Tables:
        with self.lock:
            return self._tables if self._ended else self._arrived_after(-1)

    def play(self, seconds: float) -> None:
        """Feed the whole trace to the listeners, taking about `seconds`."""
        steps = max(1, round(seconds / _BATCH_SECONDS))
        for step in range(1, steps + 1):
            time.sleep(max(seconds, 0) / steps)
            with self.lock:
                before_ns = self._now_ns
                self._now_ns = self._first_ns + (self._last_ns - self._first_ns) * step // steps
                self._ended = step == steps
                self._tell(self._arrived_after(before_ns))

    def _arrived_after(self, after_ns: int) -> Tables:
        frames = {
            name: self._tables.stored(name).filter((times > after_ns) & (times <= self._now_ns))
            for name, times in self._arrivals.items()
        }
        info = self._tables.info
        end_ns = (info.end_ns or self._last_ns) if self._ended else None
        return Tables(frames, info.replace(start_ns=info.start_ns or self._first_ns, end_ns=end_ns))


def _arrivals(tables: Tables, name: str) -> Ints:
    """When each row became known. Rows without a time are known from the start."""
    table, columns = tables.stored(name), FRAMES[name].times
    if not columns:
        return np.zeros(table.num_rows, dtype=np.int64)
    times = np.asarray(pc.coalesce(*(table[column] for column in reversed(columns))).fill_null(0))
    # The order of rows with one time carries meaning, even where their clocks disagree.
    return np.maximum.accumulate(times) if len(columns) == 1 else times


def replay(tables: Tables, wrap: Callable[[Tables], Any], seconds: float) -> None:
    """Display a live view of `tables` and return once the replay has ended."""
    feed = Replay(tables)
    view = TraceView.live(feed, wrap, replay=True)
    display(view)
    try:
        feed.play(seconds)
    finally:
        view.finish()
