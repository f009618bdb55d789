"""How far apart two machines' clocks are, and how well that is known."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec


class RoundTrip(NamedTuple):
    """A question and its answer by our clock, and the answer by the other one."""

    sent_ns: int
    their_ns: int
    received_ns: int


class Offset(msgspec.Struct, frozen=True):
    """Add `ns` to a time to get the other clock's, give or take `error_ns`."""

    ns: int
    error_ns: int
    # Names the clock that this leads from, where the system says.
    clock: str | None = None


def estimate(trips: Iterable[RoundTrip]) -> Offset:
    """The other clock was read during the trip, so the quickest trip bounds the error best."""
    sent_ns, their_ns, received_ns = min(trips, key=lambda trip: trip.received_ns - trip.sent_ns)
    half_ns = (received_ns - sent_ns + 1) // 2
    return Offset(their_ns - (sent_ns + half_ns), half_ns, _this_clock())


def widened(first: Offset, later: Offset) -> Offset:
    """`first`, with an error that also covers the drift up to a later measurement."""
    error_ns = max(first.error_ns, abs(later.ns - first.ns) + later.error_ns)
    return Offset(first.ns, error_ns, first.clock)


def between(source: Offset, target: Offset) -> Offset:
    """From one clock to another, given the offset of each to a third."""
    ns, error_ns = source.ns - target.ns, source.error_ns + target.error_ns
    if source.clock is not None and source.clock == target.clock and abs(ns) <= error_ns:
        return Offset(0, 0, source.clock)
    return Offset(ns, error_ns, source.clock)


def _this_clock() -> str | None:
    # Processes under one running kernel read one clock, whichever containers they are in.
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
