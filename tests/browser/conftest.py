"""A real browser, on reports and on a real JupyterLab."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from browser.lab import Lab, LabServer
from browser.viewer import Viewer
from playwright.sync_api import expect, sync_playwright

from cudaviz.analysis.analysis import Analysis
from cudaviz.views.html.report import write_report

PATIENCE_MS = 60_000
# The first draws the same pages, without the windows around them.
BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser")


def pytest_itemcollected(item):
    if "open_report" in item.fixturenames:
        item.add_marker("report")


def launch_chromium(playwright):
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None and not Path(playwright.chromium.executable_path).exists():
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=PATIENCE_MS)
        if firefox := os.environ.get("TEST_FIREFOX"):
            # This channel drives Mozilla's own build, where the default needs Playwright's.
            browser = playwright.firefox.launch(channel="moz-firefox", executable_path=firefox)
        else:
            browser = launch_chromium(playwright)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1280, "height": 1400})
    context.set_default_timeout(PATIENCE_MS)
    yield context.new_page()
    context.close()


@pytest.fixture
def open_report(page, tmp_path):
    """Opens the report of some Tables with the network off. Any error or request fails the test."""
    problems = []
    page.context.set_offline(True)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))

    def open_report(tables, **options):
        path = tmp_path / "report.html"
        write_report(Analysis(tables), path, **options)
        page.goto(path.as_uri())
        return Viewer(page).wait()

    yield open_report
    assert not problems


@pytest.fixture(scope="package")
def lab_server(tmp_path_factory):
    with LabServer(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture
def lab(page, lab_server):
    yield Lab(page, lab_server)
    page.close()
    lab_server.stop_kernels()
