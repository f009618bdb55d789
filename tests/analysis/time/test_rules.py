"""The rules about time, on timelines whose losses are known."""

import re
from contextlib import nullcontext

import pytest
from support.sketch import DEFAULT_STREAM, MS, US, MiB, Sketch

from cudaviz import Trace
from cudaviz.trace.scrub import without_folders
from cudaviz.trace.tables import Tables, concat

STREAMS = (11, 12, 13, 14)
LIBRARY = "/env/site-packages/cupy/_sorting/sort.py"


def verdicts(sketch, severity="warning"):
    found = sketch.trace().findings()
    found = found[found.severity == severity]
    return list(zip(found.kind, found.line, strict=True))


def only_warning(sketch):
    found = sketch.trace().findings()
    (row,) = found[found.severity == "warning"].itertuples()
    return row


def in_turn(sketch, action, kernel_ns=20 * MS):
    for stream in STREAMS:
        sketch.launch(1, kernel_ns, stream)
        action(sketch, stream)
    sketch.sync(9)
    return sketch


def scalar_read(sketch, stream):
    sketch.get(2, 4, stream)


def test_no_rule_needs_any_row():
    assert Trace(Tables()).findings().empty
    blank = dict(launch_ns=5, stream=1)
    assert (
        Trace(Tables({"launches": [blank] * 300, "copies": [blank], "syncs": [{"stream": 1}]}))
        .findings()
        .empty
    )


class TestHiddenSync:
    def test_scalar_reads_keep_streams_from_overlapping(self):
        row = only_warning(in_turn(Sketch(), scalar_read))
        assert (row.kind, row.line, row.occurrences, row.bytes) == ("hidden_sync", 2, 4, 16)
        assert row.duration_ns == pytest.approx(80 * MS, rel=0.01)
        assert "60 ms of other streams' work" in row.message

    def test_the_cause_has_no_second_row(self):
        assert verdicts(in_turn(Sketch(), scalar_read), "info") == []

    @pytest.mark.parametrize(
        ("source", "advice"),
        [
            ("picked = values[mask]", "boolean mask"),
            ("if error[0] < tolerance:", "every so many steps"),
            ("losses.append(float(loss))", "fetch them together"),
        ],
    )
    def test_the_fix_suits_the_line(self, source, advice):
        assert advice in only_warning(in_turn(Sketch({2: source}), scalar_read)).fix

    @pytest.mark.parametrize("source", ["stream.synchronize()", "run(values)", ""])
    @pytest.mark.parametrize(
        ("function", "expected"),
        [
            ("sort", [("hidden_sync", 2)]),
            ("run_async", [("hidden_sync", 2)]),
            ("synchronize", []),
            (None, []),
        ],
    )
    def test_a_sync_is_hidden_only_inside_a_call_for_something_else(
        self, source, function, expected
    ):
        def sync(sketch, stream):
            with sketch.call(2, function, LIBRARY) if function else nullcontext():
                sketch.sync(2, stream)

        assert verdicts(in_turn(Sketch({2: source}), sync)) == expected

    @pytest.mark.parametrize("source", ["float(total)", "total.get()"])
    @pytest.mark.parametrize(("size", "severity"), [(4, "warning"), (MiB, "info")])
    def test_one_read_is_judged_by_its_size_and_not_its_spelling(self, source, size, severity):
        sketch = Sketch({2: source}).launch(1, 20 * MS, 11).get(2, size, 11, pageable=False)
        assert ("hidden_sync", 2) in verdicts(sketch.launch(3, 20 * MS, 12), severity)

    def test_a_blocking_get_into_pinned_memory_serialises_too(self):
        sketch = Sketch().alloc(1, 0, 16 * MiB)
        row = only_warning(in_turn(sketch, lambda t, s: t.get(2, 16 * MiB, s, pageable=False)))
        assert row.kind == "hidden_sync" and "blocking=False" in row.fix

    def test_a_loop_that_drains_the_queue(self):
        sketch = Sketch()
        for _ in range(2000):
            sketch.launch(1, 8 * US, kernel="cupy_add")
            sketch.get(2, 1)
        assert verdicts(sketch) == [("hidden_sync", 2)]

    @pytest.mark.parametrize(("between_us", "is_named"), [(200, True), (1400, False)])
    def test_a_later_wait_that_would_take_over_is_named(self, between_us, is_named):
        sketch = Sketch()
        for _ in range(100):
            sketch.launch(1, 2 * MS).get(2, 1).pause(between_us * US).launch(3, US).get(4, 1)
            sketch.pause((1500 - between_us) * US)
        row = only_warning(sketch)
        assert (row.line, row.saves_ns) == (2, pytest.approx(155 * MS, rel=0.05))
        assert ("at train.py line 4, so" in row.message) == ("later waits" in row.fix) == is_named
        assert bool(re.search(r"alone gains only 2\d(\.\d)? ms", row.message)) == is_named

    def test_another_threads_wait_takes_nothing_over(self):
        sketch = Sketch()
        for _ in range(100):
            sketch.launch(1, 2 * MS).get(2, 1).launch(3, US, thread=2).copy(4, 1, thread=2)
            sketch.pause(1500 * US)
        assert "soon after" not in only_warning(sketch).message

    def test_waiting_for_a_gpu_that_stays_busy_is_a_remark(self):
        sketch = Sketch()
        for _ in range(20):
            sketch.launch(1, 20 * MS)
            sketch.get(2, 4)
        assert verdicts(sketch) == []
        assert ("hidden_sync", 2) in verdicts(sketch, "info")

    @pytest.mark.parametrize("size", [4, 1024])
    def test_a_gpu_that_another_process_holds_is_not_waiting_for_the_host(self, size):
        sketch = Sketch()
        for _ in range(20):
            sketch.yield_gpu(20 * MS)
            sketch.launch(1, 20 * MS)
            sketch.get(2, size)
        assert verdicts(sketch) == []

    def test_streams_that_already_have_work_lose_nothing(self):
        sketch = Sketch()
        for _ in range(3):
            sketch.launch(1, 20 * MS, 12)
        for _ in range(6):
            sketch.launch(1, 20 * MS, 11)
            sketch.get(2, 4, 11)
            sketch.launch(1, 20 * MS, 12)
        assert verdicts(sketch) == []

    def test_results_printed_at_the_end(self):
        sketch = Sketch()
        sketch.launch(1, 100 * MS)
        for _ in range(5):
            sketch.launch(2, 5 * US)
            sketch.get(2, 4)
            sketch.pause(30 * MS)
        assert verdicts(sketch) == []

    @pytest.mark.parametrize("with_cells", [True, False])
    def test_a_notebook_that_idles_between_final_reads(self, with_cells):
        sketch = Sketch()
        for stream in STREAMS:
            with sketch.cell():
                sketch.launch(1, 100 * MS, stream)
                sketch.get(2, 4, stream)
        if not with_cells:
            del sketch.rows["ranges"]
        assert verdicts(sketch) == []


class TestThresholds:
    def test_under_ten_milliseconds(self):
        assert in_turn(Sketch(), scalar_read, kernel_ns=2 * MS).trace().findings().empty

    def test_under_a_tenth_of_the_cell(self):
        sketch = Sketch()
        sketch.launch(5, 1000 * MS)
        sketch.sync(6)
        assert verdicts(in_turn(sketch, scalar_read)) == []

    def test_other_cells_compiles_and_pauses_do_not_hide_a_loss(self):
        sketch = Sketch()
        with sketch.cell():
            sketch.launch(5, 9000 * MS)
            sketch.sync(6)
        with sketch.cell():
            for _ in range(20):
                sketch.compile(7, "cupy_add")
                sketch.launch(7, US, kernel="cupy_add")
            sketch.pause(5000 * MS)
            in_turn(sketch, scalar_read)
        assert verdicts(sketch) == [("hidden_sync", 2)]

    def test_a_rerun_cell_is_one_cause_shown_at_its_latest_run(self):
        sketch = Sketch({2: "values[mask]"})
        for file in ("/tmp/1.py", "/tmp/2.py"):
            with sketch.cell(file):
                in_turn(sketch, scalar_read)
        row = only_warning(sketch)
        assert (row.file, row.occurrences) == ("/tmp/2.py", 8)
        assert row.end_ns - row.start_ns < 100 * MS

    def test_processes_with_the_same_thread_and_stream_ids_stay_apart(self):
        parts = [in_turn(Sketch(process=process), scalar_read).tables() for process in (0, 1)]
        (row,) = Trace(concat(parts, parts[0].info)).findings().itertuples()
        assert (row.kind, row.severity, row.occurrences) == ("hidden_sync", "warning", 8)

    def test_a_trace_without_stacks_still_gets_its_diagnosis(self):
        row = only_warning(in_turn(Sketch(), lambda t, stream: t.get(None, 4, stream)))
        assert row.kind == "hidden_sync" and "unknown line" in row.message


class TestPageableCopy:
    @pytest.mark.parametrize("kind", ["device_to_host", "host_to_device"])
    def test_copies_that_were_meant_not_to_block(self, kind):
        row = only_warning(in_turn(Sketch(), lambda t, s: t.copy(2, 16 * MiB, s, kind=kind)))
        assert (row.kind, row.line, row.occurrences, row.bytes) == ("pageable_copy", 2, 4, 64 * MiB)

    def test_pinned_copies(self):
        sketch = in_turn(Sketch(), lambda t, s: t.copy(2, 16 * MiB, s, pageable=False))
        assert sketch.trace().findings().empty

    def test_a_loop_that_spends_its_time_on_transfers(self):
        sketch = Sketch()
        for _ in range(10):
            sketch.launch(1, MS)
            sketch.get(2, 64 * MiB)
        assert verdicts(sketch) == [("pageable_copy", 2)]

    def test_loading_inputs_and_saving_results(self):
        sketch = Sketch()
        for _ in range(8):
            sketch.copy(1, 256 * MiB, kind="host_to_device")
        sketch.launch(2, MS)
        for _ in range(8):
            sketch.get(3, 256 * MiB)
        assert verdicts(sketch) == []
        assert set(verdicts(sketch, "info")) == {("pageable_copy", 1), ("pageable_copy", 3)}


class TestWaitingForKernel:
    def test_a_final_get_is_explained_at_the_kernels_line(self):
        sketch = Sketch(file="/app/solve.py")
        sketch.launch(1, 100 * MS, kernel="slow")
        sketch.launch(2, 5 * US)
        sketch.get(3, 4096)
        (row,) = sketch.trace().findings().itertuples()
        assert (row.kind, row.severity, row.line) == ("waiting_for_kernel", "info", 1)
        assert "solve.py line 3" in row.message and "`slow`" in row.message

    def test_many_short_kernels_outweigh_one_longer(self):
        sketch = Sketch()
        sketch.launch(1, 10 * MS)
        for _ in range(50):
            sketch.launch(2, 2 * MS)
        sketch.get(3, 4096)
        assert verdicts(sketch, "info") == [("waiting_for_kernel", 2)]

    def test_host_and_gpu_take_turns(self):
        sketch = Sketch()
        for _ in range(5):
            sketch.launch(1, 20 * MS)
            sketch.get(2, 4096)
            sketch.pause(20 * MS)
        assert verdicts(sketch) == [("waiting_for_kernel", 1)]


class TestDefaultStreamBarrier:
    def test_default_work_between_blocking_streams(self):
        row = only_warning(in_turn(Sketch(blocking=STREAMS), lambda t, _: t.launch(2, 2 * US)))
        assert (row.kind, row.line, row.occurrences) == ("default_stream_barrier", 2, 4)
        assert row.duration_ns == pytest.approx(60 * MS, rel=0.01)

    def test_non_blocking_streams(self):
        assert in_turn(Sketch(), lambda t, _: t.launch(2, 2 * US)).trace().findings().empty

    def test_one_stream_takes_turns_with_the_default(self):
        sketch = Sketch(blocking=[11])
        for _ in range(4):
            sketch.launch(1, 20 * MS, 11)
            sketch.launch(2, 20 * MS, DEFAULT_STREAM)
        assert verdicts(sketch) == [("default_stream_barrier", 2)]

    def test_a_fork_and_join_relies_on_the_barrier(self):
        sketch = Sketch(blocking=STREAMS)
        for _ in range(5):
            sketch.launch(2, 20 * MS, DEFAULT_STREAM)
            for weight, stream in enumerate(STREAMS, start=1):
                sketch.launch(1, weight * 10 * MS, stream)
        assert verdicts(sketch) == []


class TestSharedStream:
    def threads(self, lines=(1, 1, 1, 1), streams=(DEFAULT_STREAM,) * 4, first_thread=2, grid_x=1):
        sketch = Sketch()
        for thread, (line, stream) in enumerate(zip(lines, streams, strict=False), first_thread):
            sketch.launch(line, 20 * MS, stream, thread=thread, grid_x=grid_x)
        return sketch

    def test_four_threads_on_the_default_stream(self):
        row = only_warning(self.threads())
        assert (row.kind, row.line, row.occurrences) == ("shared_stream", 1, 4)
        assert row.duration_ns == pytest.approx(60 * MS, rel=0.01)
        assert "4 threads launch on one stream, the default one" in row.message

    def test_threads_that_run_different_code_are_one_cause(self):
        assert only_warning(self.threads(lines=(1, 2, 3))).occurrences == 3

    def test_a_stream_each(self):
        assert self.threads(streams=STREAMS).trace().findings().empty

    def test_kernels_that_fill_the_gpu_could_not_overlap(self):
        sketch = self.threads(grid_x=2**22)
        assert (verdicts(sketch), verdicts(sketch, "info")) == ([], [("shared_stream", 1)])

    def test_a_handover_from_the_main_thread(self):
        assert verdicts(self.threads(lines=(1, 2), first_thread=1)) == []

    @pytest.mark.parametrize("scrub", [lambda tables: tables, without_folders])
    def test_a_backward_pass(self, scrub):
        sketch = Sketch()
        for _ in range(2):
            sketch.launch(1, 20 * MS, thread=2)
            with sketch.call(7, "backward", "/env/site-packages/torch/autograd/__init__.py"):
                sketch.launch(1, 20 * MS, thread=3)
        assert Trace(scrub(sketch.tables())).findings().empty


class TestCompileTime:
    def first_call(self, kernel, timed):
        sketch = Sketch()
        sketch.compile(1, kernel)
        for _ in range(3):
            sketch.launch(1, 5 * US, kernel=kernel)
            if timed:
                sketch.sync(2)
        return sketch

    def test_a_first_call_that_spoils_a_measurement(self):
        row = only_warning(self.first_call("shifted", timed=True))
        assert (row.kind, row.line, row.occurrences) == ("compile_time", 1, 1)
        assert row.duration_ns == 200 * MS and "`shifted`" in row.message

    @pytest.mark.parametrize(("kernel", "timed"), [("shifted", False), ("cupy_add", True)])
    def test_a_cold_cache_is_a_remark(self, kernel, timed):
        sketch = self.first_call(kernel, timed)
        assert (verdicts(sketch), verdicts(sketch, "info")) == ([], [("compile_time", 1)])

    @pytest.mark.parametrize("source", ["kernel.compile()", "module.get_function(name)"])
    @pytest.mark.parametrize(("launched_at", "remarks"), [(2, 0), (1, 1)])
    def test_compiling_is_a_remark_unless_it_is_ahead_of_use(self, source, launched_at, remarks):
        sketch = Sketch({1: source}).compile(1, "shifted")
        sketch.launch(launched_at, 5 * US, kernel="shifted")
        assert list(sketch.trace().findings().severity) == ["info"] * remarks

    @pytest.mark.parametrize("scrub", [lambda tables: tables, without_folders])
    @pytest.mark.parametrize(
        ("launcher", "severity"),
        [
            ("/env/site-packages/cupyx/jit/_interface.py", "warning"),
            ("/env/site-packages/cudaviz/debugging/checks/kernels.py", "warning"),
            ("/home/cudaviz/env/site-packages/cupyx/scipy/ndimage/_filters.py", "info"),
        ],
    )
    def test_a_kernel_is_the_users_if_a_library_only_launches_it(self, launcher, severity, scrub):
        sketch = Sketch().compile(1, "shifted")
        for _ in range(3):
            with sketch.call(1, "__call__", launcher):
                sketch.launch(1, 5 * US, kernel="shifted")
            sketch.sync(2)
        assert list(Trace(scrub(sketch.tables())).findings().severity) == [severity]

    @pytest.mark.parametrize(
        ("name", "warns"),
        [("shift", True), ("shift_{}", True), ("cupyx_zoom_y{}", True), ("cupy_add__int{}", False)],
    )
    def test_a_kernel_compiled_anew_at_each_step(self, name, warns):
        sketch = Sketch()
        for step in range(6):
            sketch.compile(1, name.format(step))
            sketch.launch(1, 5 * US, kernel=name.format(step))
        assert verdicts(sketch) == [("compile_time", 1)] * warns


class TestLaunchBound:
    def loop(self, sketch, steps, lines=(1, 1, 1), kernel="cupy_add", duration=2 * US):
        for _ in range(steps):
            for line in lines:
                sketch.launch(line, duration, kernel=kernel)
        return sketch

    def test_tiny_kernels(self):
        row = only_warning(self.loop(Sketch(), 2000))
        assert (row.kind, row.line, row.occurrences) == ("launch_bound", 1, 6000)
        assert row.duration_ns == pytest.approx(6000 * 8 * US, rel=0.01)

    def test_a_loop_is_one_cause_and_two_loops_are_two(self):
        sketch = self.loop(self.loop(Sketch(), 1000, (1, 2, 2)), 1000, (5, 5, 6))
        assert sorted(verdicts(sketch)) == [("launch_bound", 2), ("launch_bound", 5)]

    @pytest.mark.parametrize("kind", ["device_to_device", "memset"])
    @pytest.mark.parametrize(
        ("kernels", "said"), [(1, "4,000 kernels and copies"), (0, "2,000 copies")]
    )
    def test_copies_within_the_gpu_are_launches(self, kind, kernels, said):
        sketch = Sketch()
        for _ in range(2000):
            self.loop(sketch, kernels, (1,)).copy(1, 64, kind=kind, pageable=False)
        row = only_warning(sketch)
        assert (row.kind, row.line) == ("launch_bound", 1) and f" {said} of " in row.message

    @pytest.mark.parametrize(("rounds", "is_told"), [(24, True), (3, False)])
    def test_the_rounds_of_an_inner_loop_are_told(self, rounds, is_told):
        sketch = Sketch()
        for _ in range(300):
            self.loop(sketch, rounds, (1, 1, 2), "cupy_take").launch(3, US, kernel="gemv")
        assert (f"runs {rounds} times in each round" in only_warning(sketch).fix) == is_told

    def test_the_fix_names_the_lines_that_make_up_its_gain(self):
        sketch, lines = Sketch(), (1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5)
        for step in range(300):
            if step == 100:
                sketch.launch(8, US, kernel="gen_sequenced")
            self.loop(sketch, 1, lines, "cupy_add__float32_float32_float32")
            sketch.launch(9, US, kernel="gemv")
        fix = only_warning(sketch).fix
        assert "train.py line 1, train.py line 2, train.py line 3 and 2 other lines" in fix
        assert "like it at train.py line 9 has" in fix

    def test_kernels_that_outlast_their_launch(self):
        assert self.loop(Sketch(), 2000, duration=30 * US).trace().findings().empty

    def test_tiny_kernels_queued_behind_a_long_one(self):
        sketch = Sketch()
        sketch.launch(9, 100 * MS)
        assert self.loop(sketch, 2000).trace().findings().empty

    def test_a_host_that_is_busy_with_something_else(self):
        sketch = Sketch()
        for _ in range(2000):
            sketch.launch(1, 2 * US, kernel="cupy_add")
            sketch.pause(MS)
        assert sketch.trace().findings().empty

    def test_fused_kernels_need_more_launches(self):
        assert verdicts(self.loop(Sketch(), 2000, (1,), "fused")) == []
        assert verdicts(self.loop(Sketch(), 5000, (1,), "fused")) == [("launch_bound", 1)]
