"""`cudaviz.record()` and the `Recording` that it returns."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from cudaviz._trace import Trace
from cudaviz._util import internal_errors
from cudaviz._util.files import StrPath
from cudaviz._util.shadowing import forget_shadowed_modules
from cudaviz.analysis import fork_verdict, ledger_verdict, oom_verdict
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.kernels import refused_launches
from cudaviz.capture.core import cells, child, errands, lifecycle, stepping
from cudaviz.capture.core.settings import Assertions, Settings
from cudaviz.capture.core.sink import Sink
from cudaviz.capture.core.tracker import PATIENCE_S, Tracker
from cudaviz.capture.sources.cupti import CuptiSource
from cudaviz.capture.sources.cupy import CupySource
from cudaviz.capture.sources.forks import ForkSource
from cudaviz.capture.sources.jax import JaxSource
from cudaviz.capture.sources.numba import NumbaSource
from cudaviz.capture.sources.numpy import NumpySource
from cudaviz.capture.sources.nvtx import NvtxSource
from cudaviz.capture.sources.rmm import RmmSource
from cudaviz.capture.sources.samples import SampleSource
from cudaviz.capture.sources.threads import ThreadSource
from cudaviz.capture.sources.timers import TimerSource
from cudaviz.capture.sources.torch import TorchSource
from cudaviz.capture.sources.triton import TritonSource
from cudaviz.cuda_api import NameSource
from cudaviz.debugging.assertions.source import AssertionSource
from cudaviz.debugging.checks import CheckSource
from cudaviz.debugging.faults import FaultSource
from cudaviz.debugging.kernels import KernelSource
from cudaviz.debugging.launch_log import LaunchLogSource
from cudaviz.errors import CudavizError, CudavizWarning, DeviceAssertionError, RecordingError
from cudaviz.inspection import memory_errors
from cudaviz.inspection.holders.scopes import explaining
from cudaviz.live.feed import Feed, Listener
from cudaviz.live.store import DEFAULT_MAX_BYTES
from cudaviz.trace.forks import fork_error
from cudaviz.trace.stacks import place
from cudaviz.trace.tables import Tables

# They attach and collect in this order, so a later one's hook lies around an earlier one's.
_SOURCES = (
    CuptiSource,
    NvtxSource,
    NumpySource,
    NameSource,
    LaunchLogSource,
    AssertionSource,
    FaultSource,
    TorchSource,
    TritonSource,
    JaxSource,
    RmmSource,
    NumbaSource,
    # After the other libraries, as CuPy's older arrays may lie in their blocks.
    CupySource,
    CheckSource,
    KernelSource,
    TimerSource,
    SampleSource,
    ForkSource,
    ThreadSource,
)
_VERDICT_START = "cudaviz: "
# A dead context answers at once, so a live one is hardly waited for.
_PATIENCE_AFTER_AN_ERROR_S = 0.05


def record(
    assertions: Assertions = "recover",
    checks: bool = False,
    host: bool | None = None,
    path: StrPath | None = None,
    max_bytes: int | str | None = DEFAULT_MAX_BYTES,
    *,
    user_code: StrPath | Iterable[StrPath] = (),
    children: bool = False,
    nans: bool = False,
    kernel_lines: bool = False,
) -> "Recording":
    """Start recording every thread of this process. Use it in a `with`, or call `stop()`.

    assertions: "recover" raises DeviceAssertionError and spares the context where that is safe,
        "trap" raises it and ends the context as CUDA does, and "off" leaves kernels as they are.
    checks: look for bad kernel arguments, writes out of bounds, indices that wrap around, outputs
        that overlap inputs, and races.
    host: record NumPy's arrays too. None does so only where there is no GPU.
    path: also write a .cudaviz file as the events come, which outlives a crash.
    max_bytes: the most host memory to use. Past it the oldest events count only in totals.
    user_code: installed files or folders whose lines count as yours.
    children: also record the Python processes that start meanwhile, into the same trace.
    nans: name the operation and line that first make a NaN or an infinity.
    kernel_lines: sample the lines inside your own kernels, for `trace.by_kernel_line()`.
    """
    settings = Settings.checked(
        assertions, checks, host, path, max_bytes, user_code, children, nans, kernel_lines
    )
    stepping.skip_our_files()
    recording = Recording(*lifecycle.start(settings, _SOURCES))
    child.follow_forks(_SOURCES)
    return recording


def record_for_parents() -> None:
    """What a child process calls to join the recordings that follow it."""
    forget_shadowed_modules()
    child.join(_SOURCES)
    child.follow_forks(_SOURCES)


class Recording:
    """A running or stopped recording, from `cudaviz.record()`."""

    def __init__(self, tracker: Tracker, sink: Sink) -> None:
        self._tracker, self._sink = tracker, sink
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
        if unseen := stop_after(self, error):
            # The user's own error goes on, and this one must not be lost behind it.
            error.add_note(f"DeviceAssertionError: {unseen}")
            with suppress(CudavizWarning):
                warnings.warn(unseen, CudavizWarning, stacklevel=2)
        return None

    @property
    def active(self) -> bool:
        return not self._sink.has_ended

    @property
    def trace(self) -> Trace:
        """A consistent copy of everything so far. Launches still queued have no times yet."""
        if self._final is not None:
            return self._final
        if self.active:
            lifecycle.hear_from_children(self._sink)
            self._tracker.flush()
        trace = Trace(tables := self.feed.snapshot())
        if tables.info.end_ns is not None:
            self._final = trace
        return trace

    @property
    def feed(self) -> Feed:
        """The events as they come, for live views."""
        return _LiveFeed(self._tracker, self._sink)

    def stop(self) -> None:
        """Wait for the GPU and stop. Raises a failed assertion that nothing has raised yet."""
        self._stop(PATIENCE_S)

    def _stop(self, patience_s: float) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self.left_overhead = not lifecycle.stop(self._sink, patience_s)
        self._tracker.raise_unseen(may_wait=False)


class _LiveFeed(Feed):
    aside = staticmethod(errands.aside)

    def __init__(self, tracker: Tracker, sink: Sink) -> None:
        self._tracker, self._sink = tracker, sink

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        self._tracker.collect()
        return self._sink.subscribe(listener)

    def keep_newest(self, max_bytes: int) -> None:
        self._sink.keep_newest(max_bytes)

    def newest(self) -> Tables:
        self._tracker.collect()
        return self._sink.newest()

    def snapshot(self) -> Tables:
        frozen = None if self._sink.has_ended else self._tracker.read(self._sink.frozen)
        return (frozen or self._sink.snapshot)()


def stop_after(recording: Recording, error: BaseException | None) -> str | None:
    """Stop without hiding `error`. Returns the report of a failed assertion that nobody saw."""
    is_interrupted = isinstance(error, KeyboardInterrupt)
    failure = error.code if isinstance(error, SystemExit) else error
    recording._sink.description.ended_in_error = failure not in (None, 0)
    try:
        recording._stop(lifecycle.BRIEF_PATIENCE_S if is_interrupted else PATIENCE_S)
    except DeviceAssertionError as unseen:
        return str(unseen)
    return None


def set_modes(recording: Recording, **modes: Any) -> None:
    """Turn any of `settings.MODES` on or off in mid-run."""
    lifecycle.change(recording._sink, replace(recording._sink.settings, **modes))


def with_live_objects(tables: Tables) -> Tables:
    """`tables`, with what `holders()` and `ledger()` say now, or why they say nothing."""
    from cudaviz.inspection.holders import array_holders
    from cudaviz.inspection.ledger import ledger

    frames, lacks, errors = {}, dict(tables.info.lacks), Counter[str]()
    for name, read in (("holders", array_holders), ("ledger", ledger)):
        # Neither may stand between the user and a trace.
        with internal_errors.suppressed(f"reading the {name}", errors):
            try:
                frames[name] = read()
            except CudavizError as dead_context:
                lacks[name] = str(dead_context)
    notes = (*tables.info.notes, *internal_errors.notes(errors))
    return tables.replace(tables.info.replace(lacks=lacks, notes=notes), **frames)


def explain(recording: Recording, error: BaseException) -> str | None:
    """The verdict that belongs under the traceback of `error`, unless it has one already."""
    if any(str(note).startswith(_VERDICT_START) for note in getattr(error, "__notes__", ())):
        return None
    # A fault of ours here would hide the user's error.
    with internal_errors.suppressed("explaining an error"):
        errors, sources = memory_errors.chain(error), recording._tracker.sources
        if verdict := _verdict_of_workers(recording, errors):
            return verdict
        causes = [{source.explain(each) for source in sources} for each in errors]
        refusals = [
            each
            for each, cause in zip(errors, causes, strict=True)
            if "out_of_memory" in cause or memory_errors.may_be_refusal(each)
        ]
        if refusals and (verdict := _refusal_verdict(recording, error, refusals)):
            return verdict
        if verdict := _launch_verdict(recording, errors):
            return verdict
        if any("fault" in cause for cause in causes) and (verdict := fault_verdict(recording)):
            return verdict
        return _ledger_verdict(recording, error)
    return None


def _verdict_of_workers(recording: Recording, errors: list[BaseException]) -> str | None:
    if any(map(fork_error, errors)):
        return forks_verdict(recording, lambda _: True)
    # A worker that fails outside a task leaves its pool broken, or waiting until a timeout.
    files = {
        file
        for each in errors
        if memory_errors.package_of(each) in ("multiprocessing", "concurrent")
        for file, _ in memory_errors.places(each)
    }
    return forks_verdict(recording, lambda fork: fork.file in files) if files else None


def forks_verdict(recording: Recording, is_cause: Callable[[Finding], bool]) -> str | None:
    """Which fork kept a child from using CUDA, if one did."""
    lifecycle.hear_from_children(recording._sink)
    recording._tracker.collect()
    return fork_verdict.verdict(recording._sink.lasting(), is_cause)


def _refusal_verdict(
    recording: Recording, error: BaseException, refusals: list[BaseException]
) -> str | None:
    tables = recording.feed.snapshot()
    failed = Analysis(tables).failed_requests[::-1]
    # An earlier request, whose error the program caught, says nothing about this error.
    own = (
        failure
        for each in refusals
        for failure in failed
        if failure.led_to(tables, memory_errors.places(each), vars(each).get("_size"))
    )
    failure = next(own, None)
    return None if failure is None else oom_verdict.verdict(_after(error, tables), failure)


def _launch_verdict(recording: Recording, errors: list[BaseException]) -> str | None:
    if not (refused := [each for each in errors if refused_launches.may_be_cause_of(each)]):
        return None
    recording._tracker.collect()
    places = [at for each in refused for at in memory_errors.places(each)]
    return refused_launches.verdict(recording._sink.lasting(), places)


def _ledger_verdict(recording: Recording, error: BaseException) -> str | None:
    for each in memory_errors.chain(error):
        if lack := memory_errors.lack_of_memory(each):
            analysis = _after(error, recording.feed.snapshot())
            file, line = memory_errors.users_place(each)
            where = place(analysis, cells.label(file or "") or file, line)
            library = memory_errors.package_of(each)
            return ledger_verdict.verdict(analysis, where, library, lack == "certain")
    return None


def _after(error: BaseException, tables: Tables) -> Analysis:
    with explaining(error):
        return Analysis(with_live_objects(tables))


def fault_verdict(recording: Recording) -> str | None:
    """Which launch ruined the context, if one did."""
    from cudaviz.analysis.kernels.fault_verdict import verdict

    if tracker := lifecycle.current():
        tracker.settle(_PATIENCE_AFTER_AN_ERROR_S)
    return verdict(recording._sink.lasting())
