"""The recorder's rows as frames, which stay packed until one is asked for."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, Self, TypeAlias

import pyarrow as pa

from cudaviz.trace.schema import FRAMES, LABEL

# An Arrow array: its length, its count of nulls, its buffers, and its child or None.
_Parts: TypeAlias = tuple[int, int, list[Any], Any]


class PackedRows(Protocol):
    """They never change. capture/native/frames/ has the C++."""

    def counts(self) -> dict[str, int]:
        """Of each frame that has rows."""

    def arrays(self, frame: str, /) -> list[_Parts]:
        """The frame's columns, in new memory."""

    def viewer_columns(self, origin_ns: int, /) -> tuple[dict[str, Any], int, bytes]:
        """A packet's `frames`, the size of its body, and that deflated."""

    def __add__(self, later: Self, /) -> Self: ...


class PackedFrames(Mapping[str, pa.Table]):
    def __init__(
        self, rows: PackedRows, tidy: Callable[[str, list[pa.Table]], pa.Table] | None = None
    ) -> None:
        self.rows, self.counts, self._tidy = rows, rows.counts(), tidy
        self.unpacked: dict[str, pa.Table] = {}

    def __getitem__(self, name: str) -> pa.Table:
        if name not in self.unpacked:
            self.unpacked[name] = self.unpack(name)
        return self.unpacked[name]

    def __contains__(self, name: object) -> bool:
        return name in self.counts

    def __iter__(self) -> Iterator[str]:
        return iter(self.counts)

    def __len__(self) -> int:
        return len(self.counts)

    def unpack(self, name: str) -> pa.Table:
        """Into memory that nobody else has."""
        if name not in self.counts:
            raise KeyError(name)
        spec = FRAMES[name]
        arrays = list(map(_array, spec.columns.values(), self.rows.arrays(name)))
        table = pa.Table.from_arrays(arrays, schema=spec.arrow)
        return self._tidy(name, [table]) if self._tidy else table


def _array(kind: pa.DataType, parts: _Parts) -> pa.Array:
    length, nulls, buffers, child = parts
    buffers = [None if each is None else pa.py_buffer(each) for each in buffers]
    if child is None:
        return pa.Array.from_buffers(kind, length, buffers, nulls)
    items = _array(kind.value_type, child)
    if kind == LABEL:
        return pa.DictionaryArray.from_buffers(kind, length, buffers, items, nulls)
    return pa.Array.from_buffers(kind, length, buffers, nulls, children=[items])
