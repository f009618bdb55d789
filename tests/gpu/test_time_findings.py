"""Each way of losing time gets its diagnosis, and its corrected form gets no warning."""

import inspect
import traceback
from functools import partial

import pytest
from gpu import cases, healthy_programs, time_cases
from gpu.cases import MiB

import cudaviz

MS = 10**6


def line_of(case, tag="cause"):
    lines, first = inspect.getsourcelines(case)
    (offset,) = [i for i, text in enumerate(lines) if text.endswith(f"# <- {tag}\n")]
    return first + offset


def run(keep, name, program):
    with cudaviz.record() as recording:
        program()
    found = keep(recording.trace, f"time_{name}").findings()
    print(name, found.drop(columns=["file", "fix", "start_ns", "end_ns"]).to_string(), sep="\n")
    return found


def warnings_in(found):
    return found[found.severity != "info"]


def the_warning(found, kind, case):
    (row,) = warnings_in(found).itertuples()
    assert (row.kind, row.file, row.line) == (kind, inspect.getsourcefile(case), line_of(case))
    return row


def test_boolean_mask(keep):
    found = run(keep, "boolean_mask", cases.boolean_mask)
    row = the_warning(found, "hidden_sync", cases.boolean_mask)
    assert (row.occurrences, row.bytes) == (4, 16)
    assert row.duration_ns > 70 * MS
    assert "where" in row.fix


def test_pageable_copy(keep):
    found = run(keep, "pageable_copy", cases.pageable_copy)
    row = the_warning(found, "pageable_copy", cases.pageable_copy)
    assert (row.occurrences, row.bytes) == (4, 64 * MiB)
    assert row.duration_ns > 70 * MS


# On a busy machine a thread can start after the others' kernels have ended, and never queue.
@pytest.mark.exclusive
def test_threads_share_a_stream(keep):
    found = run(keep, "threads_share_a_stream", cases.threads_share_a_stream)
    row = the_warning(found, "shared_stream", cases.threads_share_a_stream)
    assert row.occurrences == 4
    assert "4 threads" in row.message


def test_first_call_compiles(keep):
    found = run(keep, "first_call_compiles", cases.first_call_compiles)
    row = the_warning(found, "compile_time", cases.first_call_compiles)
    assert row.occurrences == 1
    assert "shifted" in row.message


def test_a_source_that_changes_at_each_step(keep):
    found = run(keep, "recompiles", time_cases.recompiles)
    assert the_warning(found, "compile_time", time_cases.recompiles).occurrences == 4


def test_a_final_get_is_explained_without_a_warning(keep):
    found = run(keep, "final_get", time_cases.final_get)
    (row,) = found[found.kind == "waiting_for_kernel"].itertuples()
    assert (row.severity, row.line) == ("info", line_of(time_cases.final_get))
    assert f"line {line_of(time_cases.final_get, 'seen')}" in row.message
    assert warnings_in(found).empty


@pytest.mark.parametrize("name", ["scalar_read", "branch", "inside_a_library", "formatted"])
def test_other_hidden_syncs(keep, name):
    read = getattr(time_cases, name)
    the_warning(run(keep, name, partial(time_cases.in_turn, read)), "hidden_sync", read)


def test_default_stream_barrier(keep):
    case = time_cases.default_stream_barrier
    row = the_warning(run(keep, "default_stream_barrier", case), "default_stream_barrier", case)
    assert row.duration_ns > 50 * MS


HEALTHY = {
    "where_instead": partial(time_cases.in_turn, time_cases.where_instead),
    "pinned_copy": partial(cases.pageable_copy, pinned=True),
    "own_streams": time_cases.threads_with_own_streams,
    "compiled_ahead": time_cases.compiled_ahead,
    "constant_as_argument": partial(time_cases.recompiles, as_argument=True),
    "non_blocking_streams": partial(time_cases.default_stream_barrier, non_blocking=True),
    "batched": time_cases.batched,
    "masks_after_all_launches": time_cases.masks_after_all_launches,
    "ordered_streams": partial(cases.cross_stream_race, wait=True),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_programs_get_no_warning_on_a_cold_cache(keep, name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    assert warnings_in(run(keep, name, HEALTHY[name])).empty


# These depend on when the GPU is idle. They share a process to pay for its start once.
ALONE = {
    "many_tiny_kernels": (cases.many_tiny_kernels, "launch_bound", 6000),
    "fused": (time_cases.fused, None, None),
    "convergence_check": (time_cases.convergence_check, "hidden_sync", 1500),
    "saturated_loop": (time_cases.saturated_loop, None, None),
    "uploads": (time_cases.uploads, "pageable_copy", 10),
    "pinned_uploads": (partial(time_cases.uploads, pinned=True), None, None),
    "waiting_for_kernel": (time_cases.waiting_for_kernel, "waiting_for_kernel", 5),
    "pipelined": (partial(time_cases.waiting_for_kernel, pipelined=True), None, None),
    "fork_and_join": (time_cases.fork_and_join, None, None),
    "graph_replay": (time_cases.graph_replay, None, None),
    "rare_convergence_check": (partial(time_cases.convergence_check, every=100), None, None),
    "scalar_after_each_kernel": (time_cases.scalar_after_each_kernel, "hidden_sync", 8),
    "element_by_element": (time_cases.element_by_element, "hidden_sync", 2000),
    "downloads": (time_cases.downloads, "pageable_copy", 8),
    "tiny_stencil": (time_cases.tiny_stencil, "launch_bound", 5000),
    "thread_pool": (time_cases.thread_pool, "shared_stream", None),
}


def check_all(keep, programs):
    failures = []
    for name, (case, kind, occurrences) in programs.items():
        try:
            found = run(keep, name, case)
            if kind is None:
                assert warnings_in(found).empty
            else:
                row = the_warning(found, kind, case)
                assert occurrences is None or row.occurrences == occurrences
        except Exception:
            failures.append(f"{name}: {traceback.format_exc()}")
    assert not failures, "\n".join(failures)


@pytest.mark.exclusive
def test_cases_that_need_the_card_alone(keep):
    check_all(keep, ALONE)


@pytest.mark.slow
@pytest.mark.exclusive
def test_ordinary_programs_get_no_warning_on_their_first_run_or_later(keep):
    programs = {
        f"{name}_{turn}": (program, None, None)
        for name, program in inspect.getmembers(healthy_programs, inspect.isfunction)
        if program.__module__ == healthy_programs.__name__
        for turn in ("first", "again")
    }
    assert len(programs) > 10
    check_all(keep, programs)


@pytest.mark.exclusive
def test_tables_show_whether_streams_overlap(keep):
    traces = {}
    for pinned in (False, True):
        with cudaviz.record() as recording:
            cases.pageable_copy(pinned)
        traces[pinned] = keep(recording.trace, f"time_overlap_{pinned}")
        print(traces[pinned].by_stream().to_string(), traces[pinned].by_line().to_string())
    assert traces[False].by_device().overlapped_ns.sum() < 5 * MS
    assert traces[True].by_device().overlapped_ns.sum() > 15 * MS
    assert (traces[True].by_stream().overlapped_ns > 15 * MS).sum() == 4
    spin = traces[False].by_kernel().iloc[0]
    assert (spin.kernel, spin.launches) == ("spin", 5)
    assert 79 * MS < spin.gpu_ns < 83 * MS
    copy = traces[False].by_line().set_index("line").loc[line_of(cases.pageable_copy)]
    assert (copy.copies, copy.copy_bytes) == (4, 64 * MiB)
    assert copy.host_wait_ns > 75 * MS
