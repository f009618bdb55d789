"""Real allocators that cudaviz does not follow, beside CuPy's libraries and their workspaces."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import cupy as cp
import pytest
from gpu.cases import GiB, MiB
from gpu.memory_cases import ALLOCATORS, DriverBuffer, block

import cudaviz
from cudaviz.analysis import budgets
from cudaviz.frontends.ipython.holder_table import HolderTable


def told(trace):
    """The peak that is not followed, or 0 if the trace does not tell of it."""
    print(trace.summary(), trace.baseline.head(20).to_string(), sep="\n")
    summary = trace.summary()
    return summary["peak_unfollowed_bytes"] * ("does not follow" in summary["lacks"])


def statuses(trace, **limits):
    return [each.status for each in budgets.check(trace._tables, budgets.parse_limits(limits))]


def test_plain_cuda_malloc():
    with cudaviz.record() as recording:
        kept = DriverBuffer(GiB)
    assert GiB <= told(recording.trace) <= GiB + 128 * MiB, kept
    assert recording.trace.summary()["peak_used_bytes"] is None
    assert statuses(recording.trace, max_memory=MiB, no_leaks=True) == ["exceeded", "unmeasured"]


@pytest.mark.parametrize("allocator", ["default_pool", "no_pool", "async_pool", "rmm"])
def test_older_memory_counts_once_and_its_free_is_seen(allocator):
    pool = ALLOCATORS[allocator][0]()
    array, other = block(GiB), DriverBuffer(2 * GiB)
    cp.cuda.Device().synchronize()
    with cudaviz.record() as recording:
        del other
    summary = recording.trace.summary()
    assert 2 * GiB <= told(recording.trace) <= 2 * GiB + 32 * MiB
    assert summary["final_unfollowed_bytes"] <= 32 * MiB
    assert summary["peak_used_bytes"] == array.nbytes, pool


@pytest.mark.parametrize("allocator", ["rmm", "pool_over_rmm", "plain_functions"])
def test_arrays_from_a_foreign_allocator_are_followed(allocator):
    with cudaviz.record() as recording:
        pool = ALLOCATORS[allocator][0]()
        block(GiB)
    assert not told(recording.trace), pool


def test_the_workspaces_of_many_threads_are_usual():
    together = Barrier(6, timeout=60)

    def work(_):
        product = cp.eye(256) @ cp.eye(256)
        together.wait()
        return product

    cp.eye(256)
    with cudaviz.record() as recording, ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert not told(recording.trace)
    assert statuses(recording.trace, max_memory=64 * MiB) == ["kept"]


def test_holders():
    other = DriverBuffer(GiB)
    frame = cudaviz.holders()
    assert list(frame["kind"]) == ["unfollowed"]
    assert GiB <= frame["bytes"][0] == frame.attrs["unfollowed_bytes"] <= GiB + 32 * MiB
    assert "on GPU 0 is not listed" in repr(HolderTable(frame))
    del other
    assert cudaviz.holders().empty
