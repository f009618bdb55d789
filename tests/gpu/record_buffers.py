"""Writes tests/data/gpu/cupti_buffers.json.gz: `python tests/gpu/record_buffers.py FILE`, on a GPU.

It holds CUPTI's raw buffers and the recorder's own journals for a program whose work is known.
"""

import base64
import ctypes
import gzip
import json
import os
import sys
import time

import cupy as cp
import numpy as np

from cudaviz.capture import _native
from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.core.stack_table import FOLDERS
from cudaviz.capture.driver import cupti
from cudaviz.capture.sources.cupti import CuptiSource
from cudaviz.capture.sources.cupy import CupySource

CONCURRENT_KERNEL = 10
# offsetof(CUpti_ActivityKernel9, name)
NAME_AT = 104
BUFFER_BYTES = 4096
SOURCE = "template <int N> __global__ void fill(float* out) { out[threadIdx.x] = N; }"


def program():
    fill = cp.RawModule(code=SOURCE, name_expressions=["fill<7>"]).get_function("fill<7>")
    data = cp.empty(1024, cp.float32)
    with cp.cuda.Stream(non_blocking=True) as stream:
        data.data.memset_async(0, 4096, stream)
        for blocks in (1, 2, 3):
            fill((blocks, 2), (32,), (data,))
        stream.begin_capture()
        fill((4,), (64,), (data,))
        graph = stream.end_capture()
        graph.launch(stream)
        graph.launch(stream)
        data.get()


def plain(value):
    if isinstance(value, np.ndarray):
        return {field: value[field].tolist() for field in value.dtype.names}
    return value


def take_buffers(kept):
    """Stand between CUPTI and the recorder, and keep a copy of each buffer."""
    library, lent = ctypes.CDLL(cupti.load().path), []
    address, size = ctypes.c_void_p, ctypes.c_size_t

    @ctypes.CFUNCTYPE(None, *map(ctypes.POINTER, (address, size, size)))
    def give(start, length, max_records):
        lent.append(ctypes.create_string_buffer(BUFFER_BYTES))
        start[0], length[0], max_records[0] = ctypes.addressof(lent[-1]), BUFFER_BYTES, 0

    @ctypes.CFUNCTYPE(None, address, ctypes.c_uint32, address, size, size)
    def take(context, stream, start, length, used):
        record, offsets, names = address(), [], []
        following = library.cuptiActivityGetNextRecord
        while not following(address(start), size(used), ctypes.byref(record)):
            _native.decode_activity(record.value)
            offsets.append(record.value - start)
            if ctypes.c_uint32.from_address(record.value).value == CONCURRENT_KERNEL:
                name = ctypes.c_char_p.from_address(record.value + NAME_AT).value.decode()
                names.append((offsets[-1] + NAME_AT, name))
        content = base64.b64encode(ctypes.string_at(start, used)).decode()
        kept.append(dict(content=content, offsets=offsets, names=names))

    assert library.cuptiActivityRegisterCallbacks(give, take) == 0
    return give, take


def main(path):
    # Without a collector, which would take the journals.
    _native.start(*FOLDERS)
    start_ns, context, buffers = time.time_ns(), SourceContext(print, print), []
    for kind in (CuptiSource, CupySource):
        kind(context).attach()
    callbacks = take_buffers(buffers)  # noqa: F841  (CUPTI calls them until the end)
    program()
    _native.flush_activity(True)
    _native.disable_activity()
    drains = [{name: plain(value) for name, value in _native.drain().items()}]
    drains[0]["frames"] = [
        (parent, os.path.basename(file), *rest) for parent, file, *rest in drains[0]["frames"]
    ]
    last_pool = max(pool for drain in drains for pool in drain["memory"]["pool"])
    pools = [_native.pool_name(pool) for pool in range(last_pool + 1)]
    with gzip.open(path, "wt") as file:
        json.dump(
            dict(
                start_ns=start_ns,
                end_ns=time.time_ns(),
                drains=drains,
                buffers=buffers,
                pools=pools,
            ),
            file,
        )


if __name__ == "__main__":
    main(sys.argv[1])
