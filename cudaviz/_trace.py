"""The user's `Trace`: a thin face over the tables, with doors to the layers that read them.

The doors import when they are used, so that reading a frame loads no widget or plotting code.
"""

import os
from collections.abc import Iterable
from importlib import resources
from typing import TYPE_CHECKING, Any

import pandas as pd

from cudaviz._util.files import StrPath
from cudaviz._util.units import format_count
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.findings import findings
from cudaviz.analysis.memory.live_blocks import live_blocks
from cudaviz.analysis.memory.timeline import memory_timeline
from cudaviz.analysis.time.breakdown import by_device, by_stream
from cudaviz.analysis.time.functions import by_function
from cudaviz.errors import ArgumentError
from cudaviz.formats import container
from cudaviz.trace import stacks, window
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.public_frames import PublicFrames
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from cudaviz.views.diff import Diff
    from cudaviz.views.live.widget import TraceView

# From pandas 3 on, a shallow copy is enough to keep a caller's edits out of the trace.
_COPIES_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3


class Trace(PublicFrames):
    """An immutable recording. docs/frames.md describes its frames."""

    # The file that it was loaded from, by which a comparison names it.
    _path: str | None = None

    def __init__(self, tables: Tables) -> None:
        self._analysis = Analysis(tables)

    def __getstate__(self) -> dict[str, Tables]:
        return {"_tables": self._analysis.tables}

    def __setstate__(self, state: dict[str, Tables]) -> None:
        self._analysis = Analysis(state["_tables"])

    @property
    def _tables(self) -> Tables:
        """What a rule's `find` takes, for trying one out."""
        return self._analysis

    def __repr__(self) -> str:
        counts = (
            format_count(self._analysis.stored(frame).num_rows, noun, plural)
            for frame, noun, plural in (
                ("allocator", "allocator event", None),
                ("launches", "launch", "launches"),
                ("copies", "copy", "copies"),
                ("assertions", "failed assertion", None),
            )
        )
        return f"<cudaviz.Trace: {', '.join(counts)}>"

    @property
    def info(self) -> TraceInfo:
        """Where the trace came from, and what it lacks, as it was recorded."""
        return self._analysis.tables.info.replace(notes=self._analysis.info.notes)

    def summary(self) -> dict[str, Any]:
        """The key figures, as a flat dict that JSON can hold. Unknown figures are None."""
        return self._analysis.summary()

    def findings(self) -> pd.DataFrame:
        """What is wrong, on which line, at what cost and how to fix it, worst first."""
        return findings(self._analysis).copy()

    def memory_timeline(self, device: int | None = None, pool: str | None = None) -> pd.DataFrame:
        """Used, reserved, pinned and host bytes at the start and after each change."""
        return memory_timeline(self._analysis, device, pool)

    def live_blocks(
        self, at_ns: int | None = None, device: int | str | None = None
    ) -> pd.DataFrame:
        """The blocks that are live at `at_ns`, or at the peak of the fullest GPU or of `device`."""
        analysis = self._analysis
        if device is not None:
            analysis = analysis.of_device(device)
        elif at_ns is None:
            analysis = analysis.fullest()
        return live_blocks(analysis.uses, analysis.peak, at_ns)

    def by_kernel(self) -> pd.DataFrame:
        """Launches, GPU time, occupancy and estimated bandwidth for each kernel."""
        return self._analysis.by_kernel.copy()

    def by_kernel_line(self) -> pd.DataFrame:
        """Each line's share of its kernel and why it stalls. It needs `kernel_lines=True`."""
        return self._analysis.by_kernel_line.copy()

    def by_line(self) -> pd.DataFrame:
        """Launches, GPU time, host time, waits and bytes for each line of the user's code."""
        return self._analysis.by_line.copy()

    def by_function(self) -> pd.DataFrame:
        """Time and bytes for each of the user's functions, with its callees and without."""
        return by_function(self._analysis, self._analysis.account)

    def time_account(self, process: int | None = None, device: int | None = None) -> pd.DataFrame:
        """All of the duration, by part and line.

        `process` and `device` choose one of several. Without them, the GPU works while any does.
        """
        return self._analysis.account.frame(process, device)

    def by_stream(self) -> pd.DataFrame:
        """Busy, idle and overlapped time for each stream."""
        return by_stream(self._analysis, self._analysis.work)

    def by_device(self) -> pd.DataFrame:
        """Busy, idle and overlapped time for each process's device, and its peaks of memory."""
        analysis = self._analysis
        return by_device(analysis, analysis.work, analysis.unfollowed, analysis.gpus)

    def stack(self, id: int) -> pd.DataFrame:
        """The Python frames of a `stack_id`, outermost first."""
        return stacks.stack(self._analysis, id)

    def between(self, start_ns: int | None, end_ns: int | None) -> "Trace":
        """The events that touch a span of time. Memory live at its start is the baseline.

        None leaves that side of the span open.
        """
        return Trace(window.between(self._analysis.tables, start_ns, end_ns))

    def figure(
        self, view: str = "memory", *, by: str | None = None, device: int | str | None = None
    ) -> "Figure":
        """An ordinary plotly figure of "memory", "streams" or "assertions".

        `by` stacks memory by "library" or by "line". `device` chooses one GPU of several.
        """
        from cudaviz.views.figures import figure

        return figure(self._analysis, view, by, device)

    def show(self) -> "TraceView":
        """The interactive viewer, as a notebook widget."""
        from cudaviz.views.live.widget import TraceView

        return TraceView.of(self._analysis, wrap=Trace)

    def replay(self, seconds: float = 5.0) -> None:
        """Play the trace in a live view over `seconds`, labelled as a replay."""
        from cudaviz.views.live.replay import replay

        replay(self._analysis.tables, wrap=Trace, seconds=seconds)

    def save(self, path: StrPath) -> None:
        """Write a .cudaviz file. An earlier file at `path` survives a failure."""
        container.save(self._analysis.tables, path)

    def to_html(self, path: StrPath, *, source: bool = True) -> None:
        """Write the viewer as one offline file. `source=False` omits source text and folders."""
        from cudaviz.views.html.report import write_report

        write_report(self._analysis, path, source=source)

    def to_perfetto(self, path: StrPath) -> None:
        """Write Chrome trace JSON, which Perfetto and `cudaviz.load` open."""
        from cudaviz.formats.perfetto.writing import write_perfetto

        write_perfetto(self._analysis.tables, path)


def _frame(name: str) -> property:
    def read(trace: Trace) -> pd.DataFrame:
        return trace._analysis[name].copy(deep=not _COPIES_ON_WRITE)

    def refuse(trace: Trace, value: object) -> None:
        raise AttributeError(f"A Trace cannot be changed. Keep your {name} in a variable.")

    return property(read, refuse, doc=f"A copy of the frame {name}.")


for _name in (name for name, spec in FRAMES.items() if spec.public):
    setattr(Trace, _name, _frame(_name))


def load(
    path: StrPath, *, max_bytes: int | str | None = None, max_depth: int | None = None
) -> Trace:
    """Open a .cudaviz file, a PyTorch memory snapshot or a Kineto trace, told by content.

    `max_bytes` and `max_depth` replace the limits on unpacked size and on nesting.
    """
    from cudaviz.formats.reader import read_trace

    trace = Trace(read_trace(path, max_bytes=max_bytes, max_depth=max_depth))
    trace._path = os.fsdecode(path)
    return trace


def diff(before: Trace, after: Trace) -> "Diff":
    """What changed between two traces, by kernel and by line."""
    from cudaviz.views.diff import Diff

    return Diff(analysis_of(before), analysis_of(after), (before._path, after._path))


def merge(traces: Iterable[Trace]) -> Trace:
    """Traces of several processes as one, with their ids and addresses kept apart."""
    from cudaviz.trace.merging import merge_tables

    if isinstance(traces, Trace):
        raise ArgumentError("merge takes a list of traces, as in `cudaviz.merge([one, other])`.")
    return Trace(merge_tables([analysis_of(trace).tables for trace in traces]))


def demo() -> Trace:
    """A small recording, made on a real GPU, that ships with cudaviz."""
    with resources.as_file(resources.files("cudaviz") / "data" / "demo.cudaviz") as path:
        return load(path)


def analysis_of(trace: object) -> Analysis:
    """How the front ends get from a user's trace to what views and budgets take."""
    if not isinstance(trace, Trace):
        raise ArgumentError(
            f"Expected a Trace, but got a {type(trace).__name__}. "
            "Use `recording.trace`, or `cudaviz.load(path)` for a file."
        )
    return trace._analysis
