"""Sees each source that CuPy compiles: times it, and has its assertions report."""

import re
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from cudaviz.capture.core.patching import replace_attribute
from cudaviz.debugging.assertions.compiling import compile_with_assertions

# What CuPy 14 and 13 call when their disk cache misses.
_COMPILERS = ("_compile_using_nvrtc_no_warning", "compile_using_nvrtc", "compile_using_nvcc")
_KERNEL_NAME = re.compile(r"__global__\s+(?:void\s+|__launch_bounds__\s*\([^)]*\)\s*)+(\w+)")
_SOURCES_KEPT = 64


class _Thread(threading.local):
    missed_cache = False


class CompileHook:
    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self._thread = _Thread()
        self._sources: OrderedDict[int, str] = OrderedDict()

    def install(self, undo: ExitStack) -> None:
        compiler = sys.modules["cupy.cuda.compiler"]
        wrappers = {name: self._noticing for name in _COMPILERS if hasattr(compiler, name)}
        for name, wrap in (wrappers | {"_compile_module_with_cache": self._timing}).items():
            undo.callback(replace_attribute(compiler, name, wrap(getattr(compiler, name))))

    def source_of(self, function_or_module: Any) -> str | None:
        """The source of a module that was compiled lately."""
        return self._sources.get(getattr(function_or_module, "module", function_or_module).ptr)

    def _noticing(self, compiler: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(compiler)
        def noticed(*args: Any, **kwargs: Any) -> Any:
            self._thread.missed_cache = True
            return compiler(*args, **kwargs)

        return noticed

    def _timing(self, compile_module: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(compile_module)
        def timed(source: str, *args: Any, **kwargs: Any) -> Any:
            self._thread.missed_cache = False
            start_ns = time.time_ns()
            module = compile_with_assertions(compile_module, source, *args, **kwargs)
            self._emit(
                "compiles",
                name=_title(source),
                start_ns=start_ns,
                end_ns=time.time_ns(),
                cached=not self._thread.missed_cache,
            )
            if hasattr(module, "ptr"):
                self._sources[module.ptr] = source
                if len(self._sources) > _SOURCES_KEPT:
                    self._sources.popitem(last=False)
            return module

        return timed


def _title(source: str) -> str | None:
    names = list(dict.fromkeys(_KERNEL_NAME.findall(source)))
    if len(names) > 1:
        return f"{names[0]} and {len(names) - 1} more"
    return next(iter(names), None)
