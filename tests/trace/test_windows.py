"""Spans of a trace, and the arguments that choose a part of one."""

import math

import pandas as pd
import pytest
from support.diagnoses import MiB
from support.sketch import Sketch

import cudaviz
from cudaviz.trace.info import Dropped


def trace(**info):
    """1 MiB is live at the start, and 2 MiB more from 150 to 160."""
    sketch = Sketch(start_ns=100, unit=MiB).older(0, 1).alloc(1, 8, 2, at=50).free(1, 8, 2, at=60)
    return sketch.trace(end_ns=200, **info)


def partly_dropped():
    return trace(dropped=Dropped(events=9, until_ns=140, launches=5, peak_used_bytes=7 * MiB))


@pytest.mark.parametrize(
    "span", [(None, None), (pd.NA, math.nan), (0, math.inf), (-(2**70), 2**63), (100.0, 200.0)]
)
@pytest.mark.parametrize("whole", [trace(), partly_dropped()], ids=["kept", "dropped"])
def test_a_span_around_everything_is_the_whole_trace(tmp_path, whole, span):
    whole.between(*span).save(tmp_path / "part")
    assert cudaviz.load(tmp_path / "part").summary() == whole.summary()


def test_an_open_side():
    assert list(trace().between(155, None).memory_timeline()["used_bytes"]) == [3 * MiB, MiB]
    assert list(trace().between(None, 155).memory_timeline()["time_ns"]) == [100, 150]


def test_a_span_outside_the_trace_says_so():
    assert "which starts at 100 ns and ends at 200 ns" in trace().between(0, 5).summary()["notes"]


def test_a_span_that_reaches_into_dropped_events_starts_after_them():
    part = partly_dropped().between(120, 200)
    assert part.memory_timeline()["time_ns"][0] == 140
    assert "dropped" in part.summary()["notes"]
    with pytest.raises(cudaviz.ArgumentError, match="were dropped"):
        part.live_blocks(130)


def test_a_span_of_dropped_events_has_no_figures():
    part = partly_dropped().between(110, 130)
    assert (part.summary()["peak_used_bytes"], part.summary()["launches"]) == (None, None)
    assert part.live_blocks().empty


def test_the_timeline_is_in_order_where_a_dropped_kernel_outlasted_kept_rows():
    timeline = trace(dropped=Dropped(events=1, until_ns=155)).memory_timeline()
    assert list(timeline["time_ns"]) == [150, 150, 160]


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda t: t.between("noon", 200), "start_ns is 'noon'"),
        (lambda t: t.between(100, [200]), "Give nanoseconds"),
        (lambda t: t.between(200, 100), "Swap them"),
        (lambda t: t.live_blocks(math.nan), "at_ns is nan"),
        (lambda t: t.memory_timeline(device="cuda:0"), "a GPU's number"),
        (lambda t: t.memory_timeline(pool="cuda"), "no pool 'cuda'. Choose one of 'cupy'"),
        (lambda t: t.stack(t.allocator["stack_id"]), "one stack id"),
        (cudaviz.merge, "a list of traces"),
    ],
)
def test_an_argument_that_cannot_be_used_is_named(ask, words):
    with pytest.raises(cudaviz.ArgumentError, match=words):
        ask(trace())
