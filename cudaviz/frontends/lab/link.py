"""The comm between a kernel and the extension. labextension/lab/link.ts is its other end."""

import threading
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from IPython.core.interactiveshell import InteractiveShell

from cudaviz.frontends.lab.follower import Follower
from cudaviz.frontends.notebook import NotebookRecorder

TARGET = "cudaviz"
# A busy kernel reads no comm message. It does answer this on its control channel, and the server
# does not then take it for idle. So the extension speaks in this request's metadata.
_REQUEST = "comm_info_request"


class Link:
    """Opens the comm unasked: after Run All, the browser's request could wait behind every cell.

    A front end without the extension closes it, and then nothing more is done for it.
    """

    current: ClassVar["Link | None"] = None

    def __init__(self, shell: InteractiveShell, kernel: Any, notebook: NotebookRecorder) -> None:
        self.notebook = notebook
        self._shell: Any = shell
        self._kernel = kernel
        self._comm: Any = None
        self._follower: Follower | None = None
        self._followed: object = None
        self._offered = self._watched = False
        # The control channel has a thread of its own.
        self._lock = threading.RLock()
        Link.current = self
        notebook.on_change(self._follow)
        shell.events.register("pre_run_cell", self._offer)
        tables = (self._kernel.shell_handlers, self._kernel.control_handlers)
        self._usual_handlers = [(table, table[_REQUEST]) for table in tables]
        for table, usual in self._usual_handlers:
            table[_REQUEST] = partial(self._answer, usual)
        self._offer()

    def open(self) -> None:
        with self._lock:
            if self._follower is not None:
                return
            self._offered = True
            self._comm = comm = _open_comm()
            comm.on_close(self._on_refusal)
            self._follower = Follower(lambda message, buffers: comm.send(message, buffers=buffers))
            self._follow()

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._offer)
        for table, usual in self._usual_handlers:
            table[_REQUEST] = usual
        with self._lock:
            Link.current = None
            if self._follower is not None:
                self._stop_following()
                self._comm.send({"type": "unloaded"})
                self._comm.close()

    def _offer(self, *_: object) -> None:
        request = self._shell.get_parent() or {}
        # Only a notebook's editor names its cells. A script that runs notebooks has no extension.
        if not self._offered and "cellId" in request.get("metadata", {}):
            self.open()

    def _follow(self) -> None:
        with self._lock:
            recording = self.notebook.recording
            if self._follower is not None and recording is not self._followed:
                self._followed = recording
                self._follower.follow(None if recording is None else recording.feed)

    def _answer(self, usual: Callable[..., object], stream: Any, ident: Any, request: Any) -> Any:
        watch = request["metadata"].get(TARGET)
        with self._lock:
            if not isinstance(watch, dict) or Link.current is not self:
                return usual(stream, ident, request)
            self._watched = True
            self.open()
            assert self._follower is not None
            self._follower.watch(shown=bool(watch.get("shown")), resend=bool(watch.get("resend")))
            if self._followed is None:
                self._follower.follow(None)
            reply = {"status": "ok", "comms": {self._comm.comm_id: {"target_name": TARGET}}}
        self._kernel.session.send(stream, "comm_info_reply", reply, request, ident)
        return None

    def _on_refusal(self, *_: object) -> None:
        with self._lock:
            # A console on the same kernel closes the comm too, while the extension listens.
            if not self._watched:
                self._stop_following()

    def _stop_following(self) -> None:
        follower, self._follower = self._follower, None
        self._followed = None
        if follower is not None:
            follower.close()


def _open_comm() -> Any:
    import ipykernel.comm.comm

    # A reloaded page knows the comm's messages by how its id starts.
    names = {"target_name": TARGET, "comm_id": f"{TARGET}-{uuid.uuid4().hex}"}
    # Later releases leave comms to a package of their own, and warn of this class.
    if not hasattr(ipykernel.comm.comm, "BaseComm"):
        return ipykernel.comm.Comm(**names)
    import comm

    return comm.create_comm(**names)
