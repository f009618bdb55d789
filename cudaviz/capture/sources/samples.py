"""What the host's threads are running, as a native thread sees it. native/sampling says how."""

import os

from cudaviz.capture import _native
from cudaviz.capture.core import cells
from cudaviz.capture.core.source import Source
from cudaviz.trace.info import SAMPLES


class SampleSource(Source):
    needs_gpu = False

    def attach(self) -> None:
        if error := _native.start_sampler():
            self.context.lacks[SAMPLES] = (
                f"The host's code was not sampled, so its time is unknown: {os.strerror(error)}. "
                "Allow the system call process_vm_readv, as current container runtimes do."
            )
            return
        self.undo.callback(_native.stop_sampler)
        # A shell's main thread waits for the next cell, and only the magics tell when it does.
        _native.sample(_native.Threads.users if cells.shell() else _native.Threads.users_and_main)

    def on_cell(self, *, is_running: bool) -> None:
        _native.sample(_native.Threads.users_and_main if is_running else _native.Threads.none)
