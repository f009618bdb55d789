"""Notices child processes that use the GPU, from /proc alone.

The driver starts a thread for a process's first context. Unlike descriptors and libraries, a fork
inherits no thread. And unlike NVML's list of processes, /proc has the pids of this container.
"""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from cudaviz._util.startup._cudaviz_child import OWN_PROCESS
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import Source, SourceContext

_CONTEXT_THREAD = b"cuda-EvtHandlr\n"
_SHARE_OF_A_CORE = 0.01


@dataclass
class _Process:
    has_context: bool = False
    thread_count: bytes = b""
    # A thread gets its name just after its start, so each is looked at twice.
    new_threads: set[str] = field(default_factory=set)
    old_threads: set[str] = field(default_factory=set)


class GpuChildrenSource(Source):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._known: dict[int, _Process] = {}
        self._is_wanted, self._due = False, 0.0

    def adjust(self, running: Sequence[Settings]) -> None:
        # The parent that follows this process sees its children too.
        self._is_wanted = any(settings.uplink is None for settings in running)

    def before_drain(self, *, is_final: bool) -> None:
        if not self._is_wanted or not (is_final or time.monotonic() >= self._due):
            return
        began = time.thread_time()
        known, self._known = self._known, {}
        for pid in _descendants():
            self._known[pid] = process = known.get(pid) or _Process()
            with suppress(OSError, IndexError):
                process.has_context = process.has_context or _has_context(pid, process)
            if process.has_context:
                self.context.gpu_children[pid] = time.time_ns()
        self._due = time.monotonic() + min((time.thread_time() - began) / _SHARE_OF_A_CORE, 1.0)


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


def _has_context(pid: int, process: _Process) -> bool:
    count = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[17]
    if count == process.thread_count and not process.new_threads:
        return False
    unsettled = set(os.listdir(f"/proc/{pid}/task")) - process.old_threads
    process.thread_count = count
    process.old_threads |= process.new_threads
    process.new_threads = unsettled - process.old_threads
    for thread in unsettled:
        with suppress(OSError):
            if _read(f"/proc/{pid}/task/{thread}/comm") == _CONTEXT_THREAD:
                return OWN_PROCESS.encode() not in _read(f"/proc/{pid}/cmdline").split(b"\0")
    return False


def _read(path: str) -> bytes:
    """In three system calls, as each hands over the GIL."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)
