"""Starting and stopping recordings: the first makes the tracker, and the last takes it away."""

import atexit
import os
import threading
from _thread import RLock
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache

from cudaviz._util import internal_errors
from cudaviz._util.startup._cudaviz_child import FLUSH, STOP
from cudaviz.capture.core import errands
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.sink import Sink
from cudaviz.capture.core.source import Source
from cudaviz.capture.core.tracker import PATIENCE_S, Tracker

# At exit and after Ctrl-C.
BRIEF_PATIENCE_S = 2.0

_changing = RLock()
_current: Tracker | None = None
# What each thread that is forking has to do afterwards.
_forking: dict[int, ExitStack] = {}


def current() -> Tracker | None:
    """The tracker, while any recording runs."""
    return _current


def start(settings: Settings, sources: Iterable[type[Source]]) -> tuple[Tracker, Sink]:
    global _current
    sink = Sink(settings, _stop_for_full_disk)
    with _changing:
        _watch_exit_and_fork()
        is_first = _current is None
        try:
            tracker = _current = _current or Tracker(sources, _stop_for_fault)
            sink.description.listen_to(tracker.context)
            for source in tracker.sources if is_first else ():
                source.attach()
            tracker.adjust([each.settings for each in (*tracker.sinks, sink)])
            tracker.join(sink)
        except BaseException:
            if sink.file is not None:
                sink.file.discard()
            if _current is not None:
                _release(_current, sink, is_settled=False)
            raise
    return tracker, sink


def change(sink: Sink, settings: Settings) -> None:
    """Go on recording with other settings."""
    with _changing:
        if (tracker := _current) is None:
            return
        try:
            tracker.adjust([settings if s is sink else s.settings for s in tracker.sinks])
        except BaseException:
            tracker.adjust([each.settings for each in tracker.sinks])
            raise
        sink.settings = settings
        if not settings.children:
            hear_from_children(sink, STOP)
        tracker.read(lambda _: sink.invite_children())


def hear_from_children(sink: Sink, request: bytes = FLUSH) -> None:
    """Have the children that a recording follows send all that they have."""
    if sink.family is not None and (tracker := _current) is not None:
        # First for those that have only just joined.
        tracker.collect()
        sink.family.ask(request)


def stop(sink: Sink, patience_s: float = PATIENCE_S) -> bool:
    """Returns whether CUDA calls are as quick again as before, or another recording runs."""
    tracker = _current
    if tracker is None or sink not in tracker.sinks:
        return True
    is_settled = False
    try:
        hear_from_children(sink, STOP)
        is_settled = tracker.settle(patience_s)
    finally:
        with _changing:
            is_clean = tracker is not _current or _release(tracker, sink, is_settled)
    return is_clean


def _release(tracker: Tracker, sink: Sink, is_settled: bool) -> bool:
    global _current
    others = [other.settings for other in tracker.sinks if other is not sink]
    try:
        if sink.family is not None:
            sink.family.stop_inviting()
        tracker.adjust(others)
        tracker.leave(sink)
    finally:
        _current = tracker if others else None
        is_clean = bool(others) or tracker.close(is_settled=is_settled)
    return is_clean


def _stop_for_full_disk(sink: Sink, cause: str) -> None:
    _stop_unasked([sink], f"cudaviz stopped recording. {cause}")


def _stop_for_fault(error: Exception) -> None:
    internal_errors.report("collecting events", error)
    if _current is not None:
        cause = f"cudaviz stopped recording after a fault of its own: {error!r}."
        _stop_unasked(_current.sinks, f"{cause} Your program is unaffected.")


def _stop_unasked(sinks: list[Sink], sentence: str) -> None:
    def stop_all() -> None:
        for sink in sinks:
            with internal_errors.suppressed("stopping a recording"):
                stop(sink, patience_s=0)

    for sink in sinks:
        sink.description.notes[sentence] = None
        sink.description.was_cut_short = True
    internal_errors.warn(sentence)
    # This errand has the tracker, which whoever else is stopping a recording waits for.
    errands.aside(stop_all)


@cache
def _watch_exit_and_fork() -> None:
    """After the sources' modules did. Their hooks then run first in a child, and last at exit."""
    atexit.register(_stop_at_exit)
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_forget_in_child
    )


def _stop_at_exit() -> None:
    for sink in reversed(_current.sinks if _current else []):
        stop(sink, BRIEF_PATIENCE_S)


def _before_fork() -> None:
    if (tracker := _current) is not None:
        _forking[threading.get_ident()] = afterwards = ExitStack()
        tracker.before_fork(afterwards)


def _after_fork() -> None:
    if afterwards := _forking.pop(threading.get_ident(), None):
        with internal_errors.suppressed("going on after a fork"):
            afterwards.close()


def _forget_in_child() -> None:
    global _changing, _current
    _forking.clear()
    tracker, _current, _changing = _current, None, RLock()
    if tracker is not None:
        tracker.abandon()
