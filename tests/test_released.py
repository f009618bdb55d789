"""All that was released still works. An addition passes here, and a removal fails."""

import functools
import importlib
import json
import pickle
import pkgutil

import numpy as np
import pytest
from support import surface
from support.paths import CHECKOUT, DATA
from support.processes import command, python
from support.shells import fresh_shell, run

import cudaviz
from cudaviz.analysis import findings as rules

RELEASES = sorted((DATA / "released").iterdir())
MAGICS = ("show", "trace", "holders", "ledger", "release", "doctor", "off", "on", "on --checks")
MAGICS += ("save a.cudaviz", "report a.html", "report b.html --no-source", "clear", "help")
RULE = """
from cudaviz.analysis.findings.finding import Finding
from cudaviz.trace.tables import Tables

def find(tables: Tables):
    count = len(tables["launches"])
    yield Finding(kind="own", severity="info", occurrences=count, message="m", fix="f")
"""
BUDGETS = """
import numpy, pytest

LIMITS = dict(max_memory=1, max_host_memory=1, max_syncs=0, max_launches=0, max_gpu_time="1 s")

@pytest.mark.cudaviz(**LIMITS, no_leaks=True, no_warnings=True)
def test_marker():
    numpy.ones(1 << 20)

def test_fixture(cudaviz_recording):
    numpy.ones(1 << 20)
    assert cudaviz_recording.trace.summary()["peak_host_bytes"] >= 8 << 20
"""


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    record = json.loads((request.param / "surface.json").read_text())
    columns = {frame: names.split() for frame, names in record["columns"].items()}
    return record | dict(columns=columns, folder=request.param)


@pytest.mark.parametrize("part", surface.PARTS)
def test_nothing_is_gone(release, part):
    assert release[part.__name__]
    assert sorted(set(release[part.__name__]) - set(part())) == []


def recordings_at(path):
    """The demo and the lessons are recorded again. Their earlier files stay, in `replaced`."""
    files = CHECKOUT / path, DATA / "replaced" / path
    return [cudaviz.load(file) for file in files if file.exists()]


def test_its_recordings_open_with_every_value(release):
    for path, checksum in release["recordings"].items():
        traces = recordings_at(path)
        assert all(trace.info.complete for trace in traces), path
        assert checksum in [surface.checksum(trace, release["columns"]) for trace in traces], path


@functools.cache
def kinds_found_in(path):
    """Most recordings belong to several releases."""
    return {kind for trace in recordings_at(path) for kind in trace.findings()["kind"]}


@pytest.mark.slow
@pytest.mark.xdist_group("released_findings")
def test_every_kind_of_finding_is_still_found(release):
    found = set().union(*map(kinds_found_in, release["recordings"]))
    assert set(release["finding_kinds"]) - found == set()


def test_its_pickled_trace_opens(release):
    pickled = pickle.loads((release["folder"] / "trace.pickle").read_bytes())
    trace = pickled["trace"]
    assert surface.checksum(trace, release["columns"]) == pickled["checksum"]
    assert trace.summary().items() >= pickled["summary"].items()
    assert "assertion" in set(trace.findings()["kind"])


def test_a_new_file_is_of_version_1(tmp_path):
    cudaviz.demo().save(tmp_path / "new")
    old = (DATA / "gpu" / "version_1.cudaviz").read_bytes()
    assert (tmp_path / "new").read_bytes()[:14] == old[:14]


def test_a_rule_is_a_module_with_find(tmp_path, monkeypatch):
    (tmp_path / "released_rule.py").write_text(RULE)
    monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path)])
    trace = cudaviz.demo()
    assert trace.findings().query("kind == 'own'")["occurrences"].tolist() == [len(trace.launches)]


def test_every_rule_takes_the_tables_alone():
    trace = cudaviz.demo()
    names = (rule.name for rule in pkgutil.iter_modules(rules.__path__) if rule.name != "finding")
    modules = [importlib.import_module(f"{rules.__name__}.{name}") for name in names]
    kinds = {finding.kind for module in modules for finding in module.find(trace._tables)}
    assert kinds >= set(trace.findings()["kind"]) != set()


@pytest.mark.slow
def test_magics(folder):
    with fresh_shell() as shell:
        run(shell, "%load_ext cudaviz", "import numpy", "x = numpy.ones(1000)")
        run(shell, *(f"%cudaviz {line}" for line in MAGICS))
        run(shell, "%%cudaviz\ny = 1", "%%cudaviz --checks\ny += 1", "trace = %cudaviz trace")
        assert shell.user_ns["y"] == 2
        assert isinstance(shell.user_ns["trace"], cudaviz.Trace)
    assert {path.name for path in folder.iterdir()} == {"a.cudaviz", "a.html", "b.html"}


def test_a_recording_is_a_context_manager():
    with cudaviz.record(host=True) as recording, cudaviz.range("step"):
        np.ones(1000)
    assert recording.trace.ranges["name"].tolist() == ["step"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("summary demo.cudaviz", 0),
        ("summary demo.cudaviz --max-launches 0", 1),
        ("summary missing.cudaviz", 2),
        ("run job.py", 7),
    ],
)
def test_exit_status(folder, words, status):
    cudaviz.demo().save("demo.cudaviz")
    (folder / "job.py").write_text("raise SystemExit(7)")
    done = command(*words.split())
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)


@pytest.mark.slow
def test_the_pytest_marker_fixture_and_option(folder):
    (folder / "test_job.py").write_text(BUDGETS)
    output = python("-m", "pytest", "--strict-markers", "--cudaviz-reports=pages").stdout
    assert "FAILED test_job.py::test_marker" in output, output
    assert "1 failed, 1 passed" in output, output
    assert "max_host_memory EXCEEDED" in output
    assert list((folder / "pages").glob("*.html"))
