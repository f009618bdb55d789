"""A store that drops events while a child's rows come later than its parent's."""

import random

from cudaviz import Trace
from cudaviz.live.store import Store
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.tables import Tables

INFO = TraceInfo(source="cupy", start_ns=1)
PARENT, CHILD = 1, 2


def turn(process, time_ns, size):
    """An array, held for a moment, with an address that does not compress."""
    block = dict(process=process, pool="cupy", device=0, addr=random.getrandbits(48), bytes=size)
    return [
        dict(block, action="alloc", time_ns=time_ns),
        dict(block, action="free_completed", time_ns=time_ns + 5),
    ]


def stored(batches):
    store = Store(INFO, max_bytes=60_000)
    store.add(Tables({"processes": [dict(id=PARENT, pid=1), dict(id=CHILD, pid=2)]}, INFO))
    for rows in batches:
        store.add(Tables({"allocator": rows}, INFO))
    trace = Trace(store.snapshot())
    assert trace.info.dropped.events > 100
    return trace


def taking_turns(count):
    """The child's free comes one batch after the parent's next array."""
    owed = []
    for start_ns in range(100, 100 * count, 100):
        made, freed = turn(CHILD, start_ns, 2000)
        yield [*owed, made, *turn(PARENT, start_ns + 50, 3000)]
        owed = [freed]
    yield owed


def test_processes_that_take_turns_do_not_add_up():
    summary = stored(taking_turns(150)).summary()
    assert summary["peak_used_bytes"] == 3000 and "joint peak" not in (summary["lacks"] or "")


def test_rows_that_come_after_their_time_was_dropped_are_admitted():
    trace = stored([*taking_turns(150), turn(CHILD, 151, 2000)])
    assert "the joint peak may be too high or too low" in trace.summary()["lacks"]
