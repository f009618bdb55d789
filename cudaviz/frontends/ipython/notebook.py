"""The recording of an IPython shell: each cell is a range, and errors get their verdicts."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cudaviz._recording import Recording, explain, fault_verdict, record, with_live_objects
from cudaviz._trace import Trace
from cudaviz.capture.core import cells, status
from cudaviz.capture.core.ranges import Range
from cudaviz.errors import DeviceAssertionError, RecordingError

NO_RECORDING = "Nothing has been recorded. Run `%cudaviz on`, or start a cell with `%%cudaviz`."


class NotebookRecorder:
    def __init__(self, shell: Any) -> None:
        # The latest recording, which may have stopped.
        self.recording: Recording | None = None
        self.has_checks = False
        # IPython's releases differ in whether a running cell has been counted yet.
        self.cell_number: int = shell.execution_count
        self._shell = shell
        self._cell_id: str | None = None
        self._ranges: list[Range | None] = []
        self._checking: Recording | None = None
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

    def start(self, checks: bool = False) -> None:
        """Record from now on. A running recording goes on, with checks turned on or off."""
        if not self.is_on:
            self.recording = record()
            self._tell_of_change()
        if checks and self._checking is None:
            # Checks are shared while any recording wants them. This one keeps next to nothing.
            self._checking = record(checks=True, max_bytes="1 MB")
        elif not checks:
            self._stop_checks()
        self.has_checks = checks

    def stop(self) -> None:
        if self.recording is None:
            return
        try:
            self._stop_checks()
        finally:
            try:
                self.recording.stop()
            finally:
                self._tell_of_change()

    def clear(self) -> None:
        """Forget the events so far. Live blocks keep their lines."""
        old = self.recording
        self.recording = record() if self.is_on else None
        self._tell_of_change()
        if old is not None:
            old.stop()

    def trace(self) -> Trace:
        """Everything so far, with the holders and the ledger as they are now."""
        if self.recording is None:
            raise RecordingError(NO_RECORDING)
        if not self.is_on:
            return self.recording.trace
        status.wait_briefly_for_gpu()
        return Trace(with_live_objects(self.recording.trace._tables))

    def close(self) -> None:
        for event, callback in (
            ("pre_run_cell", self._before_cell),
            ("post_run_cell", self._after_cell),
        ):
            with suppress(ValueError):
                self._shell.events.unregister(event, callback)
        self.stop()

    def open_cell_range(self) -> None:
        """For a recording that starts inside a cell."""
        if self._ranges and self._ranges[-1] is None and self.is_on:
            self._ranges[-1] = cell = Range(f"In[{self.cell_number}]", "cell", self._cell_id)
            cell.open()

    def _stop_checks(self) -> None:
        checking, self._checking, self.has_checks = self._checking, None, False
        if checking is not None:
            checking.stop()

    def _tell_of_change(self) -> None:
        for callback in self._callbacks:
            callback()

    def _before_cell(self, info: Any = None) -> None:
        # A cell may run another, which has an end of its own.
        self._ranges.append(None)
        self._cell_id = getattr(info, "cell_id", None)
        if self._cell_id:
            cells.ids[self.cell_number] = self._cell_id
        compiler, code = self._shell.compile, getattr(info, "raw_cell", None)
        if code and not hasattr(compiler, "_filename_map"):
            cells.counts[compiler.get_code_name(code, code, self.cell_number)] = self.cell_number
        self.open_cell_range()

    def _after_cell(self, result: Any = None) -> None:
        cell = self._ranges.pop() if self._ranges else None
        try:
            status.finish_cell()
        except DeviceAssertionError as error:
            self._fail_cell(result, error)
        finally:
            if cell is not None:
                cell.close()
            self.cell_number = self._shell.execution_count
            status.collect()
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
        if status.is_context_dead() and not self._has_told_of_fault:
            self._has_told_of_fault = True
            if not getattr(error, "__notes__", None):
                verdict = verdict or fault_verdict(self.recording)
        if verdict:
            print(verdict, file=sys.stderr)
