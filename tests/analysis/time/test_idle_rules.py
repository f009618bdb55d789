"""The rules that rest on the account, on recordings and on timelines whose losses are known."""

import pandas as pd
import pytest
from support.diagnoses import LOOKALIKES, SLOW, check_corrected, check_slow
from support.paths import DATA
from support.sketch import MS, US, MiB, Sketch

import cudaviz

RECORDED = {path.stem[5:]: path for path in (DATA / "gpu").glob("slow_*.cudaviz")}
ADD, COS = "cupy_add__float64_float64_float64", "cupy_cos__float_float64"
ONE_THREAD = dict(grid_x=1, block_x=1)
PACKAGES = "/env/site-packages/"
PINNED_UPLOAD = dict(kind="host_to_device", pageable=False)


def verdicts(sketch, severity="warning"):
    found = sketch.trace().findings().query(f"severity == '{severity}'")
    return list(zip(found.kind, found.line, strict=True))


def repeat(rounds, body, sketch=None):
    sketch = sketch or Sketch()
    for _ in range(rounds):
        body(sketch)
    return sketch


@pytest.mark.parametrize("name", sorted(RECORDED.keys() & SLOW))
def test_a_slow_programs_recording(name):
    check_slow(cudaviz.load(RECORDED[name]), name)


@pytest.mark.parametrize("name", [*LOOKALIKES, "loader_fixed"])
def test_a_recording_that_only_looks_slow(name):
    check_corrected(cudaviz.load(RECORDED[name]), name.removesuffix("_fixed"))


def test_a_cold_start_is_start_up_and_no_fault():
    trace = cudaviz.load(DATA / "gpu" / "start_up.cudaviz")
    assert trace.time_account()["part"][0] == "start_up"
    assert trace.findings().query("actionable").empty


class TestHostBound:
    def test_the_gain_is_the_idle_time_and_not_the_hosts(self):
        sketch = repeat(20, lambda s: s.work(1, 25 * MS).launch(2, 5 * MS))
        (found,) = sketch.trace().findings().itertuples()
        assert (found.kind, found.line, found.occurrences) == ("host_bound", 1, 20)
        assert found.saves_ns == pytest.approx(405 * MS, abs=MS)

    def test_host_work_under_a_busy_gpu_is_healthy(self):
        assert not verdicts(repeat(20, lambda s: s.launch(2, 30 * MS).work(1, 25 * MS)))

    def test_a_read_before_long_host_work_is_innocent(self):
        sketch = repeat(20, lambda s: s.work(1, 25 * MS).launch(2, 5 * MS).get(3, 4))
        assert verdicts(sketch) == [("host_bound", 1)]

    def test_even_turns_are_the_waits_doing(self):
        sketch = repeat(20, lambda s: s.work(1, 10 * MS).launch(2, 10 * MS).get(3, 4))
        assert verdicts(sketch) == [("hidden_sync", 3)]

    def test_a_helpers_lines_add_up_at_the_call_in_the_loop(self):
        def body(sketch):
            with sketch.call(1, "prepare"):
                for line in range(20, 40):
                    sketch.work(line, MS)
            sketch.launch(2, MS)

        assert verdicts(repeat(10, body)) == [("host_bound", 1)]

    def test_work_spread_over_many_lines_is_told_at_the_costliest(self):
        def body(sketch):
            for line in range(20, 40):
                sketch.work(line, MS + (line == 33) * 500 * US)
            sketch.launch(2, MS)

        (found,) = repeat(20, body).trace().findings().itertuples()
        # The first line runs while the GPU does.
        assert (found.kind, found.line) == ("host_bound", 33) and "18 other lines" in found.message
        assert found.saves_ns == pytest.approx(380 * MS, rel=0.05)

    @pytest.mark.parametrize(("cpu", "warns"), [(0, False), (1, True)])
    def test_after_the_last_kernel_only_computing_counts(self, cpu, warns):
        sketch = Sketch().launch(1, 100 * MS).sync(2).work(3, 2000 * MS, cpu=cpu)
        assert list(sketch.trace().findings().kind) == ["host_bound"] * warns

    @pytest.mark.parametrize("function", ["bench_read", "_repeat", "compile_query"])
    def test_a_functions_name_alone_excuses_nothing(self, function):
        def body(sketch):
            with sketch.call(1, function, PACKAGES + "store/table.py"):
                sketch.work(7, 50 * MS)
            sketch.launch(2, MS)

        assert verdicts(repeat(20, body)) == [("host_bound", 1)]

    @pytest.mark.parametrize("line", [1, None])
    def test_a_first_use_does_not_excuse_long_work_of_the_users(self, line):
        sketch = Sketch().work(1, 10_000 * MS).driver(line, "load_module", MS)
        assert verdicts(sketch.compile(1, "step").launch(1, MS)) == [("host_bound", 1)]

    @pytest.mark.parametrize(("seconds", "warns"), [(0.3, False), (2, True)])
    def test_once_for_most_of_a_cell(self, seconds, warns):
        sketch = Sketch().work(1, int(seconds * 1000) * MS).launch(2, 10 * MS).sync(3)
        assert verdicts(sketch) == [("host_bound", 1)] * warns

    @pytest.mark.parametrize(
        ("host_ms", "gpu_ms", "cpu", "warns"),
        [
            (1500, 6000, 1, True),
            (900, 4000, 1, False),
            (1500, 20_000, 1, False),
            (1500, 6000, 0, False),
        ],
    )
    def test_one_long_line_need_only_matter(self, host_ms, gpu_ms, cpu, warns):
        sketch = Sketch().work(1, host_ms * MS, cpu=cpu).launch(2, gpu_ms * MS).sync(3)
        assert verdicts(sketch) == [("host_bound", 1)] * warns

    @pytest.mark.parametrize(("rounds", "warns"), [(100, True), (1, False)])
    def test_the_lines_of_one_python_loop_add_up(self, rounds, warns):
        ms = MS * 100 // rounds
        sketch = repeat(rounds, lambda s: s.work(1, 7 * ms).work(2, 8 * ms))
        found = sketch.launch(3, 6000 * MS).sync(4).trace().findings()
        assert list(zip(found.line, found.saves_ns, strict=True)) == [(2, 1500 * MS)] * warns
        assert all(found.message.str.startswith("This line and 1 other in its loop compute on"))

    def test_a_write_in_compiled_code_is_not_sent_to_the_gpu(self):
        sketch = Sketch({1: "video.write(frame)"})
        repeat(20, lambda s: s.work(1, 25 * MS).launch(2, 5 * MS), sketch)
        (fix,) = sketch.trace().findings()["fix"]
        assert "ThreadPoolExecutor(1)" in fix and "on the GPU" not in fix

    def test_one_long_call_of_a_library_must_be_half_of_its_cell(self):
        sketch = Sketch()
        with sketch.call(1, "mesh", PACKAGES + "geometry/build.py"):
            sketch.work(7, 1500 * MS)
        assert verdicts(sketch.launch(2, 6000 * MS).sync(3)) == []

    def test_a_cell_that_only_loads_or_sleeps_is_healthy(self):
        sketch = Sketch()
        with sketch.cell("/tmp/a.py"):
            load = dict(kind="host_to_device", pageable=False)
            copy = "cupy_copy__float64_float32"
            repeat(
                9,
                lambda s: s.work(1, 300 * MS).copy(2, MiB, **load).launch(2, US, kernel=copy),
                sketch,
            )
        with sketch.cell("/tmp/b.py", "b"):
            sketch.work(1, 2000 * MS, cpu=0)
        with sketch.cell("/tmp/c.py", "c"):
            sketch.launch(1, 10 * MS).sync(2)
        assert sketch.trace().findings().empty

    @pytest.mark.parametrize(
        ("function", "file"),
        [
            ("_find_and_load", "<frozen importlib._bootstrap>"),
            ("timeit", PACKAGES + "IPython/core/magics/execution.py"),
            ("savefig", PACKAGES + "matplotlib/figure.py"),
            ("driver_allocations", PACKAGES + "cudaviz/capture/driver/device_memory.py"),
            ("assert_allclose", PACKAGES + "cupy/testing/_array.py"),
            ("findings", PACKAGES + "cudaviz/_trace.py"),
        ],
    )
    def test_what_no_fix_is_wanted_for(self, function, file):
        sketch = Sketch().launch(2, MS)
        with sketch.call(1, function, file):
            sketch.work(100, 3000 * MS)
        assert not verdicts(sketch.launch(2, MS))

    def test_a_cache_that_is_cleared_in_each_round_is_not_sent_to_the_gpu(self):
        sketch = Sketch("y = cp.fft.fft(x)\ncp.fft.config.get_plan_cache().clear()")
        repeat(20, lambda s: s.launch(1, 100 * US).work(2, 20 * MS), sketch)
        (found,) = sketch.trace().findings().itertuples()
        assert (found.kind, found.line) == ("host_bound", 2) and "Keep the cache" in found.fix

    def test_a_simulation_that_plots_at_each_step(self):
        def body(sketch):
            repeat(10, lambda s: s.launch(1, 100 * US), sketch)
            with sketch.call(2, "savefig", PACKAGES + "matplotlib/figure.py"):
                sketch.work(100, 80 * MS)

        (found,) = repeat(20, body).trace().findings().itertuples()
        assert (found.severity, found.line, found.fix[:15]) == ("warning", 2, "Plot less often")

    @pytest.mark.parametrize(
        ("function", "file", "fix"),
        [
            ("savetxt", "numpy/lib/_npyio_impl.py", "`np.save`. Or write less often."),
            ("loadtxt", "numpy/lib/_npyio_impl.py", "`np.load`."),
            ("close", "h5py/_hl/files.py", "one round touches."),
            ("save", "PIL/Image.py", "compress less. Or write less often."),
        ],
    )
    def test_a_file_is_not_sent_to_the_gpu(self, function, file, fix):
        def body(sketch):
            with sketch.launch(1, MS).call(2, function, PACKAGES + file):
                sketch.work(100, 20 * MS)

        (found,) = repeat(20, body).trace().findings().itertuples()
        assert (found.kind, found.line) == ("host_bound", 2) and found.fix.endswith(fix)

    @pytest.mark.parametrize(("on_the_gpu", "severity"), [("solve", "info"), ("other", "warning")])
    def test_the_gpus_own_function_on_the_host_is_a_remark(self, on_the_gpu, severity):
        sketch = Sketch()
        with sketch.call(1, "solve", "/job/solve.py"):
            sketch.work(10, 2000 * MS)
        with sketch.call(2, on_the_gpu, f"/job/{on_the_gpu}.py"):
            sketch.launch(10, 10 * MS)
        (found,) = sketch.trace().findings().itertuples()
        assert (found.kind, found.line, found.severity) == ("host_bound", 1, severity)

    def test_a_librarys_first_use_is_healthy(self):
        sketch = Sketch().work(1, 2000 * MS).driver(1, "load_module", MS).launch(1, MS)
        assert sketch.trace().findings().empty


class TestScalarWork:
    def test_it_takes_the_place_of_the_loops_other_findings(self):
        sketch = repeat(3000, lambda s: s.launch(1, US, kernel=ADD, **ONE_THREAD).get(2, 8))
        assert verdicts(sketch) == [("scalar_work", 1)]

    @pytest.mark.parametrize(("kernel", "kind"), [(COS, "scalar_work"), (ADD, "launch_bound")])
    def test_among_arrays_only_pythons_numbers_are_a_mistake(self, kernel, kind):
        def body(sketch):
            sketch.launch(1, US, kernel=kernel, **ONE_THREAD).pause(5 * US)
            sketch.launch(1, US, kernel=kernel, **ONE_THREAD)
            sketch.launch(2, US, kernel=ADD, grid_x=32, block_x=128)

        assert verdicts(repeat(3000, body)) == [(kind, 1)]

    def test_a_kernel_of_the_users_with_one_thread_may_loop(self):
        sketch = repeat(3000, lambda s: s.launch(1, US, kernel="walk", **ONE_THREAD))
        assert "scalar_work" not in set(sketch.trace().findings().kind)


class TestRoundTrip:
    def trips(self, *, returning, is_down_first):
        def up(sketch):
            sketch.copy(1, 64 * MiB, kind="host_to_device", returning=returning).launch(2, MS)

        def down(sketch):
            sketch.get(3, 64 * MiB)

        return repeat(10, lambda s: [f(s) for f in ((down, up) if is_down_first else (up, down))])

    @pytest.mark.parametrize("facts", [(True, False), (False, True), (None, True)])
    def test_it_is_one_finding_for_both_copies(self, facts):
        sketch = self.trips(returning=facts[0], is_down_first=facts[1])
        assert verdicts(sketch) == [("round_trip", 3)]

    @pytest.mark.parametrize("returning", [False, None])
    def test_new_inputs_and_their_results_are_only_copies(self, returning):
        sketch = self.trips(returning=returning, is_down_first=False)
        assert sorted(verdicts(sketch)) == [("pageable_copy", 1), ("pageable_copy", 3)]


class TestRepeatedUpload:
    def staged(self, repeated):
        def body(sketch):
            sketch.work(1, MS).copy(1, 8 * MiB, repeated=repeated, **PINNED_UPLOAD).launch(
                2, 5 * MS
            )
            sketch.sync(3)

        return repeat(50, body)

    def test_its_cost_is_the_staging_and_the_copy(self):
        (found,) = self.staged(True).trace().findings().itertuples()
        assert (found.kind, found.line, found.occurrences) == ("repeated_upload", 1, 50)
        assert found.saves_ns == pytest.approx(50 * 1.17 * MS, rel=0.05)

    @pytest.mark.parametrize("repeated", [False, None])
    def test_new_data_has_to_go(self, repeated):
        assert not verdicts(self.staged(repeated))

    def test_a_copy_beside_a_kernel_costs_nothing(self):
        def body(sketch):
            sketch.launch(2, 6 * MS, 2).copy(1, 256 * MiB, 3, repeated=True, **PINNED_UPLOAD).sync(
                3
            )

        assert not verdicts(repeat(50, body))

    def test_a_pageable_copy_is_first_told_to_happen_once(self):
        def body(sketch):
            sketch.copy(1, 64 * MiB, kind="host_to_device", repeated=True).launch(2, MS)

        (found,) = repeat(10, body).trace().findings().itertuples()
        assert found.kind == "pageable_copy" and "Upload it once" in found.fix


class TestMasks:
    def masking(self, sketch, line, *then):
        sketch.launch(line, 100 * US, kernel="cupy_scan_naive").get(line, 4)
        for kernel in then:
            sketch.launch(line, 100 * US, kernel=kernel)

    def found(self, *then, lines=(2,), beside=MS):
        def body(sketch):
            sketch.launch(1, beside)
            for line in lines:
                self.masking(sketch, line, *then)

        return verdicts(repeat(500, body))

    @pytest.mark.parametrize("then", [(), ("cupy_getitem_mask", "cupy_scatter_update_mask")])
    def test_an_assignment_costs_even_a_busy_gpu_its_kernels(self, then):
        assert self.found(*then, beside=700 * US) == [("hidden_sync", 2)]

    def test_a_selection_may_need_its_count(self):
        assert not self.found("cupy_getitem_mask")

    def test_small_costs_count_together(self):
        assert not self.found(beside=2 * MS)
        assert len(self.found(lines=(2, 3, 4), beside=2 * MS)) == 3


class TestAdviceForShortKernels:
    def fix(self, body):
        found = repeat(3000, body).trace().findings().query("kind == 'launch_bound'")
        return found["fix"].item()

    def test_a_mask_is_not_told_to_fuse(self):
        def body(sketch):
            for kernel in ("cupy_greater__float64_float_bool", ADD, "cupy_scan_naive"):
                sketch.launch(1, US, kernel=kernel)

        assert "fuse" not in self.fix(body).lower()

    @pytest.mark.parametrize(("functions", "fuses"), [("aaa", True), ("abc", False)])
    def test_only_kernels_of_one_function_can_be_fused(self, functions, fuses):
        def body(sketch):
            for line, function in enumerate(functions, 10):
                with sketch.call(1, function):
                    sketch.launch(line, US, kernel=ADD)

        assert ("cp.fuse" in self.fix(body)) == fuses

    def test_batching_alone_promises_no_gain(self):
        gemv = "void gemv2N_kernel<int, double>(cublasGemvParams)"
        sketch = repeat(3000, lambda s: s.launch(1, US, kernel=gemv).launch(2, US, kernel=ADD))
        (found,) = sketch.trace().findings().itertuples()
        assert found.fix.startswith("Batch") and pd.isna(found.saves_ns)

    @pytest.mark.parametrize(("function", "compiles"), [("backward", True), ("grad", False)])
    def test_a_model_is_compiled_unless_it_takes_gradients_itself(self, function, compiles):
        def body(sketch):
            with sketch.call(1, "_call_impl", PACKAGES + "torch/nn/modules/module.py"):
                sketch.launch(100, US, kernel="void at::native::layer")
            with sketch.call(2, function, PACKAGES + "torch/autograd/__init__.py"):
                sketch.launch(100, US, kernel="void at::native::gradient")

        assert ("torch.compile(model" in self.fix(body)) == compiles


class TestPoolChurn:
    def test_a_pool_that_grows_with_what_is_kept_is_no_churn(self):
        sketch = Sketch(unit=MiB)
        for step in range(100):
            sketch.driver(1, "allocate", MS).grow(1, step * 200, 64 + step).launch(1, 100 * US)
        assert "pool_churn" not in set(sketch.trace().findings().kind)

    def test_emptying_the_pool_once_is_no_churn(self):
        sketch = repeat(50, lambda s: s.driver(1, "free", MS))
        assert not verdicts(repeat(50, lambda s: s.driver(2, "allocate", MS).launch(2, US), sketch))

    def test_a_library_that_allocates_in_each_call(self):
        def body(sketch):
            sketch.driver(1, "allocate", MS).launch(1, 100 * US).driver(1, "free", MS)

        (found,) = repeat(50, body).trace().findings().itertuples()
        assert (found.kind, found.line, found.occurrences) == ("pool_churn", 1, 49)
        assert "once before the loop" in found.fix

    def test_calls_that_a_busy_gpu_hides_cost_nothing(self):
        def body(sketch):
            sketch.launch(1, 5 * MS).driver(2, "free", MS).driver(2, "allocate", MS)

        assert not verdicts(repeat(50, body))


class TestRanking:
    def test_the_largest_gain_comes_first_and_not_the_longest_wait(self):
        sketch = repeat(20, lambda s: s.launch(1, 40 * MS).get(2, 4).work(3, 10 * MS))
        repeat(20, lambda s: s.work(4, 30 * MS).launch(5, US), sketch)
        found = sketch.trace().findings().query("severity == 'warning'")
        assert list(found.kind) == ["host_bound", "hidden_sync"]
        assert found.duration_ns.is_monotonic_increasing

    def test_a_small_specific_cause_does_not_hide_a_large_one_at_its_line(self):
        def body(sketch):
            sketch.driver(1, "allocate", 10 * MS).work(1, 200 * MS).launch(2, MS)
            sketch.driver(1, "free", 10 * MS)

        assert verdicts(repeat(10, body)) == [("host_bound", 1)]

    def test_a_remark_with_nothing_to_do_stays_in_the_frame_and_comes_last(self):
        sketch = Sketch().compile(1, "step").launch(1, 60 * MS).get(2, 1024)
        found = sketch.trace().findings()
        assert list(zip(found.kind, found.actionable, strict=True)) == [
            ("waiting_for_kernel", True),
            ("compile_time", False),
        ]
