"""Giving the ids of several recordings numbers that cannot collide."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.columns import ints, known, with_columns
from cudaviz.trace.schema import FRAMES, IdKind
from cudaviz.trace.tables import Tables


class Renumbering:
    """Rewrites whole traces, or recordings batch by batch, so that they can be concatenated."""

    def __init__(self) -> None:
        # Where each run of ids went. The same id from the same source always gets the same number.
        self._runs: defaultdict[IdKind, dict[tuple[Hashable, int], int]] = defaultdict(dict)

    def apply(self, source: Hashable, tables: Tables, offset_ns: int = 0) -> Tables:
        """`tables` with ids of its own, and with `offset_ns` added to its times."""
        # Processes go first, so that they are numbered in the order of their rows.
        names = sorted(tables.filled, key=lambda name: name != "processes")
        frames = {name: self._frame(source, name, tables.stored(name), offset_ns) for name in names}
        info = tables.info
        start_ns, end_ns, until_ns = (
            None if at_ns is None else at_ns + offset_ns
            for at_ns in (info.start_ns, info.end_ns, info.dropped.until_ns)
        )
        dropped = msgspec.structs.replace(info.dropped, until_ns=until_ns)
        return Tables(frames, info.replace(start_ns=start_ns, end_ns=end_ns, dropped=dropped))

    def _frame(self, source: Hashable, name: str, table: pa.Table, offset_ns: int) -> pa.Table:
        if name in ("streams", "contexts"):
            table = _named_by_old_id(name, table)
        if "graph" in table.column_names and pc.min(table["graph"]).as_py() == 0:
            in_graph = pc.not_equal(table["graph"], 0)
            table = with_columns(table, graph=pc.if_else(in_graph, table["graph"], None))
        changed = {}
        for column, facts in FRAMES[name].facts.items():
            if table[column].null_count == table.num_rows:
                continue
            if isinstance(role := facts.role, IdKind):
                changed[column] = self._ids(source, role, table, column)
            elif offset_ns and role == "moment":
                changed[column] = pc.add(table[column], offset_ns)
        return with_columns(table, **changed)

    def _ids(self, source: Hashable, kind: IdKind, table: pa.Table, column: str) -> pa.Array:
        valid, moves = known(table, column), self._runs[kind]
        runs, positions = np.divmod(ints(table, column)[valid], kind.run_length)
        codes, distinct = pd.factorize(runs, sort=True)
        moved = [moves.setdefault((source, run), len(moves)) for run in distinct.tolist()]
        ids = np.zeros(len(valid), np.int64)
        ids[valid] = (np.array(moved, int)[codes] + kind.first_run) * kind.run_length + positions
        return pa.array(ids, mask=~valid)


def _named_by_old_id(frame: str, table: pa.Table) -> pa.Table:
    """A lane keeps the label that it had in its own trace."""
    rows: list[dict[str, Any]] = table.to_pylist()
    for row in rows:
        if row.get("kind") not in ("legacy", "per_thread") and not row.get("primary"):
            row["name"] = row["name"] or f"{frame.removesuffix('s')} {row['id']}"
    return pa.Table.from_pylist(rows, table.schema)
