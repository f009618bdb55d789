"""What a front end asks of the running recorder between the user's cells."""

import importlib.util

from cudaviz.capture import _native
from cudaviz.capture.core import tracker
from cudaviz.capture.driver import gpus
from cudaviz.debugging.assertions.error import error_for
from cudaviz.debugging.assertions.monitor import monitor

_BRIEF_PATIENCE_S = 10.0


def description() -> str:
    """One line on what is being recorded, and what is not and why."""
    if why := gpus.why_no_gpu():
        return f"cudaviz is recording NumPy's allocations, as there is no GPU: {why}."
    names = [gpu.name for gpu in gpus.machine().gpus]
    where = names[0] if len(names) == 1 else f"{len(names)} GPUs"
    lacks = list(running.hooks.lacks.values()) if (running := tracker.current()) else []
    if importlib.util.find_spec("cupy") is None:
        lacks.append("CuPy is not installed: `%cudaviz doctor` has the command.")
    return " ".join(
        [f"cudaviz is recording on {where}.", *(lacks or ["`%cudaviz show` shows it."])]
    )


def collect() -> None:
    if running := tracker.current():
        running.collect()


def wait_briefly_for_gpu() -> None:
    if running := tracker.current():
        running.settle(_BRIEF_PATIENCE_S)


def finish_cell() -> None:
    """Raises a failed assertion that nothing has raised yet."""
    if running := tracker.current():
        # A cell may end with work queued. That is waited for only if it can hold an assertion.
        if monitor.is_in_use:
            running.settle()
        elif running.hooks.checks:
            running.hooks.checks.flush()
        if failures := monitor.take_unraised():
            raise error_for(failures)


def is_context_dead() -> bool:
    return bool(_native.fatal_status())
