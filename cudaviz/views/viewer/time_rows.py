"""The account of time as the viewer takes it, in a number of rows that a browser can hold."""

import numpy as np
import pandas as pd
import pyarrow as pa

from cudaviz.analysis.time.account import TimeAccount
from cudaviz.trace.columns import labels_from
from cudaviz.trace.host_time import own_time
from cudaviz.trace.pieces import NONE, Pieces
from cudaviz.trace.schema import DURATION, END, INT, MOMENT, PARTS, SMALL, STACK, WORD, FrameSpec

TIME = FrameSpec(bounded=True, sent="columns").of(
    start_ns=MOMENT, end_ns=END, part=WORD, stack_id=STACK, duration_ns=DURATION, host_ns=DURATION
)
# With more pieces than this, those of one part and stack are joined in each slice of the trace.
_MOST_PIECES, _SLICES, _STEPS_A_SLICE = 20_000, 1000, 64


def time_rows(account: TimeAccount) -> pa.Table:
    """A row has either a `duration_ns` of the account, or a `host_ns` of one thread."""
    parts = [_rows(account.pieces, "duration_ns", account.kept)]
    earlier = [account.dropped_totals]
    if account.is_sampled:
        parts.append(_rows(own_time(account.threads), "host_ns", account.kept))
        earlier.append(account.dropped_host_totals)
    parts += [each.assign(start_ns=account.span[0], end_ns=account.kept[0]) for each in earlier]
    rows = pd.concat(part.reindex(columns=list(TIME.columns), fill_value=0) for part in parts)
    rows = rows.sort_values("start_ns", kind="stable")
    stacks = rows["stack_id"].to_numpy()
    return pa.table(
        {name: pa.array(rows[name].to_numpy(), INT) for name in TIME.columns}
        | dict(
            part=labels_from(rows["part"].to_numpy(), PARTS),
            stack_id=pa.array(stacks, SMALL, mask=stacks == NONE),
        )
    )


def _rows(pieces: Pieces, figure: str, span: tuple[int, int]) -> pd.DataFrame:
    columns = dict(
        start_ns=pieces.start, end_ns=pieces.end, part=pieces.part, stack_id=pieces.stack
    )
    rows = pd.DataFrame(columns | {figure: pieces.length}, copy=False)
    if len(rows) <= _MOST_PIECES:
        return rows
    slice_ns = (span[1] - span[0]) // _SLICES + 1
    # A piece that is longer than a slice keeps its own row.
    slices = np.where(pieces.length < slice_ns, pieces.start // slice_ns, -np.arange(len(rows)) - 1)
    totals = {"start_ns": "min", "end_ns": "max", figure: "sum"}
    groups = rows.groupby([slices, "part", "stack_id"], sort=False)
    joined = groups.agg(totals).reset_index(["part", "stack_id"])
    # The exact ends of such a row say little, and would be a quarter of a report.
    step = 1 << (slice_ns // _STEPS_A_SLICE).bit_length()
    is_short = joined.index >= 0
    starts, ends = joined["start_ns"].to_numpy(), joined["end_ns"].to_numpy()
    return joined.assign(
        start_ns=starts - (starts - span[0]) % step * is_short,
        end_ns=np.minimum(ends + (span[0] - ends) % step * is_short, span[1]),
    )
