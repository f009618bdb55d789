"""The figures that budgets limit, each with the lines that make it up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from cudaviz._util.units import format_bytes, format_count, format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.findings import failed_rules, findings
from cudaviz.analysis.time.waits import waits_by_line
from cudaviz.trace.columns import ints, is_label
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, HOST_MEMORY
from cudaviz.trace.merging import IN_PART
from cudaviz.trace.pools import DEVICE, HOST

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


def array_memory(analysis: Analysis) -> str:
    """The host's memory where NumPy stood in for a GPU, or else the device's."""
    stood_in = DEVICE_MEMORY in analysis.info.lacks and analysis.summary()["peak_host_bytes"]
    return HOST if stood_in else DEVICE


def peak_memory(analysis: Analysis, memory: str = "", with_older: bool = True) -> Measure:
    memory = memory or array_memory(analysis)
    subject, figure, lack = (
        ("peak NumPy memory", "peak_host_bytes", HOST_MEMORY)
        if memory == HOST
        else ("peak GPU memory", "peak_used_bytes", DEVICE_MEMORY)
    )
    peak = analysis.summary()[figure]
    if peak is not None and not with_older:
        peak -= _older_bytes(analysis, memory)

    def culprits() -> list[Culprit]:
        blocks = analysis.blocks.blocks_at_peak(memory)
        if blocks["bytes"].sum() < analysis.summary()[figure]:
            return []  # The peak lies among the events that were dropped.
        return blocks_by_line(blocks if with_older else blocks[~blocks["older"]], "at the peak")

    return Measure(subject, peak, _doubt(analysis, lack), culprits)


def blocks_by_line(blocks: pd.DataFrame, when: str) -> list[Culprit]:
    sizes = blocks.groupby(["file", "line"], observed=True, dropna=False)["bytes"]
    lines = sizes.agg(bytes="sum", blocks="size").reset_index()
    return _culprits(
        lines.sort_values("bytes", ascending=False),
        lambda row: f"{format_bytes(row.bytes)} in {format_count(row.blocks, 'block')} {when}",
    )


def host_waits(analysis: Analysis) -> Measure:
    syncs = analysis.summary()["syncs"]
    if syncs is None:
        return Measure("host waits", None, _doubt(analysis, GPU_ACTIVITY))
    stalls = waits_by_line(analysis.waits)
    copies = int(stalls["waits"].sum()) - len(analysis.waits.sync_rows)
    return Measure(
        "host waits",
        syncs + copies,
        _doubt(analysis, GPU_ACTIVITY),
        lambda: _culprits(stalls, lambda row: format_count(row.waits, "wait")),
    )


def launches(analysis: Analysis) -> Measure:
    return Measure(
        "kernel launches",
        analysis.summary()["launches"],
        _doubt(analysis, GPU_ACTIVITY),
        lambda: _lines(analysis, "launches", lambda n: format_count(n, "launch", "launches")),
    )


def gpu_time(analysis: Analysis) -> Measure:
    untimed = sum(analysis.stored(name)["end_ns"].null_count for name in ("launches", "copies"))
    doubt = f"{format_count(untimed, 'launch or copy has', 'launches or copies have')} no times."
    return Measure(
        "GPU busy time",
        analysis.summary()["busy_ns"],
        _doubt(analysis, GPU_ACTIVITY) or (doubt if untimed else None),
        lambda: _lines(analysis, "gpu_ns", format_duration),
    )


def leaks(analysis: Analysis) -> Measure:
    found = _serious_findings(analysis)
    lack = HOST_MEMORY if array_memory(analysis) == HOST else DEVICE_MEMORY
    doubt = _doubt_of_rules(analysis, lack, only="leak")
    return _counted("leaks", found[found["kind"] == "leak"], doubt)


def leftovers(analysis: Analysis) -> pd.DataFrame:
    """The blocks that the recording saw allocated and not freed, from lines that left enough."""
    lifetimes = analysis.blocks
    blocks = lifetimes.blocks_at(lifetimes.end_row, array_memory(analysis))
    blocks = blocks[~blocks["older"]]
    by_place = blocks.groupby(["file", "line"], observed=True, dropna=False)["bytes"]
    return blocks[by_place.transform("sum") >= _LEAST_LEFTOVER_BYTES]


def leaks_and_leftovers(analysis: Analysis, holders: pd.DataFrame | None) -> Measure:
    growing = leaks(analysis)
    blocks = leftovers(analysis)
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


def warnings(analysis: Analysis) -> Measure:
    # Half of the rules read the GPU's activity, and would be silent without it.
    doubt = _doubt_of_rules(analysis, DEVICE_MEMORY) or _doubt(analysis, GPU_ACTIVITY)
    return _counted("warnings and errors", _serious_findings(analysis), doubt)


def _serious_findings(analysis: Analysis) -> pd.DataFrame:
    found = findings(analysis)
    return found[found["severity"] != "info"]


def _counted(subject: str, found: pd.DataFrame, doubt: str | None) -> Measure:
    culprits = _culprits(found, lambda row: f"{row.kind}: {row.message} {row.fix}")
    return Measure(subject, len(found), doubt, lambda: culprits)


def _lines(analysis: Analysis, column: str, describe: Callable[[int], str]) -> list[Culprit]:
    lines = analysis.by_line.sort_values(column, ascending=False)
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


def _older_bytes(analysis: Analysis, memory: str) -> int:
    baseline = analysis.stored("baseline")
    chosen = analysis.pools.arrays(memory).rows_in(baseline)
    # Once events are dropped, the baseline also holds blocks that the recording saw allocated.
    older = ints(baseline, "time_ns", -1) < (analysis.info.start_ns or 0)
    return int(ints(baseline, "bytes")[chosen & older & is_label(baseline, "level", "block")].sum())


def _doubt(analysis: Analysis, needed: str) -> str | None:
    info = analysis.info
    if reason := info.lacks.get(needed) or info.lacks.get(needed + IN_PART):
        return reason
    if not info.complete:
        return "The recording is incomplete, so its end is unknown."
    if info.lost_events:
        return f"{format_count(info.lost_events, 'event')} never reached the recorder."
    return None


def _doubt_of_rules(analysis: Analysis, needed: str, only: str | None = None) -> str | None:
    if failed := [rule for rule in failed_rules(analysis) if only in (None, rule)]:
        return f"cudaviz failed while running the rule {' and the rule '.join(failed)}."
    if analysis.info.dropped.events:
        return "Older events were dropped before the rules could read them. Raise max_bytes."
    return _doubt(analysis, needed)
