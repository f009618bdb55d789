"""Each cell's name, file and lines, in a real shell with the kernel's compiler."""

import inspect
import linecache
import os
import re

import pytest
from ipykernel.compiler import XCachingCompiler, get_file_name
from support.shells import fresh_shell, run

from cudaviz.capture.core import cells

MAKE = "x = np.empty(500)"


@pytest.fixture
def shell():
    with fresh_shell(compiler_class=XCachingCompiler) as shell:
        run(shell, "import numpy as np", "%load_ext cudaviz")
        yield shell


def run_as(shell, cell_id, text):
    shell.run_cell(text, store_history=True, cell_id=cell_id).raise_error()


def made(shell):
    """The label, id, line and text of each array, as the trace has them."""
    trace = shell.run_line_magic("cudaviz", "trace")
    files = trace._tables["files"].set_index("file")
    return [
        (
            *files.loc[each.file, ["label", "cell_id"]],
            each.line,
            trace.stack(each.stack_id).query("user").source.iloc[-1].strip(),
        )
        for each in trace.allocator.query("action == 'alloc' and bytes == 4000").itertuples()
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"\n  \n{MAKE}",
        f"%who \\\n  int\n{MAKE}",
        f"%%time\n{MAKE}",
        "%%time\nnp.empty(500);",
        f"\n%%time\n\n\na = 1\n{MAKE}\na\n\n",
        f"  %%time\n  a = 1\n  {MAKE}",
        f"%%capture\n\na = 1\n{MAKE}",
        f"%%capture\n%%time\n\n{MAKE}",
        f"%%cudaviz\n%%time\n{MAKE}",
        f"%%time\na = 1\n%time {MAKE}",
        f"%%timeit -n1 -r1 a = 1\n\nb = 2\n{MAKE}",
        f"%%timeit -n1 -r1 {MAKE}\nb = 2",
        f"%%prun -q\n\n{MAKE}",
        f"%%prun -q a = 1\nb = a\n{MAKE}",
        f"a = 1\n\n%time {MAKE}",
        "a = 1\nx = %time np.empty(500)",
        f"a = 1\nif a:\n    %timeit -n1 -r1 {MAKE}",
        f"a = 1\n%prun -q {MAKE}",
    ],
)
def test_a_line_is_where_the_editor_has_it(shell, text):
    run_as(shell, "a", text)
    ((line, written),) = [each for each in enumerate(text.split("\n"), 1) if "np." in each[1]]
    assert made(shell) == [("In[3]", "a", line, written.strip())]
    assert cells.text(get_file_name(text)) == text
    assert shell.run_line_magic("cudaviz", "trace").ranges.name.tolist() == ["In[3]"]


@pytest.mark.parametrize("magic", ["", "%%time\n", "%%capture\n", "%%cudaviz\n"])
def test_a_function_stays_with_the_cell_that_defined_it(shell, magic):
    run_as(shell, "a", f"{magic}def make():\n    %time {MAKE}\n    return np.empty(500)")
    run_as(shell, "b", "%%time\nb = 1\ny = make()")
    first = 3 if magic else 2
    assert [each[:3] for each in made(shell)] == [("In[3]", "a", first), ("In[3]", "a", first + 1)]
    run(shell, "import inspect\nsource = inspect.getsource(make)")
    assert shell.user_ns["source"].startswith("def make():")


@pytest.mark.parametrize("magic", ["", "%%time\n", "%%cudaviz\n"])
def test_a_cell_that_is_run_again_has_its_latest_name_everywhere(shell, magic):
    run(shell, "kept = []")
    for _ in range(4):
        run_as(shell, "a", f"{magic}kept.append(np.ones(2**20))")
    (message,) = shell.run_line_magic("cudaviz", "trace").findings().query("kind == 'leak'").message
    holders = repr(shell.run_line_magic("cudaviz", "holders"))
    assert set(re.findall(r"In\[\d+\]", message)) == {"In[7]"}
    assert set(re.findall(r"In\[\d+\]", holders)) == {"In[7]"}


def test_an_earlier_text_of_a_cell_keeps_its_own_name_and_lines(shell):
    run_as(shell, "a", MAKE)
    run_as(shell, "a", f"# A remark.\n{MAKE}")
    assert made(shell) == [("In[3]", "a", 1, MAKE), ("In[4]", "a", 2, MAKE)]


def test_cells_of_one_text_are_told_apart_and_keep_the_debuggers_path(shell):
    for cell_id in "abca":
        run_as(shell, cell_id, MAKE)
    names = [each[:2] for each in made(shell)]
    assert names == [("In[6]", "a"), ("In[4]", "b"), ("In[5]", "c"), ("In[6]", "a")]
    files = [file for file, cell in cells.known.items() if cell.text == MAKE]
    assert {os.path.normpath(file) for file in files} == {get_file_name(MAKE)}


@pytest.mark.parametrize("magic", ["time", "capture", "cudaviz", "prun -q"])
@pytest.mark.parametrize("mistake", ["1 / 0", "def ("])
def test_an_error_shows_the_cells_own_line(shell, capsys, magic, mistake):
    shell.run_cell(f"%%{magic}\n\na = 1\n{mistake}", store_history=True, cell_id="a")
    shown = capsys.readouterr().out
    if magic != "capture":
        assert "Cell In[3], line 4" in re.sub(r"\x1b\[[\d;]*m", "", shown)
    assert linecache.getline(list(cells.known)[-1], 4) == f"{mistake}\n"


@pytest.mark.parametrize("text", ["%time def (", "%%time\ndef (", "%prun def (", "%time return"])
def test_a_syntax_error_under_a_magic_shows_no_frame_of_ours(shell, capsys, text):
    shell.run_cell(text, store_history=True)
    shown = capsys.readouterr().out
    assert "SyntaxError" in shown
    assert "cell_files.py" not in shown and "patching.py" not in shown


@pytest.mark.parametrize("above", ["def g(): pass\n", "%%time\n", "if True:\n    "])
def test_a_function_from_a_line_magic_has_its_own_source(shell, above):
    run_as(shell, "a", f"{above}%time def make(): return np.empty(500)\nx = make()")
    assert inspect.getsource(shell.user_ns["make"]).strip() == "def make(): return np.empty(500)"
    assert made(shell) == [("In[3]", "a", 2, "%time def make(): return np.empty(500)")]


def test_a_cell_from_before_the_magics_has_the_text_that_fits_its_lines():
    with fresh_shell(compiler_class=XCachingCompiler) as shell:
        run(shell, text := "\n\na = 1\n%who int")
        assert cells.text(get_file_name(text)) == "a = 1\n%who int"
    assert cells.text(__file__) is None


def test_unloading_gives_ipython_its_own_ways_back(shell):
    run(shell, "%unload_ext cudaviz", "%time f = lambda: 0")
    assert shell.user_ns["f"].__code__.co_filename == "<timed exec>"
    assert not {"transform_cell", "cache", "ast_parse"} & {*vars(shell), *vars(shell.compile)}
