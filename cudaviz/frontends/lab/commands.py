"""Start and Stop. The extension evaluates them in the kernel and shows what they say."""

from typing import Any

from IPython.core.getipython import get_ipython

from cudaviz.errors import RecordingError
from cudaviz.frontends.lab.link import Link


def start() -> str:
    was_recording = _is_recording()
    _shell().extension_manager.load_extension("cudaviz")
    link = Link.current
    if link is None:
        raise RecordingError("cudaviz did not load. Run %cudaviz doctor to see why.")
    link.open()
    if was_recording:
        return "This notebook is being recorded already."
    news = None if _is_recording() else link.notebook.start()
    return f"Recording started. {news}" if news else "Recording started."


def stop() -> str:
    if Link.current is None or not _is_recording():
        return "This notebook is not being recorded."
    Link.current.notebook.stop()
    return "Recording stopped."


def _shell() -> Any:
    return get_ipython()


def _is_recording() -> bool:
    return Link.current is not None and Link.current.notebook.is_on
