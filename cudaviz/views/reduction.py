"""Fitting a trace of any length into a picture, for plotly's figures and the static one."""

from typing import Any

import numpy as np
import pandas as pd

from cudaviz.analysis.time.lookups import sums
from cudaviz.analysis.time.work import UNKNOWN
from cudaviz.trace.columns import Ints
from cudaviz.trace.intervals import extent
from cudaviz.trace.tables import Tables


class Axis:
    """The whole time of a trace."""

    def __init__(self, tables: Tables) -> None:
        self.start_ns, self.end_ns = extent(tables)
        self.span_ns = max(self.end_ns - self.start_ns, 1)

    def columns(self, times_ns: Any, count: int) -> Ints:
        """In which of `count` equal parts of the axis each time lies."""
        scaled = (np.asarray(times_ns, np.int64) - self.start_ns) * (count / self.span_ns)
        return np.asarray(np.clip(scaled, 0, count - 1), np.int64)


def stream_lanes(
    tables: Tables, streams: Ints, busy: Ints, most: int, failed: Any = ()
) -> tuple[Ints, list[str]]:
    """The lane of each of `streams`, and the labels. Quiet, healthy streams may share the last."""
    codes, ids = pd.factorize(streams, sort=True)
    ranked = np.lexsort((-sums(codes, busy, len(ids)), ~np.isin(ids, failed)))
    alone = np.sort(ranked if len(ids) <= most else ranked[: most - 1])
    lane_of = np.full(len(ids), len(alone))
    lane_of[alone] = np.arange(len(alone))
    labels = _labels(tables, ids[alone].tolist())
    if len(alone) < len(ids):
        labels.append(f"{len(ids) - len(alone):,} more streams")
    return lane_of[codes], labels


def _labels(tables: Tables, ids: list[int]) -> list[str]:
    described = {row["id"]: row for row in tables.stored("streams").to_pylist()}
    processes = {row["id"]: row["name"] for row in tables.stored("processes").to_pylist()}
    rows = [described.get(stream, {}) for stream in ids]
    labels = []
    for stream, row in zip(ids, rows, strict=True):
        unnamed = "unknown stream" if stream == UNKNOWN else f"stream {stream}"
        parts = [row.get("name") or ("default stream" if row.get("kind") == "legacy" else unnamed)]
        if row.get("device") is not None and len({other["device"] for other in rows if other}) > 1:
            parts.append(f"GPU {row['device']}")
        if row and len({other["process"] for other in rows if other}) > 1:
            parts.append(processes.get(row["process"]) or f"process {row['process']}")
        labels.append(", ".join(parts))
    return labels
