"""The costliest lines inside kernels in words, whether as text or as a page."""

from typing import Any, NamedTuple

import pandas as pd

from cudaviz._util.units import format_duration, format_share
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.kernel_names import kernel_names

TITLE = "Costliest kernel lines"
_MOST_LINES = 5
# Of its kernel.
_LEAST_SHARE = 0.01


class KernelLine(NamedTuple):
    kernel: str
    time: str
    share: str
    where: str
    stall: str
    source: str


def costliest(analysis: Analysis) -> list[KernelLine]:
    """Of the kernels with lines of the user's. All of a kernel's generated code is one line."""
    if not analysis.stored("kernel_samples").num_rows:
        return []
    rows, names = analysis.by_kernel_line, kernel_names(analysis)
    has_lines = rows["listing"].isin(rows.dropna(subset="line_number")["listing"])
    chosen = rows[has_lines & (rows["share"] >= _LEAST_SHARE)].head(_MOST_LINES)
    return [
        KernelLine(
            names(row["kernel"]),
            "" if pd.isna(row["gpu_ns"]) else format_duration(row["gpu_ns"]),
            format_share(row["share"]),
            _where(row["part"], row["line_number"]),
            row["stall"],
            "" if pd.isna(row["source"]) else row["source"],
        )
        for row in chosen.to_dict("records")
    ]


def _where(part: Any, number: Any) -> str:
    if pd.isna(number):
        return "generated code"
    return f"line {number}" if pd.isna(part) or part == "code" else f"line {number} of its {part}"
