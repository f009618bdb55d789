"""Pushing a trace or a recording to a viewer. labextension/viewer/data/receiver.ts listens.

A busy kernel answers no request, so nothing here waits for the browser.
"""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from cudaviz._util.clock import steady_s, thread_cpu_s
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.kernel_names import KernelNames, kernel_names
from cudaviz.live.feed import Feed, report_stopped
from cudaviz.trace.tables import Tables
from cudaviz.views.viewer.messages import encode_batch, encode_trace, origin_of

# Takes a JSON message and its binary buffers, as a widget's `send` does.
Send: TypeAlias = Callable[[dict[str, Any], list[bytes]], None]
# Takes each whole trace that is sent, and whether it is the last.
OnAnalysis: TypeAlias = Callable[[Analysis, bool], None]
Analyse: TypeAlias = Callable[[Tables], Analysis]

# Jupyter's server refuses a websocket message of more than 10 MiB.
_MESSAGE_BYTES = 4 << 20
# The recording forgets old rows and the browser must too, so this many bring a fresh start.
_DROPPED_BETWEEN_RESYNCS = 4_000_000
# How long `refresh` holds up the next cell. A longer resync ends in the background.
_PATIENCE_SECONDS = 0.5
# Findings and memory by line need a resync. It takes the GIL from a long cell, so it gets only this
# share of the time. A cell that makes rows quicker than that allows has none until it ends.
_SHARE_FOR_RESYNCS = 0.02
_RESYNC_SECONDS_A_ROW = 3e-6
_SECONDS_BETWEEN_RESYNCS = 5.0
# A resync that a flood has overtaken by this much would set the view back, so it is given up.
_MOST_ROWS_TO_SEND_AGAIN = 200_000


class Publisher:
    """Sends a whole trace, then each new batch, with numbers that reveal a missed message."""

    def __init__(
        self, send: Send, *, replay: bool = False, on_analysis: OnAnalysis | None = None
    ) -> None:
        self.origin_ns: int | None = None
        self._send = send
        self._replay = replay
        self._on_analysis = on_analysis
        self._feed: Feed | None = None
        self._analyse_last: Analyse = Analysis
        self._subscription: _Subscription | None = None
        self._sequence = 0
        self._rows_since_resync = self._dropped_at_resync = self._lost = 0
        self._resync_due = math.inf
        self._resync_queued = self._is_resync_needed = False
        self._final_packet: bytes | None = None
        self._sending = threading.RLock()
        self._resyncing = threading.RLock()

    def show(self, analysis: Analysis) -> None:
        """Send a trace that will not grow."""
        self._final_packet = self._encode(analysis, final=True)
        self.resend()

    def resend(self) -> None:
        """Send everything again, to a page that was reloaded or that missed a batch."""
        if self._final_packet is None:
            self._is_resync_needed = True
            self._in_background(wait_seconds=_PATIENCE_SECONDS)
        else:
            self._publish(self._final_packet, whole=True, live=False)

    def follow(self, feed: Feed, analyse_last: Analyse = Analysis) -> None:
        """Send all that `feed` has, and keep sending. `analyse_last` gets the trace as it ends."""
        self._feed, self._analyse_last, self._is_resync_needed = feed, analyse_last, True
        self._in_background(wait_seconds=None)

    def refresh(self) -> None:
        """Send the recording anew, with its findings and its blocks paired."""
        if self._rows_since_resync:
            self._in_background(wait_seconds=_PATIENCE_SECONDS)

    def finish(self) -> None:
        """Stop following, and send the recording as it stands now."""
        with self._resyncing:
            feed = self._feed
            self.close()
            try:
                if feed is not None:
                    self._show_last(feed.snapshot())
            except Exception as error:
                # The user's cell is ending, perhaps with an error of its own that must show.
                report_stopped("The live view", error)

    def close(self) -> None:
        with self._resyncing:
            subscription, self._subscription, self._feed = self._subscription, None, None
            if subscription is not None:
                subscription.close()

    def _show_last(self, tables: Tables) -> None:
        # A finished view must not keep the notebook's recording alive.
        analyse, self._analyse_last = self._analyse_last, Analysis
        self.show(analyse(tables))

    def _in_background(self, wait_seconds: float | None) -> None:
        if self._resync_queued or (feed := self._feed) is None:
            return
        self._resync_queued = True
        # Another thread also keeps these NumPy allocations out of the recording.
        if wait := feed.aside(self._resync):
            wait(wait_seconds)
        else:
            self._resync_queued = False

    def _resync(self) -> None:
        with self._resyncing:
            self._resync_queued = False
            if self._feed is None:
                return
            fresh, began = None, thread_cpu_s()
            is_needed, self._is_resync_needed = self._is_resync_needed, False
            self._resync_due = math.inf
            try:
                # The old subscription keeps the view moving while the new start is worked out.
                fresh = _Subscription(self._feed)
                tables = fresh.everything_so_far()
                if tables.info.end_ns is not None:
                    fresh.close()
                    self.close()
                    self._show_last(tables)
                    return
                packet = self._encode(Analysis(tables), final=False)
                rest = (thread_cpu_s() - began) / _SHARE_FOR_RESYNCS
                self._resync_due = steady_s() + max(rest, _SECONDS_BETWEEN_RESYNCS)
                if not is_needed and fresh.rows_held > _MOST_ROWS_TO_SEND_AGAIN:
                    fresh.close()
                    return
                if self._subscription is not None:
                    self._subscription.close()
                self._subscription = fresh
                self._rows_since_resync, self._dropped_at_resync = 0, tables.info.dropped.events
                self._publish(packet, whole=True, live=True)
                fresh.pass_on(partial(self._push, _SentNames(kernel_names(tables))))
            except Exception as error:
                if fresh is not None:
                    fresh.close()
                report_stopped("The live view", error)

    def _encode(self, analysis: Analysis, *, final: bool) -> bytes:
        if self.origin_ns is None:
            self.origin_ns = origin_of(analysis.tables)
        if self._on_analysis is not None:
            self._on_analysis(analysis, final)
        return encode_trace(analysis, self.origin_ns)

    def _push(self, names: "_SentNames", batch: Tables) -> None:
        live = batch.info.end_ns is None
        if live and not batch.filled:
            return
        packet = encode_batch(batch, self.origin_ns or 0, names.changed_by)
        self._publish(packet, whole=False, live=live)
        if not self._rows_since_resync:
            # The time that a notebook was idle earns no resync at the start of its next cell.
            self._resync_due = max(self._resync_due, steady_s() + _SECONDS_BETWEEN_RESYNCS)
        self._rows_since_resync += batch.row_count
        rest_for_rows = self._rows_since_resync * _RESYNC_SECONDS_A_ROW / _SHARE_FOR_RESYNCS
        is_due = steady_s() > self._resync_due + rest_for_rows
        is_needed = batch.info.lost_events > self._lost or not live
        self._lost, dropped = batch.info.lost_events, batch.info.dropped.events
        is_needed |= dropped - self._dropped_at_resync > _DROPPED_BETWEEN_RESYNCS
        if is_due or is_needed:
            self._is_resync_needed |= is_needed
            self._rows_since_resync = 1
            self._dropped_at_resync = dropped if is_needed else self._dropped_at_resync
            self._resync_due = math.inf
            self._in_background(wait_seconds=0)

    def _publish(self, packet: bytes, *, whole: bool, live: bool) -> None:
        starts = range(0, len(packet), _MESSAGE_BYTES)
        with self._sending:
            self._sequence += 1
            about = dict(sequence=self._sequence, whole=whole, live=live, replay=self._replay)
            for part, start in enumerate(starts):
                message = dict(about, type="packet", part=part, parts=len(starts))
                self._send(message, [packet[start : start + _MESSAGE_BYTES]])


class _SentNames:
    """The short names that a viewer has. A new kernel may also rename its namesakes."""

    def __init__(self, names: KernelNames) -> None:
        self._names = names

    def changed_by(self, kernels: set[str]) -> dict[str, str]:
        sent, self._names = self._names, self._names.joined(kernels)
        if sent is self._names:
            return {}
        return dict(self._names.shortened.items() - sent.shortened.items())


class _Subscription:
    """Holds a feed's batches back until what came before them has been sent."""

    def __init__(self, feed: Feed) -> None:
        self._held: list[Tables] = []
        self._listener: Callable[[Tables], None] | None = self._held.append
        self._changed = threading.Condition()
        self._unsubscribe = feed.subscribe(self._receive)

    @property
    def rows_held(self) -> int:
        return sum(batch.row_count for batch in self._held.copy())

    def everything_so_far(self) -> Tables:
        with self._changed:
            self._changed.wait_for(lambda: self._held)
            return self._held.pop(0)

    def pass_on(self, listener: Callable[[Tables], None]) -> None:
        with self._changed:
            self._listener = listener
            while self._held:
                listener(self._held.pop(0))

    def close(self) -> None:
        with self._changed:
            self._listener = None
        self._unsubscribe()

    def _receive(self, batch: Tables) -> None:
        with self._changed:
            if self._listener is not None:
                self._listener(batch)
            self._changed.notify_all()
