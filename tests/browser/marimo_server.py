"""Starting marimo's editor on one notebook."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

MARIMO = (sys.executable, "-m", "marimo")


def environment(folder):
    """Keeps the user's own settings out."""
    homes = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME")
    return os.environ | {name: str(folder / name) for name in homes}


@contextmanager
def editing(notebook, theme="system"):
    """Yields the address of the editor, which runs every cell when it is opened."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token, log = secrets.token_hex(16), notebook.with_suffix(".log")
    settings = f'[display]\ntheme = "{theme}"\n[runtime]\nauto_instantiate = true\n'
    notebook.with_name(".marimo.toml").write_text(settings)
    options = ["--headless", "--skip-update-check", f"--port={port}", f"--token-password={token}"]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*MARIMO, "edit", *options, notebook.name],
            cwd=notebook.parent,
            env=environment(notebook.parent),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        while not _listens(port):
            assert process.poll() is None, f"marimo did not start:\n{log.read_text()}"
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/?access_token={token}"
    finally:
        process.terminate()
        process.wait(60)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
