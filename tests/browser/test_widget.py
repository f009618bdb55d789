"""The widget in a real JupyterLab. It needs no cudaviz extension, so this server has none."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from browser.lab import Lab, LabServer
from browser.widget import (
    GROWING,
    grow_in_a_busy_cell,
    reload_in_a_busy_cell,
    saved_picture,
    showing,
)
from playwright.sync_api import expect
from support import samples
from support.paths import CHECKOUT
from support.sketch import EPOCH, MS

import cudaviz

pytestmark = pytest.mark.slow

COLAB = (
    *("ipython==7.34.0", "ipykernel==6.17.1", "ipywidgets==7.7.1", "anywidget==0.9.21"),
    *("pandas==2.2.3", "numpy==2.1.3"),
    # Colab's own page cannot be installed. These are a front end for ipywidgets 7.
    *("jupyterlab==3.5.3", "jupyterlab-widgets==1.1.11"),
)
PYPROJECT = CHECKOUT / "pyproject.toml"
# Jupyter interrupts a kernel before it ends it, which would finish the view in good order.
UNENDING = """import os, pathlib, signal, time
import numpy as np
pathlib.Path({pid!r}).write_text(str(os.getpid()))
signal.signal(signal.SIGINT, signal.SIG_IGN)
%load_ext cudaviz
get_ipython().run_cell_magic("cudaviz", "", "kept = np.ones(2**23); time.sleep(600)")
"""


@pytest.fixture(scope="module")
def lab_server(tmp_path_factory):
    saving = {"@jupyter-widgets/jupyterlab-manager/plugin": {"saveState": True}}
    with LabServer(tmp_path_factory.mktemp("lab"), extension=False, settings=saving) as server:
        cudaviz.Trace(samples.solver()).save(server.root / "solver.cudaviz")
        yield server


def end_the_cell(lab, viewer, folder):
    (folder / "second").touch()
    lab.wait_for_cell(1)
    expect(viewer.root.locator(".status")).to_be_hidden()
    assert "kept.append(np.ones(2**23))" in viewer.table("Live blocks")[0]["Allocated by"]


def test_the_plot_grows_during_a_busy_cell(lab, tmp_path):
    viewer = grow_in_a_busy_cell(lab, tmp_path)
    expect(viewer.root.locator(".status")).to_have_text("Live")
    still = lab.cell(1).locator(".cudaviz-still")
    expect(still).to_contain_text("still running")
    end_the_cell(lab, viewer, tmp_path)
    expect(still).not_to_contain_text("still running")
    expect(still).to_contain_text("peak 128 MiB in NumPy")
    expect(viewer.charts.locator(".legend").first).to_contain_text("In[2] line 6")


def test_the_saved_picture_is_completed_after_a_reload_in_a_busy_cell(lab, tmp_path):
    reload_in_a_busy_cell(lab, tmp_path)


def test_a_live_view_ends_with_its_kernel(lab, tmp_path):
    session = "jupyterapp.shell.currentWidget.sessionContext"

    def kill():
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        lab.page.locator(".jp-Dialog").get_by_role("button").last.click()

    ends = (
        lambda: lab.page.evaluate(f"{session}.restartKernel()"),
        kill,
        lambda: lab.page.evaluate(f"{session}.shutdown()"),
        lab.server.restart_kernels,
    )
    lab.new_notebook(*[UNENDING.format(pid=str(tmp_path / "pid"))] * len(ends))
    for index, end in enumerate(ends):
        if lab.page.evaluate(f"!{session}.session"):
            lab.page.evaluate(f"void {session}.changeKernel({{name: 'python3'}})")
        lab.wait_until_idle()
        lab.start(index)
        viewer = lab.viewer(index)
        expect(viewer.figure("Peak in NumPy")).to_have_text("64 MiB")
        expect(viewer.root.locator(".status")).to_have_text("Live")
        end()
        expect(viewer.root.locator(".status")).to_be_hidden()
        expect(viewer.root).to_contain_text("The kernel went away during this recording")
        expect(viewer.figure("Peak in NumPy")).to_have_text("64 MiB")
        assert "still running" in saved_picture(lab, index)["text/plain"]


def test_a_live_view_follows_until_the_user_zooms(lab, tmp_path):
    lab.new_notebook("%load_ext cudaviz", GROWING.format(folder=str(tmp_path)))
    lab.run(0)
    lab.start(1)
    viewer = lab.viewer(1)
    expect(viewer.figure("Peak in NumPy")).to_have_text("64 MiB")
    viewer.click(viewer.time_at(0.5))
    # Until the first zoom, the span grows with the cell.
    lab.page.keyboard.type("w")
    whole = viewer.span
    # To the notebook, D D would delete the cell and A would add one.
    lab.page.keyboard.type("wwdda")
    zoomed = viewer.span
    assert zoomed[1] - zoomed[0] < (whole[1] - whole[0]) / 2
    expect(lab.page.locator(".jp-NotebookPanel:visible .jp-Cell")).to_have_count(2)

    (tmp_path / "first").touch()
    expect(viewer.figure("Peak in NumPy")).to_have_text("128 MiB")
    assert viewer.span == zoomed
    viewer.button("Follow").click()
    assert viewer.span[1] > whole[1]
    assert lab.is_busy(1)


def test_it_works_on_colabs_versions(page, tmp_path):
    python = tmp_path / "colab" / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, python.parents[1]], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, "-r", PYPROJECT, *COLAB], check=True)
    link_package(next(python.parents[1].glob("lib/*/site-packages")))
    with LabServer(tmp_path, python, extension=False) as server:
        lab = Lab(page, server)
        viewer = grow_in_a_busy_cell(lab, tmp_path)
        end_the_cell(lab, viewer, tmp_path)
        expect(viewer.charts.locator(".legend").first).to_contain_text("In[2] line 6")


def link_package(folder):
    """Puts cudaviz in `folder`, built files included, wherever its installation keeps them."""
    for source in map(Path, cudaviz.__path__):
        for file in filter(Path.is_file, source.rglob("*")):
            link = folder / "cudaviz" / file.relative_to(source)
            if file.suffix != ".pyc" and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)


def test_the_selection_goes_both_ways(lab):
    lab.new_notebook(
        showing(),
        "print(*view.selected.launches.kernel)",
        f"view.selection = ({EPOCH + 10 * MS}, {EPOCH + 30 * MS})",
    )
    lab.run(0)
    viewer = lab.viewer(0).wait()
    viewer.drag(43 * MS, 56 * MS)
    lab.run(1)
    expect(lab.cell(1).locator(".jp-OutputArea-output")).to_have_text("smooth gather gather")
    lab.run(2)
    expect(viewer.root).to_contain_text("Selected from 10 ms to 30 ms")

    viewer.root.get_by_role("searchbox").click()
    lab.page.keyboard.type("gather")
    expect(viewer.root.get_by_role("status")).to_have_text("4 launches match")


def test_show_says_what_to_do_until_there_is_a_recording(lab):
    lab.new_notebook(
        "%load_ext cudaviz\n%cudaviz off\n%cudaviz clear\n%cudaviz show",
        "%cudaviz on\nimport numpy\nkept = numpy.ones(2**23)\n%cudaviz show",
    )
    lab.run(0)
    expect(lab.cell(0)).to_contain_text("Nothing has been recorded. Run `%cudaviz on`")
    lab.run(1)
    expect(lab.viewer(1).figure("Peak in NumPy")).to_have_text("64 MiB")


def test_the_theme_follows_jupyterlab(lab):
    lab.new_notebook(showing())
    lab.run(0)
    for theme, colour in (("Dark", "rgb(20, 23, 28)"), ("Light", "rgb(255, 255, 255)")):
        lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(lab.viewer(0).root).to_have_css("background-color", colour)


def test_a_replay_is_live_and_labelled(lab):
    lab.new_notebook("import cudaviz; cudaviz.load('solver.cudaviz').replay(seconds=1)")
    lab.run(0)
    viewer = lab.viewer(0)
    expect(viewer.figure("GPU busy")).to_have_text("49 ms")
    expect(viewer.root.locator(".status")).to_have_text("Replay")


def test_a_view_survives_a_reload_and_leaves_a_picture_without_a_kernel(lab):
    path = lab.new_notebook(showing(samples.PYTORCH / "leak.pickle"))
    lab.run(0)
    viewer, still = lab.viewer(0).wait(), lab.cell(0).locator(".cudaviz-still")
    expect(still).to_be_hidden()
    lab.save()
    lab.page.reload()
    expect(viewer.figure("Peak used")).to_have_text("894 MiB")
    expect(still).to_be_hidden()

    lab.page.goto("about:blank")
    lab.server.stop_kernels()
    # As it was saved, then as a stranger would open it: untrusted, and without the widgets' state.
    stranger = nbformat.read(path, 4)
    del stranger.metadata["widgets"]
    nbformat.write(stranger, path.with_name("stranger.ipynb"))
    for name in (path.name, "stranger.ipynb"):
        lab.open(name)
        lab.wait_until_idle()
        expect(still).to_contain_text("warning: leak at record_torch.py line 19")
        expect(still.locator("img")).to_be_visible()
        assert (
            still.locator("img").evaluate("image => image.decode().then(() => image.width)") > 500
        )


def test_twenty_views_share_one_copy_of_the_javascript(lab):
    received = []
    lab.page.on("websocket", lambda ws: ws.on("framereceived", lambda f: received.append(len(f))))
    path = lab.new_notebook(f"{showing()}\nfor _ in range(20):\n    display(trace.show())")
    lab.run(0)
    expect(lab.cell(0).locator(".cudaviz-view .charts")).to_have_count(20)
    lab.save()
    assert "widgets" in json.loads(path.read_text())["metadata"]
    assert path.stat().st_size < 3_000_000
    assert sum(size > 500_000 for size in received) == 1
