"""The recent uses of one block, and which of them a new use races with."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cudaviz.debugging.checks.ordering import Stream, StreamOrder
from cudaviz.debugging.checks.ptx import Mode
from cudaviz.debugging.checks.reports import Problem

# Different uses that are remembered for one block on one stream.
MAX_USES = 64
_OVERLAP_WORK: Any = 10_000  # Older stubs of NumPy allow only 0 and -1.
_VERBS = {"read": "reads", "write": "writes", "atomic": "updates"}


class Footprint(NamedTuple):
    """The bytes that an array covers. Without `strides` they are `itemsize` bytes in a row."""

    address: int
    itemsize: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def bounds(self) -> tuple[int, int]:
        spans = [(length - 1) * step for length, step in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(span for span in spans if span < 0)
        return low, self.address + sum(span for span in spans if span > 0) + self.itemsize

    def overlaps(self, other: "Footprint") -> bool:
        (low, high), (other_low, other_high) = self.bounds(), other.bounds()
        if high <= other_low or other_high <= low:
            return False
        if not (self.shape or other.shape):
            return True
        try:
            return np.shares_memory(self._stand_in(), other._stand_in(), _OVERLAP_WORK)
        except np.exceptions.TooHardError:
            return False

    def _stand_in(self) -> np.ndarray:
        # NumPy compares addresses and strides only, so it never reads this device address.
        interface = dict(
            version=3,
            data=(self.address, True),
            typestr="|u1",
            shape=(*self.shape, self.itemsize),
            strides=(*self.strides, 1),
        )
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Access(NamedTuple):
    """One operation's use of one array."""

    stream: Stream
    tick: int
    mode: Mode
    footprint: Footprint
    operation: str
    stack_id: int | None = None
    # The values that pick which part of the footprint is used, where something does.
    offsets: tuple[int, ...] = ()
    # It used an array that has been freed since, and whose memory the pool handed out again.
    freed: bool = False


class History:
    """The uses of one block that may still be running, oldest first on each stream."""

    __slots__ = ("_uses",)

    def __init__(self) -> None:
        self._uses: dict[Stream, dict[object, Access]] = {}

    def races(self, access: Access) -> Iterator[Access]:
        """For each other stream, the latest use that `access` races with."""
        for stream, uses in list(self._uses.items()):
            if stream is access.stream:
                continue
            found = None
            for earlier in reversed(uses.values()):
                if StreamOrder.precedes(stream, earlier.tick, access.stream):
                    break
                if _conflict(earlier, access):
                    if not _may_be_apart(earlier, access):
                        found = earlier
                        break
                    found = found or earlier
            if found:
                yield found
            elif next(reversed(uses.values())).tick <= stream.finished:
                del self._uses[stream]

    def add(self, access: Access) -> None:
        uses = self._uses.setdefault(access.stream, {})
        key = (access.mode, access.footprint, access.offsets)
        uses.pop(key, None)
        uses[key] = access
        if len(uses) > MAX_USES:
            del uses[next(iter(uses))]

    def left_running(self, allocation_stream: int) -> "History":
        """What the next owner of this memory inherits: a pool orders only its own stream."""
        inherited = History()
        for stream, uses in self._uses.items():
            if stream.id != allocation_stream:
                for access in uses.values():
                    if access.tick > stream.finished:
                        inherited.add(access._replace(freed=True))
        return inherited


def _conflict(earlier: Access, later: Access) -> bool:
    compatible = earlier.mode == later.mode != "write"
    return not compatible and earlier.footprint.overlaps(later.footprint)


def _may_be_apart(earlier: Access, later: Access) -> bool:
    """Whether the two may share an array on purpose, each working on a part of its own."""
    if earlier.offsets and later.offsets:
        return earlier.offsets != later.offsets
    shifted, other = (earlier, later) if earlier.offsets else (later, earlier)
    (low, high), (other_low, other_high) = shifted.footprint.bounds(), other.footprint.bounds()
    return bool(shifted.offsets) and other_high - other_low < high - low


def describe(earlier: Access, later: Access, size: int) -> Problem:
    """A race on an array of `size` bytes."""
    first, second = _name(earlier.stream), _name(later.stream)
    message = f"`{later.operation}` {_VERBS[later.mode]} a {size:,}-byte array on {second}"
    other = f"`{earlier.operation}` {_VERBS[earlier.mode]}"
    if earlier.freed:
        return Problem(
            "reused",
            "warning",
            f"{message}, in memory that the pool took back from an array which {other} on "
            f"{first}. No event or wait orders the two.",
            f"Keep the earlier array until {first} is done with it, or allocate it there.",
        )
    message += f", and {other} it on {first}. No event or wait orders the two."
    fix = (
        "Make the later stream wait for the earlier one, with "
        "`later.wait_event(earlier.record())`, or do both on one stream."
    )
    if _may_be_apart(earlier, later):
        message += " An offset or index picks the part that is used, so they may never meet."
        return Problem("parts", "info", message, f"Nothing, if the parts are apart. Else: {fix}")
    return Problem("unordered", "warning", message, fix)


def _name(stream: Stream) -> str:
    return "the default stream" if stream.kind == "legacy" else f"stream {stream.id}"
