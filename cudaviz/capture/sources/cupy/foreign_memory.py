"""Tells the recorder of what the allocators that it does not follow held when it started.

Their later allocations are seen through CUPTI. A model that was loaded earlier, or a cache that
serves every request, would otherwise look like no memory at all.
"""

from bisect import bisect_left
from contextlib import suppress

import numpy as np

from cudaviz.capture import _native
from cudaviz.capture.driver import device_memory
from cudaviz.capture.driver.cuda import CudaError
from cudaviz.capture.sources.cupy.allocators import ASYNC, CUPY, CUSTOM, UNPOOLED
from cudaviz.capture.sources.cupy.older_memory import OwnMemory
from cudaviz.trace.pools import DRIVER
from cudaviz.trace.unfollowed import USUAL_WORKSPACE_BYTES

_DRIVER = _native.pool_id(str(DRIVER.name))
_CUPYS = (CUPY, ASYNC, UNPOOLED, CUSTOM)


def adopt_foreign_memory(own: OwnMemory) -> None:
    if not _native.cuda_is_initialised():
        return
    with _native.quiet():
        for device in device_memory.devices_in_use():
            # A context that a fault has broken answers nothing.
            with suppress(CudaError), device_memory.on_device(device):
                _adopt(device, own)


def _adopt(device: int, own: OwnMemory) -> None:
    free, total = device_memory.free_and_total()
    segments = _native.live_segments()
    segments = segments[(segments["device"] == device) & ~np.isin(segments["pool"], _CUPYS)]
    explained = own.pooled_bytes[device] + int(segments["bytes"].sum())
    explained += device_memory.typical_context_bytes(device)
    # Asking about each address takes long, so it is done only where there may be much to find.
    if total - free - explained <= USUAL_WORKSPACE_BYTES:
        return
    addresses = sorted(own.addresses + segments["addr"].tolist())
    foreign = {
        start: size
        for start, size in device_memory.driver_allocations(device).items()
        if bisect_left(addresses, start) == bisect_left(addresses, start + size)
    }
    # Of JAX's pool only the size is known.
    unplaced = int(segments["bytes"][segments["inferred"]].sum())
    for start in sorted(foreign, key=foreign.__getitem__, reverse=True):
        if foreign[start] <= unplaced:
            unplaced -= foreign.pop(start)
    stream_ordered = max(device_memory.async_pool_bytes(device)[0] - own.async_bytes[device], 0)
    if sum(foreign.values()) + stream_ordered > USUAL_WORKSPACE_BYTES:
        for start, size in foreign.items():
            _native.adopt(start, _native.Level.segment, _DRIVER, start, size, device)
        total = sum(foreign.values()) + stream_ordered
        _native.set_total(_DRIVER, device, _native.Level.segment, total)
