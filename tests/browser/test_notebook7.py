"""The widget and the extension in a real Jupyter Notebook 7."""

import shutil

import pytest
from browser.extension import LEAK, expect_selected, line, panel, panel_viewer
from browser.lab import NotebookServer
from browser.viewer import Viewer
from browser.widget import reload_in_a_busy_cell, showing
from playwright.sync_api import expect
from support import samples
from support.sketch import MS

import cudaviz

pytestmark = pytest.mark.slow

ARRAYS = "import numpy as np\n\n\ndef make():\n    return np.ones(2**20)\n"


@pytest.fixture(scope="module")
def lab_server(tmp_path_factory):
    with NotebookServer(tmp_path_factory.mktemp("notebook")) as server:
        cudaviz.Trace(samples.solver()).save(server.root / "solver.cudaviz")
        yield server


def test_a_live_view_grows_and_is_completed_after_a_reload(lab, tmp_path):
    reload_in_a_busy_cell(lab, tmp_path, has_extension=True)


def test_a_view_gives_its_selection_and_follows_the_theme(lab):
    lab.new_notebook(showing(), "print(*view.selected.launches.kernel)")
    lab.run(0)
    viewer = lab.viewer(0).wait()
    viewer.drag(43 * MS, 56 * MS)
    lab.run(1)
    expect(lab.cell(1).locator(".jp-OutputArea-output")).to_have_text("smooth gather gather")
    viewer.press(*"dda")
    expect(lab.page.locator(".jp-Cell")).to_have_count(2)
    for theme, colour in (("Dark", "rgb(20, 23, 28)"), ("Light", "rgb(255, 255, 255)")):
        lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(viewer.root).to_have_css("background-color", colour)


def test_the_extension_has_its_panel_its_lines_and_its_jumps(lab):
    (lab.server.root / "arrays.py").write_text(ARRAYS)
    lab.new_notebook(
        "%load_ext cudaviz\nimport arrays, numpy as np", LEAK, "%%cudaviz\nmade = arrays.make()"
    )
    lab.run(0)
    lab.run(1)
    expect(line(lab, 1)).to_contain_text("peak 36 MiB in NumPy")
    line(lab, 1).get_by_role("button", name="at In[2] line 4").click()
    expect_selected(lab, "field = scratch + 1")

    for entry in ("View", "Right Sidebar", "Show cudaviz"):
        lab.page.locator(".lm-MenuBar, .lm-Menu").get_by_text(entry, exact=True).click()
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("36 MiB")
    expect(panel(lab).get_by_role("button", name="Export")).to_be_in_viewport(ratio=1)

    lab.run(2)
    blocks = lab.viewer(2).wait().tab("Live blocks")
    blocks.locator("tbody tr").first.get_by_text("8 MiB").click()
    # Notebook 7 opens each document in a tab of the browser.
    with lab.page.context.expect_page() as opened:
        blocks.locator(".stack").get_by_role("button", name="arrays.py line 5").click()
    expect(opened.value.locator(".cm-content")).to_contain_text("def make")
    opened.value.close()

    panel(lab).get_by_role("button", name="Stop").click()
    expect(panel(lab).get_by_role("button", name="Start")).to_be_visible()


def test_a_double_click_opens_a_trace(lab):
    shutil.copy(samples.PYTORCH / "fragmented_oom.pickle", lab.server.root)
    lab.open()
    for name, figure, value in (
        ("solver.cudaviz", "GPU busy", "49 ms"),
        ("fragmented_oom.pickle", "Peak used", "2 GiB"),
    ):
        with lab.page.context.expect_page() as opened:
            lab.page.locator(".jp-DirListing-item").filter(has_text=name).dblclick()
        expect(Viewer(opened.value).figure(figure)).to_have_text(value)
        opened.value.close()
