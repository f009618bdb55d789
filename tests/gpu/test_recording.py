"""Counts, bytes and lines of whole recordings."""

import threading
import time

import cupy as cp
import cupyx.scipy.fft
import numpy as np
import pytest
from gpu import cases
from gpu.cases import MiB, _kernel, _ms, _pool, _spinner, _sync, line_of
from support.processes import output_of

import cudaviz
from cudaviz.capture.driver import cupti


def at(frame, case, tag):
    return frame[frame.line.eq(line_of(case, tag)).fillna(False) & frame.file.eq(cases.__file__)]


def allocations(trace):
    return trace.allocator.query("action == 'alloc' and pool == 'cupy'")


def test_three_streams_two_threads_an_fft_and_a_product(keep):
    fill, kept = _kernel("fill"), []
    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(3)]

    def work(stream, launches):
        with stream:
            data = cp.asarray(np.ones(1024, np.float32))
            for _ in range(launches):
                fill((4,), (256,), (data, np.float32(2), np.int32(1024)))
            kept.append((data, data.get()))

    with cudaviz.record() as recording:
        threads = [
            threading.Thread(target=work, args=pair)
            for pair in zip(streams, (30, 70), strict=False)
        ]
        for thread in threads:
            thread.start()
        with streams[2]:
            matrix = cp.empty((256, 256), cp.complex64)
            # cuFFT uploads a new plan on the default stream, and runs it without waiting for that.
            with cupyx.scipy.fft.get_fft_plan(matrix, axes=-1):
                cp.cuda.Stream.null.synchronize()
                kept += [cp.fft.fft(matrix), matrix @ matrix]
        for thread in threads:
            thread.join()
    trace = keep(recording.trace, "three_streams")
    launches, summary = trace.launches, trace.summary()

    fills = launches[launches.kernel == "fill"]
    assert sorted(fills.groupby("stream").size()) == [30, 70]
    assert set(fills.thread) == {thread.native_id for thread in threads}
    assert set(fills.grid_x) == {4} and set(fills.block_x) == {256}
    libraries = launches[launches.kernel != "fill"]
    assert libraries.line.nunique() == 1 and libraries.stream.nunique() == 1
    assert any("fft" in name for name in libraries.kernel), set(libraries.kernel)
    assert any("gemm" in name for name in libraries.kernel), set(libraries.kernel)
    assert launches.generation.is_unique and set(launches.file) == {__file__}
    assert (launches.launch_ns - 100_000 < launches.start_ns).all()
    assert (launches.start_ns < launches.end_ns).all()

    copies = trace.copies[trace.copies.thread.isin(fills.thread)]
    assert sorted(copies.kind) == ["device_to_host"] * 2 + ["host_to_device"] * 2
    assert set(copies.bytes) == {4096}
    assert summary["final_used_bytes"] == _pool().used_bytes() > 0
    assert summary["final_reserved_bytes"] == _pool().total_bytes()
    assert set(launches.stream) <= set(trace.streams.id)
    assert set(launches.context) == set(trace.contexts.id)
    assert "driver" in set(trace.allocator.pool)
    assert trace.info.devices[0]["name"] and not trace.info.notes


def test_attach_to_running_kernel():
    started = []
    old, new = cases.attach_to_running_kernel(lambda: started.append(cudaviz.record()))
    trace = started[0].trace
    assert len(at(trace.launches, cases.attach_to_running_kernel, "after")) == 1
    assert at(allocations(trace), cases.attach_to_running_kernel, "after").bytes.tolist() == [
        64 * MiB
    ]
    assert trace.summary()["final_used_bytes"] == 128 * MiB
    # Not `query`, whose copy of this frame's locals would keep the arrays.
    assert trace.baseline.bytes[trace.baseline.level == "block"].sum() == 64 * MiB
    del old, new
    _pool().free_all_blocks()
    started[0].stop()
    assert _pool().used_bytes() == 0
    timeline = started[0].trace.memory_timeline()
    assert timeline.used_bytes.min() == timeline.used_bytes.iloc[-1] == 0
    assert timeline.reserved_bytes.min() == timeline.reserved_bytes.iloc[-1] == 0


def test_cached_blocks():
    with cudaviz.record() as recording:
        cases.cached_blocks()
    summary = recording.trace.summary()
    actions = at(recording.trace.allocator, cases.cached_blocks, "alloc").action.tolist()
    assert (actions.count("alloc"), actions.count("segment_alloc")) == (3, 1)
    assert (summary["final_used_bytes"], summary["final_reserved_bytes"]) == (0, 512 * MiB)


def test_million_memory_events():
    with cudaviz.record() as recording:
        peak = cases.million_memory_events()
    trace = recording.trace
    churn = at(trace.allocator, cases.million_memory_events, "churn").action.value_counts()
    assert (churn["alloc"], churn["free_completed"]) == (500_000, 500_000)
    assert trace.allocator.line.iloc[-1] == line_of(cases.million_memory_events, "peak")
    assert trace.summary()["peak_used_bytes"] == peak.nbytes == 256 * MiB
    assert trace.summary()["dropped"] == 0


def test_two_hundred_thousand_launches():
    with cudaviz.record() as recording:
        cases.overhead_after_stopping()
    launches = at(recording.trace.launches, cases.overhead_after_stopping, "launch")
    assert len(launches) == launches.end_ns.count() == 200_000
    assert not recording.left_overhead


def test_a_bounded_recording_keeps_exact_totals():
    data = cp.ones(8)
    data + 1
    with cudaviz.record(max_bytes="1 MB") as recording:
        big = cp.empty(MiB, cp.uint8)
        del big
        for _ in range(100_000):
            data + 1
    summary = recording.trace.summary()
    assert summary["dropped"] > 0 and len(recording.trace.launches) < 100_000
    assert summary["launches"] == 100_000
    assert (summary["peak_used_bytes"], summary["final_used_bytes"]) == (MiB + 512, 512)


def test_events_arrive_while_the_queue_is_full():
    spin, lags = _spinner(), []

    def listen(batch):
        lags.extend(time.time_ns() - end for end in batch["launches"].end_ns.dropna())

    with cudaviz.record() as recording:
        recording.feed.subscribe(listen)
        for _ in range(500):
            spin((1,), (1,), _ms(2))
        queued = recording.trace.launches
        assert len(queued) == 500 and queued.end_ns.isna().any()
        _sync()
        arrived_live = len(lags)
    print("lag in ms", np.percentile(lags, [50, 100]) / 1e6)
    assert arrived_live > 250 and len(lags) == 500


def test_recordings_nest():
    spin = _spinner()
    with cudaviz.record() as outer:
        older = cp.empty(MiB, cp.uint8)
        spin((1,), (1,), _ms(200))
        with cudaviz.record(host=True) as inner:
            spin((2,), (1,), _ms(0))
            np.ones(1000)
        spin((3,), (1,), _ms(0))
    assert outer.trace.launches.grid_x.tolist() == [1, 2, 3]
    assert inner.trace.launches.grid_x.tolist() == [2]
    assert inner.trace.summary()["peak_used_bytes"] == older.nbytes
    assert inner.trace.baseline.query("level == 'block'").file.tolist() == [__file__]
    assert "numpy" in set(inner.trace.allocator.pool) - set(outer.trace.allocator.pool)


def test_without_cupti_memory_is_still_recorded(monkeypatch):
    def missing(release):
        raise RuntimeError(release)

    monkeypatch.setattr(cupti, "_find", missing)
    check = cp.RawKernel('extern "C" __global__ void k() { assert(threadIdx.x); }', "k")
    with cudaviz.record() as recording:
        data = cp.ones(MiB, cp.uint8)
        check((1,), (2,), ())
        with pytest.raises(cudaviz.DeviceAssertionError, match=r"threadIdx\.x"):
            _sync()
    summary = recording.trace.summary()
    assert summary["final_used_bytes"] == data.nbytes and summary["launches"] is None
    assert "pip install" in summary["lacks"] and summary["assertions"] == 1


def test_loading_creates_no_context_and_follows_a_later_import(tmp_path):
    printed = output_of(
        """
        import ctypes, sys
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext cudaviz", store_history=True).raise_error()
        shell.run_cell("%cudaviz trace", store_history=True).raise_error()
        NOT_INITIALIZED = 3
        count = ctypes.c_int()
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) == NOT_INITIALIZED
        assert "cupy" not in sys.modules
        shell.run_cell("import cupy\\nx = cupy.ones(512, 'f4')", store_history=True).raise_error()
        trace = shell.run_line_magic("cudaviz", "trace")
        assert trace.launches.line.tolist() == [2], trace.launches
        assert trace.summary()["final_used_bytes"] == 2048
        assert trace.holders.path.tolist() == ["x"] and len(trace.ledger)
        """,
        tmp_path,
        gpu=True,
    )
    assert printed.startswith("cudaviz is recording on NVIDIA")
