"""PyTorch's allocator, backward passes and compiles, against PyTorch's own figures."""

import os
import sys
import threading
import time

import pytest
from gpu import library_programs
from gpu.library_programs import MiB, needs
from support import library_diagnoses
from support.library_diagnoses import HEALTHY, LEAKING, TRAINING, at_the_end, warnings_of

import cudaviz
from cudaviz.capture import _native

pytestmark = needs("torch", "torchvision")
EXPANDABLE, ASYNC = "expandable_segments:True", "backend:cudaMallocAsync"


def imported(setting=""):
    if setting:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
    import torch

    return torch


def here():
    return sys._getframe(1).f_lineno


def check_figures(trace):
    stats, summary = sys.modules["torch"].cuda.memory_stats(), trace.summary()
    for ours, theirs in (("used", "allocated"), ("reserved", "reserved")):
        assert summary[f"peak_{ours}_bytes"] == stats[f"{theirs}_bytes.all.peak"]
        assert summary[f"final_{ours}_bytes"] == stats[f"{theirs}_bytes.all.current"]


@pytest.mark.parametrize(
    ("name", "setting"), [*((name, "") for name in HEALTHY), ("resnet_training", EXPANDABLE)]
)
def test_a_healthy_program_has_pytorchs_figures_and_the_users_lines(keep, name, setting):
    with cudaviz.record() as recording:
        imported(setting)
        alive = getattr(library_programs, name)()
    trace = keep(recording.trace, f"torch_{name}{'_expandable' * bool(setting)}")
    check_figures(trace)
    events = trace.allocator.query("pool == 'torch'")
    count = sys.modules["torch"].cuda.memory_stats()["allocation.all.allocated"]
    assert (events.action == "alloc").sum() == count, alive
    assert not events.inferred.any() and events.query("action == 'alloc'").line.notna().all()
    assert trace.info.has_expandable_segments == bool(setting)
    library_diagnoses.check_healthy(trace)
    if name in TRAINING:
        library_diagnoses.check_backward(trace)


def test_leaks_are_found_and_their_fixes_work(keep):
    torch = imported()
    traces = []
    for name in LEAKING:
        for fixed in (False, True):
            torch.cuda.empty_cache()
            with cudaviz.record() as recording:
                alive = getattr(library_programs, name)(fixed)
            del alive
            traces.append((keep(recording.trace, f"torch_{name}{'_fixed' * fixed}"), fixed))
    for trace, fixed in traces:
        (library_diagnoses.check_healthy if fixed else library_diagnoses.check_leaking)(trace)


def test_a_refused_request_has_its_verdict(keep):
    torch = imported()
    with pytest.raises(torch.OutOfMemoryError) as caught, cudaviz.record() as recording:
        library_programs.graphs_kept_under_a_limit()
    trace = keep(recording.trace, "torch_graphs_kept_under_a_limit")
    (verdict,) = caught.value.__notes__
    print(verdict, trace.ooms.T, sep="\n")
    (oom,) = trace.ooms.itertuples()
    assert (oom.pool, oom.limit_bytes // MiB) in {("torch", 1024), ("torch", 1023)}
    assert oom.reserved_bytes == torch.cuda.memory_reserved()
    assert {"oom_pool_limit", "leak"} <= set(warnings_of(trace).kind)
    assert "`losses" in verdict and ".item()" in verdict


@pytest.mark.parametrize("setting", ["", EXPANDABLE])
def test_older_tensors_streams_and_pytorchs_own_history(setting):
    torch = imported(setting)
    side = torch.cuda.Stream()
    torch.cuda.memory._record_memory_history(stacks="python")
    older, going = torch.ones(300, 1024, 64, device="cuda"), torch.ones(40 * MiB, device="cuda")
    with cudaviz.record() as recording:
        with torch.cuda.stream(side):
            newer, line = torch.ones(512, 4096, dtype=torch.bfloat16, device="cuda"), here()
        del going
        torch.cuda.empty_cache()
    trace = recording.trace
    check_figures(trace)
    first, second = at_the_end(trace).itertuples()
    assert (first.addr, first.shape, first.dtype) == (older.data_ptr(), (300, 1024, 64), "float32")
    assert (second.addr, second.line, second.dtype) == (newer.data_ptr(), line, "bfloat16")
    handles = trace.streams.set_index("id").handle
    assert (handles[first.stream], handles[second.stream]) == (0, side.cuda_stream)
    assert not trace.allocator.query("pool == 'torch'").inferred.any()
    assert not trace.summary()["peak_unfollowed_bytes"]
    history = torch.cuda.memory._snapshot()["device_traces"][0]
    assert sum(entry["action"] == "alloc" for entry in history) == 3


def test_the_async_backend_gives_what_the_driver_shows():
    torch = imported(ASYNC)
    with cudaviz.record() as recording:
        torch.ones(8 * MiB, device="cuda")
        kept, line = torch.ones(16 * MiB, device="cuda"), here()
    (block,) = at_the_end(recording.trace).itertuples()
    assert (block.pool, block.bytes, block.line) == ("torch", kept.nbytes, line)
    assert "cudaMallocAsync" in recording.trace.summary()["lacks"]


def test_without_the_hook_its_counters_and_the_driver_stand_in():
    torch = imported()
    _native.watch_torch_allocator = lambda: False
    with cudaviz.record() as recording:
        torch.ones(32 * MiB, device="cuda")
        kept, line = torch.ones(16 * MiB, device="cuda"), here()
    check_figures(recording.trace)
    events = recording.trace.allocator.query("pool == 'torch'")
    assert events.query("action == 'alloc'").inferred.all(), kept
    assert events.query("action == 'segment_alloc'").line.tolist() == [line - 1]
    assert "cannot follow the blocks" in recording.trace.summary()["lacks"]


@pytest.mark.parametrize("is_by_call", [False, True])
def test_a_trace_says_that_the_cache_was_off(is_by_call):
    if not is_by_call:
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    torch = imported()
    with cudaviz.record() as recording:
        torch.cuda.init()
        torch.cuda.caching_allocator_enable(not is_by_call)
        kept = torch.ones(16 * MiB, device="cuda")
    summary = recording.trace.summary()
    assert "does not use its caching allocator" in summary["lacks"]
    assert summary["peak_reserved_bytes"] == kept.nbytes


def test_a_capture_goes_on_while_a_refusal_is_measured():
    torch = imported()
    graph, values = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
    values += 1
    with cudaviz.record() as recording, torch.cuda.stream(torch.cuda.Stream()):
        values += 1
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**40, device="cuda")
        graph.capture_begin()
        time.sleep(0.5)
        values += 1
        graph.capture_end()
        graph.replay()
    assert values.eq(4).all().item() and len(recording.trace.ooms) == 1


def test_pinned_memory():
    torch = imported()
    torch.cuda.init()
    with cudaviz.record() as recording:
        kept, line = torch.empty(16 * MiB, pin_memory=True), here()
        torch.empty(8 * MiB, pin_memory=True)
    events = recording.trace.allocator.query("pool == 'torch_pinned'")
    print(events.to_string())
    segments = events.query("action == 'segment_alloc'")
    assert [*zip(segments.bytes, segments.line, strict=True)] == [
        (64 * MiB, line),
        (32 * MiB, line + 1),
    ]
    assert len(segments) == len(events), kept
    with cudaviz.record() as later:
        pass
    assert later.trace.baseline.query("pool == 'torch_pinned'").bytes.sum() == 96 * MiB
    assert not recording.trace.summary()["peak_used_bytes"]


def test_graphs_custom_functions_and_backward_passes_side_by_side():
    torch = imported()

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(_, values):
            return values * 2

        @staticmethod
        def backward(_, gradient):
            lines.append(here() + 1)
            return gradient * 2

    def train():
        for _ in range(200):
            (torch.ones(4096, device="cuda", requires_grad=True) ** 2).sum().backward()

    lines, graph = [], torch.cuda.CUDAGraph()
    with cudaviz.record() as recording:
        weights = torch.ones(MiB, device="cuda", requires_grad=True)
        _, line = torch.autograd.grad(Double.apply(weights).sin().sum(), weights), here()
        launches = recording.trace.launches
        with torch.cuda.graph(graph):
            result = weights.detach() * 3 + 1
        graph.replay()
        threads = [threading.Thread(target=train) for _ in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert set(launches[launches.thread != os.getpid()].line) == {line, *lines}
    assert result.eq(4).all().item() and recording.trace.launches.line.notna().all()
    assert result.data_ptr() in set(at_the_end(recording.trace).addr)


def test_blocks_are_followed_while_and_after_torch_profiler_has_cupti():
    torch = imported()
    with cudaviz.record() as recording:
        with torch.profiler.profile(profile_memory=True) as profile:
            during = torch.ones(16 * MiB, device="cuda")
        after = torch.ones(32 * MiB, device="cuda")
        del during
        torch.cuda.empty_cache()
    check_figures(recording.trace)
    assert at_the_end(recording.trace).addr.tolist() == [after.data_ptr()]
    assert max(event.device_memory_usage for event in profile.events()) == 64 * MiB


@needs("triton")
def test_compiled_code_is_not_the_users_and_its_compiles_are_recorded(keep, tmp_path):
    os.environ.update(
        TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "built"),
        TRITON_CACHE_DIR=str(tmp_path / "kernels"),
        TORCHINDUCTOR_COMPILE_THREADS="1",
    )
    with cudaviz.record() as recording:
        torch = imported()
        compiled = torch.compile(_activation, fullgraph=True)
        weights = torch.ones(MiB, device="cuda", requires_grad=True)
        for _ in range(3):
            loss, forward = compiled(weights), here()
            _, backward = loss.backward(), here()
    trace = keep(recording.trace, "torch_compiled")
    print(trace.compiles.to_string(), trace.time_account().head(12).to_string(), sep="\n")
    assert set(trace.launches.file) == set(trace.allocator.file.dropna()) == {__file__}
    named = trace.compiles.set_index("name").line
    assert (named["_activation"], named["backward"]) == (forward, backward)
    generated = trace.launches[trace.launches.kernel.str.startswith("triton_")]
    assert backward in set(generated.line)


@needs("triton")
def test_a_function_that_is_compiled_for_each_shape(keep):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch = imported()
    compiled = torch.compile(_activation, dynamic=False)
    with cudaviz.record() as recording:
        for size in range(100, 105):
            _, line = compiled(torch.ones(size, device="cuda")), here()
    findings = warnings_of(keep(recording.trace, "torch_compiled_for_each_shape"))
    (finding,) = findings.query("kind == 'compile_time'").itertuples()
    assert finding.line == line and "dynamic=True" in finding.fix


def _activation(values):
    return (values.sin() * values).sum()


@needs("triton")
def test_tritons_compiles(tmp_path):
    global tl
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
    torch = imported()
    import triton
    import triton.language as tl

    @triton.jit
    def fill(values, size: tl.constexpr):
        tl.store(values + tl.arange(0, size), 1.0)

    values = torch.zeros(4096, device="cuda")
    with cudaviz.record() as recording:
        for size in (32, 64, 128, 256, 512, 512):
            _, line = fill[(1,)](values, size), here()
    compiles = recording.trace.compiles.query("name == 'fill'")
    assert compiles.line.tolist() == [line] * 5 and not compiles.cached.any()
    assert warnings_of(recording.trace).query("kind == 'compile_time'").line.tolist() == [line]
