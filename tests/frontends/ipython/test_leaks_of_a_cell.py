"""A cell's own view tells of the same leak as the whole notebook's."""

import re

import pytest
from support.shells import fresh_shell, run

import cudaviz
from cudaviz.analysis.findings import findings
from cudaviz.frontends import notebook

START = "import numpy as np\nkept, log, field = [], np.ones(2**20), np.ones(2**20)"
JOINS = "batch = np.ones(2**20)\nlog = np.concatenate([log, batch])"
APPENDS = "kept.append(field + 1)"
LOOPS = "for i in range(4):\n    batch = np.ones(2**20)\n    kept.append(batch + i)"
DRAWS = "for i in range(4):\n    batch = np.ones(2**19 + i)\n    kept.append(np.tile(batch, 3))"


@pytest.fixture
def shell():
    with fresh_shell() as shell:
        run(shell, "%load_ext cudaviz", START)
        yield shell


@pytest.fixture
def viewed(shell, capsys):
    """Runs a cell under a view, and gives the severity and message of the leaks in its picture."""

    def viewed(cell, cell_id="a"):
        shell.run_cell(f"%%cudaviz\n{cell}", store_history=True, cell_id=cell_id).raise_error()
        picture = capsys.readouterr().out.rpartition("cudaviz: ")[2]
        return re.findall(r"(\w+): leak at .*?\. (.*? (?:cell|loop)[^.]*)", picture)

    return viewed


def leaks_of_the_notebook(shell):
    found = shell.run_line_magic("cudaviz", "trace").findings().query("kind == 'leak'")
    return [
        (each.severity, re.match(r".*? (?:cell|loop)[^.]*", each.message)[0])
        for each in found.itertuples()
    ]


@pytest.mark.parametrize("cell", [JOINS, APPENDS, LOOPS, DRAWS, f"kept.clear()\n{LOOPS}"])
def test_they_agree_on_every_run(shell, viewed, cell):
    for _ in range(4):
        own = viewed(cell)
        assert own == leaks_of_the_notebook(shell)
    assert [severity for severity, _ in own] == ["warning"]


def test_the_leaks_stack_is_one_of_the_views_own(shell, viewed):
    for _ in range(3):
        viewed(JOINS)
    with cudaviz.record() as recording:
        shell.run_cell(f"%%cudaviz\n{JOINS}", store_history=True, cell_id="a")
    recorder = shell.magics_manager.registry["CudavizMagics"].notebook
    (leak,) = findings(recorder.analysis_of_cell(recording.trace._tables)).itertuples()
    frames = recording.trace.stack(leak.stack_id).query("user")
    assert frames.source.iloc[-1] == JOINS.splitlines()[1]


def test_another_cells_growth_is_left_to_its_own_view(shell, viewed):
    for _ in range(4):
        viewed(JOINS)
    assert viewed("small = np.ones(9)", cell_id="b") == []
    assert len(leaks_of_the_notebook(shell)) == 1


def test_a_cell_with_more_than_the_newest_events_is_judged_by_all_its_own(viewed, monkeypatch):
    monkeypatch.setattr(notebook, "NEWEST_BYTES", 200_000)
    ((severity, message),) = viewed(f"{LOOPS}\nfor _ in range(200_000):\n    np.empty(9)")
    assert severity == "warning" and "after 4 rounds of its loop" in message


@pytest.mark.parametrize("command", ["off", "clear"])
def test_a_cell_that_ends_the_notebooks_recording_is_judged_by_all_its_own(viewed, command):
    ((severity, message),) = viewed(f"%cudaviz {command}\n{LOOPS}")
    assert severity == "warning" and "after 4 rounds of its loop" in message
