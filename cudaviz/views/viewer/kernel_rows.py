"""How kernels use the GPU, and their sampled lines, as the viewer takes them."""

from collections import defaultdict
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.kernels.cards import has_limits

_Row: TypeAlias = dict[str, Any]

_FIGURES = (
    "occupancy",
    "occupancy_limit",
    "multiprocessors_used",
    "local_bytes",
    "bytes_per_s",
    "bandwidth_share",
)
# With fewer, chance alone can move a line's share by a tenth of its kernel.
_FEWEST_SAMPLES = 100


def kernel_figures(analysis: Analysis) -> list[_Row]:
    """A row for each kernel of which any is known, without those that are not."""
    # Adding up a long trace by kernel is worth its time only if there is something to show.
    counts = {card["multiprocessors"] for card in filter(has_limits, analysis.info.devices)}
    if not counts:
        return []
    card = dict(multiprocessors=counts.pop()) if len(counts) == 1 else {}
    kernels = analysis.by_kernel.dropna(subset="kernel").dropna(subset=_FIGURES, how="all")
    return [
        {name: value for name, value in (row | card).items() if value is not None}
        for row in _rows(kernels[["kernel", *_FIGURES]])
    ]


def listings(analysis: Analysis) -> list[_Row]:
    """Each sampled kernel, the costliest first."""
    if not analysis.stored("kernel_samples").num_rows:
        return []
    sampled, texts = (
        _by_listing(rows) for rows in (analysis.by_kernel_line, analysis.kernel_listings)
    )
    found = [_listing(rows, texts[key]) for key, rows in sampled.items()]
    return sorted(found, key=lambda each: (-(each["gpu_ns"] or 0), -each["samples"]))


def _listing(sampled: list[_Row], text: list[_Row]) -> _Row:
    lines = {(row["part"], row["line_number"]): _line(row) for row in text}
    for row in sampled:
        place = row["part"], row["line_number"]
        # The listing's text keeps its indentation.
        lines[place] = _line(row) | dict(source=lines.get(place, row)["source"])
    elsewhere, parts = None, defaultdict(list)
    for (part, number), line in lines.items():
        if number is None:
            elsewhere = line
        # In a report without source, only a line with samples says anything.
        elif line["source"] is not None or line["share"]:
            parts[part or "code"].append(line)
    times = [row["gpu_ns"] for row in sampled]
    samples = sum(row["samples"] for row in sampled)
    return dict(
        kernel=sampled[0]["kernel"] or "unnamed",
        gpu_ns=None if None in times else sum(times),
        samples=samples,
        is_rough=samples < _FEWEST_SAMPLES,
        parts=[
            dict(name=name, lines=sorted(own, key=lambda line: line["number"]))
            for name, own in parts.items()
        ],
        elsewhere=elsewhere,
    )


def _line(row: _Row) -> _Row:
    return dict(
        number=row["line_number"],
        source=row["source"],
        share=row.get("share") or 0,
        stall=row.get("stall"),
    )


def _by_listing(frame: pd.DataFrame) -> dict[object, list[_Row]]:
    groups: dict[object, list[_Row]] = defaultdict(list)
    for row in _rows(frame):
        groups[row["kernel"], row["listing"]].append(row)
    return groups


def _rows(frame: pd.DataFrame) -> list[_Row]:
    rows: list[_Row] = pa.Table.from_pandas(frame, preserve_index=False).to_pylist()
    return rows
