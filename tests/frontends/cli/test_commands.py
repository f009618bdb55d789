"""The commands that read traces, and bad input to all of them."""

import contextlib
import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import PYTORCH
from support.processes import command, python
from support.sketch import MS, MiB, Sketch

import cudaviz
from cudaviz.frontends.cli import main

COMMANDS = ("run", "summary", "report", "diff", "merge", "demo", "doctor")


@pytest.fixture(autouse=True)
def traces(folder):
    for name, size in (("before", 8), ("after", 2)):
        sketch = Sketch("x = secret()\nrun(x)", "/private/train.py").alloc(1, 1, size * MiB)
        sketch.launch(2, size * MS).trace().save(f"{name}.cudaviz")


@pytest.fixture
def call(capsys):
    def call(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return call


@pytest.mark.parametrize("name", ["leak.pickle", "profile.json.gz"])
def test_summary_takes_what_load_does(call, name):
    trace = cudaviz.load(PYTORCH / name)
    status, output, errors = call("summary", "--json", PYTORCH / name)
    figures = json.loads(output)
    assert (status, errors) == (0, "")
    assert trace.summary().items() <= figures.items()
    assert [row["kind"] for row in figures["findings"]] == trace.findings()["kind"].tolist()
    assert "GPU memory" in call("summary", PYTORCH / name)[1]


def test_budgets_set_the_exit_status(call):
    assert call("summary", "after.cudaviz", "--max-memory", "4 MiB", "--no-leaks")[0] == 0
    status, output, _ = call("summary", "before.cudaviz", "--max-memory=4MiB")
    assert status == 1
    assert "train.py line 1: 8 MiB" in output
    assert call("summary", PYTORCH / "leak.pickle", "--no-leaks")[0] == 1
    status, output, _ = call("summary", PYTORCH / "leak.pickle", "--max-syncs", "99", "--json")
    assert (status, json.loads(output)["budgets"][0]["status"]) == (1, "unmeasured")


def test_reports(call):
    assert call("report", PYTORCH / "profile.json.gz")[0] == 0
    assert Path("profile.html").read_text().startswith("<!doctype html>")
    assert call("demo") == (0, "Wrote cudaviz-demo.html. Open it in a browser.\n", "")
    assert Path("cudaviz-demo.html").stat().st_size > 100_000


def test_diff_as_text_json_and_a_page(call):
    status, output, _ = call("diff", "before.cudaviz", "after.cudaviz", "-o", "change.html")
    assert status == 0
    assert "-6 MiB (-75%)" in output
    assert "-6 MiB (-75%)" in Path("change.html").read_text()
    changes = json.loads(call("diff", "--json", "before.cudaviz", "after.cudaviz")[1])
    assert changes["by_kernel"][0]["gpu_ns_change"] == -6 * MS


def test_merge(call):
    assert "with 2 processes" in call("merge", "before.cudaviz", "after.cudaviz", "-o", "all")[1]
    assert cudaviz.load("all").summary()["final_used_bytes"] == 10 * MiB


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "name a command"),
        ("sumary x", "sumary"),
        ("summary", "TRACE"),
        ("summary missing.cudaviz", "missing.cudaviz"),
        ("summary .", "folder"),
        ("summary ''", "argument is empty"),
        ("summary job.py", "job.py"),
        ("summary before.cudaviz --jsn", "--jsn"),
        ("summary before.cudaviz --max-memory lots", "not a size"),
        ("summary before.cudaviz --max-syncs -1", "not a count"),
        ("report before.cudaviz -o nowhere/x.html", "folder does not exist"),
        ("report before.cudaviz -o before.cudaviz", "both read and written"),
        ("diff before.cudaviz", "AFTER"),
        ("merge before.cudaviz missing", "missing"),
        ("report before.cudaviz -o after.cudaviz", "End it in .html"),
        ("merge before.cudaviz -o job.py", "End it in .cudaviz"),
        ("job.py", "cudaviz run job.py"),
        ("run before.cudaviz", "it is a trace"),
        ("run notes.ipynb", "%load_ext cudaviz"),
        ("run", "name a script"),
        ("run missing.py", "no such file"),
        ("run python job.py", "Leave out `python`"),
        ("run -m job.py", "Leave out -m"),
        ("run -m no.such.module", "not found"),
        ("run --chekcs job.py", "--chekcs"),
        ("run --max-bytes much job.py", "not a size"),
        ("run -o {host}.cudaviz job.py", "{pid} and {rank}"),
        ("run -o out.html job.py", "cudaviz report"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(call, arguments, cause, folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("job.py").write_text("print('ran')")
    status, output, errors = call(*shlex.split(arguments))
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors
    assert sorted(os.listdir(folder)) == ["after.cudaviz", "before.cudaviz", "job.py"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples(name, capsys):
    with pytest.raises(SystemExit) as ending:
        main([name, "--help"])
    assert ending.value.code == 0
    assert f"cudaviz {name}" in capsys.readouterr().out.partition("examples:")[2]


def on_terminal(term, *arguments):
    """Python's output, and what it wrote to a terminal of that type as its errors."""
    screen, terminal = pty.openpty()
    streams = dict(capture_output=False, stdout=subprocess.PIPE, stderr=terminal)
    done = python(*arguments, env={"TERM": term}, **streams)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while chunk := file.read(4096):
            shown += chunk
    return done.stdout, shown


def test_progress_shows_only_on_a_terminal_that_can_erase_it():
    assert command("summary", "before.cudaviz", env={"FORCE_COLOR": "1"}).stderr == ""
    summary = ("-m", "cudaviz", "summary", "--json", "before.cudaviz")
    output, shown = on_terminal("xterm", *summary)
    assert b"Reading before.cudaviz" in shown
    assert json.loads(output)["launches"] == 1
    assert on_terminal("dumb", *summary) == (output, b"")


def test_a_kill_during_progress_leaves_the_terminal_its_cursor():
    program = (
        "import os\nfrom cudaviz.views.text.layout import progress\n"
        "with progress('Reading'): os.kill(os.getpid(), 15)"
    )
    _, shown = on_terminal("xterm", "-c", program)
    hide_cursor, show_cursor = b"\x1b[?25l", b"\x1b[?25h"
    assert b"Reading" in shown
    assert shown.rfind(hide_cursor) <= shown.rfind(show_cursor)


def test_a_reader_that_has_left_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    streams = dict(capture_output=False, stdout=writer, stderr=subprocess.PIPE)
    summary = command("summary", "before.cudaviz", **streams)
    os.close(writer)
    assert (summary.returncode, summary.stderr) == (141, "")


def test_importing_cudaviz_or_its_entry_points_loads_nothing_heavy():
    entry_points = "cudaviz, cudaviz.frontends.cli, cudaviz.frontends.pytest_plugin"
    loaded = set(python("-c", f"import sys, {entry_points}; print(*sys.modules)").stdout.split())
    assert "cudaviz" in loaded
    assert not loaded & {"numpy", "pandas", "pyarrow", "cupy", "pynvml", "rich", "cudaviz.capture"}
