"""The JupyterLab extension's Start, Stop and Export."""

from pathlib import Path

import pytest
from browser.extension import IN_STEPS, LOAD, palette, panel, panel_viewer, told
from playwright.sync_api import expect

import cudaviz

pytestmark = pytest.mark.slow

# Only a notification of progress can spin, so none may appear.
WATCH_FOR_SPINNERS = """void new MutationObserver(() => {
  window.spun ||= document.querySelector(".jp-Notification-Toast-in-progress") !== null;
}).observe(document, { childList: true, subtree: true })"""
# The kernel finds another folder at the server's path, as it would on another machine.
ELSEWHERE = """from cudaviz.frontends.lab import exporting, folders
exporting.identity = lambda _: folders.identity("/")"""


def export(lab, name):
    lab.command("cudaviz:export")
    dialog = lab.page.locator(".jp-Dialog")
    dialog.locator("input").fill(name)
    dialog.get_by_role("button", name="Export").click()


def answer(lab, label):
    lab.page.locator(".jp-Dialog").get_by_role("button", name=label).click()


def test_the_palette_starts_stops_and_exports(lab):
    lab.new_notebook("import os, numpy as np\na = np.ones(2**20)\nos.chdir('..')")
    palette(lab, "Start Recording")
    expect(told(lab, "Recording started.")).to_be_visible()
    lab.run(0)
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")
    palette(lab, "Stop Recording")
    expect(panel(lab).get_by_role("button", name="Start")).to_be_visible()

    palette(lab, "Export Recording")
    answer(lab, "Cancel")
    name = 'it\'s "{mine}".cudaviz'
    export(lab, name)
    expect(told(lab, f"Wrote {name}.")).to_be_visible()
    trace = cudaviz.load(lab.server.root / name)
    assert trace.summary()["final_host_bytes"] == 8 * 2**20
    export(lab, "report.html")
    expect(told(lab, "Wrote report.html.")).to_be_visible()
    assert "cudaviz-trace" in (lab.server.root / "report.html").read_text()


def test_a_command_waits_for_a_busy_cell_and_says_so_even_if_the_cell_fails(lab, tmp_path):
    gate = str(tmp_path / "gate")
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


def test_nothing_is_left_spinning_and_the_panels_advice_starts_a_recording(lab):
    lab.new_notebook("%cudaviz off\n%cudaviz clear", "%cudaviz on", "%unload_ext cudaviz")
    lab.command("cudaviz:show-panel")
    expect(panel(lab)).to_contain_text("run %load_ext cudaviz")
    lab.page.evaluate(WATCH_FOR_SPINNERS)
    for label, answer in (("Start", "started"), ("Stop", "stopped"), ("Start", "started")):
        panel(lab).get_by_role("button", name=label).click()
        expect(told(lab, f"Recording {answer}.").first).to_be_visible()
    expect(lab.page.locator(".jp-toast-message")).to_have_count(0)
    assert not lab.page.evaluate("window.spun")

    lab.run(0)
    expect(panel(lab)).to_contain_text("is not being recorded. Press Start, or run %cudaviz on")
    lab.save()
    lab.page.reload()
    lab.page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
    lab.command("cudaviz:show-panel")
    expect(panel(lab)).to_contain_text("is not being recorded. Press Start, or run %cudaviz on")
    lab.run(1)
    expect(panel(lab).get_by_role("button", name="Stop")).to_be_visible()
    lab.run(2)
    expect(panel(lab)).to_contain_text("run %load_ext cudaviz")


def test_a_restart_ends_a_waiting_command_with_a_plain_message(lab):
    lab.new_notebook("import time\nprint('asleep')\ntime.sleep(600)")
    lab.start(0)
    expect(lab.cell(0).locator(".jp-OutputArea")).to_contain_text("asleep")
    palette(lab, "Start Recording")
    expect(panel(lab)).to_contain_text("Waiting for the kernel to start recording")
    expect(panel(lab).get_by_role("button", name="Start")).to_be_disabled()
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(told(lab, "Could not start recording. The kernel was restarted")).to_be_visible()
    expect(panel(lab).get_by_role("button", name="Start")).to_be_enabled()
    expect(panel(lab)).not_to_contain_text("Waiting")


@pytest.mark.parametrize("shares_the_disk", [True, False])
def test_export_follows_a_moved_notebook_and_asks_before_replacing(lab, tmp_path, shares_the_disk):
    root, new = lab.server.root, lab.server.root / f"moved {shares_the_disk}"
    (new / "out").mkdir(parents=True)
    (root / "run.cudaviz").write_text("older work")
    (new / "out" / "run.html").write_text("older work")
    gate = str(tmp_path / "gate")
    many = f"gate = {gate!r}\nos.chdir({str(tmp_path)!r})\nfor _ in range(20_000): np.empty(1000)"
    path = lab.new_notebook(LOAD if shares_the_disk else f"{LOAD}\n{ELSEWHERE}", many, IN_STEPS)
    uploads = []
    lab.page.on("request", lambda r: r.method == "PUT" and "run." in r.url and uploads.append(r))
    lab.run(0)
    lab.run(1)
    rename = "([old, to]) => jupyterapp.serviceManager.contents.rename(old, to)"
    lab.page.evaluate(rename, [path.name, f"{new.name}/renamed.ipynb"])

    export(lab, "run.cudaviz")
    expect(told(lab, f"Wrote {new.name}/run.cudaviz.")).to_be_visible()
    assert (root / "run.cudaviz").read_text() == "older work"
    allocations = len(cudaviz.load(new / "run.cudaviz").allocator)
    assert allocations >= 40_000
    assert bool(uploads) != shares_the_disk

    export(lab, "../run.cudaviz")
    answer(lab, "Cancel")
    export(lab, "out/run.html")
    answer(lab, "Replace")
    expect(told(lab, f"Wrote {new.name}/out/run.html.")).to_be_visible()
    assert "cudaviz-trace" in (new / "out" / "run.html").read_text()
    assert (root / "run.cudaviz").read_text() == "older work"

    # A file that appears while the export waits is asked about too. This one takes several pieces.
    lab.start(2)
    export(lab, "run.json")
    expect(panel(lab)).to_contain_text("Waiting for the kernel to export")
    (new / "run.json").write_text("newer work")
    for step in range(3):
        Path(f"{gate}{step}").touch()
    expect(lab.page.locator(".jp-Dialog")).to_contain_text("run.json exists already")
    assert (new / "run.json").read_text() == "newer work"
    answer(lab, "Replace")
    expect(told(lab, f"Wrote {new.name}/run.json.")).to_be_visible()
    assert len(cudaviz.load(new / "run.json").allocator) > allocations
    assert shares_the_disk or sum(".json" in each.url for each in uploads) > 1
    assert {each.name for each in new.glob("run*")} == {"run.cudaviz", "run.json"}


def test_export_refuses_a_name_that_it_cannot_write(lab):
    (lab.server.root / "folder.html").mkdir()
    lab.new_notebook("")
    export(lab, "nothing.html")
    expect(told(lab, "There is nothing to export. Start recording")).to_be_visible()
    for name, why in (
        ("report.txt", "End its name with .html"),
        ("missing/run.html", "The folder missing does not exist"),
        ("folder.html", "It is a folder"),
        ("../run.html", "outside"),
        ("~/run.html", "outside"),
    ):
        export(lab, name)
        expect(told(lab, f"Could not export {name}.")).to_contain_text(why)
