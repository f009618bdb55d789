"""`cudaviz.record()` and the `Recording` that it returns."""

import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self

from cudaviz._trace import Trace
from cudaviz._util.atomic import StrPath
from cudaviz.capture.core import lifecycle, tracker
from cudaviz.capture.core.settings import Assertions, Settings
from cudaviz.capture.core.sink import Sink
from cudaviz.debugging.assertions.error import error_for
from cudaviz.debugging.assertions.monitor import monitor
from cudaviz.debugging.faults import FATAL_STATUSES
from cudaviz.errors import CudavizWarning, DeviceAssertionError, RecordingError
from cudaviz.live.feed import Feed, Listener
from cudaviz.live.store import DEFAULT_MAX_BYTES
from cudaviz.trace.tables import Tables, concat

_OUT_OF_MEMORY = 2
_VERDICT_START = "cudaviz: "


def record(
    assertions: Assertions = "recover",
    checks: bool = False,
    host: bool | None = None,
    path: StrPath | None = None,
    max_bytes: int | str | None = DEFAULT_MAX_BYTES,
    *,
    user_code: StrPath | Iterable[StrPath] = (),
) -> "Recording":
    """Start recording every thread of this process. Use it in a `with`, or call `stop()`.

    assertions: "recover" raises DeviceAssertionError and keeps the GPU usable, "trap" raises it
        and ends the context as CUDA does, and "off" leaves kernels as they are.
    checks: look for bad kernel arguments, writes out of bounds and races between streams.
    host: record NumPy's arrays too. None does so only where there is no GPU.
    path: also write a .cudaviz file as the events come, which outlives a crash.
    max_bytes: the most host memory to use. Past it the oldest events count only in totals.
    user_code: installed files or folders whose lines count as yours.
    """
    settings = Settings.checked(assertions, checks, host, path, max_bytes, user_code)
    return Recording(lifecycle.start(settings))


class Recording:
    """A running or stopped recording, from `cudaviz.record()`."""

    def __init__(self, recorder: Sink) -> None:
        self._recorder = recorder
        self._final: Trace | None = None
        self._is_stopped = False
        # Whether stopping left CUPTI's small cost on each CUDA call.
        self.left_overhead = False

    def __repr__(self) -> str:
        return f"<cudaviz.Recording: {'running' if self.active else 'stopped'}>"

    def __enter__(self) -> Self:
        if self._is_stopped:
            raise RecordingError("This recording has stopped. Call cudaviz.record() for a new one.")
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return self.stop()
        if verdict := explain(self, error):
            error.add_note(verdict)
        try:
            self._stop(is_interrupted=isinstance(error, KeyboardInterrupt))
        except DeviceAssertionError as unseen:
            # The user's own error goes on, and this one must not be lost behind it.
            error.add_note(f"DeviceAssertionError: {unseen}")
            with suppress(CudavizWarning):
                warnings.warn(str(unseen), CudavizWarning, stacklevel=2)
        return None

    @property
    def active(self) -> bool:
        return not self._recorder.has_ended

    @property
    def trace(self) -> Trace:
        """A consistent copy of everything so far. Launches still queued have no times yet."""
        if self._final is not None:
            return self._final
        running = tracker.current()
        if running and self.active and running.hooks.checks:
            running.hooks.checks.flush()
        trace = Trace(self.feed.snapshot())
        if trace.info.end_ns is not None:
            self._final = trace
        return trace

    @property
    def feed(self) -> Feed:
        """The events as they come, for live views."""
        return _LiveFeed(self._recorder)

    def stop(self) -> None:
        """Wait for the GPU and stop. Raises a failed assertion that nothing has raised yet."""
        self._stop(is_interrupted=False)

    def _stop(self, *, is_interrupted: bool) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        patience_s = lifecycle.BRIEF_PATIENCE_S if is_interrupted else tracker.PATIENCE_S
        self.left_overhead = not lifecycle.stop(self._recorder, patience_s)
        if failures := monitor.take_unraised():
            raise error_for(failures)


class _LiveFeed:
    def __init__(self, recorder: Sink) -> None:
        self._recorder = recorder

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        return self._recorder.store.subscribe(listener)

    def snapshot(self) -> Tables:
        recorder, running = self._recorder, tracker.current()
        if running is None or recorder.has_ended:
            return recorder.store.snapshot()
        # Taken together, or a launch that ends between the two would be there twice.
        taken = running.read(lambda decoder: (recorder.store.frozen(), decoder.outstanding()))
        if taken is None or recorder.has_ended:
            return recorder.store.snapshot()
        stored, outstanding = taken[0](), recorder.own_share(taken[1])
        return concat([stored, outstanding], stored.info) if outstanding.filled else stored


def with_live_objects(tables: Tables) -> Tables:
    """`tables`, with what `holders()` and `ledger()` say now."""
    from cudaviz.inspection.holders import holders
    from cudaviz.inspection.ledger import ledger

    for name, read in (("holders", holders), ("ledger", ledger)):
        # Neither may stand between the user and a trace, as with a dead context.
        with suppress(Exception):
            tables = tables.replace(None, **{name: read()})
    return tables


def explain(recording: Recording, error: BaseException) -> str | None:
    """The verdict that belongs under the traceback of `error`, unless it has one already."""
    if any(str(note).startswith(_VERDICT_START) for note in getattr(error, "__notes__", ())):
        return None
    # A fault of ours here would hide the user's error.
    with suppress(Exception):
        if any(map(_is_out_of_memory, _chain(error))):
            from cudaviz.analysis.memory.oom_verdict import verdict

            return verdict(with_live_objects(recording.feed.snapshot()))
        if any(map(_may_be_fatal, _chain(error))):
            return fault_verdict(recording)
    return None


def fault_verdict(recording: Recording) -> str | None:
    """Which launch ruined the context, if one did."""
    from cudaviz.analysis.kernels.fault_verdict import verdict

    if running := tracker.current():
        running.look_for_fault()
    return verdict(recording._recorder.store.lasting())


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _is_out_of_memory(error: BaseException) -> bool:
    is_cupys = type(error).__module__.startswith("cupy")
    return is_cupys and (isinstance(error, MemoryError) or _status(error) == _OUT_OF_MEMORY)


def _may_be_fatal(error: BaseException) -> bool:
    """cuBLAS, cuFFT and PyTorch have errors of their own for a dead context."""
    if isinstance(error, DeviceAssertionError):
        return False
    is_gpu_librarys = type(error).__module__.startswith(("cupy", "cuda", "numba", "torch"))
    is_torchs = "torch" in sys.modules and type(error) is RuntimeError and "CUDA" in str(error)
    return is_gpu_librarys or is_torchs or _status(error) in FATAL_STATUSES


def _status(error: BaseException) -> object:
    return vars(error).get("status")
