"""Writes tests/data/gpu/cupti_buffers.json.gz: `python tests/gpu/record_buffers.py FILE`, on a GPU.

It holds CUPTI's raw buffers and the recorder's own journals for a program whose work is known.
"""

import base64
import gzip
import json
import os
import sys

import cupy as cp
import numpy as np

import cudaviz
from cudaviz.capture import _native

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


def main(path):
    drains, drain = [], _native.drain

    def keeping(with_live):
        drained = drain(with_live)
        kept = {name: plain(value) for name, value in drained.items()}
        kept["frames"] = [
            (parent, os.path.basename(file), *rest) for parent, file, *rest in kept["frames"]
        ]
        drains.append(kept)
        return drained

    _native.drain = keeping
    _native.keep_raw_buffers(True)
    with cudaviz.record() as recording:
        program()
    buffers = []
    for content, offsets, names in _native.take_raw_buffers():
        buffers.append(
            dict(content=base64.b64encode(content).decode(), offsets=offsets, names=names)
        )
    info = recording.trace.info
    last_pool = max(pool for drain in drains for pool in drain["memory"]["pool"])
    pools = [_native.pool_name(pool) for pool in range(last_pool + 1)]
    with gzip.open(path, "wt") as file:
        json.dump(
            dict(
                start_ns=info.start_ns,
                end_ns=info.end_ns,
                drains=drains,
                buffers=buffers,
                pools=pools,
            ),
            file,
        )


if __name__ == "__main__":
    main(sys.argv[1])
