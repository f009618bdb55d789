"""Traces for the viewer: hand-written ones with exact figures, and real ones."""

import random

import numpy as np
from support.paths import PYTORCH
from support.sketch import EPOCH, MS, US, MiB, Sketch

import cudaviz
from cudaviz.formats.reader import read_trace
from cudaviz.trace.info import GPU_ACTIVITY, TIMES
from cudaviz.trace.merging import merge_tables

FILE = "/srv/private/solve.py"
BASE = 2**40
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


def solver():
    """100 ms with some of everything. The peak is 224 MiB, from 30 ms to 60 ms."""
    sketch = Sketch(SOURCE, FILE)
    for thread, name in ((1, "MainThread"), (2, "loader")):
        sketch.add("threads", id=thread, process=0, name=name)
    for stream, name, context in ((1, "compute", 1), (2, "upload", 1), (3, None, 2)):
        sketch.add("streams", id=stream, name=name, context=context, process=0, creation_flags=1)
    sketch.add("contexts", id=1, primary=True, device=0, process=0)
    sketch.add("contexts", id=2, name="side", device=0, process=0)
    sketch.range(20, "cell", 100 * MS, at=0, name="In[1]")
    sketch.range(20, "user", 85 * MS, at=5 * MS, name="epoch")
    sketch.range(20, "nvtx", 34 * MS, at=8 * MS, name="step")

    with sketch.call(20, "solve"):
        sketch.reserve(3, BASE, 256 * MiB, at=MS).alloc(3, BASE, 64 * MiB, at=MS)
        sketch.alloc(5, BASE + 64 * MiB, 128 * MiB, at=10 * MS)
        sketch.alloc(8, BASE + 192 * MiB, 32 * MiB, at=30 * MS)
        sketch.free(11, BASE + 64 * MiB, 128 * MiB, at=60 * MS)

        shape = dict(grid_x=4096, grid_y=1, grid_z=1, block_x=256, block_y=1, block_z=1)
        sketch.compile(7, "smooth", 7 * MS, at=2 * MS)
        sketch.launch(7, 28 * MS, 1, "smooth", at=10 * MS, delay=2 * MS, **shape)
        sketch.sync(11, 1, 25 * MS + US, at=15 * MS)
        upload = dict(kind="host_to_device", pageable=False, thread=2)
        sketch.copy(8, 32 * MiB, 2, duration=6 * MS, at=31 * MS, delay=MS, **upload)
        sketch.launch(7, 2 * MS, 3, "smooth", at=44 * MS, delay=MS, context=2, **shape)
        for at, duration in ((49, 3), (53, 3), (57, 3), (69, 10)):
            sketch.launch(9, duration * MS, 1, "gather", at=at * MS, delay=MS, **shape)
        sketch.event(
            "assertions",
            9,
            **dict(assertion_msg="index[i] < n", function_name="gather", line_number=3),
            **dict(caller=sketch.generation, kernel="gather", stream=1, time_ns=EPOCH + 95 * MS),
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
    sketch = Sketch(SOURCE, FILE)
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
        stack_id=np.full(2 * events, sketch.stack(5)),
    )
    sketch.rows["launches"] = dict(
        generation=np.arange(events),
        kernel=["rare" if row == spike else "common" for row in range(events)],
        start_ns=times,
        end_ns=times + np.where(np.isin(np.arange(events), [spike, guilty]), US, 400 * US),
        stream=np.full(events, 1),
        process=np.full(events, 0),
        stack_id=np.full(events, sketch.stack(7)),
    )
    site = dict(assertion_msg="i < n", function_name="common", line_number=3)
    sketch.event("assertions", 7, **site, caller=guilty, stream=1, time_ns=EPOCH + 99 * 10**9)
    return sketch.tables(end_ns=None)


def many_streams(count=300):
    sketch = Sketch(SOURCE, FILE)
    for stream in range(1, count + 1):
        sketch.launch(7, 20 * MS, stream, f"part_{stream}", at=(stream - 1) * MS, delay=MS)
    return sketch.tables().replace(streams=[])


def untimed():
    """As a memory snapshot of PyTorch 2.0 is."""
    sketch, unknown = Sketch(SOURCE, FILE, unit=MiB), dict(time_ns=None, stream=None, pool="torch")
    sketch.alloc(3, 0, 1, **unknown).alloc(5, 1, 1, **unknown).free(11, 0, 1, **unknown)
    lacks = {TIMES: "This snapshot has no times.", GPU_ACTIVITY: "It has no kernels."}
    return sketch.tables(source="snapshot", start_ns=None, end_ns=None, lacks=lacks)


def cluster():
    parts = []
    for rank in (0, 1):
        sketch = Sketch(SOURCE, FILE).add("processes", id=0, host="node-7")
        sketch.alloc(3, BASE, (1 + rank) * 64 * MiB, at=MS)
        for device in (0, 1):
            sketch.launch(7, 7 * MS, 1 + device, "smooth", at=MS, delay=MS, device=device)
        parts.append(sketch.tables(rank=rank).replace(streams=[]))
    return merge_tables(parts)


def named(text):
    """A trace in which every name, line of source and message is `text`."""
    sketch = Sketch({3: text, 20: text}, text.replace("/", ""))
    sketch.add("streams", id=1, name=text, process=0)
    sketch.add("threads", id=1, name=text, process=0)
    with sketch.call(20, "solve"):
        sketch.range(3, "user", 10 * MS, name=text).grow(3, BASE, MiB, at=MS)
        for at in (MS, 5 * MS):
            sketch.launch(3, 3 * MS, kernel=text, at=at, delay=MS)
        site = dict(assertion_msg=text, function_name=text, line_number=1)
        site |= dict(source=text, source_line=1, kernel=text)
        sketch.event("assertions", 3, **site, caller=1, time_ns=EPOCH + 9 * MS)
    sketch.add("holders", kind="variable", path=text, fix=text, bytes=MiB)
    sketch.add("ledger", part="context", detail=text, bytes=MiB)
    return sketch.tables(end_ns=None, title=text, notes=(text,), versions={"CuPy": text})


def churn(sketch, pairs, at):
    """At scattered addresses, so that the rows compress no better than real ones."""
    for addr in random.Random(at).sample(range(2**28), pairs):
        sketch.alloc(None, addr, 1, at=at).free(None, addr, 1, at=at)
    return sketch


def refuse_a_terabyte(sketch, at):
    """In line 2 of the cell "a", on a card of 1 GiB. `sketch` counts in MiB."""
    sketch.source, sketch.file = {2: "cp.empty(2**40)"}, "cell.py"
    sketch.add("files", file="cell.py", label="In[1]", cell_id="a")
    return sketch.refuse(2, 2**20, at, device_total=1024, device_free=1024)


def unknown_pools():
    """Allocators that cudaviz has never heard of. A new kind of memory comes last."""
    sketch = Sketch(SOURCE, FILE, unit=MiB)
    pools = dict(
        arena=dict(library="acme", memory="device"),
        staging=dict(library="acme", memory="pinned"),
        heap=dict(library="acme", memory="host"),
        runtime=dict(library="acme", memory="device", holds_arrays=False),
        unified=dict(library="acme", memory="managed"),
    )
    for step, (name, facts) in enumerate(pools.items(), 1):
        sketch.add("pools", name=name, process=0, **facts)
        sketch.alloc(3, 100 * step, 2**step, pool=name, at=step * MS)
    return sketch.free(11, 100, 2, pool="arena", at=9 * MS).tables()


def leaking(sketch, line, at=1000, **columns):
    """Adds a loop in which a line keeps 16 units each round, at addresses from `at` on."""
    for number in range(12):
        sketch.alloc(line, at + 16 * number, 16, **columns).pause(MS)
        sketch.alloc(line + 50, at - 1, 1, **columns).free(line + 50, at - 1, 1, **columns)
    return sketch
