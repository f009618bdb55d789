"""Notices child processes that use the GPU, from /proc alone.

The driver starts a thread for a process's first context. Unlike descriptors and libraries, a fork
inherits no thread. And unlike NVML's list of processes, /proc has the pids of this container.
"""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from cudaviz._util.startup._cudaviz_child import OWN_PROCESS
from cudaviz.capture import _native
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import Source, SourceContext

_CONTEXT_THREAD = b"cuda-EvtHandlr\n"
# This one comes with the driver's initialisation, which a mere `is_available()` causes too.
_DRIVER_THREAD = re.compile(rb"cuda[0-9a-f]+\n")
_SHARE_OF_A_CORE, _CLOSE_SHARE_OF_A_CORE = 0.01, 0.1
# A short task initialises the driver, makes a context and exits between two turns of the pump. So
# a process is watched for a while when it is new, and more closely once it has the driver.
_WATCH_S, _PERIOD_WHEN_NEW_S, _PERIOD_WITH_DRIVER_S = 10.0, 0.025, 0.005
_PF_FORKNOEXEC = 0x40


class _Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.has_context = False
        self._watched_until = time.monotonic() + _WATCH_S
        self._driver_thread: str | None = None
        # At the last two looks, as a thread gets its name just after its start.
        self._thread_counts = [b"", b""]

    @property
    def is_watched(self) -> bool:
        return not self.has_context and time.monotonic() < self._watched_until

    @property
    def period_s(self) -> float:
        return _PERIOD_WITH_DRIVER_S if self._driver_thread else _PERIOD_WHEN_NEW_S

    def look(self) -> None:
        try:
            if not self._driver_thread:
                self._look_for_driver()
            if self._driver_thread and not self.has_context:
                self._look_for_context(self._driver_thread)
        except (OSError, IndexError):
            self._watched_until = 0.0

    def _look_for_driver(self) -> None:
        status = _status(self.pid)
        count, is_fork = status[17], int(status[6]) & _PF_FORKNOEXEC
        if is_fork and not any(self._thread_counts) and _native.cuda_is_initialised():
            # Most likely a DataLoader's worker, which cannot use the GPU.
            self._watched_until = 0.0
        earlier, self._thread_counts = self._thread_counts, [self._thread_counts[1], count]
        if earlier != [count, count]:
            found = (each for each in self._threads() if _DRIVER_THREAD.fullmatch(self._name(each)))
            if thread := next(found, None):
                self._driver_thread, self._watched_until = thread, time.monotonic() + _WATCH_S

    def _look_for_context(self, driver_thread: str) -> None:
        """Its thread starts early, but is named only when the context is ready."""
        threads = self._threads()
        if driver_thread not in threads:
            self._driver_thread = None
        elif _CONTEXT_THREAD in map(self._name, threads[threads.index(driver_thread) + 1 :]):
            command = _read(f"/proc/{self.pid}/cmdline").split(b"\0")
            self.has_context = OWN_PROCESS.encode() not in command

    def _threads(self) -> list[str]:
        """The oldest first."""
        return os.listdir(f"/proc/{self.pid}/task")

    def _name(self, thread: str) -> bytes:
        try:
            return _read(f"/proc/{self.pid}/task/{thread}/comm")
        except OSError:
            return b""


class GpuChildrenSource(Source):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._tree = ProcessTree()
        self._known: dict[int, _Process] = {}
        self._is_wanted = self._has_forked = False
        self._due = 0.0
        self._looking = threading.Lock()
        self._watcher: threading.Thread | None = None

    def adjust(self, running: Sequence[Settings]) -> None:
        # The parent that follows this process sees its children too.
        self._is_wanted = any(settings.uplink is None for settings in running)

    def before_fork(self, afterwards: ExitStack) -> None:
        if self._is_wanted and not _native.cuda_is_initialised():
            afterwards.callback(self._watch_fork)

    def before_drain(self, *, is_final: bool) -> None:
        if self._is_wanted and (is_final or time.monotonic() >= self._due):
            began = time.thread_time()
            self._look(finds_new=True, is_full=True)
            self._due = time.monotonic() + min((time.thread_time() - began) / _SHARE_OF_A_CORE, 0.5)
        if self._watched():
            self._start_watcher()

    def detach(self, *, is_idle: bool) -> bool:
        self._is_wanted = False
        if self._watcher is not None:
            self._watcher.join()
        return True

    def _look(self, *, finds_new: bool, is_full: bool) -> None:
        with self._looking:
            if finds_new:
                pids, earlier = self._tree.descendants(), self._known
                self._known = {pid: earlier.get(pid) or _Process(pid) for pid in pids}
            for process in self._known.values() if is_full else self._watched():
                process.look()
                if process.has_context:
                    self.context.gpu_children[process.pid] = time.time_ns()

    def _watched(self) -> list[_Process]:
        return [process for process in self._known.values() if process.is_watched]

    def _watch_fork(self) -> None:
        """A fork has nothing to import first."""
        self._has_forked = True
        self._start_watcher()

    def _start_watcher(self) -> None:
        if not (self._watcher and self._watcher.is_alive()):
            # At exit no thread can start.
            with suppress(RuntimeError):
                watcher = threading.Thread(target=self._watch, name="cudaviz children", daemon=True)
                watcher.start()
                self._watcher = watcher

    def _watch(self) -> None:
        while self._is_wanted and (self._has_forked or self._watched()):
            began, has_forked, self._has_forked = time.thread_time(), self._has_forked, False
            self._look(finds_new=has_forked, is_full=False)
            period_s = min((process.period_s for process in self._watched()), default=0.0)
            time.sleep(max(period_s, (time.thread_time() - began) / _CLOSE_SHARE_OF_A_CORE))


class ProcessTree:
    """From each process's parent, as many kernels are built without /proc's lists of children."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        # One that is orphaned stays in here.
        self._found: list[int] = []

    def descendants(self) -> list[int]:
        if not self._found and not _has_child():
            return []
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        known = self._parents
        self._parents = {pid: known[pid] if pid in known else _parent(pid) for pid in pids}
        children = defaultdict(list)
        for pid, parent in self._parents.items():
            children[parent].append(pid)
        family = [os.getpid(), *self._found]
        for pid in family:
            family += children.pop(pid, ())
        self._found = [pid for pid in dict.fromkeys(family[1:]) if pid in self._parents]
        return self._found


def _has_child() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _parent(pid: int) -> int:
    try:
        return int(_status(pid)[1])
    except (OSError, IndexError):
        return 0


def _status(pid: int) -> list[bytes]:
    """The fields after the name, which may hold anything."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    """In three system calls, as each hands over the GIL."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)
