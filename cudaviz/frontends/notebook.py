"""The recording of an IPython shell: each cell is a range, and errors get their verdicts."""

import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cudaviz._recording import (
    Recording,
    explain,
    fault_verdict,
    forks_verdict,
    record,
    set_modes,
    with_live_objects,
)
from cudaviz._trace import Trace, analysis_of
from cudaviz._util import internal_errors
from cudaviz.analysis.analysis import Analysis
from cudaviz.capture import _native
from cudaviz.capture.core import cells, lifecycle, stepping
from cudaviz.capture.core.ranges import Range
from cudaviz.capture.core.settings import MODES
from cudaviz.capture.driver import gpus
from cudaviz.errors import DeviceAssertionError, RecordingError
from cudaviz.live.feed import NEWEST_BYTES
from cudaviz.trace.columns import is_label
from cudaviz.trace.intervals import busy_ns
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables

NO_RECORDING = "Nothing has been recorded. Run `%cudaviz on`, or start a cell with `%%cudaviz`."
# For the GPU, before a trace is taken.
_PATIENCE_S = 10.0
_WORTH_KEEPING_NS = 1_000_000_000


class NotebookRecorder:
    def __init__(self, shell: Any) -> None:
        # The latest recording, which may have stopped.
        self.recording: Recording | None = None
        self.modes: dict[str, Any] = dict.fromkeys(MODES, False)
        self._cell_began_ns = 0
        # IPython's releases differ in whether a running cell has been counted yet.
        self.cell_number: int = shell.execution_count
        self._shell = shell
        self._cell_id: str | None = None
        self._ranges: list[Range | None] = []
        self._callbacks: list[Callable[[], None]] = []
        self._has_told_of_fault = False
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    @property
    def is_on(self) -> bool:
        return self.recording is not None and self.recording.active

    def on_change(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever a recording starts or stops."""
        self._callbacks.append(callback)

    def start(self, **chosen: bool) -> str | None:
        """Record from now on. A running recording goes on, with these modes.

        A stopped one makes way, and the sentence that is returned says where it went.
        """
        news = None
        modes: dict[str, Any] = dict.fromkeys(MODES, False) | chosen
        if self.recording is not None and self.recording.active:
            set_modes(self.recording, **modes)
        else:
            try:
                news = self._set_aside("The stopped recording")
            except OSError as error:
                raise RecordingError(
                    "A new recording would take the place of the stopped one, which could not be "
                    f"saved in the temporary folder: {os.strerror(error.errno or 0)}. Keep it with "
                    "`%cudaviz save FILE` if you need it, then run `%cudaviz clear`."
                ) from error
            self.recording = record(**modes)
            self._tell_of_change()
        self.modes = modes
        return news

    def description(self) -> str:
        """One line on what is being recorded, and what is not and why."""
        if why := gpus.why_no_gpu():
            return f"cudaviz is recording NumPy's allocations, as there is no GPU: {why}."
        names = [gpu.name for gpu in gpus.machine().gpus]
        where = names[0] if len(names) == 1 else f"{len(names)} GPUs"
        lacks = list(tracker.context.lacks.values()) if (tracker := lifecycle.current()) else []
        if importlib.util.find_spec("cupy") is None:
            lacks.append("CuPy is not installed: `%cudaviz doctor` has the command.")
        hints = lacks or ["`%cudaviz show` shows it."]
        return " ".join([f"cudaviz is recording on {where}.", *hints])

    def stop(self) -> None:
        if self.recording is None:
            return
        try:
            self.recording.stop()
        finally:
            self._tell_of_change()

    def clear(self) -> None:
        """Forget the events so far. Live blocks keep their lines."""
        old = self.recording
        self.recording = record(**self.modes) if self.is_on else None
        self._tell_of_change()
        if old is not None:
            old.stop()

    def trace(self) -> Trace:
        """Everything so far, with the holders and the ledger as they are now."""
        if self.recording is None:
            raise RecordingError(NO_RECORDING)
        if not self.is_on:
            return self.recording.trace
        if tracker := lifecycle.current():
            tracker.settle(_PATIENCE_S)
        return Trace(with_live_objects(analysis_of(self.recording.trace).tables))

    def analysis_of_cell(self, own: Tables) -> Analysis:
        """Of a cell's own recording, with the notebook's newest events if they have all of it."""
        # With children, each recording numbers the stacks in its own way.
        has_children = self.modes["children"] or own.stored("processes").num_rows > 1
        if self.recording is None or not self.recording.active or has_children:
            return Analysis(own)
        self.recording.feed.keep_newest(NEWEST_BYTES)
        newest = self.recording.feed.newest()
        begins_ns = newest.info.dropped.until_ns or newest.info.start_ns or 0
        return Analysis(own, notebook=newest if begins_ns < (own.info.start_ns or 0) else None)

    def close(self) -> None:
        for event, callback in (
            ("pre_run_cell", self._before_cell),
            ("post_run_cell", self._after_cell),
        ):
            with suppress(ValueError):
                self._shell.events.unregister(event, callback)
        try:
            self.stop()
        finally:
            cells.starts_ns.clear()
            self._rescue("The recording")

    def open_cell_range(self) -> None:
        """For a recording that starts inside a cell."""
        if self._ranges and self._ranges[-1] is None and self.is_on:
            self._ranges[-1] = cell = Range(f"In[{self.cell_number}]", "cell", self._cell_id)
            cell.open()
        if self._ranges and (tracker := lifecycle.current()):
            tracker.on_cell(is_running=True)

    def _set_aside(self, subject: str) -> str | None:
        """Save the recording unless it is empty. On disk it takes no memory and outlives Python."""
        if self.recording is None:
            return None
        trace = self.recording.trace
        if not _has_events(analysis_of(trace).tables):
            return None
        descriptor, path = tempfile.mkstemp(".cudaviz", time.strftime("cudaviz-%Y%m%d-%H%M%S-"))
        os.close(descriptor)
        try:
            trace.save(path)
        except BaseException:
            os.unlink(path)
            raise
        return f"{subject} was saved: `cudaviz.load({path!r})` opens it."

    def _rescue(self, subject: str) -> None:
        """For a recording that is about to go, whether or not it can be saved."""
        with internal_errors.suppressed("saving the recording"):
            try:
                news = self._set_aside(subject)
            except OSError as error:
                news = f"{subject} could not be saved. {error}"
            if news:
                print(news)

    def _tell_of_change(self) -> None:
        for callback in self._callbacks:
            callback()

    @stepping.unseen()
    def _before_cell(self, info: Any = None) -> None:
        # A cell may run another, which has an end of its own.
        self._ranges.append(None)
        # Without a number of its own, as the body of `%%capture`, it is a part of the outer one.
        if len(self._ranges) > 1 and not getattr(info, "store_history", True):
            return
        self._cell_began_ns = _native.now_ns()
        cells.starts_ns.append(self._cell_began_ns)
        self._cell_id = getattr(info, "cell_id", None)
        self.open_cell_range()

    @stepping.unseen()
    def _after_cell(self, result: Any = None) -> None:
        cell = self._ranges.pop() if self._ranges else None
        tracker = lifecycle.current()
        try:
            if tracker:
                tracker.flush()
                tracker.raise_unseen(may_wait=True)
        except DeviceAssertionError as error:
            self._fail_cell(result, error)
        finally:
            if tracker and not self._ranges:
                tracker.on_cell(is_running=False)
            if cell is not None:
                cell.close()
            self.cell_number = self._shell.execution_count
            if tracker:
                tracker.collect()
        self._print_verdict(getattr(result, "error_in_exec", None))

    def _fail_cell(self, result: Any, error: DeviceAssertionError) -> None:
        self._shell.showtraceback(
            (type(error), error.with_traceback(None), None), exception_only=True
        )
        self._shell.last_execution_succeeded = False
        if result is not None and result.error_in_exec is None:
            result.error_in_exec = error

    def _print_verdict(self, error: BaseException | None) -> None:
        if self.recording is None:
            return
        verdict = explain(self.recording, error) if error is not None else None
        # The user's code may have caught the error, or not have met it yet.
        tracker = lifecycle.current()
        is_new_fault = tracker and tracker.fatal_status and not self._has_told_of_fault
        if is_new_fault:
            self._has_told_of_fault = True
            if not getattr(error, "__notes__", None):
                verdict = verdict or fault_verdict(self.recording)
        # A Process prints its own traceback, and the cell goes on.
        has_failed_fork = tracker and tracker.context.failed_fork_ns >= self._cell_began_ns
        if has_failed_fork and not (verdict or getattr(error, "__notes__", None)):
            verdict = forks_verdict(self.recording, lambda _: True)
        if verdict:
            print(verdict, file=sys.stderr)
        if is_new_fault:
            self._rescue("A restart would end this recording, so a copy")


def _has_events(tables: Tables) -> bool:
    """Beyond the cells themselves, and the moments that any cell takes."""
    frames = {name for name in tables.filled if FRAMES[name].times} - {"ranges", "samples"}
    has_run = busy_ns(tables.stored("samples")) >= _WORTH_KEEPING_NS
    return bool(frames) or has_run or not is_label(tables.stored("ranges"), "kind", "cell").all()
