"""The caching allocator as `[memory]` events tell of it.

They give each block's rounded size and, since torch 1.10, its address and the allocator's totals.
Segments are known only as changes in the reserved total.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.columns import conform, ints, is_label, known, labels_from
from cudaviz.trace.pools import TORCH
from cudaviz.trace.schema import FRAMES, INT

# c10's DeviceType: CUDA and HIP.
_GPU_TYPES = (1, 6)
_SHARED = ("time_ns", "device", "thread", "process", "stack_id")


def on_gpus(records: pa.Table) -> pa.Table:
    return records.filter(np.isin(ints(records, "device_type", -1), _GPU_TYPES))


def memory_frames(events: pa.Table, capacities: dict[int, int | None]) -> dict[str, pa.Table]:
    """`events` are memory records in order, with their origin. `capacities` is by device."""
    failed = is_label(events, "name", "[OutOfMemory]")
    devices = ints(events, "device", -1)
    sizes = ints(events, "bytes")
    growth = np.zeros(len(sizes), np.int64)
    baseline = [FRAMES["baseline"].empty]
    for device in np.unique(devices):
        own = devices == device
        totals = own & known(events, "total_reserved")
        reserved = ints(events, "total_reserved")[totals]
        growth[totals] = np.diff(reserved, prepend=reserved[:1])
        baseline += _baseline(events.filter(own))

    actions = labels_from(np.where(failed, 2, sizes < 0), ("alloc", "free_completed", "oom"))
    addresses = pc.if_else(failed, None, events["addr"])
    blocks = _rows(events, action=actions, addr=addresses, bytes=abs(sizes), inferred=False)
    actions = labels_from((growth < 0).astype(np.int32), ("segment_alloc", "segment_free"))
    segments = _rows(events, action=actions, bytes=abs(growth), inferred=True)
    # An event's totals are those after it, so its segment must come before its block.
    order = np.arange(2 * len(sizes)).reshape(2, -1).T[np.stack([growth, sizes], axis=1) != 0]
    ooms = events.filter(failed)
    return dict(
        pools=conform("pools", [dict(TORCH._asdict(), process=0)] if events.num_rows else []),
        baseline=pa.concat_tables(baseline).combine_chunks(),
        allocator=pa.concat_tables([segments, blocks]).combine_chunks().take(order),
        ooms=_rows(
            ooms,
            frame="ooms",
            bytes=ooms["bytes"],
            used_bytes=ooms["total_used"],
            reserved_bytes=ooms["total_reserved"],
            device_total_bytes=pa.array(map(capacities.get, ooms["device"].to_pylist()), INT),
        ),
    )


def _rows(events: pa.Table, frame: str = "allocator", **columns: Any) -> pa.Table:
    given = {**{column: events[column] for column in _SHARED}, "pool": TORCH.name, **columns}
    return conform(
        frame,
        {
            column: pa.repeat(values, events.num_rows) if np.isscalar(values) else values
            for column, values in given.items()
        },
    )


def _baseline(events: pa.Table) -> list[pa.Table]:
    """One device's start: the blocks that are freed unallocated, and the rest as totals."""
    changes = ints(events, "bytes") * ~is_label(events, "name", "[OutOfMemory]")
    addressed = np.flatnonzero(known(events, "addr") & (changes != 0))
    firsts = addressed[np.unique(ints(events, "addr")[addressed], return_index=True)[1]]
    older = firsts[changes[firsts] < 0]
    first = events.slice(0, 1).to_pylist()[0]
    # Without totals, the least that keeps the bytes in use from going below zero.
    at_least = -np.cumsum(changes).min()
    used = at_least if first["total_used"] is None else first["total_used"] - changes[0]
    owner = dict(pool=TORCH.name, device=first["device"], process=0, inferred=True)
    rows = [
        dict(level="block", addr=address, bytes=-size, **owner)
        for address, size in zip(
            ints(events, "addr")[older].tolist(), changes[older].tolist(), strict=True
        )
    ]
    totals = dict(block=int(used + changes[older].sum()), segment=first["total_reserved"] or 0)
    rows += [dict(level=level, bytes=size, **owner) for level, size in totals.items() if size > 0]
    return [conform("baseline", rows)]
