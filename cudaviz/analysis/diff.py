"""What changed between two traces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.comparability import BlindSpots
from cudaviz.analysis.findings import findings
from cudaviz.analysis.line_matching import Line, lines_of, match_lines
from cudaviz.trace.info import GPU_ACTIVITY
from cudaviz.trace.lines import Place
from cudaviz.trace.pools import DEVICE, HOST

SIDES = ("before", "after")
_SUMMARY = (
    *("peak_used_bytes", "peak_reserved_bytes", "final_used_bytes", "peak_unfollowed_bytes"),
    *("peak_host_bytes", "final_host_bytes", "duration_ns", "busy_ns", "kernel_ns", "launches"),
    *("host_wait_ns", "syncs", "copies", "copy_bytes", "assertions"),
)
_KERNEL_FIGURES = ("gpu_ns", "launches", "mean_ns")
_GPU_FIGURES = ("gpu_ns", "launches", "host_wait_ns", "waits", "copy_bytes")
_LINE_FIGURES = (*_GPU_FIGURES, "peak_bytes", "allocated_bytes")
_FINDING_STATUSES = ("new", "gone", "remains", "unchecked")
_PLACE = ["file", "line"]


@dataclass(frozen=True)
class Comparison:
    """docs/comparing.md describes the frames."""

    summary: pd.DataFrame
    by_kernel: pd.DataFrame
    by_line: pd.DataFrame
    findings: pd.DataFrame
    # Whether some lines were matched without their text.
    lacks_source: bool


class _Side:
    """One trace's figures. `numbers` gives each of its places a row of the joint table."""

    def __init__(self, analysis: Analysis, other: Analysis, memory: str) -> None:
        """`memory` is the kind whose peak is told by line."""
        self.analysis = analysis
        self.blind_spots = BlindSpots(analysis, other)
        self._memory = memory
        self.summary = figures = analysis.summary()
        self.findings = findings(analysis)
        self.unknown = set(_GPU_FIGURES) if GPU_ACTIVITY in analysis.info.lacks else set()
        if figures["peak_used_bytes"] is None and figures["peak_host_bytes"] is None:
            self.unknown.add("allocated_bytes")
        peak = analysis.fullest().blocks.blocks_at_peak(memory)[[*_PLACE, "bytes"]]
        peak_bytes = figures["peak_host_bytes" if memory == HOST else "peak_used_bytes"]
        # The blocks fall short of a peak that lies among the events that were dropped.
        if peak_bytes is None or peak["bytes"].sum() < peak_bytes:
            self.unknown.add("peak_bytes")
        self.by_line = analysis.by_line
        self.at_peak = peak.groupby(_PLACE, observed=True, dropna=False, as_index=False).sum()
        waited = self.by_line["host_wait_ns"].sum(skipna=False)
        self.summary["host_wait_ns"] = None if "waits" in self.unknown else waited
        frames = (self.by_line, self.at_peak, self.findings)
        places = {place for frame in frames for place in _places(frame) if place}
        self.lines = lines_of(analysis, places)
        self.lacks_source = any(not self.lines[place].text for place in places)
        self.numbers: dict[Line, int] = {}

    def may_be_low(self, figure: str, *, is_total: bool = False) -> bool:
        if figure in ("peak_bytes", "allocated_bytes") and self._memory == HOST:
            figure = figure.replace("_bytes", "_host_bytes")
        is_total = is_total and figure != "host_wait_ns"
        return self.blind_spots.may_be_low(figure, is_total=is_total)

    def rows(self, frame: pd.DataFrame) -> list[int]:
        """Where each row of `frame` belongs. Rows with no line share -1."""
        return [self.numbers[self.lines[place]] if place else -1 for place in _places(frame)]

    def line_figures(self) -> pd.DataFrame:
        work = self.by_line[[name for name in _LINE_FIGURES if name != "peak_bytes"]]
        totals = work.groupby(np.array(self.rows(self.by_line), np.int64)).sum(min_count=1)
        peak = self.at_peak["bytes"].groupby(np.array(self.rows(self.at_peak), np.int64)).sum()
        rows = totals.index.union(peak.index)
        return totals.reindex(rows, fill_value=0).assign(
            peak_bytes=peak.reindex(rows, fill_value=0)
        )


def compare(before: Analysis, after: Analysis) -> Comparison:
    """Changes are after minus before, and null where what a side did not see may explain them."""
    totals = before.summary(), after.summary()
    on_device = any(each["peak_used_bytes"] or each["peak_unfollowed_bytes"] for each in totals)
    on_host = any(each["peak_host_bytes"] for each in totals)
    memory = HOST if on_host and not on_device else DEVICE
    sides = old, new = _Side(before, after, memory), _Side(after, before, memory)
    lines = _joint_lines(old, new)
    figures = pd.DataFrame(
        {
            name: pd.array([side.summary[figure] for figure in _SUMMARY], "Int64")
            for name, side in zip(SIDES, sides, strict=True)
        },
        index=pd.Index(_SUMMARY, name="figure"),
    )
    changes = [
        _change(sides, figure, *(figures.loc[[figure], name] for name in SIDES), is_total=True)
        for figure in _SUMMARY
    ]
    return Comparison(
        summary=figures.assign(change=pd.concat(changes)),
        by_kernel=_kernels(sides),
        by_line=_lines(sides, lines),
        findings=_findings(sides),
        lacks_source=old.lacks_source or new.lacks_source,
    )


def _change(
    sides: Sequence[_Side], figure: str, before: Any, after: Any, *, is_total: bool = False
) -> "pd.Series[Any]":
    """A figure that may be too low can prove that its side has more, and never that it has less."""
    change: pd.Series[Any] = after - before
    for side, is_lower in zip(sides, (change > 0, change < 0), strict=True):
        if side.may_be_low(figure, is_total=is_total):
            change = change.mask(is_lower.fillna(False))
    return change


def _places(frame: pd.DataFrame) -> list[Place | None]:
    return [
        None if pd.isna(file) or pd.isna(line) else (file, int(line))
        for file, line in zip(frame["file"], frame["line"], strict=True)
    ]


def _joint_lines(old: _Side, new: _Side) -> pd.DataFrame:
    """A row for each line of either trace. This also fills in the sides' `numbers`."""
    pairs: list[tuple[Line | None, Line | None]] = [
        *match_lines(old.lines.values(), new.lines.values())
    ]
    paired_old, paired_new = {line for line, _ in pairs}, {line for _, line in pairs}
    pairs += [(line, None) for line in dict.fromkeys(old.lines.values()) if line not in paired_old]
    pairs += [(None, line) for line in dict.fromkeys(new.lines.values()) if line not in paired_new]
    rows: dict[int, dict[str, Any]] = {-1: {"status": "same"}}
    for number, pair in enumerate(pairs):
        first, second = pair
        if first and second and (first in old.numbers or second in new.numbers):
            shared = old.numbers[first] if first in old.numbers else new.numbers[second]
            old.numbers[first] = new.numbers[second] = shared
            continue
        row = rows[number] = {"status": _status(*pair)}
        for name, side, line in zip(SIDES, (old, new), pair, strict=True):
            if line is not None:
                side.numbers[line] = number
                row |= {f"file_{name}": line.file, f"line_{name}": line.number}
                row |= {"source": line.text or row.get("source")}
    types = dict(source="string", status="category")
    types |= dict(file_before="string", line_before="Int64")
    types |= dict(file_after="string", line_after="Int64")
    return pd.DataFrame(list(rows.values()), list(rows), list(types)).astype(types)


def _status(old: Line | None, new: Line | None) -> str:
    if old is None or new is None:
        return "new" if old is None else "gone"
    if old.text and new.text and old.text != new.text:
        return "edited"
    return "same" if old.number == new.number else "moved"


def _side_by_side(
    sides: Sequence[_Side], frames: Sequence[pd.DataFrame], figures: Sequence[str]
) -> pd.DataFrame:
    """What a trace never did is 0 there. The greatest share of a total that changed comes first."""
    rows = frames[0].index.union(frames[1].index)
    columns, shares = {}, []
    for figure in figures:
        for name, side, frame in zip(SIDES, sides, frames, strict=True):
            values = frame[figure].astype("Int64")
            values = values.reindex(rows, fill_value=None if figure == "mean_ns" else 0)
            unknown = pd.Series(pd.NA, rows, "Int64")
            columns[f"{figure}_{name}"] = unknown if figure in side.unknown else values
        before, after = (columns[f"{figure}_{name}"] for name in SIDES)
        change = columns[f"{figure}_change"] = _change(sides, figure, before, after)
        if figure in ("gpu_ns", "host_wait_ns", "peak_bytes", "allocated_bytes"):
            shares.append(change.abs().fillna(0) / max(before.sum(), after.sum(), 1))
    order = sum(shares[1:], shares[0]).sort_values(ascending=False, kind="stable").index
    return pd.DataFrame(columns).loc[order]


def _kernels(sides: Sequence[_Side]) -> pd.DataFrame:
    kernels = [side.analysis.by_kernel.astype({"kernel": "string"}) for side in sides]
    frames = [frame.fillna({"kernel": "(unnamed)"}).set_index("kernel") for frame in kernels]
    return _side_by_side(sides, frames, _KERNEL_FIGURES).rename_axis("kernel").reset_index()


def _lines(sides: Sequence[_Side], lines: pd.DataFrame) -> pd.DataFrame:
    figures = _side_by_side(sides, [side.line_figures() for side in sides], _LINE_FIGURES)
    return pd.concat([lines.loc[figures.index], figures], axis=1).reset_index(drop=True)


def _findings(sides: Sequence[_Side]) -> pd.DataFrame:
    """A finding stays the same one while its kind, its line and its GPU do."""
    keyed, by_gpu = [], all(side.analysis.gpus.are_several for side in sides)
    for side in sides:
        found = side.findings.astype({"kind": "string", "file": "string"})
        found["row"] = pd.array(side.rows(found), "Int64")
        found["gpu"] = found["device"].fillna(-1) * by_gpu
        keyed.append(found.assign(nth=found.groupby(["kind", "row", "gpu"]).cumcount()))
    suffixes = ("_before", "_after")
    both = keyed[0].merge(
        keyed[1], "outer", ["kind", "row", "gpu", "nth"], suffixes=suffixes, indicator=True
    )
    rows: list[Any] = both.to_dict("records")
    judged = [_status_and_doubt(row, *sides) for row in rows]
    both["status"] = pd.Categorical([status for status, _ in judged], _FINDING_STATUSES)
    both["doubt"] = pd.array([doubt for _, doubt in judged], "string")
    for name in ("severity", "message", "fix", "device"):
        both[name] = both[f"{name}_after"].where(
            both["_merge"] != "left_only", both[f"{name}_before"]
        )
    paired = [f"{column}_{name}" for name in SIDES for column in _PLACE]
    paired += [f"{figure}_{name}" for figure in ("bytes", "duration_ns") for name in SIDES]
    columns = ["status", "kind", "severity", "severity_before", *paired, "message", "fix", "doubt"]
    columns.append("device")
    return both.sort_values(["status", "severity"], ignore_index=True)[columns]


def _status_and_doubt(row: dict[str, Any], old: _Side, new: _Side) -> tuple[str, str | None]:
    if row["_merge"] == "both":
        return "remains", None
    is_new = row["_merge"] == "right_only"
    other, name, found_in = (old, "earlier", "after") if is_new else (new, "later", "before")
    has_line = not pd.isna(row[f"file_{found_in}"])
    why = other.blind_spots.of_finding(row["kind"], row[f"stack_id_{found_in}"], has_line)
    doubt = why and f"The {name} trace could not have shown it: {why}."
    return "new" if is_new else "unchecked" if why else "gone", doubt
