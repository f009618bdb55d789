"""What the benchmarks of overhead share: a process for each mode, and CUPTI alone as a peer.

The processes take turns on the same four cores, and a turn is longer than the collector's period,
so the recorder's background work counts. In `alternate` each mode's main thread has the same core.

A busy host can swamp the differences. `--short-turns` cuts each turn into 16, which it then slows
alike. But most of the background work falls between cudaviz's turns, so those figures are too low.
"""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

# CUPTI's numbers: copies, memsets and kernels; the driver's domain; three ways to launch.
ACTIVITY_KINDS, DRIVER_API, LAUNCH_CALLS = (1, 2, 10), 1, (307, 514, 652)
BUFFER_BYTES = 8 << 20
PIECES = 16 if "--short-turns" in sys.argv else 1
CORES = sorted(os.sched_getaffinity(0))[-4:]


# Calls a worker's method by its name.
Ask = Callable[..., Any]

# In a worker.
_parent: Any = None


def _serve(connection: Any, make: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    global _parent
    _parent, worker = connection, make(*arguments)
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(int(thread), CORES)
    with contextlib.suppress(EOFError):
        while True:
            method, *rest = connection.recv()
            connection.send(getattr(worker, method)(*rest))


def start(make: Callable[..., object], *arguments: Any) -> Ask:
    """Makes `make(*arguments)` in a process of its own."""
    ours, theirs = multiprocessing.Pipe()
    spawning = multiprocessing.get_context("spawn")
    spawning.Process(target=_serve, args=(theirs, make, arguments), daemon=True).start()
    theirs.close()

    def ask(*call: Any) -> Any:
        ours.send(call)
        return ours.recv()

    return ask


def take_turns(timed: Callable[[], float]) -> None:
    """For a worker's `measure`, once its tool is on. It returns after the last round."""
    _parent.send(timed())
    while core := _parent.recv():
        os.sched_setaffinity(0, core)
        figure = timed()
        # Threads that start from this one must have all the cores.
        os.sched_setaffinity(0, CORES)
        _parent.send(figure)


def alternate(workers: dict[str, Ask], rounds: int) -> dict[str, list[float]]:
    """Each mode's mean in each round."""
    for ask in workers.values():
        ask("measure")
    figures: dict[str, list[float]] = {mode: [0.0] * rounds for mode in workers}
    for number, turn in itertools.product(range(rounds), range(PIECES)):
        for mode in random.sample(list(workers), len(workers)):
            figures[mode][number] += workers[mode](CORES[(number + turn) % len(CORES)]) / PIECES
    for ask in workers.values():
        ask()
    return figures


def report(name: str, figures: list[float], unit: str = "µs") -> float:
    low, middle, high = statistics.quantiles(figures, n=4)
    print(f"{name:<46}{middle:8.2f} {unit}  (quartiles {low:.2f} to {high:.2f})")
    return middle


@contextlib.contextmanager
def bare_cupti() -> Iterator[None]:
    """CUPTI times the GPU's work and calls back at each launch. Nothing is done with either."""
    from cudaviz.capture.driver import cupti

    library, address, size = ctypes.CDLL(cupti.load().path), ctypes.c_void_p, ctypes.c_size_t
    buffers = [ctypes.create_string_buffer(BUFFER_BYTES) for _ in range(4)]
    idle, returned = [*map(ctypes.addressof, buffers)], []

    @ctypes.CFUNCTYPE(None, *map(ctypes.POINTER, (address, size, size)))
    def give(start: Any, length: Any, most_records: Any) -> None:
        if not idle:
            buffers.append(ctypes.create_string_buffer(BUFFER_BYTES))
            idle.append(ctypes.addressof(buffers[-1]))
        start[0], length[0], most_records[0] = idle.pop(), BUFFER_BYTES, 0

    @ctypes.CFUNCTYPE(None, address, ctypes.c_uint32, address, size, size)
    def take(_context: int, _stream: int, start: int, _length: int, used: int) -> None:
        idle.append(start)
        returned.append(used)

    subscriber, do_nothing = address(), ctypes.CDLL(None).labs
    assert not library.cuptiSubscribe(ctypes.byref(subscriber), do_nothing, None)
    for call in LAUNCH_CALLS:
        assert not library.cuptiEnableCallback(1, subscriber, DRIVER_API, call)
    assert not library.cuptiActivityRegisterCallbacks(give, take)
    for kind in ACTIVITY_KINDS:
        assert not library.cuptiActivityEnable(kind)
    yield
    library.cuptiActivityFlushAll(1)
    for kind in ACTIVITY_KINDS:
        library.cuptiActivityDisable(kind)
    library.cuptiUnsubscribe(subscriber)
    assert sum(returned), "CUPTI recorded nothing"
