"""What a report's file holds, and the picture for where no viewer runs."""

import base64
import html
import re
from xml.etree import ElementTree

import pytest
from support import samples
from support.messages import inflated
from support.paths import DATA
from support.sketch import MiB, Sketch

import cudaviz
from cudaviz import Trace
from cudaviz.analysis.analysis import Analysis
from cudaviz.trace.tables import Tables
from cudaviz.views.html.report import render_report
from cudaviz.views.html.static_summary import static_html, static_text

PRIVATE = ("/srv/private", "cp.empty(2**24)", "blockIdx.x * blockDim.x")


def unpacked(report):
    """The page without the viewer's code, and with its trace inflated."""
    page = report.partition("<script>")[0]
    packet = base64.b64decode("".join(re.findall(r"<i>([^<]*)</i>", page)))
    return page + inflated(packet).decode("latin-1")


def picture_texts(still):
    svg = base64.b64decode(re.findall(r'base64,([^"]*)', still)[-1])
    return [node.text for node in ElementTree.fromstring(svg).findall("{*}text")]


@pytest.mark.parametrize("source", [True, False])
def test_source_text_and_folders_can_be_left_out(source):
    content = unpacked(render_report(Analysis(samples.solver()), source))
    assert [text in content for text in PRIVATE] == [source] * len(PRIVATE)
    assert "solve.py" in content


def test_it_carries_the_licences_of_its_javascript():
    report = render_report(Analysis(Tables()))
    for package in ("plotly.js", "preact"):
        assert re.search(rf"^{package} [\d.]+\n\n.*MIT", report, re.MULTILINE)


def test_an_earlier_report_survives_a_failure(tmp_path, monkeypatch):
    path = tmp_path / "run.html"
    path.write_text("earlier")
    monkeypatch.setattr("cudaviz.views.html.report.encode_trace", lambda analysis: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Trace(samples.solver()).to_html(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_the_still_has_the_findings_and_a_picture():
    analysis = Analysis(samples.pytorch("leak.pickle"))
    for still in (static_html(analysis), static_text(analysis)):
        assert "warning: leak at record_torch.py line 19" in still
    labels = picture_texts(static_html(Analysis(samples.solver())))
    assert labels[:6] == ["256 MiB", "GPU memory", "compute", "upload", "stream 3", "assertions"]
    refused = cudaviz.load(DATA / "gpu" / "kernels_refused_shared.cudaviz")
    assert "refused launches" in picture_texts(static_html(refused._analysis))


def test_the_still_names_the_line_that_held_most_of_the_peak():
    def stills(sketch):
        analysis = Analysis(sketch.tables())
        return static_text(analysis), static_html(analysis)

    on_the_host = Sketch("x = f('<b>')", unit=MiB).alloc(1, 0, 8, pool="numpy", device=None)
    text, page = stills(on_the_host)
    assert "Of the peak of 8 MiB in NumPy, all is from train.py line 1, `x = f('<b>')`." in text
    assert "line 1, <code>x = f(&#x27;&lt;b&gt;&#x27;)</code>.</p>" in page
    text, _ = stills(Sketch(unit=MiB).older(0, 24).alloc(1, 32, 8))
    assert "Of the peak of 32 MiB, 25% is from train.py line 1" in text
    assert "Of the peak" not in "".join(stills(Sketch(unit=MiB).older(0, 24).alloc(1, 32, 1)))


@pytest.mark.parametrize(
    "make", [Tables, samples.untimed, samples.many_streams, samples.haystack, samples.cluster]
)
def test_the_still_is_small_whatever_the_trace(make):
    assert len(static_html(Analysis(make()))) < 30_000


@pytest.mark.parametrize("text", samples.MARKUP)
def test_names_stay_text_in_the_still(text):
    still = static_html(Analysis(samples.named(text)))
    assert text not in still
    assert text in html.unescape(still)
    assert text[:26] in picture_texts(still)
