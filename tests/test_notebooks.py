"""The notebooks, and the recordings that stand in for a GPU."""

import os
import shutil
from itertools import pairwise

import nbformat
import pytest
from nbclient import NotebookClient
from support.paths import CHECKOUT

import cudaviz
from cudaviz.trace.stacks import source_lines

NOTEBOOKS = CHECKOUT / "notebooks"
LESSONS = {
    "leak": "leak",
    "out_of_memory": "oom_pool_limit",
    "stream_overlap": "pageable_copy",
    "failing_kernel": "assertion",
    "torch_leak": "leak",
    "three_fixes": "round_trip",
}
# Each of its recordings, and the warning that the next one mends.
FIXES = {"before": "round_trip", "on_gpu": "small_grid", "wide": "unfused"}
RECORDINGS = [f"{lesson}_{side}" for lesson in LESSONS for side in ("before", "after")]
RECORDINGS += ["three_fixes_on_gpu", "three_fixes_wide"]


def lesson_of(name):
    return next(lesson for lesson in LESSONS if name.startswith(lesson))


def read(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)


def recording(name):
    return cudaviz.load(NOTEBOOKS / "recordings" / f"{name}.cudaviz")


def problems(trace):
    return set(trace.findings().query("severity != 'info'")["kind"])


@pytest.fixture
def run_without_a_gpu(tmp_path):
    """Runs a notebook, and returns the outputs of each of its cells by id."""
    folder = shutil.copytree(NOTEBOOKS, tmp_path / "notebooks")

    def run(name):
        client = NotebookClient(read(name), resources={"metadata": {"path": folder}})
        cells = client.execute(env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).cells
        outputs = {cell.id: cell.get("outputs", []) for cell in cells}
        assert [
            out for each in outputs.values() for out in each if out.get("name") == "stderr"
        ] == []
        return {cell: str(each) for cell, each in outputs.items()}

    return run


def test_every_notebook_is_run_here_and_holds_no_output():
    assert {path.stem for path in NOTEBOOKS.glob("*.ipynb")} == {"tour", *LESSONS}
    assert not any(cell.get("outputs") for name in ("tour", *LESSONS) for cell in read(name).cells)


@pytest.mark.slow
def test_the_tour_records_numpy_and_replays_a_gpu(run_without_a_gpu, tmp_path):
    outputs = run_without_a_gpu("tour")
    assert "NumPy" in outputs["load"]
    assert "keeps more each time" in outputs["live"]
    assert "probes[" in outputs["holders"]
    assert "This is a replay" in outputs["replay"]
    assert (tmp_path / "notebooks" / "tour.html").is_file()


@pytest.mark.parametrize(("lesson", "kind"), LESSONS.items())
@pytest.mark.slow
def test_a_lesson_says_that_it_loads_recordings_and_ends_with_the_fix(
    run_without_a_gpu, lesson, kind
):
    outputs = run_without_a_gpu(lesson)
    loaded = sum("No GPU here, so this did not run" in output for output in outputs.values())
    assert loaded == [*map(lesson_of, RECORDINGS)].count(lesson)
    assert list(outputs)[-1] == "compare"
    assert kind in outputs["compare"]
    assert kind in problems(recording(f"{lesson}_before"))
    assert problems(recording(f"{lesson}_after")) == set()


@pytest.mark.parametrize(("old", "new"), pairwise([*FIXES, "after"]))
def test_diff_confirms_each_of_the_three_fixes(old, new):
    assert recording(f"three_fixes_{old}").findings()["kind"][0] == FIXES[old]
    diff = cudaviz.diff(recording(f"three_fixes_{old}"), recording(f"three_fixes_{new}"))
    assert FIXES[old] in set(diff.findings().query("status == 'gone'")["kind"])
    before, after, _ = diff.summary().loc["duration_ns"]
    assert after < 0.9 * before


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_is_of_the_code_that_its_notebook_holds(name):
    notebook = read(lesson_of(name))
    code = (cell for cell in notebook.cells if cell.cell_type == "code")
    cells = {cell.id: cell.source.splitlines() for cell in code}
    tables = recording(name)._tables
    cell_of = {row["file"]: row["cell_id"] for row in tables.stored("files").to_pylist()}
    recorded = {
        place: text for place, text in source_lines(tables).items() if cell_of.get(place[0])
    }
    assert recorded
    assert recorded == {(file, line): cells[cell_of[file]][line - 1] for file, line in recorded}


def test_the_demo_is_of_the_pipeline_and_shows_each_view():
    demo = cudaviz.demo()
    lines = (NOTEBOOKS / "recordings" / "pipeline.py").read_text().splitlines()
    sources = source_lines(demo._tables).items()
    recorded = {line: text for (file, line), text in sources if file == "pipeline.py"}
    assert recorded
    assert recorded == {line: lines[line - 1] for line in recorded}
    assert {"upload", "compute", "download"} <= set(demo.streams["name"].dropna())
    assert {"assertion", "leak", "pageable_copy"} <= problems(demo)


@pytest.mark.parametrize("name", ["demo", *RECORDINGS])
def test_a_recording_names_no_folder_or_host(name):
    trace = cudaviz.demo() if name == "demo" else recording(name)
    assert not any("/" in file for file in trace._tables["stacks"]["file"].cat.categories)
    assert trace.processes["host"].isna().all()
