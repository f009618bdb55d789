"""What all the recordings of a process share: the sources, and the route to each one's sink."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from cudaviz._util.internal_errors import suppressed
from cudaviz.capture import _native
from cudaviz.capture.core import cells, errands
from cudaviz.capture.core.native_rows import tables_of
from cudaviz.capture.core.provenance import Provenance
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.sink import Sink
from cudaviz.capture.core.source import News, Source, SourceContext, with_origin
from cudaviz.capture.core.stack_table import FOLDERS, source_rows, text_rows
from cudaviz.capture.driver import cuda, gpus
from cudaviz.errors import RecordingError
from cudaviz.trace.columns import Row
from cudaviz.trace.tables import Tables, concat

# How long a wait for the GPU goes on while nothing finishes. A kernel may be meant never to end.
PATIENCE_S = 60.0
_POLLING_PERIOD_S, _WATCHED_POLLING_PERIOD_S = 0.2, 0.1
_TABLES_SHARE_OF_MAX_BYTES, _QUEUES_SHARE_OF_MAX_BYTES = 16, 4
_MIN_TABLE_BYTES, _MIN_QUEUE_BYTES = 1 << 20, 4 << 20
_PATIENCE_FOR_A_FORK_S = 2.0

Result = TypeVar("Result")


class Tracker:
    """The native collector does the work. From `_join` on, the methods run as errands."""

    def __init__(
        self, sources: Iterable[type[Source]], on_fault: Callable[[Exception], None]
    ) -> None:
        self.context = SourceContext(
            self._settle_for_source, lambda: self.adjust(self._serving), self._call_if_needed
        )
        # With the GPUs only hidden, the user may yet show one before CUDA starts.
        has_gpu = not gpus.machine().problem
        self.sources = [kind(self.context) for kind in sources if has_gpu or not kind.needs_gpu]
        self.sinks: list[Sink] = []
        self._serving: Sequence[Settings] = ()
        self._provenance = Provenance()
        self._on_fault, self._broken, self._collecting = on_fault, False, False
        self._files_with_text: set[str] = set()
        self._open_ranges: dict[int, Row] = {}
        self._heard_fault = self._collected_fault = 0
        self._turns, self._is_closed = errands.Turns(), False
        _native.start(*FOLDERS)
        _native.announce_generation(0)
        self._catching_up = _native.Errand(self.collect)
        self._passing_on = _native.Errand(lambda: self._call(self._pass_rows_on))
        try:
            self._collector = _native.Collector(self._catching_up, self._passing_on)
        except RuntimeError as error:
            self._close_errands()
            _native.stop()
            raise RecordingError(
                f"cudaviz {error}. Raise the limit on processes, as with `ulimit -u`."
            ) from None
        _native.emit({"processes": [self._provenance.process_row()]})

    @property
    def fatal_status(self) -> int:
        """What the driver said of the fault that ruined the context, or 0."""
        return _native.fatal_status() or self._heard_fault

    def adjust(self, running: Sequence[Settings]) -> None:
        """Serve these recordings, of which the last is the innermost."""
        self._serving = running
        for source in self.sources:
            source.adjust(running)
        if running:
            bound = max(settings.max_bytes for settings in running)
            _native.limit_tables(max(_MIN_TABLE_BYTES, bound // _TABLES_SHARE_OF_MAX_BYTES))
            _native.limit_queued_records(max(_MIN_QUEUE_BYTES, bound // _QUEUES_SHARE_OF_MAX_BYTES))
            # The parent that follows this process sees its children too.
            has_gpu = any(source.needs_gpu for source in self.sources)
            self._collector.watch_children(has_gpu and any(not each.uplink for each in running))

    def close(self, *, is_settled: bool) -> bool:
        """Returns whether nothing that costs time stays behind."""
        try:
            self._close_errands()
            self._call(self._close)
        finally:
            is_idle = is_settled and not self.fatal_status and not _native.has_other_cuda_thread()
            is_clean = self._detach(is_idle)
            _native.stop()
        return is_clean

    def before_fork(self, afterwards: ExitStack) -> None:
        # A child that records must inherit no errand's lock of Arrow's, or of an import.
        is_followed = any(each.follows_forks for each in self._serving)
        if is_followed and self._turns.lock.acquire(timeout=_PATIENCE_FOR_A_FORK_S):
            afterwards.callback(self._turns.lock.release)
        if not _native.cuda_is_initialised():
            afterwards.callback(self._collector.look_for_children)
        for source in self.sources:
            with suppressed("preparing for a fork"):
                source.before_fork(afterwards)

    def abandon(self) -> None:
        """For a forked child."""
        self._turns, self._is_closed = errands.Turns(), True
        self._close_errands()
        for sink in self.sinks:
            sink.abandon()
        self._detach(is_idle=False)
        for source in self.sources:
            with suppressed("watching a forked child"):
                source.in_forked_child()

    def join(self, sink: Sink) -> None:
        self._call(lambda: self._join(sink))

    def leave(self, sink: Sink) -> None:
        self._call(lambda: self._leave(sink))

    def flush(self) -> None:
        for source in self.sources:
            source.flush()

    def collect(self) -> None:
        """Bring every recording up to date, without waiting for the GPU."""
        self._call(self._collect)

    def read(self, function: Callable[[_native.Decoder], Result]) -> Result | None:
        """What `function` makes of the up-to-date decoder. None once the tracker is closed."""

        def collect_then_read() -> Result:
            self._collect()
            result = function(self._collector.decoder)
            self._poll_later()
            return result

        return self._call(collect_then_read)

    def live_memory(self) -> Tables:
        """The blocks and segments that are live now, as a baseline."""
        return self._call(self._live_memory) or Tables()

    def settle(self, patience_s: float = PATIENCE_S) -> bool:
        """Wait for the GPU, and collect what it did. Returns whether it has finished.

        Less than the full patience is a deadline, whatever the GPU's progress.
        """
        self.flush()
        unfinished, status = None, None
        while status is None and not _native.any_capture():
            contexts, count = self.read(_work_in_hand) or ([], 0)
            if unfinished is not None and (count >= unfinished or patience_s < PATIENCE_S):
                break
            unfinished, status = count, cuda.wait_for_contexts(contexts, patience_s)
        # The native recorder may not have seen it.
        if status and status in _native.FATAL_STATUSES:
            self._heard_fault = self._heard_fault or status
        self._call(lambda: self._collect(is_settled=status is not None))
        return status is not None

    def raise_unseen(self, *, may_wait: bool) -> None:
        for source in self.sources:
            source.raise_unseen(may_wait=may_wait)

    def on_cell(self, *, is_running: bool) -> None:
        for source in self.sources:
            source.on_cell(is_running=is_running)

    def open_range(self, row: Row) -> Row:
        self._open_ranges[row["id"]] = row = with_origin("ranges", row)
        self.context.emit("ranges", **row)
        return row

    def close_range(self, row: Row) -> None:
        self._open_ranges.pop(row["id"], None)
        self.context.emit("ranges", **row)

    def _settle_for_source(self, deadline_s: float | None) -> None:
        if _native.is_on_errand():
            return
        if not self.settle(deadline_s or PATIENCE_S) and deadline_s:
            self._call(lambda: self._collect(is_settled=True))

    def _call(self, function: Callable[[], Result]) -> Result | None:
        """None once the tracker is closed."""
        if self._is_closed:
            return None
        return self._turns.call(lambda: None if self._is_closed else function())

    def _close_errands(self) -> None:
        self._catching_up.close()
        self._passing_on.close()

    def _call_if_needed(self) -> None:
        if self._is_polled or any(sink.file or sink.listeners for sink in self.sinks):
            self._catching_up.wake()

    @property
    def _is_polled(self) -> bool:
        return any(each.is_polled for each in self.sources) or any(
            sink.is_relayed for sink in self.sinks
        )

    def _detach(self, is_idle: bool) -> bool:
        clean = 0
        # A later source may have wrapped an earlier one's hooks.
        for source in reversed(self.sources):
            with suppressed(f"detaching {type(source).__name__}"):
                clean += source.detach(is_idle=is_idle)
        return clean == len(self.sources)

    def _close(self) -> None:
        # One is left only if a Ctrl-C came before it was asked to leave.
        for sink in self.sinks:
            self._leave(sink)
        self._is_closed = True
        self._collector.stop()

    def _join(self, sink: Sink) -> None:
        for folder in sink.settings.user_code:
            _native.add_user_folder(folder)
        self._collect()
        self._collector.join(sink.native, {"ranges": list(self._open_ranges.values())})
        self.sinks, sink.turns = [*self.sinks, sink], self._turns
        sink.description.shared = self._provenance.info(self.context)
        sink.begin()
        self._poll_later()

    def _leave(self, sink: Sink) -> None:
        self._collect(is_last=self.sinks == [sink])
        self._collector.leave(sink.native)
        if sink in self.sinks:
            self.sinks = [other for other in self.sinks if other is not sink]
            sink.end()

    def _live_memory(self) -> Tables:
        self._collect()
        live = tables_of(self._collector.live_memory())
        return concat([live], self._provenance.info(self.context))

    def _collect(self, *, is_settled: bool = False, is_last: bool = False) -> None:
        self._update(lambda: self._pass_on_news(is_settled, is_last))

    def _pass_rows_on(self) -> None:
        """Ten times a second beside a running program, so it asks no source."""
        for sink in self.sinks:
            if sink.listeners:
                self._update(sink.pass_on)

    def _update(self, step: Callable[[], None]) -> None:
        # A listener may ask for a trace.
        if self._broken or self._collecting:
            return
        self._collecting = True
        try:
            step()
        except Exception as error:
            self._broken = True
            self._on_fault(error)
        finally:
            self._collecting = False

    def _pass_on_news(self, is_settled: bool, is_last: bool) -> None:
        new_fault = 0 if self._collected_fault else self.fatal_status
        self._collected_fault |= new_fault
        is_over = is_last or bool(new_fault)
        for source in self.sources:
            source.before_collecting()
        heard = self._collector.collect(is_over)
        self.context.gpu_children |= heard.pop("gpu_children")
        places = heard.pop("places")
        rows: dict[str, list[Row]] = defaultdict(list)
        rows["sources"] = source_rows((file, line) for file, line, is_read in places if not is_read)
        rows["files"] = cells.file_rows(dict.fromkeys(file for file, _, _ in places))
        unread = (file for file, _, is_read in places if not is_read or cells.label(file))
        rows["texts"] = text_rows(
            f for f in dict.fromkeys(unread) if f not in self._files_with_text
        )
        self._files_with_text.update(row["file"] for row in rows["texts"])
        news = News(self._collector, is_settled or is_over, new_fault, rows, **heard)
        for source in self.sources:
            source.collect(news)
        if self._provenance.update(has_context=bool(news.decoder.live_contexts())):
            rows["processes"].append(self._provenance.process_row())
        if any(rows.values()):
            _native.emit(rows)
            self._collector.store_emitted()
        for sink in self.sinks:
            sink.description.shared = self._provenance.info(self.context)
            sink.pass_on()
        self._poll_later()

    def _poll_later(self) -> None:
        if any(sink.is_flooded for sink in self.sinks):
            self._catching_up.wake()
        elif self._is_polled:
            is_watched = any(sink.listeners for sink in self.sinks)
            self._catching_up.wake(_WATCHED_POLLING_PERIOD_S if is_watched else _POLLING_PERIOD_S)


def _work_in_hand(decoder: _native.Decoder) -> tuple[list[int], int]:
    return list(decoder.live_contexts().values()), decoder.pending_count()
