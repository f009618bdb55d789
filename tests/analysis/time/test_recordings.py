"""The rules on what a real GPU recorded of the programs in tests/gpu."""

import pytest
from support.paths import DATA

import cudaviz

RECORDINGS = DATA / "gpu"
MS, MiB = 10**6, 2**20

# The kind, its occurrences, and a word of its fix.
WARNINGS = {
    "boolean_mask": ("hidden_sync", 4, "boolean mask"),
    "scalar_read": ("hidden_sync", 8, "fetch them together"),
    "branch": ("hidden_sync", 8, "every so many steps"),
    "inside_a_library": ("hidden_sync", 8, "`unique`"),
    "convergence_check": ("hidden_sync", 1500, "every so many steps"),
    "scalar_after_each_kernel": ("hidden_sync", 8, "fetch them together"),
    "uploads": ("pageable_copy", 10, ".set(host)"),
    "downloads": ("pageable_copy", 8, "blocking=False"),
    "waiting_for_kernel": ("waiting_for_kernel", 5, "next step"),
    "thread_pool": ("shared_stream", 32, "its own stream"),
    "many_tiny_kernels": ("launch_bound", 6000, "cp.fuse"),
    "pageable_copy": ("pageable_copy", 4, "empty_pinned"),
    "default_stream_barrier": ("default_stream_barrier", 4, "non_blocking=True"),
    "threads_share_a_stream": ("shared_stream", 4, "its own stream"),
    "first_call_compiles": ("compile_time", 1, "before timing"),
    "recompiles": ("compile_time", 4, "as an argument"),
}
HEALTHY = sorted({path.stem[5:] for path in RECORDINGS.glob("time_*.cudaviz")} - WARNINGS.keys())


def recording(name):
    return cudaviz.load(RECORDINGS / f"time_{name}.cudaviz")


def source_of(trace, finding):
    return trace.by_line().set_index(["file", "line"]).source[finding.file, finding.line]


@pytest.mark.parametrize("name", WARNINGS)
def test_the_one_warning_is_at_the_line_that_causes_the_cost(name):
    trace, (kind, occurrences, advice) = recording(name), WARNINGS[name]
    (found,) = trace.findings().query("severity != 'info'").itertuples()
    assert (found.kind, found.occurrences) == (kind, occurrences)
    assert source_of(trace, found).endswith("# <- cause")
    assert advice in found.fix
    assert found.duration_ns > 10 * MS
    assert found.line in set(trace.between(found.start_ns, found.end_ns).by_line().line.dropna())


@pytest.mark.parametrize("name", HEALTHY)
def test_corrected_forms_and_ordinary_programs_get_no_warning(name):
    trace = recording(name)
    assert len(trace.launches)
    assert set(trace.findings().severity) <= {"info"}


def test_a_final_get_is_explained_at_the_kernels_line():
    trace = recording("final_get")
    (found,) = trace.findings().query("kind == 'waiting_for_kernel'").itertuples()
    assert source_of(trace, found).endswith("# <- cause")
    assert found.duration_ns == pytest.approx(60 * MS, rel=0.02)


def test_the_tables_show_that_pinning_lets_streams_overlap():
    before, after = recording("pageable_copy"), recording("pinned_copy")
    assert before.by_device().overlapped_ns.sum() < MS
    assert (after.by_stream().overlapped_ns > 15 * MS).sum() == 4
    line = before.by_line().sort_values("host_wait_ns").iloc[-1]
    assert (line.copies, line.waits, line.copy_bytes) == (4, 4, 64 * MiB)
    assert line.host_wait_ns > 80 * MS
