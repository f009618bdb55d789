"""Cells for the extension's tests, and finding what it shows."""

from browser.viewer import Viewer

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


def expect_selected(lab, text):
    lab.page.wait_for_function("text => getSelection().toString().trim() === text", arg=text)
