"""Places every moment of a span in one part and one stack. docs/account.md describes the parts.

It lies below the analysis, as a recording also keeps the account of the events that it drops.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.trace.columns import Mask, conform, ints, is_label, known, labels_from
from cudaviz.trace.host_time import (
    DISPATCH_NS,
    IN_COPY,
    IN_SYNC,
    Thread,
    host_time,
    own_time,
    rows_by_thread,
)
from cudaviz.trace.info import GPU_ACTIVITY
from cudaviz.trace.intervals import union
from cudaviz.trace.pieces import (
    BETWEEN_CELLS,
    COPY,
    HOST,
    KERNEL,
    LAUNCH,
    NONE,
    UNKNOWN,
    Division,
    Pieces,
)
from cudaviz.trace.schema import PARTS
from cudaviz.trace.tables import Tables

# A GPU that has work and still stands idle for longer is held up by what the trace cannot see,
# such as another process.
LONGEST_START_NS = 1_000_000
_QUEUED = IN_COPY + 1


def account(
    tables: Tables,
    threads: Mapping[Thread, Pieces],
    span: tuple[int, int],
    process: int | None = None,
    device: int | None = None,
) -> Pieces:
    """Pieces that fill `span`. With no process or device, the GPU works while any does."""
    launches, copies = (_of(tables.stored(n), process, device) for n in ("launches", "copies"))
    time = Division(*span)
    time.claim(Pieces.of_rows(launches, KERNEL))
    time.claim(Pieces.of_rows(copies, COPY))
    queued = (Pieces.of_rows(rows, _QUEUED, "return_ns", "start_ns") for rows in (launches, copies))
    time.claim(Pieces.joined(*queued))

    threads = {key: pieces for key, pieces in threads.items() if process in (None, key[0])}
    if len(threads) > 1:
        time.claim(_of_feeding_threads(threads, launches, copies, span[0]))
    mains = _main_threads(tables)
    of_mains = Pieces.joined(*(threads[key] for key in threads.keys() & mains))
    if len(threads.keys() & mains) > 1:
        for chosen in _most_telling(tables, of_mains):
            time.claim(of_mains.take(chosen))
    time.claim(of_mains)
    time.claim(Pieces.joined(*(threads[key] for key in sorted(threads.keys() - mains))))
    if tables.info.sources == ("kineto",) and len((calls := time.claimed()).start):
        # A profile has every CUDA call, so what lies between them is the host's code.
        time.claim(Pieces.of([calls.start.min()], [calls.end.max()], HOST))
    time.claim(_between_cells(_of(tables.stored("ranges"), process), span))

    pieces = Pieces.joined(time.claimed(), time.rest(UNKNOWN))
    part, length = pieces.part, pieces.length
    is_unseen = ((part == IN_SYNC) | (part == _QUEUED)) & (length > LONGEST_START_NS)
    if tables.info.is_unknown(GPU_ACTIVITY) and tables.info.sources != ("numpy",):
        is_unseen |= part != BETWEEN_CELLS
    pieces = pieces.relabelled(part >= IN_SYNC, LAUNCH)
    # The driver moves pageable memory through a buffer of its own, on the calling thread.
    pieces = pieces.relabelled((part == IN_COPY) & (length > DISPATCH_NS), HOST)
    return pieces.relabelled(is_unseen, UNKNOWN)


def totals(pieces: Pieces) -> pd.DataFrame:
    """`duration_ns` for each `part` and `stack_id`, as codes."""
    keys = (pieces.stack.astype(np.int64) + 1) * len(PARTS) + pieces.part
    sums = pd.Series(pieces.length, copy=False).groupby(keys).sum()
    stack, part = np.divmod(sums.index.to_numpy(np.int64), len(PARTS))
    return pd.DataFrame(dict(part=part, stack_id=stack - 1, duration_ns=sums.to_numpy(np.int64)))


def host_totals(threads: Mapping[Thread, Pieces]) -> pd.DataFrame:
    """The same for the threads' own time, as `host_ns`."""
    return totals(own_time(threads)).rename(columns={"duration_ns": "host_ns"})


def dropped_time(earlier: pa.Table, tables: Tables, span: tuple[int, int]) -> pa.Table:
    """The frame `dropped_time`, with the account of the next span added."""
    threads, keys = host_time(tables, *span), ["process", "part", "stack_id"]
    parts = [as_totals(earlier).assign(process=ints(earlier, "process"))]
    for process in {key[0] for key in threads} | set(parts[0]["process"]) or {0}:
        own = {key: pieces for key, pieces in threads.items() if key[0] == process}
        added = totals(account(tables, own, span, process)), host_totals(own)
        parts += [each.assign(process=process) for each in added]
    figures = ["duration_ns", "host_ns"]
    parts = [part.reindex(columns=keys + figures, fill_value=0) for part in parts]
    rows = pd.concat(parts).groupby(keys, as_index=False).sum()
    stacks = rows["stack_id"].to_numpy()
    return conform(
        "dropped_time",
        {
            **rows.assign(start_ns=min(ints(earlier, "start_ns"), default=span[0]), end_ns=span[1]),
            "part": labels_from(rows["part"].to_numpy(), PARTS),
            "stack_id": pa.array(stacks, mask=stacks == NONE),
        },
    )


def as_totals(dropped: pa.Table) -> pd.DataFrame:
    """Rows of `dropped_time` in the form of `totals`, with `host_ns` too."""
    return pd.DataFrame(
        dict(
            part=np.array([PARTS.index(part) for part in dropped["part"].to_pylist()], np.int64),
            stack_id=ints(dropped, "stack_id", NONE),
            **{figure: ints(dropped, figure) for figure in ("duration_ns", "host_ns")},
        )
    )


def _of(rows: pa.Table, process: int | None, device: int | None = None) -> pa.Table:
    for column, wanted in (("process", process), ("device", device)):
        if wanted is not None and not (chosen := ints(rows, column) == wanted).all():
            rows = rows.filter(chosen)
    return rows


def _of_feeding_threads(
    threads: Mapping[Thread, Pieces], launches: pa.Table, copies: pa.Table, start_ns: int
) -> Pieces:
    """An idle GPU waits for the thread that gives it its next work."""
    columns = ["process", "thread", "launch_ns"]
    work = pa.concat_tables(rows.select(columns) for rows in (launches, copies)).drop_null()
    work = work.sort_by("launch_ns")
    ends = ints(work, "launch_ns")
    starts = np.minimum(np.append(start_ns, ends)[:-1], ends)
    turns = (
        threads[key].in_order().within(*union(starts[rows], ends[rows]))
        for key, rows in rows_by_thread(work)
        if key in threads
    )
    return Pieces.joined(*turns)


def _most_telling(tables: Tables, pieces: Pieces) -> tuple[Mask, Mask]:
    """A launcher has no line of the user's, and a parent that waits for its workers uses no CPU."""
    stacks, samples = tables.stored("stacks"), tables.stored("samples")
    has_line = np.isin(pieces.stack, ints(stacks, "id")[known(stacks, "site")])
    waited = 2 * ints(samples, "cpu_ns") < ints(samples, "end_ns") - ints(samples, "start_ns")
    return has_line & ~np.isin(pieces.sample, np.flatnonzero(waited)), has_line


def _main_threads(tables: Tables) -> set[Thread]:
    # On Linux the first thread has its process's id.
    processes = tables.stored("processes")
    return set(zip(ints(processes, "id").tolist(), ints(processes, "pid").tolist(), strict=True))


def _between_cells(ranges: pa.Table, span: tuple[int, int]) -> Pieces:
    cells = ranges.filter(is_label(ranges, "kind", "cell"))
    if not cells.num_rows:
        return Pieces.joined()
    time = Division(*span)
    time.claim(Pieces.of(ints(cells, "start_ns"), ints(cells, "end_ns", span[1]), HOST))
    return time.rest(BETWEEN_CELLS)
