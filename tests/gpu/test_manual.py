"""Each example in docs/findings.md runs as written, and gets its finding at the marked line."""

import contextlib
import re
import runpy
import traceback

import cupy as cp
import pandas as pd
import pytest
from gpu.cases import _pool, _sync
from support.paths import CHECKOUT

import cudaviz

PAGE = (CHECKOUT / "docs/findings.md").read_text()
EXAMPLES = {
    marked[1]: (language, code)
    for language, code in re.findall(r"```(python|cuda)\n(.*?)```", PAGE, re.DOTALL)
    if (marked := re.search(r"  (?:#|//) ([a-z_]+)(:|$)", code, re.MULTILINE))
    and f"[`{marked[1]}`]" in PAGE
}
IMPORTS = """
import multiprocessing, random, time
from concurrent.futures import ThreadPoolExecutor
import cupy as cp, cupyx, cupyx.scipy.ndimage, numpy as np
from gpu.cases import _kernel, _ms, _spinner

def busy(ms):
    spin = _spinner()
    return lambda values: (spin((1,), (1,), _ms(ms)), values)[1]

def noise(*shape, xp=cp):
    return xp.random.random(shape).astype("float32")
"""
# What each example takes for granted.
OF_TIME = {
    "host_bound": "tables, weights = noise(10, 20_000, 16, xp=np), noise(16, 256)",
    "launch_bound": "x = noise(1000)",
    "scalar_work": "field = noise(1000)",
    "hidden_sync": """
step, values, total = busy(20), noise(4096), cp.zeros(())
mask = values > 0.5""",
    "round_trip": "state = noise(2**20)",
    "pageable_copy": "result = noise(2**26)",
    "repeated_upload": "field, weights = noise(2**21), noise(2**21, xp=np)",
    "waiting_for_kernel": """
frames, denoise, save = noise(5, 1024, xp=np), busy(15), lambda _: time.sleep(0.012)""",
    "pool_churn": "signal, power = noise(2**25), noise(2**25)",
    "compile_time": "x, gains = cp.ones(8), [random.random() for _ in range(5)]",
    "default_stream_barrier": "step, values, counter = busy(20), None, cp.zeros(1)",
    "shared_stream": "solve, tiles = busy(20), noise(8, 16, xp=np)",
    "unfused": "x = noise(2**25)",
    "precision_promotion": "",
    "real_fft": "image, transfer = noise(4096, 4096), noise(4096, 4096)",
    "small_grid": "",
    "slow_kernel": "n = 8192; x, y = noise(n, n), noise(n, n); launch = (n // 256, n), (256,)",
}
OF_MEMORY_AND_ERRORS = {
    "leak": "field, probes = noise(2**20), []",
    "temporaries": "points, probes = noise(4096, 16), noise(2048, 16)",
    "stale_array": "video, dark = np.ones((512, 512, 512), 'f'), noise(512, 512)",
    "split_segment": "",
    "stream_cache": "batches, step = np.ones((6, 2**24), 'f'), cp.cos",
    "oom_too_large": "",
    "assertion": "labels, classes = cp.arange(32, dtype='i'), 10; launch = (1,), (32,)",
    "fatal_fault": "poke, data = _kernel('poke'), noise(8)",
    "bad_launch": """
scale = cp.RawKernel('extern "C" __global__ void scale(float* x, int n) {}', 'scale')
x, n = noise(128), 128""",
    "forked_cuda": "",
    "nan": "logits = 200 * noise(64, 10)",
    "bad_argument": "fill, out = _kernel('fill'), noise(256)",
    "out_of_bounds": "fill = _kernel('fill')",
    "wrapped_index": "",
    "aliased_output": "x = noise(2**20)",
    "host_race": """
batches, step = noise(4, 2**20, xp=np), busy(20)
pinned = cupyx.empty_pinned(2**20, 'f')""",
    "stream_race": "",
}
KERNELS = {
    "slow_kernel": ("const float* x, float* y, int n", "x, y, cp.int32(n)"),
    "assertion": ("const int* labels, int classes", "labels, cp.int32(classes)"),
}
# One run of these costs too little.
REPEATED = "unfused real_fft small_grid slow_kernel"
CHECKED = "bad_argument out_of_bounds wrapped_index aliased_output host_race stream_race"
RAISING = "oom_too_large assertion fatal_fault bad_launch forked_cuda nan " + CHECKED


def as_python(kind):
    language, code = EXAMPLES[kind]
    if language == "python":
        return code
    parameters, arguments = KERNELS[kind]
    source = f'extern "C" __global__ void example({parameters}) {{\n{code}}}'
    kernel = f"cp.RawKernel({source!r}, 'example')"
    return f"example = {kernel}\nexample(*launch, ({arguments}))  # {kind}\n"


def check(kind, given, folder, keep):
    (folder / "given.py").write_text(IMPORTS + given)
    (path := folder / f"{kind}.py").write_text(code := as_python(kind))
    allowed = contextlib.suppress(*[Exception] * (kind in RAISING.split()))
    options = dict(checks=kind in CHECKED.split(), nans=kind == "nan")
    names = runpy.run_path(str(folder / "given.py"))
    _sync()
    with allowed, cudaviz.record(**options) as recording:
        # The names keep the example's arrays alive.
        for _ in range(100 if kind in REPEATED.split() else 1):
            names |= runpy.run_path(str(path), names)
        _sync()
    trace = keep(recording.trace, f"example_{kind}")
    found = trace.findings()
    print(kind, found[["kind", "severity", "file", "line", "saves_ns"]].to_string(), sep="\n")
    marked = code[: code.index(f"  # {kind}")].count("\n") + 1
    # Where the line calls a helper, the finding is inside that.
    own = found[found["kind"] == kind]
    frames = pd.concat([own, *map(trace.stack, own["stack_id"].dropna())])
    assert marked in set(frames["line"][frames["file"] == str(path)])


def test_every_example_is_run():
    assert EXAMPLES.keys() == OF_TIME.keys() | OF_MEMORY_AND_ERRORS.keys()


@pytest.mark.parametrize("kind", OF_MEMORY_AND_ERRORS)
def test_an_example_about_memory_or_an_error(kind, tmp_path, keep):
    check(kind, OF_MEMORY_AND_ERRORS[kind], tmp_path, keep)


# They share a process to pay for its start once.
@pytest.mark.exclusive
def test_the_examples_about_time(tmp_path, keep):
    failures = []
    for kind, given in OF_TIME.items():
        try:
            check(kind, given, tmp_path, keep)
        except Exception:
            failures.append(f"{kind}: {traceback.format_exc()}")
        cp.fft.config.get_plan_cache().clear()
        _pool().free_all_blocks()
    assert not failures, "\n".join(failures)
