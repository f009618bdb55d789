"""The blocks that are live at a moment of the user's choosing."""

from typing import Any

import pandas as pd

from cudaviz.analysis.memory.peak import Peak
from cudaviz.analysis.memory.uses import Uses
from cudaviz.errors import ArgumentError
from cudaviz.trace.info import TIMES
from cudaviz.trace.tables import Tables
from cudaviz.trace.window import allocator_rows_until, moment


def live_blocks(uses: Uses, peak: Peak, at_ns: Any = None) -> pd.DataFrame:
    """The device arrays' blocks at a moment or at the peak, largest first.

    Where the trace has no device arrays, NumPy's blocks take their place.
    """
    lifetimes = uses.lifetimes
    rows = peak.rows_before if at_ns is None else _rows_until(lifetimes.tables, at_ns)
    live = lifetimes.arrays_before(rows, peak.memory)
    return uses.frame(live).sort_values("bytes", ascending=False, kind="stable", ignore_index=True)


def _rows_until(tables: Tables, at_ns: Any) -> int:
    if TIMES in tables.info.lacks:
        raise ArgumentError(f"{tables.info.lacks[TIMES]} Leave out at_ns to see the peak.")
    at_ns = moment(at_ns, "at_ns")
    dropped_until = tables.info.dropped.until_ns
    if dropped_until is not None and at_ns < dropped_until:
        raise ArgumentError(
            f"Events before {dropped_until} ns were dropped, so the blocks at {at_ns} are unknown. "
            "Choose a later moment, or record with a larger max_bytes."
        )
    return allocator_rows_until(tables, at_ns)
