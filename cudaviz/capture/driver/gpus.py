"""What NVML says of this machine. Unlike CUDA, it can be asked without initialising anything."""

import os
from dataclasses import dataclass
from functools import cache

import pynvml


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int | None
    compute_capability: tuple[int, int]


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    # The newest CUDA that the driver runs, as (major, minor).
    cuda: tuple[int, int] | None = None
    # Why there is no GPU, as a clause.
    problem: str | None = None


@cache
def machine() -> Machine:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if error.value in absent:
            return Machine(problem="no NVIDIA driver was found")
        return Machine(problem=f"the NVIDIA driver does not answer ({error})")
    try:
        gpus = tuple(_describe(index) for index in range(pynvml.nvmlDeviceGetCount()))
        version = pynvml.nvmlSystemGetCudaDriverVersion()
        return Machine(
            gpus,
            pynvml.nvmlSystemGetDriverVersion(),
            (version // 1000, version % 1000 // 10),
            None if gpus else "the NVIDIA driver lists no GPU",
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


def cuda_major() -> int:
    """The CUDA release whose wheels suit this machine."""
    cuda = machine().cuda
    # CUDA 13 dropped the GPUs before Turing, which its driver still runs.
    has_old_gpu = any(gpu.compute_capability < (7, 5) for gpu in machine().gpus)
    return 12 if has_old_gpu or (cuda is not None and cuda[0] < 13) else 13


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        total_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError:  # MIG and integrated GPUs do not tell.
        total_bytes = None
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Gpu(pynvml.nvmlDeviceGetName(handle), total_bytes, (capability[0], capability[1]))
