"""Small traces, written as programs: each call is an event on a line of a source file."""

from cudaviz.trace.info import TraceInfo
from cudaviz.trace.stacks import Frame, StackBuilder
from cudaviz.trace.tables import Tables

MiB = 2**20
MS = 10**6


class Sketch:
    """Lines are named by their text, or by number where the text is repeated."""

    def __init__(self, source, file="/job/train.py", start_ns=1000 * MS, host="node"):
        self.lines, self.file, self.host = source.strip("\n").split("\n"), file, host
        self.start_ns = self.now = start_ns
        self.stacks = StackBuilder()
        self.rows = {name: [] for name in ("allocator", "launches", "syncs", "copies", "baseline")}

    def alloc(self, line, addr, size, pool="cupy"):
        return self._memory(line, "alloc", addr, size, pool)

    def free(self, line, addr, size, pool="cupy"):
        return self._memory(line, "free_completed", addr, size, pool)

    def older(self, addr, size):
        block = dict(level="block", addr=addr, bytes=size, pool="cupy", device=0, process=0)
        self.rows["baseline"].append(block)
        return self

    def launch(self, line, kernel, ns):
        generation = len(self.rows["launches"]) + 1
        ids = dict(generation=generation, correlation=generation, stream=7, context=1)
        times = dict(launch_ns=self.now, return_ns=self.now)
        return self._span("launches", line, ns, kernel=kernel, **ids, **times)

    def sync(self, line, ns):
        return self._span("syncs", line, ns, kind="stream", stream=7)

    def download(self, line, ns):
        times = dict(launch_ns=self.now, return_ns=self.now + ns)
        copy = dict(kind="device_to_host", bytes=4, pageable=True, stream=7)
        return self._span("copies", line, ns, **copy, **times)

    def tables(self, source=True, **info):
        texts = [dict(file=self.file, line=n, text=t) for n, t in enumerate(self.lines, 1)]
        return Tables(
            {
                **self.rows,
                "stacks": self.stacks.rows,
                "sources": texts if source else [],
                "processes": [dict(id=0, host=self.host)],
            },
            TraceInfo(start_ns=self.start_ns, end_ns=self.now, **info),
        )

    def _origin(self, line):
        stripped = [text.strip() for text in self.lines]
        number = line if isinstance(line, int) else stripped.index(line) + 1
        headers = [text for text in self.lines[:number] if text.startswith("def ")]
        inside = headers and self.lines[number - 1].startswith(" ")
        function = headers[-1][4:].partition("(")[0] if inside else "<module>"
        stack_id = self.stacks.intern([Frame(self.file, number, function)])
        return dict(stack_id=stack_id, process=0, thread=1, device=0)

    def _memory(self, line, action, addr, size, pool):
        self.now += MS
        block = dict(action=action, addr=addr, bytes=size, pool=pool, stream=7)
        self.rows["allocator"].append(dict(time_ns=self.now, **block, **self._origin(line)))
        return self

    def _span(self, frame, line, ns, **row):
        span = dict(start_ns=self.now, end_ns=self.now + ns)
        self.rows[frame].append({**span, **row, **self._origin(line)})
        self.now += ns
        return self
