"""A refused request beside another library's cache. The fix that the verdict names must work."""

import cupy as cp
import pytest
from gpu.library_programs import needs

import cudaviz

GiB = 2**30


def test_a_recording_tells_which_card_it_ran_on():
    with cudaviz.record() as first:
        kept = cp.ones(2**20, "u1")
    with cudaviz.record() as second:
        kept += 1
    (cards,) = first.trace.processes["gpus"]
    assert len(set(cards)) == cp.cuda.runtime.getDeviceCount()
    assert second.trace.processes["gpus"].tolist() == [cards]


@needs("torch")
@pytest.mark.exclusive
@pytest.mark.parametrize("refused", ["cupy", "torch"])
def test_the_other_library_has_the_room(refused):
    import torch

    makers = dict(
        cupy=lambda size: cp.empty(size, "u1"),
        torch=lambda size: torch.empty(size, dtype=torch.uint8, device="cuda"),
    )
    make, (other,) = makers.pop(refused), makers.values()
    size = cp.cuda.runtime.memGetInfo()[0] * 3 // 5 // GiB * GiB
    with pytest.raises((MemoryError, torch.OutOfMemoryError)) as caught, cudaviz.record():
        other(size)
        make(size)
    (verdict,) = caught.value.__notes__
    print(verdict)
    whose, call, free = {
        "cupy": ("PyTorch", "torch.cuda.empty_cache()", torch.cuda.empty_cache),
        "torch": ("CuPy", "free_all_blocks()", cp.get_default_memory_pool().free_all_blocks),
    }[refused]
    assert f"{whose}'s cache has {size // GiB} GiB to give back" in verdict and call in verdict
    free()
    assert len(make(size)) == size
