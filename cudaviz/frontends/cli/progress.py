"""A line on the terminal that says what is taking so long."""

import itertools
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cudaviz.views.text.layout import printable, shortened

_REDRAW_SECONDS = 0.2
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Show `activity` and the time so far while the block runs. Logs and pipes get nothing."""
    terminal = sys.stderr
    if not terminal.isatty():
        yield
        return
    label = shortened(printable(activity), max(shutil.get_terminal_size().columns - 12, 10))
    started, done = time.monotonic(), threading.Event()

    def draw(text: str) -> None:
        print(_CLEAR_LINE + text, end="", file=terminal, flush=True)

    def spin() -> None:
        for spoke in itertools.cycle("/-\\|"):
            if done.wait(_REDRAW_SECONDS):
                return
            draw(f"{spoke} {label}, {time.monotonic() - started:.0f} s")

    # Drawn here first, as a decoder that holds the GIL keeps the thread from running.
    draw(f"| {label}")
    spinner = threading.Thread(target=spin, name="cudaviz progress", daemon=True)
    spinner.start()
    try:
        yield
    finally:
        done.set()
        spinner.join()
        draw("")
