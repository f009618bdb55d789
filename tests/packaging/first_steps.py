"""What a new user does first. Run it with the Python of an environment that has cudaviz[lab].

It needs nothing else from the checkout, and works in a temporary folder.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata, resources
from pathlib import Path

import cudaviz

SCRIPT = "import sys, numpy\nkept = numpy.ones(int(sys.argv[1]) << 20, 'u1')\n"
TEST = """
import numpy, pytest
@pytest.mark.cudaviz(max_memory="1 MiB")
def test_greedy():
    numpy.ones(8 << 20, "u1")
"""
CLUSTER = """
import cudaviz, distributed, numpy
if __name__ == "__main__":
    cluster = distributed.LocalCluster(1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster) as client, cudaviz.dask.record(client) as recording:
        client.submit(lambda: numpy.ones(8 << 20, "u1").size).result()
    print(recording.trace.live_blocks()["bytes"].max())
"""


def run(program, *arguments, status=0):
    command = [Path(sys.executable).with_name(program), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done
    return done.stdout + done.stderr


def check_contents():
    assert Path(cudaviz.__file__).is_relative_to(sys.prefix), cudaviz.__file__
    assert cudaviz.__version__ == metadata.version("cudaviz")
    package = resources.files("cudaviz")
    assert (package / "py.typed").is_file()
    assert "plotly.js" in (package / "views/static/THIRD_PARTY_LICENSES.txt").read_text()
    assert "Apache License" in metadata.distribution("cudaviz").read_text("licenses/LICENSE")
    assert Path(cudaviz.get_include(), "cudaviz/assertions.cuh").is_file()
    assert not [file for file in metadata.files("cudaviz") if file.suffix in (".cpp", ".ts")]


def check_recording():
    import numpy

    with cudaviz.record() as recording:
        array = numpy.ones(8 << 20, "u1")
    largest = recording.trace.live_blocks().iloc[0]
    assert (largest["bytes"], Path(largest["file"]).name) == (array.nbytes, "first_steps.py")
    recording.trace.to_html("report.html")
    assert "plotly" in Path("report.html").read_text()
    assert recording.trace.figure("memory").data


def check_magics():
    Path("cells.ipy").write_text(
        "%load_ext cudaviz\nimport numpy\nx = numpy.ones(8 << 20, 'u1')\n%cudaviz save x.cudaviz\n"
    )
    run("ipython", "--HistoryManager.enabled=False", "cells.ipy")
    assert cudaviz.load("x.cudaviz").summary()["final_host_bytes"] >= 8 << 20


def check_holders():
    """Which object refers to which, and where a cell's text is, differ between releases."""
    cells = ["%load_ext cudaviz", "import numpy", "numpy.ones(8 << 20, 'u1')", "%cudaviz holders"]
    cells += ["%%capture\ndef f(): return 7", "import inspect; print(inspect.getsource(f))"]
    Path("session.py").write_text(
        "from IPython.core.interactiveshell import InteractiveShell\n"
        "from traitlets.config import Config\n"
        "shell = InteractiveShell.instance(config=Config(HistoryManager={'enabled': False}))\n"
        f"for cell in {cells}: shell.run_cell(cell, store_history=True)\n"
    )
    output = run("python", "session.py")
    assert "8 MiB  Out[3]  (output_history" in output
    assert "def f(): return 7" in output


def check_command_line():
    Path("job.py").write_text(SCRIPT)
    assert "job.py line 2" in run("cudaviz", "run", "-o", "a.cudaviz", "job.py", "8")
    run("cudaviz", "run", "-o", "b.cudaviz", "job.py", "2")
    changes = run("cudaviz", "diff", "a.cudaviz", "b.cudaviz")
    assert "-6 MiB" in changes.partition("Memory at the peak, by line")[2]
    run("cudaviz", "merge", "a.cudaviz", "b.cudaviz")
    verdicts = run("cudaviz", "summary", "merged.cudaviz", "--json", "--max-memory=9MiB", status=1)
    assert json.loads(verdicts)["budgets"][0]["status"] == "exceeded"
    assert "Wrote a.html" in run("cudaviz", "report", "a.cudaviz")
    assert "Wrote cudaviz-demo.html" in run("cudaviz", "demo")
    assert "pip install 'cudaviz[cu1" in run("cudaviz", "doctor")


def check_lab_extension():
    listing = re.sub(r"\x1b\[[\d;]*m", "", run("jupyter", "labextension", "list"))
    assert re.search(r"cudaviz v\S+ enabled +OK", listing), listing


def check_plugins():
    if importlib.util.find_spec("pytest"):
        Path("test_job.py").write_text(TEST)
        assert "max_memory EXCEEDED" in run("pytest", "test_job.py", status=1)
    if importlib.util.find_spec("distributed"):
        Path("cluster.py").write_text(CLUSTER)
        assert run("python", "cluster.py").startswith(str(8 << 20))


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, check in list(globals().items()):
            if name.startswith("check_"):
                check()
                print(name, "passed")
