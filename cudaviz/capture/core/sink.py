"""One recording: its rows as the native collector keeps them, its description, and its readers."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from cudaviz._util.files import WriteError
from cudaviz.capture import _native
from cudaviz.capture.core import errands
from cudaviz.capture.core.description import Description
from cudaviz.capture.core.family import Family
from cudaviz.capture.core.growing_file import GrowingFile
from cudaviz.capture.core.native_rows import tables_of
from cudaviz.capture.core.settings import Settings
from cudaviz.live.feed import Broadcaster, Listener
from cudaviz.live.store import Store, with_dropped
from cudaviz.live.uplink import Uplink
from cudaviz.trace.info import GPU_ACTIVITY, Dropped, TraceInfo
from cudaviz.trace.tables import Tables, concat

Extent = _native.Extent


class Sink(Broadcaster):
    """Python sees the rows only when they are read, unless they go to or come from elsewhere."""

    def __init__(self, settings: Settings, on_full_disk: Callable[["Sink", str], None]) -> None:
        super().__init__()
        self.settings = settings
        self.description = Description(settings)
        self.native = _native.Sink(settings.max_bytes, settings.host, settings.rows_at_a_time)
        self.has_ended = False
        # Whether more rows are likely to be waiting already.
        self.is_flooded = False
        # The tracker's, once it has joined.
        self.turns = errands.Turns()
        self.family: Family | None = None
        self._on_full_disk = on_full_disk
        self._info = TraceInfo()
        self._untold: deque[tuple[Tables, list[Listener]]] = deque()
        self._is_telling = False
        self._uplink: Uplink | None = None
        # With children, it has the rows of all the processes.
        self._joint: Store | None = None
        self._newest_joint: Store | None = None
        self._newest_bytes = 0
        self.file = None if settings.path is None else GrowingFile(settings.path, self.native)

    @property
    def is_relayed(self) -> bool:
        return self._joint is not None or self._uplink is not None

    def begin(self) -> None:
        """Once the collector has it."""
        if self.settings.uplink is None:
            self.pass_on()
        else:
            so_far = tables_of(self._read(Extent.handed_over).kept, self._info)
            self._uplink = self.settings.uplink
            self._uplink.add(so_far, self.settings.rows_at_a_time)
        self.invite_children()

    def invite_children(self) -> None:
        """Or stop inviting, as the settings say."""
        if self.settings.children:
            with self.lock:
                self.family = self.family or self._start_family()
            self.family.invite(self.settings.for_children())
        elif self.family is not None:
            self.family.stop_inviting()

    def pass_on(self) -> None:
        """Bring the file's description and every reader up to date."""
        self._read(Extent.unread)

    def end(self) -> None:
        """Once it has left the collector."""
        with self.lock:
            if not self.has_ended:
                self._read(Extent.unread, is_last=True)

    def abandon(self) -> None:
        """For a forked child, where the file and the listeners are the parent's."""
        super().__init__()
        self.has_ended, self.turns = True, errands.Turns()
        if self.file is not None:
            self.file.spool.abandon()
        if self.family is not None:
            self.family.abandon()
        if self._joint is not None:
            self._joint.lock = self.lock

    def snapshot(self) -> Tables:
        return self.frozen()()

    def frozen(self, decoder: _native.Decoder | None = None) -> Callable[[], Tables]:
        """Fixes a snapshot at once, and leaves the slow unpacking for later.

        With `decoder`, it has the work that has not ended too.
        """
        with self.lock:
            reading = self._read(Extent.kept, decoder)
            info, queued = self._described(reading), self._own(reading.outstanding)
            kept = self._joint.frozen() if self._joint else partial(tables_of, reading.kept)
        return lambda: concat([kept(), queued], info)

    def lasting(self) -> Tables:
        """The frames that are never dropped, which is quick however long the recording is."""

        def read() -> Tables:
            with self.lock:
                reading = self._read(Extent.lasting)
                kept = self._joint.lasting() if self._joint else tables_of(reading.kept)
                return concat([kept], self._described(reading))

        return self.turns.call(read) or Tables()

    def keep_newest(self, max_bytes: int) -> None:
        with self.lock:
            if max_bytes != self._newest_bytes:
                self._newest_bytes = max_bytes
                self._copy_newest()

    def newest(self) -> Tables:
        with self.lock:
            reading = self._read(Extent.newest)
            if joint := self._newest_joint or self._joint:
                return joint.snapshot()
            info = with_dropped(self._info, Dropped(**reading.kept_dropped), self._newest_bytes)
        return concat([tables_of(reading.kept)], info)

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Other listeners go on getting batches while this one is given everything so far."""
        held: list[Tables] = []
        receiver: Listener = held.append

        def forward(batch: Tables) -> None:
            receiver(batch)

        def start_holding() -> Callable[[], Tables]:
            with self.lock:
                self._set_listeners([*self.listeners, forward])
                frozen = self.frozen()
                # What came with that reading is in the snapshot.
                held.clear()
            return frozen

        def pass_held_on() -> None:
            nonlocal receiver
            with self.lock:
                receiver = listener
                self._untold.extendleft((batch, [forward]) for batch in reversed(held))
                held.clear()
                self._tell_in_order()

        try:
            listener((self.turns.call(start_holding) or self.snapshot)())
            self.turns.call(pass_held_on)
        except BaseException:
            self._unsubscribe(forward)
            raise
        return lambda: self._unsubscribe(forward)

    def _unsubscribe(self, listener: Listener) -> None:
        with self.lock:
            self._set_listeners([other for other in self.listeners if other != listener])

    def _set_listeners(self, listeners: list[Listener]) -> None:
        self.listeners = listeners
        self.native.set_watched(bool(listeners))

    def _start_family(self) -> Family:
        reading = self._read(Extent.handed_over)
        so_far = concat([tables_of(reading.kept)], self._info)
        self._joint = Store(self._info, self.settings.max_bytes, Dropped(**reading.dropped))
        self._joint.add(so_far)
        self._copy_newest()
        return Family(len(so_far.stored("stacks")))

    def _copy_newest(self) -> None:
        max_bytes = self._newest_bytes
        self.native.keep_newest(max_bytes)
        self._newest_joint = self._joint.copy(max_bytes) if self._joint and max_bytes else None

    def _read(
        self, extent: Extent, decoder: _native.Decoder | None = None, *, is_last: bool = False
    ) -> _native.Reading:
        with self.lock:
            has_reader = bool(self.listeners) or self.is_relayed or extent == Extent.handed_over
            reading = self.native.read(extent, has_reader, decoder)
            if not self.has_ended:
                self.has_ended = is_last
                self._pass_on(reading, is_last)
            return reading

    def _pass_on(self, reading: _native.Reading, is_last: bool) -> None:
        parts: list[Tables] = []
        most_rows, self.is_flooded = self.settings.rows_at_a_time, False
        for part in self._new_rows(reading.unread, is_last):
            parts.append(part)
            if self.is_relayed and sum(each.row_count for each in parts) >= most_rows:
                self._add(parts, reading, is_last=False)
                parts, self.is_flooded = [], True
                _native.note_readers_progress()
        self._add(parts, reading, is_last)
        self._tell_in_order()

    def _new_rows(self, unread: _native.Rows, is_last: bool) -> Iterator[Tables]:
        yield from map(self._own, unread.pieces() if self.is_relayed else [unread])
        if self.family:
            yield from self.family.close() if is_last else self.family.take()

    def _add(self, parts: list[Tables], reading: _native.Reading, is_last: bool) -> None:
        told, self._info = (
            self._info,
            self.description.info(self.settings, reading, self.family, is_last),
        )
        self.native.set_gpu_unseen(
            self._info.is_unknown(GPU_ACTIVITY) and self._info.sources != ("numpy",)
        )
        batch = parts[0].replace(self._info) if len(parts) == 1 else concat(parts, self._info)
        if self._joint is not None:
            self._joint.outside_bytes = reading.bytes
            self._joint.add(batch)
        if self._newest_joint is not None:
            self._newest_joint.add(batch)
        if self._uplink is not None:
            self._uplink.add(batch, self.settings.rows_at_a_time)
        self._write(batch, is_last)
        if self.listeners and (batch.filled or told != self._info):
            info = self._described(reading)
            info = info.replace(lost_events=info.lost_events + reading.skipped)
            self._untold.append((batch.replace(info), self.listeners))

    def _tell_in_order(self) -> None:
        """A listener may read the trace, and what comes with that must wait for the others."""
        if self._is_telling:
            return
        self._is_telling = True
        try:
            for _ in range(len(self._untold)):
                self._tell(*self._untold.popleft())
        finally:
            self._is_telling = False

    def _own(self, rows: _native.Rows) -> Tables:
        batch = tables_of(rows)
        return self.family.children.of_parent(batch) if self.family else batch

    def _described(self, reading: _native.Reading) -> TraceInfo:
        if self._joint is not None:
            return self._joint.described()
        return with_dropped(self._info, Dropped(**reading.dropped), self.settings.max_bytes)

    def _write(self, batch: Tables, is_last: bool) -> None:
        if self.file is None or not self.file.spool.is_open:
            return
        try:
            self.file.add(batch) if self._joint else self.file.describe(batch.info)
            if is_last:
                self.file.close()
        except WriteError as error:
            rest = f" What was written is in {self.file.spool.path}." * self.file.spool.has_file
            self._on_full_disk(self, f"{error}{rest}")
