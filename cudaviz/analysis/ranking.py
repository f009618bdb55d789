"""Which findings stay where several are about one line, and in what order they come."""

from collections import defaultdict
from collections.abc import Iterable
from typing import get_args

import pandas as pd

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding, Severity

# The kinds about time, the most specific first.
_OF_TIME = (
    "scalar_work",
    "round_trip",
    "compile_time",
    "pool_churn",
    "default_stream_barrier",
    "shared_stream",
    "pageable_copy",
    "repeated_upload",
    "hidden_sync",
    "small_grid",
    "slow_kernel",
    "real_fft",
    "unfused",
    "launch_bound",
    "waiting_for_kernel",
    "host_bound",
)
# At one line these are two views of one problem, of which the first in the order stays.
_TWINS = ({"temporaries", "unfused"}, {"leak", "stale_array"})
# A specific cause must not hide one that costs this many times as much.
_OUTWEIGHS = 3


def ranked(found: Iterable[Finding], analysis: Analysis) -> list[Finding]:
    """By severity, and then by the share of the time or of the peak that each is about."""
    found = _one_for_each_line(list(found))
    has_gains = any(_or_zero(f.saves_ns) or _or_zero(f.saves_bytes) for f in found)
    duration_ns = max(analysis.account.running_ns, 1) if has_gains else 1
    peak_bytes = 1
    if has_gains and any(
        _or_zero(finding.bytes) and finding.kind not in _OF_TIME for finding in found
    ):
        figures = analysis.summary()
        peak_bytes = figures["peak_reserved_bytes"] or figures["peak_used_bytes"] or 1

    def order(finding: Finding) -> tuple[float, ...]:
        saves_ns, size, took_ns = map(
            _or_zero, (finding.saves_ns, finding.bytes, finding.duration_ns)
        )
        share = 0 if finding.kind in _OF_TIME else size / peak_bytes
        if pd.notna(finding.saves_bytes) and (
            finding.kind not in _OF_TIME or analysis.peak.is_worth_a_warning(finding.saves_bytes)
        ):
            share = finding.saves_bytes / max(analysis.peak.bytes, 1)
        share = max(saves_ns / duration_ns, share)
        severity = get_args(Severity).index(finding.severity)
        return severity, not finding.actionable, -share, -took_ns, -size

    return _without_twins(sorted(found, key=order))


def _without_twins(found: list[Finding]) -> list[Finding]:
    kept: list[Finding] = []
    for finding in found:
        earlier = (other for other in kept if {other.kind, finding.kind} in _TWINS)
        if not any(_lines(other) & _lines(finding) and _meet(other, finding) for other in earlier):
            kept.append(finding)
    return kept


def _meet(one: Finding, other: Finding) -> bool:
    """Whether they can be about the same GPU. One line may have another problem on each."""
    return None in (one.device, other.device) or one.device == other.device


def _lines(finding: Finding) -> set[tuple[str | None, int | None]]:
    return {(finding.file, finding.line), *finding.covers}


def _or_zero(figure: int | None) -> int:
    """A rule may also give pandas' NA."""
    return 0 if pd.isna(figure) else int(figure)


def _one_for_each_line(found: list[Finding]) -> list[Finding]:
    rivals: dict[object, list[Finding]] = defaultdict(list)
    for finding in found:
        if finding.kind in _OF_TIME and finding.file and finding.actionable:
            for line in _lines(finding):
                rivals[line].append(finding)
    beaten: set[int] = set()
    for finding in sorted((f for each in rivals.values() for f in each), key=_specificity):
        others = (other for other in rivals[finding.file, finding.line] if id(other) not in beaten)
        others = (other for other in others if other.kind != finding.kind and _meet(other, finding))
        if any(_beats(other, finding) for other in others):
            beaten.add(id(finding))
    return [finding for finding in found if id(finding) not in beaten]


def _specificity(finding: Finding) -> int:
    return _OF_TIME.index(finding.kind)


def _beats(one: Finding, other: Finding) -> bool:
    if one.severity != other.severity:
        return one.severity == "warning"
    gain, others_gain = (f.duration_ns if f.saves_ns is None else f.saves_ns for f in (one, other))
    if _specificity(one) < _specificity(other):
        return _OUTWEIGHS * (gain or 0) >= (others_gain or 0)
    return (gain or 0) > _OUTWEIGHS * (others_gain or 0)
