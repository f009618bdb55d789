"""The data of NumPy's arrays, for recordings that ask for it."""

import sys
from collections.abc import Sequence

from cudaviz.capture import _native
from cudaviz.capture.core.settings import Settings
from cudaviz.capture.core.source import Source
from cudaviz.trace.pools import HOST, Pool

POOL = Pool("numpy", "numpy", HOST)


class NumpySource(Source):
    needs_gpu = False

    def attach(self) -> None:
        self.undo.callback(_native.restore_numpy)

    def adjust(self, running: Sequence[Settings]) -> None:
        if not any(settings.host for settings in running):
            return _native.restore_numpy()
        self.context.add_pool(POOL)
        core = sys.modules.get("numpy._core._multiarray_umath")
        return _native.watch_numpy((core or sys.modules["numpy.core._multiarray_umath"])._ARRAY_API)
