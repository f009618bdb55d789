"""Programs with child processes, as tests/gpu/test_children.py recorded them."""

from support.paths import DATA

import cudaviz
from cudaviz.analysis.fork_verdict import verdict
from cudaviz.trace.columns import with_columns

MiB = 2**20


def recorded(name):
    return cudaviz.load(DATA / f"gpu/children_{name}.cudaviz")


def test_children_that_ran_in_turn_do_not_add_up():
    trace = recorded("cupy")
    summary = trace.summary()
    assert (summary["peak_used_bytes"], summary["peak_reserved_bytes"]) == (40 * MiB, 42 * MiB)
    assert sorted(trace.launches.groupby("process").size()) == [1, 1, 1, 1, 2]
    assert trace.launches["generation"].is_unique and trace.launches["stream"].nunique() == 5
    assert trace.findings().empty


def test_forks_after_cuda_that_leave_the_gpu_alone_are_healthy():
    trace = recorded("data_loader")
    assert trace.processes["name"].str.startswith("DataLoader worker").sum() == 16
    assert trace.failed_forks.empty and "forked_cuda" not in set(trace.findings()["kind"])


def test_a_fork_after_cuda_names_three_lines():
    trace = recorded("fork_after_cuda")
    (found,) = trace.findings().itertuples()
    assert (found.kind, found.severity, found.line) == ("forked_cuda", "error", 18)
    assert f'"cudaErrorInitializationError" at {found.file} line 6.' in found.message
    assert found.message.endswith(f"CUDA was first used at {found.file} line 16.")
    assert 'get_context("spawn")' in found.fix
    assert verdict(trace._tables, lambda _: True) == f"cudaviz: {found.message}\n{found.fix}"
    merged = cudaviz.merge([recorded("cupy"), trace]).findings()
    assert list(merged["message"]) == [found.message]


def test_a_first_use_that_was_not_recorded_is_not_guessed():
    tables = recorded("fork_after_cuda")._tables.tables

    def message(**columns):
        rows = with_columns(tables.stored("failed_forks"), **columns)
        return verdict(tables.replace(failed_forks=rows), lambda _: True)

    assert "before the recording began. Its first recorded use is at" in message(older=[True])
    assert "before the recording began.\n" in message(older=[True], first_stack_id=[None])
    assert "The line that first used it is unknown." in message(first_stack_id=[None])
