"""Keeps the side panel and the lines under cells up to date."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from queue import SimpleQueue
from typing import Any

from cudaviz._util.clock import steady_s, thread_cpu_s
from cudaviz.capture import _native
from cudaviz.frontends.lab.cell_runs import CellRun, CellRuns
from cudaviz.live.feed import NEWEST_BYTES, Feed, report_stopped
from cudaviz.trace.tables import Tables, concat
from cudaviz.views.live.publisher import Publisher, Send

# A busy kernel cannot hear that the panel was opened, so a hidden one is fed too, this far.
ROWS_FOR_A_HIDDEN_PANEL = 200_000

_PAUSE_SECONDS = 0.15
# Adding batches up takes the GIL from a running cell, whose figures nobody sees until it ends.
_PAUSE_IN_A_CELL_SECONDS, _MOST_ROWS_WAITING = 1.0, 100_000
# The panel's findings need the whole trace, so the longer it is the more rarely they are renewed.
_SECONDS_BETWEEN_REFRESHES_A_ROW = 20e-6
# Looking for warnings takes at most this share of the time, however quickly cells end.
_SHARE_FOR_JUDGING = 0.1


class Follower:
    """Its methods only leave word for an errand, so neither a cell nor the recorder waits."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._followed: _Followed | None = None
        self._count = 0
        # None until the browser has said.
        self._shown: bool | None = None
        self._errand = _native.Errand(self._work)

    def follow(self, feed: Feed | None) -> None:
        self._order(lambda: self._follow(feed))

    def watch(self, *, shown: bool, resend: bool) -> None:
        """The panel was shown or hidden. A page that was reloaded wants everything again."""
        self._order(lambda: self._watch(shown, resend))

    def close(self) -> None:
        self._order(self._close)
        self._errand.wait()

    def _order(self, order: Callable[[], None]) -> None:
        self._orders.put(order)
        self._errand.wake()

    def _work(self) -> None:
        try:
            self._catch_up()
            while not self._orders.empty():
                self._orders.get()()
                self._catch_up()
        except Exception as error:
            report_stopped("JupyterLab's panel", error)
            self._close()

    def _catch_up(self) -> None:
        if self._followed is not None:
            self._followed.catch_up(self._shown)
            if self._followed.has_work:
                self._errand.wake(_PAUSE_SECONDS)

    def _close(self) -> None:
        self._errand.close()
        followed, self._followed = self._followed, None
        if followed is not None:
            followed.close()

    def _follow(self, feed: Feed | None) -> None:
        if self._followed is not None:
            self._followed.catch_up(self._shown)
            self._followed.close()
        self._followed = None
        self._count += 1
        if feed is None:
            self._send({"type": "state", "recording": None}, [])
        else:
            self._followed = _Followed(feed, self._count, self._send, self._errand.wake)

    def _watch(self, shown: bool, resend: bool) -> None:
        was_shown, self._shown = self._shown, shown
        if self._followed is not None and (resend or (shown and not was_shown)):
            self._followed.resend(shown)


class _Followed:
    """One recording."""

    def __init__(
        self, feed: Feed, number: int, send: Send, wake: Callable[[float], object]
    ) -> None:
        self._feed = feed
        self._number, self._send = number, send
        self._runs = CellRuns()
        self._publisher: Publisher | None = None
        self._rows_received = self._rows = self._rows_unseen = 0
        self._active, self._stale, self._paused = True, False, False
        self._is_in_a_cell = False
        self._refreshed_at = self._judge_at = 0.0
        self._batches: SimpleQueue[Tables] = SimpleQueue()
        self._wake = wake
        feed.keep_newest(NEWEST_BYTES)
        self._unsubscribe = feed.subscribe(self._receive)
        self._send_state()

    @property
    def has_work(self) -> bool:
        return self._stale or bool(self._runs.unjudged)

    def catch_up(self, shown: bool | None) -> None:
        self._take_batches()
        if self._runs.unjudged and steady_s() >= self._judge_at:
            self._judge()
        self._feed_the_panel(shown)

    def resend(self, shown: bool) -> None:
        self._stop_publishing()
        self._paused = self._paused and not shown
        self._rows_unseen = self._rows
        self._send_state()
        self._send_cells(self._runs.latest.values())

    def close(self) -> None:
        self._unsubscribe()
        self._feed.keep_newest(0)
        self._stop_publishing()

    def _receive(self, batch: Tables) -> None:
        self._batches.put(batch)
        self._rows_received += batch.row_count
        may_end_a_cell = "ranges" in batch.filled or batch.info.end_ns is not None
        is_flood = self._rows_received - self._rows > _MOST_ROWS_WAITING
        can_wait = self._is_in_a_cell and not (may_end_a_cell or is_flood)
        self._wake(_PAUSE_IN_A_CELL_SECONDS if can_wait else _PAUSE_SECONDS)

    def _take_batches(self) -> set[str]:
        """Returns the finished cells that they changed."""
        if not (batches := [self._batches.get() for _ in range(self._batches.qsize())]):
            return set()
        batch = concat(batches, batches[-1].info)
        rows = sum(each.row_count for each in batches)
        self._rows += rows
        self._rows_unseen += rows
        if runs := self._runs.add(batch):
            self._send_cells(runs)
            self._stale = True
        self._is_in_a_cell = any(run.end_ns is None for run in self._runs.latest.values())
        if self._active and batch.info.end_ns is not None:
            self._active = False
            self._send_state()
        return {run.cell_id for run in runs}

    def _judge(self) -> None:
        began, newest = thread_cpu_s(), self._feed.newest()
        # A run that changes now may have events that the snapshot lacks, so it waits its turn.
        changed = self._take_batches()
        runs = [run for run in self._runs.unjudged if run.cell_id not in changed]
        self._runs.judge(runs, newest)
        self._judge_at = steady_s() + (thread_cpu_s() - began) / _SHARE_FOR_JUDGING
        self._send_cells(runs)

    def _feed_the_panel(self, shown: bool | None) -> None:
        if shown:
            self._rows_unseen = 0
        if shown is False or self._paused:
            # It gets everything anew when it is shown.
            self._stale = False
        if self._paused:
            return
        due_at = self._refreshed_at + self._rows * _SECONDS_BETWEEN_REFRESHES_A_ROW
        if self._rows_unseen > ROWS_FOR_A_HIDDEN_PANEL:
            self._stop_publishing()
            self._paused = True
            self._send_state()
        elif self._publisher is None:
            self._publisher = Publisher(self._send)
            self._publisher.follow(self._feed)
            self._refreshed_at, self._stale = steady_s(), False
        elif self._stale and steady_s() >= due_at:
            self._publisher.refresh()
            self._refreshed_at, self._stale = steady_s(), False

    def _stop_publishing(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            publisher.close()

    def _send_state(self) -> None:
        state = dict(recording=self._number, active=self._active, paused=self._paused)
        self._send({"type": "state", **state}, [])

    def _send_cells(self, runs: Iterable[CellRun]) -> None:
        cells = [_as_json(run) for run in runs if run.end_ns is not None]
        self._send({"type": "cells", "cells": cells}, [])


def _as_json(run: CellRun) -> dict[str, Any]:
    # Nanoseconds since the epoch do not fit a JavaScript number, and here they only name the run.
    return asdict(run) | {"start_ns": str(run.start_ns), "end_ns": str(run.end_ns)}
