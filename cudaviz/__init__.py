"""See where GPU memory went, why the GPU waits and which launch failed.

Names load when first used, so importing cudaviz is quick and touches no GPU.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cudaviz.errors import (
    ArgumentError,
    CudavizError,
    CudavizWarning,
    DeviceAssertionError,
    RecordingError,
    TraceFormatError,
)

if TYPE_CHECKING:
    from cudaviz._recording import Recording, record
    from cudaviz._trace import Trace, demo, diff, load, merge
    from cudaviz.capture.core.ranges import user_range as range
    from cudaviz.cuda_api.contexts import Context
    from cudaviz.cuda_api.streams import Stream
    from cudaviz.debugging.assertions.prelude import get_include
    from cudaviz.debugging.registry import registry
    from cudaviz.frontends.ipython.magics import load_ipython_extension, unload_ipython_extension
    from cudaviz.inspection.holders import holders
    from cudaviz.inspection.ledger import ledger
    from cudaviz.views.diff import Diff

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Context",
    "CudavizError",
    "CudavizWarning",
    "DeviceAssertionError",
    "Diff",
    "Recording",
    "RecordingError",
    "Stream",
    "Trace",
    "TraceFormatError",
    "demo",
    "diff",
    "get_include",
    "holders",
    "ledger",
    "load",
    "load_ipython_extension",
    "merge",
    "range",
    "record",
    "registry",
    "unload_ipython_extension",
]

_HOMES = {
    "Context": "cuda_api.contexts:Context",
    "Diff": "views.diff:Diff",
    "Recording": "_recording:Recording",
    "Stream": "cuda_api.streams:Stream",
    "Trace": "_trace:Trace",
    "demo": "_trace:demo",
    "diff": "_trace:diff",
    "get_include": "debugging.assertions.prelude:get_include",
    "holders": "inspection.holders:holders",
    "ledger": "inspection.ledger:ledger",
    "load": "_trace:load",
    "load_ipython_extension": "frontends.ipython.magics:load_ipython_extension",
    "merge": "_trace:merge",
    "range": "capture.core.ranges:user_range",
    "record": "_recording:record",
    "registry": "debugging.registry:registry",
    "unload_ipython_extension": "frontends.ipython.magics:unload_ipython_extension",
}


def __getattr__(name: str) -> Any:
    if name == "dask":
        return importlib.import_module("cudaviz.dask")
    if name not in _HOMES:
        raise AttributeError(f"module 'cudaviz' has no attribute {name!r}")
    module, attribute = _HOMES[name].split(":")
    return getattr(importlib.import_module(f"cudaviz.{module}"), attribute)


def __dir__() -> list[str]:
    return [*__all__, "dask"]
