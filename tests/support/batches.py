"""Hand-written batches of a notebook's recording. Times are in milliseconds, sizes in MiB."""

import random

from cudaviz.trace.info import TraceInfo
from cudaviz.trace.tables import Tables

EPOCH, MS, MiB = 1_790_000_000 * 10**9, 10**6, 2**20
ON_A_GPU = TraceInfo(start_ns=EPOCH, lacks={"host_memory": "NumPy is not recorded."})


def batch(info=ON_A_GPU, **frames):
    return Tables(frames, info)


def at(ms):
    return None if ms is None else EPOCH + ms * MS


def cell(name, start, end=None):
    return dict(kind="cell", cell_id=name, id=start, start_ns=at(start), end_ns=at(end))


def change(ms, size, pool="cupy", addr=None):
    action = "alloc" if size > 0 else "free_completed"
    return dict(time_ns=at(ms), action=action, bytes=abs(size) * MiB, pool=pool, addr=addr)


def launch(launched, start, end):
    return dict(kernel="step", launch_ns=at(launched), start_ns=at(start), end_ns=at(end))


def failed_request(ms):
    facts = dict(time_ns=at(ms), bytes=2**40, pool="cupy", file="cell.py", line=2)
    return dict(
        allocator=[dict(facts, action="oom")],
        ooms=[dict(facts, device_total_bytes=2**30, device_free_bytes=2**30)],
        files=[dict(file="cell.py", label="In[1]", cell_id="a")],
        sources=[dict(file="cell.py", line=2, text="cp.empty(2**40)")],
    )


def churn(ms, pairs):
    """At scattered addresses, so that the rows compress no better than real ones."""
    addresses = random.Random(ms).sample(range(2**48), pairs)
    return [change(ms, sign, addr=addr) for addr in addresses for sign in (1, -1)]
