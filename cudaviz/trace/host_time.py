"""What each host thread was doing at each moment, from its CUDA calls and its samples."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.trace.columns import Ints, Mask, ints, is_label, known, map_labels
from cudaviz.trace.pieces import (
    ALLOCATE,
    COMPILE,
    HOST,
    LAUNCH,
    NONE,
    START_UP,
    Division,
    Pieces,
)
from cudaviz.trace.schema import PARTS
from cudaviz.trace.tables import Tables

# Calls no further apart than this are closely spaced. The recorder samples nothing between them.
DISPATCH_NS = 250_000
# GPU times are mapped onto the host's clock, so work can seem to end after the wait for it.
CLOCK_SKEW_NS = 100_000
# A call that returns sooner than this was not held up by anything.
PROMPT_NS = 100_000
HOST_COPIES = ("host_to_device", "device_to_host")
ALLOCATING, FREEING = ("allocate", "allocate_pinned"), ("free", "free_pinned")
# Parts that only a thread has.
IN_SYNC, IN_COPY = len(PARTS), len(PARTS) + 1

# A gap up to this long can fall between two looks of the sampler.
_LONGEST_UNSAMPLED_NS = 30_000_000
# Without any sample, a gap up to this long is still taken for dispatch.
_LONGEST_DISPATCH_NS = 1_000_000

# A process and a thread's id in it.
Thread: TypeAlias = tuple[int, int]


def host_time(tables: Tables, start_ns: int, end_ns: int) -> dict[Thread, Pieces]:
    """The pieces of each thread, which do not overlap. What is unknown has none."""
    stored = tables.stored
    copies, syncs, driver_calls = stored("copies"), stored("syncs"), stored("driver_calls")
    kinds = dict.fromkeys(ALLOCATING + FREEING, ALLOCATE)
    in_sync = np.where(is_label(syncs, "kind", "stream_wait_event"), LAUNCH, IN_SYNC)
    in_copy = np.where(blocked_the_host(copies), IN_COPY, LAUNCH)
    samples = Pieces.of_rows(stored("samples"), HOST)
    # An earlier one takes the time that it shares with a later one.
    layers = dict(
        compiles=Pieces.of_rows(stored("compiles"), COMPILE),
        driver_calls=Pieces.of_rows(
            driver_calls, map_labels(driver_calls, "kind", kinds, START_UP)
        ),
        syncs=Pieces.of_rows(syncs, in_sync),
        copies=Pieces.of_rows(copies, in_copy, "launch_ns", "return_ns"),
        graph_launches=Pieces.of_rows(stored("graph_launches"), LAUNCH, "launch_ns", "return_ns"),
        launches=Pieces.of_rows(stored("launches"), LAUNCH, "launch_ns", "return_ns"),
        samples=samples._replace(sample=np.arange(len(samples.start), dtype=np.int32)),
    )
    threads: dict[Thread, dict[str, Pieces]] = {}
    for name, pieces in layers.items():
        for thread, rows in rows_by_thread(stored(name)):
            threads.setdefault(thread, {})[name] = pieces.take(rows)
    return {thread: _of_thread(own, start_ns, end_ns) for thread, own in threads.items()}


def rows_by_thread(rows: pa.Table) -> Iterator[tuple[Thread, Ints | Mask]]:
    owners = pd.DataFrame(
        dict(process=ints(rows, "process"), thread=ints(rows, "thread", NONE)), copy=False
    )
    if len(owners) and (owners.min() == owners.max()).all():
        yield (int(owners.iat[0, 0]), int(owners.iat[0, 1])), np.ones(len(owners), bool)  # type: ignore[arg-type]
    elif len(owners):
        yield from owners.groupby(["process", "thread"]).indices.items()  # type: ignore[misc]


def own_time(threads: Mapping[Thread, Pieces]) -> Pieces:
    """Without the waits for the GPU and the compiles, which have columns of their own."""
    own = (each.take((each.part != COMPILE) & (each.part < IN_SYNC)) for each in threads.values())
    return Pieces.joined(*own)


def blocked_the_host(copies: pa.Table) -> Mask:
    called, returned = ints(copies, "launch_ns"), ints(copies, "return_ns")
    never = np.iinfo(np.int64).max
    pageable = np.asarray(copies["pageable"].fill_null(False), dtype=bool)
    slow = returned - called >= PROMPT_NS
    # An upload from pageable memory returns once its last piece is staged, before it has arrived.
    blocked: Mask = np.where(
        pageable,
        slow | is_label(copies, "kind", "device_to_host"),
        slow & (returned + CLOCK_SKEW_NS // 10 >= ints(copies, "end_ns", never)),
    )
    blocked &= known(copies, "launch_ns") & known(copies, "return_ns")
    blocked &= ints(copies, "graph") == 0
    return blocked & is_label(copies, "kind", *HOST_COPIES)


def _of_thread(layers: dict[str, Pieces], start_ns: int, end_ns: int) -> Pieces:
    samples = layers.pop("samples", Pieces.joined()).apart()
    time = Division(start_ns, end_ns)
    for pieces in layers.values():
        time.claim(pieces.take(pieces.part != LAUNCH))
    calls = Pieces.joined(*layers.values()).apart()
    # The time that leads up to each call, which is charged to that call's line.
    since = np.append(calls.start[:1], calls.end[:-1])
    is_close = calls.start - since <= DISPATCH_NS
    time.claim(Pieces.of(np.where(is_close, since, calls.start), calls.end, LAUNCH, calls.stack))
    time.claim(samples)
    gaps = Pieces.of(since, calls.start, LAUNCH, calls.stack).take(~is_close)
    time.claim(_like_sampled_gaps(gaps, samples))
    time.claim(gaps.take(gaps.length <= _LONGEST_DISPATCH_NS))
    return time.claimed()


def _like_sampled_gaps(gaps: Pieces, samples: Pieces) -> Pieces:
    """A short gap that no look fell into is taken to be as the last before the same call."""
    if not len(gaps.start) or not len(samples.start):
        return Pieces.joined()
    middles = gaps.start + gaps.length // 2
    own = np.searchsorted(samples.start, middles, side="right") - 1
    is_sampled = (own >= 0) & (samples.end[own] > middles)
    # A long gap is mostly some other work, such as a first use.
    is_short = gaps.length <= _LONGEST_UNSAMPLED_NS
    alike = pd.Series(np.where(is_sampled & is_short, own, np.nan)).groupby(
        [gaps.stack, np.log2(gaps.length).astype(int) // 2]
    )
    lenders = alike.ffill().fillna(alike.bfill()).to_numpy()
    borrows = is_short & ~np.isnan(lenders)
    lent = samples.take(lenders[borrows].astype(np.int64))
    return lent._replace(start=gaps.start[borrows], end=gaps.end[borrows])
