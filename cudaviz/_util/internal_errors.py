"""Errors of cudaviz's own, which must neither reach the user's program nor pass in silence."""

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cudaviz.errors import CudavizWarning

_log = logging.getLogger("cudaviz")

# How often each sentence was reported. A recording notes those that grew while it ran.
of_process: Counter[str] = Counter()


def report(doing: str, error: BaseException, counts: Counter[str] = of_process) -> None:
    """Log and count a failure while `doing`, as in "reading the ledger".

    A failure that concerns one trace, and no recording, goes in that trace's own `counts`.
    """
    sentence = f"cudaviz failed while {doing} ({type(error).__name__})."
    counts[sentence] += 1
    # As text, since a handler that keeps its records would keep the frames' arrays with them.
    trace_back = logging.Formatter().formatException((type(error), error, error.__traceback__))
    level = logging.WARNING if counts[sentence] == 1 else logging.DEBUG
    _log.log(level, "%s This is a bug in cudaviz.\n%s", sentence, trace_back)


@contextmanager
def suppressed(doing: str, counts: Counter[str] = of_process) -> Iterator[None]:
    """`contextlib.suppress(Exception)`, with a `report` of what it suppressed."""
    try:
        yield
    except Exception as error:
        report(doing, error, counts)


def warn(sentence: str) -> None:
    """A CudavizWarning that is never raised, as under `-W error` it would end the program."""
    with suppress(CudavizWarning):
        warnings.warn(sentence, CudavizWarning, stacklevel=2)


def notes(counts: Counter[str]) -> tuple[str, ...]:
    """Sentences for `TraceInfo.notes`."""
    return tuple(
        sentence + f" It happened {count:,} times." * (count > 1)
        for sentence, count in list(counts.items())
    )
