import numpy as np
import plotly.graph_objects as go
import pytest
from support.paths import PYTORCH
from support.sketch import EPOCH, MS, US, MiB

import cudaviz
from cudaviz._trace import Trace
from cudaviz.trace.info import Dropped, TraceInfo
from cudaviz.trace.tables import Tables

VIEWS = ("memory", "streams", "assertions")


def series(figure, name):
    return next(each for each in figure.data if each.name == name)


def notes(figure):
    return " ".join(note.text.replace("<br>", " ") for note in figure.layout.annotations)


def churn(pairs, sizes):
    """Blocks of `sizes`, each freed a microsecond after it was made."""
    return dict(
        time_ns=EPOCH + US * np.arange(2 * pairs),
        action=["alloc", "free_completed"] * pairs,
        bytes=np.repeat(sizes, 2),
        pool=["cupy"] * 2 * pairs,
    )


def launches(count, streams=1, **columns):
    starts = EPOCH + 10 * US * np.arange(count)
    return (
        dict(
            generation=np.arange(count) + 1,
            kernel=["step"] * count,
            start_ns=starts,
            end_ns=starts + 2 * US,
            stream=np.arange(count) % streams,
        )
        | columns
    )


def test_a_short_trace_is_drawn_exactly_and_names_its_lines():
    rows = [
        dict(time_ns=EPOCH + at * MS, action=action, bytes=size * MiB, pool="cupy", line=at)
        | dict(file="/app/solve.py")
        for at, action, size in ((1, "segment_alloc", 8), (2, "alloc", 3), (5, "free_completed", 3))
    ]
    info = TraceInfo(start_ns=EPOCH, end_ns=EPOCH + 10 * MS)
    figure = Trace(Tables({"allocator": rows}, info)).figure("memory")

    assert type(figure) is go.Figure
    used = series(figure, "used")
    assert list(zip(used.x, used.y, strict=True)) == [(0, 0), (2, 3 * MiB), (5, 0), (10, 0)]
    assert used.hovertext[1] == "3 MiB used<br>solve.py line 2"
    assert max(series(figure, "reserved").y) == 8 * MiB
    assert figure.layout.xaxis.title.text == "time (ms)"
    assert not figure.layout.annotations


def test_a_spike_and_a_dip_of_a_microsecond_survive_the_reduction():
    sizes = np.full(200_000, MiB)
    sizes[123_456], sizes[54_321] = 900 * MiB, -60 * MiB
    baseline = [dict(level="block", bytes=64 * MiB, pool="cupy")]
    figure = Trace(Tables({"allocator": churn(len(sizes), sizes), "baseline": baseline})).figure()

    used = series(figure, "used")
    assert (min(used.y), max(used.y), used.y[-1]) == (4 * MiB, 964 * MiB, 64 * MiB)
    assert used.x[np.argmax(used.y)] == pytest.approx(2 * 123_456 / 1000)
    assert len(used.y) <= 3002
    assert "Reduced" in notes(figure)


def test_one_brief_kernel_and_one_failed_launch_show_among_many():
    rows = launches(200_000)
    rows["stream"][70_000] = 7
    rows["end_ns"][70_000] = rows["start_ns"][70_000] + US
    rows["end_ns"][150_000] += 7 * US
    rows["kernel"][150_000] = "slowest"
    failure = dict(
        caller=90_001, assertion_msg="i < n", failed_threads=1, time_ns=EPOCH + 1900 * MS
    )
    figure = Trace(Tables({"launches": rows, "assertions": [failure]})).figure("streams")

    bars = series(figure, "kernels")
    assert figure.layout.yaxis.ticktext == ("stream 0", "stream 7")
    (lone,) = np.flatnonzero(bars.y == 1)
    assert (bars.base[lone], bars.x[lone]) == pytest.approx((700, 0.001))
    assert bars.marker.line.width >= 1
    assert sum("The longest:<br>slowest<br>9 µs" in text for text in bars.hovertext) == 1
    assert max(bars.marker.opacity[:lone]) < 0.6
    marks = series(figure, "failures")
    assert (list(marks.x), list(marks.y)) == ([900], [0])


def test_a_failed_stream_keeps_its_own_lane_among_hundreds():
    rows = launches(3000, streams=300)
    fault = dict(generation=300, error="illegal address", certain=False)
    figure = Trace(Tables({"launches": rows, "faults": [fault]})).figure("streams")

    labels = figure.layout.yaxis.ticktext
    assert (len(labels), labels[-1]) == (32, "269 more streams")
    marks = series(figure, "failures")
    assert labels[marks.y[0]] == "stream 299"
    assert marks.hovertext == ("illegal address<br>suspect: step",)
    assert len(series(figure, "kernels").x) == 3000


def test_a_rare_site_shows_beside_one_that_fails_all_the_time():
    common = dict(function_name="step", line_number=3, assertion_msg="x > 0", failed_threads=9)
    rows = [dict(common, caller=caller) for caller in range(1, 5001)]
    rows[1234]["failed_threads"] = 10**6
    rows.append(dict(common, line_number=8, assertion_msg="rare", caller=2500))
    figure = Trace(Tables({"launches": launches(5000), "assertions": rows})).figure("assertions")

    (marks,) = figure.data
    assert figure.layout.yaxis.ticktext == ("step:3 x &gt; 0", "step:8 rare")
    assert list(marks.y).count(1) == 1
    assert len(marks.y) <= 1001
    assert "1,000,000 threads" in marks.hovertext[np.argmax(marks.marker.size)]


@pytest.mark.parametrize("view", VIEWS)
def test_size_does_not_grow_with_the_trace(view):
    def size(count):
        failures = [dict(caller=each + 1, line_number=each % 90) for each in range(0, count, 10)]
        frames = dict(
            allocator=churn(count, np.arange(count) % 977 + 1),
            launches=launches(count, streams=200, kernel=["k" * 900] * count),
            assertions=failures,
        )
        return len(Trace(Tables(frames)).figure(view).to_json())

    small, large = size(50_000), size(200_000)
    assert large < 1.2 * small
    assert large < 1_500_000


@pytest.mark.parametrize("view", VIEWS)
def test_users_text_is_escaped(view):
    text = "<a href=x>$k<b>$"
    origin = dict(file=f"{text}.py", line=1)
    frames = dict(
        allocator=[dict(time_ns=EPOCH, action="alloc", bytes=1, pool="cupy", **origin)],
        launches=launches(1, kernel=[text]),
        streams=[dict(id=0, name=text)],
        assertions=[dict(caller=1, assertion_msg=text, function_name=text, **origin)],
    )
    drawn = str(Trace(Tables(frames, TraceInfo(notes=(text,)))).figure(view).to_dict())
    assert drawn.count("&lt;a href=x&gt;&#36;k&lt;b&gt;&#36;") >= 2
    assert "<a" not in drawn and "<b>" not in drawn and "$" not in drawn


@pytest.mark.parametrize("name", ["leak.pickle", "fragmented_oom.pickle", "profile.json.gz"])
def test_real_traces_peak_where_their_summaries_do(name):
    trace = cudaviz.load(PYTORCH / name)
    figures = [trace.figure(view) for view in VIEWS]
    assert max(series(figures[0], "used").y) == trace.summary()["peak_used_bytes"]
    assert len({figure.layout.xaxis.range for figure in figures}) == 1


def test_a_failed_request_is_marked():
    figure = cudaviz.load(PYTORCH / "fragmented_oom.pickle").figure("memory")
    (text,) = series(figure, "out of memory").hovertext
    assert text.startswith("A request for ")


def test_a_trace_without_times_counts_events():
    rows = churn(2, [MiB, 2 * MiB]) | dict(time_ns=[None] * 4)
    figure = Trace(Tables({"allocator": rows}, TraceInfo(lacks={"times": "No times."}))).figure()
    assert figure.layout.xaxis.title.text == "allocator event"
    assert list(series(figure, "used").x) == [0, 1, 2, 3, 4, 5]


def test_what_is_missing_is_said():
    info = TraceInfo(lacks={"gpu_activity": "There is no GPU."}, dropped=Dropped(events=5))
    memory, streams, assertions = (notes(Trace(Tables({}, info)).figure(view)) for view in VIEWS)
    assert "No memory was allocated." in memory and "The oldest 5 events went" in memory
    assert "There is no GPU." in streams
    assert "No failed assertion" in assertions


def test_merged_profiles_are_not_cleared_of_assertions():
    merged = cudaviz.merge([Trace(Tables({}, TraceInfo(source="kineto")))] * 2)
    assert "holds no assertions" in notes(merged.figure("assertions"))


def test_an_unknown_view_lists_the_known_ones():
    with pytest.raises(cudaviz.ArgumentError, match=r"no view 'kernels'.*\"streams\""):
        Trace(Tables()).figure("kernels")
