"""A thread inherits its starter's mask, and NumPy, Arrow and NVML start threads as they load."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

# A thread's own crash must still reach faulthandler.
_OWN = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS}


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Threads that start inside take no signal that is meant for the program."""
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _OWN)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


def import_threaded_libraries() -> None:
    """These alone: other imports run programs, whose end gevent hears of by a signal."""
    with signals_blocked():
        import pandas  # noqa: F401
        import pyarrow  # noqa: F401
