"""Sampling the host's stacks. How exact the times are is for benchmarks/sampling.py to say."""

import contextlib
import dataclasses
import os
import queue
import re
import signal
import sys
import threading
import time
import timeit
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.processes import output_of, wait_until
from support.shells import fresh_shell, run

import cudaviz
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.sources import timers
from cudaviz.trace import host_time

MS = 10**6


def this_line():
    return sys._getframe(1).f_lineno


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def hold_the_gil():
    sum(range(10**7))


def costliest(trace):
    return trace.time_account().iloc[0]


def host_ns(trace, line):
    return trace.by_line().query(f"file == '{__file__}' and line == {line}").host_ns.sum()


def through_a_pipe():
    reader, writer = os.pipe()
    threading.Timer(0.2, os.close, (writer,)).start()
    with open(reader) as pipe:
        return pipe.read(), this_line()


def from_a_queue():
    items = queue.Queue()
    threading.Timer(0.2, items.put, (None,)).start()
    return items.get(), this_line()


def in_a_generator():
    def slow():
        yield time.sleep(0.2), this_line()

    return next(slow())


@pytest.mark.parametrize(
    "work",
    [
        lambda: (time.sleep(0.2), this_line()),
        lambda: (sum(range(2 * 10**7)), this_line()),
        lambda: (np.sin(np.arange(2 * 10**7)).sum(), this_line()),
        through_a_pipe,
        from_a_queue,
        in_a_generator,
    ],
)
def test_each_way_to_spend_time_is_charged_to_its_own_line(work):
    with cudaviz.record() as recording:
        _, line = work()
    trace = recording.trace
    first = costliest(trace)
    assert (first.part, first.file, first.line) == ("host", __file__, line)
    assert trace.time_account().duration_ns.sum() == trace.summary()["duration_ns"]
    assert trace.by_line().set_index("line").host_ns[line] >= first.duration_ns


def test_samples_lie_inside_the_recording_and_never_overlap_on_a_thread():
    with cudaviz.record() as outer:
        spin(0.05)
        with cudaviz.record() as inner:
            spin(0.05)
    for trace in (outer.trace, inner.trace):
        samples = trace.samples
        assert samples.start_ns.min() >= trace.info.start_ns
        assert samples.end_ns.max() <= trace.info.end_ns
        assert (samples.start_ns[1:].to_numpy() >= samples.end_ns[:-1].to_numpy()).all()
        assert set(samples.thread) == {threading.get_native_id()}


def test_waiting_is_told_from_computing():
    with cudaviz.record() as recording:
        time.sleep(0.2)
        hold_the_gil()
    samples = recording.trace.samples
    lines = samples.assign(ns=samples.end_ns - samples.start_ns).groupby("line")[["ns", "cpu_ns"]]
    shares = lines.sum().nlargest(2, "ns").sort_index().eval("cpu_ns / ns")
    assert shares.iloc[0] > 5 * shares.iloc[1]


def test_the_users_threads_are_sampled_and_a_librarys_are_not():
    is_done = threading.Event()
    idle = threading.Thread(target=is_done.wait)
    worker = threading.Thread(target=spin, args=(0.2,), name="worker")
    with cudaviz.record() as recording:
        idle.start()
        worker.start()
        worker.join()
        is_done.set()
    trace = recording.trace
    assert set(trace.samples.thread) == {threading.get_native_id(), worker.native_id}
    assert "worker" in set(trace.threads.name)
    assert trace.by_function().set_index("function").self_host_ns["spin"] > 0


def test_installed_code_that_is_named_counts_as_the_users():
    waiting = threading.Thread(target=threading.Event().wait, args=(0.1,))
    with cudaviz.record(user_code=threading.__file__) as recording:
        waiting.start()
        waiting.join()
    assert waiting.native_id in set(recording.trace.samples.thread)


def test_generated_code_is_charged_to_its_caller():
    slow = dataclasses.field(default_factory=partial(time.sleep, 0.2))
    kind = dataclasses.make_dataclass("Slow", [("value", object, slow)])
    with cudaviz.record() as recording:
        _, line = kind(), this_line()
    assert tuple(costliest(recording.trace)[["file", "line"]]) == (__file__, line)


def test_generated_code_does_not_make_a_librarys_thread_the_users():
    slow = dataclasses.field(default_factory=partial(time.sleep, 0.1))
    thread = threading.Thread(target=dataclasses.make_dataclass("Slow", [("value", object, slow)]))
    with cudaviz.record() as recording:
        thread.start()
        thread.join()
    assert set(recording.trace.samples.thread) == {threading.get_native_id()}


def test_a_running_recording_has_the_line_that_still_runs():
    is_done = threading.Event()
    with cudaviz.record() as recording:
        thread, line = threading.Thread(target=lambda: is_done.wait()), this_line()
        thread.start()
        time.sleep(0.1)
        lines = set(recording.trace.samples.line)
        is_done.set()
    assert line in lines


def test_nothing_is_sampled_between_cells():
    with fresh_shell() as shell:
        run(shell, "import threading, time", "%load_ext cudaviz")
        run(shell, "threading.Thread(target=lambda: time.sleep(0.5)).start(); time.sleep(0.1)")
        time.sleep(0.3)
        run(shell, "time.sleep(0.1)", "%cudaviz off", "trace = %cudaviz trace")
        trace = shell.user_ns["trace"]
    cells, samples = trace.ranges.query("kind == 'cell'"), trace.samples
    pause = cells.end_ns.iloc[0], cells.start_ns.iloc[1]
    assert not ((samples.end_ns > pause[0]) & (samples.start_ns < pause[1])).any()
    parts = trace.time_account().groupby("part", observed=True).duration_ns.sum()
    assert parts["between_cells"] >= 300 * MS and parts["host"] >= 150 * MS
    assert "in which cells ran" in trace._tables.headline.sentence
    assert trace.findings().empty


def test_totals_by_line_outlive_the_samples():
    with cudaviz.record(max_bytes="1 MB") as recording:
        _, line = time.sleep(0.2), this_line()
        for _ in range(30):
            for size in range(1, 5000):
                np.empty(size, np.uint8)
            lifecycle.current().collect()
    trace = recording.trace
    assert line not in set(trace.samples.line.dropna())
    account = trace.time_account()
    assert account.duration_ns.sum() == trace.summary()["duration_ns"]
    (kept_ns,) = account.query("line == @line").duration_ns
    assert kept_ns == trace.by_line().set_index("line").host_ns[line] > 150 * MS
    # A span that has only a part of what was dropped cannot say which part.
    later = trace.between(trace.info.start_ns + MS, None).time_account()
    assert line not in set(later.line.dropna()) and "unknown" in set(later.part)


def test_a_flood_of_sampled_stacks_leaves_room_for_events():
    source = "import time\n" + "".join(f"def f{n}(): f{n + 1}()\n" for n in range(200))
    with cudaviz.record(max_bytes="1 MB") as recording:
        for number in range(40):
            names = {}
            code = source + "def f200(): time.sleep(0.01)"
            exec(compile(code, f"/env/site-packages/deep{number}.py", "exec"), names)
            _, line = names["f0"](), this_line()
        kept, own_line = np.empty(1000), this_line()
    trace = recording.trace
    assert (
        trace.live_blocks(trace.info.end_ns).query(f"bytes == {kept.nbytes}").line.item()
        == own_line
    )
    assert host_ns(trace, line) > 300 * MS
    assert "too many distinct stacks" not in (trace.summary()["notes"] or "")


def test_a_recursion_has_few_stacks():
    def walk(depth):
        if depth < 2:
            return depth
        left = walk(depth - 1)
        return left + walk(depth - 2)

    with cudaviz.record() as recording:
        until = time.monotonic() + 0.3
        while time.monotonic() < until:
            _, line = walk(22), this_line()
    trace = recording.trace
    assert trace._tables["stacks"].query("function == 'walk'").shape[0] <= 5 + 5 * 5
    assert line in set(trace._tables["stacks"].line)
    assert trace.by_function().set_index("function").self_host_ns.idxmax() == "walk"


def test_a_librarys_deep_recursion_keeps_the_users_line():
    names, code = {"time": time}, "def down(n): down(n - 1) if n else time.sleep(0.2)"
    exec(compile(code, "/env/site-packages/deep.py", "exec"), names)
    with cudaviz.record() as recording:
        _, line = names["down"](600), this_line()
    assert costliest(recording.trace).line == line


def test_a_line_is_known_after_the_users_stacks_have_filled_the_table():
    source = "import time\n" + "".join(f"def f{n}(): f{n + 1}()\n" for n in range(200))
    with cudaviz.record(max_bytes="1 MB") as recording:
        for number in range(40):
            names = {}
            exec(compile(source + "def f200(): time.sleep(0.004)", f"/{number}.py", "exec"), names)
            names["f0"]()
        _, line = time.sleep(0.2), this_line()
    assert host_ns(recording.trace, line) > 150 * MS


def test_merged_recordings_without_a_gpu_keep_their_account():
    with cudaviz.record() as recording:
        _, line = time.sleep(0.1), this_line()
    first = costliest(cudaviz.merge([recording.trace] * 2))
    assert (first.part, first.line) == ("host", line)


def test_a_recording_of_ones_own_is_not_sampled_between_cells():
    with fresh_shell() as shell:
        run(shell, "import cudaviz, time", "%load_ext cudaviz", "own = cudaviz.record()")
        run(shell, "%cudaviz off", "%%cudaviz\npass")
        paused_ns = time.time_ns()
        time.sleep(0.2)
        run(shell, "time.sleep(0.1)", "own.stop()")
        samples = shell.user_ns["own"].trace.samples
    assert samples.query(f"start_ns <= {paused_ns + 100 * MS} <= end_ns").empty
    assert (samples.end_ns > paused_ns + 250 * MS).any()


def test_the_recorder_and_the_account_agree_on_what_is_a_hot_loop():
    assert _native.DISPATCH_NS == host_time.DISPATCH_NS


def test_threads_and_code_that_come_and_go_while_they_are_read():
    def churn(depth):
        if depth:
            return sum(churn(depth - 1) for _ in range(1))
        return eval(compile("sum(range(50))", "/job/made.py", "eval"))

    with cudaviz.record() as recording:
        until = time.monotonic() + 1.5
        while time.monotonic() < until:
            threads = [threading.Thread(target=churn, args=(n * 20,)) for n in range(8)]
            [thread.start() for thread in threads]
            churn(300)
            [thread.join() for thread in threads]
    stacks = recording.trace._tables["stacks"]
    assert "churn" in set(stacks.function)
    assert all(os.path.exists(f) or f.startswith(("<", "/job/made.py")) for f in set(stacks.file))


def test_the_sampler_takes_no_signal_runs_no_python_and_is_gone_afterwards():
    def samplers():
        found = []
        for task in Path("/proc/self/task").iterdir():
            # A thread may end while the list is read.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                found += [task] * ((task / "comm").read_text() == "cudaviz sampler\n")
        return found

    with cudaviz.record():
        time.sleep(0.05)
        (task,) = samplers()
        blocked = int(re.search(r"SigBlk:\s*(\w+)", Path(task, "status").read_text())[1], 16)
        assert all(blocked >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGUSR1))
        assert int(Path(task).name) not in {each.native_id for each in threading.enumerate()}
    wait_until(lambda: not samplers(), timeout_s=10)


@pytest.mark.slow
def test_a_forked_child_samples_only_for_a_recording_of_its_own(tmp_path):
    printed = output_of(
        """
        import os, time, warnings, cudaviz
        warnings.simplefilter("ignore", DeprecationWarning)
        with cudaviz.record():
            if not os.fork():
                with cudaviz.record() as own:
                    time.sleep(0.1)
                print(own.trace.time_account().line[0], flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
        """,
        tmp_path,
    )
    assert printed.split() == ["7"]


def test_a_system_that_refuses_says_so(monkeypatch):
    monkeypatch.setattr(_native, "start_sampler", lambda: 1)
    with cudaviz.record() as recording:
        time.sleep(0.01)
    trace = recording.trace
    assert "process_vm_readv" in trace.summary()["lacks"]
    assert list(trace.time_account().part) == ["unknown"]


class TestTimers:
    @pytest.fixture(autouse=True)
    def untold(self, monkeypatch):
        monkeypatch.setattr(timers, "_has_told", False)

    def test_a_tiny_sum_is_said_once_to_read_too_high(self):
        values = np.ones(8)
        with warnings.catch_warnings(record=True) as said, cudaviz.record() as recording:
            warnings.simplefilter("always")
            for _ in range(3):
                timeit.timeit(lambda: values + values, number=20_000)
        (warning,) = said
        assert warning.category is cudaviz.CudavizWarning and "%cudaviz off" in str(warning.message)
        assert recording.trace.by_line().allocations.max() == 60_000

    def test_the_magic_too(self):
        with fresh_shell() as shell, pytest.warns(cudaviz.CudavizWarning, match="^%timeit reads"):
            run(shell, "import numpy as np; x = np.ones(8)", "%load_ext cudaviz")
            run(shell, "%timeit -n 20000 -r 2 x + x")

    @pytest.mark.parametrize("work", [lambda: 1 + 1, lambda: (np.ones(8), time.sleep(0.002))])
    def test_a_timing_that_reads_true_gets_no_word(self, work):
        with cudaviz.record():
            timeit.timeit(work, number=30)
        assert not timers._has_told

    @pytest.mark.filterwarnings("error")
    def test_warnings_as_errors_do_not_end_the_timing(self, capsys):
        with cudaviz.record():
            assert timeit.timeit(lambda: np.empty(8), number=50_000) > 0
        assert "reads too high" in capsys.readouterr().err
        assert not hasattr(timeit.Timer.timeit, "__wrapped__")
