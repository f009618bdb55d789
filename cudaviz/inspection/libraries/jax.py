"""JAX's arrays and the counters of its pool, which names no blocks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from cudaviz._util.heap_scan import HeapScan, loaded
from cudaviz.capture.sources.jax import started_devices
from cudaviz.inspection.library import Claim, Contents, Library, Memory, PoolFigures, Standing

_ROUNDING = 256


class Jax(Library):
    name, title = "jax", "JAX"
    packages = r"jax|jax-cuda\d+-plugin"
    why_cached = (
        "in a pool that JAX never gives back. Set XLA_PYTHON_CLIENT_PREALLOCATE=false, or a lower "
        "XLA_PYTHON_CLIENT_MEM_FRACTION, before JAX starts"
    )
    unseen = (
        "JAX counts it as in use, and no array shows it: it is padding, a constant of a compiled "
        "function, or part of a running computation.",
        "# jax.clear_caches() drops compiled functions and their constants.",
    )

    def memory(self, scan: HeapScan, devices: Sequence[int]) -> Memory:
        ordinals = {device: device.local_hardware_id for device in started_devices()}
        if not ordinals:
            return Memory()
        found = Memory(pools=list(_pools_of(ordinals)))
        for node, array in scan.items_of(loaded("jax._src.array", "ArrayImpl")):
            # A deleted, donated or failed array has no memory, and raises.
            with suppress(RuntimeError, ValueError):
                found.claims += _claims(node, array, ordinals)
        return found


def _pools_of(ordinals: dict[Any, int]) -> Iterator[PoolFigures]:
    for device, ordinal in ordinals.items():
        stats = device.memory_stats() or {}
        yield PoolFigures("jax", ordinal, stats.get("bytes_in_use"), stats.get("pool_bytes"))


def _claims(node: int, array: Any, ordinals: dict[Any, int]) -> Iterator[Claim]:
    if array.is_deleted() or array.sharding.memory_kind not in ("device", None):
        return
    for shard in [array] if len(array.sharding.device_set) == 1 else array._arrays:
        (device,) = shard.sharding.device_set
        if device in ordinals:
            size = shard.on_device_size_in_bytes()
            yield Claim(
                # Nothing tells its own arrays from those that came through DLPack.
                Standing.MAY_OWN,
                *("jax", ordinals[device], shard.unsafe_buffer_pointer(), size + -size % _ROUNDING),
                requested=size,
                node=node,
                contents=Contents(shard.shape, shard.dtype, size),
            )


LIBRARY = Jax()
