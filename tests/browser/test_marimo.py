"""The widget in marimo's real editor, which has no IPython and its own host for widgets."""

import importlib.util
import subprocess
from pathlib import Path

import pytest
from browser.marimo_server import MARIMO, editing, environment
from browser.viewer import Viewer
from playwright.sync_api import expect
from support import samples
from support.sketch import EPOCH, MS

import cudaviz

pytestmark = pytest.mark.slow

NOTEBOOK = f"""import marimo

app = marimo.App(width="medium")

@app.cell
def _():
    import cudaviz
    import marimo as mo
    trace = cudaviz.load("solver.cudaviz")
    again = mo.ui.button(value=0, on_click=lambda count: count + 1, label="Again")
    again
    return again, cudaviz, mo, trace

@app.cell
def first(again, mo, trace):
    mo.vstack([f"Run {{again.value}}", trace.show()])

@app.cell
def reactive(mo, trace):
    view = mo.ui.anywidget(trace.show())
    view
    return (view,)

@app.cell
def selected(mo, view):
    mo.md(" ".join(view.selected.launches.kernel))

@app.cell
def _(mo, trace):
    plain = trace.show()
    def _select(_):
        plain.selection = ({EPOCH + 10 * MS}, {EPOCH + 30 * MS})
    select = mo.ui.button(on_click=_select, label="Select from Python")
    select
    return (plain,)

@app.cell
def bare(plain):
    plain

@app.cell
def replayed(trace):
    trace.replay(seconds=1)

@app.cell
def recorded(cudaviz):
    import numpy as np
    with cudaviz.record() as recording:
        kept = np.ones(2**23)
    recording.trace.show()
"""


@pytest.fixture
def notebook(tmp_path):
    cudaviz.Trace(samples.solver()).save(tmp_path / "solver.cudaviz")
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    return tmp_path / "notebook.py"


def test_views_work_in_the_editor(page, notebook):
    def cell(name):
        return page.locator(f"[data-cell-name={name}]")

    def viewer(name):
        return Viewer(page, cell(name)).wait()

    # The system stays light, so only marimo's own setting can darken the viewer.
    with editing(notebook, theme="dark") as url:
        page.goto(url)
        expect(viewer("bare").figure("GPU busy")).to_have_text("49 ms")
        expect(viewer("replayed").figure("GPU busy")).to_have_text("49 ms")
        expect(viewer("replayed").root.locator(".status")).to_have_text("Replay")
        expect(viewer("bare").root).to_have_css("background-color", "rgb(20, 23, 28)")

        block = viewer("recorded").table("Live blocks")[0]
        assert "kept = np.ones(2**23)" in block["Allocated by"]

        viewer("reactive").drag(43 * MS, 56 * MS)
        expect(cell("selected").locator(".markdown")).to_have_text("smooth gather gather")
        page.get_by_role("button", name="Select from Python").click()
        expect(viewer("bare").root).to_contain_text("Selected from 10 ms to 30 ms")

        cells, whole = page.locator(".marimo-cell").count(), viewer("bare").span
        viewer("bare").press(*"wwdda")
        start, end = viewer("bare").span
        assert end - start < whole[1] - whole[0]
        viewer("bare").root.get_by_role("searchbox").press_sequentially("gather")
        expect(viewer("bare").root.get_by_role("status")).to_have_text("4 launches match")
        assert page.locator(".marimo-cell").count() == cells

        # A cell that runs again loses its widgets, and the other cells must not need them.
        page.get_by_role("button", name="Again").click()
        expect(cell("first")).to_contain_text("Run 1")
        viewer("first")
        page.reload()
        for name in ("first", "reactive", "bare"):
            expect(viewer(name).figure("GPU busy")).to_have_text("49 ms")
        expect(viewer("reactive").root).to_contain_text("Selected from")


def test_an_exported_page_has_the_picture(page, notebook):
    exported = notebook.with_suffix(".html")
    command = [*MARIMO, "export", "html", notebook.name, "--output", exported]
    subprocess.run(command, cwd=notebook.parent, env=environment(notebook.parent), check=True)
    # The page would take marimo's own files from the internet.
    page.context.set_offline(True)
    page.route(lambda url: url.startswith("http"), _from_marimos_package)
    page.goto(exported.as_uri())
    expect(page.get_by_text("peak 224 MiB on the GPU, 6 launches")).to_have_count(4)


def _from_marimos_package(route):
    name = route.request.url.partition("/dist/")[2]
    file = Path(importlib.util.find_spec("marimo").origin).parent / "_static" / name
    if file.is_file():
        route.fulfill(path=file, headers={"Access-Control-Allow-Origin": "*"})
    else:
        route.abort()
