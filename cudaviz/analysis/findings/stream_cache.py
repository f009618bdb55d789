"""A pool that grew although it had enough cached, because that was cached for other streams."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.analysis.findings.finding import Finding
from cudaviz.analysis.pieces import owners
from cudaviz.analysis.segments import SPLITTING_POOLS
from cudaviz.trace.columns import Ints, ints, is_label, known, map_labels
from cudaviz.trace.memory import SIGNS
from cudaviz.trace.stacks import place
from cudaviz.trace.tables import Tables
from cudaviz.units import format_bytes, format_count

# Growth by less than this is not looked at, and a finding needs this much in all.
SMALLEST_SEGMENT = 2**20
SMALLEST_WASTE = 32 * 2**20
# A warning needs this much, and this part of what is reserved, cached for streams that have
# finished and never allocate again. Streams that run side by side each need their own.
WARNING_BYTES = 128 * 2**20
WARNING_SHARE = 1 / 3
_COLUMNS = ["process", "device", "pool", "stream", "bytes"]


def find(tables: Tables) -> Iterator[Finding]:
    baseline, allocator = tables.stored("baseline"), tables.stored("allocator")
    growth = is_label(allocator, "action", "segment_alloc", "segment_map")
    growth &= is_label(allocator, "pool", *SPLITTING_POOLS) & known(allocator, "stream")
    growth &= ints(allocator, "bytes") >= SMALLEST_SEGMENT
    rows = pa.concat_tables(frame.select(_COLUMNS) for frame in (baseline, allocator))
    streams = ints(rows, "stream", -1)
    if not growth.any() or np.ptp(streams[is_label(rows, "pool", *SPLITTING_POOLS)]) == 0:
        return
    used, reserved = (
        ints(rows, "bytes")
        * np.append(is_label(baseline, "level", level), map_labels(allocator, "action", signs))
        for level, signs in SIGNS.items()
    )
    growth = np.append(np.zeros(baseline.num_rows, dtype=bool), growth)
    owner = owners(rows)
    for who in np.unique(owner[growth]):
        mine = np.flatnonzero(owner == who)
        events = pd.DataFrame(
            dict(stream=streams[mine], used=used[mine], reserved=reserved[mine], growth=growth[mine]),
            index=mine - baseline.num_rows,
        )
        yield from _of_one_pool(events, tables)


def _of_one_pool(events: pd.DataFrame, tables: Tables) -> Iterator[Finding]:
    # Cached bytes whose stream is unknown may be the requester's own, or not cached at all.
    cached = (events["reserved"] - events["used"]).where(events["stream"] >= 0, 0)
    elsewhere = cached.cumsum() - cached.groupby(events["stream"]).cumsum()
    needless = events[events["growth"] & (elsewhere >= events["reserved"])]
    if needless.empty:
        return
    last = int(needless.index[-1])
    before, after = events.loc[:last], events.loc[last:]
    reserved = before["reserved"].sum()
    # Whatever the streams, the pool needed as much as was ever live at once.
    waste = min(needless["reserved"].sum(), reserved - _peak_used(events, last))
    if waste < SMALLEST_WASTE:
        return
    caches = cached.loc[:last].groupby(before["stream"]).sum()
    caches = caches[caches >= SMALLEST_SEGMENT].drop(events["stream"].loc[last], errors="ignore")
    (cause,) = tables.arrow("allocator").slice(last, 1).to_pylist()
    in_use = np.union1d(after["stream"][after["used"] > 0], _busy_streams(tables, cause["time_ns"]))
    stranded = min(waste, caches[~caches.index.isin(in_use)].sum())
    call = "torch.cuda.empty_cache()" if cause["pool"] == "torch" else "free_all_blocks(stream)"
    yield Finding(
        kind="stream_cache",
        severity="warning" if stranded >= max(WARNING_BYTES, reserved * WARNING_SHARE) else "info",
        file=cause["file"],
        line=cause["line"],
        bytes=int(waste),
        occurrences=len(needless),
        message=f"The pool took {format_bytes(waste)} more from the driver than its arrays needed, "
        f"last at {place(tables, cause['file'], cause['line'])}, while {format_bytes(caches.sum())} "
        f"lay cached for {format_count(len(caches), 'other stream')}. A freed block serves only "
        "the stream that allocated it.",
        fix="Reuse a few streams instead of making new ones, allocate buffers on one stream, or "
        f"call {call} when a stream's work is done.",
        start_ns=tables.stored("allocator")["time_ns"][int(needless.index[0])].as_py(),
        end_ns=cause["time_ns"],
        stack_id=cause["stack_id"],
    )


def _peak_used(events: pd.DataFrame, last: int) -> int:
    """Up to and including the allocation for which the pool grew at row `last`."""
    used = events["used"].loc[:last].cumsum()
    return int(max(used.max(), used.iloc[-1] + events["reserved"].loc[last]))


def _busy_streams(tables: Tables, time_ns: int | None) -> Ints:
    launches = tables.stored("launches")
    return np.unique(ints(launches, "stream", -1)[ints(launches, "end_ns") > (time_ns or 0)])
