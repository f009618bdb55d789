"""One line stays one line across reruns, and two stay two."""

import pytest
from support.sketch import EPOCH, MS, Sketch

import cudaviz
from cudaviz.live.clocks import Offset
from cudaviz.live.joint_feed import JointFeed
from cudaviz.trace.lines import same_lines
from cudaviz.trace.merging import merge_tables
from cudaviz.trace.scrub import without_folders, without_source
from cudaviz.trace.tables import concat
from cudaviz.trace.window import between


def batches(*cells, ids=None, kernel="/tmp/kernel"):
    """A batch for each run, in the files 1.py, 2.py and so on. Each line launches a kernel."""
    sketch = Sketch()
    for number, cell in enumerate(cells, 1):
        with sketch.cell(f"{kernel}/{number}.py", ids and ids[number - 1]):
            for line, text in enumerate(cell.split("\n"), 1):
                sketch.launch(line, MS).add("sources", file=sketch.file, line=line, text=text)
        yield sketch.batch()


def notebook(*cells, **options):
    parts = list(batches(*cells, **options))
    return concat(parts, parts[-1].info)


def repeated(tables):
    """The lines that ran more than once, each as its runs: "2:1" is line 1 of the second cell."""
    runs = {}
    for (file, line), latest in same_lines(tables).items():
        runs.setdefault(latest, []).append(f"{file.split('/')[-1][0]}:{line}")
    return sorted(" ".join(sorted(places)) for places in runs.values() if len(places) > 1)


@pytest.mark.parametrize(
    ("cells", "ids", "expected"),
    [
        (["f(x)", "g(x)", "f(x)"], None, ["1:1 3:1"]),
        (["f(x)", "g(x)", "f(x)"], "aba", ["1:1 3:1"]),
        (["f(x)", "g(x)\n  f(x)"], None, ["1:1 2:2"]),
        (["f(x)", "a()\nb()\nc()\nd()\nf(x)"], "aa", ["1:1 2:5"]),
        (["sync()\nsync()"] * 2, None, ["1:1 2:1", "1:2 2:2"]),
        (["x = make(4)\nf(x)", "x = make(8)\nf(x)"], None, ["1:2 2:2"]),
        (["f(1e-3)", "f(2.5)"], "aa", ["1:1 2:1"]),
        (["f(x1)", "f(x2)"], "aa", []),
        (["f(x)", "f(x)"], "ab", []),
        (["a()\nb()\nsync()", "c()\nd()\nsync()"], None, []),
    ],
)
def test_which_lines_are_one(cells, ids, expected):
    assert repeated(notebook(*cells, ids=ids)) == expected


def test_a_line_stands_for_its_latest_run():
    same = same_lines(notebook("f(x)", "g(x)\nf(x)"))
    assert same["/tmp/kernel/1.py", 1] == ("/tmp/kernel/2.py", 2)


def test_lines_outlast_their_text(tmp_path):
    tables = notebook("f(x)", "g(x)", "f(x)")
    for bare in (without_source(without_folders(tables)), without_folders(without_source(tables))):
        cudaviz.Trace(bare).save(tmp_path / "bare.cudaviz")
        loaded = cudaviz.load(tmp_path / "bare.cudaviz")._tables
        for each in (bare, loaded, between(loaded, EPOCH + 7000 * MS, None)):
            assert repeated(each) == ["1:1 3:1"]


def test_what_is_stored_tells_nothing_of_the_text():
    first, second = (without_source(notebook(cell, cell)) for cell in ("f(x)", "key = 'secret'"))
    assert first.stored("lines").equals(second.stored("lines"))


@pytest.mark.parametrize("change", [lambda tables: tables, without_source])
@pytest.mark.parametrize("ids", [None, "aa"])
def test_merging_keeps_reruns_together_and_notebooks_apart(change, ids):
    notebooks = [change(notebook("f(x)", "f(x)", ids=ids, kernel=name)) for name in ("/a", "/b")]
    merged = merge_tables(notebooks)
    for each in (merged, merge_tables([merged]), without_source(without_folders(merged))):
        assert repeated(each) == ["1:1 2:1"] * 2


@pytest.mark.parametrize("order", [1, -1])
def test_merging_two_traces_of_one_notebook(order):
    first, second, third = batches("f(x)", "f(x)", "f(x)")
    traces = [concat([first, second], second.info), concat([second, third], third.info)]
    assert repeated(merge_tables(traces[::order])) == ["1:1 2:1 3:1"]


def test_workers_that_ran_different_runs_of_a_cell():
    feed = JointFeed(10**8)
    for worker, batch in zip("abb", batches("f(x)", "g(x)", "f(x)"), strict=True):
        feed.add(worker, worker, Offset(0, 0), [batch])
    assert repeated(feed.snapshot()) == ["1:1 3:1"]
