"""Results that are worked out once, however many threads ask."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Owner = TypeVar("_Owner")
_Result = TypeVar("_Result")


def once(owner: _Owner, compute: Callable[[_Owner], _Result]) -> _Result:
    """`compute(owner)`, kept on `owner`. It must not refer to `owner`, which is then freed late."""
    kept, name = vars(owner), compute.__name__
    with kept.setdefault(f"_lock_of_{name}", threading.Lock()):
        if name not in kept:
            kept[name] = compute(owner)
    result: _Result = kept[name]
    return result


class computed_once(Generic[_Result]):
    """As `cached_property`, which has one lock for all instances in 3.11, and none from 3.12."""

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> _Result:
        return self if instance is None else once(instance, self._compute)  # type: ignore[return-value]
