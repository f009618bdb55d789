"""Which exceptions come of a lack of GPU memory, and where they were raised."""

import re
import sys
from traceback import walk_tb
from typing import Literal

from cudaviz._util.heap_scan import is_a, loaded
from cudaviz.capture.driver.device_memory import devices_in_use
from cudaviz.inspection.holders.scopes import is_user_file

_GPU_PACKAGES = (
    *("cupy", "cupyx", "cupy_backends", "cuda", "nvmath", "numba", "numba_cuda", "rmm"),
    *("torch", "jax", "jaxlib"),
)
# These libraries raise some of their errors as built-in ones.
_PLAIN_ERRORS: dict[type, str] = {RuntimeError: "torch", ValueError: "jax"}
_HOST_PACKAGES = ("numpy", "pyarrow")
# The numbers of these statuses differ from library to library, and only the message has their name.
_OUT_OF_MEMORY = re.compile(
    r"cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|CU[A-Z_]+_ALLOC(ATION)?_FAILED"
    r"|CUDA out of memory|std::bad_alloc: out_of_memory"
)
# JAX says this of the host too.
_JAX = "RESOURCE_EXHAUSTED: Out of memory"
# PyTorch says this when there is no room for a context, and of pinned host memory.
_TORCH = "CUDA error: out of memory"
# What a library says when it has no room to make its handle or its plan, among other causes.
_FAILED_TO_START = re.compile(r"CU[A-Z_]+_(NOT_INITIALIZED|INITIALIZATION_FAILED|INTERNAL_ERROR)")
# CUDA has one status for the GPU's memory and for pinned host memory.
_PINS = re.compile(r"pinned|pin_memory|host_?(alloc|register)|(alloc|register)_?host", re.I)


def chain(error: BaseException) -> list[BaseException]:
    """`error` and all that led to it or that it groups, latest first."""
    found = [error]
    for each in found:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for earlier in (each.__cause__, each.__context__, *members):
            if earlier is not None and not any(earlier is known for known in found):
                found.append(earlier)
    return found


def may_be_refusal(error: BaseException) -> bool:
    """Thrust turns the pool's refusal into a bare MemoryError, and RMM raises one of its own."""
    return isinstance(error, MemoryError) and package_of(error) not in _HOST_PACKAGES


def lack_of_memory(error: BaseException) -> Literal["certain", "possible"] | None:
    """What a GPU library's error says of itself."""
    is_plain = _PLAIN_ERRORS.get(type(error)) in sys.modules or type(error) is MemoryError
    if not (package_of(error) in _GPU_PACKAGES or is_plain):
        return None
    calls = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
    if any(_PINS.search(code.co_name) and not is_user_file(code.co_filename) for code in calls):
        return None
    # Its words depend on the allocator's backend.
    if is_a(error, loaded("torch._C", "OutOfMemoryError")):
        return "certain"
    message = str(error)
    if _TORCH in message:
        return "possible" if devices_in_use() else "certain"
    if _OUT_OF_MEMORY.search(message) or (_JAX in message and devices_in_use()):
        return "certain"
    return "possible" if _FAILED_TO_START.search(message) else None


def package_of(error: BaseException) -> str:
    return str(type(error).__module__).partition(".")[0]


def places(error: BaseException) -> list[tuple[str, int]]:
    """The files and lines of its traceback, outermost first."""
    return [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]


def users_place(error: BaseException) -> tuple[str | None, int | None]:
    return next((at for at in places(error)[::-1] if is_user_file(at[0])), (None, None))
