"""Notices child processes that use the GPU, from /proc alone.

The driver starts a thread for a process's first context. Unlike descriptors and libraries, a fork
inherits no thread. And unlike NVML's list of processes, /proc has the pids of this container.
"""

import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from cudaviz._util.startup._cudaviz_child import OWN_PROCESS
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import Source, SourceContext

_CONTEXT_THREAD = b"cuda-EvtHandlr\n"
# This one comes with the driver's initialisation, which a mere `is_available()` causes too.
_DRIVER_THREAD = re.compile(rb"cuda[0-9a-f]+\n")
_SHARE_OF_A_CORE = 0.01
# A context takes far longer to make than a short task takes to use it and exit. So a child that
# has just initialised the driver is looked at closely for a while.
_CLOSE_LOOKS_S, _CLOSE_PERIOD_S, _CLOSE_SHARE_OF_A_CORE = 10.0, 0.005, 0.1


class _Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.has_context = False
        self.is_starting_until = 0.0
        self._thread_count = b""
        # A thread gets its name just after its start, so each is read in two full looks.
        self._new_threads: set[str] = set()
        self._old_threads: set[str] = set()
        self._looking = threading.Lock()

    @property
    def is_starting(self) -> bool:
        return not self.has_context and time.monotonic() < self.is_starting_until

    def look(self, *, is_full: bool) -> None:
        with self._looking:
            try:
                if not self.has_context:
                    self._read_threads(is_full)
            except (OSError, IndexError):
                self.is_starting_until = 0.0

    def _read_threads(self, is_full: bool) -> None:
        folder = f"/proc/{self.pid}"
        count = _read(f"{folder}/stat").rpartition(b")")[2].split()[17]
        if count == self._thread_count and not self._new_threads:
            return
        unsettled = set(os.listdir(f"{folder}/task")) - self._old_threads
        self._thread_count = count
        if is_full:
            self._old_threads |= self._new_threads
        self._new_threads = unsettled - self._old_threads
        for thread in unsettled:
            with suppress(OSError):
                name = _read(f"{folder}/task/{thread}/comm")
                if name == _CONTEXT_THREAD:
                    command = _read(f"{folder}/cmdline").split(b"\0")
                    self.has_context = OWN_PROCESS.encode() not in command
                elif _DRIVER_THREAD.fullmatch(name):
                    self.is_starting_until = time.monotonic() + _CLOSE_LOOKS_S


class GpuChildrenSource(Source):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._known: dict[int, _Process] = {}
        self._is_wanted, self._due = False, 0.0
        self._watcher: threading.Thread | None = None

    def adjust(self, running: Sequence[Settings]) -> None:
        # The parent that follows this process sees its children too.
        self._is_wanted = any(settings.uplink is None for settings in running)

    def before_drain(self, *, is_final: bool) -> None:
        earlier = self._known
        if self._is_wanted and (is_final or time.monotonic() >= self._due):
            began = time.thread_time()
            self._known = {pid: earlier.get(pid) or _Process(pid) for pid in _descendants()}
            for process in self._known.values():
                process.look(is_full=True)
            self._due = time.monotonic() + min((time.thread_time() - began) / _SHARE_OF_A_CORE, 0.5)
        for pid, process in (earlier | self._known).items():
            if process.has_context:
                self.context.gpu_children[pid] = time.time_ns()
        if self._starting() and not (self._watcher and self._watcher.is_alive()):
            # At exit no thread can start.
            with suppress(RuntimeError):
                watcher = threading.Thread(target=self._watch, name="cudaviz children", daemon=True)
                watcher.start()
                self._watcher = watcher

    def detach(self, *, is_idle: bool) -> bool:
        self._known = {}
        if self._watcher is not None:
            self._watcher.join()
        return True

    def _starting(self) -> list[_Process]:
        return [process for process in self._known.values() if process.is_starting]

    def _watch(self) -> None:
        while starting := self._starting():
            began = time.thread_time()
            for process in starting:
                process.look(is_full=False)
            time.sleep(max(_CLOSE_PERIOD_S, (time.thread_time() - began) / _CLOSE_SHARE_OF_A_CORE))


def _descendants() -> list[int]:
    """Those started by any Python thread here, and below that by main threads."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    own = os.getpid()
    threads = {own, *(thread.native_id or own for thread in threading.enumerate())}
    found = list(dict.fromkeys(pid for thread in threads for pid in _children(own, thread)))
    for pid in found:
        found += _children(pid, pid)
    return found


def _children(pid: int, thread: int) -> list[int]:
    try:
        return list(map(int, _read(f"/proc/{pid}/task/{thread}/children").split()))
    except OSError:
        return []


def _read(path: str) -> bytes:
    """In three system calls, as each hands over the GIL."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)
