"""The child's side of following child processes: it records for each recording that invites it."""

import atexit
import os
import signal
import socket
import sys
from _thread import RLock
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from typing import Any

from cudaviz._util import internal_errors
from cudaviz._util.startup import _cudaviz_child as startup
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.provenance import job_rank, program_name
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import Source
from cudaviz.errors import DeviceAssertionError
from cudaviz.live.uplink import Sender, Socket, Uplink

# For the GPU, whose work is about to be abandoned.
_PATIENCE_BEFORE_SIGTERM_S = 0.1

_links: dict[str, "_Link"] = {}
_is_forked = _has_cuda_at_fork = _is_forked_after_cuda = False


def join(sources: Sequence[type[Source]]) -> None:
    # CUDA cannot work here, and what the parent had on the GPU is not this process's.
    usable = [kind for kind in sources if not (kind.needs_gpu and _is_forked_after_cuda)]
    for address, settings in startup.recordings().items():
        if address not in _links and (connection := startup.connect(address)):
            _links[address] = _Link(address, connection.detach(), settings, usable)
            _watch_exits()


@cache
def follow_forks(sources: Sequence[type[Source]]) -> None:
    """Call this after a recording has started, so that a fork forgets that one first."""

    def before() -> None:
        global _has_cuda_at_fork
        _has_cuda_at_fork = _is_forked_after_cuda or _native.cuda_is_initialised()

    def in_child() -> None:
        global _is_forked, _is_forked_after_cuda
        _is_forked, _is_forked_after_cuda = True, _has_cuda_at_fork
        while _links:
            _links.popitem()[1].abandon()
        # With `preexec_fn`, subprocess runs these hooks on its way to another program.
        caller = sys._getframe().f_back
        if caller is None or caller.f_globals.get("__name__") != "subprocess":
            with internal_errors.suppressed("starting to record in a forked child"):
                join(sources)

    os.register_at_fork(before=before, after_in_child=in_child)


class _Link:
    """A recording for one parent, and the errand that does what is asked of it."""

    def __init__(
        self, address: str, descriptor: int, settings: str, sources: Sequence[type[Source]]
    ) -> None:
        self._stopping, self._is_stopped = RLock(), False
        self._uplink = Uplink(descriptor, _describe, on_loss=lambda: self._requests.close())
        with ExitStack() as on_failure:
            on_failure.callback(self._uplink.socket.close)
            self._requests = Socket.listening(f"{address}-{os.getpid()}", 0)
            on_failure.callback(self._requests.close)
            own = replace(Settings.of_child(settings), uplink=self._uplink)
            self._tracker, self._sink = lifecycle.start(own, sources)
            on_failure.callback(lifecycle.stop, self._sink, 0)
            self._tracker.read(lambda _: self._uplink.send())
            self._serving = _native.Errand(self._serve, *self._requests.descriptors)
            self._serving.wake()
            on_failure.pop_all()

    @property
    def descriptors(self) -> list[int]:
        return [*self._uplink.socket.descriptors, *self._requests.descriptors]

    def stop(self, *, exits: bool, patience_s: float = lifecycle.BRIEF_PATIENCE_S) -> None:
        with self._stopping, internal_errors.suppressed("stopping a child's recording"):
            if self._is_stopped:
                return
            self._is_stopped, self._sink.description.ends_with_program = True, exits
            try:
                lifecycle.stop(self._sink, patience_s)
                self._tracker.raise_unseen(may_wait=False)
            except DeviceAssertionError as unseen:
                print(f"DeviceAssertionError: {unseen}", file=sys.stderr)
            finally:
                self._serving.close()
                self._requests.close()
                self._uplink.socket.close()

    def abandon(self) -> None:
        self._serving.close()
        self._requests.abandon()
        self._uplink.socket.abandon()

    def _serve(self) -> None:
        try:
            with self._requests.accept() as asker, suppress(OSError):
                asker.settimeout(startup.PATIENCE_S)
                request = asker.recv(1)
                # If the asker has given up, the moment for its request has passed.
                asker.send(request, socket.MSG_NOSIGNAL)
                self._do(request)
        except BlockingIOError:
            pass
        except OSError:
            self.stop(exits=False)
        self._serving.wake()

    def _do(self, request: bytes) -> None:
        if request == startup.STOP:
            self.stop(exits=False)
        elif request == startup.TERMINATE and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self.stop(exits=True, patience_s=_PATIENCE_BEFORE_SIGTERM_S)
        else:
            with self._stopping, internal_errors.suppressed("sending a child's events"):
                self._tracker.flush()
                self._tracker.read(lambda _: self._uplink.flush())


@cache
def _watch_exits() -> None:
    """multiprocessing ends a forked process with `os._exit`, which runs no exit handler."""

    def stop(*_: object, **__: object) -> None:
        for link in list(_links.values()):
            link.stop(exits=True)

    def stop_for_program(path: Any, *_: object, **__: object) -> None:
        # `execvp` tries each folder of PATH, and may find nothing.
        if isinstance(path, int) or os.access(path, os.X_OK):
            stop()

    atexit.register(stop)
    startup.precede("_exit", stop)
    for name in ("execv", "execve"):
        startup.precede(name, stop_for_program)
    wrap_function(os, "closerange", _close_around_links)


def _close_around_links(close: Callable[[int, int], None], low: int, high: int, /) -> None:
    """As IPython's `!command` does before its exec. A closed link would read as a kill."""
    for own in sorted(each for link in list(_links.values()) for each in link.descriptors):
        if low <= own < high:
            close(low, own)
            low = own + 1
    close(low, high)


def _describe() -> Sender:
    uses_gpu = not _is_forked_after_cuda and _native.cuda_is_initialised()
    return Sender(os.getpid(), _name(), uses_gpu, _native.now_ns())


def _name() -> str:
    loader = sys.modules.get("torch.utils.data._utils.worker")
    process = sys.modules["multiprocessing"].current_process().name
    if worker := getattr(loader, "_worker_info", None):
        name = f"DataLoader worker {worker.id}"
    elif process != "MainProcess":
        name = process.encode(errors="replace").decode()
    elif not _is_forked and (rank := job_rank()) is not None:
        name = f"rank {rank}"
    else:
        name = program_name() or "python"
    return f"{name} ({os.getpid()})"
