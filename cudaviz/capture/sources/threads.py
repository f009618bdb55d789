"""The names of Python's threads, which may have ended long before anybody reads the trace."""

import os
import threading
from collections.abc import Callable

from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.source import Source


class ThreadSource(Source):
    needs_gpu = False

    def attach(self) -> None:
        # A new thread calls it first of all, so that the wrapper is in none of its stacks.
        self.undo.callback(wrap_function(threading.Thread, "_set_native_id", _on_start))

    def before_collecting(self) -> None:
        for thread in threading.enumerate():
            _name(thread)
        # After a fork, Python may still give it the id that it had in the parent.
        _native.name_thread(os.getpid(), _printable(threading.main_thread().name))


def _on_start(set_id: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    set_id(thread)
    _name(thread)


def _name(thread: threading.Thread) -> None:
    # gevent's threads all have the main thread's id.
    if thread.native_id and thread.native_id != os.getpid():
        _native.name_thread(thread.native_id, _printable(thread.name))


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()
