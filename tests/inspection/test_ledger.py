"""From measured figures to the ledger's parts. Sizes are in MiB."""

import os

import pytest
from support.diagnoses import MiB

import cudaviz
from cudaviz.capture.driver.device_memory import NvmlView
from cudaviz.inspection.census import Share
from cudaviz.inspection.ledger import Account, account_text, ledger_text, parts_of
from cudaviz.inspection.libraries import LIBRARIES

ME, HOST_PID = os.getpid(), 2**30
BY_NAME = {library.name: library for library in LIBRARIES}


def account(used, processes=(), **libraries):
    sizes = dict(total=16_000, free=16_000 - used, allocated=2_000)
    sizes |= dict(own_buffers=10, typical_context=500)
    listed = [(pid, size * MiB) for pid, size in processes]
    nvml = NvmlView((used + 400) * MiB, 400 * MiB, listed)
    shares = tuple(
        Share(BY_NAME[name], *(size * MiB for size in each))
        for name, each in (libraries or dict(cupy=(1_000, 1, 200, 300))).items()
    )
    sizes = {name: size * MiB for name, size in sizes.items()}
    return Account(device=0, nvml=nvml, libraries=shares, **sizes)


def test_what_the_process_allocated_is_divided_exactly():
    parts = {part.part: part.bytes // MiB for part in parts_of(account(2_600, [(ME, 2_590)]))}
    assert parts == dict(
        live_arrays=999,
        rounding=1,
        cached_releasable=200,
        cached_split=300,
        other_allocators=490,
        cudaviz=10,
        context=590,
        other_processes=0,
        free=13_400,
        unattributed=10,
    )


@pytest.mark.parametrize(
    ("used", "processes", "context", "others", "others_inferred", "unattributed"),
    [
        (7_600, [(ME, 2_600), (1, 5_000)], 600, 5_000, False, 0),
        # In a container NVML has the host's ids, or only this process, or none.
        (7_600, [(HOST_PID, 5_000), (HOST_PID + 1, 2_600)], 600, 5_000, False, 0),
        (7_600, [(HOST_PID, 2_600)], 600, 5_000, True, 0),
        (7_600, [], 500, 5_100, True, 0),
        (2_600, [], 600, 0, True, 0),
        # No context is this large.
        (7_600, [(ME, 7_600)], 1_268, 0, False, 4_332),
    ],
)
def test_the_context_and_other_processes(
    used, processes, context, others, others_inferred, unattributed
):
    parts = {part.part: part for part in parts_of(account(used, processes))}
    sizes = [parts[name].bytes // MiB for name in ("context", "other_processes", "unattributed")]
    assert sizes == [context, others, unattributed]
    assert parts["other_processes"].inferred == others_inferred


def test_the_text_marks_what_is_inferred_and_explains_nvidia_smi():
    text = account_text(account(2_600, [(ME, 2_600)]))
    assert "~600 MiB" in text
    assert "nvidia-smi shows 2.93 GiB in use on GPU 0, 2.54 GiB of it by this process" in text
    assert "400 MiB that the driver reserves" in text


def test_each_part_names_its_libraries_and_the_calls_that_free_their_caches():
    mixed = account(2_600, cupy=(100, 0, 50, 0), torch=(900, 2, 300, 40), rmm=(10, 0, 0, 90))
    parts = {part.part: part for part in parts_of(mixed)}
    sizes = [parts[name].bytes // MiB for name in ("live_arrays", "cached_releasable")]
    assert (*sizes, parts["other_allocators"].bytes // MiB) == (1_008, 350, 500)
    assert parts["live_arrays"].detail.endswith("PyTorch 898 MiB; CuPy 100 MiB; RMM 10 MiB.")
    assert parts["cached_releasable"].fix.split() == [
        "torch.cuda.empty_cache()",
        "cupy.get_default_memory_pool().free_all_blocks()",
    ]
    # RMM does not say how much of its pool is in use.
    assert parts["cached_split"].inferred


def test_with_no_device_in_use_it_is_empty_and_says_why():
    frame = cudaviz.ledger()
    assert frame.empty
    assert {"part", "bytes", "inferred"} <= set(frame)
    assert "uses no GPU" in ledger_text()
