"""Limits that a run must keep. A limit that could not be measured is never kept."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import pandas as pd

from cudaviz._util.units import format_bytes, format_count, format_duration, parse_bytes
from cudaviz.analysis import coverage
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.findings import failed_rules, findings
from cudaviz.analysis.gpu_figures import failures
from cudaviz.analysis.time.waits import waits_by_line
from cudaviz.errors import ArgumentError
from cudaviz.trace.columns import ints, is_label
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY
from cudaviz.trace.memory import running_bytes
from cudaviz.trace.pools import DEVICE, HOST
from cudaviz.trace.unfollowed import WHOSE

# Less than this from one line is a constant or a small cache, such as an import leaves.
_LEAST_LEFTOVER_BYTES = 2**20
_NANOSECONDS_IN = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9}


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
    # What to know beside `value`, such as what was seen and is not in it.
    remark: str = ""
    # The most that the true value can be, and why it is not known more closely.
    ceiling: tuple[int, str] = (0, "")


def array_memory(analysis: Analysis) -> str:
    """The host's memory where NumPy stood in for a GPU, or else the device's."""
    had_no_gpu = analysis.tables.info.lacks.keys() >= {DEVICE_MEMORY, GPU_ACTIVITY}
    stood_in = had_no_gpu and analysis.summary()["peak_host_bytes"]
    return HOST if stood_in else DEVICE


def peak_memory(analysis: Analysis, memory: str = "", with_older: bool = True) -> Measure:
    memory = memory or array_memory(analysis)
    if memory == DEVICE and analysis.gpus.are_several:
        return _peak_of_the_fullest(analysis, with_older)
    subject, figure = (
        (f"peak {analysis.pools.host_libraries} memory", "peak_host_bytes")
        if memory == HOST
        else ("peak GPU memory", "peak_used_bytes")
    )
    if memory == DEVICE and analysis.unfollowed.matters:
        return _peak_with_unfollowed(analysis, with_older)
    peak = analysis.summary()[figure]
    if peak is not None and not with_older:
        peak -= _older_bytes(analysis, memory)

    def culprits() -> list[Culprit]:
        blocks = analysis.blocks.blocks_at_peak(memory)
        if blocks["bytes"].sum() < analysis.summary()[figure]:
            return []  # The peak lies among the events that were dropped.
        return blocks_by_line(blocks if with_older else blocks[~blocks["older"]], "at the peak")

    remark = ""
    if memory == DEVICE and coverage.may_miss_allocators(analysis):
        remark = "Other allocators were not watched, which needs CUPTI."
    return Measure(subject, peak, _doubt(analysis, figure), culprits, remark)


def _peak_of_the_fullest(analysis: Analysis, with_older: bool) -> Measure:
    """The limit holds for each GPU."""
    each = {gpu.gpu_name: peak_memory(gpu, DEVICE, with_older) for gpu in analysis.of_each_gpu()}
    name, worst = max(each.items(), key=lambda item: item[1].value or 0)
    others = ", ".join(
        f"{format_bytes(measure.value)} on {other}"
        for other, measure in each.items()
        if other != name and measure.value is not None
    )
    remarks = [worst.remark, others and f"It was {others}.", *failures(analysis.gpu_figures)]
    measure = replace(
        worst,
        subject=f"peak memory on {name}",
        doubt=_doubt(analysis, "peak_used_bytes"),
        remark=" ".join(filter(None, remarks)),
        ceiling=max(measure.ceiling for measure in each.values()),
    )
    if analysis.gpus.has_unplaced_peak:
        why = "This file has the peak of its dropped events only for all GPUs together."
        kept = max(gpu.peak.bytes for gpu in analysis.of_each_gpu())
        ceiling = max(measure.ceiling, (worst.value or 0, why))
        return Measure("peak GPU memory", kept, measure.doubt, remark=why, ceiling=ceiling)
    return measure


def _peak_with_unfollowed(analysis: Analysis, with_older: bool) -> Measure:
    """The other allocators' arrays are unknown, so all that they took from the driver counts."""
    baseline, allocator = analysis.stored("baseline"), analysis.stored("allocator")
    other, dropped = analysis.unfollowed.levels, analysis.info.dropped
    used = running_bytes(baseline, allocator, "block", analysis.pools.arrays())
    row = int((used + other).argmax())
    joint = int(used[row] + other[row])
    peak = max(joint, dropped.peak_used_bytes, dropped.peak_unfollowed_bytes)
    at_most = max(joint, dropped.peak_used_bytes + dropped.peak_unfollowed_bytes)
    share = int(other[row]) if peak == joint else analysis.unfollowed.peak
    open_question = "Older events were dropped, so the joint peak is unknown. Raise max_bytes."
    if not with_older:
        older = _older_bytes(analysis, DEVICE)
        cached = 0 if dropped.events else int(other[0])
        peak, at_most, share = peak - older - cached, at_most - older, share - cached
        if cached:
            open_question = (
                f"{format_bytes(cached)} already belonged to {WHOSE}, and may have been reused "
                "unseen. Empty their caches before the test."
            )

    def culprits() -> list[Culprit]:
        if joint < max(dropped.peak_used_bytes, dropped.peak_unfollowed_bytes):
            return []
        segments = analysis.segments
        taken = segments.frame(segments.in_pools(analysis.pools.driver) & segments.live_before(row))
        found = []
        for rows, when in (
            (taken, "from the driver"),
            (analysis.blocks.blocks_at(row, DEVICE), "at the peak"),
        ):
            found += blocks_by_line(rows if with_older else rows[~rows["older"]], when)
        return found

    remark = (
        f"That counts {format_bytes(share)} of {WHOSE}, with their caches." if share > 0 else ""
    )
    doubt = _doubt(analysis, "peak_used_bytes")
    return Measure("peak GPU memory", peak, doubt, culprits, remark, (at_most, open_question))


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
        return Measure("host waits", None, _doubt(analysis, "syncs"))
    stalls = waits_by_line(analysis.waits)
    copies = int(stalls["waits"].sum()) - len(analysis.waits.sync_rows)
    return Measure(
        "host waits",
        syncs + copies,
        _doubt(analysis, "syncs"),
        lambda: _culprits(stalls, lambda row: format_count(row.waits, "wait")),
    )


def launches(analysis: Analysis) -> Measure:
    return Measure(
        "kernel launches",
        analysis.summary()["launches"],
        _doubt(analysis, "launches"),
        lambda: _lines(analysis, "launches", lambda n: format_count(n, "launch", "launches")),
    )


def gpu_time(analysis: Analysis) -> Measure:
    return Measure(
        "GPU busy time",
        analysis.summary()["busy_ns"],
        _doubt(analysis, "busy_ns"),
        lambda: _lines(analysis, "gpu_ns", format_duration),
    )


def leaks(analysis: Analysis) -> Measure:
    found = findings(analysis).loc[lambda rows: rows["kind"] == "leak"]
    topic = coverage.HOST_ARRAYS if array_memory(analysis) == HOST else coverage.GPU_MEMORY
    doubt = _doubt_of_rules(analysis, [topic], only="leak")
    passing = found[found["severity"] == "info"]
    remark = (
        f"{format_bytes(passing['bytes'].sum())} of growth in {format_count(len(passing), 'line')} "
        "is not counted, as it is small or may be meant. See the leak findings."
    )
    measure = _counted("leaks", found.drop(passing.index), doubt)
    return measure if passing.empty else replace(measure, remark=remark)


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
    return Measure(growing.subject, len(culprits), growing.doubt, lambda: list(culprits.values()))


def warnings(analysis: Analysis) -> Measure:
    # Most rules read one of these. A pass names the other topics that were not examined.
    doubt = _doubt_of_rules(analysis, [coverage.GPU_MEMORY, coverage.TIME])
    found = findings(analysis)
    measure = _counted("warnings and errors", found[found["severity"] != "info"], doubt)
    return replace(measure, remark="" if measure.value else coverage.examined(analysis))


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


def _doubt(analysis: Analysis, figure: str) -> str | None:
    """Why a figure of the summary may be too low. Unfollowed memory is counted, not doubted."""
    gaps = (gap for gap in coverage.gaps(analysis) if not gap.is_unfollowed)
    return _reason(gap for gap in gaps if gap.may_lower(figure, is_total=True))


def _doubt_of_rules(analysis: Analysis, topics: list[str], only: str | None = None) -> str | None:
    if failed := [rule for rule in failed_rules(analysis) if only in (None, rule)]:
        return f"cudaviz failed while running the rule {' and the rule '.join(failed)}."
    return _reason(gap for gap in coverage.gaps(analysis) if {*topics} & {*gap.topics})


def _reason(gaps: Iterable[coverage.Gap]) -> str | None:
    gap = max(gaps, key=lambda gap: (gap.sentence is not None, gap.is_whole), default=None)
    return gap and (gap.sentence or f"In this trace, {gap.why}.")


def _parse_count(count: Any) -> int:
    if not str(count).strip().isdecimal():
        raise ArgumentError(f"{count!r} is not a count. Give a whole number, 0 or more.")
    return int(count)


def _parse_duration(duration: Any) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\w+)\s*", str(duration).lower())
    if match is None or match[2] not in _NANOSECONDS_IN:
        raise ArgumentError(f"{duration!r} is not a time. Give text such as '250 ms' or '2 s'.")
    return round(float(match[1]) * _NANOSECONDS_IN[match[2]])


@dataclass(frozen=True)
class Unit:
    name: str
    parse: Callable[[Any], int]
    format: Callable[[int], str]


_SIZE = Unit("SIZE", parse_bytes, format_bytes)
_COUNT = Unit("N", _parse_count, "{:,}".format)
_TIME = Unit("TIME", _parse_duration, format_duration)


@dataclass(frozen=True)
class Budget:
    description: str
    measure: Callable[[Analysis], Measure]
    # A budget with no unit is a switch, and its limit is 0.
    unit: Unit | None = None


BUDGETS = {
    "max_memory": Budget(
        "peak memory of arrays on each GPU, or of NumPy's where there was no GPU",
        peak_memory,
        _SIZE,
    ),
    "max_host_memory": Budget(
        "peak memory of NumPy arrays", partial(peak_memory, memory=HOST), _SIZE
    ),
    "max_syncs": Budget("times that the host waits for the GPU", host_waits, _COUNT),
    "max_launches": Budget("kernel launches", launches, _COUNT),
    "max_gpu_time": Budget("time that the GPU is busy", gpu_time, _TIME),
    "no_leaks": Budget("no line leaks memory", leaks),
    "no_warnings": Budget("no finding is a warning or an error", warnings),
}


@dataclass(frozen=True)
class Verdict:
    """How a run stands against one budget. Only "kept" is a pass."""

    budget: str
    status: Literal["kept", "exceeded", "unmeasured"]
    limit: int
    measured: int | None
    message: str
    culprits: tuple[Culprit, ...] = ()


def parse_limits(given: Mapping[str, Any]) -> dict[str, int]:
    """The limits that are set, as numbers. None, or False for a switch, sets none."""
    limits: dict[str, int] = {}
    for name, value in given.items():
        if name not in BUDGETS:
            close = difflib.get_close_matches(name, BUDGETS, n=1)
            fix = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(BUDGETS)}."
            raise ArgumentError(f"There is no budget {name!r}. {fix}")
        if (unit := BUDGETS[name].unit) is None:
            if value not in (None, True, False):
                raise ArgumentError(f"{name} is {value!r}. Give True or False.")
            limits |= {name: 0} if value else {}
        elif value is not None:
            try:
                limits[name] = unit.parse(value)
            except ArgumentError as error:
                raise ArgumentError(f"{name}: {error}") from None
    return limits


def check(analysis: Analysis, limits: Mapping[str, int]) -> list[Verdict]:
    """A verdict for each limit, on a whole program."""
    return [_judge(name, limit, BUDGETS[name].measure(analysis)) for name, limit in limits.items()]


def check_test(
    analysis: Analysis, limits: Mapping[str, int], holders: pd.DataFrame | None = None
) -> list[Verdict]:
    """A verdict for each limit, on one test among many. `holders` is taken at its end.

    Memory that earlier tests left does not count, and memory that this one leaves is a leak.
    """
    own: dict[str, Callable[[Analysis], Measure]] = {
        "max_memory": partial(peak_memory, with_older=False),
        "max_host_memory": partial(peak_memory, memory=HOST, with_older=False),
        "no_leaks": partial(leaks_and_leftovers, holders=holders),
    }
    return [
        _judge(name, limit, own.get(name, BUDGETS[name].measure)(analysis))
        for name, limit in limits.items()
    ]


def _judge(name: str, limit: int, measure: Measure) -> Verdict:
    value, unit = measure.value, BUDGETS[name].unit
    # A figure that may be too low can still prove an excess.
    doubt = measure.doubt or (measure.ceiling[1] if measure.ceiling[0] > limit else "")
    if value is None or (doubt and value <= limit):
        message = f"{measure.subject} could not be measured. {doubt}".strip()
        return Verdict(name, "unmeasured", limit, None, message)
    message = f"{measure.subject}: {value or 'none'}. {measure.remark}".strip()
    if unit is not None:
        shown, allowed = unit.format(value), unit.format(limit)
        if value > limit and shown == allowed:
            shown += f" and {unit.format(value - limit)}"
        message = f"{measure.subject}: {shown}, {'over' if value > limit else 'within'} {allowed}."
        message = f"{message} {measure.remark}".strip()
    if value <= limit:
        return Verdict(name, "kept", limit, value, message)
    return Verdict(name, "exceeded", limit, value, message, tuple(measure.culprits()))
