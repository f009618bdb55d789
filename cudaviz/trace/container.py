"""The .cudaviz file: a header, then appended chunks. docs/file-format.md describes it."""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import msgspec
import pyarrow as pa

from cudaviz.errors import TraceFormatError
from cudaviz.trace.atomic import StrPath, atomic_write
from cudaviz.trace.columns import conform
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables, join_rows

MAGIC = b"\x89CUDAVIZ\r\n\x1a\n"
VERSION = 1
ROWS_PER_CHUNK = 1 << 20

_HEADER = struct.Struct("<12sI4s")  # magic, version, state
_CHUNK = struct.Struct("<4sQQI")  # tag, length, unpacked length, CRC-32 of the payload
_CHECKSUM = struct.Struct("<I")  # CRC-32 of the chunk's header
_OPEN, _SEALED = b"OPEN", b"SEAL"
_INFO, _ROWS, _DONE = b"INFO", b"ROWS", b"DONE"
_READ_BYTES = 1 << 26
_INCOMPLETE = (
    "This recording is incomplete: its process was still running, or died before closing the file."
)


def header(*, sealed: bool) -> bytes:
    """A sealed file promises its end mark, so a reader can tell a cut copy from a crash."""
    return _HEADER.pack(MAGIC, VERSION, _SEALED if sealed else _OPEN)


def info_chunk(info: TraceInfo) -> bytes:
    return _chunk(_INFO, msgspec.json.encode(info))


def end_mark() -> bytes:
    return _chunk(_DONE, b"")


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


def _chunk(tag: bytes, content: bytes) -> bytes:
    payload: bytes = pa.compress(content, "zstd", asbytes=True)
    head = _CHUNK.pack(tag, len(payload), len(content), zlib.crc32(payload))
    return b"".join((head, _CHECKSUM.pack(zlib.crc32(head)), payload))


def write(tables: Tables, file: BinaryIO) -> None:
    file.write(header(sealed=True))
    file.write(info_chunk(tables.info))
    file.writelines(row_chunks(tables))
    file.write(end_mark())


def save(tables: Tables, path: StrPath) -> None:
    with atomic_write(path) as file:
        write(tables, file)


def read(file: BinaryIO, name: str, max_bytes: int | None = None) -> Tables:
    """The trace in an open file. `name` is for errors; `max_bytes` limits its unpacked size."""
    sealed = _read_header(file, name)
    info, pieces, ended = TraceInfo(), dict[str, list[pa.Table]](), False
    try:
        for tag, content in _read_chunks(file, name, max_bytes):
            if ended:
                raise _damaged(name, "there is data after its end mark")
            ended = tag == _DONE
            if tag == _INFO:
                info = msgspec.json.decode(content, type=TraceInfo)
            elif tag == _ROWS:
                frame, table = unpack(content)
                pieces.setdefault(frame, []).append(table)
    except (pa.ArrowException, msgspec.DecodeError, KeyError, TypeError) as error:
        raise _damaged(name, f"a chunk cannot be decoded: {error}") from None
    if sealed and not ended:
        raise _cut_short(name)
    if not ended:
        info = info.replace(complete=False, notes=(*info.notes, _INCOMPLETE))
    return Tables({frame: _joined(frame, tables) for frame, tables in pieces.items()}, info)


def _joined(frame: str, tables: list[pa.Table]) -> pa.Table:
    # A saved frame keeps its order, and joining a single piece would only sort it.
    return tables[0] if len(tables) == 1 else join_rows(frame, tables)


def unpack(content: bytes | pa.Buffer) -> tuple[str, pa.Table]:
    """The inverse of `pack`."""
    table = pa.ipc.open_stream(content).read_all()
    table.validate(full=True)
    frame = table.schema.metadata[b"frame"].decode()
    if frame not in FRAMES:
        raise KeyError(f"unknown frame {frame!r}")
    return frame, conform(frame, table.replace_schema_metadata())


def _read_header(file: BinaryIO, name: str) -> bool:
    head = file.read(_HEADER.size)
    if not head or not MAGIC.startswith(head[: len(MAGIC)]):
        raise TraceFormatError(f"{name} is not a .cudaviz file. Check the path.")
    if len(head) < _HEADER.size:
        raise _cut_short(name)
    _, version, state = _HEADER.unpack(head)
    if version > VERSION:
        raise TraceFormatError(
            f"{name} has format version {version}, newer than this cudaviz reads ({VERSION}). "
            "Upgrade cudaviz."
        )
    if version < 1 or state not in (_OPEN, _SEALED):
        raise _damaged(name, "its header is not valid")
    return bool(state == _SEALED)


def _read_chunks(
    file: BinaryIO, name: str, max_bytes: int | None
) -> Iterator[tuple[bytes, pa.Buffer]]:
    """Whole chunks only: one that is cut off ends the file."""
    unpacked_total = 0
    while len(head := file.read(_CHUNK.size + _CHECKSUM.size)) == _CHUNK.size + _CHECKSUM.size:
        if _CHECKSUM.unpack_from(head, _CHUNK.size)[0] != zlib.crc32(head[: _CHUNK.size]):
            raise _damaged(name, "a chunk's header fails its checksum")
        tag, length, unpacked, checksum = _CHUNK.unpack_from(head)
        unpacked_total += unpacked
        if max_bytes is not None and unpacked_total > max_bytes:
            raise TraceFormatError(
                f"{name} unpacks to more than the limit of {max_bytes:,} bytes. "
                "If you trust the file, raise `max_bytes`."
            )
        payload = bytearray()
        while len(payload) < length:
            if not (piece := file.read(min(length - len(payload), _READ_BYTES))):
                return
            payload += piece
        if zlib.crc32(payload) != checksum:
            raise _damaged(name, "a chunk fails its checksum")
        try:
            content = pa.decompress(payload, unpacked, "zstd")
        except (OSError, MemoryError, OverflowError) as error:
            raise _damaged(name, f"a chunk cannot be unpacked: {error}") from None
        yield tag, content


def _cut_short(name: str) -> TraceFormatError:
    return TraceFormatError(f"{name} is cut short: its end is missing. Copy or save it again.")


def _damaged(name: str, cause: str) -> TraceFormatError:
    return TraceFormatError(f"{name} is corrupt: {cause}. Copy or save it again, in binary mode.")
