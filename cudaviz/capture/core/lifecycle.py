"""Starting and stopping recordings: the first makes the engine, and the last takes it away."""

import atexit
import os
import threading
import warnings
from contextlib import suppress

from cudaviz.capture import _native
from cudaviz.capture.core import tracker
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.sink import Sink
from cudaviz.capture.core.tracker import PATIENCE_S, Tracker
from cudaviz.debugging.assertions.monitor import monitor
from cudaviz.errors import CudavizWarning

# At exit and after Ctrl-C.
BRIEF_PATIENCE_S = 2.0
_TABLES_SHARE_OF_MAX_BYTES = 16
_MIN_TABLE_BYTES = 1 << 20

_changing = threading.RLock()


def start(settings: Settings) -> Sink:
    recorder = Sink(settings, _stop_for_full_disk)
    with _changing:
        running = tracker.current()
        try:
            if running is None:
                running = Tracker(_stop_for_fault)
                running.start()
            _serve(running, [*running.recorders, recorder])
            running.join(recorder)
        except BaseException:
            if running is not None:
                _release(running, recorder, is_settled=False)
            raise
    return recorder


def stop(recorder: Sink, patience_s: float = PATIENCE_S) -> bool:
    """Returns whether CUDA calls are as quick again as before, or another recording runs."""
    running = tracker.current()
    if running is None or recorder not in running.recorders:
        return True
    is_settled = False
    try:
        is_settled = running.settle(patience_s)
    finally:
        with _changing:
            is_clean = running is not tracker.current() or _release(running, recorder, is_settled)
    return is_clean


def _release(running: Tracker, recorder: Sink, is_settled: bool) -> bool:
    others = [other for other in running.recorders if other is not recorder]
    try:
        _serve(running, others)
        running.leave(recorder)
    finally:
        is_clean = bool(others) or running.close(is_settled=is_settled)
    return is_clean


def _serve(running: Tracker, recorders: list[Sink]) -> None:
    running.hooks.adjust([recorder.settings for recorder in recorders])
    if recorders:
        bound = max(recorder.settings.max_bytes for recorder in recorders)
        _native.limit_tables(max(_MIN_TABLE_BYTES, bound // _TABLES_SHARE_OF_MAX_BYTES))


def _stop_for_full_disk(recorder: Sink, cause: str) -> None:
    _stop_unasked([recorder], f"cudaviz stopped recording. {cause}")


def _stop_for_fault(error: Exception) -> None:
    if running := tracker.current():
        cause = f"cudaviz stopped recording after a fault of its own: {error!r}."
        _stop_unasked(running.recorders, f"{cause} Your program is unaffected.")


def _stop_unasked(recorders: list[Sink], sentence: str) -> None:
    def stop_all() -> None:
        for recorder in recorders:
            with suppress(Exception):
                stop(recorder, patience_s=0)

    for recorder in recorders:
        recorder.notes[sentence] = None
        recorder.was_cut_short = True
    with suppress(CudavizWarning):
        warnings.warn(sentence, CudavizWarning, stacklevel=1)
    # This is the pump's thread, which stopping waits for.
    with suppress(RuntimeError):
        threading.Thread(target=stop_all, name="cudaviz stop", daemon=True).start()


@atexit.register
def _stop_at_exit() -> None:
    if running := tracker.current():
        for recorder in reversed(running.recorders):
            stop(recorder, BRIEF_PATIENCE_S)
    monitor.tell_of_unseen()


def _forget_in_child() -> None:
    global _changing
    _changing = threading.RLock()
    monitor.abandon()
    if running := tracker.current():
        for recorder in running.recorders:
            recorder.abandon()
        with suppress(Exception):
            running.abandon()


os.register_at_fork(after_in_child=_forget_in_child)
