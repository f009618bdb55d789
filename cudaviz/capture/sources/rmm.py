"""RMM's device buffers, and what its resources take from the driver."""

import sys
from contextlib import ExitStack, suppress

from cudaviz._util.gc_pause import gc_paused
from cudaviz._util.heap_scan import HeapScan
from cudaviz.capture import _native
from cudaviz.capture.core.refusals import refusal_rows
from cudaviz.capture.core.source import News, Source
from cudaviz.capture.driver import device_memory
from cudaviz.capture.driver.cuda import CudaError
from cudaviz.trace.pools import DRIVER, Pool

_POOL = Pool("rmm", "rmm", draws_on=DRIVER.name)
_RMM, _LACK = _native.pool_id("rmm"), "rmm_memory"
# A resource's code is in the library, or was compiled into the Python package.
_CALLERS = ("/librmm.so", "/rmm/pylibrmm/", "/rmm/librmm/")
_TOO_OLD = (
    "cudaviz cannot follow the buffers of RMM {version}, which has no librmm.so. Only what it "
    "takes from the driver, and CuPy's arrays in it, are recorded."
)


class RmmSource(Source):
    def attach(self) -> None:
        self.follow("rmm", self._hook, or_lack=_LACK)

    def collect(self, news: News) -> None:
        news.rows["ooms"] += refusal_rows(news.refusals, _RMM)

    def _hook(self, undo: ExitStack) -> None:
        rmm = sys.modules["rmm"]
        self.context.versions["rmm"] = rmm.__version__
        if not _native.watch_rmm():
            self.context.lacks[_LACK] = _TOO_OLD.format(version=rmm.__version__)
            return
        undo.callback(_native.restore_rmm)
        self.context.add_pool(_POOL)
        undo.callback(_native.forget_callers, _RMM)
        for library in _CALLERS:
            _native.add_caller(library, _RMM)
        if _native.cuda_is_initialised():
            _adopt_older_memory(rmm.DeviceBuffer)


def _adopt_older_memory(buffer_type: type) -> None:
    with gc_paused(), _native.quiet():
        sizes = {each.ptr: each.capacity() for each in HeapScan().of_type(buffer_type) if each.ptr}
        places = []
        for addr, size in sizes.items():
            # A context that a fault has broken answers nothing.
            with suppress(CudaError):
                places.append((device_memory.device_of(addr), addr))
                _native.adopt(addr, _native.Level.block, _RMM, addr, size, places[-1][0])
        for (device, start), size in device_memory.allocations_around(places).items():
            _native.adopt(start, _native.Level.segment, _RMM, start, size, device)
