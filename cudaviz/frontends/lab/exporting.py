"""The kernel's side of Export, which labextension/lab/export.ts calls."""

import base64
import os
import secrets
import tempfile
from pathlib import Path
from typing import BinaryIO

from cudaviz._trace import Trace
from cudaviz.errors import RecordingError
from cudaviz.frontends.lab.folders import identity
from cudaviz.frontends.lab.link import Link

_WRITERS = {".html": Trace.to_html, ".cudaviz": Trace.save, ".json": Trace.to_perfetto}
_PIECE_BYTES = 1 << 20
# They have no names, so they go with the kernel even if the browser never comes back for them.
_files_to_fetch: dict[str, BinaryIO] = {}


def export(name: str, may_replace: bool, root: str, root_identity: str) -> str:
    """Write `name` under the server's folder `root`, and answer "written" or "exists".

    A kernel that does not see that folder answers with a ticket for `read`.
    """
    if Link.current is None or Link.current.notebook.recording is None:
        raise RecordingError("There is nothing to export. Start recording, then run a cell.")
    path = Path(root, name)
    write, notebook = _WRITERS[path.suffix], Link.current.notebook
    if identity(root) == root_identity:
        if os.path.lexists(path) and not may_replace:
            return "exists"
        write(notebook.trace(), path)
        return "written"
    ticket = secrets.token_hex(4)
    with tempfile.TemporaryDirectory(prefix="cudaviz-") as folder:
        path = Path(folder, path.name)
        write(notebook.trace(), path)
        _files_to_fetch[ticket] = path.open("rb")
    return ticket


def read(ticket: str) -> str:
    """The file's next piece in base64, which is empty at its end."""
    if ticket not in _files_to_fetch:
        raise RecordingError("The kernel was restarted meanwhile.")
    piece = _files_to_fetch[ticket].read(_PIECE_BYTES)
    return base64.b64encode(piece).decode()


def discard(ticket: str) -> None:
    if file := _files_to_fetch.pop(ticket, None):
        file.close()
