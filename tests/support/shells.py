"""A real IPython shell for tests, and applying a holder's fix in it."""

import io
import sys
import tempfile
from contextlib import contextmanager, redirect_stdout
from unittest import mock

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from cudaviz.capture.core import cells as known_cells


@contextmanager
def fresh_shell(**options):
    main = sys.modules["__main__"]
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, **options)
    try:
        yield shell
    finally:
        if "cudaviz" in shell.extension_manager.loaded:
            # Unloading saves the recording and says so, which no test should leave behind.
            with (
                tempfile.TemporaryDirectory() as folder,
                mock.patch.object(tempfile, "tempdir", folder),
                redirect_stdout(io.StringIO()),
            ):
                shell.extension_manager.unload_extension("cudaviz")
        shell.reset()
        InteractiveShell.clear_instance()
        # The next shell counts its cells from 1 again.
        known_cells.known.clear()
        sys.modules["__main__"] = main
        for name in ("last_traceback", "last_value", "last_exc", "last_type"):
            vars(sys).pop(name, None)


def run(shell, *cells):
    for cell in cells:
        shell.run_cell(cell, store_history=True).raise_error()


def run_failing(shell, cell):
    assert not shell.run_cell(cell, store_history=True).success
