"""Timing round trips to the scheduler, whose clock is the one that all can reach."""

import pickle
import time
from typing import Any

from cudaviz.live.clocks import Offset, RoundTrip, estimate

_ROUND_TRIPS = 8
# A function of the standard library, as the scheduler need not have cudaviz.
_ASK_THE_TIME = {
    "function": pickle.dumps(time.time_ns),
    "args": pickle.dumps(()),
    "kwargs": pickle.dumps({}),
}


async def offset_to_scheduler(scheduler: Any) -> Offset:
    """`scheduler` is a worker's or a client's connection to it."""
    trips = []
    for _ in range(_ROUND_TRIPS):
        sent_ns = time.time_ns()
        reply = await scheduler.run_function(**_ASK_THE_TIME, wait=True)
        trips.append(RoundTrip(sent_ns, reply["result"], time.time_ns()))
    return estimate(trips)
