"""The user's `Diff`: a thin face over a comparison, with its renderings."""

import json

import pandas as pd

from cudaviz._util.files import StrPath, atomic_write
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.diff import compare
from cudaviz.views.diff_outline import Change, Outline, outline
from cudaviz.views.html.diff import diff_html, diff_page
from cudaviz.views.text.layout import paragraph, table
from cudaviz.views.text.summary import notes_text, records

_ROWS_IN_TEXT, _ROWS_IN_HTML = 6, 12


class Diff:
    """What changed between two traces. A notebook draws it, and `print` gives it as text."""

    def __init__(
        self, before: Analysis, after: Analysis, paths: tuple[str | None, str | None] = (None, None)
    ) -> None:
        self._comparison = compare(before, after)
        # Made now, so that a Diff keeps neither trace alive.
        self._for_text = outline(self._comparison, before, after, paths, _ROWS_IN_TEXT)
        self._for_html = outline(self._comparison, before, after, paths, _ROWS_IN_HTML)

    def summary(self) -> pd.DataFrame:
        """`before`, `after` and `change` for each key figure."""
        return self._comparison.summary.copy()

    def by_kernel(self) -> pd.DataFrame:
        """GPU time and launches of each kernel, the greatest change first."""
        return self._comparison.by_kernel.copy()

    def by_line(self) -> pd.DataFrame:
        """Time, waits and memory of each line, matched across edits, the greatest change first."""
        return self._comparison.by_line.copy()

    def findings(self) -> pd.DataFrame:
        """The findings that are new, gone or remain, and those that could not be checked again."""
        return self._comparison.findings.copy()

    def to_html(self, path: StrPath) -> None:
        """Write the view as one offline page."""
        with atomic_write(path) as file:
            file.write(diff_page(self._for_html).encode("utf-8", "replace"))

    def to_json(self) -> str:
        """The four frames as lists of rows, and the notes."""
        frames = {
            "summary": self.summary().reset_index(),
            "by_kernel": self.by_kernel(),
            "by_line": self.by_line(),
            "findings": self.findings(),
        }
        rows = {name: records(frame) for name, frame in frames.items()}
        return json.dumps({**rows, "notes": self._for_text.notes}, indent=2)

    def __repr__(self) -> str:
        return diff_text(self._for_text)

    def _repr_html_(self) -> str:
        return diff_html(self._for_html)


def diff_text(outline: Outline) -> str:
    figures = [(change.label, *_cells(change)) for change in outline.figures]
    blocks = [table([("", "before", "after", "change"), *figures], "<>><") if figures else ""]
    blocks += [notes_text(outline.notes), _findings(outline)]
    for section in outline.sections:
        rows = [(*_cells(change), change.label, change.detail) for change in section.changes]
        more = f"\n  and {section.left_out:,} more" if section.left_out else ""
        blocks.append(f"{section.title}\n{table(rows, '>><<<')}{more}")
    return "\n\n".join(filter(None, blocks))


def _cells(change: Change) -> tuple[str, str, str]:
    return change.say(change.before), change.say(change.after), change.say_difference()


def _findings(outline: Outline) -> str:
    if not outline.findings:
        return "\n".join(map(paragraph, outline.no_findings))
    lines = ["Findings"]
    for finding in outline.findings:
        lines.append(paragraph(f"{finding.status} {finding.severity}: {finding.heading}", 2, 4))
        if finding.doubt:
            lines.append(paragraph(finding.doubt, 4))
        if finding.status == "new":
            lines += [paragraph(finding.message, 4), paragraph(f"Fix: {finding.fix}", 4)]
    return "\n".join(lines)
