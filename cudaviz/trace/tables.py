"""The immutable record of tables that every layer passes on."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.columns import Rows, conform, reordered, to_pandas, value_codes, with_columns
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.packed import PackedFrames
from cudaviz.trace.schema import FRAMES


class Tables:
    """Every frame of a trace, held as Arrow and turned into pandas when first asked for.

    `tables["launches"]` is shared between callers: never change it in place.
    """

    def __init__(self, frames: Mapping[str, Rows] | None = None, info: TraceInfo | None = None):
        self.info = info or TraceInfo()
        self._stored = frames if isinstance(frames, PackedFrames) else _conformed(frames or {})
        self._located: dict[str, pa.Table] = {}
        self._frames: dict[str, pd.DataFrame] = {}
        # What `stacks.place` has called each file, as finding that out scans every stack.
        self.file_names: dict[str, str] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._frames:
            self._frames[name] = self._to_pandas(name)
        return self._frames[name]

    def __reduce__(self) -> tuple[type["Tables"], tuple[dict[str, pa.Table], TraceInfo]]:
        return Tables, (dict(self._stored), self.info)

    @property
    def filled(self) -> Mapping[str, pa.Table]:
        """The frames that have rows, as they were given."""
        return self._stored

    @property
    def packed(self) -> PackedFrames | None:
        """The frames as the recorder packed them, if they come straight from it."""
        return self._stored if isinstance(self._stored, PackedFrames) else None

    @property
    def row_count(self) -> int:
        """Of all frames. Packed rows count even if later ones replace them."""
        if self.packed is not None:
            return sum(self.packed.counts.values())
        return sum(table.num_rows for table in self._stored.values())

    def stored(self, name: str) -> pa.Table:
        """One frame as it was given: the cheapest view, but `file` and `line` may be blank."""
        return self._stored.get(name, FRAMES[name].empty)

    def arrow(self, name: str) -> pa.Table:
        """One frame, with `file` and `line` filled in from the stacks."""
        if name not in self._located:
            self._located[name] = _locate(self.stored(name), self.stored("stacks"))
        return self._located[name]

    def replace(self, info: TraceInfo | None = None, **frames: Rows) -> "Tables":
        return Tables({**self._stored, **frames} if frames else self._stored, info or self.info)

    def extended(self, frames: Mapping[str, Rows]) -> "Tables":
        """With more rows after those that it has."""
        added = Tables({name: rows for name, rows in frames.items() if len(rows)})
        joined = {
            name: join_rows(name, [self.stored(name), rows]) for name, rows in added.filled.items()
        }
        return self.replace(**joined) if joined else self

    def _to_pandas(self, name: str) -> pd.DataFrame:
        if self.packed and name in self.packed and name not in self.packed.unpacked:
            # New memory is most of the cost, so pandas takes the only copy.
            unshared = _locate(self.packed.unpack(name), self.stored("stacks"))
            return to_pandas(unshared, takes_memory=True)
        return to_pandas(self.arrow(name))


def _conformed(frames: Mapping[str, Rows]) -> Mapping[str, pa.Table]:
    conformed = {name: conform(name, rows) for name, rows in frames.items()}
    return {name: table for name, table in conformed.items() if table.num_rows}


def concat(parts: Iterable[Tables], info: TraceInfo) -> Tables:
    """Consecutive batches of one recording as a whole."""
    filled = [part for part in parts if part.filled]
    packed = [part.packed.rows for part in filled if part.packed]
    if packed and len(packed) == len(filled):
        return Tables(PackedFrames(sum(packed[1:], packed[0]), join_rows), info)
    pieces: dict[str, list[pa.Table]] = {}
    for part in filled:
        for name, table in part.filled.items():
            pieces.setdefault(name, []).append(table)
    return Tables({name: join_rows(name, tables) for name, tables in pieces.items()}, info)


def join_rows(name: str, pieces: list[pa.Table]) -> pa.Table:
    """Appended pieces of one frame, with replaced rows gone and GPU work in launch order."""
    spec = FRAMES[name]
    table = pa.concat_tables(pieces)
    if spec.key:
        # On plain numbers: making a pandas frame costs milliseconds, however few its rows.
        codes = np.array([value_codes(table[column]) for column in spec.key])
        keys = np.ravel_multi_index(tuple(codes + 1), codes.max(axis=1, initial=0) + 2)
        replaced = pd.Index(keys).duplicated(keep="last") & (codes >= 0).all(axis=0)
        if replaced.any():
            table = table.filter(~replaced)
    # Rows of these arrive when they end. The order of any other frame carries meaning.
    if len(spec.times) > 1:
        begins = pc.coalesce(*(table[column] for column in spec.times))
        if begins.null_count or pc.any(pc.less(begins[1:], begins[:-1])).as_py():
            return reordered(table, np.asarray(pc.sort_indices(begins.combine_chunks())))
    return table.combine_chunks()


def _locate(events: pa.Table, stacks: pa.Table) -> pa.Table:
    if "stack_id" not in events.column_names or not (events.num_rows and stacks.num_rows):
        return events
    blank = pc.and_(events["file"].is_null(), events["stack_id"].is_valid())
    if not pc.any(blank).as_py():
        return events
    ids, places = stacks["id"].combine_chunks(), stacks.select(["file", "line"])
    # A recorder's ids count up from 1, which spares a search for each event.
    is_dense = np.array_equal(ids, np.arange(1, len(ids) + 1))
    least, most = pc.min_max(events["stack_id"]).as_py().values()
    if is_dense and least >= 1 and most <= len(ids):
        own = pc.subtract(events["stack_id"], pa.scalar(1, ids.type))
    else:
        own = pc.index_in(events["stack_id"], ids)
    places = places.combine_chunks().take(pc.index_in(stacks["site"], ids))
    if events["file"].null_count < events.num_rows:
        # A row that has a place keeps it, as in traces of different sources that were merged.
        places = pa.concat_tables([places, events.select(["file", "line"])])
        own = pc.if_else(blank, own, np.arange(stacks.num_rows, places.num_rows))
    places = places.combine_chunks().take(own)
    return with_columns(events, file=places["file"], line=places["line"])
