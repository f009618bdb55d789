"""Where the time went, for a terminal."""

import pandas as pd

from cudaviz._util.units import format_count, format_duration, format_share
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.kernel_names import kernel_names
from cudaviz.analysis.time.headline import programs_time
from cudaviz.trace.stacks import place, source_lines
from cudaviz.views import kernel_lines
from cudaviz.views.text.layout import paragraph, table

_MARKS = dict(
    kernel="#", copy="=", host=".", launch="-", compile="c", allocate="a", start_up="s", unknown="?"
)
_BAR_WIDTH = 56
_MOST_ROWS = 5
# A line or a part with less of the time than this is left out.
_LEAST_SHARE = 0.01


def account_text(analysis: Analysis) -> str:
    """One sentence and one bar."""
    if analysis.headline is None:
        return ""
    parts = pd.Series(analysis.headline.running)
    shares = parts / parts.sum()
    widths = (
        (shares.cumsum() * _BAR_WIDTH).round().diff().fillna(round(shares.iloc[0] * _BAR_WIDTH))
    )
    bar = "".join(_MARKS[str(part)] * int(width) for part, width in widths.items())
    legend = ", ".join(
        f"{_MARKS[str(part)]} {str(part).replace('_', ' ')} {format_share(share)}"
        for part, share in shares[shares >= _LEAST_SHARE].items()
    )
    return "\n".join((paragraph(analysis.headline.sentence), f"  [{bar}]", paragraph(legend, 2)))


def costliest_lines(analysis: Analysis) -> str:
    rows, *_ = programs_time(analysis.account, analysis.libraries)
    total_ns, rows = rows["duration_ns"].sum(), rows.dropna()
    if rows.empty:
        return ""
    # The rows are in order, so a line's first has its largest part.
    lines = rows.groupby(["file", "line"], observed=True, as_index=False).agg(
        ns=("duration_ns", "sum"), part=("part", "first")
    )
    lines = lines.assign(share=lines["ns"] / total_ns).nlargest(_MOST_ROWS, "ns")
    texts = source_lines(analysis)
    cells = [
        (
            format_duration(row["ns"]),
            format_share(row["share"]),
            row["part"].replace("_", " "),
            place(analysis, row["file"], row["line"]),
            texts.get((row["file"], row["line"]), ""),
        )
        for row in lines[lines["share"] >= _LEAST_SHARE].to_dict("records")
    ]
    return f"Costliest lines\n{table(cells, '>><<<')}" if cells else ""


def costliest_kernels(analysis: Analysis) -> str:
    kernels = analysis.by_kernel.dropna(subset="gpu_ns").head(_MOST_ROWS)
    cells = [
        (
            format_duration(row["gpu_ns"]),
            format_count(row["launches"], "launch", "launches"),
            "" if pd.isna(row["file"]) else place(analysis, row["file"], row["line"]),
            kernel_names(analysis)(row["kernel"]),
        )
        for row in kernels.to_dict("records")
    ]
    return f"Costliest kernels\n{table(cells, '>><<')}" if cells else ""


def costliest_kernel_lines(analysis: Analysis) -> str:
    cells = []
    for line in kernel_lines.costliest(analysis):
        cells.append((line.time, line.share, f"of {line.kernel}, {line.where}: {line.stall}"))
        cells += [("", "", f"| {line.source}")] if line.source else []
    return f"{kernel_lines.TITLE}\n{table(cells, '>><')}" if cells else ""
