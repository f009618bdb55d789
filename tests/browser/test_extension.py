"""The JupyterLab extension's panel, lines and jumps, on real NumPy recordings."""

import os
from pathlib import Path

import pytest
from browser.extension import (
    IN_STEPS,
    LEAK,
    LOAD,
    expect_selected,
    line,
    palette,
    panel,
    panel_viewer,
)
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

WATCH_THE_PANEL = """new MutationObserver(() => {
  const text = document.querySelector(".cudaviz-panel")?.textContent ?? "";
  window.saidNotRecorded ||= text.includes("not being recorded");
}).observe(document, { childList: true, characterData: true, subtree: true })"""
SERVERS_VIEW_OF_THE_KERNEL = """async () => {
  const { kernels } = jupyterapp.serviceManager;
  await kernels.refreshRunning();
  return [...kernels.running()][0].execution_state;
}"""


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


def test_the_panel_follows_a_restart_from_another_page(lab):
    deaf = "import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\ntime.sleep(600)"
    lab.new_notebook(LOAD, f"a = np.ones(2**20)\n{deaf}")
    lab.command("cudaviz:show-panel")
    lab.start(0)
    lab.start(1)
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")

    lab.server.restart_kernels()
    expect(panel(lab)).to_contain_text("ipynb is not being recorded")
    lab.start(0)
    lab.start(1)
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


def test_after_a_reload_the_panel_is_live_while_the_cell_is_still_busy(lab, gate):
    path = lab.new_notebook(
        f"{LOAD}\ngate = {gate!r}", "small = np.ones(2**17); del small", IN_STEPS
    )
    lab.command("notebook:run-all-cells")
    lab.command("cudaviz:show-panel")
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")
    lab.save()
    lab.page.add_init_script(WATCH_THE_PANEL)
    lab.open(path.name)
    lab.command("cudaviz:show-panel")
    expect(line(lab, 1)).to_have_text("peak 1 MiB in NumPy")
    for step, size in enumerate(("8 MiB", "16 MiB", "24 MiB")):
        expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text(size)
        assert lab.page.evaluate(SERVERS_VIEW_OF_THE_KERNEL) == "busy"
        Path(f"{gate}{step}").touch()
    expect(line(lab, 2)).to_have_text("peak 24 MiB in NumPy")
    assert not lab.page.evaluate("window.saidNotRecorded")


def test_the_panel_says_that_it_waits_for_a_kernel_that_cannot_answer(lab, gate):
    os.mkfifo(gate)
    # PyDLL keeps the GIL, here until the test opens the pipe.
    stuck = f"import ctypes\nctypes.PyDLL(None).system({f'touch {gate}.in; cat {gate}'.encode()})"
    path = lab.new_notebook(f"{LOAD}\na = np.ones(2**20)", stuck)
    lab.run(0)
    lab.start(1)
    while not os.path.exists(f"{gate}.in"):
        assert lab.page.evaluate(SERVERS_VIEW_OF_THE_KERNEL) != "dead"
    try:
        lab.save()
        lab.page.add_init_script(WATCH_THE_PANEL)
        lab.open(path.name)
        lab.command("cudaviz:show-panel")
        expect(panel(lab)).to_contain_text("Waiting for the kernel to say whether")
        expect(panel(lab).get_by_role("button", name="Start")).to_be_hidden()
    finally:
        Path(gate).write_text("")
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")
    assert not lab.page.evaluate("window.saidNotRecorded")


def test_the_panel_follows_a_kernel_that_a_console_had_first(lab):
    lab.new_notebook(LOAD, "a = np.ones(2**20)")
    lab.page.evaluate(
        """async () => {
          const notebook = jupyterapp.shell.currentWidget;
          const console = await jupyterapp.commands.execute(
            "console:create", { kernelPreference: { name: "python3" } });
          await console.sessionContext.ready;
          await notebook.sessionContext.changeKernel(console.sessionContext.session.kernel.model);
          jupyterapp.shell.activateById(notebook.id);
        }"""
    )
    lab.cell(0).click()
    lab.wait_until_idle()
    lab.command("cudaviz:show-panel")
    lab.run(0)
    expect(panel(lab).get_by_role("button", name="Stop")).to_be_visible()
    lab.run(1)
    expect(panel_viewer(lab).figure("Peak in NumPy")).to_have_text("8 MiB")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(panel(lab)).to_contain_text("is not connected to a kernel")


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
