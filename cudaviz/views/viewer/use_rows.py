"""The operands as the viewer takes them, joined to their blocks and to their calls."""

import numpy as np
import pyarrow as pa

from cudaviz.analysis.memory.uses import Uses
from cudaviz.trace.arrays import rows_of_ids
from cudaviz.trace.columns import ints, is_label
from cudaviz.trace.schema import INT, MOMENT, SMALL, STACK, WORD, Column, FrameSpec

# `block` is a row of `blocks`, and `row` one of the frame that its kind names.
USES = FrameSpec(bounded=True, sent="columns").of(
    time_ns=MOMENT,
    kind=WORD,
    row=Column(INT, pattern="rising"),
    block=Column(INT, pattern="rising"),
    argument=SMALL,
    stack_id=STACK,
)
_FRAME_OF_KIND = dict(launch="launches", copy="copies", graph="graph_launches")


def use_rows(uses: Uses) -> pa.Table:
    operands, tables = uses.operands, uses.lifetimes.tables
    rows = np.full(operands.num_rows, -1)
    for kind, frame in _FRAME_OF_KIND.items():
        if (chosen := is_label(operands, "kind", kind)).any():
            calls = ints(tables.stored(frame), "correlation", -1)
            rows[chosen] = rows_of_ids(calls, ints(operands, "correlation", -1)[chosen])
    joined = dict(row=pa.array(rows, mask=rows < 0), block=pa.array(uses.block))
    columns = {name: joined[name] if name in joined else operands[name] for name in USES.columns}
    return pa.table(columns).filter(uses.block >= 0)
