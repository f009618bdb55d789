"""A recording's file, whose rows the collector writes. Python writes the rest, while that waits."""

from cudaviz._util.files import StrPath
from cudaviz.capture import _native
from cudaviz.live.spool import Spool
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.tables import Tables


class GrowingFile:
    """Its methods raise WriteError if the disk refuses."""

    def __init__(self, path: StrPath, sink: _native.Sink) -> None:
        self.spool = Spool(path, TraceInfo())
        self._writer = _native.Spool()
        self._is_written_natively = True
        sink.set_spool(self._writer)

    def describe(self, info: TraceInfo) -> None:
        """It also takes up a write that the collector could not make."""
        if info != self.spool.info or self._writer.is_refused():
            self._write_what_waits(info)
            self._writer.write_to(self.spool.descriptor)

    def add(self, batch: Tables) -> None:
        """For a sink that has handed its rows over."""
        if self._is_written_natively:
            self._is_written_natively = False
            self._write_what_waits(batch.info)
        self.spool.add(batch)

    def close(self) -> None:
        self._write_what_waits(self.spool.info)
        self.spool.close()

    def discard(self) -> None:
        """For a recording that could not start, which must not cost an earlier file."""
        self._writer.stop_writing()
        self.spool.discard()

    def _write_what_waits(self, info: TraceInfo) -> None:
        was_torn = self._writer.stop_writing()
        chunks = self._writer.take_unwritten()
        if was_torn:
            # They begin with the rest of a chunk.
            self.spool.add_chunks(self.spool.info, chunks)
        self.spool.add_chunks(info, b"" if was_torn else chunks)
