"""What NVML says of this machine. Unlike CUDA, it can be asked without initialising anything."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml

from cudaviz._util.signals import signals_blocked

# CUDA 13 dropped the GPUs before Turing, which its driver still runs.
_OLDEST_FOR_CUDA_13 = (7, 5)


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int | None
    compute_capability: tuple[int, int]
    uuid: str | None = None


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    # The newest CUDA that the driver runs, as (major, minor).
    cuda: tuple[int, int] | None = None
    # Why there is no GPU, as a clause.
    problem: str | None = None
    # NVML's answer for each GPU that is lost or forbidden to this process. CUDA skips them too.
    refusals: tuple[str, ...] = ()


@cache
def machine() -> Machine:
    try:
        with signals_blocked():
            pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value in absent:
            return Machine(problem="no NVIDIA driver was found")
        return Machine(problem=f"the NVIDIA driver does not answer ({error})")
    try:
        gpus, refusals = [], []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                gpus.append(_describe(index))
            except pynvml.NVMLError as error:
                refusals.append(str(error))
        why_none = f"refuses every GPU ({refusals[0]})" if refusals else "lists no GPU"
        version = pynvml.nvmlSystemGetCudaDriverVersion()
        return Machine(
            tuple(gpus),
            pynvml.nvmlSystemGetDriverVersion(),
            (version // 1000, version % 1000 // 10),
            None if gpus else f"the NVIDIA driver {why_none}",
            tuple(refusals),
        )
    except pynvml.NVMLError as error:
        return Machine(problem=f"the NVIDIA driver does not answer ({error})")
    finally:
        pynvml.nvmlShutdown()


def why_no_gpu() -> str | None:
    """A clause such as "no NVIDIA driver was found", or None if this process can use a GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    if not machine().problem and (not visible or visible.startswith("-")):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return machine().problem


def visible_gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves. It names them by CUDA's index or by UUID."""
    gpus = list(machine().gpus)
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # CUDA puts the fastest first, and NVML goes by the bus.
        gpus.sort(key=lambda gpu: gpu.compute_capability, reverse=True)
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    visible = []
    for name in map(str.strip, names.split(",")):
        if name.startswith("MIG-"):  # Its UUID is not its card's. No old card has MIG.
            named = [gpu for gpu in gpus if gpu.compute_capability >= (8, 0)]
        elif name.isdecimal():
            named = gpus[int(name) :]
        else:
            named = [gpu for gpu in gpus if name and (gpu.uuid or "").startswith(name)]
        # CUDA reads no further than the first name that it does not know.
        if not named:
            break
        visible.append(named[0])
    return visible


def newest_usable_cuda() -> int:
    """The newest CUDA release that the driver and at least one visible GPU can run."""
    return max(map(_newest_cuda_for, visible_gpus()), default=_drivers_cuda())


def cuda_major() -> int:
    """The CUDA release whose wheels suit the driver and every visible GPU."""
    return min(map(_newest_cuda_for, visible_gpus()), default=_drivers_cuda())


def _drivers_cuda() -> int:
    cuda = machine().cuda
    return 12 if cuda is not None and cuda[0] < 13 else 13


def _newest_cuda_for(gpu: Gpu) -> int:
    return 12 if gpu.compute_capability < _OLDEST_FOR_CUDA_13 else _drivers_cuda()


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)

    def optional(ask: Callable[[Any], Any]) -> Any:
        try:
            return ask(handle)
        except pynvml.NVMLError:  # MIG and integrated GPUs do not tell everything.
            return None

    memory = optional(pynvml.nvmlDeviceGetMemoryInfo)
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Gpu(
        pynvml.nvmlDeviceGetName(handle),
        None if memory is None else memory.total,
        (capability[0], capability[1]),
        optional(pynvml.nvmlDeviceGetUUID),
    )
