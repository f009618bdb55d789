"""The timeline equals the allocators' own figures, whichever allocator is in use."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import numpy as np
import pytest
from gpu import cases
from gpu.cases import MiB, line_of
from gpu.memory_cases import ALLOCATORS, block

import cudaviz


class Shuffle:
    """Random allocations, views, frees and trims on several streams and two threads."""

    def __init__(self, seed, pool):
        self.chance, self.pool, self.arrays = random.Random(seed), pool, []
        self.streams = [cp.cuda.Stream.null, cp.cuda.Stream.ptds]
        self.streams += [cp.cuda.Stream(), cp.cuda.Stream(non_blocking=True)]
        self.executor = ThreadPoolExecutor(1)

    def step(self):
        """Returns the time, and the pool's figures then."""
        actions = (self.allocate, self.free, self.view, self.trim, self.trim_one_stream)
        (action,) = self.chance.choices(actions, (10, 9, 1, 1, 1))
        if self.chance.random() < 0.1:
            self.executor.submit(action).result()
        else:
            action()
        return time.time_ns(), self.pool.used_bytes(), self.pool.total_bytes()

    def allocate(self):
        with self.chance.choice(self.streams):
            self.arrays.append(block(int(2 ** self.chance.uniform(0, 24)) - 1))

    def free(self):
        if self.arrays:
            del self.arrays[self.chance.randrange(len(self.arrays))]

    def view(self):
        self.arrays += [array[:1] for array in self.arrays[-1:]]

    def trim(self):
        self.pool.free_all_blocks()

    def trim_one_stream(self):
        self.pool.free_all_blocks(self.chance.choice(self.streams))


@pytest.mark.parametrize(
    ("seed", "allocator", "steps_before"),
    [
        (1, "default_pool", 0),
        (2, "default_pool", 200),
        (3, "default_pool", 500),
        (4, "own_pool", 0),
        (5, "own_pool", 200),
        (6, "pool_over_rmm", 200),
    ],
)
def test_the_timeline_equals_the_pool_at_every_step(keep, seed, allocator, steps_before):
    shuffle = Shuffle(seed, ALLOCATORS[allocator][0]())
    for _ in range(steps_before):
        shuffle.step()
    with cudaviz.record() as recording:
        truth = np.array([shuffle.step() for _ in range(1000)])
    trace = keep(recording.trace, f"memory_shuffle_{seed}")
    timeline = trace.memory_timeline().to_numpy(np.int64, na_value=-1)
    seen = timeline[np.searchsorted(timeline[:, 0], truth[:, 0], "right") - 1]
    wrong = np.flatnonzero((seen[:, 1:3] != truth[:, 1:]).any(axis=1))
    assert not len(wrong), (wrong[:5], seen[wrong[:5]], truth[wrong[:5]])
    for at_ns, used, _ in truth[::100]:
        assert trace.live_blocks(at_ns)["bytes"].sum() == used


def used_steps(trace):
    print(trace.baseline.to_string(), trace.allocator.drop(columns="file").to_string(), sep="\n")
    used = trace.memory_timeline()["used_bytes"]
    return [size / MiB for size in used[used.diff().fillna(1) != 0]]


@pytest.mark.parametrize("set_before", [True, False])
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_every_allocator(keep, allocator, set_before):
    install, label = ALLOCATORS[allocator]
    installed = install() if set_before else None
    older = block(MiB)
    with cudaviz.record() as recording:
        installed = installed if set_before else install()
        first = cp.empty(8 * MiB, dtype=cp.uint8)  # <- alloc
        second = block(4 * MiB)
        del first, older
    trace = keep(recording.trace, f"memory_allocator_{allocator}_{set_before}")
    assert used_steps(trace) == [1, 9, 13, 5, 4]
    peak = trace.live_blocks()
    assert list(peak["pool"][:2]) == [label] * 2
    assert (peak["line"][0], peak["older"][2]) == (line_of(test_every_allocator, "alloc"), True)
    # The driver reserves for stream-ordered memory in steps of 32 MiB.
    most = 13 * MiB if label != "async" else 33 * MiB
    assert 13 * MiB <= trace.summary()["peak_reserved_bytes"] <= most
    del second, installed


def test_allocators_swapped_in_one_recording(keep):
    with cudaviz.record() as recording:
        held = [(install(), block(2 * MiB)) for install, _ in ALLOCATORS.values()]
        while held:
            del held[0]
    trace = keep(recording.trace, "memory_swapped")
    rising = list(range(0, 2 * len(ALLOCATORS), 2))
    assert used_steps(trace) == [*rising, 2 * len(ALLOCATORS), *rising[::-1]]
    blocks = trace.live_blocks().sort_values("allocated_ns")
    assert list(blocks["pool"]) == [label for _, label in ALLOCATORS.values()]


def test_a_threads_own_allocator_and_an_explicit_free():
    pool = cp.cuda.MemoryPool()
    with cudaviz.record() as recording:
        with cp.cuda.using_allocator(pool.malloc):
            array = block(2 * MiB)
        array.data.mem.free()
        again = block(MiB)
        del array, again
    assert used_steps(recording.trace) == [0, 2, 0, 1, 0]


def test_an_async_pools_reserve_is_its_own_figure():
    pool = ALLOCATORS["async_pool"][0]()
    with cudaviz.record() as recording:
        arrays = [block(40 * MiB) for _ in range(3)]
        peak = pool.total_bytes()
        del arrays[:2]
        pool.free_all_blocks()
    summary = recording.trace.summary()
    assert summary["peak_reserved_bytes"] == peak > pool.total_bytes()
    assert summary["final_reserved_bytes"] == pool.total_bytes()
    assert summary["final_used_bytes"] == pool.used_bytes() == 40 * MiB


def test_pinned_pool():
    with cudaviz.record() as recording:
        cases.pinned_pool()
        cp.get_default_pinned_memory_pool().free_all_blocks()
    trace = recording.trace
    assert used_steps(trace) == [0]
    events = trace.allocator
    assert list(events["action"]) == ["segment_alloc", "alloc", "free_completed", "segment_free"]
    assert set(zip(events["pool"], events["bytes"], strict=True)) == {("pinned", 512 * MiB)}
    assert events["requested_bytes"][1] == 300 * MiB
    assert events["line"][1] == line_of(cases.pinned_pool, "alloc")
