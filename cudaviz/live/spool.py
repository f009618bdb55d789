"""Writes a recording to disk as it comes, so that it outlives a crash."""

import os
import time
from contextlib import suppress
from pathlib import Path

from cudaviz._util.files import StrPath, WriteError
from cudaviz.formats import container
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.tables import Tables, concat

_WRITE_EVERY_S = 0.35


class Spool:
    """An earlier file at the path waits beside it, as NAME.earlier, until this one is whole."""

    def __init__(self, path: StrPath, info: TraceInfo) -> None:
        self.path = Path(path).expanduser().resolve()
        self._earlier: Path | None = None
        self._batches: list[Tables] = []
        self._info, self._written_at = info, 0.0
        try:
            if self.path.is_file():
                self._earlier = self.path.rename(_unused_name(self.path, "earlier"))
            self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC, 0o666)
            self._identity = os.fstat(self._file)
        except OSError as error:
            self._restore_earlier()
            raise WriteError.about(path, error) from error
        self._write(container.header(sealed=False), container.info_chunk(info))

    def add(self, batch: Tables) -> None:
        """Raises WriteError, once, if the disk refuses."""
        self._batches.append(batch)
        if time.monotonic() - self._written_at >= _WRITE_EVERY_S:
            self._write_batches()

    def close(self) -> None:
        self._write_batches()
        self._write(container.end_mark())
        os.close(self._file)
        if self._earlier is not None:
            self._earlier.unlink(missing_ok=True)

    def _write_batches(self) -> None:
        if not self._batches:
            return
        joined = concat(self._batches, self._batches[-1].info)
        changed = [container.info_chunk(joined.info)] if joined.info != self._info else []
        self._batches, self._info, self._written_at = [], joined.info, time.monotonic()
        self._write(*container.row_chunks(joined), *changed)

    def _write(self, *chunks: bytes) -> None:
        # Unbuffered: what the kernel has been given survives kill -9, and a fork repeats nothing.
        remaining = memoryview(b"".join(chunks))
        try:
            if not self._owns_descriptor():
                self._file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
            while remaining:
                remaining = remaining[os.write(self._file, remaining) :]
        except OSError as error:
            if self._owns_descriptor():
                os.close(self._file)
            self._restore_earlier()
            raise WriteError.about(self.path, error) from error

    def _owns_descriptor(self) -> bool:
        """A daemon closes all descriptors, and its own next file may then get this number."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._file), self._identity)
        return False

    def _restore_earlier(self) -> None:
        if self._earlier is None:
            return
        with suppress(OSError):
            self.path.rename(_unused_name(self.path, "partial"))
        with suppress(OSError):
            self._earlier.rename(self.path)


def _unused_name(path: Path, suffix: str) -> Path:
    candidate, number = path.with_name(f"{path.name}.{suffix}"), 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}.{suffix}{number}")
    return candidate
