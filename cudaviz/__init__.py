"""See where GPU memory went, why the GPU waits and which launch failed.

Names load when first used, so importing cudaviz is quick and touches no GPU.
"""
# mypy: disable-error-code="no-redef"

from typing import TYPE_CHECKING, Any

from cudaviz._version import __version__ as __version__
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


def __getattr__(name: str) -> Any:
    match name:
        case "dask":
            import cudaviz.dask

            return cudaviz.dask
        case "Recording" | "record":
            import cudaviz._recording as home
        case "Trace" | "demo" | "diff" | "load" | "merge":
            import cudaviz._trace as home
        case "Context":
            import cudaviz.cuda_api.contexts as home
        case "Stream":
            import cudaviz.cuda_api.streams as home
        case "Diff":
            import cudaviz.views.diff as home
        case "get_include":
            import cudaviz.debugging.assertions.prelude as home
        case "registry":
            import cudaviz.debugging.registry as home
        case "holders":
            import cudaviz.inspection.holders as home
        case "ledger":
            import cudaviz.inspection.ledger as home
        case "load_ipython_extension" | "unload_ipython_extension":
            import cudaviz.frontends.ipython.magics as home
        case "range":
            from cudaviz.capture.core.ranges import user_range

            return user_range
        case _:
            raise AttributeError(f"module 'cudaviz' has no attribute {name!r}")
    return getattr(home, name)


def __dir__() -> list[str]:
    return [*__all__, "dask"]
