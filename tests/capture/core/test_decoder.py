"""The decoder, on CUPTI's raw buffers from an H200. tests/gpu/record_buffers.py made them."""

import base64
import ctypes
import gzip
import json

import numpy as np
import pytest
from support.paths import DATA

from cudaviz import Trace
from cudaviz.capture import _native
from cudaviz.capture.core.native_rows import tables_of
from cudaviz.capture.core.stack_table import FOLDERS
from cudaviz.debugging.faults import first_unfinished
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.tables import concat

LAUNCH = 0
RECORDED = json.loads(gzip.decompress((DATA / "gpu/cupti_buffers.json.gz").read_bytes()))


def records(columns, dtype):
    array = np.zeros(len(columns["thread" if "thread" in columns else "kind"]), dtype)
    for field in dtype.names:
        # A field that is newer than the recording is unknown.
        blank = (0, _native.UNKNOWN) if field == "contents" else _native.UNKNOWN
        array[field] = columns.get(field, blank)
    return array


@pytest.fixture
def journals():
    """What the recorder had written down, with the GPU's part parsed anew from the raw buffers."""
    _native.start(*FOLDERS)
    _native.limit_tables(2**20)
    names = [name for drain in RECORDED["drains"] for name in drain["names"]]
    for buffer in RECORDED["buffers"]:
        content = ctypes.create_string_buffer(base64.b64decode(buffer["content"]))
        texts = {at: ctypes.create_string_buffer(name.encode()) for at, name in buffer["names"]}
        for at, text in texts.items():
            ctypes.c_void_p.from_buffer(content, at).value = ctypes.addressof(text)
        for offset in buffer["offsets"]:
            _native.decode_activity(ctypes.addressof(content) + offset)
    drained = _native.drain()
    _native.stop()
    assert drained["names"] == names
    for name in ("calls", "memory", "resources"):
        dtype = drained[name].dtype
        drained[name] = np.concatenate([records(each[name], dtype) for each in RECORDED["drains"]])
    # The pools' ids are those of the process that recorded them.
    drained["memory"]["pool"] = [
        _native.pool_id(RECORDED["pools"][id]) for id in drained["memory"]["pool"]
    ]
    drained["frames"] = [frame[:4] for drain in RECORDED["drains"] for frame in drain["frames"]]
    return drained


def only(journals, *names):
    return {name: value if name in names else value[:0] for name, value in journals.items()}


def without(journals, *names):
    return only(journals, *journals.keys() - set(names))


def decoded(*drains, now_ns=RECORDED["end_ns"]):
    """A fifth of a second apart."""
    decoder = _native.Decoder(1, RECORDED["start_ns"])
    batches = [decoder.decode(drain, now_ns + at * 2 * 10**8) for at, drain in enumerate(drains)]
    return Trace(concat(map(tables_of, [*batches, decoder.outstanding()]), TraceInfo()))


def test_the_program_comes_out_as_it_was_written(journals):
    trace = decoded(journals)
    launches, copies = trace.launches, trace.copies
    assert launches.kernel.tolist() == ["void fill<7>(float*)"] * 5
    assert launches.grid_x.tolist() == [1, 2, 3, 4, 4]
    assert launches.grid_y.tolist() == [2, 2, 2, 1, 1]
    assert launches.block_x.tolist() == [32, 32, 32, 64, 64]
    assert launches.graph.notna().tolist() == [False] * 3 + [True] * 2
    assert launches.correlation[3:].tolist() == trace.graph_launches.correlation.tolist()
    assert launches.line.nunique() == 3 and set(launches.file) == {"record_buffers.py"}
    assert (launches.launch_ns < launches.start_ns).all()
    assert (launches.end_ns - launches.start_ns).between(100, 100_000).all()

    assert copies.kind.tolist() == ["memset", "device_to_host"]
    assert (copies.bytes.tolist(), copies.pageable.tolist()) == ([4096] * 2, [False, True])
    (stream,) = {*launches.stream, *copies.stream}
    assert trace.streams.set_index("id").kind[stream] == "created"
    assert trace.syncs.kind.tolist() == ["stream"]
    assert trace.summary()["peak_used_bytes"] == 4096


def test_either_half_may_come_first(journals):
    columns = ["kernel", "launch_ns", "start_ns", "stream", "line"]
    whole = decoded(journals).launches[columns]
    for late in ("calls", "activities"):
        assert (
            decoded(without(journals, late), only(journals, late)).launches[columns].equals(whole)
        )


def test_a_launch_that_the_gpu_has_not_reported_has_no_times(journals):
    launches = decoded(without(journals, "activities")).launches
    assert len(launches) == launches.line.count() == 3
    assert launches[["start_ns", "end_ns", "grid_x"]].isna().all(axis=None)


def test_work_whose_call_never_comes_keeps_its_times(journals):
    launches = decoded(without(journals, "calls"), *[only(journals)] * 5).launches
    assert launches.end_ns.count() == launches.generation.nunique() == launches.stream.count() == 5
    assert launches.line.isna().all()


def test_times_from_another_clock_are_unknown(journals):
    launches = decoded(journals, now_ns=RECORDED["start_ns"] - 10**10).launches
    assert len(launches) == 5 and launches.end_ns.isna().all()


@pytest.mark.parametrize(
    ("finished", "markers_after", "suspects"),
    [(0, [1, 2, 3], [1]), (1, [1, 2, 3], [2]), (0, [2], [1, 2]), (1, [1], [2, 3]), (3, [3], [])],
)
def test_the_suspects_lie_between_two_markers(journals, finished, markers_after, suspects):
    calls = journals["calls"][journals["calls"]["kind"] == LAUNCH]
    calls["marker_before"], calls["marker_after"] = (
        False,
        np.isin(calls["generation"], markers_after),
    )
    markers = {int(calls["stream"][0]): finished} if finished else {}
    rows = first_unfinished(calls, markers, {"stream": {}, "context": {}})
    assert calls["generation"][rows].tolist() == suspects
