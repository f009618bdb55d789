"""The parent's side of following child processes. child.py is the other."""

import multiprocessing.spawn
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from cudaviz._util import internal_errors
from cudaviz._util.startup import _cudaviz_child as startup
from cudaviz.capture.core.patching import wrap_function
from cudaviz.live.children import Children
from cudaviz.live.uplink import Inbox
from cudaviz.trace.tables import Tables

_JOIN = """
import sys
sys.path.insert(0, folder)
try:
    import _cudaviz_child
finally:
    sys.path.remove(folder)
_cudaviz_child.announce(recordings)
_cudaviz_child.follow()
"""

# Among the arguments of `Popen.__init__`.
_PLACE_OF_ENV = 11

# The hooks stay while any of this process's recordings invites children.
_inviting: set[str] = set()
_hooks = ExitStack()


class Family:
    """One recording's children."""

    def __init__(self, own_stacks: int) -> None:
        self.children = Children(os.getpid(), own_stacks)
        self._inbox = Inbox()

    def invite(self, settings: str) -> None:
        """Have the processes that start from now on record with these settings."""
        if not _inviting:
            _put_hooks_on()
        _inviting.add(self._inbox.address)
        startup.announce(startup.recordings() | {self._inbox.address: settings})

    def stop_inviting(self) -> None:
        if self._inbox.address not in _inviting:
            return
        _inviting.remove(self._inbox.address)
        others = startup.recordings()
        others.pop(self._inbox.address, None)
        startup.announce(others)
        if not _inviting:
            _hooks.close()

    def ask(self, request: bytes) -> None:
        startup.ask(request, [(self._inbox.address, pid) for pid in self.children.running_pids])

    def take(self) -> Iterator[Tables]:
        """The rows that have come, each message unpacked only once it is asked for."""
        with internal_errors.suppressed("reading a child's events"):
            for delivery in self._inbox.read():
                yield from self.children.take(delivery)

    def close(self) -> Iterator[Tables]:
        """The last rows."""
        try:
            yield from self.take()
            yield from self.children.give_up()
        finally:
            self._inbox.close()

    def abandon(self) -> None:
        """For a forked child, which keeps the invitation for its own children."""
        self._inbox.abandon()


def _put_hooks_on() -> None:
    if os.environ.get("PYTHONPATH") == "":
        _hooks.callback(os.environ.setdefault, "PYTHONPATH", "")
    for undo in startup.warn_before_terminating():
        _hooks.callback(undo)
    _hooks.callback(wrap_function(multiprocessing.spawn, "get_preparation_data", _with_invitation))
    _hooks.callback(wrap_function(subprocess.Popen, "__init__", _with_start_up_first))


def _with_start_up_first(start: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """For this environment or a copy, if the program has changed its PYTHONPATH."""
    __tracebackhide__ = True
    env = os.environ if kwargs.get("env") is None else kwargs["env"]
    if len(args) <= _PLACE_OF_ENV and startup.VARIABLE in env:
        given = os.fsdecode(env.get("PYTHONPATH", ""))
        path = os.pathsep.join([startup.FOLDER, *startup.other_folders(given)])
        if path != given:
            kwargs["env"] = {**env, "PYTHONPATH": path}
    start(*args, **kwargs)


def _with_invitation(prepare: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A fork server keeps the environment that it began with, and `-I` ignores PYTHONPATH."""
    return prepare(*args, **kwargs) | {"cudaviz": _Invitation()}


class _Invitation:
    """Has the process that unpickles it join, and needs no cudaviz there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_JOIN, dict(folder=startup.FOLDER, recordings=startup.recordings()))
