"""Child processes, with real ones that record NumPy."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap

import pytest
from support.processes import command, output_of, python, wait_until

import cudaviz
from cudaviz.live.children import MOST_SAMPLED

MiB = 2**20
pytestmark = pytest.mark.slow
PRELUDE = """
import multiprocessing, os, signal, subprocess, sys, time
import numpy as np

def work(mib):
    return int(np.ones(mib << 20, np.uint8)[-1])
"""


def recorded(body, folder, *options, status=0):
    """The trace that `cudaviz run --children` writes of a program."""
    main = textwrap.indent(textwrap.dedent(body), "    ")
    (folder / "program.py").write_text(f"{PRELUDE}\nif __name__ == '__main__':\n{main}")
    done = command("run", "--children", "-q", *options, "program.py", cwd=folder, timeout=120)
    assert (done.returncode, done.stderr) == (status, "")
    return cudaviz.load(folder / "program.cudaviz")


def arrays(trace):
    """The process that made each large array, by its MiB."""
    made = trace.allocator.query("action == 'alloc' and bytes >= @MiB")
    assert made["bytes"].is_unique
    return dict(zip(made["bytes"] // MiB, made["process"], strict=True))


def child(source, *flags, **options):
    return subprocess.Popen(
        [sys.executable, *flags, "-c", textwrap.dedent(source)],
        **dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) | options,
    )


WAITING = """
    import sys, numpy
    kept = numpy.ones(3 << 20, numpy.uint8)
    print("ready", flush=True)
    sys.stdin.readline()
    print(numpy.ones(5 << 20, numpy.uint8)[0])
"""


def test_every_way_to_start_a_python(folder):
    (folder / "script.py").write_text(f"{PRELUDE}\nwork(int(sys.argv[1]))")
    trace = recorded(
        """
        from concurrent.futures import ProcessPoolExecutor
        work(1)
        for mib, method in enumerate(["fork", "spawn", "forkserver"], 2):
            # Leaving the block ends the worker with SIGTERM.
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.map(work, [mib]) == [1]
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
            executor.submit(work, 5).result()
        if not os.fork():
            work(6)
            os._exit(0)
        os.wait()
        grandchild = f"import os; os.system('{sys.executable} script.py 7; true')"
        subprocess.run([sys.executable, "-c", grandchild], check=True, preexec_fn=lambda: None)
        """,
        folder,
    )
    makers, processes = arrays(trace), trace.processes.set_index("id")
    assert sorted(makers) == [1, 2, 3, 4, 5, 6, 7]
    names = [processes.at[makers[mib], "name"].split()[0] for mib in sorted(makers)]
    assert names[1:4] == ["ForkPoolWorker-1", "SpawnPoolWorker-2", "ForkServerPoolWorker-3"]
    # Not the resource tracker, the fork server, the shell, or the Python that only started it.
    assert sorted(processes.index) == sorted(makers.values())
    assert set(trace.threads.query("id == process")["name"]) == {"MainThread"}
    made = trace.allocator.query("action == 'alloc' and bytes >= @MiB")
    assert set(made["line"]) == {6} and made["time_ns"].is_monotonic_increasing
    summary = trace.summary()
    assert summary["complete"] and summary["notes"] is None
    assert 7 * MiB <= summary["peak_host_bytes"] < 8 * MiB
    assert trace.time_account(process=makers[7])["duration_ns"].sum() == summary["duration_ns"]


def test_a_leak_in_a_child_is_found_and_its_memory_ends_with_it(folder):
    trace = recorded(
        """
        history = []

        def simulate():
            state = np.ones(4 * 2**20, np.uint8)
            for _ in range(8):
                state = state + 1
                history.append(state.copy())

        for _ in range(2):
            process = multiprocessing.get_context("fork").Process(target=simulate)
            process.start()
            process.join()
        """,
        folder,
    )
    summary = trace.summary()
    assert 36 * MiB <= summary["peak_host_bytes"] < 41 * MiB and summary["final_host_bytes"] < MiB
    assert set(trace.findings().query("kind == 'leak'")["bytes"]) == {32 * MiB}
    assert command("summary", "program.cudaviz", "--max-host-memory", "30MiB").returncode == 1
    assert command("summary", "program.cudaviz", "--max-host-memory", "50MiB").returncode == 0
    trace.to_html("report.html", source=False)
    assert len(cudaviz.merge([trace, trace]).processes) == 6


def test_a_killed_child_keeps_what_it_had_sent(folder):
    with cudaviz.record(children=True, host=True, path="run.cudaviz") as recording:
        batches = []
        recording.feed.subscribe(batches.append)
        with child(WAITING) as process:
            # It comes unasked, and reaches live views.
            wait_until(
                lambda: any(3 * MiB in each["allocator"]["bytes"].values for each in batches)
            )
            process.kill()
    for trace in (recording.trace, cudaviz.load("run.cudaviz")):
        assert arrays(trace) == {3: process.pid}
        assert not trace.processes.set_index("pid").at[process.pid, "complete"]
        assert not trace.summary()["complete"]
        assert f"({process.pid}): This process was killed" in trace.summary()["notes"]


def test_a_child_that_outlives_the_recording_goes_on_unrecorded(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    before = dict(os.environ), os.kill, sorted(os.listdir("/proc/self/fd"))
    with cudaviz.record(children=True, host=True) as recording:
        process = child(WAITING, stderr=subprocess.STDOUT)
        assert process.stdout.readline() == "ready\n"
        assert arrays(recording.trace) == {3: process.pid}
    assert process.communicate("\n")[0] == "1\n" and process.returncode == 0
    summary = recording.trace.summary()
    assert summary["complete"] and 3 * MiB <= summary["final_host_bytes"] < 4 * MiB
    assert (dict(os.environ), os.kill, sorted(os.listdir("/proc/self/fd"))) == before
    assert not os.listdir(tmp_path)


def test_a_child_survives_its_parent_and_the_file_has_its_events(folder):
    trace = recorded(
        """
        import contextlib, cudaviz, pathlib
        def is_recording():
            names = []
            for path in pathlib.Path("/proc/self/task").glob("*/comm"):
                with contextlib.suppress(OSError):
                    names.append(path.read_text())
            return "cudaviz collect\\n" in names
        reading, writing = os.pipe()
        if not os.fork():
            os.close(writing)
            work(3)
            was_recording = is_recording()
            os.read(reading, 1)
            deadline = time.monotonic() + 60
            while is_recording() and time.monotonic() < deadline:
                work(1)
                time.sleep(0.05)
            pathlib.Path("recording").write_text(f"{was_recording} {is_recording()}")
            os._exit(0)
        while (cudaviz.load("program.cudaviz").allocator["bytes"] == 3 << 20).sum() < 2:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        folder,
        status=-signal.SIGKILL,
    )
    assert 3 * MiB in set(trace.allocator["bytes"])
    assert (folder / "recording").read_text() == "True False"


def test_a_child_with_its_own_handler_of_sigterm_is_recorded_to_its_end():
    source = """
        import signal, sys, time, numpy
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(int(numpy.ones(2 << 20, numpy.uint8)[0])))
        print(flush=True)
        while True:
            time.sleep(0.01)
    """
    with cudaviz.record(children=True, host=True) as recording, child(source) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 1 and recording.trace.summary()["complete"]
    assert arrays(recording.trace) == {2: process.pid}


def test_a_child_starts_as_it_would_have(folder, monkeypatch):
    (folder / "own").mkdir()
    (folder / "own/sitecustomize.py").write_text("MINE = True")
    (folder / "secrets.py").write_text("MINE = True")
    source = """
        import sys
        hook = sys.modules.get("sitecustomize")
        print(sys.path, hook and hook.__file__, {"numpy", "cudaviz", "json"} & set(sys.modules))
    """

    def outputs():
        flags = [(), ("-I",), ("-E",)]
        return [child(source, *each, stderr=subprocess.STDOUT).communicate()[0] for each in flags]

    for path in (None, "", str(folder / "own")):
        with monkeypatch.context() as patch:
            patch.delenv("PYTHONPATH") if path is None else patch.setenv("PYTHONPATH", path)
            plain = outputs()
            with cudaviz.record(children=True) as recording:
                assert outputs() == plain
            assert os.environ.get("PYTHONPATH") == path and len(recording.trace.processes) == 1

    source = "import numpy, secrets; print(secrets.MINE, numpy.ones(2 << 20, 'u1')[0])"
    with cudaviz.record(children=True, host=True) as recording:
        assert child(source).communicate()[0] == "True 1\n"
        (folder / "secrets.py").unlink()
        # pandas imports NumPy, and the recorder imports pandas.
        source = "import pandas, sitecustomize; pandas.Series(range(9)) + sitecustomize.MINE"
        child(source, env=os.environ | {"PYTHONPATH": "own"}).communicate()
    assert recording.trace.allocator["process"].nunique() == 2


def test_a_python_without_cudaviz_runs_and_the_trace_says_so(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    (folder / "numpy.py").write_text("ANSWER = 42")
    with cudaviz.record(children=True) as recording:
        done = subprocess.run(
            ["bare/bin/python", "-c", "import numpy; print(numpy.ANSWER)"], capture_output=True
        )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"42\n", b"")
    assert "A child process could not record" in recording.trace.summary()["notes"]
    assert "No module named 'cudaviz'" in recording.trace.summary()["notes"]


def test_nested_recordings_and_a_fork_server_that_is_older(folder):
    output_of(
        PRELUDE
        + """
def run(method, target, *args):
    process = multiprocessing.get_context(method).Process(target=target, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0

def record_itself():
    with cudaviz.record(children=True, path="child.cudaviz"):
        run("fork", work, 5)

if __name__ == "__main__":
    import cudaviz
    environment = dict(os.environ)
    run("forkserver", work, 1)
    first = cudaviz.record(children=True, path="first.cudaviz")
    with cudaviz.record(path="alone.cudaviz"):
        run("forkserver", work, 2)
    with cudaviz.record(children=True, path="second.cudaviz"):
        run("fork", work, 3)
        first.stop()
        run("fork", work, 4)
        run("fork", record_itself)
    assert dict(os.environ) == environment
""",
        folder,
    )
    found = {each.stem: sorted(arrays(cudaviz.load(each))) for each in folder.glob("*.cudaviz")}
    assert found == dict(alone=[], first=[2, 3], second=[3, 4, 5], child=[5])


def test_workers_that_have_only_samples_share_a_row(folder):
    trace = recorded(
        f"""
        def load():
            time.sleep(0.15)

        fork = multiprocessing.get_context("fork")
        workers = [fork.Process(target=load) for _ in range({MOST_SAMPLED + 4})]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        """,
        folder,
        "--no-host",
    )
    processes = trace.processes.set_index("name")
    assert len(processes) == 1 + MOST_SAMPLED + 1 and trace.summary()["complete"]
    shared = trace.samples[trace.samples["process"] == processes.at["more workers", "id"]]
    assert shared["thread"].nunique() == 4 and "load" in set(trace.by_function()["function"])


def test_a_child_that_closes_every_descriptor_keeps_its_own_files_clean(folder):
    recorded(
        """
        import contextlib
        if not os.fork():
            for name in os.listdir("/proc/self/fd"):
                with contextlib.suppress(OSError):
                    int(name) > 2 and os.close(int(name))
            files = [open(f"{number}.txt", "w") for number in range(20)]
            work(2)
            time.sleep(0.7)
            for file in files:
                file.write("mine")
                file.close()
            os._exit(0)
        assert os.wait()[1] == 0
        """,
        folder,
    )
    assert [file.read_text() for file in folder.glob("*.txt")] == ["mine"] * 20


def test_a_shell_command_a_failed_exec_and_a_new_path_lose_nothing(folder):
    (folder / "script.py").write_text(f"{PRELUDE}\nwork(3)")
    trace = recorded(
        """
        import pexpect
        assert pexpect.run("echo hi").strip() == b"hi"
        if not os.fork():
            try:
                os.execvp("no-such-program", ["x"])
            except OSError:
                work(2)
            os._exit(0)
        os.wait()
        os.environ["PYTHONPATH"] = "elsewhere"
        subprocess.run([sys.executable, "script.py"], check=True)
        """,
        folder,
    )
    assert sorted(arrays(trace)) == [2, 3]
    assert trace.summary()["complete"] and trace.summary()["notes"] is None


def test_the_file_is_whole_though_memory_dropped_events(folder):
    recorded(
        """
        def churn():
            work(20)
            for _ in range(40_000):
                np.empty(2000)

        for _ in range(2):
            process = multiprocessing.get_context("fork").Process(target=churn)
            process.start()
            process.join()
        """,
        folder,
        "--max-bytes",
        "200kB",
    )
    assert command("summary", "program.cudaviz", "--max-host-memory", "21MiB").returncode == 0


def test_floods_in_children_are_held_back_and_lose_nothing(folder):
    program = """
        import subprocess, sys, time, cudaviz
        resident_mb = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
        flood = "import numpy\\nfor _ in range(400_000): numpy.empty(77)"
        with cudaviz.record(max_bytes="4 MB", children=True) as recording:
            start, most = resident_mb(), 0
            children = [subprocess.Popen([sys.executable, "-c", flood]) for _ in range(2)]
            while any(child.poll() is None for child in children):
                most = max(most, resident_mb() - start)
                time.sleep(0.01)
        trace = recording.trace
        print(most, trace.info.lost_events, trace.info.dropped.events + len(trace.allocator))
    """
    grown_mb, lost, events = map(float, output_of(program, folder).split())
    assert grown_mb < 120 and not lost and events >= 2 * 2 * 400_000


def test_the_account_is_of_the_worker_and_not_of_the_parent_that_waits(folder):
    trace = recorded(
        """
        def spin():
            while time.process_time() < 1: pass

        process = multiprocessing.get_context("fork").Process(target=spin)
        process.start()
        process.join()
        """,
        folder,
    )
    # On a busy machine the worker too waits for a CPU, and the two then share such moments.
    lines = (folder / "program.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "process_time" in text)
    spinning = trace.samples.query("line == @line")
    length = spinning["end_ns"] - spinning["start_ns"]
    running_ns = length[2 * spinning["cpu_ns"] >= length].sum()
    account = trace.time_account()
    charged_ns = account.loc[account["line"] == line, "duration_ns"].sum()
    assert len(spinning) and charged_ns >= 0.9 * running_ns


def test_the_magics_and_the_marker(folder):
    (folder / "test_it.py").write_text(
        PRELUDE
        + """
import pytest
from IPython.core.interactiveshell import InteractiveShell

def in_a_child(mib):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(work, [mib])

@pytest.mark.cudaviz(children=True, max_host_memory="2 MiB")
def test_over_budget():
    in_a_child(3)

def test_magics():
    shell = InteractiveShell.instance(user_ns=dict(in_a_child=in_a_child))
    for cell in [
        "%load_ext cudaviz", "in_a_child(1)", "%cudaviz on --children", "in_a_child(2)",
        "%%cudaviz --children\\nin_a_child(3)", "%cudaviz on", "in_a_child(4)",
    ]:
        shell.run_cell(cell).raise_error()
    made = shell.run_line_magic("cudaviz", "trace").allocator["bytes"]
    assert set(made[made >= 2**20]) == {2 << 20, 3 << 20}
"""
    )
    printed = python("-m", "pytest", "-q", "test_it.py", cwd=folder).stdout
    assert "FAILED test_it.py::test_over_budget" in printed and "1 failed, 1 passed" in printed


def test_a_launcher_is_found_on_the_path(folder):
    launcher = folder / "bin/launch"
    launcher.parent.mkdir()
    launcher.write_text(
        f"#!{sys.executable}\nimport os, subprocess, sys\n"
        "subprocess.run([sys.executable, sys.argv[1]], env=os.environ | {'RANK': '1'})"
    )
    launcher.chmod(0o755)
    (folder / "train.py").write_text(f"{PRELUDE}\nwork(2)")
    env = {"PATH": f"{launcher.parent}:{os.environ['PATH']}"}
    assert command("run", "--children", "launch", "train.py", env=env).returncode == 0
    trace = cudaviz.load("launch.cudaviz")
    assert trace.processes.set_index("id").at[arrays(trace)[2], "name"].startswith("rank 1 (")


def test_children_must_be_a_flag():
    with pytest.raises(cudaviz.ArgumentError, match="children must be True or False"):
        cudaviz.record(children="all")


def test_a_threads_grandchild_is_looked_at_also_once_it_is_orphaned(tmp_path):
    source = """
import os, subprocess, sys
from cudaviz.capture._native import ProcessTree

STARTER = '''
import subprocess, sys, threading
def start():
    quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    print(subprocess.Popen(["sleep", "60"], **quiet).pid, flush=True)
    sys.stdin.read()
threading.Thread(target=start).start()
'''
tree = ProcessTree()
print(tree.descendants() == [])
pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
child = subprocess.Popen([sys.executable, "-c", STARTER], **pipes)
grandchild = int(child.stdout.readline())
print(tree.descendants() == [child.pid, grandchild])
child.communicate()
print(tree.descendants() == [grandchild])
os.kill(grandchild, 9)
"""
    assert output_of(source, tmp_path).split() == ["True"] * 3


def test_children_that_are_asked_for_in_mid_run_are_heard_with_nobody_reading(tmp_path):
    source = """
import subprocess, sys, time, cudaviz
from cudaviz._recording import set_modes

with cudaviz.record(path="run.cudaviz") as recording:
    set_modes(recording, children=True)
    subprocess.run([sys.executable, "-c", "import numpy; numpy.empty(4321, 'u1')"])
    while 4321 not in cudaviz.load("run.cudaviz").allocator.bytes.tolist():
        time.sleep(0.1)
print(recording.trace.info.complete)
"""
    assert output_of(source, tmp_path).split() == ["True"]
