"""JAX's pool, by its own counters as it gives no events, and its compiles."""

import sys
import threading
from contextlib import ExitStack, suppress
from typing import Any

from cudaviz._util.heap_scan import loaded
from cudaviz._util.internal_errors import suppressed
from cudaviz.capture import _native
from cudaviz.capture.core.compiles import Compiled
from cudaviz.capture.core.counters import Counter
from cudaviz.capture.core.source import Source
from cudaviz.trace.info import BLOCKS_OF
from cudaviz.trace.pools import DRIVER, Pool

_POOL = Pool("jax", "jax", draws_on=DRIVER.name)
_JAX, _LACK = _native.pool_id("jax"), "jax_memory"
_INFERRED = (
    "JAX's memory comes from its own counters, read a few times a second. It has no blocks and no "
    "lines; cudaviz.holders() lists its arrays."
)
_NO_COUNTERS = "JAX's allocator keeps no counters, so only what it takes from the driver is known."

# A compile's steps, in order.
_STEPS = tuple(
    f"/jax/core/compile/{step}_duration"
    for step in ("jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile")
)
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
# A step that ended longer before the next one began was for something else.
_LONGEST_PAUSE_S = 0.1


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps: dict[str, tuple[float, float, str]] = {}
        self.is_cached = False


class JaxSource(Source):
    _used: Counter | None = None

    def attach(self) -> None:
        self.follow("jax", self._hook, or_lack=_LACK)

    def before_collecting(self) -> None:
        if self._used:
            with suppressed("reading JAX's counters"):
                self._read(self._used)

    def _hook(self, undo: ExitStack) -> None:
        self.context.versions["jax"] = sys.modules["jax"].__version__
        self.context.add_pool(_POOL)
        _native.add_caller("/xla_cuda_plugin.so", _JAX)
        undo.callback(_native.forget_callers, _JAX)
        self._listen(undo, sys.modules["jax._src.monitoring"])
        self._is_older, used = bool(started_devices()), Counter(_JAX, _native.Level.block)
        self._read(used)
        self._used, self.is_polled = used, True

    def _read(self, used: Counter) -> None:
        for device in started_devices():
            ordinal, stats = device.local_hardware_id, None
            with suppress(RuntimeError), _native.quiet():
                stats = device.memory_stats()
            if not stats:
                self.context.lacks[BLOCKS_OF + "jax"] = _NO_COUNTERS
            else:
                self.context.lacks[_LACK] = _INFERRED
                if not self._is_older:
                    used.start_from_nothing(ordinal)
                reserved = stats.get("pool_bytes") or stats["bytes_in_use"]
                _native.set_total(_JAX, ordinal, _native.Level.segment, reserved)
                used.set(ordinal, stats["bytes_in_use"], stats["peak_bytes_in_use"])

    def _listen(self, undo: ExitStack, monitoring: Any) -> None:
        # Older releases cannot take a listener back. Their compiles show in the samples.
        if not hasattr(monitoring, "unregister_event_time_span_listener"):
            return
        self._thread = _Thread()
        monitoring.register_event_time_span_listener(self._on_span)
        monitoring.register_event_listener(self._on_event)

        @undo.callback
        def stop_listening() -> None:
            # The user may have cleared the listeners.
            if self._on_span in monitoring.get_event_time_span_listeners():
                monitoring.unregister_event_time_span_listener(self._on_span)
            if self._on_event in monitoring.get_event_listeners():
                monitoring.unregister_event_listener(self._on_event)

    def _on_event(self, event: str, **_: Any) -> None:
        self._thread.is_cached |= event == _CACHE_HIT

    def _on_span(self, event: str, start_s: float, end_s: float, **facts: Any) -> None:
        thread, name = self._thread, str(facts.get("fun_name", ""))
        if event in _STEPS[:-1]:
            thread.steps[event] = start_s, end_s, name
        if event != _STEPS[-1]:
            return
        for step in filter(None, map(thread.steps.get, _STEPS[-2::-1])):
            if step[2] in name and start_s - step[1] < _LONGEST_PAUSE_S:
                start_s = min(start_s, step[0])
        span = dict(start_ns=int(start_s * 1e9), end_ns=int(end_s * 1e9))
        compiled = Compiled(name.removeprefix("jit(").removesuffix(")"), name)
        self.context.emit("compiles", cached=thread.is_cached, **compiled.columns, **span)
        thread.steps, thread.is_cached = {}, False


def started_devices() -> list[Any]:
    """Those of the CUDA backend, if it has been started. `jax.devices()` would start it."""
    backend = (loaded("jax._src.xla_bridge", "_backends") or {}).get("cuda")
    return list(backend.local_devices()) if backend else []
