"""Programs that must do the same with a recording as without, also while somebody reads it."""

import textwrap

import pytest
from support.processes import command, output_of, python

import cudaviz

pytestmark = pytest.mark.slow

BUSY = """
import time, numpy
def busy(seconds, each=lambda: None, clock=time.perf_counter, sleep=time.sleep):
    end = clock() + seconds
    while clock() < end:
        numpy.ones(100)
        each()
        sleep(0.002)
"""
PROGRAMS = dict(
    finalisers_stay_on_their_thread="""
        import gc, threading
        ran_on = set()
        class Cycle:
            def __init__(self): self.me = self
            def __del__(self): ran_on.add(threading.get_ident())
        gc.callbacks.append(lambda *_: ran_on.add(threading.get_ident()))
        gc.set_threshold(20)
        busy(1, Cycle)
        print(ran_on == {threading.get_ident()})
    """,
    sqlite_commits_in_a_finaliser="""
        import gc, sqlite3
        class Log:
            def __init__(self):
                self.me, self.base = self, sqlite3.connect("log.db")
                self.base.execute("pragma synchronous = off")
            def __del__(self):
                self.base.execute("insert into runs values (1)")
                self.base.commit()
        base = sqlite3.connect("log.db")
        base.executescript("drop table if exists runs; create table runs (n)")
        for _ in range(10):
            Log()
            busy(0.1)
        gc.collect()
        print(base.execute("select count(*) from runs").fetchone())
    """,
    the_collector_keeps_its_settings="""
        import gc, sys, weakref
        class Cycle: pass
        gc.disable()
        seen = set()
        def look():
            seen.add((gc.isenabled(), gc.get_threshold(), sys.getswitchinterval()))
            cycle = Cycle()
            cycle.me, gone = cycle, weakref.ref(cycle)
            del cycle
            gc.collect(0)
            seen.add(gone())
        busy(1, look)
        print(sorted(seen, key=str))
    """,
    thresholds_are_changed_and_put_back="""
        import gc
        def triple():
            usual = gc.get_threshold()
            gc.set_threshold(*(3 * each for each in usual))
            time.sleep(0.001)
            assert gc.get_threshold()[0] == 3 * usual[0]
            gc.set_threshold(*usual)
        busy(1, triple)
        print(gc.get_threshold())
    """,
    a_threads_name_is_no_text="""
        import threading
        thread = threading.Thread(target=busy, args=(0.1,))
        thread._name = 3
        thread.start()
        thread.join()
        print("done")
    """,
    threads_are_counted_and_joined="""
        import threading
        counts = set()
        busy(0.6, lambda: counts.add(threading.active_count()))
        threading.Thread(target=busy, args=(0.3,)).start()
        for thread in threading.enumerate():
            print(thread.name)
            if thread is not threading.current_thread():
                thread.join()
        print(counts)
    """,
    hooks_for_new_threads_hear_of_none="""
        import threading
        heard = []
        threading.settrace(lambda *event: heard.append(event))
        threading.setprofile(lambda *event: heard.append(event))
        busy(0.6)
        print(heard)
    """,
    mocks_are_left_whole="""
        from contextlib import ExitStack
        from unittest import mock
        with ExitStack() as patches:
            names = "time.monotonic time.time time.time_ns time.sleep time.thread_time os.write"
            mocks = [patches.enter_context(mock.patch(name)) for name in names.split()]
            mocks.append(patches.enter_context(mock.patch("builtins.open")))
            busy(1)
        print([each.call_count for each in mocks])
    """,
    blocked_signals_wait="""
        import os, signal
        wanted = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        for each in wanted:
            os.kill(os.getpid(), each)
        time.sleep(0.5)
        print(sorted(signal.sigwait(wanted) for _ in wanted))
    """,
    gevent_patches_everything="""
        from gevent import monkey
        monkey.patch_all()
        import gevent, threading
        jobs = [gevent.spawn(busy, 0.6, sleep=gevent.sleep) for _ in range(5)]
        gevent.joinall(jobs, raise_error=True)
        thread = threading.Thread(target=busy, args=(0.1,))
        thread.start()
        thread.join()
        print("done")
    """,
    it_waits_for_all_its_children="""
        import os, subprocess
        busy(0.3)
        child = subprocess.Popen(["true"])
        try:
            while True:
                print(os.wait()[1])
        except ChildProcessError:
            print("no more")
    """,
)
# With nobody reading, no Python of cudaviz's runs at all.
UNREAD_PROGRAMS = dict(
    no_other_python_runs="""
        import sys
        seen, audited = set(), []
        sys.addaudithook(lambda event, _: audited.append(event))
        busy(1.5, lambda: seen.add(len(sys._current_frames())))
        print(seen, sorted(set(audited)))
    """,
)
WATCHED = """
import sys, cudaviz
recording = cudaviz.record(max_bytes="1 MB", children={children})
from cudaviz.views.live.publisher import Publisher
Publisher(lambda *message: None).follow(recording.feed)
exec(compile(open("program.py").read(), "program.py", "exec"), dict(__name__="__main__"))
recording.stop()
assert recording.trace.info.complete
"""


def write(name, folder):
    source = textwrap.dedent((PROGRAMS | UNREAD_PROGRAMS)[name])
    # NumPy's own threads would take the signals.
    prelude = "import time\n" if "signals" in name else BUSY
    (folder / "program.py").write_text(prelude + source)


def outcome(done):
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("name", PROGRAMS | UNREAD_PROGRAMS)
def test_under_the_command(name, tmp_path):
    write(name, tmp_path)
    plain = python("program.py", cwd=tmp_path)
    assert plain.returncode == 0 and plain.stdout
    assert outcome(command("run", "-q", "program.py", cwd=tmp_path)) == outcome(plain)
    assert cudaviz.load(tmp_path / "program.cudaviz").info.complete
    if name in PROGRAMS:
        watched = WATCHED.format(children="children" not in name)
        assert outcome(python("-c", watched, cwd=tmp_path)) == outcome(plain)


def test_gevent_may_come_first(tmp_path):
    program = """
        from gevent import monkey
        monkey.patch_all()
        import gevent, numpy, cudaviz
        def allocate():
            for _ in range(30_000):
                numpy.empty(1)
            gevent.sleep(0.01)
        with cudaviz.record(path="run.cudaviz") as recording:
            gevent.joinall([gevent.spawn(allocate) for _ in range(5)], raise_error=True)
            print(len(recording.trace.allocator))
        print(len(cudaviz.load("run.cudaviz").allocator))
    """
    assert output_of(program, tmp_path).split() == ["300000"] * 2


def test_the_file_grows_while_the_gil_is_never_free(tmp_path):
    program = """
        import ctypes, os, signal, numpy, cudaviz
        cudaviz.record(path="run.cudaviz")
        kept = numpy.empty(1234, "u1")
        holding_the_gil = ctypes.PyDLL(None)
        holding_the_gil.system(f"sleep 2; kill -9 {os.getpid()}".encode())
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    assert python("program.py", cwd=tmp_path).returncode == -9
    trace = cudaviz.load(tmp_path / "run.cudaviz")
    (stack,) = trace.allocator.stack_id
    assert trace.stack(stack).source.iloc[-1] == 'kept = numpy.empty(1234, "u1")'
    assert trace._tables["threads"].name.tolist() == ["MainThread"]


def test_garbage_goes_on_the_main_thread_during_a_long_errand(tmp_path):
    program = """
        import threading, cudaviz
        ran_on, is_over = set(), threading.Event()
        class Cycle:
            def __init__(self): self.me = self
            def __del__(self): ran_on.add(threading.current_thread().name)
        with cudaviz.record() as recording:
            has_begun = threading.Event()
            recording.feed.aside(lambda: (has_begun.set(), is_over.wait()))
            has_begun.wait()
            while not ran_on:
                Cycle()
            is_over.set()
        print(ran_on)
    """
    assert output_of(program, tmp_path).strip() == "{'MainThread'}"


def test_no_thread_is_left_after_a_recording(tmp_path):
    program = """
        import time, cudaviz
        from pathlib import Path
        with cudaviz.record() as recording:
            recording.trace
        def own_threads():
            names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
            try:
                return [name for name in names if name.startswith("cudaviz")]
            except OSError:
                return ["one that is ending"]
        while own_threads():
            time.sleep(0.01)
        print("none")
    """
    assert output_of(program, tmp_path) == "none\n"


ERRAND_AT_EXIT = """
    import time, numpy, cudaviz
    class SlowToGo:
        def __del__(self, sleep=time.sleep): sleep(0.3)
    def sort_for(seconds):
        end, numbers = time.monotonic() + seconds, numpy.arange(100_000)
        while time.monotonic() < end:
            numpy.unique(numbers)
        print("the errand ended")
    with cudaviz.record() as recording:
        pass
    # It goes while Python is ending, so the errand has time to ask for the GIL.
    time.slow_to_go = SlowToGo()
    recording.feed.aside(lambda: sort_for({seconds}))(0.1)
"""


def test_a_short_errand_ends_before_python_does(tmp_path):
    assert output_of(ERRAND_AT_EXIT.format(seconds=0.2), tmp_path) == "the errand ended\n"


def test_a_long_errand_neither_hangs_nor_aborts_the_exit(tmp_path):
    program = textwrap.dedent(ERRAND_AT_EXIT.format(seconds=3600))
    assert outcome(python("-c", program, cwd=tmp_path)) == (0, "", "")
