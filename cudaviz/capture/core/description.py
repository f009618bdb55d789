"""What one recording says of itself, beside its rows."""

from cudaviz._util import internal_errors
from cudaviz._util.units import format_count
from cudaviz.capture import _native
from cudaviz.capture.core.family import Family
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.driver import gpus
from cudaviz.trace.info import (
    DEVICE_MEMORY,
    GPU_ACTIVITY,
    HOST_MEMORY,
    IN_PART,
    KERNEL_LINES,
    OPERANDS,
    SAMPLES,
    TraceInfo,
)

_NO_HOST = "NumPy arrays were not recorded. `record(host=True)` adds them."
_TABLES_FULL = (
    "There were too many distinct stacks, names or shapes for max_bytes, so some later events have "
    "none."
)
_NOT_FOLLOWED = (
    "{} used the GPU, and that work is not in this trace. To follow child processes, use "
    "`record(children=True)`, `cudaviz run --children` or `%cudaviz on --children`."
)
_NOT_JOINED = (
    "{} used the GPU without joining this recording. A child joins if it is a Python with cudaviz "
    "that starts during the recording, with the parent's environment and without -I, -E or -S."
)


class Description:
    def __init__(self, settings: Settings) -> None:
        # What all the recordings of the process say.
        self.shared = TraceInfo()
        self.notes: dict[str, None] = {}
        self.was_cut_short = self.ended_in_error = self.ends_with_program = False
        self._switches: dict[str, str] = {}
        instead = ", so NumPy's allocations are recorded" if settings.host else ""
        self._no_gpu = f"There is no GPU ({gpus.why_no_gpu()}){instead}."

    def listen_to(self, context: SourceContext) -> None:
        """Only what is noted from now on belongs to this recording."""
        self._context = context
        self._earlier_notes = context.notes.copy()
        self._earlier_errors = internal_errors.of_process.copy()

    def info(
        self, settings: Settings, reading: _native.Reading, family: Family | None, is_last: bool
    ) -> TraceInfo:
        lacks = self._lacks(settings)
        info = self.shared.replace(
            switches=self._switches_so_far(settings, lacks),
            start_ns=reading.start_ns,
            end_ns=reading.end_ns if is_last else None,
            complete=not self.was_cut_short,
            ended_in_error=self.ended_in_error,
            ends_with_program=self.ends_with_program and is_last,
            lacks=lacks,
            notes=self._notes(reading.untimed),
            lost_events=reading.lost,
        )
        seen_at = self._context.gpu_children
        unseen = {pid for pid, ns in seen_at.copy().items() if ns >= reading.start_ns}
        if family is not None:
            info = family.children.described(info)
            unseen -= family.children.pids
        if not unseen or settings.uplink is not None:
            return info
        some = format_count(len(unseen), "child process", "child processes")
        if not settings.children:
            return info.replace(notes=(*info.notes, _NOT_FOLLOWED.format(some)))
        keys = (what + IN_PART for what in (GPU_ACTIVITY, DEVICE_MEMORY))
        return info.replace(lacks=dict.fromkeys(keys, _NOT_JOINED.format(some)) | info.lacks)

    def _notes(self, untimed: int) -> tuple[str, ...]:
        if _native.tables_overflowed():
            self.notes[_TABLES_FULL] = None
        errors = internal_errors.of_process.copy() - self._earlier_errors
        notes = [*self.notes, *self._context.notes.copy() - self._earlier_notes]
        notes += internal_errors.notes(errors)
        if untimed:
            launches = format_count(untimed, "launch", "launches")
            notes.append(f"The GPU gave no times for {launches}, which GPU time leaves out.")
        return tuple(notes)

    def _lacks(self, settings: Settings) -> dict[str, str]:
        lacks = self.shared.lacks | ({} if settings.host else {HOST_MEMORY: _NO_HOST})
        if not settings.kernel_lines and self._switches.get(KERNEL_LINES, "off") == "off":
            lacks.pop(KERNEL_LINES, None)
        if self.shared.source == "numpy":
            lacks |= dict.fromkeys((DEVICE_MEMORY, GPU_ACTIVITY), self._no_gpu)
        return lacks

    def _switches_so_far(self, settings: Settings, lacks: dict[str, str]) -> dict[str, str]:
        now = dict(assertions=settings.assertions != "off", checks=settings.checks)
        now |= dict(nans=settings.nans, kernel_lines=settings.kernel_lines)
        now[SAMPLES] = SAMPLES not in lacks
        now[OPERANDS] = _native.records_operands() and OPERANDS not in lacks
        for name, is_on in now.items():
            state = "on" if is_on else "off"
            self._switches[name] = state if self._switches.get(name, state) == state else "in part"
        return dict(self._switches)
