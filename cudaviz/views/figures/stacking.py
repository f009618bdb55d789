"""Used memory in named bands. Each has its bytes at the start and after each allocator row."""

from collections.abc import Callable

import numpy as np

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.libraries import library_name
from cudaviz.trace.columns import Ints, Mask, is_label, known
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pools import PoolSet
from cudaviz.trace.stacks import place

MOST_LINES = 7


def by_library(analysis: Analysis) -> dict[str, Ints]:
    baseline, allocator = analysis.stored("baseline"), analysis.stored("allocator")
    arrays, names = analysis.pools.arrays(), dict[str, set[str]]()
    for rows in (baseline, allocator):
        for name in rows["pool"].unique().drop_null().to_pylist():
            if name in arrays:
                names.setdefault(analysis.pools.get(name).library or name, set()).add(name)
    is_total = is_label(allocator, "action", "alloc") & ~known(allocator, "addr")
    bands = {}
    for library, own in sorted(names.items()):
        pools = PoolSet(frozenset(own))
        label = library_name(library) + " (totals only)" * bool(
            pools.rows_in(allocator)[is_total].any()
        )
        bands[label] = running_bytes(baseline, allocator, "block", pools)
    used = running_bytes(baseline, allocator, "block", arrays)
    bands["unknown library"] = used - sum(bands.values())
    return {label: sizes for label, sizes in bands.items() if sizes.any()}


def by_line(analysis: Analysis) -> dict[str, Ints]:
    """The lines that hold most at the peak or at the end, and then the rest."""
    blocks, runs = analysis.blocks, analysis.line_runs
    columns = blocks.columns
    is_array = blocks.in_pools(analysis.pools.arrays(analysis.peak.memory))
    # Of a block that is known only from its free, the stack is not the allocation's.
    is_seen = (columns.allocated >= 0) | (columns.source < analysis.stored("baseline").num_rows)
    places = analysis.timeline.places_of_stacks(runs.sites_of(blocks.values("stack_id")))
    places = np.where(is_seen, places, -1)

    def running(chosen: Mask) -> Ints:
        changes = np.zeros(blocks.end_row + 2, np.int64)
        np.add.at(changes, np.maximum(columns.allocated[chosen] + 1, 0), columns.bytes[chosen])
        np.add.at(changes, columns.freed[chosen] + 1, -columns.bytes[chosen])
        return np.cumsum(changes)[:-1]

    sizes: dict[int, int] = {}
    for row in (analysis.peak.rows_before, blocks.end_row):
        live = is_array & blocks.live_before(row) & (places >= 0)
        distinct, codes = np.unique(places[live], return_inverse=True)
        for at, size in zip(
            distinct.tolist(), np.bincount(codes, columns.bytes[live]), strict=True
        ):
            sizes[at] = max(sizes.get(at, 0), int(size))
    bands: dict[str, Ints] = {}
    shown = sorted(sizes, key=lambda at: -sizes[at])[:MOST_LINES]
    for at in shown:
        label = place(analysis, *analysis.timeline.file_and_line(at))
        bands[label] = bands.get(label, 0) + running(is_array & (places == at))
    bands["other lines"] = running(is_array & ~np.isin(places, shown))
    return {label: sizes for label, sizes in bands.items() if sizes.any()}


STACKINGS: dict[str, Callable[[Analysis], dict[str, Ints]]] = {
    "library": by_library,
    "line": by_line,
}
