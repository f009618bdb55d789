"""Times each source that CuPy compiles."""

import re
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.source import SourceContext

# What CuPy 14 and 13 call when their disk cache misses.
_COMPILERS = ("_compile_using_nvrtc_no_warning", "compile_using_nvrtc", "compile_using_nvcc")
_KERNEL_NAME = re.compile(r"__global__\s+(?:void\s+|__launch_bounds__\s*\([^)]*\)\s*)+(\w+)")


def install(undo: ExitStack, context: SourceContext) -> None:
    compiler, thread = sys.modules["cupy.cuda.compiler"], threading.local()

    def notice(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread.missed_cache = True
        return plain(*args, **kwargs)

    def timed(plain: Callable[..., Any], /, source: str, *args: Any, **kwargs: Any) -> Any:
        thread.missed_cache, start_ns = False, _native.now_ns()
        module = plain(source, *args, **kwargs)
        span = dict(start_ns=start_ns, end_ns=_native.now_ns())
        facts = dict(name=_title(source), template=_template(source))
        context.emit("compiles", cached=not thread.missed_cache, **facts, **span)
        return module

    for name in _COMPILERS:
        if hasattr(compiler, name):
            undo.callback(wrap_function(compiler, name, notice))
    undo.callback(wrap_function(compiler, "_compile_module_with_cache", timed))


def _template(source: str) -> int:
    """The same for sources that differ only in their numbers."""
    return zlib.crc32(source.encode(errors="replace").translate(None, b"0123456789"))


def _title(source: str) -> str | None:
    names = list(dict.fromkeys(_KERNEL_NAME.findall(source)))
    if len(names) > 1:
        return f"{names[0]} and {len(names) - 1} more"
    return next(iter(names), None)
