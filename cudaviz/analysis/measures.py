"""The figures that budgets limit, each with the lines that make it up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from cudaviz._util.units import format_bytes, format_count, format_duration
from cudaviz.analysis.findings import findings
from cudaviz.analysis.memory.blocks import Lifetimes, rows_until_peak
from cudaviz.analysis.summary import summary
from cudaviz.analysis.time.breakdown import by_line
from cudaviz.analysis.time.waits import find_waits, waits_by_line
from cudaviz.trace.columns import ints, is_label
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY
from cudaviz.trace.merging import IN_PART
from cudaviz.trace.pools import Pools, PoolSet
from cudaviz.trace.schema import HOST_POOL
from cudaviz.trace.tables import Tables

# Less than this from one line is a constant or a small cache, such as an import leaves.
_LEAST_LEFTOVER_BYTES = 2**20


@dataclass(frozen=True)
class Culprit:
    """A line of the user's, and its share in words."""

    file: str | None
    line: int | None
    cost: str


@dataclass(frozen=True)
class Measure:
    """`value` is None if unknown. With a `doubt`, the true value may be higher."""

    subject: str
    value: int | None
    doubt: str | None = None
    # Worked out only for a budget that is exceeded.
    culprits: Callable[[], list[Culprit]] = list


def array_pool(tables: Tables) -> str | None:
    """NumPy's pool where NumPy stood in for a GPU, or else None, for the device's pools."""
    stood_in = DEVICE_MEMORY in tables.info.lacks and summary(tables)["peak_host_bytes"]
    return HOST_POOL if stood_in else None


def bytes_at_peak(tables: Tables, pool: str | None) -> pd.DataFrame:
    """The blocks that are live at the peak of `pool`, or of the device's pools."""
    return Lifetimes.of(tables).blocks_at(rows_until_peak(tables, pool), pool)


def peak_memory(tables: Tables, pool: str | None, *, with_older: bool = True) -> Measure:
    subject, figure, lack = (
        ("peak NumPy memory", "peak_host_bytes", HOST_MEMORY)
        if pool
        else ("peak GPU memory", "peak_used_bytes", DEVICE_MEMORY)
    )
    peak = summary(tables)[figure]
    if peak is not None and not with_older:
        peak -= _older_bytes(tables, pool)

    def culprits() -> list[Culprit]:
        blocks = bytes_at_peak(tables, pool)
        if blocks["bytes"].sum() < summary(tables)[figure]:
            return []  # The peak lies among the events that were dropped.
        return blocks_by_line(blocks if with_older else blocks[~blocks["older"]], "at the peak")

    return Measure(subject, peak, _doubt(tables, lack), culprits)


def blocks_by_line(blocks: pd.DataFrame, when: str) -> list[Culprit]:
    sizes = blocks.groupby(["file", "line"], observed=True, dropna=False)["bytes"]
    lines = sizes.agg(bytes="sum", blocks="size").reset_index()
    return _culprits(
        lines.sort_values("bytes", ascending=False),
        lambda row: f"{format_bytes(row.bytes)} in {format_count(row.blocks, 'block')} {when}",
    )


def host_waits(tables: Tables) -> Measure:
    syncs = summary(tables)["syncs"]
    if syncs is None:
        return Measure("host waits", None, _doubt(tables, GPU_ACTIVITY))
    stalls = waits_by_line(tables)
    copies = int(stalls["waits"].sum()) - len(find_waits(tables).sync_rows)
    return Measure(
        "host waits",
        syncs + copies,
        _doubt(tables, GPU_ACTIVITY),
        lambda: _culprits(stalls, lambda row: format_count(row.waits, "wait")),
    )


def launches(tables: Tables) -> Measure:
    return Measure(
        "kernel launches",
        summary(tables)["launches"],
        _doubt(tables, GPU_ACTIVITY),
        lambda: _lines(tables, "launches", lambda n: format_count(n, "launch", "launches")),
    )


def gpu_time(tables: Tables) -> Measure:
    untimed = sum(tables.stored(name)["end_ns"].null_count for name in ("launches", "copies"))
    doubt = f"{format_count(untimed, 'launch or copy has', 'launches or copies have')} no times."
    return Measure(
        "GPU busy time",
        summary(tables)["busy_ns"],
        _doubt(tables, GPU_ACTIVITY) or (doubt if untimed else None),
        lambda: _lines(tables, "gpu_ns", format_duration),
    )


def leaks(tables: Tables) -> Measure:
    found = _serious_findings(tables)
    lack = HOST_MEMORY if array_pool(tables) else DEVICE_MEMORY
    return _counted("leaks", found[found["kind"] == "leak"], _doubt_of_rules(tables, lack))


def leftovers(tables: Tables) -> pd.DataFrame:
    """The blocks that the recording saw allocated and not freed, from lines that left enough."""
    lifetimes = Lifetimes.of(tables)
    blocks = lifetimes.blocks_at(lifetimes.end_row, array_pool(tables))
    blocks = blocks[~blocks["older"]]
    by_place = blocks.groupby(["file", "line"], observed=True, dropna=False)["bytes"]
    return blocks[by_place.transform("sum") >= _LEAST_LEFTOVER_BYTES]


def leaks_and_leftovers(tables: Tables, holders: pd.DataFrame | None) -> Measure:
    growing = leaks(tables)
    blocks = leftovers(tables)
    paths = {}
    if holders is not None:
        # CuPy keeps FFT plans for the next call, within a bound.
        blocks = blocks[~blocks["addr"].isin(holders.loc[holders["kind"] == "fft_plan", "addr"])]
        named = holders.dropna(subset=["addr", "path"])
        held = blocks[["file", "line", "addr"]].merge(named[["addr", "path"]])
        paths = {(file, line): path for file, line, _, path in held.to_numpy()[::-1]}
    culprits = {
        (left.file, left.line): replace(left, cost=f"{left.cost}, held by {path}") if path else left
        for left in blocks_by_line(blocks, "left behind")
        for path in [paths.get((left.file, left.line))]
    }
    for leak in growing.culprits():
        culprits.setdefault((leak.file, leak.line), leak)
    return replace(growing, value=len(culprits), culprits=lambda: list(culprits.values()))


def warnings(tables: Tables) -> Measure:
    # Half of the rules read the GPU's activity, and would be silent without it.
    doubt = _doubt_of_rules(tables, DEVICE_MEMORY) or _doubt(tables, GPU_ACTIVITY)
    return _counted("warnings and errors", _serious_findings(tables), doubt)


def _serious_findings(tables: Tables) -> pd.DataFrame:
    found = findings(tables)
    return found[found["severity"] != "info"]


def _counted(subject: str, found: pd.DataFrame, doubt: str | None) -> Measure:
    culprits = _culprits(found, lambda row: f"{row.kind}: {row.message} {row.fix}")
    return Measure(subject, len(found), doubt, lambda: culprits)


def _lines(tables: Tables, column: str, describe: Callable[[int], str]) -> list[Culprit]:
    lines = by_line(tables).sort_values(column, ascending=False)
    return _culprits(lines[lines[column] > 0], lambda row: describe(getattr(row, column)))


def _culprits(rows: pd.DataFrame, cost: Callable[[Any], str]) -> list[Culprit]:
    records: list[Any] = list(rows.itertuples())
    return [
        Culprit(
            None if pd.isna(row.file) else str(row.file),
            None if pd.isna(row.line) else int(row.line),
            cost(row),
        )
        for row in records
    ]


def _older_bytes(tables: Tables, pool: str | None) -> int:
    baseline = tables.stored("baseline")
    chosen = (PoolSet.named(pool) if pool else Pools(tables).arrays()).rows_in(baseline)
    # Once events are dropped, the baseline also holds blocks that the recording saw allocated.
    older = ints(baseline, "time_ns", -1) < (tables.info.start_ns or 0)
    return int(ints(baseline, "bytes")[chosen & older & is_label(baseline, "level", "block")].sum())


def _doubt(tables: Tables, needed: str) -> str | None:
    info = tables.info
    if reason := info.lacks.get(needed) or info.lacks.get(needed + IN_PART):
        return reason
    if not info.complete:
        return "The recording is incomplete, so its end is unknown."
    if info.lost_events:
        return f"{format_count(info.lost_events, 'event')} never reached the recorder."
    return None


def _doubt_of_rules(tables: Tables, needed: str) -> str | None:
    if tables.info.dropped.events:
        return "Older events were dropped before the rules could read them. Raise max_bytes."
    return _doubt(tables, needed)
