"""A comparison as HTML with no script, for a notebook's output or a file."""

from html import escape

from cudaviz.views.diff_outline import Change, FindingChange, Outline, Section, Side
from cudaviz.views.html.page import page, prose

# Blue and orange tell less from more for colour-blind readers too, and a sign says the same.
_STYLE = """
.cudaviz-diff { --less: #2f83d0; --more: #d9730d; --faint: #85858533;
  font: 13px/1.45 system-ui, sans-serif; max-width: 1100px; text-align: left }
.cudaviz-diff h3 { font-size: 14px !important; margin: 20px 0 6px !important; font-weight: 600 }
.cudaviz-diff p { margin: 4px 0 !important }
.cudaviz-diff .sides { display: grid; grid-template-columns: auto 1fr; gap: 0 12px;
  margin-bottom: 12px; overflow-wrap: anywhere }
.cudaviz-diff .figures { display: grid; gap: 8px; margin-bottom: 8px;
  grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)) }
.cudaviz-diff .figures > div { border: 1px solid var(--faint); border-radius: 6px;
  padding: 8px 10px }
.cudaviz-diff .figures b { font-size: 15px }
.cudaviz-diff .quiet { opacity: .7 }
.cudaviz-diff .less { color: var(--less) }
.cudaviz-diff .more { color: var(--more) }
.cudaviz-diff .finding { border-left: 3px solid var(--faint); padding: 2px 10px; margin: 6px 0 }
.cudaviz-diff .finding.new { border-color: var(--more) }
.cudaviz-diff .finding.gone { border-color: var(--less) }
.cudaviz-diff table { width: 100%; table-layout: fixed; border-collapse: collapse; margin: 0;
  font-size: inherit; color: inherit; font-variant-numeric: tabular-nums }
.cudaviz-diff tr { background: none !important; border-top: 1px solid var(--faint) }
.cudaviz-diff :is(td, th) { padding: 4px 6px; text-align: right !important; white-space: nowrap }
.cudaviz-diff :is(td, th):first-child { text-align: left !important; overflow: hidden;
  text-overflow: ellipsis }
.cudaviz-diff thead tr { border: 0 }
.cudaviz-diff th { font-weight: normal; opacity: .7 }
.cudaviz-diff td code { display: block; overflow: hidden; text-overflow: ellipsis; padding: 0;
  font-size: 12px; background: none !important; color: inherit !important; white-space: nowrap }
.cudaviz-diff .bar { height: 6px; margin: 2px 0; border-radius: 2px; background: currentColor }
.cudaviz-diff .bar.before { background: #8a8a8a; opacity: .6 }
"""
_HEAD = (
    '<thead><tr><th></th><th style="width:16%"></th><th style="width:70px">before</th>'
    '<th style="width:70px">after</th><th style="width:140px">change</th></tr></thead>'
)


def diff_page(outline: Outline) -> str:
    style = "body { margin: 16px auto; padding: 0 16px; max-width: 1100px } h1 { font-size: 18px }"
    body = f"<h1>Before and after</h1>\n{diff_html(outline)}"
    before, after = outline.sides
    return page(f"{before.name} → {after.name} · cudaviz diff", body, style)


def diff_html(outline: Outline) -> str:
    parts = [
        f'<div class="sides">{"".join(map(_side, ("Before", "After"), outline.sides))}</div>',
        f'<div class="figures">{"".join(map(_figure, outline.figures))}</div>',
        *(f'<p class="quiet">{prose(note)}</p>' for note in outline.notes),
        "<h3>Findings</h3>",
        "".join(map(_finding, outline.findings))
        or "".join(f"<p>{prose(line)}</p>" for line in outline.no_findings),
        *map(_section, outline.sections),
    ]
    # The last two classes keep a notebook from reading `$` in source lines as mathematics.
    classes = "cudaviz-diff tex2jax_ignore mathjax_ignore"
    return f'<style>{_STYLE}</style><div class="{classes}">{"".join(parts)}</div>'


def _side(which: str, side: Side) -> str:
    return (
        f'<div class="quiet">{which}</div>'
        f'<div><b>{escape(side.name)}</b> <span class="quiet">{escape(side.about)}</span></div>'
    )


def _direction(change: Change) -> str:
    return "quiet" if not change.difference else "more" if change.difference > 0 else "less"


def _figure(change: Change) -> str:
    return (
        f'<div><div class="quiet">{escape(change.label)}</div>'
        f"{change.say(change.before)} → <b>{change.say(change.after)}</b>"
        f'<div class="{_direction(change)}">{change.say_difference()}</div></div>'
    )


def _finding(finding: FindingChange) -> str:
    heading = f"<b>{finding.status.capitalize()}</b> {finding.severity}: {escape(finding.heading)}"
    fix = "" if finding.status == "gone" else f"<div>Fix: {prose(finding.fix)}</div>"
    doubt = f"<div>{prose(finding.doubt)}</div>" if finding.doubt else ""
    return (
        f'<div class="finding {finding.status}">{heading}{doubt}'
        f'<div class="quiet">{prose(finding.message)}</div>{fix}</div>'
    )


def _section(section: Section) -> str:
    longest = max(max(change.before or 0, change.after or 0) for change in section.changes)
    rows = "".join(_row(change, longest) for change in section.changes)
    more = f'<p class="quiet">And {section.left_out:,} more.</p>' if section.left_out else ""
    return f"<h3>{section.title}</h3><table>{_HEAD}<tbody>{rows}</tbody></table>{more}"


def _row(change: Change, longest: int) -> str:
    direction, detail = _direction(change), escape(change.detail)
    bars = "".join(
        f'<div class="bar {kind}" style="width:{100 * (value or 0) / longest:.1f}%"></div>'
        for kind, value in (("before", change.before), (direction, change.after))
    )
    return (
        f'<tr><td title="{detail}"><code>{detail}</code>'
        f'<span class="{"quiet" if detail else ""}">{escape(change.label)}</span></td>'
        f"<td>{bars}</td><td>{change.say(change.before)}</td><td>{change.say(change.after)}</td>"
        f'<td class="{direction}">{change.say_difference()}</td></tr>'
    )
