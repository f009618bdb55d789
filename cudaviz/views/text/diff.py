"""A comparison as terminal text."""

from cudaviz.views.diff_outline import Change, Outline
from cudaviz.views.text.layout import paragraph, table
from cudaviz.views.text.summary import notes_text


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
        return "No findings, before or after."
    lines = ["Findings"]
    for finding in outline.findings:
        lines.append(paragraph(f"{finding.status} {finding.severity}: {finding.heading}", 2, 4))
        if finding.status == "new":
            lines += [paragraph(finding.message, 4), paragraph(f"Fix: {finding.fix}", 4)]
    return "\n".join(lines)
