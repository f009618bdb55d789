"""What all the recordings of a process share: the hooks, and the route from them to each store."""

import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cudaviz.capture import _native, native
from cudaviz.capture.core.decoding.decoder import Decoder
from cudaviz.capture.core.hooks import Hooks
from cudaviz.capture.core.provenance import Provenance
from cudaviz.capture.core.pump import Pump
from cudaviz.capture.core.stack_table import CALLERS, PACKAGE
from cudaviz.capture.driver import cuda
from cudaviz.debugging.assertions.failure import Failure
from cudaviz.debugging.assertions.monitor import monitor
from cudaviz.debugging.faults import FaultWatch
from cudaviz.debugging.launch_log import launch_log
from cudaviz.trace.columns import Rows
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables

if TYPE_CHECKING:
    from cudaviz.capture.core.sink import Sink

Row = dict[str, Any]

# How long a wait for the GPU goes on while nothing finishes. A kernel may be meant never to end.
PATIENCE_S = 60.0
_PATIENCE_AFTER_A_FAILURE_S = 10.0
# A batch costs milliseconds however small it is, and memory if it grows large.
_WATCHED_PERIOD_S, _UNWATCHED_PERIOD_S, _FLOODED_PERIOD_S = 0.1, 0.2, 0.03
_ROWS_OF_A_FLOOD = 50_000

_current: "Tracker | None" = None


def current() -> "Tracker | None":
    """The engine, while any recording runs."""
    return _current


class Tracker:
    """Methods whose names start with an underscore run on the pump's thread."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        global _current
        _native.start(PACKAGE, CALLERS)
        _native.announce_generation(0)
        self.process = os.getpid()
        self.decoder = Decoder(self.process, time.time_ns())
        self.recorders: list[Sink] = []
        self.open_ranges: dict[int, Row] = {}
        self.hooks = Hooks(self)
        self.provenance = Provenance(self.hooks)
        self._on_fault, self._broken, self._collecting = on_fault, False, False
        self._emitted: deque[tuple[str, Row]] = deque()
        self._last_batch_rows = 0
        self._shown_ranges: set[int] = set()
        self._faults = FaultWatch(self.decoder)
        self._pump = Pump(self._tick)
        _current = self

    def start(self) -> None:
        self.hooks.install()
        for module, named, rename in (
            ("streams", "named_streams", self.name_stream),
            ("contexts", "named_contexts", self.name_context),
        ):
            names: dict[int, str] = getattr(
                sys.modules.get(f"cudaviz.cuda_api.{module}"), named, dict
            )()
            for handle, name in names.items():
                rename(handle, name)

    def close(self, *, is_settled: bool) -> bool:
        """Returns whether nothing that costs time stays behind."""
        global _current
        _current = None
        try:
            self.hooks.remove()
        finally:
            self._pump.stop()
            is_idle = is_settled and not _native.fatal_status() and self._is_only_cuda_thread()
            is_clean = self.hooks.cupti is None or self.hooks.cupti.detach(is_idle=is_idle)
            _native.stop()
        return is_clean

    def abandon(self) -> None:
        """For a forked child."""
        global _current
        _current = None
        self._pump.abandon()
        self.hooks.remove()

    def join(self, recorder: "Sink") -> None:
        self._pump.call(lambda: self._join(recorder))

    def leave(self, recorder: "Sink") -> None:
        self._pump.call(lambda: self._leave(recorder))

    def collect(self) -> None:
        """Bring every recording up to date, without waiting for the GPU."""
        self._pump.call(self._collect)

    def read(self, function: Callable[[Decoder], Any]) -> Any:
        """What `function` makes of the up-to-date decoder. None once the engine is closed."""

        def collect_then_read() -> Any:
            self._collect()
            return function(self.decoder)

        return self._pump.call(collect_then_read)

    def live_memory(self) -> Tables:
        """The blocks and segments that are live now, as a baseline."""
        return self._pump.call(self._live_memory) or Tables()

    def settle(self, patience_s: float = PATIENCE_S) -> bool:
        """Wait for the GPU, and collect what it did. Returns whether it has finished.

        Less than the full patience is a deadline, whatever the GPU's progress.
        """
        if self.hooks.checks:
            self.hooks.checks.flush()
        unfinished, status = None, None
        while status is None and not _native.any_capture():
            contexts, count = self.read(_work_in_hand) or ([], 0)
            if unfinished is not None and (count >= unfinished or patience_s < PATIENCE_S):
                break
            unfinished, status = count, cuda.wait_for_contexts(contexts, patience_s)
        if status:
            self._faults.hear(status)
        self._pump.call(lambda: self._collect(is_settled=status is not None))
        return status is not None

    def settle_failures(self) -> None:
        """Complete the reports of failed assertions, so that they can be raised."""
        if not self._pump.is_current and not self.settle(_PATIENCE_AFTER_A_FAILURE_S):
            self._pump.call(lambda: self._collect(is_settled=True))

    def look_for_fault(self) -> None:
        """After an error. A dead context answers at once, so a live one is hardly waited for."""
        self.settle(patience_s=0.05)

    def emit(self, frame: str, **row: Any) -> None:
        """Add a row from any thread. Its time and origin are the caller's, unless given."""
        self._emitted.append((frame, self.with_origin(frame, row)))

    def with_origin(self, frame: str, row: Row) -> Row:
        origin = dict(
            time_ns=time.time_ns(),
            process=self.process,
            thread=threading.get_native_id(),
            stack_id=native.current_stack() or None,
        )
        return {key: value for key, value in origin.items() if key in FRAMES[frame].columns} | row

    def note(self, sentence: str) -> None:
        """Have every running recording say what it estimated or lost."""
        for recorder in self.recorders:
            recorder.notes[sentence] = None

    name_stream = staticmethod(_native.name_stream)
    name_context = staticmethod(_native.name_context)

    def own_device_bytes(self) -> dict[int, int]:
        return monitor.device_bytes()

    def kernel_source(self, function_or_module: Any) -> str | None:
        return self.hooks.compiles.source_of(function_or_module)

    def pad_allocations(self, handler: Callable[..., Any]) -> native.Undo:
        """Let `handler(allocate, size)` serve each request to a pool."""
        _native.set_padding_handler(handler)
        return lambda: _native.set_padding_handler(None)

    def _is_only_cuda_thread(self) -> bool:
        others = self.decoder.cuda_threads - {threading.get_native_id()}
        return not any(os.path.exists(f"/proc/self/task/{thread}") for thread in others)

    def _join(self, recorder: "Sink") -> None:
        self.decoder.stacks.user_folders += recorder.settings.user_code
        start_ns = time.time_ns()
        state = self._live_memory().replace(
            None,
            **self.decoder.standing_rows(),
            ranges=list(self.open_ranges.values()),
            processes=[self.provenance.process_row()],
        )
        self.recorders = [*self.recorders, recorder]
        recorder.begin(start_ns, state)

    def _leave(self, recorder: "Sink") -> None:
        self._collect(is_last=self.recorders == [recorder])
        self.recorders = [other for other in self.recorders if other is not recorder]
        recorder.end(Tables() if self._broken else self.decoder.outstanding())

    def _live_memory(self) -> Tables:
        live = self._collect(with_live=True)
        return Tables({"baseline": live, **self.decoder.stacks.all_rows()}, self.provenance.info())

    def _tick(self) -> float:
        self._collect()
        if self._last_batch_rows > _ROWS_OF_A_FLOOD:
            return _FLOODED_PERIOD_S
        is_watched = any(recorder.store.has_listeners for recorder in self.recorders)
        return _WATCHED_PERIOD_S if is_watched else _UNWATCHED_PERIOD_S

    def _collect(
        self, *, with_live: bool = False, is_settled: bool = False, is_last: bool = False
    ) -> Rows:
        # A listener, or a destructor that the collector runs, may ask for a trace.
        if self._broken or self._collecting:
            return []
        self._collecting = True
        try:
            return self._pass_on_news(with_live, is_settled, is_last)
        except Exception as error:
            self._broken = True
            self._on_fault(error)
            return []
        finally:
            self._collecting = False

    def _pass_on_news(self, with_live: bool, is_settled: bool, is_last: bool) -> Rows:
        # First, so that the drain has every stack that these rows refer to.
        rows = self._take_emitted()
        is_new_fault = self._faults.is_new()
        if self.hooks.cupti:
            self.hooks.cupti.flush(forced=is_last or is_new_fault)
        drained = _native.drain(with_live)
        frames, kernels, earliest_call_ns = self.decoder.decode(drained, time.time_ns())

        launch_log.add(self.decoder, kernels)
        self._faults.follow(drained["calls"], kernels)
        is_final = is_settled or is_last or is_new_fault
        failures: list[Failure] = monitor.harvest(self.decoder, kernels, is_final=is_final)
        rows["assertions"] += [failure.row for failure in failures]
        if is_new_fault:
            rows["faults"] += self._faults.suspects(is_explained=monitor.has_trapped)
        rows["threads"] += self.decoder.new_threads(
            {row["thread"] for each in rows.values() for row in each if row.get("thread")}
        )

        self.provenance.update(has_context=bool(self.decoder.resources.live["contexts"]))
        batch = Tables(frames, self.provenance.info()).extended(rows)
        self._last_batch_rows = sum(map(len, frames.values()))
        for recorder in self.recorders:
            recorder.add(batch, drained["lost"], earliest_call_ns)
        return self.decoder.rows.baseline(drained["live"]) if with_live else []

    def _take_emitted(self) -> dict[str, list[Row]]:
        rows: dict[str, list[Row]] = defaultdict(list)
        still_open = self.open_ranges.copy()
        rows["ranges"] = [row for key, row in still_open.items() if key not in self._shown_ranges]
        self._shown_ranges = set(still_open)
        for _ in range(len(self._emitted)):
            frame, row = self._emitted.popleft()
            rows[frame].append(row)
        return rows


def _work_in_hand(decoder: Decoder) -> tuple[list[int], int]:
    return decoder.resources.context_handles(), decoder.pairing.pending_count()
