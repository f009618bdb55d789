"""Markers, planted wherever the schema has text, must not reach a report for sharing."""

import base64
import html
import os
import re

import msgspec
import pytest
from support import samples
from support.messages import inflated
from support.paths import DATA
from support.processes import command
from support.shells import fresh_shell, run

import cudaviz
from cudaviz.analysis.analysis import Analysis
from cudaviz.frontends.cli import main
from cudaviz.trace.columns import with_columns
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.schema import FRAMES, TEXT, FrameSpec
from cudaviz.trace.scrub import without_folders, without_source
from cudaviz.trace.tables import Tables
from cudaviz.views.html.report import render_report

MARKER = re.compile(r"acme|10\.77\.|fd77", re.IGNORECASE)
PATHS = [
    "/mnt/acme/scans/0.npy",
    "acme/0.npy",
    "../acme/scans/0.npy",
    "~/acme/0.npy",
    "/mnt/acme corp/acme's (old) acme/0.npy",
    "acme corp. acme scans/0.npy",
    "C:\\Users\\acme corp\\0.npy",
    "\\\\acme\\acme\\0.npy",
    "s3://acme/acme/0.npy",
    "https://ann@acme.com:8443/acme/0.npy?key=acme",
    "tcp://10.77.0.5:40123",
]
# No file has these as its name.
OTHERS = [
    "/mnt/acme",
    "acme/acme/",
    "acme%2Facme",
    "10.77.0.5",
    "[fd77:1::5]:8786",
    "acme:8786",
    "acme@acme",
    "db.acme.com",
    "gpu-7.acme.xyz",
]
TEXTS = [
    (frame, column, facts)
    for frame, spec in FRAMES.items()
    for column, facts in spec.facts.items()
    if facts.is_text
]


def decoded(page):
    """All that a report says: its markup, its packed trace and its picture."""
    page = page.partition("<script>")[0]
    packet = base64.b64decode("".join(re.findall(r"<i>([^<]*)</i>", page)))
    picture = base64.b64decode(re.search(r'svg\+xml;base64,([^"]*)', page)[1])
    markup = re.sub(r'<i>[^<]*</i>|base64,[^"]*', "", page)
    return html.unescape(markup) + (inflated(packet) + picture).decode(errors="replace")


def leaks(text):
    return [text[max(0, at.start() - 40) : at.end() + 20] for at in MARKER.finditer(text)]


def shared(tables):
    return decoded(render_report(Analysis(tables), source=False))


def info_with(text):
    """Each field that can hold text, by its type."""
    choices = (text, [text], {text: text}, [{"name": text, text: [text]}])
    fields = {}
    for field in msgspec.structs.fields(TraceInfo):
        for choice in choices:
            try:
                fields[field.name] = msgspec.convert(choice, field.type)
            except msgspec.ValidationError:
                continue
    return fields


def test_every_text_column_says_what_it_holds():
    assert [(frame, column) for frame, column, facts in TEXTS if facts.role is None] == []


def test_one_that_does_not_is_left_blank(monkeypatch):
    monkeypatch.setitem(FRAMES, "new", FrameSpec(bounded=False).of(remark=TEXT))
    scrubbed = without_folders(Tables({"new": [dict(remark="acme")]}))
    assert scrubbed.stored("new").to_pylist() == [dict(remark=None)]


@pytest.mark.parametrize("wording", ["{}", "load {} again", "f({!r})", 'x["{}"]'])
@pytest.mark.parametrize("secret", PATHS + OTHERS)
def test_no_column_and_no_field_of_the_info_lets_a_marker_through(secret, wording):
    text, frames = wording.format(secret), {}
    for frame, column, facts in TEXTS:
        is_file = facts.role == "path"
        value = (secret if secret in PATHS else f"{secret}/a.py") if is_file else text
        frames.setdefault(frame, [{}])[0][column] = value
    frames["lines"][0]["id"] = 1
    # Another text, as a host's own name is replaced wherever it is written.
    frames["processes"][0]["host"] = "acmebox"
    fields = info_with(text)
    assert fields.keys() >= {"title", "notes", "lacks", "devices", "versions"}
    scrubbed = without_source(without_folders(Tables(frames, TraceInfo(**fields))))
    said = {name: table.to_pylist() for name, table in scrubbed.filled.items()}
    assert leaks(f"{said} {scrubbed.info}") == []


@pytest.mark.parametrize(
    "name", ["demo", "checks_race", "fault_suspects", "memory_verdict", "time_thread_pool", None]
)
def test_nor_does_a_report_with_its_findings(name):
    if name is None:
        tables = samples.solver()
    else:
        trace = cudaviz.demo() if name == "demo" else cudaviz.load(DATA / "gpu" / f"{name}.cudaviz")
        tables = trace._tables
    kinds, frames = sorted(cudaviz.Trace(tables).findings()["kind"]), dict(tables.filled)
    for number, (frame, column, facts) in enumerate(TEXTS):
        # cudaviz's own words stay, so that the rules have something to say.
        if frame in frames and (facts.role != "identifier" or "kernel" in column):
            secret = PATHS[number % len(PATHS)]
            wording = "acme corp/{}" if facts.role == "path" else "{} " + secret
            values = [text and wording.format(text) for text in frames[frame][column].to_pylist()]
            frames[frame] = with_columns(frames[frame], **{column: values})
    planted = Tables(frames, tables.info.replace(title=PATHS[0], notes=tuple(PATHS + OTHERS)))
    assert leaks(decoded(render_report(Analysis(planted))))
    assert leaks(shared(planted)) == []
    assert sorted(cudaviz.Trace(without_folders(planted)).findings()["kind"]) == kinds


def test_the_report_keeps_what_the_manual_says_that_it_does():
    report = shared(samples.solver())
    for kept in ("solve.py", "smooth", "epoch", "loader", "upload", "index[i] < n", "del model["):
        assert kept in report


def test_hosts_and_workers_lose_their_names_wherever_they_are_written():
    parts = [
        Tables(
            {
                "processes": [dict(id=0, name=name, host="acme7.example")],
                "ranges": [dict(id=1, name="step on acme7", start_ns=1, end_ns=2)],
            },
            TraceInfo(title="acme7_41.1700000000.pt.trace.json", notes=(f"Note {number}.",)),
        )
        for number, name in enumerate(["worker acmebox", "worker tcp://10.77.0.5:1", None])
    ]
    merged = cudaviz.merge(map(cudaviz.Trace, parts))._tables
    scrubbed = without_folders(merged)
    assert scrubbed["processes"]["name"].tolist() == ["worker 0", "worker 1", "process 0"]
    assert scrubbed.info.notes == ("worker 0: Note 0.", "worker 1: Note 1.", "process 0: Note 2.")
    assert set(scrubbed["ranges"]["name"]) == {"step on host"}
    assert leaks(shared(merged) + shared(parts[2])) == []


def test_a_script_and_its_diff(folder, capsys):
    script = folder / "acme corp" / "job.py"
    script.parent.mkdir()
    script.write_text(
        "import sys, threading, numpy, cudaviz\n"
        "def load(path):\n"
        "    with cudaviz.range(f'load {path}'):\n"
        "        acme = numpy.ones(int(sys.argv[2]) << 20)\n"
        "threading.Thread(target=load, args=[sys.argv[1]], name=sys.argv[1]).start()\n"
    )
    for size in (1, 8):
        command("run", "-o", f"{size}.cudaviz", "acme corp/job.py", "/acme corp/0.npy", size)
    for flags in ([], ["--no-source"]):
        assert main(["report", "1.cudaviz", *flags]) == 0
        assert main(["diff", "1.cudaviz", "8.cudaviz", "-o", "diff.html", *flags]) == 0
        assert main(["diff", "1.cudaviz", "8.cudaviz", "--json", *flags]) == 0
        report, diff = decoded((folder / "1.html").read_text()), (folder / "diff.html").read_text()
        for said in (report, diff, capsys.readouterr().out):
            assert bool(leaks(said)) != bool(flags) and "job.py" in said
    assert "load … 0.npy" in report


def test_a_notebook(folder):
    with fresh_shell() as shell:
        run(shell, "import numpy as np", "%load_ext cudaviz")
        cell = f"cache = {{key: np.ones(1 << 18) for key in {[*PATHS, *OTHERS, 'acme']!r}}}"
        shell.run_cell(cell, store_history=True, cell_id="vscode-notebook-cell:/acme/a.ipynb#W0s")
        run(shell, "%cudaviz report whole.html", "%cudaviz report shared.html --no-source")
    assert leaks(decoded((folder / "whole.html").read_text()))
    report = decoded((folder / "shared.html").read_text())
    assert leaks(report) == [] and 'del cache[\\"…\\"]' in report and "In[3]" in report


def test_a_profile_of_pytorch(folder):
    def event(category, name, **args):
        return dict(ph="X", cat=category, name=name, pid=1, tid=1, ts=10, dur=5, args=args)

    events = [
        dict(ph="M", name="process_name", pid=1, tid=0, args=dict(name="python acme.yaml")),
        dict(ph="M", name="thread_name", pid=1, tid=1, args=dict(name="reader acme/scans")),
        event("python_function", "acme corp\\train.py(3): step"),
        event("python_function", "<built-in method read of /acme/x>"),
        event("user_annotation", "batch from acme7"),
        event("cuda_runtime", "cudaLaunchKernel", correlation=1),
        event("kernel", "k<(lambda at /acme/k.cu:1:2)>", correlation=1, device=0, stream=7),
    ]
    path = folder / "acme9_41.1700000000.pt.trace.json"
    path.write_bytes(msgspec.json.encode(dict(host_name="acme7", traceEvents=events)))
    report = shared(cudaviz.load(path)._tables)
    assert leaks(report) == [] and "train.py" in report and "k.cu" in report


@pytest.mark.slow
def test_a_cluster_whose_workers_are_named_by_their_addresses():
    import numpy as np
    from distributed import Client, LocalCluster

    options = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", protocol="tcp")
    with (
        LocalCluster(n_workers=0, env={"CUDA_VISIBLE_DEVICES": ""}, **options) as cluster,
        Client(cluster) as client,
    ):
        # As `dask worker` starts one: with no name.
        spec = cluster.new_spec
        cluster.worker_spec[0] = spec | dict(options=spec["options"] | dict(name=None))
        cluster.scale(1)
        client.wait_for_workers(1)
        with cudaviz.dask.record(client) as recording:
            client.submit(np.ones, 1 << 18, key=("read", "acme corp/0.npy")).result()
    tables = recording.trace._tables
    assert "tcp://127.0.0.1" in decoded(render_report(Analysis(tables)))
    report = shared(tables)
    assert leaks(report) == [] and "127.0.0.1" not in report and "worker 0" in report
    assert tables["processes"]["host"].tolist() == [os.uname().nodename]
    assert not re.search('"host": ?"', report)
