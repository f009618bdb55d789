"""The names and lines of cells, and the debugger, in a real JupyterLab."""

import re

import pytest
from browser.extension import LEAK
from browser.viewer import Viewer
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

LOAD = "%load_ext cudaviz\nimport asyncio, time\nimport numpy as np\nkept = []"


def warning(lab, index):
    return lab.cell(index).locator(".cudaviz-cell-line").get_by_role("button", name="leak")


def output(lab, index):
    return lab.cell(index).locator(".jp-OutputArea")


def run_as(lab, index, count):
    lab.start(index)
    expect(lab.cell(index).locator(".jp-InputPrompt")).to_have_text(f"[{count}]:")


def expect_cursor(lab, index, line):
    lab.page.wait_for_function(
        """([index, line]) => {
          const { activeCell, activeCellIndex } = jupyterapp.shell.currentWidget.content;
          const { start, end } = activeCell.editor.getSelection();
          return activeCellIndex === index && start.line + 1 === line && end.column > 0;
        }""",
        arg=[index, line],
    )


def test_a_cell_has_one_name_and_holders_do_not_list_themselves(lab):
    define = "def make():\n    return np.ones(2**20)"
    table = "trace = %cudaviz trace\ntrace.by_line()"
    lab.new_notebook(LOAD, define, "kept.append(make())", "%cudaviz holders", table)
    lab.command("cudaviz:show-panel")
    for count, index in enumerate((0, 1, 2, 2, 2), 1):
        run_as(lab, index, count)
    expect(warning(lab, 2)).to_have_text("warning: leak at In[2] line 2")

    run_as(lab, 1, 6)
    expect(warning(lab, 2)).to_have_text("warning: leak at In[6] line 2")
    expect(warning(lab, 2)).to_have_attribute("title", re.compile(r"^In\[6\] line 2 keeps"))
    expect(lab.page.locator(".cudaviz-panel")).to_contain_text("In[6] line 2 keeps more")
    run_as(lab, 4, 7)
    for count in (8, 9):
        run_as(lab, 3, count)
        expect(output(lab, 3)).to_contain_text("24 MiB in 3 blocks.")
    assert re.findall(r"(?:In|Out)\[\d+\]", output(lab, 3).inner_text()) == ["In[6]"] * 3


def test_warnings_jump_to_their_own_cell_and_line(lab):
    with_load = (
        f"{LOAD}\ndef grow():\n  for i in range(4):\n    b = np.ones(2**20)\n    kept.append(b + i)"
    )
    lines = {
        1: (LEAK, 4),
        2: (LEAK, 4),
        3: (f"%%time\n{LEAK}", 5),
        4: (f"%%capture\n\n{LEAK}", 6),
        5: (f"\n\n{LEAK}", 6),
        6: (f"%%prun -q\n{LEAK}", 5),
        7: (f"%%timeit -n1 -r1 global kept\n{LEAK}", 5),
    }
    lab.new_notebook(with_load, *(text for text, _ in lines.values()), "grow()")
    run_as(lab, 0, 1)
    for index, (_, line) in lines.items():
        run_as(lab, index, index + 1)
        expect(warning(lab, index)).to_have_text(f"warning: leak at In[{index + 1}] line {line}")
    for index, (_, line) in lines.items():
        warning(lab, index).click()
        expect_cursor(lab, index, line)
    run_as(lab, 8, 9)
    warning(lab, 8).click()
    expect_cursor(lab, 0, 8)


def test_a_widget_and_the_panel_agree_on_each_run_of_a_cell_that_awaits(lab):
    lab.new_notebook(LOAD, f"%%cudaviz\nawait asyncio.sleep(0.01)\n{LEAK}\nlen(kept)")
    lab.command("cudaviz:show-panel")
    panel = Viewer(lab.page, lab.page.locator(".cudaviz-panel"))
    run_as(lab, 0, 1)
    for count in (2, 3):
        run_as(lab, 1, count)
        expect(output(lab, 1).locator(".jp-OutputArea-executeResult pre")).to_have_text("8")
        for viewer in (lab.viewer(1), panel):
            expect(viewer.root).to_contain_text(f"In[{count}] line 6 keeps more each time: 32 MiB")
        expect(warning(lab, 1)).to_have_text(f"warning: leak at In[{count}] line 6")


class Debugger:
    """JupyterLab's own, by its button, its gutter and its commands."""

    def __init__(self, lab):
        self._lab = lab
        lab.page.locator(".jp-DebuggerBugButton:visible").click()
        expect(lab.page.locator(".jp-NotebookPanel[data-jp-debugger=true]")).to_be_visible()

    def break_at(self, index, line):
        cell = self._lab.cell(index)
        gutter = cell.locator(".cm-gutter.cm-breakpoint-gutter").bounding_box()
        row = cell.locator(".cm-line").nth(line - 1).bounding_box()
        self._lab.page.mouse.click(gutter["x"] + gutter["width"] / 2, row["y"] + row["height"] / 2)
        expect(cell.locator("[aria-label=Breakpoint]:visible")).to_have_count(1)

    def expect_stop(self, index, text):
        expect(self._lab.cell(index).locator(".jp-DebuggerEditor-highlight")).to_have_text(text)

    def do(self, command):
        self._lab.page.wait_for_function(f"jupyterapp.commands.isEnabled('debugger:{command}')")
        self._lab.command(f"debugger:{command}")


def test_the_debugger_stops_in_a_watched_cell_and_never_in_cudaviz(lab):
    watched = "%%cudaviz\na = np.ones(2**20)\nawait asyncio.sleep(0)\nb = 2"
    lab.new_notebook(LOAD, watched, "c = np.ones(2**20)\nd = 4")
    run_as(lab, 0, 1)
    debugger = Debugger(lab)
    debugger.break_at(1, 2)
    lab.start(1)
    for text in watched.split("\n")[1:]:
        debugger.expect_stop(1, text)
        debugger.do("next")
    lab.wait_for_cell(1)
    lab.viewer(1).wait()

    # As without cudaviz, the step past a cell's end stops where the next one begins.
    lab.start(2)
    for text in ("c = np.ones(2**20)", "d = 4"):
        debugger.expect_stop(2, text)
        debugger.do("next")
    lab.wait_for_cell(2)
    expect(lab.cell(2).locator(".cudaviz-cell-line")).to_have_text("peak 16 MiB in NumPy")
