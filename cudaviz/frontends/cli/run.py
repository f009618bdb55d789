"""`cudaviz run`: record a program without changing what it does."""

import contextlib
import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

# For the summary. Later, a random.py beside the program would stand in for the standard one.
import rich.progress  # noqa: F401

from cudaviz._recording import Recording, explain, record, stop_after
from cudaviz._trace import analysis_of
from cudaviz._util.files import writable
from cudaviz._util.internal_errors import suppressed
from cudaviz.capture.core.provenance import job_rank
from cudaviz.errors import ArgumentError
from cudaviz.frontends.cli import program as programs
from cudaviz.live.spool import Destination
from cudaviz.live.store import DEFAULT_MAX_BYTES
from cudaviz.views.text.layout import printable, printable_path, progress
from cudaviz.views.text.summary import summary_text

_MOST_FINDINGS = 5


def run(options: Namespace, started: float) -> int:
    """The program's exit status. `started` is when the command did."""
    own_process, own_stderr = os.getpid(), sys.stderr
    name, *arguments = options.program
    program = (programs.find_module if options.module else programs.find_script)(name, arguments)
    output = _output_path(options.output, program)
    sys.argv = program.argv
    # The program may change its working folder.
    resolved = output.resolve()
    recording = record(
        path=Destination(resolved, started, tell=lambda news: _say(f"cudaviz: {printable(news)}")),
        user_code=list(program.user_code),
        checks=options.checks,
        nans=options.nans,
        kernel_lines=options.kernel_lines,
        children=options.children,
        assertions=options.assertions,
        host=options.host,
        max_bytes=options.max_bytes or DEFAULT_MAX_BYTES,
    )
    ending = programs.Ending()
    error = None
    try:
        program.execute()
    except BaseException as raised:
        error = raised
    status = programs.exit_status(error)
    if os.getpid() != own_process:
        return status  # A forked child that ran on to the program's end.
    with contextlib.redirect_stderr(own_stderr):
        if isinstance(error, Exception) and (verdict := explain(recording, error)):
            _say(f"\n{verdict}")
    recording._sink.description.ends_with_program = True
    unseen = ending.play(then=lambda: stop_after(recording, error))

    with contextlib.redirect_stderr(own_stderr):
        if unseen:
            _say(f"DeviceAssertionError: {unseen}")
            status = status or 1
        if not options.quiet:
            _print_summary(recording, _written(recording, output, resolved))
    if isinstance(error, KeyboardInterrupt):
        # Python then dies of SIGINT, which tells a shell to leave its loop. It is printed already.
        sys.excepthook = lambda *_: None
        raise error
    return status


def _output_path(pattern: str | None, program: programs.Program) -> Path:
    rank = job_rank()
    if pattern is None:
        pattern = program.name + ("" if rank is None else f".rank{rank}") + ".cudaviz"
        return writable(pattern, "trace")
    output = pattern.replace("{pid}", str(os.getpid())).replace("{rank}", str(rank or 0))
    if "{" in output and "}" in output:
        raise ArgumentError(f"Cannot fill in {pattern}. -o knows only {{pid}} and {{rank}}.")
    if rank and output == pattern and str(rank) not in output:
        # Each rank may have a folder or a disk of its own, so this is not refused.
        shared = printable_path(output)
        _say(f"cudaviz: other ranks may also write {shared}. Put {{rank}} in its name.")
    return writable(output, "trace", [program.file])


def _written(recording: Recording, output: Path, resolved: Path) -> Path | None:
    """Where the trace is in the end, as the user would type it."""
    if (file := recording._sink.file) is None or not (spool := file.spool).has_file:
        return None
    if spool.path == resolved:
        return output
    return output.with_name(spool.path.name) if output.name == resolved.name else spool.path


def _print_summary(recording: Recording, output: Path | None) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    summary = "The summary failed."
    # The exit status is the program's, whatever happens here.
    with suppressed("writing the summary"), progress("Analysing"):
        summary = summary_text(analysis_of(recording.trace), _MOST_FINDINGS)
    if output is None:
        return _say(f"\ncudaviz could not write its trace\n{summary}")
    path = printable_path(output)
    if (file := recording._sink.file) and file.spool.replaces_a_file:
        summary += (
            "\n\nThis replaced an earlier trace. To keep each run's, put {pid} in a name after -o."
        )
    _say(f"\ncudaviz wrote {path}\n{summary}\n\nTo explore it: cudaviz report {shlex.quote(path)}")
    return None


def _say(text: str) -> None:
    # The program may have closed the stream. One write keeps the ranks' summaries apart.
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()
