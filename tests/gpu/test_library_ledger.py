"""The ledger and `release` beside PyTorch, JAX, Numba and RMM, against their own figures."""

from contextlib import nullcontext

import cupy as cp
import pytest
from gpu.cases import MiB
from gpu.library_cases import (
    TORCH_SETTINGS,
    from_torch,
    needs,
    start_jax,
    start_numba,
    start_rmm,
    start_torch,
)
from gpu.memory_cases import DriverBuffer, block

import cudaviz
from cudaviz.inspection.ledger import ledger_text
from cudaviz.inspection.release import release

with_and_without_a_recording = pytest.mark.parametrize("session", [cudaviz.record, nullcontext])
# The driver takes whole pages, and libraries take a few buffers when they start.
SLACK = 16 * MiB


def shares(others=0):
    """Each library's live, releasable and other cached MiB, once the ledger is seen to add up."""
    frame = cudaviz.ledger()
    print(ledger_text(), frame.attrs["by_library"], sep="\n")
    parts, libraries = frame.set_index("part")["bytes"], frame.attrs["by_library"][0]
    assert parts.index.is_unique
    assert parts.sum() == cp.cuda.runtime.memGetInfo()[1]
    assert parts.drop("unattributed").min() >= 0
    assert others <= parts["other_allocators"] <= others + SLACK
    for part in ("live_arrays", "rounding", "cached_releasable", "cached_split"):
        assert parts[part] == sum(each[part] for each in libraries.values())
    return {
        name: (
            (each["live_arrays"] + each["rounding"]) / MiB,
            each["cached_releasable"] / MiB,
            each["cached_split"] / MiB,
        )
        for name, each in libraries.items()
    }


def tensor(torch, size, **options):
    return torch.empty(size, dtype=torch.uint8, **(options or dict(device="cuda")))


@needs("torch")
@with_and_without_a_recording
@pytest.mark.parametrize("setting", TORCH_SETTINGS)
def test_cupy_and_pytorch_together(setting, session):
    torch = start_torch(setting)
    with session():
        kept = [block(64 * MiB), tensor(torch, 128 * MiB), tensor(torch, 1000)]
        # This shows that nothing is counted that the driver's figure lacks.
        kept += [cp.from_dlpack(kept[1]), torch.from_dlpack(kept[0]), DriverBuffer(32 * MiB)]
        block(32 * MiB), tensor(torch, 512 * MiB)
        torch.cuda.synchronize()
        found, reserved = shares(others=32 * MiB), torch.cuda.memory_reserved()
        live, releasable, split = found["torch"]
        assert found["cupy"] == (64, 32, 0)
        assert (live * MiB, (live + releasable + split) * MiB) == (
            torch.cuda.memory_allocated(),
            reserved,
        )
        fix = cudaviz.ledger().set_index("part")["fix"]["cached_releasable"]
        assert fix.startswith("torch.cuda.empty_cache()\ncupy.")
        assert "unfollowed" not in set(cudaviz.holders()["kind"])

        print(report := release(None))
        returned = reserved - torch.cuda.memory_reserved()
        assert returned >= 480 * MiB
        assert returned == releasable * MiB or "Async" in setting
        assert f"Returned {returned // MiB + 32} MiB of GPU memory" in report


@needs("torch")
def test_pytorchs_pinned_memory():
    torch = start_torch()
    kept = tensor(torch, 1), tensor(torch, 7 * MiB, pin_memory=True), torch.ones(MiB)
    tensor(torch, 32 * MiB, pin_memory=True)
    attrs = cudaviz.ledger().attrs
    assert (attrs["pinned_bytes"], attrs["pinned_cached_bytes"]) == (8 * MiB, 32 * MiB), kept
    assert "_host_emptyCache()" in ledger_text()
    assert "Returned 32 MiB of pinned host memory" in release(None)
    attrs = cudaviz.ledger().attrs
    assert (attrs["pinned_bytes"], attrs["pinned_cached_bytes"]) == (8 * MiB, 0)


@needs("torch")
@with_and_without_a_recording
def test_a_cupy_pool_that_draws_on_pytorch(session):
    start_torch()
    with session():
        cp.cuda.set_allocator(cp.cuda.MemoryPool(from_torch).malloc)
        kept = block(64 * MiB), DriverBuffer(32 * MiB)
        block(128 * MiB)
        assert shares(others=32 * MiB) == dict(cupy=(kept[0].nbytes / MiB, 128, 0))
        assert "Returned 128 MiB" in release(None)


@needs("jax")
@pytest.mark.parametrize("preallocated", [False, True])
def test_jax(preallocated):
    jax = start_jax(preallocated)
    kept = [jax.numpy.ones(16 * MiB).block_until_ready() for _ in range(3)]
    kept += [cp.from_dlpack(kept[0]), DriverBuffer(32 * MiB)]
    stats = jax.devices()[0].memory_stats()
    ((live, releasable, split),) = shares(others=32 * MiB).values()
    assert live * MiB == stats["bytes_in_use"] >= 192 * MiB
    assert (releasable, (live + split) * MiB) == (0, stats["pool_bytes"])
    assert "a pool that JAX never gives back" in release(None)
    assert "unfollowed" not in set(cudaviz.holders()["kind"])


@needs("numba_cuda")
@with_and_without_a_recording
def test_numbas_pending_frees(session):
    cuda = start_numba()
    with session():
        kept = cuda.device_array(64 * MiB, "u1"), cuda.pinned_array(MiB, "u1")
        cuda.device_array(32 * MiB, "u1")
        assert shares() == dict(numba=(64, 32, 0))
        assert cudaviz.ledger().attrs["pinned_bytes"] == kept[1].nbytes
        with cuda.defer_cleanup():
            assert "32 MiB stays cached" in release(None)
        assert "Returned 32 MiB" in release(None)
        assert shares() == dict(numba=(64, 0, 0))


@needs("rmm")
@with_and_without_a_recording
@pytest.mark.parametrize("resource", ["plain", "pool", "async"])
def test_rmm_and_cupy_through_it(resource, session):
    with session():
        rmm = start_rmm(256 * MiB if resource == "pool" else None)
        from rmm.allocators.cupy import rmm_cupy_allocator

        if resource == "async":
            rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())
        cp.cuda.set_allocator(rmm_cupy_allocator)
        kept = block(64 * MiB), rmm.DeviceBuffer(size=32 * MiB), DriverBuffer(32 * MiB)
        found = shares(others=32 * MiB)
        assert (
            sum(live for live, _, _ in found.values())
            == 96
            == (kept[0].nbytes + kept[1].size) / MiB
        )
        assert sum(found["rmm"]) == (256 if resource == "pool" else 96)


@needs("rmm", "torch")
@with_and_without_a_recording
def test_pytorch_through_rmm(session):
    torch = start_torch()
    with session():
        start_rmm(256 * MiB)
        from rmm.allocators.torch import rmm_torch_allocator

        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
        scale = torch.ones(MiB // 4, device="cuda", requires_grad=True)
        out = torch.ones(64, MiB // 4, device="cuda") * scale
        assert shares() == dict(rmm=(129, 0, 127))
        frame = cudaviz.holders()
        assert sorted(zip(frame["kind"], frame["path"], frame["pool"], strict=True)) == [
            ("graph", "out", "rmm"),
            ("variable", "out", "rmm"),
            ("variable", "scale", "rmm"),
        ]
        assert "stays cached, in RMM's pool" in release(None)
    del out
