"""What the widget is put through both in JupyterLab and in Notebook 7."""

import nbformat
from playwright.sync_api import expect

# Each step waits for the test, so whatever the page shows by then came during the busy cell.
GROWING = """%%cudaviz
import os
import numpy as np
kept = []
for step in ("first", "second"):
    kept.append(np.ones(2**23))
    while not os.path.exists({folder!r} + "/" + step):
        sum(range(10_000))
"""


def showing(path="solver.cudaviz"):
    return f"import cudaviz\ntrace = cudaviz.load({str(path)!r})\nview = trace.show()\nview"


def grow_in_a_busy_cell(lab, folder):
    """Leaves the second cell busy, with both of its arrays drawn."""
    lab.new_notebook("%load_ext cudaviz", GROWING.format(folder=str(folder)))
    lab.run(0)
    lab.start(1)
    viewer = lab.viewer(1)
    expect(viewer.figure("Peak in NumPy")).to_have_text("64 MiB")
    assert "128 MiB" not in viewer.memory_ticks()
    before, outline = viewer.span, viewer.memory_outline()
    (folder / "first").touch()
    expect(viewer.figure("Peak in NumPy")).to_have_text("128 MiB")
    expect(viewer.root.locator(".memory .tick").filter(has_text="128 MiB")).to_have_count(1)
    assert viewer.span[1] > before[1]
    assert viewer.memory_outline() != outline
    assert lab.is_busy(1)
    return viewer


def saved_picture(lab, index):
    lab.save()
    name = lab.page.evaluate("jupyterapp.shell.currentWidget.context.path")
    return nbformat.read(lab.server.root / name, 4).cells[index].outputs[-1].data


def reload_in_a_busy_cell(lab, folder, has_extension=False):
    viewer = grow_in_a_busy_cell(lab, folder)
    assert "nothing recorded" not in saved_picture(lab, 1)["text/plain"]
    lab.page.reload()
    still = lab.cell(1).locator(".cudaviz-still")
    expect(still).to_contain_text("still running")
    if has_extension:
        expect(still).not_to_have_text(still.text_content())
        expect(still).to_contain_text("still running")
    (folder / "second").touch()
    expect(viewer.figure("Peak in NumPy")).to_have_text("128 MiB")
    expect(viewer.root.locator(".status")).to_be_hidden()
    expect(still).not_to_contain_text("still running")
    for form in saved_picture(lab, 1).values():
        assert "peak 128 MiB in NumPy" in form
        assert "still running" not in form
