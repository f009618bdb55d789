"""Routes NVTX ranges to the native recorder.

Each library's NVTX looks for a tool once, at its first call. If that came before the recording,
CuPy's and PyTorch's Python functions pass their ranges on instead.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cudaviz.capture import _native
from cudaviz.capture.core.patching import Handler, redirect_method, wrap_function
from cudaviz.capture.core.source import Source

_VARIABLE = "NVTX_INJECTION64_PATH"
_CUPY, _TORCH = "cupy_backends.cuda.libs.nvtx", "torch.cuda.nvtx"


class NvtxSource(Source):
    def attach(self) -> None:
        # Another tool's injection library must keep its place.
        if _VARIABLE not in os.environ:
            os.environ[_VARIABLE] = str(_native.__file__)
            self.undo.callback(os.environ.pop, _VARIABLE, None)

        if cupy := sys.modules.get(_CUPY):
            for function, substitute in (
                (cupy.RangePush, _push),
                (cupy.RangePushC, _push),
                (cupy.RangePop, _pop),
                (cupy.RangeStart, _start),
                (cupy.RangeEnd, _end),
            ):
                # CuPy can be built without NVTX.
                with suppress(ValueError):
                    self.undo.callback(redirect_method(function, _handler(substitute)))
        if torch := sys.modules.get(_TORCH):
            for name, substitute in (("range_push", _push), ("range_pop", _pop)):
                self.undo.callback(wrap_function(torch, name, partial(_pass_on, substitute)))


def _pass_on(substitute: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    heard = _native.nvtx_calls_heard()
    result = function(*args, **kwargs)
    if _native.nvtx_calls_heard() == heard:
        return substitute(result, *args, *kwargs.values())
    return result


def _handler(substitute: Callable[..., Any]) -> Handler:
    def handle(proceed: Any, module: Any, args: Any, kwargs: Any) -> Any:
        return _pass_on(substitute, lambda *_, **__: proceed(module, args, kwargs), *args, **kwargs)

    return handle


def _text(name: str | bytes) -> bytes:
    return name if isinstance(name, bytes) else name.encode(errors="replace")


def _push(result: Any, *arguments: Any) -> Any:
    _native.push_range(_text(next(each for each in arguments if isinstance(each, str | bytes))))
    return result


def _pop(result: Any) -> Any:
    _native.pop_range()
    return result


def _start(result: int, *arguments: Any) -> int:
    # An id from another tool must get back to that tool.
    name = next(each for each in arguments if isinstance(each, str | bytes))
    return result or _native.start_range(_text(name))


def _end(result: Any, id: int) -> Any:
    _native.end_range(id)
    return result
