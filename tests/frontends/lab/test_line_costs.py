"""The figures that go into the margins of cells."""

import pytest
from support.sketch import EPOCH, MS, MiB, Sketch

from cudaviz.frontends.lab.cell_runs import CellRuns
from cudaviz.live.store import Store
from cudaviz.trace.info import TraceInfo

INFO = dict(lacks={"host_memory": "NumPy is not recorded."}, start_ns=EPOCH)


class Notebook:
    """Cells `a` and `b`, followed as JupyterLab's are."""

    def __init__(self, max_bytes=10**8):
        self.sketch, self.runs = Sketch(unit=MiB), CellRuns()
        self.store, self._unjudged = Store(TraceInfo(**INFO), max_bytes), {}
        for cell in "ab":
            self.sketch.add("files", file=cell, label=cell, cell_id=cell)
            self.sketch.add("texts", file=cell, text=f"the text of {cell}")

    def begin(self, cell):
        self.sketch.file = cell
        return self.sketch.pause(100 * MS).begin_cell(cell)

    def send(self):
        batch = self.sketch.batch(**INFO)
        self.store.add(batch)
        self._unjudged |= {run.cell_id: run for run in self.runs.add(batch)}

    def judge(self):
        self.send()
        self.runs.judge(list(self._unjudged.values()), self.store.snapshot())
        self._unjudged = {}

    def margin(self, run, figure, unit=MS):
        return {
            (cell["cell_id"], line): pytest.approx(figures[figure] / unit, abs=0.5)
            for cell in self.runs.latest[run].margins["cells"]
            for line, figures in cell["lines"].items()
            if figures.get(figure, 0) >= unit / 2
        }


def test_a_run_has_the_lines_of_its_cell_and_of_the_cells_that_it_calls():
    notebook = Notebook()
    notebook.begin("a").alloc(9, 1, 100).work(9, 50 * MS).end_cell()
    sketch = notebook.begin("b").alloc(1, 2, 4).free(1, 2, 4).work(1, 30 * MS)
    with sketch.call(2, "solve", file="a"):
        sketch.alloc(3, 3, 8).launch(3, 7 * MS).sync(3)
        with sketch.call(4, "helper", file="/job/helpers.py"):
            sketch.work(1, 60 * MS)
    sketch.end_cell()
    notebook.judge()
    assert notebook.margin("b", "host_ns") == {("b", 1): 30, ("b", 2): 60, ("a", 4): 60}
    assert notebook.margin("b", "gpu_ns") == {("b", 2): 7, ("a", 3): 7}
    assert notebook.margin("b", "peak_bytes", MiB) == {("b", 2): 8, ("a", 3): 8}
    assert notebook.margin("a", "peak_bytes", MiB) == {("a", 9): 100}
    texts = [cell["text"] for cell in notebook.runs.latest["b"].margins["cells"]]
    assert texts == ["the text of a", "the text of b"]


def test_a_cell_with_only_host_time_has_figures_and_a_rerun_starts_anew():
    notebook = Notebook()
    for milliseconds in (80, 40):
        notebook.begin("a").work(1, milliseconds * MS).end_cell()
        notebook.judge()
        assert notebook.margin("a", "host_ns") == {("a", 1): milliseconds}


@pytest.mark.parametrize(("first_mib", "at_peak"), [(1, {("b", 2): 50}), (500, {})])
def test_a_long_run_has_all_its_time_and_a_peak_only_if_its_end_reached_it(first_mib, at_peak):
    notebook = Notebook(max_bytes=100_000)
    for _ in range(2):
        notebook.begin("a").work(1, 500 * MS).end_cell()
        sketch = notebook.begin("b").alloc(1, 1, first_mib).free(1, 1, first_mib)
        for _ in range(30):
            sketch.alloc(2, 2, 50).launch(2, 2 * MS).sync(2).free(2, 2, 50).work(3, 40 * MS)
            notebook.send()
        sketch.alloc(2, 2, 50).free(2, 2, 50)
        sketch.end_cell()
        notebook.judge()
        assert not notebook.runs.latest["b"].judged_whole
        assert notebook.margin("b", "host_ns") == {("b", 3): 1200}
        assert notebook.margin("b", "gpu_ns") == {("b", 2): 60}
        assert notebook.margin("b", "peak_bytes", MiB) == at_peak
