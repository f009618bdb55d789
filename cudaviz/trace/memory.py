"""What allocator rows mean: running totals, and allocations paired with their frees."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.trace.columns import (
    Ints,
    Mask,
    conform,
    ints,
    is_label,
    known,
    label_codes,
    map_labels,
    to_pandas,
    value_codes,
)
from cudaviz.trace.intervals import union
from cudaviz.trace.pools import DEVICE, HOST, Pools, PoolSet
from cudaviz.trace.tables import Tables

# How each action changes the bytes at each level: blocks are used, segments are reserved.
SIGNS = {
    "block": {"alloc": 1, "free_completed": -1},
    "segment": {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1},
}
_OWNER = ["process", "device", "pool"]
# A process and a device, with -1 for what is unknown.
Owner: TypeAlias = tuple[int, int]
_ALIGNMENT = 512


def running_bytes(baseline: pa.Table, allocator: pa.Table, level: str, pools: PoolSet) -> Ints:
    """Bytes at the start, then after each allocator row."""
    older = pools.rows_in(baseline) & is_label(baseline, "level", level)
    changes = ints(allocator, "bytes") * map_labels(allocator, "action", SIGNS[level])
    changes *= pools.rows_in(allocator)
    return np.cumsum(np.concatenate(([ints(baseline, "bytes")[older].sum()], changes)))


def peaks_and_finals(tables: Tables) -> dict[str, int]:
    """The memory figures of a summary, from these rows alone."""
    baseline, allocator = tables.stored("baseline"), tables.stored("allocator")
    figures, pools = {}, Pools(tables)
    for name, level, memory in (
        ("used", "block", DEVICE),
        ("reserved", "segment", DEVICE),
        ("host", "block", HOST),
    ):
        running = running_bytes(baseline, allocator, level, pools.arrays(memory))
        figures[f"peak_{name}_bytes"] = int(running.max())
        figures[f"final_{name}_bytes"] = int(running[-1])
    running, _ = unfollowed_bytes(tables)
    return figures | dict(
        peak_unfollowed_bytes=int(running.max()), final_unfollowed_bytes=int(running[-1])
    )


def owned_rows(tables: Tables) -> pa.Table:
    """What each device allocator took and gave back: its segments, or its blocks if it has none.

    `change` is signed. `step` is 0 for the baseline, and else one more than the allocator row.
    """
    pools, parts = Pools(tables), []
    on_device = pools.where(lambda pool: pool.memory == DEVICE)
    frames = baseline, allocator = tables.stored("baseline"), tables.stored("allocator")
    signs = {
        level: (
            is_label(baseline, "level", level).view(np.int8),
            map_labels(allocator, "action", SIGNS[level], dtype=np.int8),
        )
        for level in SIGNS
    }
    with_segments = {
        name
        for rows, own in zip(frames, signs["segment"], strict=True)
        for name in rows["pool"].filter(own != 0).unique().drop_null().to_pylist()
    }
    for has_steps, (rows, segments, blocks) in enumerate(
        zip(frames, signs["segment"], signs["block"], strict=True)
    ):
        own = (segments + blocks * ~is_label(rows, "pool", *with_segments)) * on_device.rows_in(
            rows
        )
        chosen = np.flatnonzero(own)
        part = rows.select([*_OWNER, "addr", "bytes"]).filter(own != 0)
        part = part.append_column("change", [ints(part, "bytes") * own[chosen]])
        parts.append(part.append_column("step", [(chosen + 1) * has_steps]))
    return pa.concat_tables(parts).unify_dictionaries()


def unfollowed_bytes(tables: Tables) -> tuple[Ints, dict[Owner, int]]:
    """What the driver gave and no followed allocator accounts for.

    Returns the total at the start and after each allocator row, and the peak of each device.
    """
    pools = Pools(tables)
    changes, peaks = np.zeros(tables.stored("allocator").num_rows + 1, np.int64), {}
    if not any(pools.driver.rows_in(tables.stored(n)).any() for n in ("baseline", "allocator")):
        return changes, {}
    for owner, rows in by_owner(owned_rows(tables)).items():
        if (of_driver := pools.driver.rows_in(rows)).any():
            inside = _inside_the_drivers(rows, of_driver, pools)
            signs = of_driver.astype(np.int64) - inside
            if inside.any():
                # An allocation that has a row of each kind must not show between the two.
                sizes = -(-ints(rows, "bytes") // _ALIGNMENT)
                keys = pd.util.hash_array(ints(rows, "addr")).view(np.int64) + sizes
                signs[np.isin(keys, np.intersect1d(keys[of_driver], keys[inside]))] = 0
            steps = ints(rows, "step")
            lasts = np.append(steps[1:] != steps[:-1], True)
            levels = np.maximum(np.cumsum(ints(rows, "change") * signs), 0)[lasts]
            changes[steps[lasts]] += np.diff(levels, prepend=0)
            peaks[owner] = int(levels.max())
    return np.cumsum(changes), peaks


def by_owner(rows: pa.Table) -> dict[Owner, pa.Table]:
    owners = pd.DataFrame({name: ints(rows, name, -1) for name in ("process", "device")})
    groups: dict[Any, Any] = owners.groupby(["process", "device"]).indices
    return {
        (int(process), int(device)): rows.take(own) for (process, device), own in groups.items()
    }


def _inside_the_drivers(rows: pa.Table, of_driver: Mask, pools: Pools) -> Mask:
    """Which rows of one device are of followed pools whose memory the driver's rows also have."""
    addresses, sizes, changes, steps = (ints(rows, n) for n in ("addr", "bytes", "change", "step"))
    codes, names = label_codes(rows, "pool")
    inside = np.zeros(len(codes), bool)
    for code in np.unique(codes[~of_driver]):
        own = codes == code
        largest = np.where(own & known(rows, "addr"), changes, 0).argmax()
        around = (addresses <= addresses[largest]) & (addresses[largest] < addresses + sizes)
        earlier = changes[of_driver & around & (steps <= steps[largest])]
        # A pool that names no supplier, such as a function given to CuPy, has RMM or the like.
        has_supplier = pools.get(names[code] if code >= 0 else None).draws_on is not None
        if not has_supplier or (own[largest] and earlier.sum() > 0):
            inside |= own
    return inside


class PairedRows(NamedTuple):
    """Allocations and their frees, as row numbers in `allocator`.

    The baseline's rows count as the negative numbers before row 0.
    """

    allocated: Ints
    # For each of `allocated`; one past the last row where it is never freed.
    freed: Ints
    # Frees of memory that the baseline knows only as a total.
    unmatched_frees: Ints


def pair(tables: Tables, level: str) -> PairedRows:
    """Addresses are reused, so a free belongs to the latest allocation at its address."""
    baseline, allocator = tables.stored("baseline"), tables.stored("allocator")
    signs = np.append(
        is_label(baseline, "level", level),
        map_labels(allocator, "action", SIGNS[level], dtype=np.int8),
    )
    events = np.flatnonzero(signs)
    rows = pa.concat_tables(table.select([*_OWNER, "addr"]) for table in (baseline, allocator))
    if len(events) < rows.num_rows:
        rows = rows.filter(signs != 0)
    places = _places(rows)
    order = _stable_order(places)[(places < 0).sum() :]
    ordered, places = events[order], places[order]
    opens = signs[ordered] > 0
    closes = np.flatnonzero(opens[:-1] & ~opens[1:] & (places[:-1] == places[1:]))

    freed_by = np.full(len(signs), len(signs))
    frees = ordered[closes + 1]
    freed_by[ordered[closes]] = frees
    unmatched = signs < 0
    unmatched[frees] = False
    allocated = np.flatnonzero(signs > 0)
    first = baseline.num_rows
    return PairedRows(
        allocated - first, freed_by[allocated] - first, np.flatnonzero(unmatched) - first
    )


def _places(rows: pa.Table) -> Ints:
    """A small number for each address of each owner, or -1 where the address is unknown."""
    places = value_codes(rows["addr"])
    for column in _OWNER:
        # Most traces have one owner.
        if len(rows[column].unique()) > 1:
            joint = (value_codes(rows[column]).astype(np.int64) + 1) * rows.num_rows + places
            places = np.where(places < 0, -1, pd.factorize(joint)[0])
    return places


def _stable_order(numbers: Ints) -> Ints:
    """Of numbers from -1 up. NumPy sorts 16-bit digits in linear time, and wider ones not."""
    numbers = numbers + 1
    order = np.argsort(numbers.astype(np.uint16), kind="stable")
    if numbers.max(initial=0) >> 16:
        order = order[np.argsort((numbers[order] >> 16).astype(np.uint16), kind="stable")]
    return order


def live_before(tables: Tables, row: int) -> pa.Table:
    """The blocks and segments that are live just before an allocator row, as a baseline."""
    allocator = tables.stored("allocator").slice(0, row)
    is_mapping = is_label(allocator, "action", "segment_map", "segment_unmap")
    earlier = tables.replace(
        allocator=allocator.filter(~is_mapping) if is_mapping.any() else allocator
    )
    blocks = _live_at_end(earlier, "block")
    segments = _live_at_end(earlier, "segment", allocator.filter(is_mapping))
    return pa.concat_tables([blocks, segments]).combine_chunks()


def net_ranges(starts: Ints, sizes: Ints, signs: Ints) -> tuple[Ints, Ints, Ints]:
    """Address ranges added and taken away: the start, size and net count of what is not zero."""
    edges, edge_of = np.unique(np.concatenate((starts, starts + sizes)), return_inverse=True)
    changes = np.bincount(edge_of, np.concatenate((signs, -signs))).astype(np.int64)
    edges, counts = edges[changes != 0], np.cumsum(changes[changes != 0])[:-1]
    return edges[:-1][counts != 0], np.diff(edges)[counts != 0], counts[counts != 0]


def _remapped(older: pa.Table, mappings: pa.Table) -> pa.Table:
    """Expandable segments grow and shrink by ranges, which need not match one to one."""
    keys = [*_OWNER, "stream"]
    rows = pa.concat_tables(table.select([*keys, "addr", "bytes"]) for table in (older, mappings))
    starts, sizes = ints(rows, "addr"), ints(rows, "bytes")
    signs = np.append(
        np.ones(older.num_rows, int), map_labels(mappings, "action", SIGNS["segment"])
    )
    is_mapping = np.arange(rows.num_rows) >= older.num_rows
    groups = to_pandas(rows.select(keys)).groupby(keys, dropna=False, observed=True).ngroup()
    replaced, mapped = is_mapping.copy(), []
    for group in groups[is_mapping].unique():
        own = groups.to_numpy() == group
        lows, highs = union(starts[own & is_mapping], (starts + sizes)[own & is_mapping])
        touches = np.searchsorted(lows, starts + sizes, "right") > np.searchsorted(highs, starts)
        own &= touches & known(rows, "addr") | is_mapping
        replaced |= own
        owner = rows.select(keys).slice(int(own.argmax()), 1).to_pylist()[0]
        for start, size, count in zip(
            *net_ranges(starts[own], sizes[own], signs[own]), strict=True
        ):
            # Unmapping what the baseline knows only as a total takes from that total.
            place = dict(addr=start if count == 1 else None, bytes=size * count)
            mapped.append(dict(level="segment", inferred=False, **place, **owner))
    untouched = older.filter(~replaced[: older.num_rows])
    return pa.concat_tables([untouched, conform("baseline", mapped)])


def _live_at_end(tables: Tables, level: str, mappings: pa.Table | None = None) -> pa.Table:
    baseline, allocator = tables.stored("baseline"), tables.stored("allocator")
    pairing = pair(tables, level)
    live = pairing.allocated[pairing.freed == allocator.num_rows]
    newer = allocator.take(live[live >= 0]).drop_columns(["action", "instruction"])
    newer = conform("baseline", newer.append_column("level", pa.repeat(level, newer.num_rows)))
    older = baseline.take(live[live < 0] + baseline.num_rows)
    if mappings is not None and mappings.num_rows:
        older = _remapped(older, mappings)
    rows = pa.concat_tables([older, newer])

    addressed = known(rows, "addr")
    if addressed.all() and not len(pairing.unmatched_frees):
        return rows
    totals = to_pandas(rows.filter(~addressed).select([*_OWNER, "bytes"]))
    frees = to_pandas(allocator.take(pairing.unmatched_frees).select([*_OWNER, "bytes"]))
    changes = pd.concat([totals, frees.assign(bytes=-frees["bytes"])]).astype({"pool": "string"})
    rest = changes.groupby(_OWNER, dropna=False, as_index=False)[["bytes"]].sum()
    rest = rest[rest["bytes"] != 0].assign(level=level, inferred=True)
    return pa.concat_tables([rows.filter(addressed), conform("baseline", rest)])
