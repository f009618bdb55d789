"""The profiler's memory events: the GPUs', or the host's in a profile that has no others."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.columns import conform, ints, is_label, known, labels_from, with_columns
from cudaviz.trace.pools import HOST, TORCH, Pool
from cudaviz.trace.schema import FRAMES, INT

_HOST_POOL = Pool("torch_host", TORCH.library, HOST)
# c10's DeviceType. The GPUs are CUDA's and HIP's.
_CPU, _GPU_TYPES = 0, (1, 6)
_SHARED = ("time_ns", "device", "thread", "process", "stack_id")


def on_gpus(records: pa.Table) -> pa.Table:
    return records.filter(np.isin(ints(records, "device_type", -1), _GPU_TYPES))


def on_the_host(records: pa.Table) -> pa.Table:
    """A refused request is left out, as every verdict on one is about a GPU."""
    return records.filter(
        (ints(records, "device_type", -1) == _CPU) & ~is_label(records, "name", "[OutOfMemory]")
    )


def is_all_on_the_host(records: pa.Table) -> bool:
    """Beside a device that cudaviz does not read, the host's memory would pass for the whole."""
    return on_the_host(records).num_rows > 0 and bool(
        (ints(records, "device_type", -1) == _CPU).all()
    )


def host_frames(events: pa.Table) -> dict[str, pa.Table]:
    """As `memory_frames`. The CPU's allocator caches nothing, and its memory is on no device."""
    nothing = pa.nulls(events.num_rows)
    frames = memory_frames(with_columns(events, device=nothing, total_reserved=nothing), {})
    return {
        name: with_columns(frames[name], pool=pa.repeat(_HOST_POOL.name, frames[name].num_rows))
        for name in ("baseline", "allocator")
    } | {"pools": conform("pools", [dict(_HOST_POOL._asdict(), process=0)])}


def memory_frames(events: pa.Table, capacities: dict[int, int | None]) -> dict[str, pa.Table]:
    """`events` are memory records in order, with their origin. `capacities` is by device.

    They give each block's rounded size and, since torch 1.10, its address and the allocator's
    totals. Segments are known only as changes in the reserved total.
    """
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
