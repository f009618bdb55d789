"""The `cudaviz` command. docs/command-line.md describes it."""

import io
import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Sequence

from cudaviz._util.signals import import_threaded_libraries
from cudaviz.errors import CudavizError
from cudaviz.frontends.cli.parser import parse
from cudaviz.views.text.layout import printable

BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    # Before the imports, during which a short run beside this one can come and go.
    started = time.time()
    try:
        options = parse(sys.argv[1:] if argv is None else list(argv))
        if options.command != "run":
            return _print_answer(options)
        import_threaded_libraries()
        from cudaviz.frontends.cli.run import run

        return run(options, started)
    except CudavizError as error:
        print(f"cudaviz: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT


def _print_answer(options: Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name in a trace, or a µ, must not fail on an ASCII terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from cudaviz.frontends.cli import commands

        status: int = getattr(commands, options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
