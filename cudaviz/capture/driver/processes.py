"""How a device's used memory divides between this process and others."""

import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from cudaviz.capture.driver import cuda
from cudaviz.capture.driver.cuda import ask

# Loaded kernels make a context grow. More than this above the estimate is something else.
CONTEXT_SLACK = 768 * 2**20
# NVML's figures for the processes fall a few MiB short of the driver's for the device.
_NVML_SHORTFALL = 128 * 2**20


class NvmlView(NamedTuple):
    """What nvidia-smi shows of a device."""

    used: int | None = None
    # Memory that the driver sets aside. `cudaMemGetInfo` leaves it out of its total.
    reserved: int | None = None
    # Process ids and their bytes. In a container the ids may be the host's, or the list empty.
    processes: Sequence[tuple[int, int]] = ()


class Shares(NamedTuple):
    own: int
    others: int
    own_is_measured: bool
    others_are_measured: bool


def nvml_view(device: int) -> NvmlView:
    """Empty where NVML is missing or refuses."""
    import pynvml

    view = NvmlView()
    name = uuid.UUID(bytes=bytes(ask(cuda.driver.cuDeviceGetUuid, device).bytes))
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{name}")
            except pynvml.NVMLError:
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{name}")
            with suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
                view = NvmlView(memory.used, memory.reserved)
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            sizes = [(each.pid, each.usedGpuMemory) for each in listed if each.usedGpuMemory]
            view = view._replace(processes=sizes)
        finally:
            pynvml.nvmlShutdown()
    return view


def shares(used: int, allocated: int, context: int, processes: Sequence[tuple[int, int]]) -> Shares:
    """Divide `used` bytes, given what this process allocated and an estimate of its context."""
    own = _own_bytes(allocated, context, processes)
    if own is None:
        is_alone = not processes and used <= allocated + context + CONTEXT_SLACK
        own = used if is_alone else min(used, allocated + context)
        return Shares(own, used - own, False, False)
    listed = sum(size for _, size in processes) - own
    own = min(own, used)
    if used - own - listed > _NVML_SHORTFALL:
        # NVML lists no graphics processes here, and often none of other containers.
        return Shares(own, used - own, True, False)
    return Shares(own, min(listed, used - own), True, True)


def _own_bytes(allocated: int, context: int, processes: Sequence[tuple[int, int]]) -> int | None:
    """NVML's figure for this process, found by id or else by size."""
    possible = [(pid, size) for pid, size in processes if size >= allocated]
    sizes = [size for pid, size in possible if pid == os.getpid()]
    if not sizes:
        sizes = [size for _, size in possible if size <= allocated + context + CONTEXT_SLACK]
    return min(sizes, key=lambda size: abs(size - allocated - context), default=None)
