"""Each byte counts once, whichever libraries claim it. Addresses and sizes are made up."""

from types import SimpleNamespace

import pytest

from cudaviz._util.heap_scan import HeapScan
from cudaviz.inspection.census import Census
from cudaviz.inspection.libraries import LIBRARIES, numba
from cudaviz.inspection.libraries.torch import from_snapshot
from cudaviz.inspection.library import CUSTOM, Claim, Contents, Memory, PoolFigures, Standing

MiB = 2**20


def owns(pool, addr, size, **more):
    return Claim(Standing.OWNS, pool, 0, addr, size, **more)


def array(node, addr, size, standing=Standing.BORROWS, pool=CUSTOM):
    return Claim(standing, pool, 0, addr, size, node=node, contents=Contents((size,), "u1", size))


def census(recorded=(), **memories):
    return Census({each: memories.get(each.name, Memory()) for each in LIBRARIES}, recorded)


def blocks(found):
    return [(block.pool, block.addr, block.bytes, sorted(block.nodes)) for block in found.blocks]


def shares(found, **options):
    """Each library's blocks, rounding, releasable cache and other cache."""
    return {share.library.name: tuple(share[1:]) for share in found.shares(0, **options)}


def test_a_shared_block_is_its_allocators_and_a_part_of_it_is_a_view():
    found = census(
        torch=Memory(
            [owns("torch", 1000, 512, requested=500)], [PoolFigures("torch", 0, 512, 512)]
        ),
        cupy=Memory([array(1, 1100, 8)]),
        jax=Memory([array(2, 1000, 500, Standing.MAY_OWN, "jax")]),
    )
    assert blocks(found) == [("torch", 1000, 512, [1, 2])]
    assert [found.blocks[0].nodes[node].is_view for node in (1, 2)] == [True, False]
    assert shares(found) == dict(torch=(512, 12, 0, 0))


def test_jax_owns_what_no_allocator_lists_and_the_rest_is_custom():
    found = census(
        jax=Memory(
            [array(1, 1000, 256, Standing.MAY_OWN, "jax")], [PoolFigures("jax", 0, 300, 900)]
        ),
        cupy=Memory([array(2, 1000, 256), array(3, 5000, 100), array(4, 5050, 100)]),
    )
    assert blocks(found) == [("jax", 1000, 256, [1, 2]), (CUSTOM, 5000, 150, [3, 4])]
    assert shares(found) == dict(cupy=(150, 0, 0, 0), jax=(300, 0, 0, 600))
    assert [(pool.pool, size) for _, pool, size in found.unlisted()] == [("jax", 44)]


@pytest.mark.parametrize("outer", ["torch", "rmm"])
def test_a_pools_segments_are_not_also_the_blocks_of_the_allocator_below(outer):
    """One segment is split, one is a single block, and one is all free."""
    segments = [owns(outer, 1000, 1000), owns(outer, 2000, 500), owns(outer, 3000, 300)]
    used = 1800 if outer == "torch" else None
    found = census(
        cupy=Memory(
            [owns("cupy", 1400, 600, node=1), owns("cupy", 2000, 500, node=2)],
            [PoolFigures("cupy", 0, used=1100, reserved=1800, releasable=300)],
            cached=[(1000, 400), (3000, 300)],
        ),
        **{outer: Memory([*segments, array(3, 1000, 1000)], [PoolFigures(outer, 0, used, 4000)])},
    )
    assert blocks(found) == [("cupy", 1400, 600, [1]), ("cupy", 2000, 500, [2])]
    assert shares(found) == {"cupy": (1100, 0, 300, 400), outer: (0, 0, 0, 2200)}
    assert not list(found.unlisted())


def test_the_recording_adds_only_what_no_library_knows():
    recorded = [
        dict(pool=pool, device=0, addr=addr, bytes=100)
        for pool, addr in ((CUSTOM, 1000), ("numba", 2000), ("rmm", 3000))
    ]
    found = census(
        recorded,
        rmm=Memory([owns("rmm", 1000, 100)]),
        numba=Memory(
            [array(1, 3050, 10)], [PoolFigures("numba", 0, None, 100, 100)], [(2000, 100)]
        ),
    )
    assert blocks(found) == [("rmm", 1000, 100, []), ("rmm", 3000, 100, [1])]
    assert shares(found) == dict(numba=(0, 0, 100, 0), rmm=(200, 0, 0, 0))


@pytest.mark.parametrize("name", ["cuMemFree", "cuMemFree_v2"])
def test_frees_that_numba_has_put_off_are_its_cache(monkeypatch, name):
    """Numba's own CUDA target and numba-cuda name the driver's call differently."""
    put_off = [(name, 1000, 100), ("cuStreamDestroy", 7, 0)]
    queue = [(SimpleNamespace(__name__=call), handle, size) for call, handle, size in put_off]
    manager = dict(allocations={}, deallocations=SimpleNamespace(_cons=queue, is_disabled=False))
    monkeypatch.setattr(numba, "_managers", lambda _: [(0, manager)])
    found = census(numba=numba.LIBRARY.memory(HeapScan(), [0]))
    assert shares(found) == dict(numba=(0, 0, 100, 0))


def test_the_drivers_async_pool_is_divided_and_managed_memory_left_out():
    found = census(
        cupy=Memory([owns("async", 1000, 100), owns("cupy", 2000, 50, is_on_device=False)]),
        torch=Memory(pools=[PoolFigures("torch", 0, used=400, is_default_async_pool=True)]),
    )
    assert shares(found, async_cached=70) == dict(cupy=(100, 0, 0, 0), torch=(300, 0, 70, 0))
    assert [size for *_, size in found.unlisted()] == [300]


@pytest.mark.parametrize(
    ("sizes", "facts", "releasable"),
    [
        ([-60], {}, 60),
        ([-60], dict(segment_pool_id=(0, 1)), 0),
        ([10, -50], {}, 0),
        # Only whole pages of 20 MiB go back.
        ([10, -45, 5], dict(is_expandable=True), 20),
        ([10, -20, 30], dict(is_expandable=True), 0),
    ],
)
def test_what_pytorchs_cache_can_return(sizes, facts, releasable):
    """Sizes are in MiB, and negative for a free block."""
    used = sum(size for size in sizes if size > 0) * MiB
    states = {True: "active_allocated", False: "inactive"}
    listed = [dict(size=abs(n) * MiB, requested_size=0, state=states[n > 0]) for n in sizes]
    segment = dict(device=0, address=2**40, total_size=60 * MiB, allocated_size=used, blocks=listed)
    segment |= dict(segment_pool_id=(0, 0), segment_type="large", is_expandable=False) | facts
    found = census(torch=from_snapshot([segment]))
    assert shares(found)["torch"][2:] == (releasable * MiB, (60 - releasable) * MiB - used)
    assert sum(block.bytes for block in found.blocks) == used
