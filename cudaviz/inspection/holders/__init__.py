"""What keeps each live block alive."""

from collections import Counter
from contextlib import suppress

import pandas as pd

from cudaviz._util.gc_pause import gc_paused
from cudaviz._util.heap_scan import HeapScan
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.driver.device_memory import devices_in_use
from cudaviz.capture.sources.cupy.objects import device_pools
from cudaviz.capture.sources.numpy import POOL as NUMPY
from cudaviz.errors import CudavizError
from cudaviz.inspection.holders.explanation import UNEXPLAINED, Explanation, explain
from cudaviz.inspection.holders.graph import (
    Graph,
    LiveBlock,
    contents_of,
    find_device_blocks,
    find_host_blocks,
)
from cudaviz.inspection.holders.paths import Paths
from cudaviz.inspection.holders.scopes import find_scopes
from cudaviz.inspection.ledger import of_other_allocators
from cudaviz.trace.arrays import shapes_of
from cudaviz.trace.columns import Row, conform, is_label, known, to_pandas
from cudaviz.trace.pools import DRIVER, HOST, Pools
from cudaviz.trace.unfollowed import USUAL_WORKSPACE_BYTES, WHOSE

# Libraries keep hundreds of small NumPy constants, which would bury the user's arrays.
_SMALLEST_LIBRARY_ARRAY = 2**20

UNFOLLOWED = "unfollowed"
_UNFOLLOWED = dict(
    kind=UNFOLLOWED,
    pool=DRIVER.name,
    detail=f"It belongs to {WHOSE}, such as PyTorch's, JAX's or plain cudaMalloc, and includes "
    "their caches. What holds it is unknown.",
    fix="# Delete that library's arrays and empty its cache, as torch.cuda.empty_cache() does",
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
    frame.attrs = {"unfollowed_bytes": None if others is None else sum(others.values())}
    return frame


def array_holders() -> pd.DataFrame:
    """`holders()` without the memory that is not followed, which the ledger has."""
    return _as_frame(_array_rows())


def _array_rows() -> list[Row]:
    with gc_paused(), _native.quiet():
        recorded = _recorded_blocks()
        with_host = any(is_host for is_host, _ in recorded) or not devices_in_use()
        return _rows(recorded, with_host)


def _as_frame(rows: list[Row]) -> pd.DataFrame:
    rows.sort(key=lambda row: -row["bytes"])
    return to_pandas(conform("holders", rows))


def _recorded_blocks() -> dict[tuple[bool, int], Row]:
    """By whether they are NumPy's, and by address."""
    running = lifecycle.current()
    if running is None:
        return {}
    tables = running.live_memory()
    live, pools = tables.arrow("baseline"), Pools(tables)
    arrays = pools.arrays().rows_in(live) | pools.arrays(HOST).rows_in(live)
    wanted = is_label(live, "level", "block") & known(live, "addr")
    live = live.filter(wanted & arrays)
    columns = ["pool", "device", "addr", "bytes", "file", "line", "dtype", "workspace"]
    rows = live.select(columns).append_column("shape", shapes_of(live)).to_pylist()
    return {(pools.get(row["pool"]).memory == HOST, row["addr"]): row for row in rows}


def _rows(recorded: dict[tuple[bool, int], Row], with_host: bool) -> list[Row]:
    scan = HeapScan()
    ranks, muted = find_scopes(scan)
    graph = Graph(scan, [scope.names for rank in ranks for scope in rank], muted)
    blocks = find_device_blocks(graph) + (find_host_blocks(graph) if with_host else [])
    paths = Paths(graph, ranks, [node for block in blocks for node in block.nodes])

    explained = [
        (_as_recorded(block, recorded) | contents_of(block, graph), explain(block, graph, paths))
        for block in blocks
    ]
    explained += [(block, UNEXPLAINED) for block in recorded.values()]
    rows = [
        _row(block, why)
        for block, why in explained
        if block["pool"] != NUMPY.name or why.is_users or block["bytes"] >= _SMALLEST_LIBRARY_ARRAY
    ]
    return rows + _rest_of_pools(scan, rows)


def _as_recorded(block: LiveBlock, recorded: dict[tuple[bool, int], Row]) -> Row:
    """Takes the block out of `recorded`, which leaves there what the heap does not show."""
    seen = recorded.pop((block.pool == NUMPY.name, block.addr), None)
    return seen or dict(pool=block.pool, device=block.device, addr=block.addr, bytes=block.bytes)


def _row(block: Row, why: Explanation) -> Row:
    return dict(block, kind=why.kind, path=why.path, fix=why.fix, detail=why.detail)


def _rest_of_pools(scan: HeapScan, rows: list[Row]) -> list[Row]:
    """What the pools count as used and nothing else has shown."""
    rest: Counter[int] = Counter()
    for device, pool in device_pools(scan):
        rest[device] += pool.used_bytes()
    for row in rows:
        if row["pool"] == "cupy":
            rest[row["device"]] -= row["bytes"]
    return [
        _row(dict(pool="cupy", device=device, bytes=size), UNEXPLAINED)
        for device, size in rest.items()
        if size > 0
    ]
