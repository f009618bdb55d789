"""Microseconds with decimals as exact nanoseconds."""

import decimal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.formats.chrome.events import Event
from cudaviz.trace.columns import Ints
from cudaviz.trace.schema import INT

# A float holds whole microseconds exactly below the first, and nanoseconds below the second.
_EXACT_WHOLE, _EXACT_FRACTION = 2**52, 2**43
# Its own context, because the user's may have any precision.
_EXACT = decimal.Context(prec=40, Emax=18, traps=[decimal.Overflow, decimal.InvalidOperation])


def offsets(events: list[Event], kind: str) -> pa.Array:
    """Each event's `ts`, which counts from the trace's base time."""
    try:
        return pa.array(_nanoseconds(b"[%b]" % b",".join([event.ts for event in events])), INT)
    except (msgspec.ValidationError, ValueError, ArithmeticError):
        raise ValueError(f"a {kind} event has no valid time (ts)") from None


def ends(starts_ns: pa.ChunkedArray, durations_us: pa.ChunkedArray, kind: str) -> pa.ChunkedArray:
    """A negative duration marks an event that had not ended."""
    if kind in ("kernel", "copy") and durations_us.null_count:
        raise ValueError(f"a {kind} event has no duration (dur)")
    ended = pc.if_else(pc.greater_equal(durations_us, 0), durations_us, None)
    return pc.add_checked(starts_ns, pc.round(pc.multiply(ended, 1000.0)).cast(INT))


def _nanoseconds(numbers: bytes) -> Ints | list[int]:
    floats = np.array(msgspec.json.decode(numbers, type=list[float], strict=False))
    if abs(floats).max(initial=0) < (_EXACT_FRACTION if b"." in numbers else _EXACT_WHOLE):
        fractions, wholes = np.modf(floats)
        exact: Ints = wholes.astype(np.int64) * 1000 + np.rint(fractions * 1000).astype(np.int64)
        return exact
    decimals = msgspec.json.decode(numbers, type=list[decimal.Decimal])
    return [round(_EXACT.scaleb(number, 3)) for number in decimals]
