"""The opt-in checks on real kernels: each kind of mistake, and its corrected form."""

import gc
import inspect
import threading

import cupy as cp
import cupyx
import numpy as np
import pytest
from cuda.bindings import driver
from cupyx import jit
from gpu import cases

import cudaviz

KINDS = ("bad_argument", "out_of_bounds", "stream_race")
SOURCE = r"""
typedef float real;
#define INDEX int
extern "C" __global__ void fill(real* out, real value, INDEX n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = value;
}
extern "C" __global__ void copy(float* src, float* dst, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) dst[i] = src[i];
}
extern "C" __global__ void bump(float* data, int start) { data[start + (int)threadIdx.x] += 1; }
extern "C" __global__ void gather(const float* src, float* dst, int stride) {
    dst[threadIdx.x] = src[threadIdx.x * stride];
}
extern "C" __global__ void tally(int* total) { atomicAdd(total, 1); }
template<typename T> __global__ void scale(T* data, T factor, size_t n) {
    if (threadIdx.x < n) data[threadIdx.x] *= factor;
}
"""
f32, i32 = np.float32, np.int32


def kernel(name):
    module = cp.RawModule(code=SOURCE, name_expressions=["scale<float>", "scale<double>"])
    return module.get_function(name)


def ones(n=256):
    return cp.ones(n, dtype=f32)


def side():
    return cp.cuda.Stream(non_blocking=True)


def sync():
    cp.cuda.Device().synchronize()


def here(offset=0):
    return inspect.currentframe().f_back.f_lineno + offset


def checked():
    return cudaviz.record(checks=True)


def found(recording, severities=("error", "warning")):
    frame = recording.trace.findings()
    frame = frame[frame["kind"].isin(KINDS)]
    for row in frame.itertuples():
        print(row.kind, row.severity, row.line, row.occurrences, row.message, row.fix)
    return list(frame[frame["severity"].isin(severities)].itertuples())


def test_a_launch_that_is_repeated_is_checked_each_time():
    fill, stream = kernel("fill"), side()
    with checked() as recording:
        for size in (256, 200):
            out = ones(size)
            for _ in range(3):
                fill((2,), (256,), (out, f32(1), i32(size)))
            if size == 200:
                with stream:
                    fill((2,), (256,), (out, f32(1), i32(size)))
            sync()
            fill((2,), (256,), (out, f32(1), i32(size + 1)))
            sync()
            del out
    checks = recording.trace.checks
    assert sorted(checks["kind"]) == ["out_of_bounds", "out_of_bounds", "stream_race"]
    assert [size in " ".join(checks["message"]) for size in ("1,024-byte", "800-byte")] == [
        True
    ] * 2


def test_launches_on_other_views_of_one_array_are_told_apart():
    fill, streams = kernel("fill"), (side(), side())
    with checked() as recording:
        out = ones(1024)
        sync()
        for stream, start in zip([*streams, streams[0]], (0, 256, 256), strict=True):
            with stream:
                fill((1,), (256,), (out[start : start + 256], f32(1), i32(256)))
        sync()
        fill((1,), (256,), (out[:512:2], f32(1), i32(256)))
        fill((1,), (256,), (out[-255:], f32(1), i32(256)))
    kinds = sorted(recording.trace.checks["kind"])
    assert kinds == ["bad_argument", "out_of_bounds", "stream_race"]


def run(case, *args, **kwargs):
    with checked() as recording:
        result = case(*args, **kwargs)
    return recording, result


def test_python_scalars(keep):
    recording, result = run(cases.python_scalars)
    assert result == [0.0, f32(4.2e-45), 2.0]
    wrong = {row.line: row for row in found(recording)}
    lines = {tag: cases.line_of(cases.python_scalars, tag) for tag in ("float", "int", "harmless")}
    assert set(wrong) == {lines["float"], lines["int"]}
    assert "argument 1 (`value`) is a 4-byte float" in wrong[lines["float"]].message
    assert "8-byte double" in wrong[lines["float"]].message
    assert "8-byte integer" in wrong[lines["int"]].message
    assert [row.line for row in found(recording, ["info"])] == [lines["harmless"]]
    keep(recording.trace, "checks_python_scalars")


def test_transposed_view():
    recording, result = run(cases.transposed_view)
    assert result.tolist() == [0, 1, 2, 3, 4, 5]
    (row,) = found(recording)
    assert (row.kind, row.line) == ("bad_argument", cases.line_of(cases.transposed_view, "cause"))
    assert "argument 0 (`src`) has shape (3, 2) and strides (4, 12)" in row.message


def test_numpy_array():
    with checked() as recording, pytest.raises(TypeError, match=r"shape \(256,\)"):
        cases.numpy_array()
    (row,) = found(recording)
    assert row.line == cases.line_of(cases.numpy_array, "cause")
    assert "argument 0 (`src`) is a host array" in row.message
    assert "cp.asarray" in row.fix
    assert "copy" not in set(recording.trace.launches["kernel"])


def test_overrun_inside_pool(keep):
    recording, (_, neighbour_sum) = run(cases.overrun_inside_pool)
    (row,) = found(recording)
    line = cases.line_of(cases.overrun_inside_pool, "cause")
    assert (row.kind, row.line, row.bytes, neighbour_sum) == ("out_of_bounds", line, 1120, 0)
    assert f"allocated at cases.py line {line - 2}" in row.message
    trace = keep(recording.trace, "checks_overrun")
    assert trace.launches["kernel"].tolist() == ["fill"]
    assert trace.checks["generation"].tolist() == trace.launches["generation"].tolist()
    assert 4000 in trace.allocator["requested_bytes"].tolist()


def test_cross_stream_race(keep):
    recording, total = run(cases.cross_stream_race)
    (row,) = found(recording)
    line = {tag: cases.line_of(cases.cross_stream_race, tag) for tag in ("read", "write", "alloc")}
    assert (row.kind, row.line, row.bytes) == ("stream_race", line["read"], 1024)
    assert all(f"cases.py line {number}" in row.message for number in line.values())
    keep(recording.trace, "checks_race")
    assert total == 0


def test_cross_stream_race_corrected():
    recording, total = run(cases.cross_stream_race, wait=True)
    assert (found(recording, ["error", "warning", "info"]), total) == ([], 256)


def test_wrong_arguments_of_every_kind():
    with checked() as recording:
        fill, scale, out = kernel("fill"), kernel("scale<double>"), ones()
        doubles = cp.ones(256)
        first = here(1)
        fill((1,), (1,), (out, f32(1)))
        fill((1,), (1,), (out, f32(1), i32(1), i32(1)))
        fill((1,), (1,), (doubles, f32(1), i32(1)))
        fill((1,), (1,), (out, out.sum(), i32(1)))
        fill((1,), (1,), (out, f32(1), 1.0))
        fill((1,), (1,), (out, f32(1), 2**32))
        fill((1,), (1,), (np.ones(1, f32), f32(1), i32(0)))
        fill((1,), (1,), (out[::2], f32(1), i32(1)))
        scale((1,), (1,), (doubles, f32(2), 1))
        scale((1,), (1,), (doubles, 2.0, i32(1)))
        scale((1,), (1,), (out, 2.0, 1))
        fill.kernel((1,), (1,), (out, 2.0, i32(1)))
        with pytest.raises(cudaviz.CudavizError, match="takes 3 arguments but got 1"):
            kernel("copy")((1,), (1,), (out,))
    expected = [
        "Argument 2 (`n`) has no value",
        "but got 4",
        "argument 0 (`out`) points to float, but got an array of float64",
        "argument 1 (`value`) is a 4-byte float, but got a CuPy array",
        "argument 2 (`n`) is a 4-byte int, but got an 8-byte double",
        "which the kernel reads as 0",
        "is a host array",
        "not C-contiguous",
        "In `scale<double>`, argument 1 (`factor`) is an 8-byte double",
        "argument 2 (`n`) is an 8-byte unsigned long long",
        "points to double",
        "argument 1 takes 4 bytes",
        "Argument 1 (`dst`) has no value",
    ]
    rows = sorted(found(recording), key=lambda row: row.line)
    assert [row.line - first for row in rows] == [*range(12), 13]
    for row, text in zip(rows, expected, strict=True):
        assert text in row.message


def test_right_arguments_give_no_warning():
    complex_source = """#include <cupy/complex.cuh>
    struct Pair { int a; float b; };
    extern "C" __global__ void k(complex<float>* z, complex<float> by, Pair p, float4* v) {
        z[0] *= by * p.b; if (v) v[0].x = p.a;
    }"""
    with checked() as recording:
        fill, out, matrix = kernel("fill"), ones(), ones().reshape(16, 16)
        fill((1,), (256,), (out, f32(2), 256))
        fill((1,), (256,), (out.data.ptr, f32(2), np.uint32(256)))
        fill((1,), (256,), (out.data, np.array([2], f32), i32(256)))
        fill(grid=(1,), block=(8,), args=(matrix[3], f32(2), i32(8)))
        kernel("gather")((1,), (16,), (matrix[:, 2], out, i32(16)))
        kernel("copy")((1,), (256,), (cp.ascontiguousarray(matrix.T), out, i32(256)))
        kernel("scale<float>")((1,), (256,), (out, f32(2), 256))
        pair = np.array([(1, 2.0)], dtype=[("a", i32), ("b", f32)])
        for vectors in (out, None):
            arguments = (cp.ones(1, np.complex64), np.complex64(1j), pair, vectors)
            cp.RawKernel(complex_source, "k")((1,), (1,), arguments)
    assert found(recording) == []


def test_kernels_built_ahead_and_by_nvcc(tmp_path):
    ptx, _ = cp.cuda.compiler.compile_using_nvrtc(SOURCE)
    (tmp_path / "kernels.cubin").write_bytes(ptx)
    with checked() as recording:
        fill = cp.RawModule(path=str(tmp_path / "kernels.cubin")).get_function("fill")
        fill((1,), (1,), (ones(), f32(1), 1))
        first = here(1)
        fill((1,), (1,), (ones(), 1.0, 1))
        fill((1,), (256,), (ones(250), f32(1), 256))
        cp.RawKernel(SOURCE, "fill", backend="nvcc")((1,), (1,), (ones(), 3, i32(1)))
    assert sorted((row.line - first, row.kind) for row in found(recording)) == [
        (0, "bad_argument"),
        (1, "out_of_bounds"),
        (2, "bad_argument"),
    ]


def test_a_mistake_in_a_loop_is_one_finding_and_few_rows():
    with checked() as recording:
        fill, out = kernel("fill"), ones(250)
        for step in range(5000):
            fill((1,), (256,), (out, 0.1 + step, i32(256)))
    counts = {row.kind: row.occurrences for row in found(recording)}
    assert counts == {"bad_argument": 5000, "out_of_bounds": 5000}
    assert len(recording.trace.checks) <= 4


@pytest.mark.parametrize("pool", ["default", "async", "layered"])
def test_overruns_and_underruns(pool):
    with checked() as recording:
        if pool != "default":
            inner = cp.cuda.MemoryAsyncPool()
            cp.cuda.set_allocator(
                (inner if pool == "async" else cp.cuda.MemoryPool(inner.malloc)).malloc
            )
        fill, copy, bump = kernel("fill"), kernel("copy"), kernel("bump")
        exact, source = ones(), ones()
        fill((1,), (256,), (source, f32(0), i32(256)))
        first = here(1)
        fill((2,), (256,), (exact, f32(0), i32(257)))
        bump((1,), (1,), (exact, i32(-3)))
        fill((1,), (256,), (exact[128:], f32(1), i32(130)))
        copy((2,), (256,), (source, exact, i32(512)))
        bump((1,), (1,), (exact, i32(256 + 1000)))
        fill((1,), (256,), (exact, f32(3), i32(256)))
        assert exact.data.ptr % 512 == 0
        assert float(exact.sum()) == 768
    rows = sorted(found(recording), key=lambda row: row.line)
    assert [row.line - first for row in rows] == [0, 1, 2, 3, 4]
    for row, reach in zip(rows, [4, 12, 8, 1024, 4004], strict=True):
        assert reach - 4 < row.bytes <= reach
    assert "before the start" in rows[1].message
    assert "argument 1 (`dst`)" in rows[3].message


def test_an_overrun_through_the_guard_does_not_blame_the_next_array():
    source = """extern "C" __global__ void k(float* a, float* b) {
        for (int i = 0; i < 2400; ++i) a[i] = 1;
        b[0] = 1;
    }"""
    with checked() as recording:
        cp.empty(2**20, np.uint8)
        cp.RawKernel(source, "k")((1,), (1,), (ones(), ones()))
    (row,) = found(recording)
    assert row.bytes == 4096
    assert "whole guard" in row.message


def test_overruns_in_elementwise_and_jit_kernels():
    shift = cp.ElementwiseKernel("T x, int32 by", "raw T y", "y[i + by] = x", "shift")
    spread = cp.ElementwiseKernel("float32 x", "raw float32 y", "y[i + 2] = x", "spread")

    @jit.rawkernel()
    def unbounded(out):
        out[jit.threadIdx.x] = 1

    with checked() as recording:
        x, y = ones(), ones()
        shift(x, 0, y)
        first = here(1)
        shift(x, 1, y)
        spread(1.0, size=100)
        unbounded((1,), (259,), (y,))
    rows = sorted((row.line - first, row.kind, row.bytes) for row in found(recording))
    assert rows == [(0, "out_of_bounds", 4), (1, "out_of_bounds", 8), (2, "out_of_bounds", 12)]


def test_an_older_array_is_guarded_in_its_rounding_and_the_trace_says_so():
    fill, old, shared = kernel("fill"), ones(1000), ones(1000)
    head = cp.ndarray(990, f32, shared.data)
    fill((4,), (256,), (old, f32(1), i32(1010)))
    with checked() as recording:
        fill((4,), (256,), (old, f32(1), i32(1010)))
        fill((4,), (256,), (head, f32(1), i32(990)))
    (row,) = found(recording)
    assert row.bytes == 40
    assert float(shared.sum()) == 1000
    assert any("no guards" in note for note in recording.trace.info.notes)


def _assign(target, source):
    target[:] = source


WRITES = dict(
    ufunc=lambda a: cp.add(a, 1, out=a),
    fill=lambda a: a.fill(0),
    set=lambda a: a.set(np.ones(256, f32)),
    assignment=lambda a: _assign(a, ones()),
    scalar_assignment=lambda a: _assign(a, 2),
    copyto=lambda a: cp.copyto(a, ones()),
    memset=lambda a: a.data.memset_async(0, 16),
    sort=lambda a: a.sort(),
    scatter=lambda a: a.__setitem__(cp.arange(4), 1),
    elementwise=lambda a: cp.ElementwiseKernel("", "float32 y", "y = i", "count")(a),
    matmul=lambda a: cp.matmul(
        ones().reshape(16, 16), ones().reshape(16, 16), out=a.reshape(16, 16)
    ),
    raw=lambda a: kernel("fill")((1,), (256,), (a, f32(1), i32(256))),
)
READS = dict(
    ufunc=lambda a: a * 2,
    get=lambda a: a.get(),
    asnumpy=lambda a: cp.asnumpy(a),
    item=lambda a: float(a[3]),
    copy=lambda a: a.copy(),
    sum=lambda a: a.sum(),
    std=lambda a: a.std(),
    cumsum=lambda a: cp.cumsum(a),
    matmul=lambda a: a.reshape(16, 16) @ a.reshape(16, 16),
    dot=lambda a: cp.dot(a, a),
    fft=lambda a: cp.fft.rfft(a),
    take=lambda a: a[cp.arange(4)],
    concatenate=lambda a: cp.concatenate([a, a]),
    assignment=lambda a: _assign(ones(), a),
    reduction=lambda a: cp.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "total")(a),
    raw=lambda a: kernel("copy")((1,), (256,), (a, ones(), i32(256))),
)


def races_between(first, second, order=None, streams=None):
    """How many races there are when two operations use one array on two streams."""
    one, other = streams or (side(), side())
    with checked() as recording:
        data = ones()
        sync()
        with one:
            first(data)
        if order:
            order(one, other)
        with other:
            second(data)
        sync()
    return len(found(recording))


def warm(operations):
    # A library's first call on a stream may synchronise, which would order the two for real.
    streams = side(), side()
    for stream in streams:
        with stream:
            for operation in operations.values():
                operation(ones())
    sync()
    return streams


def test_every_kind_of_write_races_with_a_read():
    streams = warm(WRITES)
    seen = {name: races_between(READS["ufunc"], op, None, streams) for name, op in WRITES.items()}
    assert seen == dict.fromkeys(WRITES, 1)


def test_every_kind_of_read_races_with_a_write_and_not_with_a_read():
    streams = warm(READS)
    seen = {name: races_between(WRITES["raw"], op, None, streams) for name, op in READS.items()}
    assert seen == dict.fromkeys(READS, 1)
    assert races_between(READS["raw"], lambda a: [op(a) for op in READS.values()]) == 0


def _poll(finished):
    while not finished.done:
        pass


def _through_a_third(one, other):
    third = side()
    third.wait_event(one.record())
    other.wait_event(third.record())


def _on_another_thread(one, _):
    thread = threading.Thread(target=one.synchronize)
    thread.start()
    thread.join()


def _get_on(one, _):
    with one:
        ones().get()


def test_each_way_of_ordering():
    write = WRITES["raw"]
    ways = dict(
        wait=lambda one, other: other.wait_event(one.record()),
        stream=lambda one, _: one.synchronize(),
        event=lambda one, _: one.record().synchronize(),
        device=lambda *_: sync(),
        stream_query=lambda one, _: _poll(one),
        event_query=lambda one, _: _poll(one.record()),
        third=_through_a_third,
        thread=_on_another_thread,
        get=_get_on,
        driver=lambda one, _: driver.cuStreamSynchronize(one.ptr),
    )
    assert {name: races_between(write, write, way) for name, way in ways.items()} == dict.fromkeys(
        ways, 0
    )


def test_what_does_not_order():
    write = WRITES["raw"]
    ways = dict(
        nothing=None,
        backwards=lambda one, other: one.wait_event(other.record()),
        wrong_stream=lambda _, other: other.synchronize(),
        default_stream=lambda *_: cp.cuda.Stream.null.synchronize(),
    )
    assert {name: races_between(write, write, way) for name, way in ways.items()} == dict.fromkeys(
        ways, 1
    )
    with checked() as recording:
        data, other = ones(), side()
        too_early = cp.cuda.Stream.null.record()
        write(data)
        other.wait_event(too_early)
        with other:
            data + 1
    assert len(found(recording)) == 1


def test_the_legacy_stream_takes_turns_with_blocking_streams_only():
    write, null, blocking = WRITES["raw"], cp.cuda.Stream.null, cp.cuda.Stream
    ones()
    assert races_between(write, write, None, (null, blocking())) == 0
    assert races_between(write, write, None, (blocking(), null)) == 0
    assert races_between(write, write, None, (cp.cuda.Stream.ptds, null)) == 0
    assert races_between(write, write, lambda *_: ones(), (blocking(), blocking())) == 0
    assert races_between(write, write, None, (blocking(), blocking())) == 1
    assert races_between(write, write, None, (side(), null)) == 1


def test_per_thread_streams_race():
    def work(data):
        with cp.cuda.Stream.ptds:
            WRITES["raw"](data)
        both.wait()

    both = threading.Barrier(2)
    with checked() as recording:
        data = ones()
        WRITES["raw"](data)
        threads = [threading.Thread(target=work, args=(data,)) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [row.kind for row in found(recording)] == ["stream_race"]


def test_memory_reused_while_another_stream_reads_it():
    with checked() as recording:
        other, data = side(), ones()
        sync()
        with other:
            data * 2
        del data
        ones()
    (row,) = found(recording)
    assert "the pool took back" in row.message


def test_arrays_from_outside_the_pools():
    cp.cuda.set_allocator(None)
    assert races_between(WRITES["raw"], READS["ufunc"]) == 1
    with checked() as recording:
        for stream in (side(), side(), side()):
            with stream:
                ones()
    assert found(recording) == []


def test_many_live_arrays_keep_their_guards():
    with checked() as recording:
        first = cp.empty(250, f32)
        others = [cp.empty(1, f32) for _ in range(10_000)]
        kernel("fill")((1,), (256,), (first, f32(1), i32(256)))
        del others
    assert [row.bytes for row in found(recording)] == [24]


def test_healthy_programs_on_several_streams():
    with checked() as recording:
        streams = [side() for _ in range(4)]
        bump, tally = kernel("bump"), kernel("tally")
        shared, out, total = ones(), ones(1024), cp.zeros(1, i32)
        matrix, host = ones().reshape(16, 16), cupyx.zeros_pinned(1024, f32)
        sync()
        for _ in range(3):
            for index, stream in enumerate(streams):
                part = slice(256 * index, 256 * (index + 1))
                with stream:
                    out[part].set(host[part])
                    out[part] += (shared * 2 + 1).sum()
                    bump((1,), (256,), (out, i32(256 * index)))
                    out[part].get(out=host[part], blocking=False)
                    matrix[:, index::4] *= 2
                    tally((1,), (1,), (total,))
        sync()
        for _ in range(20):
            with side():
                ones().sum()
            cp.get_default_memory_pool().free_all_blocks()
        with streams[0]:
            shared.get(blocking=False)
        with streams[1]:
            shared += 1
    assert found(recording) == []
    assert set(host) == {3 * 769}


def test_cupys_own_routines_give_nothing_and_the_same_results():
    import cupyx.scipy.ndimage
    import cupyx.scipy.sparse

    def program():
        x = cp.random.default_rng(0).random((48, 48), dtype=f32)
        whole = (x * 10).astype(i32)
        fused = cp.fuse(kernel_name="fused")(lambda a, b: a * b + 1)
        results = [
            cp.linalg.solve(x + 48 * cp.eye(48, dtype=f32), x[0]),
            cp.fft.ifft2(cp.fft.fft2(x)).real,
            whole @ whole.T,
            x[x > 0.5].cumsum(),
            cp.unique(whole),
            cp.partition(x.ravel(), 5)[5],
            cp.median(x, axis=0),
            cp.histogram(x, 8)[0],
            cp.einsum("ij,kj->ik", x, x),
            cupyx.scipy.ndimage.gaussian_filter(x.T, 1),
            cupyx.scipy.sparse.csr_matrix(x)[3:9].toarray(),
            fused(x, x),
            np.sum(x.T, axis=1),
        ]
        return [result.get() for result in results]

    recording, results = run(program)
    assert found(recording, ["error", "warning", "info"]) == []
    for result, plain in zip(results, program(), strict=True):
        np.testing.assert_allclose(result, plain, rtol=1e-5)


@pytest.mark.parametrize("mode", ["Relaxed", "Global"])
def test_graph_capture_is_unharmed(mode):
    with checked() as recording:
        fill, stream, branch, data = kernel("fill"), side(), side(), ones()
        data += 1
        fill((1,), (256,), (data, f32(1), i32(256)))
        sync()
        with stream:
            stream.begin_capture(getattr(cp.cuda.runtime, f"streamCaptureMode{mode}"))
            fill((1,), (256,), (data, f32(2), i32(256)))
            branch.wait_event(stream.record())
            with branch:
                data += 1
            stream.wait_event(branch.record())
            graph = stream.end_capture()
            graph.launch()
            assert float(data.sum()) == 768
    assert found(recording) == []
    assert recording.trace.launches["graph"].notna().sum() == 2


def test_out_of_memory_is_as_without_checks():
    cp.get_default_memory_pool().set_limit(size=2**20)
    with checked() as recording:
        cp.empty(2**20, np.uint8)
        with pytest.raises(cp.cuda.memory.OutOfMemoryError, match="allocating 2,097,152 bytes"):
            cp.empty(2**21, np.uint8)
    assert (recording.trace.allocator["action"] == "oom").sum() == 1


def test_a_dead_context():
    with checked() as recording:
        kernel("fill")((1,), (256,), (ones(250), f32(1), i32(256)))
        with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="IllegalAddress"):
            cases.illegal_address()
    assert [row.bytes for row in found(recording)] == [24]
    assert "fatal_fault" in set(recording.trace.findings()["kind"])


def test_a_destroyed_context():
    with checked() as recording:
        ones()
        with (
            cudaviz.Context.create(0) as context,
            cp.cuda.using_allocator(cp.cuda.MemoryPool().malloc),
        ):
            data = cp.zeros(250, f32)
            fill = cp.RawKernel(SOURCE + "// of its own", "fill")
            fill((1,), (256,), (data, f32(1), i32(256)))
            sync()
            del data
        context.destroy()
    assert [row.bytes for row in found(recording)] == [24]


def test_nothing_is_initialised_held_or_left_behind():
    methods = dict(vars(cp.ndarray))
    with checked():
        assert driver.cuCtxGetCurrent()[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
        gc.disable()
        kernel("fill")((1,), (256,), (ones(), 1.0, i32(256)))
        (ones() + 1).sum()
        assert cp.get_default_memory_pool().used_bytes() == 0
        survivor = ones()
    assert dict(vars(cp.ndarray)) == methods
    survivor[:] = ones()
    assert float(survivor @ survivor) == 256
    assert ones().data.mem.size == 1024


def test_kernels_written_for_other_layouts():
    source = r"""
    extern "C" __global__ void mm(int m, int k, const float* A, const float* B, float* C) {
        int i = threadIdx.x, j = blockIdx.x;
        float sum = 0;
        for (int l = 0; l < k; l++) sum += A[i + l * m] * B[l + j * k];
        C[i + j * m] = sum;
    }"""

    def matrix(rows, columns):
        return cp.arange(rows * columns, dtype=f32).reshape(rows, columns)

    with checked() as recording:
        mm = cp.RawKernel(source, "mm")
        for m, k, n in ((8, 5, 7), (6, 6, 6)):
            a, b, c = (cp.asfortranarray(matrix(*shape)) for shape in ((m, k), (k, n), (m, n)))
            mm((n,), (m,), (i32(m), i32(k), a, b, c))
            assert np.allclose(c.get(), a.get() @ b.get())
        a, b, c = matrix(5, 8).T, matrix(7, 5).T, matrix(7, 8)
        mm((7,), (8,), (i32(8), i32(5), a, b, c))
        assert np.allclose(c.get().T, a.get() @ b.get())
    assert found(recording) == []
