"""What keeps each live block alive."""

from contextlib import suppress

import pandas as pd

from cudaviz._util.gc_pause import gc_paused
from cudaviz._util.heap_scan import HeapScan
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.driver.device_memory import devices_in_use
from cudaviz.capture.sources.numpy import POOL as NUMPY
from cudaviz.errors import CudavizError
from cudaviz.inspection.census import Block, Census, recorded_blocks
from cudaviz.inspection.holders.explanation import (
    UNEXPLAINED,
    Explanation,
    explain_all,
    unexplained,
)
from cudaviz.inspection.holders.graph import Graph, host_blocks
from cudaviz.inspection.holders.own_results import UNFOLLOWED_BYTES, is_in_own_result
from cudaviz.inspection.holders.paths import Paths
from cudaviz.inspection.holders.scopes import find_scopes, forget_locals
from cudaviz.inspection.ledger import of_other_allocators
from cudaviz.inspection.libraries import LIBRARIES
from cudaviz.trace.columns import Row, conform, to_pandas
from cudaviz.trace.pools import DEVICE, DRIVER, HOST
from cudaviz.trace.tables import Tables
from cudaviz.trace.unfollowed import USUAL_WORKSPACE_BYTES, WHOSE

# Libraries, and cudaviz's own results, keep hundreds of small arrays that would bury the user's.
_SMALLEST_LIBRARY_ARRAY = 2**20

UNFOLLOWED = "unfollowed"
_UNFOLLOWED = dict(
    kind=UNFOLLOWED,
    pool=DRIVER.name,
    detail=f"It belongs to {WHOSE}, such as plain cudaMalloc or TensorFlow's, and includes "
    "their caches. What holds it is unknown.",
    fix="# Delete that library's arrays, and empty its cache if it has one",
)


def holders() -> pd.DataFrame:
    """One row for each live block, largest first: what holds it, and code that frees it.

    The blocks are those of device arrays. NumPy's are listed where no GPU is in use, or where the
    running recording has them. `file` and `line` are null for blocks that it did not see made.

    A device on which other allocators hold more than libraries' usual workspaces has one more
    row, of the kind "unfollowed". `attrs["unfollowed_bytes"]` is their total however small it is,
    and None where a fault has broken the context.
    """
    rows, others = _array_rows(), None
    with suppress(CudavizError):
        others = of_other_allocators()
    rows += [
        dict(_UNFOLLOWED, device=device, bytes=size)
        for device, size in (others or {}).items()
        if size > USUAL_WORKSPACE_BYTES
    ]
    frame = _as_frame(rows)
    frame.attrs = {UNFOLLOWED_BYTES: None if others is None else sum(others.values())}
    return frame


def array_holders() -> pd.DataFrame:
    """`holders()` without the memory that is not followed, which the ledger has."""
    return _as_frame(_array_rows())


def _array_rows() -> list[Row]:
    with gc_paused(), _native.quiet():
        running = lifecycle.current()
        live = Tables() if running is None else running.live_memory()
        rows = _rows(recorded_blocks(live, DEVICE), recorded_blocks(live, HOST))
        forget_locals()
        return rows


def _as_frame(rows: list[Row]) -> pd.DataFrame:
    rows.sort(key=lambda row: -row["bytes"])
    return to_pandas(conform("holders", rows))


def _rows(on_device: list[Row], on_host: list[Row]) -> list[Row]:
    devices, scan = devices_in_use(), HeapScan()
    ranks, muted = find_scopes(scan)
    roots = [scope.names for rank in ranks for scope in rank]
    graph = Graph(scan, roots, muted, [library.references(scan) for library in LIBRARIES])
    census = Census.of(scan, devices, on_device)
    hosts = list(host_blocks(graph)) if on_host or not devices else []
    blocks = census.blocks + hosts
    paths = Paths(graph, ranks, [*(node for block in blocks for node in block.nodes), *graph.kept])

    recorded = {(row["addr"], row["pool"]): row for row in on_device + on_host}
    # A recording names a block by the allocator that it heard, which may draw on another.
    by_address = {row["addr"]: row for row in on_device}
    rows = []
    for block, why in zip(blocks, explain_all(blocks, graph, paths), strict=True):
        seen = recorded.get((block.addr, block.pool)) or by_address.get(block.addr, {})
        rows.append(row := _row(seen, block, why))
        if why.kind == "cycle" and block.pool == NUMPY.name and on_host and not seen:
            # What a recording misses is cudaviz's own work, which leaves pandas' garbage behind.
            row["is_users"] = False
        elif why.is_users and block.pool == NUMPY.name:
            row["is_users"] = not is_in_own_result(
                block, graph, paths, why.kind == "output_history"
            )
    shown = {block.addr for block in hosts}
    rows += [_listed(row) | _words(UNEXPLAINED) for row in on_host if row["addr"] not in shown]
    rows += [
        dict(pool=pool.pool, device=pool.device, bytes=size) | _words(unexplained(library))
        for library, pool, size in census.unlisted()
    ]
    return [
        row
        for row in rows
        if row.pop("is_users")
        or row["pool"] != NUMPY.name
        or row["bytes"] >= _SMALLEST_LIBRARY_ARRAY
    ]


def _row(recorded: Row, block: Block, why: Explanation) -> Row:
    row = dict(_listed(recorded), device=block.device, addr=block.addr, bytes=block.bytes)
    row.setdefault("pool", block.pool)
    if owner := block.contents:
        row |= dict(shape=list(owner.shape), dtype=str(getattr(owner.dtype, "name", owner.dtype)))
        row["workspace"] = False
    return row | _words(why)


def _listed(recorded: Row) -> Row:
    return {column: value for column, value in recorded.items() if column != "requested_bytes"}


def _words(why: Explanation) -> Row:
    return dict(kind=why.kind, path=why.path, fix=why.fix, detail=why.detail, is_users=why.is_users)
