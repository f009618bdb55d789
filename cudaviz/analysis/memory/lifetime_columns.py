"""Allocations paired with frees where addresses alone do not settle it.

Old Kineto traces have no addresses, a baseline may know only a total, and PyTorch's expandable
segments are unmapped in parts. After this module, each piece has one size for its whole life.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cudaviz.trace.columns import Ints, Mask, ints, is_label, known, label_codes
from cudaviz.trace.memory import pair
from cudaviz.trace.tables import Tables


class LifetimeColumns(NamedTuple):
    # The row that describes each piece, among the baseline's rows followed by the allocator's.
    source: Ints
    # Allocator rows: negative if before the first, one past the last if never freed.
    allocated: Ints
    freed: Ints
    bytes: Ints
    # How far the piece starts from the address in its source row.
    offset: Ints
    guessed: Mask


def lifetime_columns(tables: Tables, rows: pa.Table, level: str) -> LifetimeColumns:
    """`rows` is the baseline followed by the allocator."""
    allocator = tables.stored("allocator")
    first = rows.num_rows - allocator.num_rows
    pairing = pair(tables, level)
    columns = _whole(rows, pairing.allocated + first, pairing.allocated, pairing.freed)
    frees = pairing.unmatched_frees
    if level == "segment" and is_label(allocator, "action", "segment_unmap").any():
        closing = columns.freed[columns.freed < allocator.num_rows]
        columns, frees = _cut_by_unmaps(rows, first, columns, np.union1d(frees, closing))
    if not len(frees):
        return columns
    frees = _pair_by_size(rows, first, columns, frees)
    older = _whole(rows, frees + first, np.full(len(frees), -1), frees)
    _take_from_totals(rows, columns, older)
    joined = [np.concatenate(parts) for parts in zip(older, columns, strict=True)]
    kept = LifetimeColumns(*joined).bytes > 0
    return LifetimeColumns(*(column[kept] for column in joined))


def owners(rows: pa.Table) -> Ints:
    """One number for each process, device and pool."""
    pools, labels = label_codes(rows, "pool")
    places = (ints(rows, "process", -1) + 1) * 2**16 + ints(rows, "device", -1) + 1
    numbers: Ints = places * (len(labels) + 1) + pools + 1
    return numbers


def _whole(rows: pa.Table, source: Ints, allocated: Ints, freed: Ints) -> LifetimeColumns:
    nothing = np.zeros(len(source), dtype=np.int64)
    sizes = ints(rows, "bytes")[source]
    return LifetimeColumns(source, allocated, freed, sizes, nothing, nothing.astype(bool))


def _pair_by_size(rows: pa.Table, first: int, columns: LifetimeColumns, frees: Ints) -> Ints:
    """A free with no address ends the latest such allocation of its size. Returns the rest."""
    blind = ~known(rows, "addr")
    opening = np.flatnonzero(blind[columns.source] & (columns.allocated >= 0))
    events = np.concatenate((columns.source[opening], frees[blind[frees + first]] + first))
    signs = np.where(np.arange(len(events)) < len(opening), 1, -1)
    keys = (ints(rows, "bytes")[events], owners(rows)[events])
    order = np.lexsort((events, *keys))
    # As with brackets, partners are neighbours among the events of one depth.
    depth = np.empty_like(signs)
    depth[order] = np.cumsum(signs[order]) + (signs[order] < 0)
    order = np.lexsort((events, depth, *keys))
    opens, closes = order[:-1], order[1:]
    partners = (signs[opens] > 0) & (signs[closes] < 0)
    for key in (depth, *keys):
        partners &= key[opens] == key[closes]
    paired, closing = opening[opens[partners]], events[closes[partners]] - first
    columns.freed[paired] = closing
    columns.guessed[paired] = True
    return np.setdiff1d(frees, closing)


def _take_from_totals(rows: pa.Table, columns: LifetimeColumns, older: LifetimeColumns) -> None:
    """Blocks known only from their frees were part of their allocator's total."""
    owner = owners(rows)
    is_total = ~known(rows, "addr")[columns.source] & ~columns.guessed
    totals = np.flatnonzero(is_total & (columns.freed > older.freed.max(initial=-1)))
    for who in np.unique(owner[older.source]):
        owed = older.bytes[owner[older.source] == who].sum()
        theirs = totals[owner[columns.source[totals]] == who]
        columns.bytes[theirs] = np.clip(
            np.cumsum(columns.bytes[theirs]) - owed, 0, columns.bytes[theirs]
        )


def _cut_by_unmaps(
    rows: pa.Table, first: int, mapped: LifetimeColumns, frees: Ints
) -> tuple[LifetimeColumns, Ints]:
    """Cut each mapped range wherever a free starts or ends. Returns the frees that hit nothing."""
    addr, sizes, owner = ints(rows, "addr"), ints(rows, "bytes"), owners(rows)
    end_row = rows.num_rows - first
    ended: list[tuple[int, int, int, int]] = []
    live: list[tuple[int, int, int]] = []
    missed = []
    opening = set(mapped.source.tolist())
    for row in sorted(opening.union((frees + first).tolist())):
        low, high = addr[row], addr[row] + sizes[row]
        if row in opening:
            live.append((row, low, high))
            continue
        hit = [p for p in live if p[1] < high and low < p[2] and owner[p[0]] == owner[row]]
        if not hit:
            missed.append(row - first)
        for source, start, stop in hit:
            live.remove((source, start, stop))
            ended.append((source, max(start, low), min(stop, high), row - first))
            live += [(source, a, b) for a, b in ((start, low), (high, stop)) if a < b]
    spans = sorted(ended + [(*piece, end_row) for piece in live])
    sources, starts, stops, freed = np.array(spans, dtype=np.int64).reshape(-1, 4).T
    guessed = np.zeros(len(spans), dtype=bool)
    cut = LifetimeColumns(
        sources, sources - first, freed, stops - starts, starts - addr[sources], guessed
    )
    return cut, np.array(missed, dtype=np.int64)
