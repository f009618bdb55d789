"""The Python side of the JupyterLab extension, whose own code is in labextension/lab.

The Jupyter server imports this package too, so it must stay quick to import.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from cudaviz.frontends.notebook import NotebookRecorder


def connect(shell: "InteractiveShell", notebook: "NotebookRecorder") -> Callable[[], None]:
    """Let the extension follow the notebook's recordings. Returns what undoes that."""
    zmqshell = sys.modules.get("ipykernel.zmqshell")
    if zmqshell is None or not isinstance(shell, zmqshell.ZMQInteractiveShell) or not shell.kernel:
        return lambda: None
    from cudaviz.frontends.lab.link import Link

    return Link(shell, shell.kernel, notebook).close
