"""What `Stream` and `Context` share: reaching the driver, and vetting a raw handle."""

import ctypes
import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cudaviz.capture import native
from cudaviz.capture.driver import cuda
from cudaviz.errors import ArgumentError, CudavizError

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


def ready_driver(user: str) -> Any:
    """The initialised driver API, or an error that says that `user` needs it."""
    try:
        with native.quiet():
            cuda.checked(cuda.driver.cuInit(0))
    # cuda-bindings reports a missing libcuda with an exception that differs by release.
    except Exception as error:
        raise CudavizError(
            f"{user} needs an NVIDIA GPU, but the CUDA driver cannot be used here ({error}). "
            "Run `cudaviz doctor` to see what is missing."
        ) from None
    return cuda.driver


def ask(function: Any, *arguments: Any) -> Any:
    """Call the driver for cudaviz's own purposes, so that no recording shows it."""
    with native.quiet():
        return cuda.checked(function(*arguments))


@contextmanager
def visiting(context: int) -> Iterator[None]:
    """Make a context current for a query, unseen by any recording."""
    ask(cuda.driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        ask(cuda.driver.cuCtxPopCurrent)


def device_of_context(context: int) -> int:
    with visiting(context):
        return int(ask(cuda.driver.cuCtxGetDevice))


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise ArgumentError(f"A name must be text, not {name!r}.")
    return name


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def points_to_host_memory(address: int) -> bool:
    """Whether the driver can follow `address`, which it does with a handle without checking."""
    if address % _POINTER_BYTES or not 0 < address < 2**63:
        return False
    # The kernel answers a bad address with an error, where reading it here would crash.
    reader, writer = os.pipe()
    try:
        os.write(writer, (ctypes.c_char * _POINTER_BYTES).from_address(address))
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
    return True
