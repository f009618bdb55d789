"""Fixes in Numba's terms."""

from collections.abc import Mapping

from cudaviz.analysis.advice.neutral import Advice
from cudaviz.analysis.advice.numpy import HOLDERS

_PIN = (
    "Make a pinned array once, as `host = cuda.pinned_array(shape, dtype)`, and copy with `{}`. "
    "Synchronise the stream before the host touches it again."
)


class Numba(Advice):
    library = "numba"
    packages = ("numba", "numba_cuda")

    download = "Copy into a `cuda.pinned_array` with `.copy_to_host(host, stream=stream)`"
    pin_download = _PIN.format(".copy_to_host(host, stream=stream)")
    pin_upload = _PIN.format("cuda.to_device(host, stream=stream)")
    pin_both = _PIN.format("stream=stream")
    keep_on_the_gpu = (
        "copy the arrays once with `cuda.to_device`, before the loop, and pass those device arrays "
        "in"
    )
    # Joining kernels gains little, since their arguments stay as many.
    starving_calls: Mapping[str, str] = {
        r"^numba\S*\.launch$": (
            "Numba checks every argument at every launch. Capture the launches whose arguments "
            "never change in a CUDA graph: with `s = cupy.cuda.Stream()`, make them once on "
            "`cuda.external_stream(s.ptr)`, between `s.begin_capture()` and "
            "`graph = s.end_capture()`. Call `graph.launch(s)` in their place, and put the loop's "
            "other work on that stream too. The arguments must be Numba's own device arrays."
        )
    }
    use_a_pool = (
        "Numba has no pool, so make the device arrays once, before the loop, and use them again."
    )
    compile_cache = "If every run compiles, give the decorator `cache=True`."
    on_stream = "as `kernel[grid, block, stream]`"

    empty_cache = empty_stream_cache = "numba.cuda.current_context().deallocations.clear()"
    leak = f"{HOLDERS} Keep only what you need: reduce it, or fetch it with .copy_to_host()."
