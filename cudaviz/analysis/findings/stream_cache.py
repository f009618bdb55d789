"""A pool that grew although it had enough cached, because that was cached for other streams."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz._util.units import format_bytes, format_count
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.memory.lifetimes import owners
from cudaviz.trace.columns import Ints, Mask, ints, is_label, known, map_labels
from cudaviz.trace.gpus import owner_of
from cudaviz.trace.memory import SIGNS
from cudaviz.trace.stacks import place

# Growth by less than this is not looked at, and a finding needs this much in all.
SMALLEST_SEGMENT = 2**20
SMALLEST_WASTE = 32 * 2**20
# A warning needs this much, and this part of what is reserved, cached for streams that have
# finished and never allocate again. Streams that run side by side each need their own.
WARNING_BYTES = 128 * 2**20
WARNING_SHARE = 1 / 3
_OWNER = ["process", "device", "pool"]
# Rows are summed this many at a time, which bounds the memory that a long trace takes.
_BATCH = 2**18


def find(analysis: Analysis) -> Iterator[Finding]:
    baseline, allocator = analysis.stored("baseline"), analysis.stored("allocator")
    growth = is_label(allocator, "action", "segment_alloc", "segment_map")
    growth &= analysis.pools.splitting.rows_in(allocator) & known(allocator, "stream")
    growth &= ints(allocator, "bytes") >= SMALLEST_SEGMENT
    grown, older = allocator.filter(growth), baseline.filter(is_label(baseline, "level", "segment"))
    if len({*grown["stream"].drop_null().unique(), *older["stream"].drop_null().unique()}) < 2:
        return
    _, firsts = np.unique(owners(grown), return_index=True)
    for owner in grown.select(_OWNER).take(firsts).to_pylist():
        yield from _of_one_pool(_stretches(analysis, owner, growth), analysis)


def _stretches(analysis: Analysis, owner: dict[str, object], growth: Mask) -> pd.DataFrame:
    """A pool's changes, summed for each stream between one growth and the next.

    The index is the first allocator row of the stretch. A growth is a stretch of its own.
    """
    baseline, allocator = analysis.stored("baseline"), analysis.stored("allocator")
    used, reserved = (ints(baseline, "bytes") * is_label(baseline, "level", each) for each in SIGNS)
    parts = [_summed(baseline, owner, used, reserved, np.zeros(len(used), bool), -len(used))]
    for first in range(0, allocator.num_rows, _BATCH):
        rows = allocator.slice(first, _BATCH)
        used, reserved = (
            ints(rows, "bytes") * map_labels(rows, "action", signs) for signs in SIGNS.values()
        )
        parts.append(_summed(rows, owner, used, reserved, growth[first : first + _BATCH], first))
    return pd.concat(parts)


def _summed(
    rows: pa.Table, owner: dict[str, object], used: Ints, reserved: Ints, growth: Mask, first: int
) -> pd.DataFrame:
    is_mine = is_label(rows, "pool", str(owner["pool"]))
    for column in ("process", "device"):
        is_mine &= ints(rows, column, -1) == (-1 if owner[column] is None else owner[column])
    mine = np.flatnonzero(is_mine)
    used, reserved, growth = used[mine], reserved[mine], growth[mine]
    begins = growth | np.append(True, growth[:-1])[: len(mine)]
    starts, stretch = np.flatnonzero(begins), np.cumsum(begins) - 1
    codes, streams = pd.factorize(ints(rows, "stream", -1)[mine])
    group, keys = pd.factorize(stretch * len(streams) + codes)
    stretch_of, stream_of = np.divmod(keys, max(1, len(streams)))
    running = np.cumsum(used)
    rise = np.maximum.reduceat(running, starts) - (running - used)[starts]
    columns = dict(
        stream=streams[stream_of],
        used=np.bincount(group, used).astype(np.int64),
        reserved=np.bincount(group, reserved).astype(np.int64),
        allocates=np.bincount(group, used > 0) > 0,
        growth=growth[starts][stretch_of],
        # How far the live bytes rose above those at the stretch's start.
        rise=rise[stretch_of],
    )
    return pd.DataFrame(columns, index=mine[starts][stretch_of] + first)


def _of_one_pool(events: pd.DataFrame, analysis: Analysis) -> Iterator[Finding]:
    # Cached bytes whose stream is unknown may be the requester's own, or not cached at all.
    events["cached"] = (events["reserved"] - events["used"]).where(events["stream"] >= 0, 0)
    elsewhere = events["cached"].cumsum() - events.groupby("stream")["cached"].cumsum()
    needless = events[events["growth"] & (elsewhere >= events["reserved"])]
    if needless.empty:
        return
    last = int(needless.index[-1])
    before, after = events.loc[:last], events.loc[last:]
    reserved = before["reserved"].sum()
    # Whatever the streams, the pool needed as much as was ever live at once.
    waste = min(needless["reserved"].sum(), reserved - _peak_used(before))
    if waste < SMALLEST_WASTE:
        return
    caches = before.groupby("stream")["cached"].sum()
    caches = caches[caches >= SMALLEST_SEGMENT].drop(before["stream"].iloc[-1], errors="ignore")
    (cause,) = analysis.arrow("allocator").slice(last, 1).to_pylist()
    in_use = np.union1d(
        after["stream"][after["allocates"]], _busy_streams(analysis, cause["time_ns"])
    )
    stranded = min(waste, caches[~caches.index.isin(in_use)].sum())
    call = analysis.libraries.of_pool(cause).empty_stream_cache
    yield Finding(
        kind="stream_cache",
        severity="warning" if stranded >= max(WARNING_BYTES, reserved * WARNING_SHARE) else "info",
        file=cause["file"],
        line=cause["line"],
        bytes=int(waste),
        occurrences=len(needless),
        message=f"The pool took {format_bytes(waste)} more from the driver than its arrays needed, "
        f"last at {place(analysis, cause['file'], cause['line'])}, while "
        f"{format_bytes(caches.sum())} lay cached for {format_count(len(caches), 'other stream')}. "
        "A freed block serves only the stream that allocated it.",
        fix=f"Reuse a few streams instead of making new ones, or call {call} when a stream's work "
        "is done. Or allocate on one stream, and keep each buffer until all are done with it.",
        start_ns=analysis.stored("allocator")["time_ns"][int(needless.index[0])].as_py(),
        end_ns=cause["time_ns"],
        stack_id=cause["stack_id"],
        owners=(owner_of(cause),),
    )


def _peak_used(events: pd.DataFrame) -> int:
    """Up to and including the allocation for which the pool grew in the last of `events`."""
    stretches = events.groupby(level=0).agg(used=("used", "sum"), rise=("rise", "first"))
    at_start = stretches["used"].cumsum() - stretches["used"]
    request = events["reserved"].iloc[-1]
    return int(max((at_start + stretches["rise"]).max(), at_start.iloc[-1] + request))


def _busy_streams(analysis: Analysis, time_ns: int | None) -> Ints:
    launches = analysis.stored("launches")
    return np.unique(ints(launches, "stream", -1)[ints(launches, "end_ns") > (time_ns or 0)])
