"""Tells the native recorder the schema, and takes its rows as tables."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudaviz.capture import _native
from cudaviz.trace.columns import Row
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.packed import PackedFrames
from cudaviz.trace.schema import FLAG, FRAMES, INT, INTS, LABEL, SMALL, TEXT, Column, FrameSpec
from cudaviz.trace.tables import Tables

# The structs of native/core/records.h.
Records: TypeAlias = NDArray[np.void]

# In the order of ColumnType.
_TYPES = (INT, SMALL, FLAG, TEXT, LABEL, INTS)


def tables_of(rows: _native.Rows, info: TraceInfo | None = None) -> Tables:
    return Tables(PackedFrames(rows), info)


def launch_rows(decoder: _native.Decoder, kernels: Records) -> list[Row]:
    rows: list[Row] = tables_of(decoder.launches(kernels)).stored("launches").to_pylist()
    return rows


def _sending(frame: FrameSpec, column: Column) -> int:
    """Its place in the C++'s Sending."""
    if frame.sent != "columns" or not column.sent:
        return 0
    return 3 if column.role == "moment" else 2 if column.pattern == "rising" else 1


_native.describe_frames(
    [
        (
            name,
            [(n, _TYPES.index(c.type), _sending(spec, c), c.labels) for n, c in spec.facts.items()],
            spec.times,
            spec.key,
            spec.bounded,
            spec.arrow.with_metadata({"frame": name}).serialize().to_pybytes(),
        )
        for name, spec in FRAMES.items()
    ]
)
