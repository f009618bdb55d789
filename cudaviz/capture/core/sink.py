"""One recording's share of what the tracker collects."""

import threading
import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz._util import internal_errors
from cudaviz._util.files import WriteError
from cudaviz._util.units import format_count
from cudaviz.capture import _native
from cudaviz.capture.core.family import Family
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.driver import gpus
from cudaviz.live.spool import Spool
from cudaviz.live.store import Store
from cudaviz.trace.columns import ints, is_label, with_columns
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
from cudaviz.trace.pools import HOST
from cudaviz.trace.tables import Tables, concat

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
# A stack or name is held by the native recorder, the decoder and the store.
_COPIES_OF_A_TABLE = 3


class Sink:
    def __init__(self, settings: Settings, on_full_disk: Callable[["Sink", str], None]) -> None:
        self.settings = settings
        self.notes: dict[str, None] = {}
        self.store = Store(TraceInfo(), settings.max_bytes)
        self.has_ended = self.was_cut_short = self.ended_in_error = self.ends_with_program = False
        self._on_full_disk = on_full_disk
        self._start_ns = time.time_ns()
        self._shared_info = TraceInfo()
        self._lost = self._untimed = 0
        self.spool = None if settings.path is None else Spool(settings.path, TraceInfo())
        self._is_spooling = self.spool is not None
        self.family: Family | None = None
        self._switches: dict[str, str] = {}
        instead = ", so NumPy's allocations are recorded" if settings.host else ""
        self._no_gpu = f"There is no GPU ({gpus.why_no_gpu()}){instead}."

    def listen_to(self, context: SourceContext) -> None:
        """Only what is noted from now on belongs to this recording."""
        self._context = context
        self._earlier_notes = context.notes.copy()
        self._earlier_errors = internal_errors.of_process.copy()

    def invite_children(self) -> None:
        """On the pump's thread. Or stop inviting, as the settings say."""
        if self.settings.children:
            self.family = self.family or Family(len(self.store.lasting().stored("stacks")))
            self.family.invite(self.settings.for_children())
        elif self.family is not None:
            self.family.stop_inviting()

    def begin(self, start_ns: int, state: Tables) -> None:
        self._start_ns = start_ns
        self.add(state)

    def add(self, batch: Tables, lost: int = 0, earliest_call_ns: int = 0) -> None:
        if self.has_ended:
            return
        self._shared_info, self._lost = batch.info, self._lost + lost
        self.store.outside_bytes = _COPIES_OF_A_TABLE * _native.table_bytes()
        if _native.tables_overflowed():
            self.notes[_TABLES_FULL] = None
        self._keep(self.own_share(batch, earliest_call_ns))

    def end(self, outstanding: Tables, end_ns: int) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        self._keep(self.own_share(outstanding), end_ns=max(end_ns, self._start_ns))
        self.store.listeners = []

    def abandon(self) -> None:
        """For a forked child, where the file and the listeners are the parent's."""
        self.has_ended = True
        if self.spool is not None:
            self.spool.abandon()
        if self.family is not None:
            self.family.abandon()
        self.store.lock = threading.RLock()
        self.store.listeners = []

    def discard_file(self) -> None:
        """For a recording that could not start, which must not cost an earlier file."""
        self._is_spooling = False
        if self.spool is not None:
            self.spool.discard()

    def own_share(self, batch: Tables, earliest_call_ns: int = 0) -> Tables:
        """`batch` without what only another recording, or an earlier time, should have."""
        changed, pools = {}, [*self._context.pools.values()]
        unwanted = [str(p.name) for p in pools if p.memory == HOST and not self.settings.host]
        for name, rows in batch.filled.items():
            if name in ("launches", "copies") and earliest_call_ns < self._start_ns:
                changed[name] = rows.filter(
                    ints(rows, "launch_ns", self._start_ns) >= self._start_ns
                )
            elif name in ("allocator", "baseline") and unwanted:
                changed[name] = rows.filter(~is_label(rows, "pool", *unwanted))
            elif name == "pools" and unwanted:
                changed[name] = rows.filter(~is_label(rows, "memory", HOST))
            elif name == "samples" and pc.min(rows["start_ns"]).as_py() < self._start_ns:
                changed[name] = _from_then_on(rows, self._start_ns)
            elif name == "ranges":
                starts = pc.max_element_wise(rows["start_ns"], self._start_ns)
                changed[name] = with_columns(rows, start_ns=starts)
        batch = batch.replace(None, **changed) if changed else batch
        return self.family.children.of_parent(batch) if self.family else batch

    def _keep(self, batch: Tables, end_ns: int | None = None) -> None:
        self._untimed += batch.stored("launches")["end_ns"].null_count
        if self.family and (parts := self.family.close() if end_ns else self.family.take()):
            batch = concat([batch, *parts], batch.info)
        batch = batch.replace(self._with_children(self._info(end_ns)))
        _native.yield_gil()
        self.store.add(batch)
        if self.settings.uplink is not None:
            self.settings.uplink.add(batch)
        if self.spool is None or not self._is_spooling:
            return
        try:
            _native.yield_gil()
            self.spool.add(batch)
            if end_ns:
                self.spool.close()
        except WriteError as error:
            self._is_spooling = False
            rest = f" What was written is in {self.spool.path}." * self.spool.has_file
            self._on_full_disk(self, f"{error}{rest}")

    def _with_children(self, info: TraceInfo) -> TraceInfo:
        seen_at = self._context.gpu_children.copy()
        unseen = {pid for pid, ns in seen_at.items() if ns >= self._start_ns}
        if self.family is not None:
            info = self.family.children.described(info)
            unseen -= self.family.children.pids
        if not unseen or self.settings.uplink is not None:
            return info
        some = format_count(len(unseen), "child process", "child processes")
        if not self.settings.children:
            return info.replace(notes=(*info.notes, _NOT_FOLLOWED.format(some)))
        keys = (what + IN_PART for what in (GPU_ACTIVITY, DEVICE_MEMORY))
        return info.replace(lacks=dict.fromkeys(keys, _NOT_JOINED.format(some)) | info.lacks)

    def _info(self, end_ns: int | None) -> TraceInfo:
        errors = internal_errors.of_process.copy() - self._earlier_errors
        notes = [*self.notes, *self._context.notes.copy() - self._earlier_notes]
        notes += internal_errors.notes(errors)
        if self._untimed:
            launches = format_count(self._untimed, "launch", "launches")
            notes.append(f"The GPU gave no times for {launches}, which GPU time leaves out.")
        lacks = self._shared_info.lacks | ({} if self.settings.host else {HOST_MEMORY: _NO_HOST})
        if not self.settings.kernel_lines and self._switches.get(KERNEL_LINES) != "in part":
            lacks.pop(KERNEL_LINES, None)
        if self._shared_info.source == "numpy":
            lacks |= dict.fromkeys((DEVICE_MEMORY, GPU_ACTIVITY), self._no_gpu)
        now = dict(assertions=self.settings.assertions != "off", checks=self.settings.checks)
        now |= dict(nans=self.settings.nans, kernel_lines=self.settings.kernel_lines)
        now[SAMPLES] = SAMPLES not in lacks
        now[OPERANDS] = _native.records_operands() and OPERANDS not in lacks
        for name, is_on in now.items():
            state = "on" if is_on else "off"
            self._switches[name] = state if self._switches.get(name, state) == state else "in part"
        return self._shared_info.replace(
            switches=dict(self._switches),
            start_ns=self._start_ns,
            end_ns=end_ns,
            complete=not self.was_cut_short,
            ended_in_error=self.ended_in_error,
            ends_with_program=self.ends_with_program and end_ns is not None,
            lacks=lacks,
            notes=tuple(notes),
            lost_events=self._lost,
        )


def _from_then_on(samples: pa.Table, start_ns: int) -> pa.Table:
    samples = samples.filter(ints(samples, "end_ns") > start_ns)
    starts, ends = ints(samples, "start_ns"), ints(samples, "end_ns")
    kept = np.maximum(starts, start_ns)
    cpu_ns = ints(samples, "cpu_ns") * ((ends - kept) / (ends - starts))
    return with_columns(samples, start_ns=kept, cpu_ns=cpu_ns.astype(np.int64))
