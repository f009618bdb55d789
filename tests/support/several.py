"""Traces with several GPUs, or several libraries."""

import msgspec
from support.sketch import MS, MiB, Sketch

from cudaviz.formats.snapshot.conversion import snapshot_tables
from cudaviz.formats.snapshot.records import PinnedMemory, Snapshot
from cudaviz.trace.merging import merge_tables

GiB = 2**30


def three_gpus(steps=(20, 24, 12)):
    """A snapshot in which line 12 keeps 1 GiB a step on each GPU, beside 8 GiB of weights.

    The peaks are 31, 35 and 23 GiB. GPU 1 is refused after its 24th step.
    """
    segments, traces = [], []
    for device, count in enumerate(steps):
        entries, base = [], (device + 1) << 40

        def happens(action, line, at, size, step, entries=entries, base=base, **more):
            frames = [dict(filename="/job/train.py", line=line, name="train")]
            time_us = 10**15 + step * 10**5 + len(entries)
            place = dict(addr=base + at * GiB, size=size * GiB, stream=0)
            entries.append(dict(action=action, time_us=time_us, frames=frames, **place, **more))

        def grow(line, at, size, step, state="active_allocated", base=base, device=device):
            happens("segment_alloc", line, at, size, step)
            block = dict(size=size * GiB, state=state)
            place = dict(address=base + at * GiB, total_size=size * GiB)
            segments.append(dict(**place, device=device, stream=0, blocks=[block]))
            if state != "inactive":
                happens("alloc", line, at, size, step)

        grow(3, 0, 8, 0)
        grow(10, 8, 3, 0, "inactive")
        for step in range(1, count + 1):
            happens("alloc", 10, 8, 3, step)
            grow(12, 10 + step, 1, step)
            if (device, step) == (1, 24):
                happens("oom", 13, 0, 3, step, device_free=GiB // 2)
            happens("free_completed", 14, 8, 3, step)
        traces.append(entries)
    snapshot = msgspec.convert(dict(segments=segments, device_traces=traces), Snapshot)
    return snapshot_tables(snapshot, PinnedMemory(), "three.pickle")


def worker(rank, size, device=0, **process):
    sketch = Sketch(unit=MiB).add("processes", id=0, **process)
    return (
        sketch.grow(3, 0, size, device=device)
        .pause(MS)
        .free(4, 0, size, device=device)
        .tables(rank=rank)
    )


def workers():
    """Each calls its card 0. The first two share one."""
    cards = ((100, 77), (200, 77), (250, 55))
    return merge_tables([worker(n, size, gpus=[card]) for n, (size, card) in enumerate(cards)])


def with_libraries(sketch):
    """Describes the pools as a live recording does."""
    for name in ("cupy", "torch", "jax", "rmm"):
        facts = dict(draws_on="driver", splits_segments=name in ("cupy", "torch"))
        sketch.add("pools", name=name, library=name, process=sketch.process, **facts)
    return sketch.add("pools", name="driver", holds_arrays=False, process=sketch.process)


def libraries():
    """At the peak CuPy uses 1,024 MiB, PyTorch 1,536 and JAX 640, and 900 are not followed."""
    sketch = with_libraries(Sketch(file="/job/mixed.py", unit=MiB))
    total = dict(pool="jax", inferred=True)
    sketch.grow(3, 0, 1024, at=5 * MS).reserve(4, 50_000, 900, pool="driver", at=15 * MS)
    sketch.reserve(6, None, 1024, at=20 * MS, **total).reserve(9, 2000, 2048, pool="torch")
    for _ in range(10):
        sketch.pause(3 * MS).alloc(6, None, 64, **total).alloc(9, 2000, 1536, pool="torch")
        sketch.pause(3 * MS).free(10, 2000, 1536, pool="torch")
    return sketch.pause(5 * MS).free(12, 0, 1024).pause(10 * MS).tables()
