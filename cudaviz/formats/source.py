"""A file's content, unpacked if it is gzipped, within the limits."""

import gzip
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from cudaviz._util.files import StrPath
from cudaviz.errors import TraceFormatError
from cudaviz.formats.file_errors import corrupt, cut_short, too_large

BLOCK_BYTES = 1 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_HIGHEST_GZIP_RATIO = 1032
# Real traces and snapshots pack 5 to 40 times.
_UNNATURAL_RATIO = 200
_SAMPLE_BYTES = 1 << 28
# How far the ratio of a real file's start may be from that of the whole.
_SAMPLE_MARGIN = 4


class MissingFileError(TraceFormatError, FileNotFoundError):
    """There is no file at the path."""


@dataclass(frozen=True)
class Source:
    """What a reader reads. `name` is for errors."""

    name: str
    content: BinaryIO
    max_bytes: int
    max_depth: int

    def rewound(self) -> BinaryIO:
        self.content.seek(0)
        return self.content

    def encoding(self) -> str:
        """If the content is JSON."""
        return json.detect_encoding(self.rewound().read(4))

    def blocks(self) -> Iterator[bytes]:
        """The whole content from its start, a block at a time."""
        content = self.rewound()
        while block := content.read(BLOCK_BYTES):
            if content.tell() > self.max_bytes:
                raise too_large(self.name, self.max_bytes)
            yield block


@contextmanager
def open_source(path: StrPath, max_bytes: int, max_depth: int) -> Iterator[Source]:
    """Failures of the disk or of gzip inside the block become TraceFormatErrors."""
    name = os.fspath(path)
    try:
        with ExitStack() as stack:
            file: BinaryIO = stack.enter_context(Path(os.path.expanduser(name)).open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            gzipped = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            file.seek(0)
            content = file
            if gzipped:
                content = cast(BinaryIO, stack.enter_context(gzip.GzipFile(fileobj=file, mode="r")))
            if _unpacks_past(content, file, size, max_bytes) if gzipped else size > max_bytes:
                raise too_large(name, max_bytes)
            yield Source(name, content, max_bytes, max_depth)
    except FileNotFoundError:
        raise MissingFileError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise TraceFormatError(f"{name} is a folder. Name a trace file inside it.") from None
    except EOFError:
        raise cut_short(name) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise corrupt(name, f"gzip cannot unpack it ({error})") from None
    except OSError as error:
        cause = error.strerror or error
        raise TraceFormatError(f"Cannot read {name}: {cause}. Check the file.") from None
    except MemoryError:
        raise TraceFormatError(
            f"{name} does not fit in memory. Open it on a larger machine, or record less."
        ) from None


def _unpacks_past(content: BinaryIO, file: BinaryIO, packed_size: int, max_bytes: int) -> bool:
    """gzip does not state sizes past 4 GiB, so unpack without keeping until the answer is clear."""
    if packed_size * _HIGHEST_GZIP_RATIO <= max_bytes:
        return False
    while content.read(BLOCK_BYTES):
        unpacked = content.tell()
        if unpacked > max_bytes:
            return True
        if unpacked < _SAMPLE_BYTES:
            continue
        ratio = unpacked / file.tell()
        if ratio * packed_size > max_bytes * (1 if ratio > _UNNATURAL_RATIO else _SAMPLE_MARGIN):
            return True
        if ratio * packed_size * _SAMPLE_MARGIN < max_bytes:
            break
    return False
