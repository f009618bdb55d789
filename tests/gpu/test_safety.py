"""Recording is never the cause."""

import contextlib
import os
import signal
import threading
import time

import cupy as cp
import numpy as np
import pytest
from gpu.cases import _ms, _pool, _spinner, _sync
from support.processes import output_of, run_program
from support.shells import fresh_shell, run

import cudaviz


def test_sixteen_threads_while_another_reads():
    def work():
        with cp.cuda.Stream(non_blocking=True):
            total = cp.empty(16, cp.int64)
            total[...] = start
            for _ in range(500):
                total = total + 1
            results.append(int(total.get()[0]))

    start, results = cp.zeros(16, cp.int64), []
    start + 1
    _sync()
    with cudaviz.record() as recording:
        threads = [threading.Thread(target=work) for _ in range(16)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            trace = recording.trace
            assert trace.launches.generation.dropna().is_unique
            assert trace.memory_timeline().used_bytes.min() >= 0
            assert set(trace.launches.stack_id.dropna()) <= set(trace._tables["stacks"].id)
    trace = recording.trace
    additions = trace.launches[trace.launches.kernel.str.startswith("cupy_add")]
    assert results == [500] * 16
    assert additions.groupby("thread").end_ns.count().tolist() == [500] * 16
    assert trace.summary()["final_used_bytes"] == _pool().used_bytes()


@pytest.mark.exclusive
def test_a_thousand_starts_and_stops():
    data, began = cp.ones(8), time.perf_counter()
    data + 1
    threads, allocator = threading.active_count(), cp.cuda.get_allocator()
    free_bytes = cp.cuda.runtime.memGetInfo()[0]
    for start in range(1, int(os.environ.get("STARTS", 1000)) + 1):
        with cudaviz.record() as recording:
            data + 1
        assert recording.trace.launches.end_ns.count() == 1
        if start % 20 == 0:  # So that a run which is cut off still tells how far it came.
            print(f"{start} starts in {time.perf_counter() - began:.1f} s", flush=True)
    assert (threading.active_count(), cp.cuda.get_allocator()) == (threads, allocator)
    assert free_bytes - cp.cuda.runtime.memGetInfo()[0] < 64 * 2**20


test_a_thousand_starts_and_stops.timeout_s = 200


def test_reload_and_unload():
    with fresh_shell() as shell:
        run(shell, "import cupy; x = cupy.ones(128, 'f4')", "%load_ext cudaviz", "x + 1;")
        run(shell, "%reload_ext cudaviz", "y = x + 1", "trace = %cudaviz trace")
        assert shell.user_ns["trace"].summary()["launches"] == 1
        run(shell, "%cudaviz on --checks", "y = x + 1", "%cudaviz clear", "%unload_ext cudaviz")
        run(shell, "assert float((x + y).sum()) == 384")
        assert not any(thread.name.startswith("cudaviz") for thread in threading.enumerate())


@pytest.mark.parametrize("waiter", ["the user", "cudaviz"])
def test_ctrl_c_inside_a_wait(waiter):
    spin = _spinner()
    with pytest.raises(KeyboardInterrupt), cudaviz.record() as recording:
        spin((1,), (1,), _ms(800))
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        if waiter == "the user":
            _sync()
            time.sleep(5)
    assert not recording.active and len(recording.trace.launches) == 1
    with cudaviz.record() as recording:
        spin((1,), (1,), _ms(0))
    assert recording.trace.launches.end_ns.count() == 1


def test_fork_and_spawn(tmp_path):
    printed = output_of(
        """
        import multiprocessing, cupy, cudaviz

        def total():
            print(int(cupy.arange(5).sum()), flush=True)

        def child(method, target):
            process = multiprocessing.get_context(method).Process(target=target)
            process.start()
            process.join()
            assert process.exitcode == 0

        if __name__ == "__main__":
            with cudaviz.record(path="run.cudaviz") as recording:
                child("fork", total)
                total()
                child("fork", lambda: print(recording.trace.info.source, flush=True))
                child("spawn", total)
            assert cudaviz.load("run.cudaviz").summary() == recording.trace.summary()
        """,
        tmp_path,
        gpu=True,
    )
    assert printed.split() == ["10", "10", "cupy", "10"]


@pytest.mark.parametrize(
    ("ending", "status", "complete"),
    [("sys.exit(3)", 3, True), ("time.sleep(1); os.kill(os.getpid(), 9)", -9, False)],
)
def test_the_end_of_the_process_while_recording(ending, status, complete, tmp_path):
    program = f"""
        import os, sys, threading, time, cupy, cudaviz
        cudaviz.record(path="run.cudaviz")
        data = cupy.ones(8)
        def forever():
            while True:
                data + 1
                time.sleep(0.001)
        threading.Thread(target=forever, daemon=True).start()
        for _ in range(100):
            -data
        {ending}
    """
    done = run_program(program, tmp_path, gpu=True)
    assert (done.returncode, done.stderr) == (status, "")
    trace = cudaviz.load(tmp_path / "run.cudaviz")
    assert trace.launches.kernel.str.contains("negative").sum() == 100
    assert trace.info.complete == complete


def test_results_and_errors_are_the_same():
    def outcomes():
        for action in (
            lambda: cp.sort(cp.random.default_rng(1).random(1000)).get().tolist(),
            lambda: cp.empty(2**50),
            lambda: cp.empty(-1),
            lambda: cp.cuda.alloc("many"),
            lambda: cp.cuda.Device(99).use(),
            lambda: _spinner()((1,), (4096,), _ms(0)),
            lambda: type(cp.ones(1).data.mem),
            lambda: cp.cuda.get_allocator() == _pool().malloc,
            lambda: np.asarray(cp.ones(1)),
        ):
            try:
                yield action()
            except Exception as error:
                yield type(error), str(error).split("(allocated")[0]

    with cudaviz.record():
        recorded = list(outcomes())
    assert recorded == list(outcomes())


def test_it_may_stop_inside_a_capture():
    stream, data = cp.cuda.Stream(non_blocking=True), cp.zeros(4)
    data += 1
    _sync()
    with stream, contextlib.ExitStack() as recording:
        recording.enter_context(cudaviz.record())
        stream.begin_capture()
        data += 1
        time.sleep(0.3)
        recording.close()
        stream.end_capture().launch(stream)
        assert data.get().tolist() == [2] * 4


@pytest.mark.parametrize("question", ["stream", "event", "memory"])
def test_cupti_stays_while_another_thread_polls(question):
    def poll():
        while not enough.wait(0.001):
            ask()

    stream, enough = cp.cuda.Stream(non_blocking=True), threading.Event()
    event = stream.record()
    ask = dict(
        stream=lambda: stream.done, event=lambda: event.done, memory=cp.cuda.runtime.memGetInfo
    )[question]
    (poller := threading.Thread(target=poll)).start()
    with cudaviz.record() as polled:
        cp.ones(1)
        time.sleep(0.3)
    enough.set()
    poller.join()
    with cudaviz.record() as alone:
        cp.ones(1)
        time.sleep(0.3)
    assert polled.left_overhead and not alone.left_overhead


def test_a_kernel_that_ends_while_python_exits_aborts_nothing(tmp_path):
    program = """
        import time, cupy, cudaviz

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(6)

        slow = Slow()
        cudaviz.record()
        # About 4 s, which outlasts the wait at exit.
        spin = "for (long start = clock64(); clock64() - start < 8000000000L;) {} y = 0"
        cupy.ElementwiseKernel("", "int32 y", spin, "spin")(cupy.empty(1, "i4"))
        print("done")
    """
    assert output_of(program, tmp_path, gpu=True).split() == ["done"]


GRAPH_FLOOD = """
    import time, cupy, cudaviz
    resident_mb = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
    data = cupy.zeros({size}, "f4")
    data += 1
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(1000):
            data += 1
        graph = stream.end_capture()
    graph.launch(stream)
    with cudaviz.record(max_bytes="16 MB", path={path}) as recording:
        start, most, replays, end = resident_mb(), 0, 0, time.monotonic() + 5
        while time.monotonic() < end:
            graph.launch(stream)
            most, replays = max(most, resident_mb() - start), replays + 1
    print(most, replays, recording.trace.summary()["launches"])
"""


@pytest.mark.exclusive
@pytest.mark.parametrize(
    ("size", "path"), [(1, "'run.cudaviz'"), (2**23, None)], ids=["tiny kernels", "a long queue"]
)
def test_max_bytes_holds_in_a_flood_of_graphs(size, path, tmp_path):
    printed = output_of(GRAPH_FLOOD.format(size=size, path=path), tmp_path, gpu=True)
    grown_mb, replays, launches = map(float, printed.split())
    assert grown_mb < 16 + 32 and launches == 1000 * replays


def test_no_other_python_runs_and_no_thread_of_ours_takes_a_signal(tmp_path):
    program = """
        import os, signal, sys, time, cudaviz
        recording = cudaviz.record()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        import cupy
        data, threads, end = cupy.ones(8), set(), time.monotonic() + 1.5
        os.kill(os.getpid(), signal.SIGTERM)
        while time.monotonic() < end:
            data + 1
            threads.add(len(sys._current_frames()))
        recording.stop()
        print(threads, signal.sigwait({signal.SIGTERM}).name)
    """
    assert output_of(program, tmp_path, gpu=True).split() == ["{1}", "SIGTERM"]


def test_a_killed_programs_file_names_its_gpu_its_lines_and_its_failed_assertion(tmp_path):
    program = """
        import os, time, cudaviz
        cudaviz.record(path="run.cudaviz")
        import cupy
        source = 'extern "C" __global__ void k() { assert(threadIdx.x < 3); }'
        cupy.RawKernel(source, "k")((1,), (4,), ())
        time.sleep(2)
        os.kill(os.getpid(), 9)
    """
    assert run_program(program, tmp_path, gpu=True).returncode == -9
    trace = cudaviz.load(tmp_path / "run.cudaviz")
    assert trace.info.devices[0]["name"] and "cupy" in trace.info.versions
    assert trace.assertions.line.tolist() == trace.launches.line.tolist() == [6]
    assert "RawKernel" in trace.stack(trace.launches.stack_id[0]).source.dropna().iloc[-1]


def test_an_assertion_finds_its_launch_long_before_anybody_reads():
    source = 'extern "C" __global__ void k() { assert(threadIdx.x < 3); }'
    data = cp.ones(8)
    with cudaviz.record() as recording:
        cp.RawKernel(source, "k")((1,), (4,), ())
        for _ in range(40_000):
            data += 1
        with pytest.raises(cudaviz.DeviceAssertionError):
            _sync()
    trace = recording.trace
    assert trace.assertions.caller.tolist() == [trace.launches.generation[0]]
