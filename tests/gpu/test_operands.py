"""The blocks that each launch, copy and graph is given, and the arrays that they are."""

import inspect

import cupy as cp
import cupyx
import numpy as np
import pytest
from cupyx.scipy import ndimage, sparse
from gpu import array_programs, memory_cases
from gpu.cases import MiB, _kernel

import cudaviz


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def given(trace, kind):
    rows = trace.operands[trace.operands["kind"] == kind]
    return list(zip(rows["argument"].fillna(-1), rows["addr"], strict=True))


def made(trace):
    return trace.allocator.query("action == 'alloc' and pool != 'pinned'")


def test_a_launch_lists_its_arrays_by_argument(keep):
    copy = _kernel("copy")
    with cudaviz.record() as recording:
        source, target = cp.empty(MiB, cp.float32), cp.empty((4, 8), cp.float32)
        line = next_line()
        copy((1,), (32,), (source[100:], target, np.int32(32)))
    trace = keep(recording.trace, "operands_launch")
    assert given(trace, "launch") == [(0, source.data.ptr), (1, target.data.ptr)]
    assert list(trace.operands["offset"]) == [400, 0]
    assert set(trace.operands["generation"]) == set(trace.launches["generation"])
    large, small = trace.live_blocks().itertuples()
    assert list(trace.operands["block"]) == [large.block, small.block]
    assert (large.shape, large.dtype, small.shape) == ((MiB,), "float32", (4, 8))
    assert (large.last_used_line, large.last_used_ns) == (line, trace.launches["launch_ns"][0])
    assert trace.info.switches["operands"] == "on"


def test_work_on_small_blocks_alone_is_left_out():
    with cudaviz.record() as recording:
        cp.ones(1024) + 1
    assert recording.trace.operands.empty
    assert recording.trace.live_blocks()["last_used_ns"].isna().all()


def test_the_kernels_of_libraries_show_their_inputs_and_results():
    matrix, vector = cp.random.rand(512, 512, dtype=cp.float32), cp.ones(2**14, cp.float32)
    identity = sparse.identity(2**14, dtype=cp.float32, format="csr")
    calls = [
        (matrix, lambda: matrix[::2, 5:].T + 1),
        (matrix, lambda: matrix @ matrix),
        (matrix, lambda: cp.fft.fft2(matrix)),
        (matrix, lambda: cp.sort(matrix)),
        (matrix, lambda: cp.cumsum(matrix)),
        (matrix, lambda: cp.linalg.inv(matrix)),
        (matrix, lambda: ndimage.gaussian_filter(matrix, 2)),
        (vector, lambda: identity @ vector),
    ]
    for argument, call in calls:
        with cudaviz.record() as recording:
            result = call()
        work = recording.trace.operands.query("kind in ('launch', 'copy')")
        assert {argument.data.mem.ptr, result.data.mem.ptr} <= set(work["addr"])
        assert "address" not in set(recording.trace.operands["kind"])


def test_copies_and_memsets_list_their_ends():
    host = cupyx.empty_pinned(MiB, np.uint8)
    with cudaviz.record() as recording:
        one, other = cp.zeros(MiB, cp.uint8), cp.empty(MiB, cp.uint8)
        other.data.copy_from_device_async(one.data, MiB)
        other.get(out=host)
        cp.cuda.runtime.memcpy2D(one.data.ptr, 1024, other.data.ptr, 1024, 512, 8, 3)
    one, other, host = one.data.ptr, other.data.ptr, host.ctypes.data
    expected = [(0, one), (0, other), (1, one), (0, host), (1, other), (0, one), (1, other)]
    assert given(recording.trace, "copy") == expected


def test_each_replay_of_a_graph_lists_the_blocks_of_its_nodes(keep):
    cp.ones(MiB, cp.float32).__iadd__(1)
    with cudaviz.record() as recording, cp.cuda.Stream(non_blocking=True) as stream:
        arrays = added, cleared, copied = [cp.empty(MiB, cp.float32) for _ in range(3)]
        stream.begin_capture()
        added += 1
        cleared.data.memset_async(0, 1024, stream)
        copied.data.copy_from_device_async(added.data, 1024, stream)
        graph = stream.end_capture()
        for _ in range(2):
            line = next_line()
            graph.launch(stream)
    trace, addresses = keep(recording.trace, "operands_graph"), sorted(a.data.ptr for a in arrays)
    assert [address for _, address in given(trace, "graph")] == addresses * 2
    assert {address for _, address in given(trace, "capture")} == set(addresses)
    replays = trace.operands.query("kind == 'graph'")
    assert set(replays["correlation"]) == set(trace.graph_launches["correlation"])
    assert set(trace.live_blocks()["last_used_line"]) == {line}


@pytest.mark.parametrize(
    ("program", "kind", "blocks"),
    [
        ("rows_in_a_table", "address", 2),
        ("rows_in_a_table_of_a_library", "table", 2),
        ("exported", "address", 2),
        ("shared_with_another_process", "ipc", 1),
    ],
)
def test_addresses_that_leave_the_recorders_sight_are_noted(program, kind, blocks):
    with cudaviz.record() as recording:
        getattr(array_programs, program)()
    assert len(set(given(recording.trace, kind))) == blocks


def test_a_texture_over_an_array_is_noted():
    texture, runtime = cp.cuda.texture, cp.cuda.runtime
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    with cudaviz.record() as recording:
        values = cp.ones(MiB, cp.float32)
        resource = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=values, chDesc=channel, sizeInBytes=values.nbytes
        )
        texture.TextureObject(resource, texture.TextureDescriptor())
    assert given(recording.trace, "texture") == [(-1, values.data.ptr)]


@pytest.mark.parametrize("allocator", memory_cases.ALLOCATORS)
def test_every_allocators_blocks_have_their_shapes(allocator):
    pool = memory_cases.ALLOCATORS[allocator][0]()  # noqa: F841
    with cudaviz.record() as recording:
        rows = cp.ones((300, 200), cp.float32)
        kept = (rows[:, None] - rows[:3]).astype(bool), cp.cuda.alloc(4096)  # noqa: F841
    blocks = made(recording.trace)
    assert list(blocks["shape"].dropna()) == ["(300, 200)", "(300, 3, 200)", "(300, 3, 200)"]
    assert list(blocks["dtype"].dropna()) == ["float32", "float32", "bool"]
    assert list(blocks["workspace"]) == [False, False, False, True]
    assert set(recording.trace.operands["block"]) == set(blocks["block"][:3])


def test_a_librarys_workspace_is_told_from_its_result():
    keys = cp.arange(MiB, dtype=cp.int32)
    with cudaviz.record() as recording:
        cp.sort(keys)
    blocks = recording.trace.live_blocks()
    arrays = blocks[~blocks["workspace"]]
    assert list(arrays["shape"]) == [(MiB,)] * 2 and list(arrays["older"]) == [True, False]
    assert blocks["bytes"][blocks["workspace"]].sum() >= keys.nbytes


def test_shapes_are_recorded_under_the_checks():
    with cudaviz.record(checks=True) as recording:
        result = cp.ones((300, 200), cp.float32) + 1  # noqa: F841
    assert list(made(recording.trace)["shape"]) == ["(300, 200)"] * 2


def test_holders_give_shapes_without_a_recording():
    cube = cp.ones((20, 30, 40), cp.float16)  # noqa: F841
    (row,) = cudaviz.holders().itertuples()
    assert (row.path, row.shape, row.dtype) == ("cube", (20, 30, 40), "float16")


def test_a_last_use_outlives_dropped_events():
    with cudaviz.record(max_bytes="2MB") as recording:
        early, busy = cp.ones(MiB), cp.ones(2**14)
        line = next_line()
        early += 1
        for _ in range(60_000):
            busy + 1
    assert recording.trace.info.dropped.events
    assert early.data.ptr not in set(recording.trace.operands["addr"])
    assert recording.trace.live_blocks()["last_used_line"][0] == line


@pytest.mark.parametrize("loads_ahead", [False, True])
def test_a_kernel_that_takes_the_place_of_another_is_read_by_its_own_parameters(loads_ahead):
    wide = 'struct Wide { float* at[64]; }; extern "C" __global__ void k(Wide w, float* p) {}'
    narrow = 'extern "C" __global__ void k(float* p) {}'

    def loaded(turn):
        module = cp.cuda.Module()
        module.load(cp.cuda.compiler.compile_using_nvrtc(narrow if turn % 2 else wide)[0])
        return module

    with cudaviz.record() as recording:
        values = cp.empty(MiB, cp.float32)
        ahead = [loaded(turn) for turn in range(6 * loads_ahead)]
        for turn in range(6):
            module = ahead.pop(0) if loads_ahead else loaded(turn)
            first = () if turn % 2 else (np.zeros(1, "V512"),)
            module.get_function("k")((1,), (1,), (*first, values))
            cp.cuda.Device().synchronize()
            del module
    assert [argument for argument, _ in given(recording.trace, "launch")] == [1, 0] * 3
