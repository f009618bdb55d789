"""Which blocks lie in which segment at one moment, and the gaps between them."""

from typing import Any

import numpy as np
import pandas as pd

from cudaviz.analysis.memory.lifetimes import Lifetimes, owners
from cudaviz.trace.columns import Mask
from cudaviz.trace.stacks import place
from cudaviz.trace.tables import Tables


def split_segments(blocks: Lifetimes, segments: Lifetimes, row: int) -> pd.DataFrame:
    """The segments that hold both blocks and free bytes once `row` allocator rows have happened.

    Beside a segment's own columns: `used_bytes`, `free_bytes`, `largest_gap`, `blocks`, and with
    the prefix `pin_` the columns of its newest block. Most free bytes first.
    """
    live = blocks.live_before(row) & blocks.in_pools(blocks.pools.splitting)
    inside = blocks.frame(live & blocks.has_address())
    whole = segments.frame(_mappable(segments, row, blocks, live))
    pairs = _locate(inside, whole)

    end = pairs["addr"] + pairs["bytes"]
    previous_end = end.groupby(pairs["segment"]).shift().fillna(pairs["segment_addr"])
    grouped = pairs.assign(gap=pairs["addr"] - previous_end, end=end).groupby("segment")
    found = whole.join(
        grouped.agg(
            used_bytes=("bytes", "sum"),
            blocks=("bytes", "size"),
            gap=("gap", "max"),
            end=("end", "max"),
        ),
        how="inner",
    )
    newest = pairs.sort_values("allocated_row", na_position="first").drop_duplicates(
        "segment", keep="last"
    )
    found = found.join(newest.set_index("segment")[inside.columns].add_prefix("pin_"))
    found["free_bytes"] = found["bytes"] - found["used_bytes"]
    found["largest_gap"] = np.maximum(found["gap"], found["addr"] + found["bytes"] - found["end"])
    found = found[found["free_bytes"] > 0].drop(columns=["gap", "end"])
    return found.sort_values("free_bytes", ascending=False, ignore_index=True)


def origin(tables: Tables, segment: "pd.Series[Any]", prefix: str = "") -> str:
    """Where a split segment, or with the prefix `pin_` its newest block, is from."""
    if pd.isna(segment[f"{prefix}file"]) and segment[f"{prefix}older"]:
        return "before the recording"
    return place(tables, segment[f"{prefix}file"], segment[f"{prefix}line"])


def _mappable(segments: Lifetimes, row: int, blocks: Lifetimes, live: Mask) -> Mask:
    """A gap may be no gap where some of an allocator's blocks are known only as a total."""
    chosen = segments.live_before(row) & segments.in_pools(blocks.pools.splitting)
    chosen &= segments.has_address() & ~segments.is_expandable()
    if (totals := live & ~blocks.has_address()).any():
        owner = owners(segments.rows)
        chosen &= ~np.isin(owner[segments.columns.source], owner[blocks.columns.source[totals]])
    return chosen


def _locate(blocks: pd.DataFrame, segments: pd.DataFrame) -> pd.DataFrame:
    """The blocks that lie in a segment, by address, with its index as `segment`."""

    def keyed(frame: pd.DataFrame) -> pd.DataFrame:
        keys = frame[["process", "device"]].fillna(-1).astype("int64").add_prefix("key_")
        return frame.join(keys).assign(at=frame["addr"].astype("int64")).sort_values("at")

    spans = keyed(segments)
    spans = spans[["at", "key_process", "key_device"]].assign(
        segment=spans.index.astype("Int64"),
        segment_addr=spans["addr"],
        segment_end=spans["addr"] + spans["bytes"],
    )
    pairs = pd.merge_asof(keyed(blocks), spans, on="at", by=["key_process", "key_device"])
    return pairs[(pairs["addr"] < pairs["segment_end"]).fillna(False)].astype({"segment": "int64"})
