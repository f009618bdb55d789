"""The .cudaviz file: a header, then appended chunks. docs/file-format.md describes it."""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec
import pyarrow as pa

from cudaviz._util.files import StrPath, atomic_write
from cudaviz.formats.file_errors import corrupt, cut_short, not_a_trace, too_large, too_new
from cudaviz.trace.caveats import UNCLOSED
from cudaviz.trace.columns import conform
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.intervals import time_span
from cudaviz.trace.merging import in_time_order
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables, join_rows

SIGNATURE = b"\x89CUDAVIZ"
# A transfer in text mode changes these line ends, and so shows.
MAGIC = SIGNATURE + b"\r\n\x1a\n"
VERSION = 1
ROWS_PER_CHUNK = 1 << 18

_HEADER = struct.Struct("<12sI4s")  # magic, version, state
_CHUNK = struct.Struct("<4sQQI")  # tag, length, unpacked length, CRC-32 of the payload
_CHECKSUM = struct.Struct("<I")  # CRC-32 of the chunk's header
_OPEN, _SEALED = b"OPEN", b"SEAL"
_INFO, _ROWS, _DONE = b"INFO", b"ROWS", b"DONE"
_TAG = re.compile(b"|".join((_INFO, _ROWS, _DONE)))
_HEAD_BYTES = _CHUNK.size + _CHECKSUM.size


class _Chunk(NamedTuple):
    tag: bytes
    length: int
    unpacked_length: int
    checksum: int
    offset: int


def header(*, sealed: bool) -> bytes:
    """A sealed file holds finished frames and promises its end mark.

    An open one holds batches, which the reader joins, and may end anywhere.
    """
    return _HEADER.pack(MAGIC, VERSION, _SEALED if sealed else _OPEN)


def info_chunk(info: TraceInfo) -> bytes:
    return _chunk(_INFO, msgspec.json.encode(info))


def end_mark(row_counts: dict[str, int] | None = None) -> bytes:
    """With each frame's row count, a reader can tell that a whole chunk went missing."""
    return _chunk(_DONE, msgspec.json.encode(row_counts))


def row_chunks(tables: Tables) -> Iterator[bytes]:
    # Stacks go first, so that a crash never leaves events whose stacks are missing.
    for name in sorted(tables.filled, key=lambda name: name != "stacks"):
        table = tables.filled[name]
        for offset in range(0, table.num_rows, ROWS_PER_CHUNK):
            yield _chunk(_ROWS, pack(name, table.slice(offset, ROWS_PER_CHUNK)))


def pack(name: str, table: pa.Table) -> bytes:
    """Rows of one frame as an Arrow IPC stream, without the columns that are all null."""
    filled = [column for column in table.column_names if table[column].null_count < table.num_rows]
    table = table.select(filled or [0]).combine_chunks().replace_schema_metadata({"frame": name})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def unpack(content: bytes | pa.Buffer) -> tuple[str, pa.Table]:
    """The inverse of `pack`, for bytes that never left this process."""
    frame, table = _open_rows(content)
    return frame, conform(frame, table)


def _open_rows(content: bytes | pa.Buffer) -> tuple[str, pa.Table]:
    table = pa.ipc.open_stream(content).read_all()
    frame = (table.schema.metadata or {}).get(b"frame", b"").decode()
    return frame, table.replace_schema_metadata()


def _chunk(tag: bytes, content: bytes) -> bytes:
    payload: bytes = pa.compress(content, "zstd", asbytes=True)
    head = _CHUNK.pack(tag, len(payload), len(content), zlib.crc32(payload))
    return b"".join((head, _CHECKSUM.pack(zlib.crc32(head)), payload))


def sealed_chunks(tables: Tables) -> Iterator[bytes]:
    """A whole, sealed file."""
    yield header(sealed=True)
    yield info_chunk(tables.info)
    yield from row_chunks(tables)
    yield end_mark({name: table.num_rows for name, table in tables.filled.items()})


def save(tables: Tables, path: StrPath) -> None:
    with atomic_write(path) as file:
        file.writelines(sealed_chunks(tables))


def read(file: BinaryIO, name: str, max_bytes: int | None = None) -> Tables:
    """The trace in a seekable file. `name` is for errors; `max_bytes` limits its unpacked size."""
    sealed = _read_header(file, name)
    chunks = _list_chunks(file, name, sealed)
    tags = {chunk.tag for chunk in chunks}
    if _DONE not in tags and (sealed or _INFO not in tags):
        raise cut_short(name)
    if max_bytes is not None and sum(chunk.unpacked_length for chunk in chunks) > max_bytes:
        raise too_large(name, max_bytes)
    contents = _Contents()
    try:
        for chunk in chunks:
            contents.add(chunk.tag, _content_of(chunk, file))
        tables = contents.tables(join=not sealed)
    except (pa.ArrowException, ValueError, OSError, OverflowError, RecursionError) as error:
        raise corrupt(name, error) from None
    return tables if _DONE in tags else _marked_incomplete(tables)


def is_unfinished(file: BinaryIO) -> bool:
    """Whether it is a recording's file that has no end mark."""
    if file.read(_HEADER.size) != header(sealed=False):
        return False
    return not any(chunk.tag == _DONE for chunk in _leading_chunks(file, file.seek(0, 2)))


def _read_header(file: BinaryIO, name: str) -> bool:
    head = file.read(_HEADER.size)
    if not head or not SIGNATURE.startswith(head[: len(SIGNATURE)]):
        raise not_a_trace(name, "it does not start as a .cudaviz file does")
    if len(head) < _HEADER.size:
        raise cut_short(name)
    magic, version, state = _HEADER.unpack(head)
    if magic != MAGIC:
        raise corrupt(name, "its line ends were converted, as if it were text")
    if version > VERSION:
        raise too_new(name, version, VERSION)
    if version < 1 or state not in (_OPEN, _SEALED):
        raise corrupt(name, "its header is not valid")
    return bool(state == _SEALED)


def _list_chunks(file: BinaryIO, name: str, sealed: bool) -> list[_Chunk]:
    """Whole chunks only.

    After a crash an open file can have its length but not its last bytes, which then read as zeros
    or as what the disk held before. Damage that a chunk follows is of another kind.
    """
    # Taken once, as the file may be growing.
    size = file.seek(0, 2)
    chunks = list(_leading_chunks(file, size))
    end = chunks[-1].offset + chunks[-1].length if chunks else _HEADER.size
    if end > size:
        return chunks[:-1]
    file.seek(end)
    if end < size and (sealed or _has_chunk(file)):
        if chunks and chunks[-1].tag == _DONE:
            raise corrupt(name, "there is data after its end mark")
        if size - end >= _HEAD_BYTES:
            raise corrupt(name, "a chunk's header fails its checksum")
    if chunks and not sealed:
        file.seek(chunks[-1].offset)
        if zlib.crc32(file.read(chunks[-1].length)) != chunks[-1].checksum:
            chunks.pop()
    return chunks


def _leading_chunks(file: BinaryIO, size: int) -> Iterator[_Chunk]:
    """Up to the end mark, or to the first header that is none."""
    file.seek(_HEADER.size)
    while _is_head(head := file.read(_HEAD_BYTES)):
        chunk = _Chunk._make((*_CHUNK.unpack_from(head), file.tell()))
        yield chunk
        if chunk.tag == _DONE or chunk.offset + chunk.length > size:
            return
        file.seek(chunk.offset + chunk.length)


def _is_head(head: bytes) -> bool:
    return head[_CHUNK.size :] == _CHECKSUM.pack(zlib.crc32(head[: _CHUNK.size]))


def _has_chunk(file: BinaryIO) -> bool:
    """Whether a chunk's header lies anywhere in the rest."""
    block = b""
    while more := file.read(1 << 20):
        block = block[-_HEAD_BYTES:] + more
        starts = (tag.start() for tag in _TAG.finditer(block))
        if any(_is_head(block[at : at + _HEAD_BYTES]) for at in starts):
            return True
    return False


def _content_of(chunk: _Chunk, file: BinaryIO) -> pa.Buffer:
    file.seek(chunk.offset)
    payload = file.read(chunk.length)
    if zlib.crc32(payload) != chunk.checksum:
        raise ValueError("a chunk fails its checksum")
    return pa.decompress(payload, chunk.unpacked_length, "zstd")


class _Contents:
    """What the chunks read so far hold. Raises ValueError where they make no sense."""

    def __init__(self) -> None:
        self._info: TraceInfo | None = None
        self._pieces: dict[str, list[pa.Table]] = {}
        self._promised_rows: dict[str, int] | None = None
        self._unknown: set[str] = set()

    def add(self, tag: bytes, content: pa.Buffer) -> None:
        if tag == _INFO:
            self._info = msgspec.json.decode(content, type=TraceInfo)
        elif tag == _ROWS:
            self._add_rows(*_open_rows(content), content.size)
        elif tag != _DONE:
            raise ValueError(f"a chunk has the unknown tag {tag!r}")
        elif content.size:
            self._promised_rows = msgspec.json.decode(content, type=dict[str, int] | None)

    def _add_rows(self, frame: str, table: pa.Table, size: int) -> None:
        table.validate(full=True)
        if not frame:
            raise ValueError("a chunk does not name its frame")
        # Columns left out take memory too, so a few bytes must not stand for endless rows.
        if table.num_rows > 8 * size:
            raise ValueError(f"a chunk of {frame} claims more rows than it holds")
        if frame not in FRAMES:
            self._unknown.add(frame)
            return
        kinds = FRAMES[frame].columns
        for field in table.schema:
            if field.name not in kinds:
                self._unknown.add(f"{frame}.{field.name}")
            elif field.type != kinds[field.name]:
                raise ValueError(f"{frame}.{field.name} holds {field.type}")
        columns = {name: table[name] for name in kinds if name in table.column_names}
        blank = {next(iter(kinds)): pa.nulls(table.num_rows)}
        self._pieces.setdefault(frame, []).append(conform(frame, columns or blank))

    def tables(self, *, join: bool) -> Tables:
        if self._info is None:
            raise ValueError("its description is missing")
        if self._promised_rows is not None:
            for frame in FRAMES:
                found = sum(piece.num_rows for piece in self._pieces.get(frame, ()))
                if found != (promised := self._promised_rows.get(frame, 0)):
                    raise ValueError(f"{frame} has {found:,} rows instead of {promised:,}")
        info = self._info
        if self._unknown:
            names = ", ".join(sorted(self._unknown))
            note = f"This file holds more than this cudaviz knows ({names}). Upgrade to see it."
            info = info.replace(notes=(*info.notes, note))
        frames = {
            frame: join_rows(frame, pieces) if join else pa.concat_tables(pieces).combine_chunks()
            for frame, pieces in self._pieces.items()
        }
        return in_time_order(Tables(frames, info)) if join else Tables(frames, info)


def _marked_incomplete(tables: Tables) -> Tables:
    info = tables.info
    ends = (info.end_ns, time_span(tables)[1])
    end_ns = max((end for end in ends if end is not None), default=None)
    notes = (*info.notes, UNCLOSED)
    return tables.replace(info.replace(complete=False, end_ns=end_ns, notes=notes))
