"""All that is worked out from one trace."""

from typing import Any

import pandas as pd

from cudaviz.analysis.gpu_figures import GpuFigures, gpu_figures
from cudaviz.analysis.kernels.figures import with_figures
from cudaviz.analysis.kernels.lines import by_kernel_line, listings, with_ncu_command
from cudaviz.analysis.kernels.traffic import long_launches, traffic
from cudaviz.analysis.libraries import Libraries
from cudaviz.analysis.memory.dataflow import kernel_operands
from cudaviz.analysis.memory.lifetimes import Lifetimes
from cudaviz.analysis.memory.line_runs import LineRuns
from cudaviz.analysis.memory.oom_causes import FailedRequest, failed_requests
from cudaviz.analysis.memory.peak import Peak
from cudaviz.analysis.memory.uses import Uses
from cudaviz.analysis.once import computed_once
from cudaviz.analysis.summary import memory_figures, summary
from cudaviz.analysis.time import breakdown
from cudaviz.analysis.time.account import TimeAccount
from cudaviz.analysis.time.gpu_timeline import GpuTimeline
from cudaviz.analysis.time.headline import Headline, headline
from cudaviz.analysis.time.idle import IdleTime
from cudaviz.analysis.time.stalls import Stalls, find_stalls
from cudaviz.analysis.time.waits import Waits
from cudaviz.analysis.time.work import Work
from cudaviz.trace.gpus import Gpus, common_device
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.memory import Owner
from cudaviz.trace.merging import before_exits, by_process
from cudaviz.trace.pools import Pools
from cudaviz.trace.tables import Tables
from cudaviz.trace.unfollowed import Unfollowed


class Analysis(Tables):
    """A trace's tables, and the results that rules and views share. Never change one in place.

    `info` also tells of memory that is not followed, and gains a note if a rule fails. `tables`
    stays as it was recorded. Results refer to `tables` and never to the analysis, so that they
    are freed with it at once.
    """

    def __init__(self, tables: Tables, gpu_name: str = "", notebook: Tables | None = None) -> None:
        """`gpu_name` is given for one GPU's part of a trace that has several.

        `notebook` is given for one run of a cell. It has that run's events, and earlier ones.
        """
        self.tables: Tables = tables.tables if isinstance(tables, Analysis) else tables
        # The same frames, and the same conversions of them.
        vars(self).update(vars(self.tables))
        del self.info
        self.gpu_name, self.notebook = gpu_name, notebook

    @computed_once
    def info(self) -> TraceInfo:
        return with_ncu_command(self.unfollowed.described(), self.tables)

    @computed_once
    def unfollowed(self) -> Unfollowed:
        return Unfollowed(self.tables)

    def summary(self) -> dict[str, Any]:
        return self._figures | {"notes": " ".join(self.info.notes) or None}

    @computed_once
    def _figures(self) -> dict[str, Any]:
        figures = summary(self.tables.replace(self.info), self.unfollowed, self.of_each_gpu())
        has_peak = figures["peak_used_bytes"] and not self.gpus.has_unplaced_peak
        return figures | {
            "peak_device": common_device(self.fullest().gpus.owners) if has_peak else None
        }

    @computed_once
    def gpus(self) -> Gpus:
        return Gpus(self.tables)

    def of_each_gpu(self) -> list["Analysis"]:
        """In the order of `gpus.all`, for what is true of one GPU alone, such as its peak."""
        return self._of_gpus if self.gpus.are_several else [self]

    @computed_once
    def _of_gpus(self) -> list["Analysis"]:
        return [Analysis(self.gpus.only(gpu.owners), gpu.name) for gpu in self.gpus.all]

    def fullest(self) -> "Analysis":
        """The part of the GPU whose peak is the trace's."""
        return self._of_gpus[self._fullest] if self.gpus.are_several else self

    @computed_once
    def _fullest(self) -> int:
        peaks = [memory_figures(each)["peak_used_bytes"] or 0 for each in self._of_gpus]
        return peaks.index(max(peaks))

    def of_owner(self, owner: Owner) -> "Analysis":
        """The part of the GPU that a process's device is."""
        parts = zip(self.gpus.all, self.of_each_gpu(), strict=False)
        return next((part for gpu, part in parts if owner in gpu.owners), self)

    def of_device(self, device: object) -> "Analysis":
        """The part of the GPU that a user's argument names, by its number or by its name."""
        return self.of_each_gpu()[self.gpus.all.index(self.gpus.chosen(device))]

    @computed_once
    def gpu_figures(self) -> list[GpuFigures]:
        """Empty unless there are several: the summary's figures are those of an only GPU."""
        parts = zip(self.gpus.all, self._of_gpus, strict=True) if self.gpus.are_several else ()
        return [
            gpu_figures(self.gpus, gpu, own.tables.replace(info), own.unfollowed)
            for gpu, own in parts
            for info in [own.tables.info.replace(lacks=self.info.lacks)]
        ]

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
        if self.gpus.are_several:
            return self.fullest().peak
        return Peak(self.uses, self.line_runs, self.gpu_name)

    def before_exits(self) -> "Analysis":
        """As if each child process still held what it had when it ended."""
        tables = before_exits(self.tables)
        return self if tables is self.tables else Analysis(tables)

    def of_each_process(self) -> list["Analysis"]:
        """For what is true of one process alone, such as its own peak."""
        return [self] if self.stored("processes").num_rows <= 1 else self._of_processes

    @computed_once
    def _of_processes(self) -> list["Analysis"]:
        return list(map(Analysis, by_process(before_exits(self.tables))))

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
        return TimeAccount(self.tables, self.libraries)

    @computed_once
    def idle(self) -> IdleTime:
        return IdleTime(self.timeline, self.account)

    @computed_once
    def headline(self) -> Headline | None:
        return headline(self.tables, self.account, self.libraries, self.gpu_figures)

    @computed_once
    def by_kernel(self) -> pd.DataFrame:
        times = breakdown.by_kernel(self.tables, self.waits)
        return with_figures(times, self.timeline, self.long_launches, self.traffic)

    @computed_once
    def long_launches(self) -> pd.DataFrame:
        return long_launches(self.timeline)

    @computed_once
    def traffic(self) -> pd.DataFrame:
        return traffic(self.long_launches, self.timeline, lambda: (self.uses, self.kernel_operands))

    @computed_once
    def kernel_listings(self) -> pd.DataFrame:
        return listings(self.tables)

    @computed_once
    def by_kernel_line(self) -> pd.DataFrame:
        return by_kernel_line(self.tables)

    @computed_once
    def by_line(self) -> pd.DataFrame:
        return breakdown.by_line(self.tables, self.waits, self.account, self.peak.by_line())
