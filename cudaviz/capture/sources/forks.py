"""Hears of CUDA's errors in processes that were forked after it was initialised.

Such a fork is harmless until the child uses the GPU. So the child watches for the error, whether
or not the program catches it, and leaves word in memory that it shares with this process.
"""

import mmap
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import msgspec

from cudaviz.capture import _native
from cudaviz.capture.core.patching import when_imported, wrap_function
from cudaviz.capture.core.source import News, Source, SourceContext, with_origin
from cudaviz.capture.core.stack_table import PACKAGE
from cudaviz.trace.columns import Row
from cudaviz.trace.forks import fork_error
from cudaviz.trace.stacks import looks_like_user_file

# Forks take the slots in turn. Each has a byte at the start, which is set once it is written.
_SLOTS, _SLOT_BYTES = 1024, mmap.PAGESIZE
_ERRORS = {
    "cupy_backends.cuda.api.runtime": ("CUDARuntimeError",),
    "cupy_backends.cuda.api.driver": ("CUDADriverError",),
    "numba.cuda.cudadrv.error": ("CudaDriverError", "CudaSupportError"),
    "rmm._cuda.gpu": ("CUDARuntimeError", "CUDADriverError"),
    "torch": ("AcceleratorError",),
}


class ForkSource(Source):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._slots = mmap.mmap(-1, (1 + _SLOTS) * _SLOT_BYTES)
        self._forks = 0
        self._fork: Row | None = None
        self._was_initialised = False

    def attach(self) -> None:
        self._was_initialised = _native.cuda_is_initialised()

    def before_fork(self, afterwards: ExitStack) -> None:
        self._fork = with_origin("failed_forks", {}) if _native.cuda_is_initialised() else None
        self._forks += 1

    def in_forked_child(self) -> None:
        if self._fork is not None:
            _Witness(self._slots, self._forks % _SLOTS, self._fork).watch()

    def collect(self, news: News) -> None:
        while self._forks and (slot := self._slots.find(b"\1", 0, _SLOTS)) >= 0:
            start = (1 + slot) * _SLOT_BYTES
            text, self._slots[slot] = self._slots[start : start + _SLOT_BYTES], 0
            # Forks of the child share its slot, and two may write at once.
            with suppress(msgspec.DecodeError):
                row = msgspec.json.decode(text.partition(b"\0")[0])
                row |= dict(first_stack_id=news.collector.first_stack() or None)
                news.rows["failed_forks"].append(row | dict(older=self._was_initialised))
                self.context.failed_fork_ns = max(self.context.failed_fork_ns, row["time_ns"])


class _Witness:
    """In the child. Its hooks stay, as they only ever see errors."""

    def __init__(self, slots: mmap.mmap, slot: int, fork: Row) -> None:
        self._slots, self._slot, self._fork = slots, slot, fork
        self._told_in: int | None = None

    def watch(self) -> None:
        for module in _ERRORS:
            when_imported(module, partial(self._watch_errors, module))
        when_imported("torch.cuda", self._watch_torch)
        # For any other library: this is how a worker sends or prints what it does not catch.
        wrap_function(traceback.TracebackException, "__init__", self._formatting)

    def _watch_errors(self, module: str) -> None:
        for name in _ERRORS[module]:
            if kind := vars(sys.modules[module]).get(name):
                with suppress(TypeError):  # An extension type cannot be changed.
                    wrap_function(kind, "__init__", self._making)

    def _watch_torch(self) -> None:
        with suppress(AttributeError):
            wrap_function(sys.modules["torch.cuda"], "_lazy_init", self._initialising)

    def _making(self, make: Callable[..., None], error: Any, /, *args: Any, **kwargs: Any) -> None:
        make(error, *args, **kwargs)
        # Above this frame are the wrapper's, and then that of whoever called CUDA.
        caller = sys._getframe(1).f_back
        if caller is None or not caller.f_code.co_filename.startswith(PACKAGE):
            self._tell_of(error)

    def _initialising(self, initialise: Callable[[], None]) -> None:
        try:
            return initialise()
        except Exception as error:
            self._tell_of(error)
            raise

    def _formatting(self, make: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        make(*args, **kwargs)
        for error in args:
            if isinstance(error, Exception):
                self._tell_of(error, [*traceback.walk_tb(error.__traceback__)][::-1])

    def _tell_of(self, error: BaseException, frames: list[Any] | None = None) -> None:
        # Python frees the parent's arrays as it exits, which is no use of the program's.
        if self._told_in == os.getpid() or sys.is_finalizing():
            return
        if not (name := fork_error(error)):
            return
        frames = frames or [*traceback.walk_stack(sys._getframe())]
        places = ((frame.f_code.co_filename, line) for frame, line in frames)
        own = (at for at in places if looks_like_user_file(at[0]) and not at[0].startswith(PACKAGE))
        file, line = next(own, (None, None))
        file = file and file.encode(errors="replace").decode()[-_SLOT_BYTES // 8 :]
        row = self._fork | dict(error=name, failed_file=file, failed_line=line)
        text, start = msgspec.json.encode(row) + b"\0", (1 + self._slot) * _SLOT_BYTES
        self._slots[start : start + len(text)] = text
        self._slots[self._slot], self._told_in = 1, os.getpid()
