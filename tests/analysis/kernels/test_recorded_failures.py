"""The findings and verdicts of failures that tests/gpu recorded on real GPUs."""

import pytest
from support.paths import DATA

import cudaviz
from cudaviz.analysis.kernels.fault_verdict import verdict
from cudaviz.trace.stacks import source_lines


def recorded(name):
    return cudaviz.load(DATA / f"gpu/{name}.cudaviz")


def problems(trace):
    return list(trace.findings().query("severity != 'info'").itertuples())


@pytest.mark.parametrize(
    ("name", "kind", "launch", "words"),
    [
        ("assertion_device_assert", "assertion", "check", "block (0, 0, 0), thread (37, 0, 0)"),
        ("fault_illegal_address", "fatal_fault", "poke(", "Kernel poke"),
        ("checks_python_scalars", "bad_argument", "fill(", "argument 1 (`value`)"),
        ("checks_overrun", "out_of_bounds", "fill(", "at least 1,120 bytes past the end"),
        ("checks_race", "stream_race", "copy(", "No event or wait orders the two"),
        ("checks_softmax", "nan", "weights", "made 533,797"),
    ],
)
def test_the_finding_is_on_the_launching_line(name, kind, launch, words):
    trace = recorded(name)
    assert {finding.kind for finding in problems(trace)} == {kind}
    for finding in problems(trace):
        assert words in finding.message
        assert launch in source_lines(trace._tables)[finding.file, finding.line]


def test_each_site_is_a_finding_with_its_exact_count():
    one, million, five = (finding.message for finding in problems(recorded("assertion_sites")))
    assert "in positive (kernel two_sites)" in one and "in 1 thread." in one
    assert "in 1,048,575 threads" in million and "in 5 threads" in five


@pytest.mark.parametrize(
    ("name", "is_dead"),
    [
        ("assertion_sites", False),
        ("assertion_trapped", True),
        ("assertion_then_fault", True),
        ("fault_illegal_address", True),
    ],
)
def test_a_restart_is_asked_for_only_with_a_dead_context(name, is_dead):
    assert {"restart" in finding.fix for finding in problems(recorded(name))} == {is_dead}


def test_suspects_on_two_streams_blame_no_line():
    trace = recorded("fault_suspects")
    assert trace.findings().line.isna().tolist() == [True]
    text = verdict(trace._tables)
    assert "One of 2 suspects" in text and "suspect: spin" in text and "suspect: poke" in text
    assert "--checks" not in text


def test_a_run_of_cupys_kernels_points_to_the_checks():
    text = verdict(recorded("fault_in_cupy")._tables)
    assert "(15 launches)" in text and "suspect: cupy_negative" in text and "--checks" in text
    assert "%" not in text
