"""Makes the recordings that stand in for a GPU. It needs a real one.

python notebooks/recordings/make.py FOLDER [NAME ...]

Then move FOLDER/demo.cudaviz to cudaviz/data, and the other files to this folder.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from jupyter_client.manager import start_new_kernel

import cudaviz
from cudaviz.formats import container
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.scrub import without_folders

HERE = Path(__file__).resolve().parent
# The variables that hold each lesson's traces.
LESSONS = dict.fromkeys(
    ("leak", "out_of_memory", "stream_overlap", "failing_kernel", "torch_leak"), ("before", "after")
) | {"three_fixes": ("before", "on_gpu", "wide", "after")}

_RECORD_DEMO = """
import contextlib, sys
import cupy as cp
import cudaviz
sys.path.insert(0, "recordings")
from pipeline import Pipeline

# The outer recording spares the context when the warm-up's assertion fails.
with cudaviz.record():
    pipeline = Pipeline()
    with contextlib.suppress(cudaviz.DeviceAssertionError):
        pipeline.run()
    pipeline.previews.clear()
    del pipeline.image
    cp.get_default_memory_pool().free_all_blocks()
    with cudaviz.record() as recording:
        with contextlib.suppress(cudaviz.DeviceAssertionError):
            pipeline.run()
    demo, holders, ledger = recording.trace, cudaviz.holders(), cudaviz.ledger()
"""


def code_cells(notebook: Path) -> dict[str, str]:
    """The source of each code cell, by its id."""
    cells = json.loads(notebook.read_text())["cells"]
    return {cell["id"]: "".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"}


@contextmanager
def kernel(folder: Path) -> Iterator[Callable[[str], list[dict[str, Any]]]]:
    """A fresh IPython kernel, as a function that runs a cell and returns its messages."""
    manager, client = start_new_kernel(cwd=str(folder))

    def run(source: str) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        reply = client.execute_interactive(source, output_hook=messages.append, timeout=120)
        if reply["content"]["status"] != "ok":
            raise RuntimeError("\n".join([source, *reply["content"].get("traceback", [])]))
        return messages

    try:
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def record(cells: dict[str, str], traces: dict[str, Path], title: str | None = None) -> None:
    """Run cells, then save the traces in the given variables, the first with its holders."""
    with tempfile.TemporaryDirectory() as scratch, kernel(HERE.parent) as run:
        for source in cells.values():
            run(source)
        run(
            "for name in {'holders', 'ledger'} & set(globals()):\n"
            f"    globals()[name].to_parquet(f'{scratch}/{{name}}.parquet')"
        )
        frames = {path.stem: pd.read_parquet(path) for path in Path(scratch).iterdir()}
        for variable, path in traces.items():
            run(f"{variable}.save('{scratch}/raw')")
            _publish(cudaviz.load(f"{scratch}/raw"), path, list(cells), frames, title)
            frames = {}


def _publish(
    trace: cudaviz.Trace,
    path: Path,
    cell_ids: list[str],
    frames: dict[str, pd.DataFrame],
    title: str | None,
) -> None:
    tables = trace._tables
    live = {name: frame.filter(items=FRAMES[name].columns) for name, frame in frames.items()}
    tables = without_folders(tables.replace(None, **live))
    # Last, as scrubbing would hide the cells' ids.
    id_of = {f"In[{number}]": cell_id for number, cell_id in enumerate(cell_ids, start=1)}
    files = [
        dict(row, cell_id=id_of.get(row["label"])) for row in tables.stored("files").to_pylist()
    ]
    own = {"examples.py", "pipeline.py", *(row["file"] for row in files if row["cell_id"])}
    code = {
        name: [row for row in tables.stored(name).to_pylist() if row["file"] in own]
        for name in ("sources", "texts")
    }
    info = tables.info.replace(title=title)
    container.save(tables.replace(info, files=files, **code), path)
    findings = cudaviz.load(path).findings()[["severity", "kind", "line"]]
    print(f"{path}: {path.stat().st_size:,} bytes\n{findings.to_string(index=False)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the notebooks' recordings on a GPU.")
    parser.add_argument("folder", type=Path, help="where to write them")
    parser.add_argument("names", nargs="*", help="only these lessons, or the demo")
    options = parser.parse_args()
    folder = options.folder.resolve()
    sys.path.insert(0, str(HERE.parent))
    from examples import GPU

    if not GPU:
        parser.error("CuPy finds no GPU, and these recordings must be real. Run `cudaviz doctor`.")
    folder.mkdir(parents=True, exist_ok=True)
    jobs = {"demo": ({"demo": _RECORD_DEMO}, {"demo": folder / "demo.cudaviz"}, "Image pipeline")}
    for lesson, variables in LESSONS.items():
        traces = {name: folder / f"{lesson}_{name}.cudaviz" for name in variables}
        jobs[lesson] = (code_cells(HERE.parent / f"{lesson}.ipynb"), traces, None)
    if unknown := set(options.names) - set(jobs):
        parser.error(f"There is no lesson {min(unknown)!r}. Choose from {', '.join(jobs)}.")
    failures = []
    for name in options.names or jobs:
        try:
            record(*jobs[name])
        except RuntimeError as error:
            failures.append(str(error))
    sys.exit("\n\n".join(failures) or None)


if __name__ == "__main__":
    main()
