"""The JupyterLab extension, on real NumPy recordings and real trace files."""

import pickle
import shutil
import urllib.error
import urllib.request
from fractions import Fraction
from pathlib import Path

import pytest
from browser.viewer import Viewer
from playwright.sync_api import expect
from support.paths import PYTORCH

import cudaviz

pytestmark = pytest.mark.slow

LOAD = "%load_ext cudaviz\nimport os, time\nimport numpy as np"
LEAK = """kept = []
for _ in range(8):
    scratch = np.ones(2**19)
    field = scratch + 1
    kept.append(field[:4])"""
# Holds more memory each time that the test makes a file, and so is busy until the test says.
IN_STEPS = """arrays = []
for step in range(3):
    arrays.append(np.ones(2**20))
    while not os.path.exists(f"{gate}{step}"):
        time.sleep(0.02)"""


def panel(lab):
    return lab.page.locator(".cudaviz-panel")


def panel_viewer(lab):
    return Viewer(lab.page, panel(lab))


def line(lab, index):
    return lab.cell(index).locator(".cudaviz-cell-line")


def told(lab, text):
    return lab.page.locator(".jp-toast-message").filter(has_text=text)


def palette(lab, label):
    lab.command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill(f"cudaviz {label}")
    lab.page.locator(".lm-CommandPalette-item").filter(has_text=f"cudaviz: {label}").click()


def export(lab, name):
    palette(lab, "Export Recording")
    dialog = lab.page.locator(".jp-Dialog")
    dialog.locator("input").fill(name)
    dialog.get_by_role("button", name="Export").click()


def expect_selected(lab, text):
    lab.page.wait_for_function("text => getSelection().toString().trim() === text", arg=text)


def open_file_browser(lab):
    lab.page.goto(f"{lab.server.url}lab?reset&token={lab.server.token}")
    expect(lab.page.locator(".jp-Launcher")).to_be_visible()


def double_click(lab, name):
    lab.page.locator(".jp-DirListing-item").filter(has_text=name).dblclick()
    return lab.page.locator(".cudaviz-file:visible")


@pytest.fixture
def gate(tmp_path):
    return str(tmp_path / "gate")


def test_the_panel_grows_during_a_busy_cell_even_if_opened_late(lab, gate):
    lab.new_notebook(f"{LOAD}\ngate = {gate!r}", IN_STEPS)
    lab.command("notebook:run-all-cells")
    lab.wait_for_cell(0)
    palette(lab, "Show Panel")
    for step, size in enumerate(("8 MiB", "16 MiB", "24 MiB")):
        expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text(size)
        assert lab.is_busy(1)
        Path(f"{gate}{step}").touch()
    expect(line(lab, 1)).to_have_text("peak 24 MiB in NumPy")


def test_the_panel_follows_the_active_notebook_and_a_restart(lab):
    first = lab.new_notebook(LOAD, "a = np.ones(2**20)")
    lab.command("cudaviz:show-panel")
    lab.command("notebook:run-all-cells")
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")

    lab.command("notebook:create-new", kernelName="python3")
    expect(panel(lab)).to_contain_text("ipynb is not being recorded")
    lab.command("docmanager:open", path=first.name)
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(panel(lab)).to_contain_text("ipynb is not being recorded")
    lab.wait_until_idle()
    lab.command("notebook:run-all-cells")
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")


def test_lines_and_panel_survive_a_page_reload(lab):
    path = lab.new_notebook(LOAD, LEAK)
    lab.command("notebook:run-all-cells")
    expect(line(lab, 1)).to_contain_text("warning")
    lab.save()
    lab.open(path.name)
    expect(line(lab, 1)).to_contain_text("warning")
    lab.command("cudaviz:show-panel")
    expect(panel(lab).get_by_role("region", name="Findings")).to_contain_text("keeps more")


def test_a_cells_line_names_a_rule_that_failed(lab, internal_errors):
    breakage = "import cudaviz.analysis.findings.hidden_sync as rule\nrule.find = None"
    lab.new_notebook(f"{breakage}\n{LOAD}", LEAK)
    lab.command("notebook:run-all-cells")
    expect(line(lab, 1)).to_contain_text("cudaviz failed while looking for: hidden sync")
    expect(line(lab, 1)).to_contain_text("warning: leak")
    lab.server.stop_kernels()
    assert {"rule hidden_sync" in report for report in internal_errors()} == {True}


def test_each_cells_line_has_its_own_peak(lab):
    lab.new_notebook(LOAD, LEAK, "del kept, field, scratch", "small = np.ones(2**17)")
    lab.command("notebook:run-all-cells")
    expect(line(lab, 1)).to_contain_text("peak 36 MiB in NumPy")
    expect(line(lab, 3)).to_have_text("peak 1 MiB in NumPy")


def test_a_warning_jumps_to_its_line_after_the_cell_was_edited_and_moved(lab):
    lab.new_notebook(LOAD, LEAK, "small = np.ones(2**17)")
    lab.command("notebook:run-all-cells")
    expect(line(lab, 1)).to_contain_text("warning")
    expect(line(lab, 2)).to_have_text("peak 37 MiB in NumPy")
    lab.page.evaluate(
        """() => {
          const notebook = jupyterapp.shell.currentWidget.content;
          notebook.widgets[1].model.sharedModel.updateSource(0, 0, "# one\\n# two\\n");
          notebook.moveCell(1, 2);
        }"""
    )
    line(lab, 2).get_by_role("button", name="at In[2] line 4").click()
    expect_selected(lab, "field = scratch + 1")


def test_a_line_goes_when_its_cell_runs_unrecorded(lab):
    lab.new_notebook(LOAD, "a = np.ones(2**20)", "%cudaviz off")
    lab.command("notebook:run-all-cells")
    lab.wait_for_cell(2)
    expect(line(lab, 1)).to_have_text("peak 8 MiB in NumPy")
    lab.run(1)
    expect(line(lab, 1)).to_have_count(0)


def test_a_widgets_stack_jumps_to_cells_and_to_a_file(lab):
    (lab.server.root / "arrays.py").write_text(
        "import numpy as np\n\n\ndef make():\n    return np.ones(2**20)\n"
    )
    define = "import arrays\ndef build():\n    return arrays.make()"
    lab.new_notebook(LOAD, define, "%%cudaviz\ntime.sleep(0.2)\nkept = build()\ntime.sleep(0.2)")
    lab.command("notebook:run-all-cells")
    lab.wait_for_cell(2)
    viewer = lab.viewer(2).wait()
    blocks = viewer.tab("Live blocks")
    blocks.locator("tbody tr").first.get_by_text("8 MiB").click()
    for label, text in (
        ("In[2] line 3", "return arrays.make()"),
        ("In[3] line 3", "kept = build()"),
        ("arrays.py line 5", "return np.ones(2**20)"),
    ):
        blocks.locator(".stack").get_by_role("button", name=label).click()
        expect_selected(lab, text)


def test_the_palette_starts_stops_and_exports(lab):
    lab.new_notebook("import os, numpy as np\na = np.ones(2**20)\nos.chdir('..')")
    palette(lab, "Start Recording")
    expect(told(lab, "Recording started.")).to_be_visible()
    lab.run(0)
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")
    palette(lab, "Stop Recording")
    expect(panel(lab).get_by_role("button", name="Start")).to_be_visible()

    name = 'it\'s "{mine}".cudaviz'
    export(lab, name)
    expect(told(lab, f"Wrote {name}.")).to_be_visible()
    assert cudaviz.load(lab.server.root / name).summary()["final_host_bytes"] == 8 * 2**20
    export(lab, "report.html")
    expect(told(lab, "Wrote report.html.")).to_be_visible()
    assert "cudaviz-trace" in (lab.server.root / "report.html").read_text()
    export(lab, "report.html")
    lab.page.locator(".jp-Dialog").get_by_role("button", name="Cancel").click()
    export(lab, "report.txt")
    expect(told(lab, "End its name with .html")).to_be_visible()


def test_export_without_a_recording_says_what_to_do(lab):
    lab.new_notebook("")
    export(lab, "nothing.html")
    expect(told(lab, "There is nothing to export. Start recording")).to_be_visible()


def test_a_command_waits_for_a_busy_cell_and_says_so_even_if_the_cell_fails(lab, gate):
    lab.new_notebook(f"{LOAD}\ngate = {gate!r}", f"{IN_STEPS}\n1 / 0")
    lab.command("cudaviz:show-panel")
    lab.command("notebook:run-all-cells")
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")
    palette(lab, "Stop Recording")
    expect(told(lab, "will stop recording when the running cell ends")).to_be_visible()
    for step in range(3):
        Path(f"{gate}{step}").touch()
    expect(told(lab, "Recording stopped.")).to_be_visible()
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("24 MiB")


def test_a_double_click_opens_a_snapshot_and_a_trace_with_no_kernel(lab):
    shutil.copy(PYTORCH / "fragmented_oom.pickle", lab.server.root / "50% #1.pickle")
    cudaviz.load(PYTORCH / "profile.json.gz").save(lab.server.root / "profile.cudaviz")
    open_file_browser(lab)
    snapshot = Viewer(lab.page, double_click(lab, "50% #1.pickle")).wait()
    expect(snapshot.figure("Peak used")).to_have_text("2 GiB")
    trace = Viewer(lab.page, double_click(lab, "profile.cudaviz"))
    launches = len(cudaviz.load(PYTORCH / "profile.json.gz").launches)
    expect(trace.figure("Launches")).to_have_text(f"{launches:,}")


def test_a_finding_in_a_file_jumps_to_the_open_notebook_that_made_it(lab):
    lab.new_notebook(LOAD, LEAK, "%cudaviz save made.cudaviz")
    lab.command("notebook:run-all-cells")
    lab.wait_for_cell(2)
    lab.command("docmanager:open", path="made.cudaviz")
    viewer = Viewer(lab.page, lab.page.locator(".cudaviz-file"))
    viewer.root.get_by_role("button", name="keeps more each time").click()
    viewer.root.locator(".evidence").get_by_role("button", name="In[2] line 4").click()
    expect_selected(lab, "field = scratch + 1")


def test_a_pickle_that_is_no_snapshot_gets_a_clear_error(lab):
    (lab.server.root / "other.pkl").write_bytes(pickle.dumps(Fraction(1, 3)))
    open_file_browser(lab)
    alert = double_click(lab, "other.pkl").get_by_role("alert")
    expect(alert).to_contain_text("other.pkl")
    expect(alert).to_contain_text("names a global")


def test_the_server_gives_traces_only_with_a_token_and_from_its_folder(lab_server):
    for folder in (lab_server.root, lab_server.root.parent):
        shutil.copy(PYTORCH / "leak.pickle", folder / "served.pickle")

    def status(path, token):
        headers = {"Authorization": f"token {token}"} if token else {}
        request = urllib.request.Request(f"{lab_server.url}cudaviz/traces/{path}", headers=headers)
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
        except urllib.error.HTTPError as error:
            return error.code

    assert status("served.pickle", lab_server.token) == 200
    assert status("served.pickle", None) == 403
    assert status("..%2Fserved.pickle", lab_server.token) == 404
