"""The magics in a real IPython shell, on real NumPy allocations."""

import asyncio
import re
import tempfile

import pandas as pd
import pytest
from IPython.core.error import UsageError
from support.processes import wait_until
from support.shells import fresh_shell, run

import cudaviz
from cudaviz.capture.core import lifecycle


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with fresh_shell() as shell:
        run(shell, "import numpy as np", "%load_ext cudaviz")
        yield shell


def trace_of(shell):
    return shell.run_line_magic("cudaviz", "trace")


def big_allocations(trace):
    return trace.allocator.query("action == 'alloc' and bytes >= 1000")


def test_loading_says_in_one_line_what_is_recorded_and_why(capsys):
    with fresh_shell() as shell:
        run(shell, "%load_ext cudaviz")
    (line,) = capsys.readouterr().out.splitlines()
    assert "NumPy" in line and "no GPU: " in line


def test_each_cell_is_a_range_around_its_events(shell):
    shell.run_cell("\n\nx = np.empty(1000)", store_history=True, cell_id="abc")
    run(shell, "y = np.empty(2000)")
    trace = trace_of(shell)
    assert trace.ranges.name.tolist() == ["In[3]", "In[4]"]
    assert trace.ranges.cell_id[0] == "abc"
    for cell, event in zip(
        trace.ranges.itertuples(), big_allocations(trace).itertuples(), strict=True
    ):
        assert cell.start_ns < event.time_ns < cell.end_ns
    # pytest holds the arrays among other tests' parameters.
    paths = [path for path in trace.holders.path if not path.startswith("__loader__.session.")]
    assert paths == ["y", "x"]


def test_the_cell_magic_runs_the_cell_as_it_is_written(shell):
    cell = "%%cudaviz\n\nx = 1\ndef make():\n    return np.empty(500)\ny = make()\n%who int\nx + 1"
    assert shell.run_cell(cell, store_history=True).result == 2
    assert shell.run_cell("%%cudaviz\nx + 1;  # quiet", store_history=True).result is None
    assert shell.run_cell("%%cudaviz\nx + 1  # shown;", store_history=True).result == 2
    trace = trace_of(shell)
    (event,) = big_allocations(trace).itertuples()
    stack = trace.stack(event.stack_id).query("user").tail(2)
    assert stack.line.tolist() == [6, 5]
    assert stack.source.tolist() == ["y = make()", "    return np.empty(500)"]
    assert trace._tables["files"].set_index("file").label[event.file] == "In[3]"


def test_cells_that_a_cell_runs_keep_the_lines_that_ran_them(shell):
    inner = "get_ipython().run_cell('for _ in range(3): np.empty(500)')"
    run(shell, f"for _ in range(20):\n    {inner}\n    {inner}\n    np.empty(500)")
    trace = trace_of(shell)
    stacks = (trace.stack(stack) for stack in big_allocations(trace).stack_id)
    lines = [stack[stack.file.str.contains("ipython-input")].line.tolist() for stack in stacks]
    assert lines == 20 * [*3 * [[2, 1]], *3 * [[3, 1]], [4]]


def test_an_error_in_a_watched_cell_is_the_cells_error(shell, capsys):
    result = shell.run_cell("%%cudaviz\nx = np.empty(500)\n1 / 0", store_history=True)
    assert isinstance(result.error_in_exec, ZeroDivisionError)
    assert "cell_runner" not in capsys.readouterr().out
    assert len(big_allocations(trace_of(shell))) == 1


def test_a_frozen_error_comes_out_of_a_watched_cell_as_it_is(shell):
    run(
        shell, "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Stop(Exception): ..."
    )
    result = shell.run_cell("%%cudaviz\nraise Stop()", store_history=True)
    assert type(result.error_in_exec) is shell.user_ns["Stop"]


def test_the_cell_magic_records_just_its_cell_while_off(shell):
    run(shell, "%cudaviz off", "a = np.empty(200)", "%%cudaviz\nb = np.empty(300)")
    run(shell, "c = np.empty(400)")
    assert big_allocations(trace_of(shell)).bytes.tolist() == [2400]


def test_off_on_and_clear(shell, capsys):
    run(shell, "a = np.empty(200)", "%cudaviz off", "b = np.empty(300)")
    assert big_allocations(trace_of(shell)).bytes.tolist() == [1600]
    run(shell, "%cudaviz clear", "%cudaviz show")
    assert "%cudaviz on" in capsys.readouterr().out
    run(shell, "%cudaviz on", "c = np.empty(400)", "%cudaviz on --checks", "%cudaviz clear")
    trace = trace_of(shell)
    assert big_allocations(trace).empty
    assert trace.live_blocks().query("bytes == 3200").line.tolist() == [1]


def test_modes_are_switched_in_mid_run_and_outlast_a_clear(shell, capsys):
    run(shell, "%cudaviz on --nans --kernel-lines")
    assert "scanned for NaNs. The lines of your kernels" in capsys.readouterr().out
    assert trace_of(shell).info.switches["nans"] == "in part"
    run(shell, "%cudaviz clear")
    switches = trace_of(shell).info.switches
    assert (switches["nans"], switches["kernel_lines"], switches["checks"]) == ("on", "on", "off")


def sizes_set_aside(printed):
    """Each recording that was saved, opened with the code that the message gives."""
    calls = re.findall(r"`(cudaviz\.load\(.*?\))`", printed)
    return [big_allocations(eval(call)).bytes.tolist() for call in calls]


@pytest.mark.parametrize(
    "cells",
    [
        ["%cudaviz off", "%cudaviz on"],
        ["%cudaviz off", "%cudaviz on --checks"],
        ["%cudaviz off", "%%cudaviz\nb = np.empty(300)"],
        ["%cudaviz off", "%reload_ext cudaviz"],
        ["%reload_ext cudaviz"],
        ["%unload_ext cudaviz"],
    ],
)
def test_a_recording_that_makes_way_is_saved_and_the_user_is_told(shell, capsys, cells):
    run(shell, "a = np.empty(200)", *cells)
    assert sizes_set_aside(capsys.readouterr().out) == [[1600]]


def test_each_stopped_recording_has_a_file_that_only_its_owner_reads(shell, capsys, tmp_path):
    for size in (200, 300):
        run(shell, f"np.empty({size});", "%cudaviz off", "%cudaviz on")
    assert sizes_set_aside(capsys.readouterr().out) == [[1600], [2400]]
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 2


@pytest.mark.filterwarnings("ignore::cudaviz.CudavizWarning")
def test_one_that_stopped_by_itself_is_saved_too(shell, capsys, internal_errors):
    run(shell, "a = np.empty(200)")
    lifecycle._stop_for_fault(RuntimeError("planted"))
    wait_until(lambda: lifecycle.current() is None)
    run(shell, "%cudaviz on")
    assert sizes_set_aside(capsys.readouterr().out) == [[1600]]
    assert len(internal_errors()) == 1


def test_nothing_is_saved_of_an_empty_or_a_cleared_recording(shell, tmp_path):
    run(shell, "%cudaviz off", "%cudaviz on", "a = np.empty(200)")
    run(shell, "%cudaviz off", "%cudaviz clear", "%cudaviz on")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("cell", ["%cudaviz on", "%%cudaviz\npass"])
def test_a_stopped_recording_that_cannot_be_saved_stays(shell, monkeypatch, tmp_path, cell):
    run(shell, "a = np.empty(200)", "%cudaviz off")
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        with pytest.raises(UsageError, match=r"could not be saved.*%cudaviz save FILE"):
            run(shell, cell)
    assert big_allocations(trace_of(shell)).bytes.tolist() == [1600]


def test_report_and_save_take_names_as_people_type_them(shell, tmp_path):
    run(shell, "secret = np.empty(500)", "name = 'a b'", "%cudaviz save '{name}.cudaviz'  # keep")
    run(shell, "%cudaviz report run#1.html --no-source")
    assert big_allocations(cudaviz.load(tmp_path / "a b.cudaviz")).bytes.tolist() == [4000]
    assert (tmp_path / "run#1.html").read_text().lower().startswith("<!doctype html>")


def test_a_flag_may_come_before_the_file(shell, tmp_path):
    run(shell, '%cudaviz report --no-source "it\'s 100%.html" # -h')
    assert (tmp_path / "it's 100%.html").is_file()


@pytest.mark.parametrize("line", ["", "help", "-h", "--help", "report -h", "shwo --help", "# x"])
def test_help(shell, line, capsys):
    shell.run_line_magic("cudaviz", line)
    assert "--no-source" in capsys.readouterr().out


def test_holders_are_a_frame_that_prints_names_whole(shell):
    key = "[bold]:smile:" + "k" * 20
    run(shell, f"held = {{{key!r}: np.empty(2**27)}}")
    holders = shell.run_line_magic("cudaviz", "holders")
    assert isinstance(holders, pd.DataFrame)
    path, fix = holders.loc[0, ["path", "fix"]]
    assert key in path
    about = "(variable, from In[3] line 1)  (134217728,) float64"
    assert f"\n    1 GiB  {path}  {about}\n" in repr(holders)
    assert f"\n           Fix: {fix}" in repr(holders)


@pytest.mark.parametrize("state", ["on", "off"])
def test_holders_say_the_same_when_asked_again(shell, state):
    run(shell, f"%cudaviz {state}", "x = np.empty(500)", "import gc; gc.collect();")
    tables = [shell.run_cell("%cudaviz holders", store_history=True).result for _ in range(3)]
    assert not any(table.path.str.contains(r"^Out|^<|tables").any() for table in tables)


def test_holders_leave_out_what_cudaviz_returned_earlier(shell):
    run(shell, "import cudaviz, pandas as pd", "x = np.empty(500)", "np.empty(600)")
    run(shell, "mine = pd.DataFrame({'a': np.empty(700)})", "pd.Series(np.empty(2**18))")
    run(shell, "%cudaviz holders", "cudaviz.holders()", "top = cudaviz.holders().head(2)")
    run(shell, "trace = %cudaviz trace", "trace.by_line()", "trace.findings();")
    paths = shell.run_line_magic("cudaviz", "holders").path.dropna()
    names = {re.match(r"Out\[\d+\]|\w*", path)[0] for path in paths}
    assert {name for name in names if not name.startswith("__")} == {
        "x",
        "mine",
        "Out[5]",
        "Out[7]",
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("shwo", "no command 'shwo'"),
        ("report", "run.html"),
        ("save -", "no option -"),
        ("save a b", "Quote a name"),
        ("save it's", "No closing quotation"),
        ("on --check", "no option --check"),
        ("report -o run.html", "no option -o"),
        ("report run.cudaviz", "End it in .html"),
        ("save notes.ipynb", "End it in .cudaviz"),
        ("off now", "takes no argument"),
        ("save missing/run.cudaviz", "missing"),
    ],
)
def test_bad_input_names_the_cause(shell, line, words):
    with pytest.raises(UsageError, match=words):
        shell.run_line_magic("cudaviz", line)


def test_a_cell_with_a_syntax_error_shows_no_view(shell, capsys):
    capsys.readouterr()
    result = shell.run_cell("%%cudaviz\ndef (", store_history=True)
    assert result.error_in_exec.lineno == 2
    shown = capsys.readouterr().out
    assert "cudaviz viewer" not in shown and "compilerop" not in shown


@pytest.fixture
def no_running_loop():
    """Playwright's event loop counts as running from the first browser test to the last test."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    yield
    asyncio._set_running_loop(running)


@pytest.mark.usefixtures("no_running_loop")
def test_a_watched_cell_may_await(shell, capsys):
    body = "await asyncio.sleep(0)\nx = np.empty(500)\nawait asyncio.sleep(0, 'done')"
    run(shell, "import asyncio", "%cudaviz off")
    assert shell.run_cell(f"\n%%cudaviz --checks\n{body}", store_history=True).result == "done"
    assert lifecycle.current() is None
    assert big_allocations(trace_of(shell)).line.tolist() == [4]

    result = shell.run_cell(f"%%cudaviz\n{body}\n1 / 0", store_history=True)
    assert isinstance(result.error_in_exec, ZeroDivisionError)
    assert lifecycle.current() is None
    assert "cell_runner" not in capsys.readouterr().out


def test_await_is_refused_before_anything_runs_where_nothing_would_await_it(shell):
    with pytest.raises(UsageError, match="await"):
        shell.run_cell_magic("cudaviz", "", "x = 1\nawait y")
    assert "x" not in shell.user_ns


@pytest.mark.parametrize("command", ["", "holders", "ledger", "release", "doctor", "show"])
def test_every_command_answers(shell, command, capsys):
    run(shell, "x = np.empty(500)")
    capsys.readouterr()
    run(shell, f"%cudaviz {command}")
    assert capsys.readouterr().out.strip()


def test_unloading_leaves_nothing_behind(shell):
    run(shell, "%reload_ext cudaviz", "x = np.empty(500)")
    assert len(trace_of(shell).ranges) == 1
    run(shell, "%unload_ext cudaviz")
    assert shell.find_line_magic("cudaviz") is shell.find_cell_magic("cudaviz") is None
    assert not [each for each in shell.events.callbacks["post_run_cell"] if "cudaviz" in repr(each)]
    assert lifecycle.current() is None
