"""Work on the GPU: each record has the host's `call` and the GPU's `activity`."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudaviz.capture import _native

Records: TypeAlias = NDArray[np.void]

NO_WORK: Records = np.zeros(0, _native.WORK)


def joined(*parts: Records) -> Records:
    # NumPy copies structured arrays field by field. As plain bytes they move many times quicker.
    raw = np.dtype((np.void, parts[0].itemsize))
    return np.concatenate([part.view(raw) for part in parts]).view(parts[0].dtype)


def where(
    records: Records, field: NDArray[np.generic], low: int, high: int | None = None
) -> Records:
    """The records whose `field` is `low`, or lies from `low` to `high`."""
    _native.yield_gil()
    return _native.rows_between(records, field, low, low if high is None else high)
