"""The C++ recorder in this folder, and the few parts of it that other capture code uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from cudaviz.capture import _native

# Integer fields of native records hold this where the value is unknown.
UNKNOWN = -1

Undo: TypeAlias = Callable[[], None]
# handler(proceed, instance, args, kwargs), where proceed(instance, args, kwargs) is the real call.
Handler: TypeAlias = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

current_stack = _native.current_stack
demangle = _native.demangle


@contextmanager
def quiet() -> Iterator[None]:
    """Leave this thread's CUDA calls and NumPy arrays out of the recording."""
    _native.add_quiet(1)
    try:
        yield
    finally:
        _native.add_quiet(-1)


def last_generation() -> int | None:
    """The generation of this thread's latest recorded launch."""
    return _native.last_generation() or None


def block_stack(address: int) -> int | None:
    """The stack that allocated the live block around `address`."""
    return _native.block_origin(address)[0] or None


def block_time(address: int) -> int | None:
    """When the live block around `address` was allocated."""
    time_ns = _native.block_origin(address)[1]
    return None if time_ns == UNKNOWN else time_ns


def redirect_call(kind: type, handler: Handler) -> Undo:
    """Send every call of an instance of an extension type to `handler`."""
    _native.set_call_handler(kind, handler)
    return lambda: _native.set_call_handler(kind, None)


def redirect_method(function: object, handler: Handler) -> Undo:
    """Send every call of a compiled function or method to `handler`, under any name it has."""
    _native.set_method_handler(function, handler)
    return lambda: _native.set_method_handler(function, None)


def set_order_listener(listener: Callable[[str, Any, Any, int], object] | None) -> bool:
    """Hear of each CUDA call that orders work, as (kind, stream id, event, stream handle).

    Returns whether the listener will be called, which takes CUPTI.
    """
    _native.set_order_listener(listener)
    return _native.hears_driver_calls()
