"""A refused request beside other libraries' caches, and under PyTorch. Sizes are in MiB."""

import pytest
from support.paths import DATA
from support.several import with_libraries
from support.sketch import MiB, Sketch

import cudaviz
from cudaviz.analysis import ledger_verdict
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.oom_verdict import verdict

FULL = dict(device_total=16_000, device_free=500, other_process=0)
TORCHS_CALL, CUPYS_CALL = "torch.cuda.empty_cache()", "get_default_memory_pool().free_all_blocks()"


def new_sketch():
    return with_libraries(Sketch(file="a.py", unit=MiB))


def told(sketch):
    """The kind and the verdict, whose cause and fix the finding has too."""
    text, (row,) = (
        verdict(Analysis(sketch.tables())),
        sketch.trace().findings().query("severity == 'error'").itertuples(),
    )
    assert row.fix in text and text.split("Why: ")[1].split("\n")[0] in row.message
    return row.kind, text


@pytest.mark.parametrize(
    ("refused", "caching", "words", "fix"),
    [
        ("cupy", "torch", "PyTorch's cache has 10.7 GiB to give back", TORCHS_CALL),
        ("torch", "cupy", "CuPy's cache has 10.7 GiB to give back", CUPYS_CALL),
        ("torch", "jax", "JAX's pool has 10.7 GiB unused", "XLA_PYTHON_CLIENT_PREALLOCATE=false"),
        ("cupy", "rmm", "RMM's pool has 10.7 GiB unused", "initial_pool_size"),
    ],
)
def test_another_library_has_the_room(refused, caching, words, fix):
    sketch = new_sketch().grow(1, 0, 4_000, pool=refused)
    sketch.reserve(2, None if caching == "jax" else 5_000, 11_000, pool=caching)
    kind, text = told(sketch.refuse(9, 2_000, pool=refused, **FULL))
    assert kind == "oom_outside_pool" and f"The room is there: {words}." in text
    assert fix in text and ("No call frees" in text) == (caching in ("jax", "rmm"))


def test_a_small_cache_that_would_do_is_named_beside_the_arrays():
    sketch = new_sketch().grow(1, 0, 14_000).cache(2, 20_000, 1_000, pool="torch")
    kind, text = told(sketch.refuse(9, 1_200, **FULL))
    assert kind == "oom_full" and f"call {TORCHS_CALL}. Or free at least 700 MiB" in text


def test_only_whole_free_segments_can_go_back():
    sketch = new_sketch().grow(1, 0, 4_000).cache(2, 5_000, 10_000, pool="torch")
    sketch.alloc(3, 5_000, 1, pool="torch").cache(2, 20_000, 1_000, pool="torch")
    _, text = told(sketch.refuse(9, 2_000, **FULL))
    assert "only a part is there: PyTorch's cache has 1,000 MiB to give back" in text


def test_two_caches_may_be_needed_and_a_call_comes_before_a_restart():
    sketch = new_sketch().reserve(1, None, 9_000, pool="jax").cache(2, 0, 3_000)
    sketch.cache(3, 5_000, 3_000, pool="torch").refuse(9, 5_000, pool="numba", **FULL)
    _, text = told(sketch)
    assert TORCHS_CALL in text and CUPYS_CALL in text and "XLA" not in text


@pytest.mark.parametrize(
    ("where", "figures"),
    [
        ({}, dict(limit=5_000)),
        ({}, dict(limit=1_000)),
        ({}, dict(device_free=3_000)),
        ({}, dict(device_free=3_000, reserved=7_000)),
        (dict(device=1), {}),
        (dict(process=1), {}),
    ],
    ids=[
        "limit",
        "above the limit",
        "unseen limit",
        "gaps under one",
        "another GPU",
        "another process",
    ],
)
def test_a_cache_that_would_not_help_is_not_named(where, figures):
    sketch = new_sketch().grow(1, 0, 4_000).cache(2, 5_000, 8_000, pool="torch", **where)
    _, text = told(sketch.refuse(9, 2_000, **FULL | figures))
    assert "PyTorch" not in text and "empty_cache" not in text


def test_a_pool_whose_blocks_are_unknown_is_not_taken_for_empty():
    sketch = new_sketch().reserve(1, 0, 11_000, pool="rmm").refuse(9, 2_000, **FULL)
    assert "RMM's pool" not in verdict(Analysis(sketch.tables(lacks={"blocks_of_rmm": "Too old."})))


def test_the_pool_that_it_draws_on_is_not_another():
    sketch = new_sketch().add("pools", name="own", library="cupy", draws_on="rmm", process=0)
    sketch.reserve(1, 0, 11_000, pool="rmm").refuse(9, 2_000, pool="own", **FULL)
    assert "RMM's pool" not in told(sketch)[1]


def test_another_librarys_live_arrays_are_no_cache():
    sketch = new_sketch().grow(1, 0, 4_000).grow(2, 5_000, 11_000, pool="torch")
    _, text = told(sketch.refuse(9, 2_000, **FULL))
    assert "10.7 GiB of it in PyTorch's live arrays" in text and "room" not in text
    assert "Free 1.46 GiB of PyTorch's arrays" in text


def test_a_second_cupy_pool_in_a_recording():
    trace = cudaviz.load(DATA / "gpu" / "memory_another_pool_has_it_cached.cudaviz")
    text = verdict(trace._tables)
    assert "The room is there: another CuPy pool's cache has" in text and "default" not in text


@pytest.mark.parametrize(
    ("package", "fix"),
    [("cupy_backends", "PyTorch's cache has 7.81 GiB"), ("jaxlib", "Free arrays or use smaller")],
)
def test_a_request_that_no_pool_saw(package, fix):
    sketch = new_sketch().cache(1, 0, 8_000, pool="torch").grow(2, None, 500, pool="jax")
    for part, size in dict(free=2, live_arrays=500, cached_releasable=8_000).items():
        sketch.add("ledger", part=part, bytes=size * MiB, device=0)
    text = ledger_verdict.verdict(Analysis(sketch.tables()), "a.py line 9", package, True)
    assert "500 MiB in JAX's arrays, 7.81 GiB cached by PyTorch's pools" in text
    assert f"To make it fit: {fix}" in text and TORCHS_CALL in text
    assert ("If its pool may still grow" in text) == (package == "jaxlib")


def with_graphs(*paths, **figures):
    """100 blocks of 20 MiB in all, which these results hold."""
    sketch = new_sketch()
    for n in range(100):
        path, place = paths[n % len(paths)], dict(addr=20 * n * MiB, bytes=20 * MiB, device=0)
        sketch.grow(5, 20 * n, 20, pool="torch")
        sketch.add("holders", kind="graph", path=path, pool="torch", file="a.py", line=5, **place)
    figures = dict(device_total=80_000, device_free=70_000, used=2_000) | figures
    return sketch.refuse(5, 16, pool="torch", **figures)


@pytest.mark.parametrize(
    "figures",
    [
        dict(reserved=2_000, limit=2_010),
        dict(reserved=2_040, limit=2_050),
        dict(reserved=2_000, limit=2_018),
        dict(reserved=2_040, device_total=2_600, device_free=4),
    ],
    ids=["limit", "gaps", "a segment is larger than its request", "full card"],
)
@pytest.mark.parametrize(
    "path", ["losses[{}]", 'error.__traceback__.tb_frame.f_locals["losses"][{}]', 'losses[{}]["l"]']
)
def test_results_that_keep_their_graphs(path, figures):
    sketch = with_graphs(*map(path.format, range(25)), **figures)
    text = verdict(Analysis(sketch.tables()))
    assert "25 items of `losses` hold 1.95 GiB of activations through their graphs." in text
    assert "To make it fit: Keep `.item()` of each number in `losses`" in text
    assert "fragmentation" not in text and "tb_frame" not in text
    errors = sketch.trace().findings().query("severity == 'error'")
    assert errors["kind"].tolist() == ["oom_pool_limit" if "limit" in figures else "oom_full"]
    assert "Free -" not in errors["fix"][0]


def test_one_graph_is_what_training_needs():
    text = verdict(Analysis(with_graphs("loss", limit=2_010).tables()))
    assert "`loss` holds 1.95 GiB of activations through its graph." in text
    assert ".item()" not in text and "set_per_process_memory_fraction" in text
