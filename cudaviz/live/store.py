"""Holds batches within a memory bound, and passes them on to listeners.

It is for the rows of several processes. One process's own are kept by native/store.
"""

import mmap
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz._util.units import format_bytes
from cudaviz.formats import container
from cudaviz.live.feed import Broadcaster
from cudaviz.trace.account import dropped_time
from cudaviz.trace.arrays import with_last_uses
from cudaviz.trace.caveats import dropped_note
from cudaviz.trace.columns import ints
from cudaviz.trace.gpus import with_dropped_peaks
from cudaviz.trace.info import DEVICE_MEMORY, HOST_MEMORY, IN_PART, Dropped, TraceInfo
from cudaviz.trace.intervals import busy_ns, time_span, work_totals
from cudaviz.trace.memory import live_before
from cudaviz.trace.merging import in_time_order, rising_times
from cudaviz.trace.schema import FRAMES, STREAM
from cudaviz.trace.tables import Tables, concat

DEFAULT_MAX_BYTES = 256_000_000
# A child or a worker sends its events on, so it need keep few itself.
SENDERS_MAX_BYTES = 64_000_000

_MAX_LOOSE_BYTES = 8 << 20
# Arrow's own objects for a frame of a batch, which `nbytes` leaves out.
_BYTES_A_FRAME = 12_000
_MIN_CHUNKS = 16
# The rest is for events on their way here, and for the copies that packing and folding make.
_SHARE_FOR_EVENTS = 0.5
_CAME_TOO_LATE = (
    "A child's events came after others of their time were dropped, so the joint peak may be too "
    "high or too low. Raise max_bytes."
)


@dataclass(frozen=True)
class _Chunk:
    """Consecutive events, compressed."""

    frames: tuple[tuple[mmap.mmap, int], ...]
    first_ns: int | None

    @classmethod
    def of(cls, tables: Tables) -> "_Chunk":
        packed = (container.pack(name, table) for name, table in tables.filled.items())
        # A range that closes here may have begun long ago.
        events = tables.replace(ranges=[])
        return cls(
            tuple((_compressed(content), len(content)) for content in packed),
            time_span(events)[0],
        )

    @property
    def size(self) -> int:
        return sum(len(payload) for payload, _ in self.frames)

    def open(self) -> Tables:
        contents = (pa.decompress(payload, size, "zstd") for payload, size in self.frames)
        return Tables(dict(map(container.unpack, contents)))


def _compressed(content: bytes) -> mmap.mmap:
    """In pages of its own. On the heap it would keep freed working copies around it resident."""
    payload = pa.compress(content, "zstd")
    pages = mmap.mmap(-1, payload.size, flags=mmap.MAP_PRIVATE)
    pages.write(payload)
    return pages


class Store(Broadcaster):
    """Past `max_bytes` the oldest events fold into the baseline and the totals."""

    def __init__(
        self, info: TraceInfo, max_bytes: int = DEFAULT_MAX_BYTES, dropped: Dropped | None = None
    ) -> None:
        """With `dropped`, it goes on from a snapshot, which is the first batch."""
        super().__init__()
        self.max_bytes = max_bytes
        # What the recorder holds elsewhere and counts against the same bound.
        self.outside_bytes = 0
        self._info, self._dropped = info, dropped or Dropped()
        self._lasting = Tables()  # Failures, stacks, streams, the baseline and the like.
        self._chunks: deque[_Chunk] = deque()
        self._loose: list[Tables] = []
        self._chunk_bytes = self._loose_bytes = 0
        # With several processes: the time of the last change of memory that was folded.
        self._folded_ns, self._has_missed_its_time = 0, False

    @property
    def size(self) -> int:
        """The bytes held now."""
        return self._chunk_bytes + self._loose_bytes + _size(self._lasting) + self.outside_bytes

    def add(self, batch: Tables) -> None:
        with self.lock:
            is_news = bool(batch.filled) or batch.info != self._info
            self._info = batch.info
            if self._folded_ns and "allocator" in batch.filled:
                first_ns = ints(batch.stored("allocator"), "time_ns").min()
                self._has_missed_its_time |= bool(first_ns < self._folded_ns)
            if batch.filled:
                self._loose.append(batch)
                self._loose_bytes += _size(batch)
            if self._loose_bytes > min(_MAX_LOOSE_BYTES, self.max_bytes // _MIN_CHUNKS):
                self._pack_loose()
                self._make_room()
                pa.default_memory_pool().release_unused()
            if is_news and self.listeners:
                self._tell(batch.replace(self.described()))

    def snapshot(self) -> Tables:
        return self.frozen()()

    def frozen(self) -> Callable[[], Tables]:
        """Fixes a snapshot at once, and leaves the slow unpacking for later."""
        with self.lock:
            lasting, chunks, loose = self._lasting, list(self._chunks), list(self._loose)
            info = self.described()
        return lambda: in_time_order(concat([lasting, *map(_Chunk.open, chunks), *loose], info))

    def copy(self, max_bytes: int) -> "Store":
        """The same rows under another bound."""
        other = Store(self._info, max_bytes, self._dropped)
        with self.lock:
            other._lasting, other._chunks = self._lasting, self._chunks.copy()
            other._loose = [*self._loose]
            other._chunk_bytes, other._loose_bytes = self._chunk_bytes, self._loose_bytes
        return other

    def lasting(self) -> Tables:
        """The frames that are never dropped, which is quick however long the recording is."""
        with self.lock:
            parts, info = [self._lasting, *self._loose], self.described()
        return concat((_frames(part, bounded=False) for part in parts), info)

    def described(self) -> TraceInfo:
        info = with_dropped(self._info, self._dropped, self.max_bytes)
        if not self._has_missed_its_time:
            return info
        keys = (what + IN_PART for what in (DEVICE_MEMORY, HOST_MEMORY))
        return info.replace(lacks=dict.fromkeys(keys, _CAME_TOO_LATE) | info.lacks)

    def _pack_loose(self) -> None:
        loose = concat(self._loose, self._info)
        if (lasting := _frames(loose, bounded=False)).filled:
            self._lasting = concat([self._lasting, lasting], self._info)
        if (bulk := _frames(loose, bounded=True)).filled:
            self._chunks.append(_Chunk.of(bulk))
            self._chunk_bytes += self._chunks[-1].size
        self._loose, self._loose_bytes = [], 0

    def _make_room(self) -> None:
        while self.size > self.max_bytes * _SHARE_FOR_EVENTS and len(self._chunks) > 1:
            oldest = self._chunks.popleft()
            self._chunk_bytes -= oldest.size
            self._lasting, self._dropped = fold(
                self._lasting.replace(self._info),
                self._dropped,
                self._with_late_memory(oldest.open()),
                self._starting_before,
            )

    def _with_late_memory(self, oldest: Tables) -> Tables:
        """A child's rows come late, and the joint peak needs them with the others of their time."""
        if len(self._lasting.stored("processes")) <= 1 or "allocator" not in oldest.filled:
            return oldest
        last_ns = int(ints(oldest.stored("allocator"), "time_ns").max())
        self._folded_ns = until_ns = max(self._folded_ns, last_ns)
        for number, chunk in enumerate(list(self._chunks)):
            if (chunk.first_ns or until_ns) >= until_ns:
                continue
            later = chunk.open()
            rows = later.stored("allocator")
            if (is_due := rising_times(rows, "time_ns") <= until_ns).any():
                oldest = concat([oldest, Tables({"allocator": rows.filter(is_due)})], self._info)
                self._chunks[number] = rest = _Chunk.of(
                    later.replace(allocator=rows.filter(~is_due))
                )
                self._chunk_bytes += rest.size - chunk.size
        return oldest

    def _starting_before(self, time_ns: int) -> list[Tables]:
        return [chunk.open() for chunk in self._chunks if (chunk.first_ns or time_ns) < time_ns]


def with_dropped(info: TraceInfo, dropped: Dropped, max_bytes: int) -> TraceInfo:
    if not dropped.events:
        return info
    note = dropped_note(dropped.events, format_bytes(max_bytes))
    return info.replace(dropped=dropped, notes=(*info.notes, note))


def _frames(tables: Tables, *, bounded: bool) -> Tables:
    return Tables({n: rows for n, rows in tables.filled.items() if FRAMES[n].bounded == bounded})


def _size(tables: Tables) -> int:
    return sum(table.get_total_buffer_size() + _BYTES_A_FRAME for table in tables.filled.values())


def fold(
    lasting: Tables,
    dropped: Dropped,
    oldest: Tables,
    kept_starting_before: Callable[[int], list[Tables]],
) -> tuple[Tables, Dropped]:
    """The lasting frames and the totals, once the events in `oldest` are gone."""
    oldest = in_time_order(oldest, lasting.stored("processes"))
    until_ns = max(dropped.until_ns or 0, time_span(oldest)[1] or 0)
    memory = oldest.replace(baseline=lasting.stored("baseline"), pools=lasting.stored("pools"))
    totals = work_totals(oldest)
    # Time that kept work also covers is counted with that work.
    later = kept_starting_before(until_ns)
    if kept := [frame for part in later for frame in _work(part)]:
        totals["busy_ns"] = busy_ns(*_work(oldest), *kept) - busy_ns(*kept)
    totals["events"] = oldest.row_count

    figures = {name: getattr(dropped, name) + total for name, total in totals.items()}
    on_cards = memory.replace(processes=lasting.stored("processes"))
    by_device, peaks = with_dropped_peaks(lasting.stored("dropped_peaks"), dropped, on_cards)
    streams, time = lasting.stored("streams"), lasting.stored("dropped_time")
    if (since_ns := dropped.until_ns or lasting.info.start_ns) and since_ns < until_ns:
        parts = (part.replace(allocator=[], operands=[]) for part in (oldest, *later))
        events = concat(parts, lasting.info).replace(processes=lasting.stored("processes"))
        time = dropped_time(time, events, (since_ns, until_ns))
    live = live_before(memory, memory.stored("allocator").num_rows)
    lasting = lasting.replace(
        dropped_time=time,
        dropped_peaks=by_device,
        baseline=with_last_uses(live, oldest.stored("operands")),
        streams=streams.filter(~_gone_before(dropped.until_ns or 0, lasting)),
    )
    return lasting, msgspec.structs.replace(dropped, until_ns=until_ns, **figures, **peaks)


def _gone_before(time_ns: int, lasting: Tables) -> pc.Expression:
    """Streams that no kept row can refer to."""
    referring = [
        chunk
        for name, table in lasting.filled.items()
        for column in FRAMES[name].having(STREAM.role)
        if name != "streams"
        for chunk in table[column].chunks
    ]
    destroyed = pc.field("destroyed_ns").is_valid() & (pc.field("destroyed_ns") < time_ns)
    return destroyed & ~pc.field("id").isin(pa.chunked_array(referring, STREAM.type).unique())


def _work(tables: Tables) -> tuple[pa.Table, pa.Table]:
    return tables.stored("launches"), tables.stored("copies")
