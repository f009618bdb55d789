"""What each library says when CUDA is used in a process that was forked after it had started."""

import re
from contextlib import suppress

_ERRORS = re.compile(
    r"cudaErrorInitializationError|CUDA_ERROR_NOT_INITIALIZED"
    r"|Cannot re-initialize CUDA in forked subprocess|CUDA initialized before forking"
    r"|CUDA error: initialization error|CUDA driver initialization failed"
    r"|CUDA driver error: initialization error"
)


def fork_error(error: BaseException) -> str | None:
    """The words by which `error` may be one of those."""
    # Anyone's `__str__` runs here.
    with suppress(Exception):
        return (found := _ERRORS.search(str(error))) and found[0]
    return None
