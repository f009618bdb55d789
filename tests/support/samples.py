"""Traces for the viewer: hand-written ones with exact figures, and real ones."""

from collections import defaultdict

import numpy as np
from support.paths import DATA

import cudaviz
from cudaviz.formats.reader import read_trace
from cudaviz.trace.info import GPU_ACTIVITY, TIMES, TraceInfo
from cudaviz.trace.merging import merge_tables
from cudaviz.trace.tables import Tables

US, MS, MiB = 10**3, 10**6, 2**20
EPOCH = 1_790_000_000 * 10**9 + 1
FILE = "/srv/private/solve.py"
PYTORCH = DATA / "pytorch"
SOURCE = {
    3: "weights = cp.ones(2**23)",
    5: "scratch = cp.empty(2**24)",
    7: "smooth(grid, block, (scratch,))",
    8: "batch = cp.asarray(host)",
    9: "gather(grid, block, (batch, index))",
    11: "compute.synchronize()",
    20: "solve()",
}
KERNEL = """__global__ void gather(float* x, int* index, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  assert(index[i] < n);
  x[i] = x[index[i]];
}"""
MARKUP = ("k<b>", "</script><script>alert(1)</script>", '<a href="x">y</a>', "<!-- &amp;")


def pytorch(name):
    return read_trace(PYTORCH / name)


def demo():
    return cudaviz.demo()._tables


class Sketch:
    """Rows with times that count from the start. A line's number is also its stack's id."""

    def __init__(self, file=FILE, source=SOURCE):
        self.rows = defaultdict(list)
        for line, text in source.items():
            parent, function = (None, "<module>") if line == 20 else (20, "solve")
            frame = dict(file=file, line=line, function=function)
            self.add("stacks", id=line, parent=parent, site=line, **frame)
            self.add("sources", file=file, line=line, text=text)

    def add(self, frame, **row):
        moments = {name: EPOCH + at for name, at in row.items() if name.endswith("_ns")}
        self.rows[frame].append(row | moments)

    def event(self, frame, line, thread=1, device=0, **row):
        self.add(frame, stack_id=line, thread=thread, device=device, process=0, **row)

    def launch(self, kernel, line, start, end, stream, queued=MS, context=1, **row):
        generation = len(self.rows["launches"]) + 1
        times = dict(launch_ns=start - queued, start_ns=start, end_ns=end)
        place = dict(stream=stream, context=context, generation=generation)
        self.event("launches", line, kernel=kernel, **times, **place, **row)
        return generation

    def memory(self, action, line, time, addr, size):
        block = dict(addr=2**40 + addr, bytes=size, pool="cupy", stream=1)
        self.event("allocator", line, action=action, time_ns=time, **block)

    def tables(self, **info):
        return Tables(self.rows, TraceInfo(start_ns=EPOCH, **info))


def solver():
    """100 ms with some of everything. The peak is 224 MiB, from 30 ms to 60 ms."""
    sketch = Sketch()
    for thread, name in ((1, "MainThread"), (2, "loader")):
        sketch.add("threads", id=thread, process=0, name=name)
    for stream, name, context in ((1, "compute", 1), (2, "upload", 1), (3, None, 2)):
        sketch.add("streams", id=stream, name=name, context=context, process=0, creation_flags=1)
    sketch.add("contexts", id=1, primary=True, device=0, process=0)
    sketch.add("contexts", id=2, name="side", device=0, process=0)
    sketch.event("ranges", 20, id=1, kind="cell", name="In[1]", start_ns=0, end_ns=100 * MS)
    sketch.event("ranges", 20, id=2, kind="user", name="epoch", start_ns=5 * MS, end_ns=90 * MS)
    sketch.event("ranges", 20, id=3, kind="nvtx", name="step", start_ns=8 * MS, end_ns=42 * MS)

    sketch.memory("segment_alloc", 3, 1 * MS, 0, 256 * MiB)
    sketch.memory("alloc", 3, 1 * MS, 0, 64 * MiB)
    sketch.memory("alloc", 5, 10 * MS, 64 * MiB, 128 * MiB)
    sketch.memory("alloc", 8, 30 * MS, 192 * MiB, 32 * MiB)
    sketch.memory("free_completed", 11, 60 * MS, 64 * MiB, 128 * MiB)

    sketch.event("compiles", 7, name="smooth", start_ns=2 * MS, end_ns=9 * MS, cached=False)
    shape = dict(grid_x=4096, grid_y=1, grid_z=1, block_x=256, block_y=1, block_z=1)
    sketch.launch("smooth", 7, 12 * MS, 40 * MS, 1, queued=2 * MS, **shape)
    sketch.event("syncs", 11, kind="stream", stream=1, start_ns=15 * MS, end_ns=40 * MS + US)
    times = dict(launch_ns=31 * MS, return_ns=31 * MS + US, start_ns=32 * MS, end_ns=38 * MS)
    copy = dict(kind="host_to_device", bytes=32 * MiB, pageable=False, stream=2, context=1)
    sketch.event("copies", 8, thread=2, **copy, **times)
    sketch.launch("smooth", 7, 45 * MS, 47 * MS, 3, context=2, **shape)
    for start in (50, 54, 58):
        sketch.launch("gather", 9, start * MS, (start + 3) * MS, 1, **shape)
    guilty = sketch.launch("gather", 9, 70 * MS, 80 * MS, 1, **shape)
    sketch.event(
        "assertions",
        9,
        **dict(assertion_msg="index[i] < n", function_name="gather", line_number=3),
        **dict(caller=guilty, kernel="gather", stream=1, time_ns=95 * MS),
        **dict(block_id=[3584, 0, 0], thread_id=[7, 0, 0], failed_threads=1200),
        **dict(source=KERNEL, source_line=1, grid=[4096, 1, 1]),
        **dict(grid_map=[0] * 14 + [200, 1000], grid_map_columns=16),
    )

    held = dict(file=FILE, line=3, bytes=64 * MiB)
    sketch.add("holders", kind="variable", path='model["w"]', fix='del model["w"]', **held)
    parts = dict(live_arrays=96, cached_blocks=160, context=512, free=256)
    for part, size in parts.items():
        sketch.add("ledger", part=part, bytes=size * MiB, device=0, inferred=part == "context")
    gpu = dict(name="Sketched GPU", total_bytes=1024 * MiB)
    return sketch.tables(end_ns=EPOCH + 100 * MS, devices=(gpu,), versions={"CuPy": "14.2.0"})


def haystack(events=200_000):
    """100 s of small events. At 30 s a 1 GiB block lives for 1 µs, and at 70 s one launch fails."""
    sketch = Sketch()
    times = EPOCH + np.arange(events) * (10**11 // events)
    spike, guilty = events * 3 // 10, events * 7 // 10
    sizes = np.full(events, MiB)
    sizes[spike] = 1024 * MiB
    sketch.rows["allocator"] = dict(
        time_ns=np.column_stack([times, times + US]).ravel(),
        action=["alloc", "free_completed"] * events,
        bytes=sizes.repeat(2),
        addr=np.full(2 * events, 4096),
        pool=["cupy"] * (2 * events),
        stack_id=np.full(2 * events, 5),
    )
    sketch.rows["launches"] = dict(
        generation=np.arange(events),
        kernel=["rare" if row == spike else "common" for row in range(events)],
        start_ns=times,
        end_ns=times + np.where(np.isin(np.arange(events), [spike, guilty]), US, 400 * US),
        stream=np.full(events, 1),
        process=np.full(events, 0),
        stack_id=np.full(events, 7),
    )
    site = dict(assertion_msg="i < n", function_name="common", line_number=3)
    sketch.event("assertions", 7, **site, caller=guilty, stream=1, time_ns=99 * 10**9)
    return sketch.tables()


def many_streams(count=300):
    sketch = Sketch()
    for stream in range(1, count + 1):
        sketch.launch(f"part_{stream}", 7, stream * MS, (stream + 20) * MS, stream)
    return sketch.tables()


def untimed():
    """As a memory snapshot of PyTorch 2.0 is."""
    sketch = Sketch()
    for line, action, addr in ((3, "alloc", 0), (5, "alloc", MiB), (11, "free_completed", 0)):
        sketch.event("allocator", line, action=action, addr=addr, bytes=MiB, pool="torch")
    lacks = {TIMES: "This snapshot has no times.", GPU_ACTIVITY: "It has no kernels."}
    return Tables(sketch.rows, TraceInfo(source="snapshot", lacks=lacks))


def cluster():
    parts = []
    for rank in (0, 1):
        sketch = Sketch()
        sketch.add("processes", id=0, host="node-7")
        sketch.memory("alloc", 3, MS, 0, (1 + rank) * 64 * MiB)
        for device in (0, 1):
            sketch.launch("smooth", 7, 2 * MS, 9 * MS, stream=1 + device, device=device)
        parts.append(sketch.tables(rank=rank))
    return merge_tables(parts)


def named(text):
    """A trace in which every name, line of source and message is `text`."""
    sketch = Sketch(file=text.replace("/", ""), source={3: text, 20: text})
    sketch.add("streams", id=1, name=text, process=0)
    sketch.add("threads", id=1, name=text, process=0)
    sketch.event("ranges", 3, id=1, kind="user", name=text, start_ns=0, end_ns=10 * MS)
    sketch.memory("segment_alloc", 3, MS, 0, MiB)
    sketch.memory("alloc", 3, MS, 0, MiB)
    guilty = sketch.launch(text, 3, 2 * MS, 5 * MS, 1)
    sketch.launch(text, 3, 6 * MS, 9 * MS, 1)
    site = dict(assertion_msg=text, function_name=text, line_number=1, source=text, source_line=1)
    sketch.event("assertions", 3, **site, caller=guilty, kernel=text, time_ns=9 * MS)
    sketch.add("holders", kind="variable", path=text, fix=text, bytes=MiB)
    sketch.add("ledger", part="context", detail=text, bytes=MiB)
    return sketch.tables(title=text, notes=(text,), versions={"CuPy": text})
