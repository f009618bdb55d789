"""Writes a recording to disk as it comes, so that it outlives a crash."""

import errno
import fcntl
import math
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cudaviz._util.clock import steady_s
from cudaviz._util.files import StrPath, WriteError
from cudaviz._util.internal_errors import warn
from cudaviz.formats import container
from cudaviz.live.claim import claim, claim_unused, is_at, lock, unused_name
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.tables import Tables, concat

_WRITE_EVERY_S = 0.35


@dataclass(frozen=True)
class Destination:
    """A path, with what a front end may add."""

    path: StrPath
    # A file that was written after this time is that of a run beside this one.
    since: float = math.inf
    # Hears of each trace that is not under the name that it was given.
    tell: Callable[[str], None] = warn

    def __fspath__(self) -> str:
        return os.fspath(self.path)


class Spool:
    """An earlier file at the path waits beside it, as NAME.earlier, until this one is whole.

    `path` is where the events are, which is elsewhere if the name was taken or the disk refused.
    """

    def __init__(self, path: StrPath, info: TraceInfo) -> None:
        destination = path if isinstance(path, Destination) else Destination(path)
        wanted, self._tell = Path(path).expanduser().resolve(), destination.tell
        self._batches: list[Tables] = []
        self.info, self._written_at = info, 0.0
        try:
            self.path, self._file, earlier, has_crashed = claim(wanted, destination.since)
        except OSError as error:
            raise WriteError.about(path, error) from error
        self._identity = os.fstat(self._file)
        self._earlier = None if has_crashed else earlier
        self.replaces_a_file = self._earlier is not None
        self._write(container.header(sealed=False), container.info_chunk(info))
        if has_crashed:
            self._tell(f"An earlier run left {wanted} unfinished. That trace is now {earlier}.")
        if self.path != wanted:
            self._tell(f"Another recording has the name {wanted}, so this one goes to {self.path}.")

    @property
    def has_file(self) -> bool:
        """False once something else has removed or replaced it."""
        return is_at(self.path, self._identity)

    @property
    def descriptor(self) -> int:
        """-1 once it is closed, or the disk has refused."""
        return self._file

    @property
    def is_open(self) -> bool:
        return self._file >= 0

    def add_chunks(self, info: TraceInfo, chunks: bytes) -> None:
        """Rows that are laid out already. Raises WriteError, once, if the disk refuses."""
        earlier, self.info = self.info, info
        # The description goes first, so that a crash leaves no rows without their caveats.
        self._write(container.info_chunk(info) if info != earlier else b"", chunks)

    def add(self, batch: Tables) -> None:
        self._batches.append(batch)
        if steady_s() - self._written_at >= _WRITE_EVERY_S:
            self._write_batches()

    def close(self) -> None:
        self._write_batches()
        self._write(container.end_mark())
        try:
            if not self.has_file:
                self._write_again()
        except OSError as error:
            raise WriteError.about(self.path, error) from error
        finally:
            self._let_go()
        if self._earlier is not None:
            self._earlier.unlink(missing_ok=True)

    def discard(self) -> None:
        with suppress(OSError):
            if self.has_file and self._earlier is not None:
                self._earlier.replace(self.path)
            elif self.has_file and self.path.is_file():
                self.path.unlink()
        self._let_go()

    def abandon(self) -> None:
        """In a forked child, which would hold the lock beyond its parent's death."""
        if self._owns_descriptor():
            os.close(self._file)
        self._file = -1

    def _write_batches(self) -> None:
        if not self._batches:
            return
        joined = concat(self._batches, self._batches[-1].info)
        self._batches, self._written_at = [], steady_s()
        self.add_chunks(joined.info, b"".join(container.row_chunks(joined)))

    def _write(self, *chunks: bytes) -> None:
        # Unbuffered: what the kernel has been given survives kill -9, and a fork repeats nothing.
        remaining = memoryview(b"".join(chunks))
        try:
            if not self._owns_descriptor():
                self._reopen()
            while remaining:
                remaining = remaining[os.write(self._file, remaining) :]
        except OSError as error:
            failure = WriteError.about(self.path, error)
            self._restore_earlier()
            self._let_go()
            raise failure from error

    def _reopen(self) -> None:
        if not self.has_file:
            raise FileExistsError(errno.EEXIST, "it was removed or replaced")
        self._file = os.open(self.path, os.O_RDWR | os.O_APPEND)
        lock(self._file)

    def _write_again(self) -> None:
        """Something removed or replaced the file, whose content lasts while it is open."""
        wanted, new = self.path, claim_unused(self.path)
        with open(self._file, "rb") as old, open(new.descriptor, "wb", closefd=False) as copy:
            self.path, self._file, self._identity = *new[:2], os.fstat(new.descriptor)
            old.seek(0)
            shutil.copyfileobj(old, copy)
        if self.path != wanted:
            self._tell(f"{wanted} was replaced during the recording, which is now {self.path}.")

    def _owns_descriptor(self) -> bool:
        """A daemon closes all descriptors, and its own next file may then get this number."""
        return is_at(self._file, self._identity)

    def _let_go(self) -> None:
        if self._owns_descriptor():
            # Closing is not enough while a child that was forked outside Python has it too.
            with suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)
        self.abandon()

    def _restore_earlier(self) -> None:
        if self._earlier is None or not self.has_file:
            return
        with suppress(OSError):
            wanted, self.path = self.path, self.path.rename(unused_name(self.path, "partial"))
            self._earlier.rename(wanted)
