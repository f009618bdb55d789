"""The viewer and a trace in one HTML file that needs no network."""

import base64
import html

from cudaviz._util.atomic import StrPath, atomic_write
from cudaviz.analysis.analysis import Analysis
from cudaviz.trace.scrub import without_folders, without_source
from cudaviz.views.html.static_summary import still_html
from cudaviz.views.viewer.assets import bundle
from cudaviz.views.viewer.messages import encode_trace

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
# Chromium parses short pieces of text over twice as fast as one long script or text.
_PIECE = 60_000
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>body {{ margin: 0 auto; max-width: 1800px; font-family: system-ui, sans-serif }}</style>
</head>
<body>
<div id="cudaviz"><p style="text-align: center">Loading the trace…</p></div>
<noscript><style>#cudaviz {{ display: none }}</style>{still}</noscript>
<div id="cudaviz-trace" hidden>{packet}</div>
<script>{script}</script>
</body>
</html>
"""


def render_report(analysis: Analysis, source: bool = True) -> str:
    """The report's HTML. `source=False` leaves out source text and folder names."""
    if not source:
        analysis = Analysis(without_source(without_folders(analysis.tables)))
    return _PAGE.format(
        policy=_POLICY,
        title=html.escape(" · ".join(filter(None, (analysis.info.title, "cudaviz report")))),
        still=still_html(analysis),
        packet=_in_pieces(base64.b64encode(encode_trace(analysis)).decode("ascii")),
        script=bundle("report.js"),
    )


def _in_pieces(text: str) -> str:
    return "".join(f"<i>{text[at : at + _PIECE]}</i>" for at in range(0, len(text), _PIECE))


def write_report(analysis: Analysis, path: StrPath, source: bool = True) -> None:
    """Write the report. An earlier file at `path` survives a failure."""
    with atomic_write(path) as file:
        file.write(render_report(analysis, source).encode("utf-8", "replace"))
