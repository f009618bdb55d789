"""The widget in a real JupyterLab, without the cudaviz extension."""

from pathlib import Path

from playwright.sync_api import expect

PROFILE = Path(__file__).parents[1] / "data" / "pytorch" / "profile.json.gz"


def test_scratch(lab):
    lab.page.on("pageerror", lambda e: print("ERR", e))
    lab.page.on("console", lambda e: e.type == "error" and print("con", e.text))
    path = lab.new_notebook(
        f"import cudaviz; t = cudaviz.load({str(PROFILE)!r}); v = t.show(); v",
        "from cudaviz.views.replay import replay; replay(t._tables, cudaviz.Trace, 8);",
    )
    lab.run(0)
    lab.page.wait_for_timeout(3000)
    lab.page.screenshot(path="/tmp/v/0.png")
    lab.start(1)
    lab.page.wait_for_timeout(6000)
    lab.cell(1).screenshot(path="/tmp/v/1.png")
    lab.wait_for_cell(1)
    lab.save()
    lab.page.reload()
    expect(lab.viewer(1).charts).to_be_visible()
    lab.page.goto("about:blank")
    lab.server.stop_kernels()
    lab.open(path.name)
    lab.page.wait_for_timeout(5000)
    lab.page.screenshot(path="/tmp/v/2.png")
