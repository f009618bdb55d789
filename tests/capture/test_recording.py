"""`cudaviz.record()`, end to end, on real NumPy allocations."""

import gc
import os
import resource
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from support.processes import output_of, run_program, wait_until

import cudaviz
from cudaviz.capture.core import lifecycle
from cudaviz.capture.core.sink import Extent
from cudaviz.capture.sources.numpy import NumpySource
from cudaviz.trace.stacks import looks_like_user_file


def allocations(trace):
    return trace.allocator.query("action == 'alloc'")


def held_bytes(recording):
    return recording._sink._read(Extent.unread).bytes


def this_line():
    return sys._getframe(1).f_lineno


def test_each_event_has_its_bytes_and_its_line():
    with cudaviz.record() as recording:
        kept, line = np.empty(1000), this_line()
        np.empty(3000)
    trace = recording.trace
    assert trace.allocator.action.tolist() == ["alloc", "alloc", "free_completed"]
    assert trace.allocator.line.tolist() == [line, line + 1, line + 1]
    assert trace.allocator.addr[0] == kept.ctypes.data
    assert (trace.summary()["peak_host_bytes"], trace.summary()["final_host_bytes"]) == (
        32000,
        8000,
    )
    assert trace.stack(trace.allocator.stack_id[1]).source.iloc[-1].strip() == "np.empty(3000)"
    assert "no GPU" in trace.summary()["lacks"]


def test_cudavizs_own_arrays_are_left_out():
    with cudaviz.record() as recording:
        with cudaviz.range("step"):
            np.empty(1000)
        for _ in range(3):
            recording.trace.findings()
            recording.trace.memory_timeline()
    assert allocations(recording.trace).bytes.tolist() == [8000]


def test_cudavizs_own_arrays_take_no_room_among_the_stacks():
    with cudaviz.record() as recording:
        np.empty(1000)
        recording.trace.findings()
    trace = recording.trace
    # Events leave cudaviz's frames out, and samples keep them.
    stacks = trace._tables["stacks"]
    called_here = stacks[stacks.parent.isin(stacks.id[stacks.file == __file__])]
    assert len(allocations(trace)) == 1
    assert not called_here.file.str.contains("/pandas/").any()


def test_freeing_an_older_array_makes_nothing_negative():
    older = np.empty(1000)
    with cudaviz.record() as recording:
        del older
        np.empty(10)
    assert recording.trace.memory_timeline().host_bytes.tolist() == [0, 80, 0]


def test_code_objects_that_reuse_an_address_keep_their_own_lines():
    with cudaviz.record() as recording:
        for number in range(1, 200):
            exec(compile("\n" * number + "np.empty(1)", f"cell{number}.py", "exec"))
    made = allocations(recording.trace)
    assert made.file.tolist() == [f"cell{number}.py" for number in range(1, 200)]
    assert made.line.tolist() == list(range(2, 201))


def test_recordings_nest_and_may_stop_in_any_order():
    outer = cudaviz.record()
    first = np.empty(100)
    inner, blind = cudaviz.record(), cudaviz.record(host=False)
    second = np.empty(200)
    outer.stop()
    del first, second
    inner.stop()
    blind.stop()
    assert outer.trace.memory_timeline().host_bytes.tolist() == [0, 800, 2400]
    assert inner.trace.memory_timeline().host_bytes.tolist() == [800, 2400, 1600, 0]
    assert blind.trace.allocator.empty and blind.trace.summary()["peak_host_bytes"] is None
    assert lifecycle.current() is None


def test_ranges_as_blocks_and_decorators():
    @cudaviz.range("each")
    def recurse(depth):
        return recurse(depth - 1) if depth else np.empty(5)

    recurse(1)
    with cudaviz.record() as recording, cudaviz.range("whole"):
        recurse(1)
        during = recording.trace
    assert during.ranges.end_ns.isna().tolist() == [True, False, False]
    assert recording.trace.ranges.name.tolist() == ["whole", "each", "each"]
    assert recording.trace.ranges.end_ns.is_monotonic_decreasing
    assert allocations(recording.trace).bytes.tolist() == [40]


def test_sixteen_threads_while_another_reads():
    def churn():
        for _ in range(2000):
            np.empty(10)

    with cudaviz.record() as recording:
        threads = [threading.Thread(target=churn) for _ in range(16)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            assert recording.trace.memory_timeline().host_bytes.min() == 0
    made = allocations(recording.trace).query("bytes == 80")
    assert made.groupby("thread").size().to_dict() == {each.native_id: 2000 for each in threads}


@pytest.mark.slow
def test_a_thousand_starts_and_stops_leave_nothing_behind():
    def count(kind):
        return len(os.listdir(f"/proc/self/{kind}"))

    cudaviz.record().stop()
    threads, files, finders = count("task"), count("fd"), list(sys.meta_path)
    for size in range(1, 1001):
        with cudaviz.record() as recording:
            np.empty(size, np.uint8)
        assert recording.trace._tables.stored("allocator")["bytes"].to_pylist() == [size, size]
    # The last errands' threads may still be ending, and Arrow may have started some.
    assert count("task") < threads + 100
    assert count("fd") <= files and sys.meta_path == finders


def test_it_holds_no_array_or_frame():
    def make():
        array = np.empty(100)
        return weakref.ref(array)

    gc.disable()
    try:
        with cudaviz.record():
            assert make()() is None
    finally:
        gc.enable()


def test_past_max_bytes_live_blocks_and_peaks_stay_exact():
    samples = []
    with cudaviz.record(max_bytes="1 MB") as recording:
        recording.feed.subscribe(lambda batch: samples.append(batch.stored("samples").num_rows))
        kept, line = np.empty(1000), this_line()
        np.empty(10**6)
        for _ in range(30):
            for size in range(1, 5000):
                np.empty(size, np.uint8)
            lifecycle.current().collect()
        assert held_bytes(recording) <= 10**6
    trace, summary = recording.trace, recording.trace.summary()
    dropped = summary["dropped"] - (sum(samples) - len(trace.samples))
    assert dropped + len(trace.allocator) == 3 + 2 * 30 * 4999 > len(trace.allocator)
    assert (summary["peak_host_bytes"], summary["final_host_bytes"]) == (8_008_000, kept.nbytes)
    assert trace.live_blocks(trace.info.end_ns).line.tolist() == [line]
    assert "went" in summary["notes"]


def test_max_bytes_holds_with_ever_new_stacks():
    with cudaviz.record(max_bytes="8 MB") as recording:
        for number in range(30_000):
            exec(compile("np.empty(1)", f"generated_{number}.py", "exec"))
        lifecycle.current().collect()
        assert held_bytes(recording) <= 8_000_000
    summary = recording.trace.summary()
    assert summary["dropped"] + len(recording.trace.allocator) == 60_000
    assert "too many distinct stacks" in summary["notes"]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffimport numpy\r\n\r\nnumpy.empty(5)  # é \r\n".encode(),
        "import numpy\r\x0c\rnumpy.empty(5)  # é".encode(),
        "# coding: latin-1\nimport numpy\nnumpy.empty(5)  # é\n".encode("latin-1"),
    ],
)
def test_a_lines_text_is_read_however_its_file_was_saved(saved, tmp_path):
    (script := tmp_path / "script.py").write_bytes(saved)
    with cudaviz.record() as recording:
        exec(compile(saved, str(script), "exec"), {})
    trace = recording.trace
    assert trace.stack(trace.allocator.stack_id[0]).source.iloc[-1] == "numpy.empty(5)  # é"


def test_a_line_and_a_thread_keep_their_names_until_somebody_reads(tmp_path):
    (script := tmp_path / "script.py").write_text("np.empty(5)")
    with cudaviz.record(path=tmp_path / "run.cudaviz") as recording:
        code = compile(script.read_text(), str(script), "exec")
        worker = threading.Thread(target=exec, args=(code, {"np": np}), name="brief")
        worker.start()
        worker.join()
        wait_until(lambda: len(cudaviz.load(tmp_path / "run.cudaviz").allocator))
        script.write_text("edited = True")
    trace = recording.trace
    assert trace.stack(trace.allocator.stack_id[0]).source.iloc[-1] == "np.empty(5)"
    assert trace.threads.set_index("id").name[worker.native_id] == "brief"


@pytest.mark.parametrize(
    "file",
    [
        "/home/a/train.py",
        "/home/a/lib/python_tools/x.py",
        "/home/a/my-packages/x.py",
        "/home/a/torchinductor_test.py",
        "/opt/lib64/python3.13t/os.py",
        "/usr/lib/python3/dist-packages/x.py",
        "/tmp/torchinductor_a/x.py",
        f"/cache/ab/cab{'0' * 49}.py",
        "<eval_with_key>.3",
        "<frozen os>",
    ],
)
def test_the_recorder_and_the_readers_agree_on_whose_file_it_is(file):
    with cudaviz.record() as recording:
        exec(compile("np.empty(5)", file, "exec"))
    assert (recording.trace.allocator.file[0] == file) == looks_like_user_file(file)


def test_the_file_equals_the_trace(tmp_path):
    with cudaviz.record(path=tmp_path / "run.cudaviz") as recording:
        for _ in range(3):
            np.empty(100)
            time.sleep(0.2)
    loaded = cudaviz.load(tmp_path / "run.cudaviz")
    assert loaded.allocator.equals(recording.trace.allocator)
    assert loaded.summary() == recording.trace.summary()


@pytest.mark.parametrize("fatal", [signal.SIGKILL, signal.SIGSEGV])
def test_the_file_outlives_a_crash(fatal, tmp_path):
    program = f"""
        import os, time, numpy, cudaviz
        cudaviz.record(path="run.cudaviz")
        kept = numpy.empty(1234, "u1")
        while cudaviz.load("run.cudaviz").allocator.empty:
            time.sleep(0.1)
        os.kill(os.getpid(), {int(fatal)})
    """
    assert run_program(program, tmp_path).returncode == -fatal
    summary = cudaviz.load(tmp_path / "run.cudaviz").summary()
    assert (summary["complete"], summary["final_host_bytes"]) == (False, 1234)


def test_a_full_disk_spares_the_program_and_the_earlier_file(tmp_path):
    (tmp_path / "run.cudaviz").write_text("earlier")
    program = """
        import random, numpy, cudaviz
        with cudaviz.record(path="run.cudaviz") as recording:
            while recording.active:
                numpy.empty(random.randrange(1000))
        print(recording.trace.summary()["notes"])
    """

    def shrink_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    done = run_program(program, tmp_path, preexec_fn=shrink_disk)
    assert done.returncode == 0 and "stopped recording" in done.stdout
    assert done.stderr.count("CudavizWarning") <= 2 and "run.cudaviz" in done.stderr
    assert (tmp_path / "run.cudaviz").read_text() == "earlier"


def test_a_forked_child_records_for_itself_and_exit_closes_the_file(tmp_path):
    program = """
        import os, sys, warnings, numpy, cudaviz
        warnings.simplefilter("ignore", DeprecationWarning)
        parents = cudaviz.record(path="run.cudaviz")
        numpy.empty(11, "u1")
        if not os.fork():
            with cudaviz.record() as childs:
                numpy.empty(22, "u1")
            print(parents.active, childs.trace.summary()["peak_host_bytes"])
            sys.exit()
        os.wait()
    """
    assert output_of(program, tmp_path).split() == ["False", "22"]
    summary = cudaviz.load(tmp_path / "run.cudaviz").summary()
    assert (summary["complete"], summary["peak_host_bytes"]) == (True, 11)


def test_another_process_that_closes_every_descriptor_keeps_its_own_file(tmp_path):
    program = """
        import os, numpy, cudaviz
        with cudaviz.record(path="run.cudaviz"):
            os.closerange(3, 100)
            logs = [open("log", "a") for _ in range(20)]
            numpy.empty(11, "u1")
        print("mine", file=logs[0], flush=True)
    """
    output_of(program, tmp_path)
    assert (tmp_path / "log").read_text() == "mine\n"
    assert cudaviz.load(tmp_path / "run.cudaviz").summary()["peak_host_bytes"] == 11


def test_the_start_of_another_process_is_no_line_of_the_users(tmp_path):
    program = """
        import multiprocessing, numpy, cudaviz
        from concurrent.futures import ProcessPoolExecutor
        from functools import partial

        if __name__ == "__main__":
            start = partial(cudaviz.record, path="run.cudaviz")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start) as pool:
                pool.submit(numpy.empty, 11, "u1").result()
    """
    output_of(program, tmp_path)
    made = allocations(cudaviz.load(tmp_path / "run.cudaviz"))
    assert 11 in made.bytes.tolist() and made.file.isna().all()


def test_a_fault_inside_turns_it_off_with_one_warning(monkeypatch, internal_errors):
    with (
        pytest.warns(cudaviz.CudavizWarning, match="fault of its own") as warned,
        cudaviz.record() as recording,
    ):
        np.empty(10)
        assert len(recording.trace.allocator) == 2
        monkeypatch.setattr(NumpySource, "collect", lambda *_: 1 / 0)
        lifecycle.current().collect()
        wait_until(lambda: lifecycle.current() is None)
        assert np.ones(3).sum() == 3
    assert len(warned) == 1 and not recording.active
    assert "collecting events" in internal_errors()[0]
    assert not recording.trace.info.complete
    assert (
        len(recording.trace.allocator) == 2 and "ZeroDivision" in recording.trace.summary()["notes"]
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(assertions="yes"), "'recover', 'trap' or 'off'"),
        (dict(checks="all"), "True or False"),
        (dict(max_bytes="lots"), "not a size"),
        (dict(max_bytes="1e999"), "not a size"),
        (dict(max_bytes=0), "above 0"),
        (dict(path=3), "file name"),
        (dict(user_code=None), "a path or a list"),
        (dict(user_code=[np]), "a path or a list"),
        (dict(path="/no/such/folder/run.cudaviz"), "/no/such/folder"),
    ],
)
def test_bad_settings_start_nothing(settings, words):
    with pytest.raises(cudaviz.CudavizError, match=words):
        cudaviz.record(**settings)
    assert lifecycle.current() is None
