"""The names of Python's threads, which may have ended long before anybody reads the trace."""

import os
import threading
from collections.abc import Callable
from threading import Thread

from cudaviz._util.internal_errors import suppressed
from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.source import Source


class ThreadSource(Source):
    needs_gpu = False

    def attach(self) -> None:
        # A thread calls these first and last of all, so the wrapper is in none of its stacks.
        for step in ("_set_native_id", "_delete"):
            if hasattr(Thread, step):
                self.undo.callback(wrap_function(Thread, step, _then_name))

    def before_collecting(self) -> None:
        # `enumerate` takes a lock, which a reader inside a signal handler may hold.
        for thread in [*threading._active.values()]:  # type: ignore[attr-defined]
            _name(thread)


def _then_name(step: Callable[[Thread], None], thread: Thread) -> None:
    step(thread)
    _name(thread)


def _name(thread: Thread) -> None:
    with suppressed("naming a thread"):
        # After a fork, Python may still give the main thread the id that it had in the parent.
        is_main = thread is threading.main_thread()
        # gevent's threads all have the main thread's.
        if is_main or thread.native_id not in (None, os.getpid()):
            name = str(thread.name).encode(errors="replace").decode()
            _native.name_thread(os.getpid() if is_main else thread.native_id or 0, name)
