"""Columns as bytes for the browser. labextension/viewer/data/column-codec.ts reads them."""

import struct
import zlib
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from cudaviz.trace.columns import Ints, ints, known, label_codes
from cudaviz.trace.schema import INT, LABEL, TEXT, Column, FrameSpec

# Beyond this many distinct values, a list of them costs more than it saves.
_MOST_DISTINCT = 1 << 14
# zlib gives up the GIL, which would take 5 ms to get back from a busy cell.
_HEADER_WORTH_DEFLATING = 1 << 14


def packet(header: dict[str, Any], origin_ns: int, body_size: int, deflated_body: bytes) -> bytes:
    """The header's size, its size as sent, and the body's size. Then those two."""
    text = msgspec.json.encode({**header, "origin_ns": str(origin_ns)})
    sent = zlib.compress(text, 1) if len(text) > _HEADER_WORTH_DEFLATING else text
    return struct.pack("<III", len(text), len(sent), body_size) + sent + deflated_body


class ColumnEncoder:
    """Builds one packet. Times in it count from `origin_ns`, so that a double holds them."""

    def __init__(self, origin_ns: int) -> None:
        self._origin_ns = origin_ns
        self._parts: list[Any] = []
        self._size = 0

    def plain(self, table: pa.Table, spec: FrameSpec) -> dict[str, Any]:
        """Arrow's own buffers, untouched.

        No column gives up the GIL, which would take 5 ms to get back from a busy cell.
        """
        return self._frame(table, spec, self._plain_column)

    def packed(self, table: pa.Table, spec: FrameSpec) -> dict[str, Any]:
        """Small differences, split into planes of bytes, which deflate well."""
        return self._frame(table, spec, self._packed_column)

    def finish(self, header: dict[str, Any]) -> bytes:
        # Arrow joins them without the GIL, which a thread that launches kernels is waiting for.
        parts = map(pa.py_buffer, [b"", *self._parts])
        arrays = [pa.Array.from_buffers(pa.uint8(), part.size, [None, part]) for part in parts]
        body = zlib.compress(pa.concat_arrays(arrays).buffers()[1], 1)
        return packet(header, self._origin_ns, self._size, body)

    def _frame(self, table: pa.Table, spec: FrameSpec, describe: Any) -> dict[str, Any]:
        columns = {}
        for name, facts in spec.facts.items():
            if facts.sent and table[name].null_count < table.num_rows:
                is_text = facts.type == TEXT
                source = pa.table({name: table[name].dictionary_encode()}) if is_text else table
                columns[name] = describe(source, name, facts)
        return {"length": table.num_rows, "columns": columns}

    def _add(self, buffer: Any) -> int:
        """Append bytes to the body, aligned for any typed array. Returns where they start."""
        start, size = self._size, memoryview(buffer).nbytes
        self._parts += [buffer, bytes(-size % 8)]
        self._size += size + -size % 8
        return start

    def _plain_column(self, table: pa.Table, name: str, facts: Column) -> dict[str, Any]:
        column = table[name]
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        validity, values = array.buffers()[:2]
        bits = array.type.bit_width
        # A slice shares its parent's buffers. Cut them at a whole byte of the validity bitmap.
        first, skip = divmod(array.offset, 8)
        stop = array.offset + len(array)
        described = {
            "codec": "plain",
            "bits": bits,
            "skip": skip,
            "time": facts.role == "moment",
            "at": self._add(memoryview(values)[first * bits : -(-stop * bits // 8)]),
        }
        if array.null_count:
            described["valid"] = self._add(memoryview(validity)[first : -(-stop // 8)])
        if array.type == LABEL:
            described["labels"] = array.dictionary.to_pylist()
        return described

    def _packed_column(self, table: pa.Table, name: str, facts: Column) -> dict[str, Any]:
        described: dict[str, Any] = {"codec": "packed"}
        column = table[name]
        if column.type == LABEL:
            codes, described["labels"] = label_codes(table, name)
            return described | {"bound": len(described["labels"])} | self._planes(codes)

        values = np.asarray(column.cast(INT).fill_null(0))
        if column.null_count:
            valid = known(table, name)
            described["valid"] = self._add(np.packbits(valid, bitorder="little"))
            # Repeat a neighbour in place of each null, to keep the differences small.
            values = values[np.maximum.accumulate(np.where(valid, np.arange(len(valid)), 0))]
            values[: valid.argmax()] = values[valid.argmax()]
        # No value is further from zero, so the browser can choose a narrow array.
        described["bound"] = max(int(values.max()), -int(values.min()))
        near = facts.near
        if near and not table[near].null_count:
            return described | {"near": near} | self._planes(values - ints(table, near))
        if facts.pattern == "rising":
            first = int(values[0]) - (self._origin_ns if facts.role == "moment" else 0)
            return described | {"first": first} | self._planes(np.diff(values, prepend=values[0]))
        if facts.pattern == "repeating":
            encoded = pa.array(values).dictionary_encode()
            if len(encoded.dictionary) <= _MOST_DISTINCT:
                described["values"] = encoded.dictionary.to_pylist()
                values = np.asarray(encoded.indices, dtype=np.int64)
        return described | self._planes(values)

    def _planes(self, values: Ints) -> dict[str, int]:
        least = int(values.min())
        planes = -(-(int(values.max()) - least).bit_length() // 8)
        octets = (values - least).astype("<i8", copy=False).view(np.uint8).reshape(-1, 8)
        return {"least": least, "planes": planes, "at": self._add(octets[:, :planes].T.tobytes())}
