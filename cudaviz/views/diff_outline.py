"""What a comparison shows, whether as text or as a page."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import pandas as pd

from cudaviz._util.units import format_bytes, format_duration
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.comparability import BlindSpots
from cudaviz.analysis.coverage import examined
from cudaviz.analysis.diff import SIDES, Comparison
from cudaviz.analysis.gpu_figures import failures
from cudaviz.analysis.kernel_names import KernelNames
from cudaviz.trace import caveats
from cudaviz.trace.columns import is_label
from cudaviz.trace.info import SOURCE_NAMES, TIMES
from cudaviz.trace.pools import Pools
from cudaviz.trace.stacks import file_name, place
from cudaviz.trace.tables import Tables
from cudaviz.views.text.layout import printable_path

_FIGURES = {
    "peak_used_bytes": "Peak GPU memory",
    "peak_reserved_bytes": "Peak reserved",
    "final_used_bytes": "GPU memory at the end",
    "peak_unfollowed_bytes": "Peak not followed",
    "peak_host_bytes": "Peak {host} memory",
    "final_host_bytes": "{host} memory at the end",
    "duration_ns": "Duration",
    "busy_ns": "GPU busy",
    "launches": "Launches",
    "host_wait_ns": "Host waiting",
    "syncs": "Syncs",
    "copy_bytes": "Copied",
    "assertions": "Failed assertions",
}
_OF_ONE_GPU = (
    "peak_used_bytes",
    "peak_reserved_bytes",
    "final_used_bytes",
    "peak_unfollowed_bytes",
)
_LINE_SECTIONS = {
    "peak_bytes": "Memory at the peak{gpu}, by line",
    "gpu_ns": "GPU time, by line",
    "host_wait_ns": "Host waiting, by line",
    "allocated_bytes": "Allocated in all, by line",
}
# Some profilers count from the machine's start. This is in 2001.
_EARLIEST_DATE_NS = 10**18
# A row that changed by less than this share of its section's total is left to the frames.
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Change:
    """One figure on both sides. None is unknown."""

    figure: str
    before: int | None
    after: int | None
    label: str
    detail: str = ""
    # False if what one side did not see may explain the difference.
    is_comparable: bool = True

    @property
    def difference(self) -> int | None:
        if self.before is None or self.after is None or not self.is_comparable:
            return None
        return self.after - self.before

    def say(self, value: int | None) -> str:
        return "unknown" if value is None else self._format(value)

    def say_difference(self) -> str:
        if self.difference is None and None not in (self.before, self.after):
            return "not comparable"
        if not self.difference:
            return "" if self.difference is None else "same"
        amount = f"{'+' if self.difference > 0 else '-'}{self._format(abs(self.difference))}"
        if not (self.before and self.after):
            return amount
        percent = max(100 * self.difference / self.before, -99.9)
        if percent >= 900:
            return f"{amount} ({self.after / self.before:,.0f}x)"
        # Rounding must not turn a small change into none, nor a large one into all.
        decimals = 1 if abs(percent) < 1 or percent < -99 else 0
        return f"{amount} ({percent:+.{decimals}f}%)"

    @property
    def _format(self) -> Callable[[int], str]:
        if self.figure.endswith("bytes"):
            return format_bytes
        return format_duration if self.figure.endswith("_ns") else "{:,}".format


@dataclass(frozen=True)
class Section:
    title: str
    changes: list[Change]
    left_out: int = 0


@dataclass(frozen=True)
class FindingChange:
    status: str
    severity: str
    heading: str
    message: str
    fix: str
    doubt: str


@dataclass(frozen=True)
class Side:
    """One of the two traces."""

    name: str
    about: str


@dataclass(frozen=True)
class Outline:
    sides: list[Side]
    figures: list[Change]
    notes: list[str]
    findings: list[FindingChange]
    sections: list[Section]
    # What stands in the place of findings where neither trace has one.
    no_findings: list[str]


def outline(
    comparison: Comparison,
    before: Analysis,
    after: Analysis,
    paths: tuple[str | None, str | None],
    most_rows: int,
) -> Outline:
    """`paths` are the files that the traces were loaded from."""
    host = " or ".join(dict.fromkeys(Pools(side).host_libraries for side in (before, after)))
    figures = [
        Change(
            name,
            _known(row["before"]),
            _known(row["after"]),
            label.format(host=host),
            is_comparable=_known(row["change"]) is not None,
        )
        for name, label in _FIGURES.items()
        if "unfollowed" not in name or before.unfollowed.matters or after.unfollowed.matters
        for row in [comparison.summary.loc[name]]
    ]
    fullest = ""
    if before.gpus.are_several or after.gpus.are_several:
        figures, fullest = _by_gpu(figures, before, after), " of the fullest GPU"

    def name_line(row: Any) -> tuple[str, str]:
        return _where(row, before, after), "" if pd.isna(row.source) else row.source

    sections = [
        _section(title.format(gpu=fullest), comparison.by_line, figure, name_line, most_rows)
        for figure, title in _LINE_SECTIONS.items()
    ]
    # Over both traces, as a name may have a namesake only on the other side.
    name_kernel = partial(_name_kernel, KernelNames(comparison.by_kernel["kernel"]))
    kernels = _section(
        "GPU time, by kernel", comparison.by_kernel, "gpu_ns", name_kernel, most_rows
    )
    sections.insert(1, kernels)
    found: list[Any] = list(comparison.findings.itertuples())
    names = [path and printable_path(file_name(path, filter(None, paths))) for path in paths]
    return Outline(
        list(map(_side, (before, after), names)),
        [change for change in figures if change.before or change.after],
        _notes(comparison, before, after),
        [_finding(row, before, after) for row in found],
        [section for section in sections if section.changes],
        _no_findings(before, after),
    )


def _side(tables: Tables, file: str | None) -> Side:
    info, ranges = tables.info, tables.stored("ranges")
    labels = ranges.filter(is_label(ranges, "kind", "cell"))["name"].drop_null().to_pylist()
    ran = " to ".join(dict.fromkeys(labels[:1] + labels[-1:]))
    start_ns = 0 if TIMES in info.lacks else info.start_ns or 0
    date = datetime.fromtimestamp(start_ns // 10**9, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    facts = [file, info.title, ran, SOURCE_NAMES.get(info.source, "Trace")]
    facts += [device.get("name") for device in info.devices]
    name, *about = dict.fromkeys(filter(None, [*facts, date * (start_ns >= _EARLIEST_DATE_NS)]))
    return Side(name, " · ".join(about))


def _by_gpu(figures: list[Change], before: Analysis, after: Analysis) -> list[Change]:
    """The peak of the fullest GPU, and then that of each."""
    peak, *rest = (
        replace(change, label=f"{change.label}, fullest GPU")
        if change.figure in _OF_ONE_GPU
        else change
        for change in figures
    )
    old, new = map(_peaks, (before, after))
    each = [
        Change(peak.figure, old.get(name), new.get(name), f"Peak on {name}") for name in old | new
    ]
    # A side that may have missed memory cannot prove that it has less.
    may_be_low = [
        BlindSpots(*sides).may_be_low(peak.figure, is_total=True)
        for sides in ((before, after), (after, before))
    ]
    each = [replace(c, is_comparable=not may_be_low[(c.difference or 0) < 0]) for c in each]
    return [peak, *each, *rest]


def _peaks(side: Analysis) -> dict[str, int | None]:
    if side.gpus.are_several:
        return {gpu.name: gpu.peak_used_bytes for gpu in side.gpu_figures}
    return {gpu.name: side.summary()["peak_used_bytes"] for gpu in side.gpus.all}


def _no_findings(before: Analysis, after: Analysis) -> list[str]:
    old, new = examined(before), examined(after)
    sides = [old] if old == new else [f"Before. {old}", f"After. {new}"]
    return ["No findings, before or after.", *sides]


def _known(value: Any) -> int | None:
    return None if pd.isna(value) else int(value)


def _section(
    title: str, frame: pd.DataFrame, figure: str, name: Callable[[Any], tuple[str, str]], most: int
) -> Section:
    before, after = (f"{figure}_{side}" for side in SIDES)
    sizes = frame[f"{figure}_change"].abs().fillna(0).sort_values(ascending=False, kind="stable")
    matters = sizes[sizes > _LEAST_SHARE * max(frame[before].sum(), frame[after].sum())]
    rows: list[Any] = list(frame.loc[matters.index[:most]].itertuples())
    changes = [
        Change(figure, int(getattr(row, before)), int(getattr(row, after)), *name(row))
        for row in rows
    ]
    return Section(title, changes, len(matters) - len(changes))


def _name_kernel(names: KernelNames, row: Any) -> tuple[str, str]:
    counts = dict.fromkeys(f"{count:,}" for count in (row.launches_before, row.launches_after))
    noun = "launch" if list(counts) == ["1"] else "launches"
    return f"{' to '.join(counts)} {noun}", names(row.kernel)


def _where(row: Any, before: Tables, after: Tables) -> str:
    old, new = (
        place(before, row.file_before, row.line_before),
        place(after, row.file_after, row.line_after),
    )
    if pd.isna(row.file_after):
        return old if pd.isna(row.file_before) else f"{old} (gone)"
    if pd.isna(row.file_before):
        return f"{new} (new)"
    remarks = ["edited"] if row.status == "edited" else []
    if row.line_before != row.line_after:
        remarks.append(f"was {row.line_before}")
    return f"{new} ({', '.join(remarks)})" if remarks else new


def _finding(row: Any, before: Analysis, after: Analysis) -> FindingChange:
    tables, file, line = after, row.file_after, row.line_after
    if row.status in ("gone", "unchecked"):
        tables, file, line = before, row.file_before, row.line_before
    heading = row.kind if pd.isna(file) else f"{row.kind} at {place(tables, file, line)}"
    if tables.gpus.are_several and pd.notna(row.device):
        heading += f", on GPU {row.device}"
    if row.status == "remains" and row.severity != row.severity_before:
        heading += f" (was {row.severity_before})"
    doubt = "" if pd.isna(row.doubt) else row.doubt
    return FindingChange(row.status, row.severity, heading, row.message, row.fix, doubt)


def _notes(comparison: Comparison, before: Analysis, after: Analysis) -> list[str]:
    old, new = (failures(s.gpu_figures) + caveats.sentences(s.info) for s in (before, after))
    notes = [sentence for sentence in old if sentence in new]
    notes += [f"Before: {sentence}" for sentence in old if sentence not in new]
    notes += [f"After: {sentence}" for sentence in new if sentence not in old]
    if comparison.lacks_source:
        notes.append("Lines with no source text were matched by their function and what they did.")
    return notes
