"""The viewer and a trace in one HTML file that needs no network."""

import base64

from cudaviz._util.files import StrPath, atomic_write
from cudaviz.analysis.analysis import Analysis
from cudaviz.trace.scrub import for_sharing
from cudaviz.views.html.page import page
from cudaviz.views.html.static_summary import static_html
from cudaviz.views.viewer.assets import bundle
from cudaviz.views.viewer.messages import encode_trace

# Chromium parses short pieces of text over twice as fast as one long script or text.
_PIECE = 60_000


def render_report(analysis: Analysis, source: bool = True) -> str:
    """The report's HTML. `source=False` leaves out source text and folder names."""
    if not source:
        analysis = Analysis(for_sharing(analysis.tables))
    packet = _in_pieces(base64.b64encode(encode_trace(analysis)).decode("ascii"))
    body = f"""<div id="cudaviz"><p style="text-align: center">Loading the trace…</p></div>
<noscript><style>#cudaviz {{ display: none }}</style>{static_html(analysis)}</noscript>
<div id="cudaviz-trace" hidden>{packet}</div>
<script>{bundle("report.js")}</script>"""
    title = " · ".join(filter(None, (analysis.info.title, "cudaviz report")))
    return page(title, body, "body { margin: 0 auto; max-width: 1800px }", scripts=True)


def _in_pieces(text: str) -> str:
    return "".join(f"<i>{text[at : at + _PIECE]}</i>" for at in range(0, len(text), _PIECE))


def write_report(analysis: Analysis, path: StrPath, source: bool = True) -> None:
    """Write the report. An earlier file at `path` survives a failure."""
    with atomic_write(path) as file:
        file.write(render_report(analysis, source).encode("utf-8", "replace"))
