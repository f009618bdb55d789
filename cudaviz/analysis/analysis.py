"""All that is worked out from one trace."""

from typing import Any

import pandas as pd

from cudaviz.analysis.libraries import Libraries
from cudaviz.analysis.memory.dataflow import kernel_operands
from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.memory.line_runs import LineRuns
from cudaviz.analysis.memory.oom_causes import FailedRequest, failed_requests
from cudaviz.analysis.memory.peak import Peak
from cudaviz.analysis.memory.uses import Uses
from cudaviz.analysis.once import computed_once
from cudaviz.analysis.summary import summary
from cudaviz.analysis.time import breakdown
from cudaviz.analysis.time.account import TimeAccount
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.analysis.time.headline import Headline, headline
from cudaviz.analysis.time.idle import IdleTime
from cudaviz.analysis.time.stalls import Stalls, find_stalls
from cudaviz.analysis.time.waits import Waits
from cudaviz.analysis.time.work import Work
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.merging import by_process
from cudaviz.trace.pools import Pools
from cudaviz.trace.tables import Tables
from cudaviz.trace.unfollowed import Unfollowed


class Analysis(Tables):
    """A trace's tables, and the results that rules and views share. Never change one in place.

    `info` also tells of memory that is not followed, and gains a note if a rule fails. `tables`
    stays as it was recorded. Results refer to `tables` and never to the analysis, so that they
    are freed with it at once.
    """

    def __init__(self, tables: Tables) -> None:
        self.tables: Tables = tables.tables if isinstance(tables, Analysis) else tables
        # The same frames, and the same conversions of them.
        vars(self).update(vars(self.tables))
        del self.info

    @computed_once
    def info(self) -> TraceInfo:
        return self.unfollowed.described()

    @computed_once
    def unfollowed(self) -> Unfollowed:
        return Unfollowed(self.tables)

    def summary(self) -> dict[str, Any]:
        return self._figures | {"notes": " ".join(self.info.notes) or None}

    @computed_once
    def _figures(self) -> dict[str, Any]:
        return summary(self.tables.replace(self.info), self.unfollowed)

    @computed_once
    def pools(self) -> Pools:
        return Pools(self.tables)

    @computed_once
    def libraries(self) -> Libraries:
        return Libraries(self.tables)

    @computed_once
    def blocks(self) -> Lifetimes:
        return Lifetimes.of(self.tables, "block")

    @computed_once
    def segments(self) -> Lifetimes:
        return Lifetimes.of(self.tables, "segment")

    @computed_once
    def uses(self) -> Uses:
        return Uses(self.blocks)

    @computed_once
    def line_runs(self) -> LineRuns:
        return LineRuns(self.blocks)

    @computed_once
    def peak(self) -> Peak:
        return Peak(self.uses, self.line_runs)

    def of_each_process(self) -> list["Analysis"]:
        """For what is true of one process alone, such as its own peak."""
        return [self] if self.stored("processes").num_rows <= 1 else self._of_processes

    @computed_once
    def _of_processes(self) -> list["Analysis"]:
        return list(map(Analysis, by_process(self.tables)))

    @computed_once
    def kernel_operands(self) -> pd.DataFrame:
        return kernel_operands(self.uses, self.work)

    @computed_once
    def failed_requests(self) -> list[FailedRequest]:
        return failed_requests(self.tables)

    @computed_once
    def work(self) -> Work:
        return Work(self.stored("launches"), self.stored("copies"))

    @computed_once
    def waits(self) -> Waits:
        return Waits(self.tables, self.work)

    @computed_once
    def timeline(self) -> GpuTimeline:
        return GpuTimeline(self.tables, self.work, self.libraries)

    @computed_once
    def stalls(self) -> Stalls:
        return find_stalls(self.timeline, self.waits)

    @computed_once
    def account(self) -> TimeAccount:
        return TimeAccount(self.tables)

    @computed_once
    def idle(self) -> IdleTime:
        return IdleTime(self.timeline, self.account)

    @computed_once
    def headline(self) -> Headline | None:
        return headline(self.tables, self.account, self.libraries.own_work)

    @computed_once
    def by_kernel(self) -> pd.DataFrame:
        return breakdown.by_kernel(self.tables, self.waits)

    @computed_once
    def by_line(self) -> pd.DataFrame:
        return breakdown.by_line(self.tables, self.waits, self.account, self.peak.by_line())
