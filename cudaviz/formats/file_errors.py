"""Why a file cannot be read, in the same words from every reader."""

from cudaviz._util.units import format_bytes
from cudaviz.errors import TraceFormatError

_LONGEST_CAUSE = 300


def empty(name: str) -> TraceFormatError:
    return TraceFormatError(f"{name} is empty. Copy or save it again.")


def cut_short(name: str) -> TraceFormatError:
    return TraceFormatError(f"{name} is cut short: its end is missing. Copy or save it again.")


def corrupt(name: str, cause: object) -> TraceFormatError:
    return TraceFormatError(
        f"{name} is corrupt: {_printable(cause)}. Copy it again in binary mode, or save it again."
    )


def not_a_trace(name: str, cause: object) -> TraceFormatError:
    return TraceFormatError(
        f"{name} is not a trace: {_printable(cause)}. cudaviz opens .cudaviz files, PyTorch memory "
        "snapshots and PyTorch profiler traces, plain or gzipped."
    )


def too_new(name: str, version: int, newest_known: int) -> TraceFormatError:
    return TraceFormatError(
        f"{name} has format version {version}, newer than this cudaviz reads ({newest_known}). "
        "Upgrade cudaviz."
    )


def too_large(name: str, max_bytes: int) -> TraceFormatError:
    return TraceFormatError(
        f"{name} is too large: it unpacks to more than the limit of {format_bytes(max_bytes)}. "
        "If you trust the file, raise `max_bytes`."
    )


def too_deep(name: str, max_depth: int) -> TraceFormatError:
    return TraceFormatError(
        f"{name} is nested deeper than the limit of {max_depth} levels. "
        "If you trust the file, raise `max_depth`."
    )


def _printable(cause: object) -> str:
    """A cause may quote the file, whose text must not fill or steer a terminal."""
    text = str(cause)[:_LONGEST_CAUSE].rstrip(". \n")
    return "".join(letter if letter.isprintable() else " " for letter in text)
