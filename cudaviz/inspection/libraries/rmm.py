"""RMM's device buffers and pools. What its C++ users allocate has no Python object."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from cudaviz._util.heap_scan import HeapScan, is_a, loaded
from cudaviz.capture.driver import device_memory
from cudaviz.capture.driver.cuda import CudaError
from cudaviz.inspection.library import Claim, Contents, Library, Memory, PoolFigures, Standing

_OFF_DEVICE = (
    *("ManagedMemoryResource", "SystemMemoryResource", "SamHeadroomMemoryResource"),
    "PinnedHostMemoryResource",
)


class Rmm(Library):
    name, title = "rmm", "RMM"
    packages = r"rmm(-cu\d+)?"
    why_cached = (
        "in RMM's pool, where native code may be using some. It goes back when the pool and all "
        "its buffers are dropped"
    )
    counts_its_use = False

    def memory(self, scan: HeapScan, devices: Sequence[int]) -> Memory:
        found, buffer = Memory(), loaded("rmm", "DeviceBuffer")
        if buffer is None or not devices:
            return found
        async_pools = {}
        for node, value in scan.items_of(buffer):
            addr, size = buffer.ptr.__get__(value), buffer.size.__get__(value)
            place = device_memory.place_of(addr)
            found.claims.append(
                Claim(
                    *(Standing.OWNS, "rmm", place.device, addr, buffer.capacity(value)),
                    node=node,
                    contents=Contents((size,), "uint8", size, copy=None, is_buffer=True),
                    is_on_device=place.is_on_device,
                )
            )
            if place.async_pool and place.is_on_device and place.device is not None:
                async_pools[place.async_pool] = place.device
        pooled, in_async_pools = _pool_sizes(scan, devices), Counter[int | None]()
        for pool, device in async_pools.items():
            # A context that a fault has broken answers nothing.
            with suppress(CudaError):
                in_async_pools[device] += device_memory.own_async_pool_bytes(pool, device)
        for device in devices:
            if reserved := max(pooled[device], own := in_async_pools[device]):
                found.pools.append(PoolFigures("rmm", device, None, reserved, own_async_bytes=own))
        return found


def _resource(name: str) -> Any:
    return loaded("rmm.mr", name)


def _pool_sizes(scan: HeapScan, devices: Sequence[int]) -> Counter[int]:
    """By device. A pool does not know its own, so one that is not in use counts for the first."""
    pool_type, sizes = _resource("PoolMemoryResource"), Counter[int]()
    elsewhere = [pool_type, *map(_resource, _OFF_DEVICE)]
    for pool in scan.of_type(pool_type):
        if not any(is_a(each, *elsewhere) for each in list(_chain(pool))[1:]):
            current = _resource("get_per_device_resource")
            own = (d for d in devices[1:] if any(each is pool for each in _chain(current(d))))
            sizes[next(own, devices[0])] += pool_type.pool_size(pool)
    return sizes


def _chain(resource: Any) -> Iterator[Any]:
    """A resource, then each that it draws on."""
    adaptor = _resource("UpstreamResourceAdaptor")
    yield resource
    while is_a(resource, adaptor):
        yield (resource := adaptor.upstream_mr.__get__(resource))


LIBRARY = Rmm()
