"""Leaks and their healthy look-alikes, recorded from NumPy in a real IPython shell."""

import pytest
from ipykernel.compiler import XCachingCompiler
from support.diagnoses import MiB, memory_findings
from support.shells import fresh_shell, run
from support.sketch import EPOCH, US, Sketch

import cudaviz

PRELUDE = """
import collections, numpy as np
def make(size=4): return np.ones(size * 2**20, "u1")
def load_batch(size=4): return np.zeros(size * 2**20, "u1")
kept, log = [], make(0)
"""
# The bytes kept, in MiB, and the cells. The line to blame has `# <- cause`.
LEAKS = {
    "results": (24, "for i in range(6):\n b = load_batch()\n kept.append(b + 1)  # <- cause"),
    "three_rounds": (12, "for i in range(3):\n b = load_batch()\n kept.append(b + 1)  # <- cause"),
    "views": (
        20,
        "for i in range(5):\n b = make()\n c = b + 1  # <- cause\n kept += [c[:2]]",
    ),
    "inputs": (20, "for i in range(5):\n b = np.ones(2**19)  # <- cause\n kept += [b]\n b + 1"),
    "one_line": (16, "b = make()\nfor i in range(4): kept.append(np.invert(b + i))  # <- cause"),
    "sizes_vary": (
        21,
        "for n in (5, 2, 6, 1, 4, 3):\n b = load_batch(n)\n kept.append(b + 1)  # <- cause",
    ),
    "every_tenth_step": (
        16,
        "b = make()\nfor i in range(40):\n b = b + 1\n"
        " if i % 10 == 0: kept.append(b.copy())  # <- cause",
    ),
    "several_a_round": (
        32,
        "for i in range(4):\n b = load_batch()\n kept += [b + n for n in range(2)]  # <- cause",
    ),
    "in_a_step_function": (
        16,
        "def step(b):\n h = b * 2\n return h + 1  # <- cause\n"
        "b = make()\nfor i in range(4): kept.append(step(b))",
    ),
    "in_a_constructor": (
        16,
        "class Result:\n def __init__(self, b): self.b = b + 1  # <- cause\n"
        "for i in range(4):\n b = load_batch()\n kept.append(Result(b))",
    ),
    "in_a_loop_of_a_helper": (
        16,
        "def fit():\n for i in range(4):\n  b = load_batch()\n  kept.append(b + 1)  # <- cause",
        "fit()",
        "for i in range(50): load_batch()",
    ),
    "called_by_a_librarys_constructor": (
        16,
        "def rounds():\n for i in range(4):\n  b = load_batch()\n"
        "  kept.append(b + 1)  # <- cause\n  yield i",
        "collections.Counter(rounds())",
    ),
    "concatenation": (
        20,
        "for i in range(5):\n b = load_batch()\n log = np.concatenate([log, b * 2])  # <- cause",
    ),
    "joined_by_index": (
        20,
        "for i in range(5):\n b = load_batch()\n log = np.r_[log, b]  # <- cause",
    ),
    "joined_under_another_name": (
        20,
        "for i in range(5):\n b = load_batch()\n new = np.hstack([log, b])  # <- cause\n log = new",
    ),
    "computed_and_converted": (
        16,
        "for i in range(4):\n b = load_batch()\n kept.append((b + 1).astype('i1'))  # <- cause",
    ),
    "converted_results": (
        16,
        "b = make()\nfor i in range(4):\n b = b + 1\n kept.append(b.astype('i1'))  # <- cause",
    ),
    "input_deleted": (
        16,
        "for i in range(4):\n b = load_batch()\n kept.append(b + 1)  # <- cause\n del b",
    ),
    "input_given_to_a_call": (
        16,
        "def scale(b): return b * 2  # <- cause\n"
        "for i in range(4): kept.append(scale(load_batch()))",
    ),
    "multiples_of_one_array": (16, "b = make()\nfor i in range(4): kept.append(b * i)  # <- cause"),
    "copies_of_a_state": (
        16,
        "b = make()\nfor i in range(4):\n b = np.invert(b)\n kept.append(b.copy())  # <- cause",
    ),
    "results_of_whole_runs": (
        16,
        "def simulate():\n b = make()\n for i in range(9): b = b + 1  # <- cause\n return b\n"
        "for i in range(4): kept.append(simulate())",
    ),
    "joins_of_varied_batches": (
        21,
        "for n in (5, 2, 6, 1, 4, 3):\n b = load_batch(n)\n"
        " log = np.concatenate([log, b])  # <- cause\n scaled = log * 2",
    ),
    "rerun_with_lines_added_above": (
        12,
        *[f"{above}kept.append(np.ones(2**19))  # <- cause" for above in ("", "#\n", "make()\n")],
    ),
    "rerun_appends": (12, *["kept.append(np.ones(2**19))  # <- cause"] * 3),
    "rerun_shows": (16, *["grid = np.ones(2**19)  # <- cause\ngrid"] * 4),
    "rerun_joins": (16, *["log = np.append(log, make())  # <- cause"] * 4),
    "rerun_between_other_cells": (
        12,
        *["kept.append(np.ones(2**19))  # <- cause", "other = make()"] * 3,
    ),
}
HEALTHY = {
    "steady_loop": ("b = make()\nfor i in range(20):\n c = b + 1\n b = c * 2",),
    "two_rounds": ("for i in range(2):\n b = load_batch(16)\n kept.append(b + 1)",),
    "small_results": ("for i in range(200):\n b = load_batch()\n kept.append(b[:64].copy())",),
    "bounded_queue": (
        "kept = collections.deque(maxlen=5)\n"
        "for i in range(12):\n b = load_batch()\n kept.append(b + 1)",
    ),
    "cache_that_fills": (
        "cache = {}\nfor i in range(40):\n b = load_batch()\n"
        " if i % 4 not in cache: cache[i % 4] = b + 1",
    ),
    "model": ("weights = [make() for i in range(8)]",),
    "model_with_temporaries": ("for i in range(8): kept.append(np.ones(2**20).astype('f4'))",),
    "each_array_converted": (
        "arrays = [make() for i in range(8)]",
        "converted = [np.invert(b + 1) for b in arrays]",
    ),
    "model_beside_data_of_its_size": (
        "data = make(8)\n"
        "for i in range(8): kept.append(np.random.normal(0, 0.1, 2**20).astype('f4'))",
    ),
    "weights_drawn_beside_data_of_their_size": (
        "data = make(8)\nkept = [np.random.normal(0, 0.1, 2**20) for i in range(8)]",
    ),
    "images_widened_as_they_load": (
        "for i in range(8):\n image = make(1)\n kept.append(image.astype('f4'))",
    ),
    "sizes_that_rise_evenly": ("for n in range(1, 7):\n b = make(4 * n)\n c = b + 1",),
    "sizes_that_rise_beside_scratch": ("for n in range(1, 7):\n b = make(4 * n)\n c = make(8)",),
    "weights_replaced_once": (
        "kept = [make() for i in range(8)]",
        "for i in range(8):\n step = load_batch()\n kept[i] = kept[i] - step",
    ),
    "optimiser_state": (
        "weights = [make(n) for n in (4, 1, 8, 1, 4, 1)]",
        "for w in weights:\n step = w * 2\n kept.append(step + 1)",
    ),
    "forward_and_backward": (
        "for i in range(3):\n kept = []\n for n in range(5):\n  b = make()\n  kept += [b + 1]",
    ),
    "first_forward_pass": (
        "weights = [make(1) for i in range(6)]\nb = make()",
        "for w in weights:\n mixed = b * w[0]\n b = mixed + 1\n kept.append(b)",
    ),
    "sizes_that_double": ("for n in range(6):\n b = load_batch(2**n)\n c = b + 1",),
    "weights_converted_as_they_load": (
        "for i in range(8):\n w = load_batch()\n kept.append(w.astype('i1'))",
    ),
    "pyramid": (
        "level = make(64)\nfor i in range(4):\n blurred = level + 1\n"
        " level = blurred[::4].copy()\n kept.append(level)",
    ),
    "basis_of_varying_length": (
        "for length in (6, 8):\n kept = []\n for i in range(length):\n"
        "  b = make()\n  kept.append(b + 1)",
    ),
    "joins_of_growing_inputs": (
        "for n in (2, 4, 8, 16):\n b = load_batch(n)\n both = np.concatenate([b, b])",
    ),
    "stacks_of_growing_inputs": tuple(
        cell for n in (2, 4, 8) for cell in (f"b = make({n})", "both = np.vstack([b, b])")
    ),
    "rerun_rebinds": ("weights = [make() for i in range(4)]",) * 4,
    "rerun_joins_the_same": ("log = np.concatenate([make(), make(), make()])",) * 4,
    "one_helper_in_many_cells": tuple(f"{name} = make(8)" for name in "abcd"),
}


def leaks(cells):
    with fresh_shell() as shell:
        run(shell, PRELUDE)
        with cudaviz.record(host=True) as recording:
            run(shell, *cells)
    return recording.trace, memory_findings(recording.trace)


@pytest.mark.parametrize("name", LEAKS)
@pytest.mark.slow
def test_leak(name):
    size, *cells = LEAKS[name]
    trace, found = leaks(cells)
    (row,) = found.itertuples()
    assert (row.kind, row.severity, row.bytes) == ("leak", "warning", size * MiB)
    assert trace.stack(row.stack_id).query("user")["source"].iloc[-1].endswith("# <- cause")
    assert ("runs of its cell" in row.message) == name.startswith("rerun")


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.slow
def test_healthy(name):
    _, found = leaks(HEALTHY[name])
    assert set(found["severity"]) <= {"info"}


@pytest.mark.parametrize("name", ["__init__", "build_index", "step"])
@pytest.mark.parametrize("maker", ["load_batch", "next_input"])
@pytest.mark.parametrize(
    "cell",
    [
        "def f():\n b = g()\n kept.append(b * 2)\nfor i in range(8): f()",
        "def f():\n for i in range(8):\n  b = g()\n  kept.append(b * 2)\nf()",
    ],
)
def test_no_name_excuses_a_leak(cell, maker, name):
    cell = cell.replace("f()", f"{name}()").replace("g()", f"{maker}()")
    _, found = leaks([f"def {maker}(): return np.zeros(2**19)", cell])
    (row,) = found.itertuples()
    assert (row.kind, row.severity, row.bytes) == ("leak", "warning", 32 * MiB)


@pytest.mark.parametrize(
    ("kernel", "severity"), [("cupy_copy__float32_float16", "info"), ("cupy_add__f16", "warning")]
)
def test_its_kernel_tells_a_conversion_from_arithmetic(kernel, severity):
    sketch = Sketch(unit=MiB)
    for step in range(6):
        sketch.alloc(2, 900 + 8 * step, 8)
        if step:
            sketch.free(2, 900 + 8 * (step - 1), 8)
        sketch.alloc(3, 10 * step, 4).launch(3, 1000, kernel=kernel)
    (row,) = memory_findings(sketch.trace()).itertuples()
    assert (row.severity, row.line) == (severity, 3)


def test_a_leak_below_the_warning_size_is_info():
    _, found = leaks(["kept.append(make(1))"] * 3)
    assert list(found["severity"]) == ["info"]


def test_rounds_that_are_dealt_out_among_threads():
    sketch = Sketch(unit=MiB)
    for step in range(6):
        sketch.alloc(2, 900, 1, thread=step).alloc(3, 10 * step, 4, thread=step)
        sketch.free(1, 900, 1, thread=step)
    (row,) = memory_findings(sketch.trace()).itertuples()
    assert (row.severity, row.line, row.bytes) == ("warning", 3, 24 * MiB)


def test_rounds_before_the_trace_are_not_counted_as_one():
    sketch = Sketch(unit=MiB)
    for step in range(10):
        sketch.alloc(2, 900, 1).alloc(3, 10 * step, 4)
        sketch.free(1, 900, 1)
    (row,) = memory_findings(sketch.trace().between(EPOCH + 22 * US, None)).itertuples()
    assert row.message.endswith(
        "40 MiB in 10 blocks is still live after 4 or more rounds of its loop."
    )


@pytest.mark.parametrize(("cell_ids", "sizes"), [("aaaa", [22 * MiB]), ("abcd", [])])
def test_a_cell_that_is_run_again_with_other_numbers(cell_ids, sizes):
    with fresh_shell() as shell:
        run(shell, PRELUDE, "%load_ext cudaviz", "%cudaviz off")
        with cudaviz.record(host=True) as recording:
            for size, cell_id in enumerate(cell_ids, 4):
                shell.run_cell(f"kept.append(make({size}))", store_history=True, cell_id=cell_id)
    assert list(memory_findings(recording.trace)["bytes"]) == sizes


def verdicts_of_runs(cell):
    """For three runs of a cell: what its own recording finds, and what the notebook's does."""
    with fresh_shell(compiler_class=XCachingCompiler) as shell:
        run(shell, PRELUDE, "%load_ext cudaviz")
        shell.user_ns["record"], verdicts = cudaviz.record, []
        for _ in range(3):
            text = f"own = record()\n{cell}\nown.stop()"
            shell.run_cell(text, store_history=True, cell_id="a").raise_error()
            traces = shell.user_ns["own"].trace, shell.run_line_magic("cudaviz", "trace")
            found = [memory_findings(each).query("kind == 'leak'") for each in traces]
            verdicts.append([list(zip(f.severity, f.bytes // MiB, strict=True)) for f in found])
    return verdicts


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("kept = []\n" + LEAKS["results"][1], [("warning", 24)] * 3),
        ("log = make(0)\n" + LEAKS["concatenation"][1], [("warning", 20)] * 3),
        ("b = make()\nkept = [np.invert(b + i) for i in range(4)]", [("warning", 16)] * 3),
        ("kept = []\n" + HEALTHY["weights_converted_as_they_load"][0], [("info", 32)] * 3),
        (
            HEALTHY["weights_converted_as_they_load"][0],
            [("info", 32), ("info", 64), ("warning", 96)],
        ),
        ("kept.append(make())", [None, None, ("warning", 12)]),
        (
            "if not kept: kept = collections.deque(maxlen=4)\n"
            "for i in range(4):\n b = load_batch()\n kept.append(b + 1)",
            [("warning", 16), None, None],
        ),
    ],
)
@pytest.mark.slow
def test_a_runs_own_recording_and_the_notebooks_agree(cell, expected):
    assert verdicts_of_runs(cell) == [[[each] if each else []] * 2 for each in expected]
