"""Hand-written timelines: each call adds the rows that its CUDA counterpart would leave."""

from collections import defaultdict
from contextlib import contextmanager

from cudaviz.trace.tables import Tables

US, MS, MiB = 10**3, 10**6, 2**20
DEFAULT = 1
FILE = "/app/solve.py"
EPOCH = 1_790_000_000 * 10**9


class Timeline:
    """Stream 1 is the legacy default stream. Others are non-blocking unless in `blocking`."""

    def __init__(self, blocking=(), sources=None, process=0):
        self.now, self.file, self.process = EPOCH, FILE, process
        self.rows = defaultdict(list)
        self.rows["threads"] = [dict(id=1, process=process, name="MainThread")]
        self._blocking, self._sources = set(blocking), sources or {}
        self._free = defaultdict(int)

    def pause(self, duration):
        self.now += duration

    def yield_gpu(self, duration, stream=DEFAULT):
        """Another process takes its turn, which leaves no row."""
        self._free[stream] = max(self._free[stream], self.now) + duration

    def launch(self, line, duration, stream=DEFAULT, kernel="step", thread=1, threads=1):
        row = self._queue("launches", line, duration, stream, thread)
        row.update(kernel=kernel, grid_x=threads)

    def copy(self, line, size, stream=DEFAULT, pageable=True, kind="device_to_host"):
        row = self._queue("copies", line, 2 * US + size // (10 if pageable else 50), stream, 1)
        if pageable:
            self.now = row["end_ns"] + 5 * US
        row.update(kind=kind, bytes=size, pageable=pageable, return_ns=self.now)

    def get(self, line, size, stream=DEFAULT, pageable=True):
        self.copy(line, size, stream, pageable)
        self.sync(line, stream)

    def sync(self, line, stream=None):
        done = max(self._free.values(), default=0) if stream is None else self._free[stream]
        start, self.now = self.now, max(self.now, done) + 3 * US
        kind = "device" if stream is None else "stream"
        self._add("syncs", line, 1, kind=kind, start_ns=start, end_ns=self.now, stream=stream)

    def compile(self, line, name, duration=200 * MS, cached=False):
        start, self.now = self.now, self.now + duration
        self._add("compiles", line, 1, name=name, start_ns=start, end_ns=self.now, cached=cached)

    @contextmanager
    def cell(self, file=None):
        self.pause(3000 * MS)
        start, self.file = self.now, file or self.file
        self.rows["files"].append(dict(file=self.file, label="In[1]", cell_id="same"))
        yield
        self.pause(MS)
        self._add("ranges", 1, 1, kind="cell", start_ns=start, end_ns=self.now)

    def tables(self):
        streams = [
            dict(
                id=stream,
                kind="legacy" if stream == DEFAULT else "created",
                creation_flags=int(stream != DEFAULT and stream not in self._blocking),
            )
            for stream in self._free
        ]
        files = {self.file, *(row["file"] for row in self.rows["files"])}
        sources = [
            dict(file=file, line=line, text=text)
            for file in files
            for line, text in self._sources.items()
        ]
        return Tables({**self.rows, "streams": streams, "sources": sources})

    def _queue(self, frame, line, duration, stream, thread):
        after = {stream}
        if stream == DEFAULT:
            after |= self._blocking
        elif stream in self._blocking:
            after.add(DEFAULT)
        self.now += 6 * US
        start = max(self.now + 4 * US, *(self._free[each] for each in after))
        self._free[stream] = start + duration
        times = dict(launch_ns=self.now, return_ns=self.now + 4 * US, start_ns=start)
        self.now += 4 * US
        return self._add(frame, line, thread, **times, end_ns=start + duration, stream=stream)

    def _add(self, frame, line, thread, **row):
        file = None if line is None else self.file
        row.update(file=file, line=line, thread=thread, process=self.process, device=0)
        self.rows[frame].append(row)
        return row
