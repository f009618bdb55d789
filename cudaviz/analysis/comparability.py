"""What one of two traces could not have shown, so that a comparison calls nothing unseen better."""

from typing import Any

import pandas as pd

from cudaviz.analysis import coverage
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.findings import failed_rules, findings
from cudaviz.analysis.libraries import library_name
from cudaviz.trace.columns import ints
from cudaviz.trace.pools import DEVICE, HOST, Pool, with_pools

# Two runs of one program differ this much in what their libraries take from the driver.
_SAME_UNFOLLOWED_BYTES = 32 * 2**20


class BlindSpots:
    """Those of `analysis`, as far as they matter beside `other`."""

    def __init__(self, analysis: Analysis, other: Analysis) -> None:
        self._analysis, self._other = analysis, other
        # What both traces leave unfollowed alike hides no change in the arrays that they follow.
        is_alike = (
            analysis.unfollowed.peak <= other.unfollowed.peak + _SAME_UNFOLLOWED_BYTES
            and other.unfollowed.matters
        )
        self._gaps = [
            gap
            for gap in coverage.gaps(analysis)
            if gap.is_whole or not (gap.is_unfollowed and is_alike)
        ]

    def may_be_low(self, figure: str, *, is_total: bool) -> bool:
        """Whether a figure may be too low. Totals and peaks also count dropped events."""
        if figure == "duration_ns":
            return not self._analysis.info.complete or self._analysis.info.ended_in_error
        return any(gap.may_lower(figure, is_total=is_total) for gap in self._gaps)

    def of_finding(self, kind: str, stack_id: Any, has_line: bool) -> str | None:
        """Why a finding of the other trace could not have been made in this one, if it is so."""
        if (rule := coverage.rule_of(kind)) in failed_rules(self._analysis):
            return f"the rule {rule} failed"
        topic = coverage.topic_of(kind)
        pool = self._pool_of(stack_id) if topic in coverage.OF_MEMORY else None
        if pool is not None and pool.memory == HOST:
            topic = coverage.HOST_ARRAYS
        # A rule that is not listed may read anything that the other trace has.
        unseen = {t for gap in coverage.gaps(self._other) if gap.is_whole for t in gap.topics}
        topics = {topic} if topic else set(coverage.TOPICS) - unseen
        found = (gap for gap in self._gaps if topics.intersection(gap.topics))
        if gap := max(found, key=lambda gap: gap.is_whole, default=None):
            missed = next(topic for topic in gap.topics if topic in topics)
            return f"it did not {'' if gap.is_whole else 'fully '}examine {missed} ({gap.why})"
        if topic in (*coverage.OF_MEMORY, coverage.HOST_ARRAYS):
            memory = HOST if topic == coverage.HOST_ARRAYS else DEVICE
            needed = {pool.library} if pool and pool.library else _followed(self._other, memory)
            for library in sorted(needed - _followed(self._analysis, memory)):
                return f"it does not follow {library_name(library)}'s memory"
        own = findings(self._analysis)
        if has_line and own["file"][own["kind"] == kind].isna().any():
            return "it has such a finding, without a line"
        return None

    def _pool_of(self, stack_id: Any) -> Pool | None:
        """That of the arrays which a stack of the other trace allocated."""
        pools = self._other.pools
        for name in () if pd.isna(stack_id) else ("ooms", "allocator", "baseline"):
            rows = self._other.stored(name)
            own = rows["pool"].filter(ints(rows, "stack_id", -1) == stack_id)
            found = [pools.get(pool) for pool in own.unique().to_pylist()]
            if arrays := [p for p in found if p.holds_arrays and p.memory in (DEVICE, HOST)]:
                return min(arrays, key=lambda pool: pool.memory != DEVICE)
        return None


def _followed(analysis: Analysis, memory: str) -> set[str]:
    """The libraries whose arrays a trace has, or would have if there had been any."""
    pools = with_pools(analysis.tables).stored("pools").to_pylist()
    own = (pool for pool in pools if pool["name"] in analysis.pools.arrays(memory))
    libraries = {pool["library"] for pool in own if pool["library"]}
    for source in analysis.info.sources:
        if source in ("snapshot", "kineto"):
            libraries.add("torch")
        elif source != "merged":  # An older merge does not say what it was made from.
            libraries.add("numpy" if memory == HOST else "cupy")
    return libraries
