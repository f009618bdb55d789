"""The ledger's parts, against allocations of known size."""

from contextlib import nullcontext

import cupy as cp
import cupyx
import pytest
from cuda.bindings import driver
from gpu import cases
from gpu.cases import GiB, MiB
from gpu.memory_cases import ALLOCATORS, DriverBuffer, block, free_bytes, neighbour

import cudaviz
from cudaviz.inspection.ledger import ledger_text

with_and_without_a_recording = pytest.mark.parametrize("session", [cudaviz.record, nullcontext])
# The driver takes whole pages, and some more for its page tables.
SLACK = 16 * MiB
# What other processes do to the card shows in these, so only exclusive tests look at them.
SHARED_PARTS = ["context", "other_processes", "free", "unattributed"]


def parts():
    frame = cudaviz.ledger()
    print(frame.to_string(), frame.attrs, sep="\n")
    assert frame["bytes"].sum() == cp.cuda.runtime.memGetInfo()[1]
    assert frame["bytes"].min() >= 0
    return frame.set_index(frame["part"].astype(str))["bytes"]


def assert_changed(before, **expected):
    """The named parts changed by just so much, and our others by no more than the slack."""
    change = parts() - before
    assert dict(change[list(expected)]) == expected
    assert change.drop([*expected, *SHARED_PARTS]).abs().max() <= SLACK
    return change


def first_parts():
    free_bytes()
    return parts()


@pytest.mark.exclusive
def test_context_overhead():
    with cudaviz.record():
        one, in_use = cases.context_overhead()
        found, frame, text = parts(), cudaviz.ledger().set_index("part"), ledger_text()
    print(text)
    assert (found["live_arrays"], found["rounding"]) == (one.nbytes, 508)
    assert abs(found.drop("free").sum() - in_use) <= SLACK
    assert found["context"] > 0.8 * in_use
    assert found["other_processes"] == 0
    assert found["unattributed"] <= 64 * MiB
    assert list(frame.loc[["context", "live_arrays"], "inferred"]) == [True, False]
    assert "nvidia-smi shows" in text


@with_and_without_a_recording
def test_arrays_rounding_and_the_two_kinds_of_cache(session):
    with session():
        before = first_parts()
        arrays = [block(1000) for _ in range(100)] + [block(64 * MiB)]
        assert_changed(before, live_arrays=100_000 + 64 * MiB, rounding=2400)
        before = parts()
        arrays.append(cases.small_array_pins_block())
        assert_changed(before, live_arrays=16, rounding=496, cached_split=536_870_400)
        before = parts()
        with cp.cuda.Stream():
            block(GiB)
        assert_changed(before, cached_releasable=GiB, cached_split=0)
        cp.get_default_memory_pool().free_all_blocks()
        assert_changed(before, cached_releasable=0, cached_split=0)


@with_and_without_a_recording
def test_other_allocators_older_and_newer(session):
    before = first_parts()
    buffers = [DriverBuffer(GiB)]
    assert_changed(before, other_allocators=GiB)
    with session():
        before = parts()
        buffers += [DriverBuffer(64 * MiB) for _ in range(4)]
        assert_changed(before, other_allocators=256 * MiB)
        buffers.clear()
        assert_changed(before, other_allocators=-GiB)


@pytest.mark.exclusive
def test_cublas_workspace():
    with cudaviz.record():
        before = first_parts()
        losses = cases.cublas_workspace()
        change = parts() - before
        details = cudaviz.ledger().set_index("part")["detail"]
    assert losses[0] > 0 == losses[1]
    assert change["live_arrays"] == change["cached_releasable"] == 0
    assert 0 < change["other_allocators"] <= losses[0]
    assert change["other_allocators"] + change["context"] >= losses[0] - SLACK
    assert f"line {cases.line_of(cases.cublas_workspace, 'alloc')}" in details["other_allocators"]


@pytest.mark.exclusive
def test_our_own_memory_is_not_the_contexts_and_another_process_is_not_ours():
    before = first_parts()
    held = block(GiB), DriverBuffer(2 * GiB)
    change = assert_changed(before, live_arrays=held[0].nbytes, other_allocators=2 * GiB)
    assert change[SHARED_PARTS].drop("free").abs().max() <= SLACK
    before = parts()
    with neighbour(4 * GiB):
        change = parts() - before
    # It has a context too.
    assert 4 * GiB <= change["other_processes"] <= 5 * GiB
    assert change["other_allocators"] == 0
    assert abs(change["context"]) <= 256 * MiB


@with_and_without_a_recording
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_no_allocator_counts_a_byte_twice(allocator, session):
    with session():
        installed = ALLOCATORS[allocator][0]()
        before = first_parts()
        arrays = [block(64 * MiB), block(64 * MiB)]
        taken_from_the_arena = 128 * MiB * (allocator == "rmm_pool")
        assert_changed(before, live_arrays=128 * MiB, other_allocators=-taken_from_the_arena)
    del arrays, installed


def test_what_an_async_pool_has_cached():
    installed = ALLOCATORS["async_pool"][0]()
    before = first_parts()
    block(256 * MiB)
    cp.cuda.Device().synchronize()
    assert_changed(before, live_arrays=0, cached_releasable=256 * MiB)
    installed.free_all_blocks()
    assert_changed(before, cached_releasable=0)


def test_pinned_memory_stands_beside_the_parts():
    before = first_parts()
    cases.pinned_pool()
    staging = cupyx.empty_pinned(MiB, dtype="u1")
    attrs = cudaviz.ledger().attrs
    assert (attrs["pinned_bytes"], attrs["pinned_cached_bytes"]) == (staging.nbytes, 512 * MiB)
    assert "get_default_pinned_memory_pool().free_all_blocks()" in ledger_text()
    assert_changed(before, live_arrays=0, other_allocators=0)


def test_after_a_fatal_fault_the_error_says_what_to_do():
    array = block(MiB)
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError):
        cases.illegal_address()
    with pytest.raises(cudaviz.CudavizError, match=r"ILLEGAL_ADDRESS.*restart"):
        cudaviz.ledger()
    assert array.data.ptr in list(cudaviz.holders()["addr"])


def test_a_device_that_is_not_in_use_is_left_alone():
    assert cudaviz.ledger().empty
    cudaviz.holders()
    assert driver.cuDeviceGetCount()[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
    driver.cuInit(0)
    assert cudaviz.ledger().empty
    assert driver.cuDevicePrimaryCtxGetState(0)[2] == 0
