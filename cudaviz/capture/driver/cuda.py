"""The CUDA driver, for the few calls that cudaviz makes itself."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as driver

from cudaviz.capture import _native
from cudaviz.capture.driver import gpus
from cudaviz.errors import CudavizError

LEGACY_STREAM = 1
_LIMITS = dict(
    major="COMPUTE_CAPABILITY_MAJOR",
    minor="COMPUTE_CAPABILITY_MINOR",
    multiprocessors="MULTIPROCESSOR_COUNT",
    threads_per_multiprocessor="MAX_THREADS_PER_MULTIPROCESSOR",
    registers_per_multiprocessor="MAX_REGISTERS_PER_MULTIPROCESSOR",
    blocks_per_multiprocessor="MAX_BLOCKS_PER_MULTIPROCESSOR",
    shared_bytes_per_multiprocessor="MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    shared_bytes_per_block="MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    reserved_shared_bytes="RESERVED_SHARED_MEMORY_PER_BLOCK",
    cache_bytes="L2_CACHE_SIZE",
    double_slowdown="SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO",
)


class CudaError(CudavizError):
    """A driver call failed."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        return f"The CUDA driver answered {error_name(self.status)}."


def error_name(status: int) -> str:
    return str(driver.CUresult(status).name)


def checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned beside its status: nothing, one value or a tuple."""
    status, *values = result
    if status:
        raise CudaError(int(status))
    return tuple(values) if len(values) > 1 else next(iter(values), None)


def ready_driver(user: str) -> Any:
    """The initialised driver API, or an error that says that `user` needs it."""
    try:
        with _native.quiet():
            checked(driver.cuInit(0))
    # cuda-bindings reports a missing libcuda with an exception that differs by release.
    except Exception as error:
        raise CudavizError(
            f"{user} needs an NVIDIA GPU, but the CUDA driver cannot be used here ({error}). "
            "Run `cudaviz doctor` to see what is missing."
        ) from None
    return driver


def ask(function: Any, *arguments: Any) -> Any:
    """Call the driver for cudaviz's own purposes, so that no recording shows it."""
    with _native.quiet():
        return checked(function(*arguments))


@contextmanager
def visiting(context: int) -> Iterator[None]:
    """Make a context current for a query, unseen by any recording."""
    ask(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        ask(driver.cuCtxPopCurrent)


def device_of_context(context: int) -> int:
    with visiting(context):
        return int(ask(driver.cuCtxGetDevice))


@contextmanager
def own_calls(context: Any = None) -> Iterator[None]:
    """Call into a context, or the current one, unrecorded and harmlessly to any graph capture."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with _native.quiet():
        if context is not None:
            checked(driver.cuCtxPushCurrent(context))
        status, mode = driver.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield
        finally:
            if not status:
                driver.cuThreadExchangeStreamCaptureMode(mode)
            if context is not None:
                driver.cuCtxPopCurrent()


def wait_for_contexts(contexts: Iterable[int], timeout_s: float | None = None) -> int | None:
    """Wait until the contexts have run all their work.

    Returns 0, or the status of one that failed, or None if the wait was not possible or timed out.
    """
    if _native.any_capture():
        return None
    if not (contexts := list(contexts)):
        return 0
    _native.load_driver()
    return _native.wait_for_contexts(contexts, timeout_s)


def current_device() -> int | None:
    """The device of this thread's context, if it has one. Initialises nothing."""
    if gpus.machine().problem:
        return None
    status, device = driver.cuCtxGetDevice()
    return None if status else int(device)


def card_numbers() -> list[int]:
    """For each device, a digest of its UUID, which CUDA_VISIBLE_DEVICES does not change."""
    devices = range(ask(driver.cuDeviceGetCount))
    return [zlib.crc32(ask(driver.cuDeviceGetUuid, device).bytes) for device in devices]


def describe_devices() -> tuple[dict[str, Any], ...]:
    """The GPUs in CUDA's own order. CUDA must be initialised."""
    with _native.quiet():
        return tuple(
            {
                "name": checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode(),
                "total_bytes": checked(driver.cuDeviceTotalMem(device)),
                **_limits(device),
            }
            for device in range(checked(driver.cuDeviceGetCount()))
        )


def device_attribute(device: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(ask(driver.cuDeviceGetAttribute, attribute, device))


def compute_capability(device: int) -> str:
    """As compilers spell it, such as "90"."""
    return "".join(str(device_attribute(device, _LIMITS[part])) for part in ("major", "minor"))


def _limits(device: int) -> dict[str, int]:
    # Memory moves data twice in each cycle. Clock rates are in kHz, and the bus's width in bits.
    transfers_per_s = 2000 * device_attribute(device, "MEMORY_CLOCK_RATE")
    return {key: device_attribute(device, name) for key, name in _LIMITS.items()} | dict(
        bytes_per_s=transfers_per_s * device_attribute(device, "GLOBAL_MEMORY_BUS_WIDTH") // 8,
        cycles_per_s=1000 * device_attribute(device, "CLOCK_RATE"),
    )
