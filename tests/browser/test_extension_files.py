"""Opening trace files in JupyterLab."""

import gzip
import pickle
import shutil
import urllib.error
import urllib.request
from fractions import Fraction

import pytest
from browser.extension import (
    LEAK,
    LOAD,
    expect_selected,
)
from browser.viewer import Viewer
from playwright.sync_api import expect
from support.paths import PYTORCH

import cudaviz

pytestmark = pytest.mark.slow


def open_file_browser(lab):
    lab.page.goto(f"{lab.server.url}lab?reset&token={lab.server.token}")
    expect(lab.page.locator(".jp-Launcher")).to_be_visible()


def double_click(lab, name):
    lab.page.locator(".jp-DirListing-item").filter(has_text=name).dblclick()
    return lab.page.locator(".cudaviz-file:visible")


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


def test_a_gzipped_profile_opens_and_is_neither_saved_nor_copied(lab):
    folder = lab.server.root / "profiles"
    folder.mkdir()
    shutil.copy(PYTORCH / "profile.json.gz", folder / "run.v2.json.gz")
    (folder / "prices.json.gz").write_bytes(gzip.compress(b'{"tea": 3}'))
    (folder / "plain.json").write_text('{"tea": 3}')
    lab.new_notebook("")
    lab.command("filebrowser:go-to-path", path="profiles")
    trace = Viewer(lab.page, double_click(lab, "run.v2.json.gz"))
    launches = len(cudaviz.load(PYTORCH / "profile.json.gz").launches)
    expect(trace.figure("Launches")).to_have_text(f"{launches:,}")

    for command in ("docmanager:save", "docmanager:save-all"):
        lab.page.evaluate("name => jupyterapp.commands.execute(name)", command)
    expect(lab.page.locator(".jp-Dialog, .jp-toast-message")).to_have_count(0)
    lab.command("docmanager:save-as")
    expect(lab.page.locator(".jp-Dialog")).to_contain_text("Duplicate")
    lab.page.keyboard.press("Escape")

    alert = double_click(lab, "prices.json.gz").get_by_role("alert")
    expect(alert).to_contain_text("prices.json.gz is not a trace: it is JSON without")
    assert not list(folder.glob(".ipynb_checkpoints/*"))
    assert (folder / "run.v2.json.gz").read_bytes() == (PYTORCH / "profile.json.gz").read_bytes()
    double_click(lab, "plain.json")
    expect(lab.page.locator(".jp-RenderedJSON")).to_contain_text("tea")
