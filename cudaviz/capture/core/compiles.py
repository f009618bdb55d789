"""Rows of `compiles` for a library whose compiler is a Python function."""

import threading
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from cudaviz._util.internal_errors import suppressed
from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.source import SourceContext


class Compiled(NamedTuple):
    name: str
    # What is the same each time that this function is compiled.
    identity: object

    @classmethod
    def of_code(cls, code: Any) -> "Compiled":
        return cls(code.co_name, (code.co_filename, code.co_firstlineno))

    @property
    def columns(self) -> dict[str, Any]:
        return dict(name=self.name, template=zlib.crc32(ascii(self.identity).encode()))


class _Thread(threading.local):
    is_compiling = has_built = False


# One compiler calls another, as torch.compile does Triton, and that is all one compile.
_thread = _Thread()


def time_compiles(
    undo: ExitStack,
    context: SourceContext,
    owner: object,
    function: str,
    subject: Callable[..., Compiled | None],
    *,
    tells_builds: bool = False,
) -> None:
    """`subject` takes the function's arguments, and gives None where there is nothing to compile.

    With `tells_builds`, a compile counts as cached unless it reached one of `notice_builds`.
    """

    def timed(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        compiled = None
        if not _thread.is_compiling:
            with suppressed("naming a compile"):
                compiled = subject(*args, **kwargs)
        if compiled is None:
            return plain(*args, **kwargs)
        _thread.is_compiling, _thread.has_built, start_ns = True, False, _native.now_ns()
        try:
            return plain(*args, **kwargs)
        finally:
            _thread.is_compiling = False
            cached = not _thread.has_built if tells_builds else None
            span = dict(start_ns=start_ns, end_ns=_native.now_ns())
            context.emit("compiles", cached=cached, **compiled.columns, **span)

    if hasattr(owner, function):
        undo.callback(wrap_function(owner, function, timed))


def notice_builds(undo: ExitStack, owner: object, function: str) -> None:
    """For the function that a compiler calls when its disk cache misses."""

    def notice(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _thread.has_built = True
        return plain(*args, **kwargs)

    undo.callback(wrap_function(owner, function, notice))
