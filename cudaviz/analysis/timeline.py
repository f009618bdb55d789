"""Memory over time."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.columns import is_label, to_pandas
from cudaviz.trace.info import DEVICE_MEMORY, HOST_MEMORY
from cudaviz.trace.memory import SIGNS, running_bytes
from cudaviz.trace.schema import HOST_POOL, INT, PINNED_POOL
from cudaviz.trace.tables import Tables


def memory_timeline(
    tables: Tables, device: int | None = None, pool: str | None = None
) -> pd.DataFrame:
    """The bytes at the start, then after each change.

    `used_bytes` and `reserved_bytes` are those of `pool`, or of all device array allocators.
    """
    baseline, allocator = tables.stored("baseline"), tables.stored("allocator")
    allocator = allocator.filter(is_label(allocator, "action", *SIGNS["block"], *SIGNS["segment"]))
    if device is not None:
        baseline, allocator = (
            rows.filter(pc.equal(rows["device"], device)) for rows in (baseline, allocator)
        )
    start = pa.array([tables.info.dropped.until_ns or tables.info.start_ns], INT)
    columns = {"time_ns": pa.chunked_array([start, *allocator["time_ns"].chunks])}
    for name, level, chosen in (
        ("used_bytes", "block", pool),
        ("reserved_bytes", "segment", pool),
        ("pinned_bytes", "block", PINNED_POOL),
        ("host_bytes", "block", HOST_POOL),
    ):
        running = running_bytes(baseline, allocator, level, chosen)
        lacking = tables.info.is_unknown(HOST_MEMORY if chosen == HOST_POOL else DEVICE_MEMORY)
        if name == "reserved_bytes" and not running.any():
            # Blocks lie in segments, so this source does not report its segments.
            lacking = lacking or bool(pc.max(columns["used_bytes"]).as_py())
        columns[name] = pa.array(running, mask=np.full(len(running), lacking))
    return to_pandas(pa.table(columns))
