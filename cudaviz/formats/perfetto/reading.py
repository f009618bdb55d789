"""Reading an export back."""

from collections import defaultdict
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa

from cudaviz.formats.chrome.events import Event, decode_args
from cudaviz.formats.file_errors import too_new
from cudaviz.trace.columns import conform
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.schema import FLAG, FRAMES, INT, INTS, LABEL, SMALL, TEXT
from cudaviz.trace.tables import Tables

VERSION = 1

_PYTHON_TYPES: dict[pa.DataType, Any] = {
    INT: int,
    SMALL: int,
    FLAG: bool,
    TEXT: str,
    LABEL: str,
    INTS: list[int | None],
}


class Description(msgspec.Struct):
    """The envelope's `cudaviz` member."""

    version: int
    info: TraceInfo
    rows: dict[str, int]


class _Version(msgspec.Struct):
    version: int


class _Envelope(msgspec.Struct):
    cudaviz: msgspec.Raw = msgspec.Raw()


class ExportedRows:
    def __init__(self) -> None:
        self._pieces: defaultdict[str, list[pa.Table]] = defaultdict(list)

    @property
    def found(self) -> bool:
        return bool(self._pieces)

    def add(self, events: list[Event]) -> None:
        by_frame: defaultdict[str, list[Event]] = defaultdict(list)
        for event in filter(attrgetter("frame"), events):
            if event.frame is not None and event.frame in FRAMES:
                by_frame[event.frame].append(event)
        for frame, chosen in by_frame.items():
            rows = map(msgspec.structs.astuple, decode_args(chosen, _row_type(frame)))
            columns = zip(FRAMES[frame].columns.items(), zip(*rows, strict=True), strict=True)
            arrays = {name: pa.array(values, kind) for (name, kind), values in columns}
            self._pieces[frame].append(conform(frame, arrays))

    def tables(self, envelope: bytes, name: str) -> Tables | None:
        """None unless cudaviz wrote the file. Raises ValueError if rows are missing."""
        described = msgspec.json.decode(envelope, type=_Envelope).cudaviz
        if not described:
            if self.found:
                raise ValueError("cudaviz exported it, but its description is gone")
            return None
        if (version := msgspec.json.decode(described, type=_Version).version) > VERSION:
            raise too_new(name, version, VERSION)
        description = msgspec.json.decode(described, type=Description)
        frames = {
            key: pa.concat_tables(rows).combine_chunks() for key, rows in self._pieces.items()
        }
        tables = Tables(frames, description.info)
        for frame in FRAMES:
            found, promised = tables.stored(frame).num_rows, description.rows.get(frame, 0)
            if found != promised:
                raise ValueError(f"{frame} has {found:,} rows instead of {promised:,}")
        return tables


@cache
def _row_type(frame: str) -> type[msgspec.Struct]:
    columns = FRAMES[frame].columns.items()
    fields = [(name, _PYTHON_TYPES[kind] | None, None) for name, kind in columns]
    return msgspec.defstruct(frame, fields, gc=False)
