"""A fix is worded for the library of its event, whatever became of the trace since."""

import gzip
import json
import re
import sys
from contextlib import nullcontext

import pytest
from cuda.bindings import driver
from support.paths import ALL_RECORDINGS, DATA, PYTORCH
from support.sketch import MS, US, MiB, Sketch

import cudaviz
from cudaviz import Trace
from cudaviz.analysis import advice
from cudaviz.analysis.advice.cupy import CuPy
from cudaviz.analysis.advice.neutral import Advice
from cudaviz.capture import _native
from cudaviz.formats import container
from cudaviz.trace.scrub import without_folders, without_source

SNAPSHOTS = sorted(PYTORCH.glob("*.pickle"))
PROFILE = PYTORCH / "profile.json.gz"
TINY_KERNELS = DATA / "gpu" / "time_many_tiny_kernels.cudaviz"
WORDS = {
    "cupy": r"\bcp\.|(?i:cupy)|free_all_blocks|\.get\(|\.set\(|set_limit",
    "torch": r"(?i:torch)|pin_memory|\.cpu\(",
}
CUPY_KERNEL = "cupy_add__float32_float32_float32"
TORCH_KERNEL = "void at::native::vectorized_elementwise_kernel<4>(int)"


def named(fix):
    return tuple(library for library, words in WORDS.items() if re.search(words, fix))


def advised(trace):
    """Kinds and lines, with the libraries that their fixes name."""
    rows = trace.findings().astype({"file": object}).fillna({"file": "", "line": 0}).itertuples()
    return {(row.kind, row.file, row.line, named(row.fix)) for row in rows}


def libraries_by_kind(trace):
    return sorted((row.kind, *named(row.fix)) for row in trace.findings().itertuples())


def tiny_kernels(kernel, sketch=None, line=1):
    sketch = sketch or Sketch()
    for _ in range(5000):
        sketch.launch(line, 2 * US, kernel=kernel)
    return sketch


def saved_and_loaded(trace, folder):
    trace.save(folder / "saved.cudaviz")
    return cudaviz.load(folder / "saved.cudaviz")


def through_perfetto(trace, folder):
    trace.to_perfetto(folder / "exported.json")
    return cudaviz.load(folder / "exported.json")


def scrubbed(trace, folder):
    return saved_and_loaded(Trace(without_folders(without_source(trace._tables))), folder)


def as_first_released(trace, folder):
    """Saved without the facts that say which library is whose."""
    tables = trace._tables
    processes = tables.stored("processes").drop_columns("library")
    container.save(tables.replace(processes=processes, pools=[]), folder / "older.cudaviz")
    return cudaviz.load(folder / "older.cudaviz")


@pytest.fixture(scope="module")
def others():
    """A trace of each library that has findings of its own."""
    return {"cupy": cudaviz.load(TINY_KERNELS), "torch": cudaviz.load(PROFILE)}


@pytest.fixture
def bare_profile(tmp_path):
    """A PyTorch profile with no stacks, no memory, and kernels that could be anyone's."""
    content = json.loads(gzip.decompress(PROFILE.read_bytes()))
    kept = ("kernel", "cuda_runtime", "cuda_driver", "gpu_memcpy")
    events = [event for event in content["traceEvents"] if event.get("cat") in kept]
    events = [event | {"name": "gemm"} if event["cat"] == "kernel" else event for event in events]
    (tmp_path / "bare.json").write_text(json.dumps(content | {"traceEvents": events}))
    return cudaviz.load(tmp_path / "bare.json")


@pytest.mark.slow
@pytest.mark.parametrize("path", [*ALL_RECORDINGS, *SNAPSHOTS, PROFILE], ids=lambda path: path.name)
def test_a_merge_keeps_each_findings_library(path, others):
    trace = cudaviz.load(path)
    is_pytorchs = path.parent == PYTORCH or "torch" in path.stem or "loader" in path.stem
    own, other = ("torch", "cupy") if is_pytorchs else ("cupy", "torch")
    expected = advised(trace)
    # The fix for another allocator's memory names those that it could be.
    assert all(names in ((), (own,)) or kind == "oom_outside_pool" for kind, *_, names in expected)
    assert advised(cudaviz.merge([trace])) == expected
    assert advised(cudaviz.merge([trace, trace])) == expected
    assert advised(cudaviz.merge([others[other], trace])) == expected | advised(others[other])


@pytest.mark.parametrize(
    "change", [saved_and_loaded, through_perfetto, scrubbed, as_first_released]
)
def test_a_profile_with_nothing_to_tell_it_by_keeps_its_library(
    bare_profile, others, change, tmp_path
):
    assert not len(bare_profile.allocator) and bare_profile.launches["file"].isna().all()
    merged = cudaviz.merge([bare_profile, others["cupy"]])
    for trace, libraries in ((bare_profile, ["torch"]), (merged, ["cupy", "torch"])):
        found = libraries_by_kind(change(trace, tmp_path))
        assert [names for kind, *names in found if kind == "launch_bound"] == [
            [library] for library in libraries
        ]


def test_one_process_gets_each_librarys_fix_at_its_own_line():
    sketch = tiny_kernels(CUPY_KERNEL, Sketch().alloc(1, 0, MiB), line=2).pause(MS)
    found = tiny_kernels(TORCH_KERNEL, sketch, line=3).trace().findings()
    assert dict(zip(found.line, map(named, found.fix), strict=True)) == {
        2: ("cupy",),
        3: ("torch",),
    }


def test_a_read_belongs_to_the_library_that_last_ran():
    sketch = Sketch().alloc(1, 0, MiB)
    for line, kernel in ((2, TORCH_KERNEL), (4, CUPY_KERNEL)):
        for _ in range(10):
            sketch.launch(line, MS, kernel=kernel).get(line + 1, 64 * MiB)
    found = sketch.trace().findings().query("kind == 'pageable_copy'")
    assert dict(zip(found.line, map(named, found.fix), strict=True)) == {
        3: ("torch",),
        5: ("cupy",),
    }


@pytest.mark.parametrize("change", [saved_and_loaded, scrubbed])
def test_a_stack_tells_the_library_where_the_kernel_does_not(change, tmp_path):
    sketch = Sketch().alloc(1, 0, MiB)
    with sketch.call(2, "forward", "/env/site-packages/torch/nn/modules/linear.py"):
        tiny_kernels("gemm", sketch)
    assert libraries_by_kind(change(sketch.trace(), tmp_path)) == [("launch_bound", "torch")]


def test_two_libraries_at_one_file_and_line_are_two_findings():
    traces = [tiny_kernels(kernel).trace() for kernel in (CUPY_KERNEL, TORCH_KERNEL, CUPY_KERNEL)]
    found = cudaviz.merge(traces).findings()
    assert dict(zip(map(named, found.fix), found.occurrences, strict=True)) == {
        ("cupy",): 10_000,
        ("torch",): 5000,
    }


def of_a_new_library():
    """A leak, a split segment, a refused request and tiny kernels."""
    pool = dict(pool="arena")
    sketch = Sketch(unit=MiB).add(
        "pools", name="arena", library="novel", draws_on="driver", splits_segments=True, process=0
    )
    sketch.cache(1, 0, 512, **pool).alloc(2, 0, 1, **pool).refuse(3, 600, limit=1000, **pool)
    for step in range(1, 9):
        sketch.grow(4, 1024 * step, 64, **pool).cache(5, 1024 * step + 512, 8, **pool)
    return tiny_kernels("novel::add", sketch, line=6).trace()


def test_a_library_that_has_no_file_gets_neutral_words():
    kinds = ("launch_bound", "leak", "oom_fragmentation", "split_segment")
    assert libraries_by_kind(of_a_new_library()) == [(kind,) for kind in kinds]


@pytest.mark.parametrize("base", [Advice, CuPy])
def test_a_library_is_one_file(tmp_path, monkeypatch, base):
    (tmp_path / "novel.py").write_text(
        f"from {base.__module__} import {base.__name__}\n"
        f"class Novel({base.__name__}):\n"
        "    fusable_kernels = 'add'\n"
        "    library, fuse, empty_cache = 'novel', 'Use novel.jit', 'novel.trim()'\n"
    )
    monkeypatch.setattr(advice, "__path__", [*advice.__path__, str(tmp_path)])
    advice.libraries.cache_clear()
    try:
        fixes = of_a_new_library().findings().set_index("kind")["fix"]
    finally:
        advice.libraries.cache_clear()
        del sys.modules[f"{advice.__name__}.novel"]
    assert "novel.jit" in fixes["launch_bound"]
    assert "novel.trim()" in fixes["split_segment"] and "novel.trim()" in fixes["oom_fragmentation"]
    assert fixes["leak"] == base.leak


@pytest.mark.parametrize(
    ("kernel", "words"), [("check", "while cudaviz is recording"), (TORCH_KERNEL, "In PyTorch")]
)
def test_a_fault_is_explained_for_its_kernels_library(kernel, words):
    fault = dict(error="CUDA_ERROR_ASSERT", generation=1, kernel=kernel, certain=True, time_ns=1)
    (fix,) = Sketch().alloc(1, 0, MiB).event("faults", 2, **fault).trace().findings()["fix"]
    assert words in fix


def fault_text(error, *kernels, through=None):
    sketch = Sketch().alloc(1, 0, MiB)
    fault = dict(error=f"CUDA_ERROR_{error}", certain=len(kernels) == 1, time_ns=1)
    with sketch.call(2, "run", f"/env/site-packages/{through}/a.py") if through else nullcontext():
        for generation, kernel in enumerate(kernels or [None], 1):
            sketch.event("faults", 2, **fault, generation=kernel and generation, kernel=kernel)
    (row,) = sketch.trace().findings().itertuples()
    return f"{row.message} {row.fix}"


@pytest.mark.parametrize(
    ("kernels", "through"),
    [
        ([], None),
        ([TORCH_KERNEL], None),
        ([CUPY_KERNEL, TORCH_KERNEL], None),
        (["cupy_take"], None),
        (["void cub::DeviceReduceKernel<int>(int*)"], None),
        (["nll_loss_forward_kernel"], "torch"),
        (["gather_kernel"], "cudf"),
        (["bincount_kernel"], "cupy"),
    ],
)
def test_a_librarys_kernel_is_not_to_be_compiled(kernels, through):
    text = fault_text("ASSERT", *kernels, through=through)
    assert "compile" not in text.lower()
    assert ("In PyTorch" in text) == (TORCH_KERNEL in kernels or through == "torch")


FAULTS = {
    "ILLEGAL_ADDRESS": "illegal memory access",
    "MISALIGNED_ADDRESS": "misaligned",
    "INVALID_ADDRESS_SPACE": "wrong address space",
    "LAUNCH_TIMEOUT": "timeout",
    "ASSERT": "failed assertion",
    "HARDWARE_STACK_ERROR": "corrupt stack",
    "ILLEGAL_INSTRUCTION": "illegal instruction",
    "INVALID_PC": "jump",
    "LAUNCH_FAILED": "exception on the device",
    "CONTAINED": "NVLink",
    "TENSOR_MEMORY_LEAK": "tensor memory",
    "MPS_CLIENT_TERMINATED": "MPS server",
    "EXTERNAL_DEVICE": "outside CUDA",
    "OF_A_LATER_CUDA": "fatal error",
}


@pytest.mark.parametrize("error", FAULTS)
def test_each_fatal_status_has_its_own_words(error):
    text = fault_text(error, "poke")
    assert FAULTS[error] in text
    assert ("trap" in text) == (error in ("ILLEGAL_INSTRUCTION", "LAUNCH_FAILED"))
    assert ("poke" in text) == (error not in ("MPS_CLIENT_TERMINATED", "EXTERNAL_DEVICE"))


def test_every_fatal_status_is_among_those():
    statuses = {driver.CUresult(status).name for status in _native.FATAL_STATUSES}
    assert statuses <= {f"CUDA_ERROR_{error}" for error in FAULTS}


def test_uploads_and_downloads_at_one_line_are_told_apart():
    sketch = Sketch().alloc(1, 0, MiB)
    for _ in range(10):
        sketch.copy(2, 64 * MiB, kind="host_to_device").copy(2, 64 * MiB, kind="host_to_device")
        sketch.launch(2, MS).get(2, 32 * MiB)
    (row,) = sketch.trace().findings().query("kind == 'pageable_copy'").itertuples()
    assert "64 MiB from pageable host memory 20 times and 32 MiB into" in row.message
    assert ".set(host)" in row.fix and ".get(out=host" in row.fix


def test_a_small_upload_is_not_called_a_fetch():
    sketch = Sketch({2: "scale = cp.asarray(float(step))"})
    for stream in (11, 12, 13, 14):
        sketch.launch(1, 20 * MS, stream).copy(2, 8, stream, kind="host_to_device")
    (fix,) = sketch.trace().findings().query("kind == 'hidden_sync'")["fix"]
    assert "Send the values once" in fix and "fetch" not in fix


def test_a_call_into_another_library_gets_no_advice_for_cupy():
    sketch = Sketch().alloc(1, 0, MiB)
    with sketch.call(2, "launch", "/env/site-packages/numba_cuda/numba/cuda/dispatcher.py"):
        for _ in range(10):
            sketch.launch(7, MS, kernel="axpy").get(8, 64 * MiB)
    assert libraries_by_kind(sketch.trace()) == [("pageable_copy",)]


@pytest.mark.parametrize("gemv", ["void gemv2T_kernel_val<int, double>(int)", "nvjet_hsh_64x8"])
@pytest.mark.parametrize("updates", [0, 1, 2])
def test_a_loop_that_calls_cublas_is_neither_captured_nor_fused_there(gemv, updates):
    sketch = Sketch().alloc(1, 0, MiB)
    for _ in range(3000):
        sketch.launch(2, 2 * US, kernel=gemv).launch(2, 2 * US, kernel="cupy_subtract")
        for _ in range(updates):
            sketch.launch(3, 2 * US, kernel=CUPY_KERNEL)
    (fix,) = sketch.trace().findings()["fix"]
    assert "capture" not in fix and "at train.py line 2 has to stay" in fix
    assert ("at train.py line 3 with `cp.fuse`" in fix) == ("fuse" in fix) == (updates > 1)
