"""Reading a frame's variables without leaving a copy behind."""

import inspect
import sys
from types import FrameType
from typing import Any

# The frame's reference, ours, and that of `getrefcount`'s argument.
_UNSHARED = 3


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A function's local variables. Those of a module's frame are its globals, and left out."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    found = {name: snapshot[name] for name in names if name in snapshot}
    # Before Python 3.13 the frame keeps the snapshot, which would hold an array after its `del`.
    # A debugger writes the snapshot back, and `locals()` returns it: then it is not ours to empty.
    if type(snapshot) is dict and frame.f_trace is None and sys.getrefcount(snapshot) == _UNSHARED:
        for name in found:
            del snapshot[name]
    return found
