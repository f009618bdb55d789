"""Each memory problem gets its diagnosis, and what only looks like one gets no warning."""

import cupy as cp
import pytest
from gpu import cases, memory_cases
from gpu.cases import GiB, MiB
from gpu.memory_cases import block, free_bytes
from support.diagnoses import DIAGNOSES, HEALTHY, WHOLE_CARD, check_diagnosis, memory_warnings
from support.shells import fresh_shell, run, run_failing

import cudaviz

ALONE = [pytest.param(name, marks=pytest.mark.exclusive) for name in WHOLE_CARD]


def record(keep, name):
    program = getattr(cases, name, None) or getattr(memory_cases, name)
    with cudaviz.record() as recording:
        alive = program()
    del alive
    trace = keep(recording.trace, f"memory_{name}")
    print(trace.ooms.T.to_string())
    return trace


@pytest.mark.parametrize("name", [*DIAGNOSES, *ALONE])
def test_diagnosis(keep, name):
    trace = record(keep, name)
    check_diagnosis(trace, expected := (DIAGNOSES | WHOLE_CARD)[name])
    # CuPy tries the driver three times for each.
    failures = expected.occurrences if expected.kind.startswith("oom_") else 0
    assert len(trace.ooms) == (trace.allocator["action"] == "oom").sum() == failures


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(keep, name):
    assert memory_warnings(record(keep, name)) == []


@pytest.mark.exclusive
def test_another_allocator_that_is_older_than_the_recording(keep):
    foreign = [memory_cases.DriverBuffer(256 * MiB) for _ in range(8)]
    with cudaviz.record() as recording, pytest.raises(MemoryError):
        block(free_bytes() + GiB)
    (row,) = memory_warnings(keep(recording.trace, "memory_older_allocator"))
    assert row.kind == "oom_outside_pool"
    assert f"{len(foreign) // 4} GiB outside" in row.message


def test_fragmentation_that_is_older_than_the_recording(keep):
    result, _ = cases.fragmentation()
    with cudaviz.record() as recording, pytest.raises(MemoryError):
        block(768 * MiB)
    (row,) = memory_warnings(keep(recording.trace, "memory_older_fragmentation"))
    assert row.kind == "oom_fragmentation"
    assert "640 MiB" in row.message
    assert recording.trace.summary()["final_used_bytes"] == result.nbytes


def test_cached_blocks_reach_the_driver_once(keep):
    trace = record(keep, "cached_blocks")
    events = trace.allocator.query("pool == 'cupy'")
    at_line = events[events["line"] == cases.line_of(cases.cached_blocks, "alloc")]
    assert list(at_line["action"]) == ["segment_alloc", "alloc", "alloc", "alloc"]
    summary = trace.summary()
    assert (summary["final_used_bytes"], summary["final_reserved_bytes"]) == (0, 512 * MiB)


@pytest.mark.parametrize(
    ("name", "cell", "kinds"),
    [
        ("appended", "kept.append(cp.ones(2**22) + 1)", ["leak"]),
        ("shown", "grid = cp.ones(2**22) + 1\ngrid", ["leak"]),
        ("rebound", "grid = cp.ones(2**22) + 1", []),
    ],
)
def test_reruns_of_a_cell(keep, name, cell, kinds):
    with fresh_shell() as shell:
        run(shell, "%load_ext cudaviz", "import cupy as cp; kept = []", *[cell] * 4)
        trace = keep(shell.run_line_magic("cudaviz", "trace"), f"memory_rerun_{name}")
    found = [(row.kind, row.line, row.bytes) for row in memory_warnings(trace)]
    assert found == [(kind, 1, 128 * MiB) for kind in kinds]


def test_the_verdict_appears_under_the_traceback(keep, capfd):
    cp.get_default_memory_pool().set_limit(size=512 * MiB)
    with fresh_shell() as shell:
        run(shell, "%load_ext cudaviz", "import cupy as cp")
        run(shell, "tables = {'big': cp.zeros(300 * 2**20, 'u1')}", "cp.zeros(2**27, 'u1')")
        run_failing(shell, "more = cp.zeros(200 * 2**20, 'u1')")
        keep(shell.run_line_magic("cudaviz", "trace"), "memory_verdict")
    output = "".join(capfd.readouterr())
    verdict = output[output.index("OutOfMemoryError") :]
    expected = ("200 MiB was refused at In[5] line 1", "512 MiB", 'tables["big"]', "Out[4]")
    expected += ("It was for (209715200,) uint8.", "(from In[3] line 1), (314572800,) uint8")
    assert [words for words in expected if words not in verdict] == [], output
    assert "%cudaviz release would free 128 MiB" in verdict, output
