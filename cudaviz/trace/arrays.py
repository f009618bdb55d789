"""What a block holds, and when it was last used."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.columns import Ints, ints, is_label, label_codes, with_columns
from cudaviz.trace.schema import EXPOSURES, INTS

# Work whose blocks are all smaller has no rows in `operands`, so their uses are unknown.
SMALLEST_OPERAND = 64 * 2**10
WORKSPACE = "workspace"


def shapes_of(rows: pa.Table) -> pa.Array:
    """The `shape` of allocator rows, which is a text such as "(512, 64)", as lists."""
    codes, texts = label_codes(rows, "shape")
    return pa.array(map(lengths_in, texts), INTS).take(pa.array(codes, mask=codes < 0))


def lengths_in(shape: str) -> list[int]:
    return [int(length) for length in re.findall(r"\d{1,18}", shape)]


def contents(block: Any) -> str | None:
    """As "(512, 64) float32" or "workspace", for a row of `live_blocks()` or `holders()`."""
    if pd.notna(block.dtype):
        return f"{block.shape} {block.dtype}"
    return WORKSPACE if pd.notna(block.workspace) and block.workspace else None


def rows_of_ids(ids: Ints, wanted: Ints) -> Ints:
    """Where each of the ids `wanted` is among `ids`, or -1. An id of -1 is none."""
    found = pc.index_in(pa.array(wanted), pa.array(ids, mask=ids < 0))
    return np.asarray(found.fill_null(-1), np.int64)


def last_rows(groups: Ints, count: int) -> Ints:
    """For each of `count` groups, its last position in `groups`, or -1."""
    last = np.full(count + 1, -1)
    np.maximum.at(last, groups, np.arange(len(groups)))
    return last[:-1]


def with_last_uses(baseline: pa.Table, operands: pa.Table) -> pa.Table:
    """`baseline`, with what these earlier operands tell of its blocks."""
    if not (baseline.num_rows and operands.num_rows):
        return baseline
    blocks = rows_of_ids(ints(baseline, "block", -1), ints(operands, "block", -1))
    last = last_rows(blocks, baseline.num_rows)
    uses = operands.select(["time_ns", "stack_id"]).take(pa.array(last, mask=last < 0))
    is_exposed = np.isin(np.arange(len(last)), blocks[is_label(operands, "kind", *EXPOSURES)])
    return with_columns(
        baseline,
        last_used_ns=pc.coalesce(uses["time_ns"], baseline["last_used_ns"]),
        last_used_stack_id=pc.if_else(last < 0, baseline["last_used_stack_id"], uses["stack_id"]),
        exposed=pc.if_else(is_exposed, True, baseline["exposed"]),
    )
