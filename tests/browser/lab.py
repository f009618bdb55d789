"""Starting JupyterLab, and driving a notebook in it."""

import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request

import nbformat
from browser.viewer import Viewer
from playwright.sync_api import expect
from support.paths import CHECKOUT

BUILT_EXTENSION = CHECKOUT / "labextension" / "dist"
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


class LabServer:
    """JupyterLab on a free local port, with settings of its own. It serves the folder `root`."""

    module = "jupyterlab"

    def __init__(self, folder, python=sys.executable, extension=True, settings=None):
        self.root = folder / "notebooks"
        self.token = secrets.token_hex(16)
        self._folder, self._python, self._extension = folder, python, extension
        self._settings = SETTINGS | (settings or {})

    def __enter__(self):
        folder = self._folder
        self.root.mkdir()
        for name, values in self._settings.items():
            self._write(f"settings/{name}.jupyterlab-settings", values)
        page = {"exposeAppInBrowser": True, "disabledExtensions": {"cudaviz": not self._extension}}
        self._write("config/labconfig/page_config.json", page)
        if self._extension and BUILT_EXTENSION.is_dir():
            (folder / "data" / "labextensions").mkdir(parents=True)
            (folder / "data" / "labextensions" / "cudaviz").symlink_to(BUILT_EXTENSION)
            config = json.loads((BUILT_EXTENSION.parent / "lab" / "server-config.json").read_text())
            self._write("config/jupyter_server_config.d/cudaviz.json", config)
        homes = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_PATH": "data",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
            f"--IdentityProvider.token={self.token}",
            "--LabApp.extension_manager=readonly",
        ]
        with (folder / "server.log").open("w") as log:
            self._process = subprocess.Popen(
                [self._python, "-m", self.module, *options],
                cwd=self.root,
                env=os.environ | {name: str(folder / path) for name, path in homes.items()},
                stdout=log,
                stderr=log,
            )
        try:
            self.url = self._wait_for_url()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait(60)

    def page_of(self, name):
        return f"lab/workspaces/{secrets.token_hex(4)}/tree/{name}"

    def stop_kernels(self):
        for session in json.loads(self._request("api/sessions")):
            self._request(f"api/sessions/{session['id']}", "DELETE")

    def restart_kernels(self):
        for kernel in json.loads(self._request("api/kernels")):
            self._request(f"api/kernels/{kernel['id']}/restart", "POST")

    def _write(self, name, values):
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))

    def _wait_for_url(self):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            for path in self._folder.glob("runtime/jpserver-*.json"):
                if (text := path.read_text()).endswith("}"):
                    return json.loads(text)["url"]
            time.sleep(0.2)
        raise RuntimeError(
            f"JupyterLab did not start:\n{(self._folder / 'server.log').read_text()}"
        )

    def _request(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(self.url + path, headers=headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read()


class NotebookServer(LabServer):
    """Jupyter Notebook 7, which is built of JupyterLab's parts and is driven alike."""

    module = "notebook"

    def page_of(self, name):
        return f"notebooks/{name}" if name else "tree"


class Lab:
    """One browser tab on a LabServer."""

    def __init__(self, page, server):
        self.page, self.server = page, server

    def new_notebook(self, *cells):
        """Opens a notebook of these cells, none of them run, and returns its path."""
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        path = self.server.root / f"{secrets.token_hex(4)}.ipynb"
        nbformat.write(notebook, path)
        self.open(path.name)
        self.wait_until_idle()
        return path

    def open(self, name=""):
        self.page.goto(f"{self.server.url}{self.server.page_of(name)}?token={self.server.token}")
        self.page.wait_for_function("window.jupyterapp?.restored.then(() => true)")

    def command(self, name, **arguments):
        """Starts a command, without waiting for it to end."""
        script = "([name, args]) => { jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def cell(self, index):
        return self.page.locator(".jp-NotebookPanel:visible .jp-Cell").nth(index)

    def start(self, index):
        self.page.evaluate(
            "index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index
        )
        self.command("notebook:run-cell")

    def run(self, index):
        self.start(index)
        self.wait_for_cell(index)

    def wait_for_cell(self, index):
        prompt = self.cell(index).locator(".jp-InputPrompt")
        expect(prompt).not_to_have_text(["[ ]:"])
        expect(prompt).not_to_have_text(["[*]:"])

    def is_busy(self, index):
        return self.cell(index).locator(".jp-InputPrompt").inner_text() == "[*]:"

    def wait_until_idle(self):
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
        )

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def viewer(self, index):
        return Viewer(self.page, self.cell(index))
