"""Hand-written traces: each call adds the rows that its CUDA counterpart would leave."""

from collections import defaultdict
from contextlib import contextmanager

from cudaviz import Trace
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.stacks import Frame, StackBuilder
from cudaviz.trace.tables import Tables

US, MS, MiB = 10**3, 10**6, 2**20
# Odd, so that a time which went through a float is noticed.
EPOCH = 1_790_000_000 * 10**9 + 1
DEFAULT_STREAM = 1


class Sketch:
    """A program, written as its events. Calls chain.

    An event's first argument is its line: a number, the line's text, or None for no stack. It
    happens next on the host's clock, or `at` so many nanoseconds after the start. Any other
    keyword sets a column of its row.

    `source` is the file's text, or a dict of some lines by number. Sizes and addresses count
    in `unit`. Streams but the default one are non-blocking, unless they are in `blocking`.
    """

    def __init__(
        self, source=None, file="/job/train.py", *, start_ns=EPOCH, unit=1, blocking=(), process=0
    ):
        if isinstance(source, str):
            source = dict(enumerate(source.strip("\n").split("\n"), 1))
        self.source, self.file, self.process = source or {}, file, process
        self.start_ns = self.now = start_ns
        self.rows = defaultdict(list)
        self._unit, self._blocking = unit, set(blocking)
        self._stacks, self._callers, self._function = StackBuilder(), [], None
        self._busy_until = defaultdict(int)
        self.generation = self._ranges = 0

    # Any frame

    def add(self, frame, **row):
        """A row exactly as given."""
        self.rows[frame].append(row)
        return self

    def event(self, frame, line, **row):
        """A row with a stack, a thread, a process and a device."""
        origin = dict(stack_id=self.stack(line), thread=1, process=self.process, device=0)
        return self.add(frame, **origin | row)

    # The host

    def pause(self, duration):
        self.now += duration
        return self

    def stack(self, line):
        return None if line is None else self._stacks.intern([*self._callers, self._frame(line)])

    @contextmanager
    def call(self, line, function, file=None):
        """Inside, events are in a function that `line` calls."""
        outer = self._function, self.file
        self._callers.append(self._frame(line))
        self._function, self.file = function, file or self.file
        yield self
        self._function, self.file = outer
        self._callers.pop()

    def range(self, line, kind, duration, at=None, **columns):
        """With no duration it stays open."""
        start = self._advance(0, at)
        self._ranges += 1
        end = None if duration is None else start + duration
        times = dict(start_ns=start, end_ns=end)
        return self.event("ranges", line, id=self._ranges, kind=kind, **times, **columns)

    def begin_cell(self, cell_id, at=None):
        self._cell = self.range(None, "cell", None, at, cell_id=cell_id).rows["ranges"][-1]
        return self

    def end_cell(self, at=None):
        if self._cell not in self.rows["ranges"]:
            self.rows["ranges"].append(self._cell)
        self._cell["end_ns"] = self._advance(MS, at)
        return self

    @contextmanager
    def cell(self, file=None, cell_id="same"):
        """A run of a notebook's cell, after its user has thought for three seconds."""
        self.file = file or self.file
        self.add("files", file=self.file, label="In[1]", cell_id=cell_id)
        yield self.pause(3000 * MS).begin_cell(cell_id)
        self.end_cell()

    def compile(self, line, name, duration=200 * MS, at=None, cached=False):
        start = self._advance(0, at)
        times = dict(start_ns=start, end_ns=self._advance(duration))
        return self.event("compiles", line, name=name, cached=cached, **times)

    def work(self, line, duration, cpu=1.0, **columns):
        """The host's own code, as the sampler sees it."""
        start = self.now
        times = dict(start_ns=start, end_ns=self._advance(duration), cpu_ns=int(duration * cpu))
        return self.event("samples", line, device=None, **times | columns)

    def driver(self, line, kind, duration, **columns):
        start = self.now
        times = dict(start_ns=start, end_ns=self._advance(duration))
        return self.event("driver_calls", line, kind=kind, **times | columns)

    # Memory

    def alloc(self, line, addr, size, **columns):
        return self._memory("alloc", line, addr, size, **columns)

    def free(self, line, addr, size, **columns):
        return self._memory("free_completed", line, addr, size, **columns)

    def reserve(self, line, addr, size, **columns):
        """A new segment."""
        return self._memory("segment_alloc", line, addr, size, **columns)

    def grow(self, *block, **columns):
        """A new segment, and a block that fills it."""
        return self.reserve(*block, **columns).alloc(*block, **columns)

    def cache(self, *block, **columns):
        """A new segment, whose block is freed at once."""
        return self.grow(*block, **columns).free(*block, **columns)

    def older(self, addr, size, pool="cupy"):
        """A block from before the recording."""
        block = dict(addr=self._bytes(addr), bytes=self._bytes(size), pool=pool)
        return self.add("baseline", level="block", device=0, process=self.process, **block)

    def refuse(self, line, size, at=None, pool="cupy", **figures):
        """An out-of-memory error. `limit=8` fills the column `limit_bytes`."""
        row = dict(self._memory("oom", line, 0, size, at, pool=pool).rows["allocator"][-1])
        del row["action"], row["addr"]
        return self.add("ooms", **row, **{f"{k}_bytes": self._bytes(v) for k, v in figures.items()})

    # The GPU

    def launch(self, line, duration, stream=DEFAULT_STREAM, kernel="step", **columns):
        """It starts when its stream is free, and no sooner than `delay` after the call."""
        self.generation += 1
        ids = dict(generation=self.generation, correlation=self.generation)
        self._queue("launches", line, duration, stream, kernel=kernel, **ids | columns)
        return self

    def copy(self, line, size, stream=DEFAULT_STREAM, pageable=True, duration=None, **columns):
        """To the host, unless `kind` says otherwise. A pageable copy blocks the host."""
        size = self._bytes(size)
        duration = duration or 2 * US + size // (10 if pageable else 50)
        columns = dict(kind="device_to_host", bytes=size, pageable=pageable) | columns
        row = self._queue("copies", line, duration, stream, **columns)
        if pageable:
            self.now = row["return_ns"] = row["end_ns"] + 5 * US
        return self

    def sync(self, line, stream=None, duration=None, at=None):
        """For a stream or else the device, until its work is done or for `duration`."""
        busy = self._busy_until
        start, done = self._advance(0, at), busy[stream] if stream else max([0, *busy.values()])
        end = self._advance(duration or max(done - start, 0) + 3 * US)
        kind = "stream" if stream else "device"
        return self.event("syncs", line, kind=kind, stream=stream, start_ns=start, end_ns=end)

    def get(self, line, size, stream=DEFAULT_STREAM, **copy):
        """As `array.get()`."""
        return self.copy(line, size, stream, **copy).sync(line, stream)

    def yield_gpu(self, duration, stream=DEFAULT_STREAM):
        """Another process takes its turn, which leaves no row."""
        self._busy_until[stream] = max(self._busy_until[stream], self.now) + duration
        return self

    # The result. Keywords are fields of `TraceInfo`.

    def tables(self, **info):
        span = dict(start_ns=self.start_ns, end_ns=max([self.now, *self._busy_until.values()]))
        # Rows added by hand take the place of these.
        frames = dict(
            stacks=self._stacks.rows,
            sources=[
                dict(file=file, line=line, text=text)
                for file in dict.fromkeys(row["file"] for row in self._stacks.rows)
                for line, text in self.source.items()
            ],
            threads=[dict(id=1, process=self.process, name="MainThread")],
            streams=[self._stream(stream) for stream in self._busy_until],
        )
        return Tables(frames | self.rows, TraceInfo(**span | info))

    def trace(self, **info):
        return Trace(self.tables(**info))

    def batch(self, **info):
        """The rows since the last batch, as a recording that still runs delivers them."""
        tables = self.tables(**dict(end_ns=None) | info)
        self.rows.clear()
        return tables

    def _advance(self, duration, at=None):
        self.now = self.now + duration if at is None else self.start_ns + at
        return self.now

    def _bytes(self, size):
        return None if size is None else int(size * self._unit)

    def _frame(self, line):
        if isinstance(line, str):
            line = next(number for number, text in self.source.items() if text.strip() == line)
        above = [text for number, text in self.source.items() if number < line]
        headers = [text[4:].partition("(")[0] for text in above if text.startswith("def ")]
        inside = headers and self.source.get(line, "").startswith(" ")
        return Frame(self.file, line, self._function or (headers[-1] if inside else "<module>"))

    def _memory(self, action, line, addr, size, at=None, **columns):
        block = dict(addr=self._bytes(addr), bytes=self._bytes(size))
        row = dict(time_ns=self._advance(US, at), pool="cupy", stream=DEFAULT_STREAM, **block)
        return self.event("allocator", line, action=action, **row | columns)

    def _queue(self, frame, line, duration, stream, at=None, delay=4 * US, **columns):
        after = {stream}
        if stream == DEFAULT_STREAM:
            after |= self._blocking
        elif stream in self._blocking:
            after.add(DEFAULT_STREAM)
        called = self._advance(6 * US, at)
        start = max(called + delay, *(self._busy_until[each] for each in after))
        self._busy_until[stream] = start + duration
        row = dict(launch_ns=called, return_ns=self._advance(4 * US), stream=stream, context=1)
        self.event(frame, line, start_ns=start, end_ns=start + duration, **row | columns)
        return self.rows[frame][-1]

    def _stream(self, stream):
        default = stream == DEFAULT_STREAM
        flags = int(not default and stream not in self._blocking)
        kind = "legacy" if default else "created"
        return dict(id=stream, process=self.process, kind=kind, creation_flags=flags)
