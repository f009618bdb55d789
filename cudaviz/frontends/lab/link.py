"""The comm between a kernel and the extension. labextension/lab/link.ts is its other end."""

from typing import Any, ClassVar

from IPython.core.interactiveshell import InteractiveShell

from cudaviz.frontends.lab.follower import Follower
from cudaviz.frontends.notebook import NotebookRecorder

TARGET = "cudaviz"


class Link:
    """Opens the comm unasked: after Run All, the browser's request would wait behind every cell.

    A front end without the extension closes it, and then nothing more is done for it.
    """

    current: ClassVar["Link | None"] = None

    def __init__(self, shell: InteractiveShell, notebook: NotebookRecorder) -> None:
        self.notebook = notebook
        self._shell: Any = shell
        self._comm: Any = None
        self._follower: Follower | None = None
        self._followed: object = None
        self._offered = False
        Link.current = self
        notebook.on_change(self._follow)
        shell.events.register("pre_run_cell", self._offer)
        self._offer()

    def open(self) -> None:
        if self._follower is not None:
            return
        self._offered = True
        self._comm = comm = _open_comm()
        comm.on_msg(self._receive)
        comm.on_close(self._stop_following)
        self._follower = Follower(lambda message, buffers: comm.send(message, buffers=buffers))
        self._follow()

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._offer)
        if self._follower is not None:
            self._stop_following()
            self._comm.close()
        Link.current = None

    def _offer(self, *_: object) -> None:
        request = self._shell.get_parent() or {}
        # Only a notebook's editor names its cells. A script that runs notebooks has no extension.
        if not self._offered and "cellId" in request.get("metadata", {}):
            self.open()

    def _follow(self) -> None:
        recording = self.notebook.recording
        if self._follower is not None and recording is not self._followed:
            self._followed = recording
            self._follower.follow(None if recording is None else recording.feed)

    def _receive(self, message: dict[str, Any]) -> None:
        data = message["content"]["data"]
        if self._follower is not None and data.get("type") == "watch":
            self._follower.watch(shown=bool(data.get("shown")), resend=bool(data.get("resend")))

    def _stop_following(self, *_: object) -> None:
        follower, self._follower = self._follower, None
        self._followed = None
        if follower is not None:
            follower.close()


def _open_comm() -> Any:
    import ipykernel.comm.comm

    # Later releases leave comms to a package of their own, and warn of this class.
    if not hasattr(ipykernel.comm.comm, "BaseComm"):
        return ipykernel.comm.Comm(target_name=TARGET)
    import comm

    return comm.create_comm(target_name=TARGET)
