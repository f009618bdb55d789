"""A trace's figures, findings and budgets as text, and as JSON for machines."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from cudaviz._util.units import format_bytes, format_count, format_duration, format_share
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.budgets import Verdict, blocks_by_line
from cudaviz.analysis.coverage import examined, no_findings
from cudaviz.analysis.findings import findings
from cudaviz.analysis.gpu_figures import sentence_start
from cudaviz.trace import caveats
from cudaviz.trace.stacks import place, source_lines
from cudaviz.views.text.layout import paragraph, table
from cudaviz.views.text.time import (
    account_text,
    costliest_kernel_lines,
    costliest_kernels,
    costliest_lines,
)

_MOST_CULPRITS = 5
_MOST_PEAK_LINES = 3
_STATUS_WORDS = {"kept": "kept", "exceeded": "EXCEEDED", "unmeasured": "NOT MEASURED"}

_Figures = dict[str, Any]
_ROWS: tuple[tuple[str, tuple[tuple[str, Callable[[int], str]], ...]], ...] = (
    ("Duration", (("duration_ns", format_duration),)),
    (
        "GPU memory",
        (
            ("peak_used_bytes", lambda size: f"peak {format_bytes(size)} used"),
            ("peak_reserved_bytes", lambda size: f"{format_bytes(size)} reserved"),
            ("final_used_bytes", lambda size: f"{format_bytes(size)} used at the end"),
        ),
    ),
    (
        "Not followed",
        (
            ("peak_unfollowed_bytes", lambda size: f"peak {format_bytes(size)} on the GPU"),
            ("final_unfollowed_bytes", lambda size: f"{format_bytes(size)} at the end"),
        ),
    ),
    (
        "{host} memory",
        (
            ("peak_host_bytes", lambda size: f"peak {format_bytes(size)}"),
            ("final_host_bytes", lambda size: f"{format_bytes(size)} at the end"),
        ),
    ),
    (
        "GPU work",
        (
            ("busy_ns", lambda busy: f"busy {format_duration(busy)}"),
            ("busy_share", lambda share: f"{format_share(share)} of the time"),
            ("launches", lambda count: format_count(count, "launch", "launches")),
            ("copies", lambda count: format_count(count, "copy", "copies")),
            ("copy_bytes", lambda size: f"{format_bytes(size)} copied"),
            ("syncs", lambda count: format_count(count, "sync")),
        ),
    ),
)


def summary_text(analysis: Analysis, most_findings: int | None = None) -> str:
    """The key figures, what the trace lacks, and the findings, worst first."""
    # First, as a rule that fails adds to the notes.
    found = _findings(analysis, most_findings)
    sections = (
        account_text(analysis),
        paragraph(explained.sentence) if (explained := analysis.peak.explanation) else "",
        _figures(analysis.summary(), analysis),
        notes_text(caveats.sentences(analysis.info)),
        costliest_lines(analysis),
        costliest_kernels(analysis),
        costliest_kernel_lines(analysis),
        _peak(analysis),
        found,
    )
    return "\n\n".join(filter(None, sections))


def summary_json(analysis: Analysis, verdicts: Sequence[Verdict]) -> str:
    """The keys of `Trace.summary()`, with the account, the findings and the budgets beside them."""
    rows = records(findings(analysis))
    budgets = [asdict(verdict) for verdict in verdicts]
    account = records(analysis.account.frame())
    added: dict[str, Any] = dict(
        time_account=account, findings=rows, examined=examined(analysis), budgets=budgets
    )
    added["peak"] = analysis.peak.explanation and analysis.peak.explanation._asdict()
    added["gpus"] = [gpu._asdict() for gpu in analysis.gpu_figures]
    return json.dumps(analysis.summary() | added, indent=2)


def records(frame: pd.DataFrame) -> list[dict[Any, Any]]:
    """Rows that JSON can hold."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def verdicts_text(analysis: Analysis, verdicts: Sequence[Verdict]) -> str:
    """Each budget's outcome, and under one that is exceeded the lines at fault."""
    lines = []
    for verdict in verdicts:
        outcome = f"{verdict.budget} {_STATUS_WORDS[verdict.status]}, {verdict.message}"
        lines.append(paragraph(outcome, hanging=4))
        for culprit in verdict.culprits[:_MOST_CULPRITS]:
            where = place(analysis, culprit.file, culprit.line)
            lines.append(paragraph(f"{where}: {culprit.cost}", 2, hanging=4))
            lines += _source(analysis, culprit.file, culprit.line)
        if (more := len(verdict.culprits) - _MOST_CULPRITS) > 0:
            lines.append(f"  and {more:,} more")
    return "\n".join(lines)


def notes_text(sentences: Sequence[str]) -> str:
    return "\n".join(paragraph(f"Note: {sentence}", 2, hanging=6) for sentence in sentences)


def _figures(figures: _Figures, analysis: Analysis) -> str:
    if analysis.info.source == "numpy":
        figures = {name: figure or None for name, figure in figures.items()}
    if not analysis.unfollowed.matters:
        figures = {name: None if "unfollowed" in name else figures[name] for name in figures}
    if gpus := analysis.gpu_figures:
        # Each GPU has its own row.
        figures = {
            n: None if re.search("used|reserved|unfollowed", n) else figures[n] for n in figures
        }
    rows = [
        (label.format(host=analysis.pools.host_libraries), ", ".join(said))
        for label, parts in _ROWS
        if (said := [say(figures[name]) for name, say in parts if figures[name] is not None])
    ]
    first = int(figures["duration_ns"] is not None)
    rows[first:first] = [(sentence_start(gpu.name), gpu.phrase) for gpu in gpus]
    if (processes := analysis.stored("processes").num_rows) > 1:
        rows.insert(0, ("Processes", f"{processes:,}"))
    if figures["assertions"]:
        rows.append(("Assertions", f"{figures['assertions']:,} failed"))
    return table(rows, "<<") if rows else ""


def _peak(analysis: Analysis) -> str:
    if not analysis.peak.is_known:
        return ""
    lines = blocks_by_line(analysis.peak.blocks(), "")[:_MOST_PEAK_LINES]
    if not any(line.file for line in lines):
        return ""
    texts: dict[Any, str] = source_lines(analysis)
    rows = [
        (line.cost, place(analysis, line.file, line.line), texts.get((line.file, line.line), ""))
        for line in lines
    ]
    return f"Largest at the peak{analysis.peak.where}\n" + table(rows, "<<<")


def _findings(analysis: Analysis, most: int | None) -> str:
    found, folded = findings(analysis).query("actionable"), folded_remarks(analysis)
    if found.empty:
        return "\n".join(map(paragraph, filter(None, (no_findings(analysis), folded))))
    counts = found["severity"].value_counts(sort=False)
    tally = ", ".join(
        format_count(count, str(severity), "info" if severity == "info" else None)
        for severity, count in counts[counts > 0].items()
    )
    lines = [f"Findings: {tally}"]
    # In a short list, one remark stands for the others of its kind.
    is_repeat = (found["severity"] == "info") & found["kind"].duplicated() & (most is not None)
    rows: list[Any] = list(found[~is_repeat].iloc[:most].itertuples())
    for row in rows:
        where = "" if pd.isna(row.file) else f" at {place(analysis, row.file, row.line)}"
        gains = ((row.saves_ns, format_duration), (row.saves_bytes, format_bytes))
        said = " and ".join(say(figure) for figure, say in gains if pd.notna(figure) and figure)
        gain = f", about {said} to gain" * bool(said)
        lines += ["", paragraph(f"{row.severity}: {row.kind}{where}{gain}", 2, hanging=4)]
        lines += _source(analysis, row.file, row.line)
        lines += [paragraph(row.message, 4), paragraph(f"Fix: {row.fix}", 4)]
    if more := len(found) - len(rows):
        lines += ["", f"  and {more:,} more"]
    return "\n".join([*lines, "", paragraph(folded, 2)] if folded else lines)


def folded_remarks(analysis: Analysis) -> str:
    """One sentence in the place of the findings whose fix is to do nothing."""
    kinds = findings(analysis).query("not actionable")["kind"]
    count = format_count(len(kinds), "remark needs", "remarks need")
    return f"{count} no fix: {', '.join(kinds.unique())}." if len(kinds) else ""


def _source(analysis: Analysis, file: Any, line: Any) -> list[str]:
    text = None if pd.isna(file) or pd.isna(line) else source_lines(analysis).get((file, line))
    return [paragraph(f"| {text}", 4, hanging=2)] if text else []
