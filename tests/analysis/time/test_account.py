"""The account of time, on timelines whose parts are known."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from support import samples
from support.paths import DATA
from support.sketch import EPOCH, MS, US, MiB, Sketch

import cudaviz
from cudaviz.live.store import Store
from cudaviz.trace.pieces import Division, Pieces
from cudaviz.trace.tables import Tables
from cudaviz.views.text.time import costliest_lines

SPANS = st.lists(st.tuples(st.integers(-5, 45), st.integers(0, 20)), max_size=6)


def account(trace, **which):
    """Milliseconds by part and line, where there are any."""
    rows = trace.time_account(**which)
    assert rows["duration_ns"].sum() == trace.summary()["duration_ns"]
    rows = rows.assign(line=rows["line"].fillna(0), ms=(rows["duration_ns"] / MS).round())
    return {(row.part, row.line): row.ms for row in rows.itertuples() if row.ms}


def sentence(sketch, **info):
    return sketch.trace(**info)._tables.headline.sentence


@settings(deadline=None)
@given(st.lists(SPANS, max_size=4))
def test_each_moment_goes_to_the_first_that_claims_it(layers):
    time, expected = Division(0, 40), np.full(40, -1)
    for part, spans in enumerate(layers):
        time.claim(Pieces.of([at for at, _ in spans], [at + n for at, n in spans], part))
        for at, length in spans:
            own = expected[max(at, 0) : max(at + length, 0)]
            own[own < 0] = part
    pieces, got = Pieces.joined(time.claimed(), time.rest(-1)), []
    for start, end, part in sorted(zip(*pieces[:3], strict=True)):
        assert start == len(got) < end
        got += [part] * (end - start)
    assert got == expected.tolist()


def test_every_part():
    sketch = Sketch().begin_cell("a").driver(1, "create_context", 300 * MS)
    sketch.driver(2, "allocate", 5 * MS).compile(3, "step", 100 * MS).work(4, 40 * MS)
    sketch.launch(5, 20 * MS).sync(6).get(7, 100 * MiB).pause(7 * MS)
    for _ in range(500):
        sketch.pause(9 * US).launch(8, US)
    sketch.end_cell().pause(1000 * MS)
    assert account(sketch.trace()) == {
        ("start_up", 1): 300,
        ("allocate", 2): 5,
        ("compile", 3): 100,
        ("host", 4): 40,
        ("kernel", 5): 20,
        ("copy", 7): 10,
        ("launch", 8): 9,
        ("unknown", 0): 8,
        ("between_cells", 0): 1000,
    }


def test_a_module_of_the_users_is_no_start_up():
    sketch = Sketch()
    importing = sketch.call(1, "_find_and_load", "<frozen importlib._bootstrap>")
    with importing, sketch.call(100, "<module>", "/job/tables.py"):
        sketch.work(7, 500 * MS)
    assert account(sketch.launch(2, 10 * MS).trace()) == {("host", 7): 500, ("kernel", 2): 10}


def test_the_drivers_initialisation_is_start_up_and_the_lines_later_work_is_not():
    sketch = Sketch().work(1, 40 * MS).work(2, 190 * MS).driver(2, "create_context", 120 * MS)
    assert account(sketch.work(2, 30 * MS).launch(3, 10 * MS).trace()) == {
        ("host", 1): 40,
        ("start_up", 2): 310,
        ("host", 2): 30,
        ("kernel", 3): 10,
    }


def test_the_hosts_work_counts_only_while_the_gpu_is_idle():
    trace = Sketch().launch(1, 30 * MS).work(2, 50 * MS).trace()
    assert account(trace) == {("kernel", 1): 30, ("host", 2): 20}
    assert trace.by_line().set_index("line")["host_ns"][2] == 50 * MS


def test_kernels_that_overlap_count_once_and_before_copies():
    sketch = Sketch().launch(1, 10 * MS, 11).launch(2, 30 * MS, 12)
    sketch.copy(3, MiB, 13, pageable=False, duration=40 * MS)
    assert account(sketch.trace()) == {("kernel", 1): 10, ("kernel", 2): 20, ("copy", 3): 10}


def test_a_wait_for_another_process_is_unknown():
    sketch = Sketch().yield_gpu(50 * MS).launch(1, 10 * MS).sync(2)
    assert account(sketch.trace()) == {("unknown", 1): 50, ("kernel", 1): 10}


def test_an_idle_gpu_waits_for_the_thread_that_feeds_it():
    sketch = Sketch().add("processes", id=0, pid=1)
    sketch.event("samples", 1, start_ns=EPOCH, end_ns=EPOCH + 100 * MS)
    sketch.event("samples", 9, thread=3, start_ns=EPOCH, end_ns=EPOCH + 100 * MS)
    sketch.work(2, 60 * MS, thread=2).launch(3, 10 * MS, thread=2).pause(40 * MS)
    assert account(sketch.trace()) == {("host", 2): 60, ("kernel", 3): 10, ("host", 1): 30}


def test_a_gap_that_no_look_fell_into_is_like_those_before_the_same_call():
    sketch = Sketch()
    for step in range(300):
        (sketch.pause(600 * US) if step % 3 else sketch.work(1, 600 * US)).launch(2, US)
    assert account(sketch.trace()) == {("host", 1): 181, ("launch", 2): 1}


def test_without_gpu_activity_only_the_lines_are_known():
    sketch = Sketch().work(1, 50 * MS)
    assert account(sketch.trace(lacks=dict(gpu_activity="No CUPTI."))) == {("unknown", 1): 50}


def test_a_span_has_only_its_own_part_of_each_event():
    trace = Sketch().work(1, 50 * MS).launch(2, 50 * MS).trace()
    span = trace.between(EPOCH + 40 * MS, EPOCH + 70 * MS)
    assert account(span) == {("host", 1): 10, ("kernel", 2): 20}
    assert span.by_line().set_index("line")["host_ns"][1] == 10 * MS


def test_one_of_several_gpus_or_processes():
    one = Sketch().launch(1, 10 * MS).launch(2, 30 * MS, 11, device=1).work(3, 40 * MS).trace()
    assert account(one) == {("kernel", 1): 10, ("kernel", 2): 20, ("host", 3): 10}
    assert account(one, device=0) == {("kernel", 1): 10, ("host", 3): 30}
    both = cudaviz.merge([one, Sketch().work(7, 20 * MS).launch(8, 5 * MS).trace()])
    assert account(both, process=0) == account(one)
    assert account(both, process=1) == {("host", 7): 20, ("kernel", 8): 5, ("unknown", 0): 15}
    with pytest.raises(cudaviz.ArgumentError, match=r"no device 4\. Give one of 0, 1"):
        both.time_account(device=4)
    with pytest.raises(cudaviz.ArgumentError, match="no process 'a'"):
        both.time_account("a")


def test_the_account_of_dropped_events_is_kept():
    sketch, whole = Sketch(), Sketch()
    store = Store(sketch.tables().info, 40_000)
    for _ in range(60):
        for each in (sketch, whole):
            each.work(1, 7 * MS).launch(2, 3 * MS).work(3, MS).sync(4)
        store.add(sketch.batch())
    trace = cudaviz.Trace(store.snapshot())
    assert len(trace.launches) < 30
    assert account(trace) == account(whole.trace())
    lines = [
        each.by_line().set_index("line")["host_ns"].sort_index() for each in (trace, whole.trace())
    ]
    assert (lines[0] - lines[1]).abs().max() < MS


def test_functions_with_their_callees_and_without():
    sketch = Sketch().work(1, 5 * MS)
    with sketch.call(2, "train"):
        sketch.work(10, 10 * MS)
        with sketch.call(11, "step"), sketch.call(20, "step"):
            sketch.alloc(21, 0, MiB).launch(21, 20 * MS).sync(22)
            with sketch.call(23, "sort", "/env/site-packages/cupy/sort.py"):
                sketch.work(900, 40 * MS)
    table = sketch.trace().by_function().set_index("function")
    times = (table.filter(like="_ns") / MS).round().astype(int)
    assert times.to_dict("index") == {
        name: dict(zip(times.columns, figures, strict=True))
        for name, figures in {
            "<module>": (75, 5, 20, 0, 55, 5),
            "train": (70, 10, 20, 0, 50, 10),
            "step": (60, 60, 20, 20, 40, 40),
        }.items()
    }
    assert table["allocated_bytes"].tolist() == [MiB] * 3
    assert table["self_allocated_bytes"].tolist() == [0, 0, MiB]


def test_two_functions_of_one_name_stay_apart():
    class First:
        def forward(self):
            return np.ones(1000)

    class Second:
        def forward(self):
            return np.ones(3000)

    with cudaviz.record() as recording:
        First().forward(), Second().forward()
    functions = recording.trace.by_function().query("function == 'forward'").sort_values("line")
    assert functions["line"].tolist() == [
        c.forward.__code__.co_firstlineno for c in (First, Second)
    ]
    assert (functions["allocated_bytes"] // 8000).tolist() == [1, 3]


def test_an_older_file_has_no_host_time():
    trace = cudaviz.load(DATA / "gpu" / "version_1.cudaviz")
    assert trace.samples.empty and trace.driver_calls.empty
    assert trace.by_line()["host_ns"].isna().all() and trace.by_function()["host_ns"].isna().all()
    assert ("unknown", 0) in account(trace)


def test_a_profile_is_accounted_for_as_far_as_its_events_go():
    trace = cudaviz.Trace(samples.pytorch("profile.json.gz"))
    rows = trace.time_account()
    assert rows["duration_ns"].sum() == trace.summary()["duration_ns"]
    parts = rows.groupby("part", observed=True)["duration_ns"].sum()
    assert parts["kernel"] + parts["copy"] == trace.summary()["busy_ns"]
    assert {"host", "launch", "allocate"} <= set(parts.index)
    assert rows.query("part == 'host'")["file"].notna().any()


@pytest.mark.parametrize("tables", [Tables(), samples.untimed()])
def test_a_trace_with_no_duration_has_no_account(tables):
    trace = cudaviz.Trace(tables)
    assert list(trace.time_account()) == ["part", "file", "line", "duration_ns"]
    assert trace.time_account().empty and trace._tables.headline is None


class TestSentence:
    def test_no_line_is_blamed_for_what_cudaviz_does(self):
        sketch = Sketch().work(2, 20 * MS)
        magic = sketch.call(1, "run_line_magic", "/env/site-packages/IPython/core/shell.py")
        with magic, sketch.call(9, "show", "/env/site-packages/cudaviz/magics.py"):
            sketch.work(100, 70 * MS)
        said = sentence(sketch.launch(3, 10 * MS).sync(4))
        assert said.startswith("The GPU was idle for 67% of 30 ms; 100% of that at train.py line 2")
        assert "line 1" not in said and said.endswith("cudaviz itself took another 70 ms.")

    SOURCE = "for x, y in loader:\nstep(x)"

    def test_an_idle_gpu(self):
        sketch = (
            Sketch(self.SOURCE).work(1, 630 * MS).compile(2, "step", 260 * MS).launch(2, 110 * MS)
        )
        assert sentence(sketch) == (
            "The GPU was idle for 89% of 1 s; 71% of that at train.py line 1, "
            "`for x, y in loader:`."
        )

    def test_a_busy_gpu_in_cells(self):
        sketch = Sketch(self.SOURCE).pause(9000 * MS).begin_cell("a")
        sketch.work(1, 99 * MS).launch(2, 900 * MS).sync(2).end_cell()
        assert sentence(sketch) == (
            "The GPU was busy for 90% of the 1 s in which cells ran; 100% of that at train.py "
            "line 2, `step(x)`."
        )

    def importing(self, duration):
        sketch = Sketch("import torch\nprepare()\nstep()")
        with sketch.call(1, "_find_and_load", "<frozen importlib._bootstrap>"):
            return sketch.work(100, duration)

    def test_imports_do_not_hide_the_program(self):
        sketch = self.importing(3000 * MS).work(2, 900 * MS).launch(3, 100 * MS)
        assert sentence(sketch) == (
            "The GPU was idle for 90% of 1 s; 100% of that at train.py line 2, `prepare()`. "
            "Imports and start-up took another 3 s."
        )
        assert account(sketch.trace())["start_up", 1] == 3000
        listed = costliest_lines(sketch.trace()._tables)
        assert "900 ms  90%" in listed and "import" not in listed

    def test_what_cudaviz_imports_for_a_view_is_its_own_work(self):
        sketch = Sketch()
        showing = sketch.call(1, "show", "/env/site-packages/cudaviz/_trace.py")
        with showing, sketch.call(9, "_find_and_load", "<frozen importlib._bootstrap>"):
            sketch.work(100, 700 * MS)
        said = sentence(sketch.launch(2, 300 * MS))
        assert "start-up" not in said and said.endswith("cudaviz itself took another 700 ms.")

    def test_an_import_is_named_where_there_is_little_else(self):
        said = sentence(self.importing(3000 * MS).launch(3, MS))
        assert said.endswith("starting up at train.py line 1, `import torch`.")

    def test_what_is_unknown_is_said_to_be(self):
        sketch = Sketch().launch(1, 10 * MS).pause(90 * MS).work(2, 10 * MS)
        assert sentence(sketch).endswith("; 89% of that has no known cause.")

    def test_no_gpu(self):
        sketch = Sketch().work(1, 30 * MS).work(2, 10 * MS)
        assert sentence(sketch, source="numpy", lacks=dict(gpu_activity="No GPU.")) == (
            "The host spent 75% of 40 ms at train.py line 1."
        )
