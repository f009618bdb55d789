"""The Source view of a report, and the margin of a cell in JupyterLab."""

import re

import pytest
from playwright.sync_api import expect
from support.sketch import MS, MiB, Sketch

pytestmark = pytest.mark.slow

FILLER = [f"limit_{number} = {number}" for number in range(40)]
LINES = ["# <b>by hand</b>", "data = load()", "result = solve(data)", *FILLER]
LINES += ["def solve(data):", "    return data @ data"]
SOLVER = """def solve():
    scratch = np.ones(2**21)
    time.sleep(0.3)"""
RUN = """
%config InteractiveShell.cache_size = 5
kept = np.ones(2**20)
solve()
time.sleep(0.2)
time.sleep(0.2)"""

_ROWS = """rows => Object.fromEntries(rows.map((row) => [
  row.querySelector("code").textContent,
  [...row.querySelectorAll(":scope > span")].map((cost) => cost.textContent)]))"""
# By the line that each is drawn beside.
_MARGIN = """(cell, figure) => [...cell.querySelectorAll(".cm-line")].flatMap((line) => {
  const { top, bottom } = line.getBoundingClientRect();
  const middle = (box) => box.top + box.height / 2;
  return [...cell.querySelectorAll(`.cudaviz-${figure} span`)]
    .filter((span) => top < middle(span.getBoundingClientRect()))
    .filter((span) => middle(span.getBoundingClientRect()) < bottom)
    .map(() => line.textContent);
})"""


def script(text):
    sketch = Sketch({n: LINES[n - 1] for n in (2, 3, 45)}, unit=MiB)
    sketch.add("texts", file="/job/train.py", text=text)
    sketch.work(2, 100 * MS).alloc(2, 1, 64).pause(100 * MS)
    with sketch.call(3, "solve"):
        sketch.alloc(45, 2, 32).launch(45, 200 * MS).sync(45).free(45, 2, 32)
    return sketch


def rows(viewer):
    return viewer.settle().root.locator(".source .line:not(.heads)").evaluate_all(_ROWS)


def test_a_file_has_bars_beside_its_lines_and_follows_the_selection(open_report):
    viewer = open_report(script("\n".join(LINES)).tables())
    panel = viewer.tab("Source")
    shown = rows(viewer)
    assert shown["# <b>by hand</b>"] == ["", "", ""]
    assert shown["data = load()"] == ["100 ms", "", "64 MiB"]
    assert shown["result = solve(data)"][1:] == shown[LINES[-1]][1:] == ["200 ms", "32 MiB"]
    assert "def solve(data):" in shown and FILLER[20] not in shown
    panel.get_by_role("button", name=re.compile(r"Show \d+ lines")).click()
    assert list(rows(viewer)) == LINES
    assert not viewer.clipped()

    viewer.drag(50 * MS, 150 * MS)
    shown = rows(viewer)
    assert re.fullmatch(r"(49|50)(\.\d)? ms", shown["data = load()"][0])
    assert (shown["data = load()"][1], shown[LINES[-1]]) == ("64 MiB", ["", ""])


def test_a_finding_stands_under_its_line(open_report):
    sketch = script("\n".join(LINES))
    sketch.refuse(3, 2**20, 500 * MS, device_total=1024, device_free=1024)
    remark = open_report(sketch.tables()).tab("Source").locator(".in-place.error")
    assert remark.evaluate("node => node.previousSibling.lastChild.textContent") == LINES[2]
    remark.locator("summary").click()
    expect(remark.get_by_text("Fix", exact=True)).to_be_visible()


def test_a_text_that_is_not_what_ran_gives_way_to_the_recorded_lines(open_report):
    viewer = open_report(script("\n".join(["# edited since", *LINES])).tables())
    expect(viewer.tab("Source")).to_contain_text("only the lines that were recorded")
    assert list(rows(viewer)) == [LINES[1], LINES[2], LINES[-1]]


def test_a_report_without_source_has_no_such_view(open_report):
    viewer = open_report(script("\n".join(LINES)).tables(), source=False)
    assert "Source" not in viewer.root.get_by_role("tab").all_inner_texts()


def expect_margin(lab, index, figure, lines):
    script = f"([cell, figure, lines]) => ({_MARGIN})(cell, figure).join() === lines.join()"
    lab.page.wait_for_function(script, arg=[lab.cell(index).element_handle(), figure, lines])


def test_the_margin_follows_edits_and_can_be_hidden(lab):
    lab.new_notebook(
        "%load_ext cudaviz\nimport time, numpy as np", SOLVER, RUN, "x = np.ones(2**18)"
    )
    for index in range(3):
        lab.run(index)
    expect_margin(lab, 2, "peak_bytes", ["kept = np.ones(2**20)", "solve()"])
    expect(lab.cell(2).locator(".cudaviz-peak_bytes span")).to_have_text(["8 MiB", "16 MiB"])
    expect_margin(lab, 1, "peak_bytes", ["    scratch = np.ones(2**21)"])
    times = lab.cell(2).locator(".cudaviz-host_ns span")
    expect(times.last).to_have_text(re.compile(r"[\d.]+ m?s host"))
    before = times.count()

    # One of two lines that read the same goes, a line comes, and another changes.
    keys = lab.page.keyboard
    lab.cell(2).locator(".cm-line").nth(4).click(position={"x": 5, "y": 5})
    for key in ("Home", "Shift+ArrowDown", "Delete"):
        keys.press(key)
    expect(times).to_have_count(before - 1)
    for key in ("Control+Home", "Enter", "ArrowDown", "ArrowDown", "End", "#"):
        keys.press(key)
    expect_margin(lab, 2, "peak_bytes", ["solve()"])
    keys.press("Backspace")
    expect_margin(lab, 2, "peak_bytes", ["kept = np.ones(2**20)", "solve()"])

    # The cell's toolbar does not cover the figures of a first line.
    lab.run(3)
    figure = lab.cell(3).locator(".cudaviz-peak_bytes span")
    expect(figure).to_have_text("2 MiB")
    figure.hover()

    lab.command("cudaviz:toggle-margin")
    expect(lab.page.locator(".cudaviz-margin span")).to_have_count(0)
    lab.command("cudaviz:toggle-margin")
    expect_margin(lab, 2, "peak_bytes", ["kept = np.ones(2**20)", "solve()"])
