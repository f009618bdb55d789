"""The report as a page, opened from file:// with the network off."""

import re

import pytest
from browser.viewer import FAILURE_RED, column
from playwright.sync_api import expect
from support import samples, several
from support.paths import DATA
from support.sketch import MS, MiB, Sketch

import cudaviz
from cudaviz.analysis.analysis import Analysis
from cudaviz.views.html.static_summary import static_html

pytestmark = pytest.mark.slow

NARROW = {
    "solver": samples.solver,
    "demo": samples.demo,
    "sampled": lambda: cudaviz.load(DATA / "gpu" / "slow_pool_emptied.cudaviz")._tables,
    "arrays": lambda: cudaviz.load(DATA / "gpu" / "arrays_stages.cudaviz")._tables,
    "streams": samples.many_streams,
    "snapshot": lambda: samples.pytorch("leak.pickle"),
    "gpus": several.three_gpus,
    "libraries": several.libraries,
    "kineto": lambda: samples.pytorch("profile.json.gz"),
}


@pytest.fixture
def solver(open_report):
    return open_report(samples.solver())


@pytest.mark.parametrize("text", samples.MARKUP)
def test_names_stay_text(open_report, page, text):
    page.on("dialog", lambda dialog: pytest.fail("A script in a name ran."))
    viewer = open_report(samples.named(text))
    assert page.title() == f"{text} · cudaviz report"
    assert viewer.root.locator("h1").inner_text() == text
    assert viewer.lane_labels().count(text) == 2
    viewer.page.mouse.move(*viewer.point(7 * MS, text))
    viewer.click(7 * MS, text)
    assert viewer.tip.locator(".name").inner_text() == text
    assert viewer.details.locator("code").all_inner_texts() == [text, text]
    for tab in ("Kernels", "Lines", "Live blocks", "Holders", "Ledger", "About"):
        assert text in viewer.tab(tab).inner_text()
        assert viewer.root.locator("a, script, b b").count() == 0
    for tab in ("Flame graph", "Time", "Address map"):
        assert f"{text.replace('/', '')} line 3" in viewer.tab(tab).inner_text()
    assert text in viewer.root.locator(".finding.error .message").inner_text()


def test_the_theme_follows_the_system(solver, page):
    expect(solver.root).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(solver.root).to_have_css("background-color", "rgb(20, 23, 28)")
    assert FAILURE_RED not in solver.lane_colours("compute")


@pytest.mark.parametrize("sample", NARROW)
def test_nothing_is_clipped_at_700_pixels(open_report, page, sample):
    page.set_viewport_size({"width": 700, "height": 1400})
    viewer = open_report(NARROW[sample]())
    for tab in viewer.root.get_by_role("tab").all_inner_texts():
        viewer.tab(tab)
        assert viewer.clipped() == [], tab


def test_a_report_for_sharing_shows_lines_without_their_text(open_report):
    viewer = open_report(samples.solver(), source=False)
    assert viewer.hover(20 * MS, "compute").locator(".source-line").inner_text() == (
        "solve.py line 7"
    )
    assert not re.search(r"private|blockDim|cp\.empty", viewer.root.inner_html())


def test_a_damaged_report_says_so(open_report, page, tmp_path):
    open_report(samples.solver())
    report = tmp_path / "report.html"
    report.write_text(re.sub(r"(hidden><i>.{40}).{40}", r"\1", report.read_text()))
    page.reload()
    expect(page.get_by_text("This trace cannot be shown")).to_be_visible()


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (True, ["data/utils.py", "metadata/utils.py"]),
        (False, ["utils.py", "utils.py (2)"]),
    ],
)
def test_files_of_one_name_have_their_own_labels_and_searches(open_report, source, names):
    sketch = Sketch(unit=MiB)
    for launches, folder in enumerate(["data", "metadata"], 1):
        with sketch.call(1, "load", f"/job/{folder}/utils.py"):
            samples.leaking(sketch, 3, at=1000 * launches)
            for _ in range(launches):
                sketch.launch(3, MS)
    viewer, labels = open_report(sketch.tables(), source=source), [f"{n} line 3" for n in names]
    assert set(labels) < set(column(viewer.table("Lines"), "Line"))
    # The second leak may be meant, so it waits behind the first.
    viewer.button("Show 1 more").click()
    for label, matches in zip(labels, ["1 launch matches", "2 launches match"], strict=True):
        finding = viewer.root.locator(".finding", has=viewer.page.get_by_text(label, exact=True))
        expect(finding.first.locator(".message")).to_contain_text(f"{label} keeps more")
        for query in (label, label.removesuffix(" line 3")):
            viewer.search(query)
            expect(viewer.root.get_by_role("status")).to_have_text(matches)
    viewer.search("utils")
    expect(viewer.root.get_by_role("status")).to_have_text("3 launches match")


def test_backticks_become_code_wherever_python_writes_a_sentence(open_report):
    tables = samples.solver()
    frames = {
        name: [row | {sentence: "Call `free(<b>)`."} for row in tables.stored(name).to_pylist()]
        for name, sentence in dict(holders="fix", ledger="detail").items()
    }
    viewer = open_report(tables.replace(**frames))
    for tab in ("Holders", "Ledger"):
        expect(viewer.tab(tab).locator("td code").last).to_have_text("free(<b>)")
        assert "`" not in viewer.root.inner_text()
    refused = open_report(cudaviz.load(DATA / "gpu" / "kernels_lines_refused.cudaviz")._tables)
    assert "`" not in refused.root.inner_text()


def test_the_static_picture_has_code_and_no_backticks(page):
    page.set_content(static_html(Analysis(samples.demo())))
    expect(page.locator("code")).to_contain_text(["histogram((SIZE // 16", "bin < bins"])
    assert "`" not in page.locator("body").inner_text()


def test_the_diff_page_names_what_it_compares(page, tmp_path):
    paths = [tmp_path / folder / "<b>run.cudaviz" for folder in ("old", "new")]
    for path, tables in zip(paths, (samples.solver(), samples.demo()), strict=True):
        path.parent.mkdir()
        cudaviz.Trace(tables).save(path)
    cudaviz.diff(*map(cudaviz.load, paths)).to_html(tmp_path / "diff.html")
    page.goto((tmp_path / "diff.html").as_uri())
    names = ["old/<b>run.cudaviz", "new/<b>run.cudaviz"]
    expect(page.locator(".sides b")).to_have_text(names)
    expect(page.locator(".sides")).to_contain_text("Image pipeline · GPU recording · NVIDIA H100")
    assert page.title() == f"{names[0]} → {names[1]} · cudaviz diff"
    expect(page.locator(".finding code").first).to_have_text("bin < bins")
    assert "`" not in page.locator("body").inner_text()
