"""The cause of a refused request, from its figures. Sizes are in MiB."""

import pytest
from support.diagnoses import MiB, memory_warnings
from support.sketch import Sketch

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.oom_verdict import verdict

CARD = dict(device_total=16_000, other_process=0)


def new_sketch():
    return Sketch(file="a.py", unit=MiB)


@pytest.mark.parametrize(
    ("kind", "size", "figures", "words"),
    [
        ("oom_too_large", 32_000, dict(device_free=11_500), "freeing others cannot help"),
        ("oom_too_large", 15_900, dict(device_free=11_500), "if it were empty"),
        ("oom_too_large", 16_000, dict(device_free=11_500, limit=8_000), "2 times the pool's"),
        ("oom_pool_limit", 2_000, dict(device_free=11_500, limit=5_000), "Free 1,000 MiB"),
        ("oom_pool_limit", 2_000, dict(device_free=500, limit=5_000), "no room for a higher"),
        ("oom_pool_limit", 2_000, dict(device_free=11_500), "a limit of its own"),
        ("oom_fragmentation", 2_000, dict(device_free=500, reserved=15_000), "not in one piece"),
        ("oom_outside_pool", 2_000, dict(device_free=1_500, driver=14_000), "9.77 GiB outside"),
        ("oom_other_process", 2_000, dict(device_free=1_500, other_process=10_000), "9.77 GiB"),
        ("oom_full", 12_000, dict(device_free=11_500), "at least 500 MiB"),
        # Freeing a workspace of 64 MiB would just do, but it is not what fills the card.
        ("oom_full", 11_450, dict(device_free=11_436, driver=4_064), "take 3.91 GiB"),
    ],
)
def test_cause(kind, size, figures, words):
    sketch = new_sketch().grow(3, 0, 4_000).refuse(9, size, **CARD | figures)
    (row,) = memory_warnings(sketch.trace())
    assert (row.kind, row.severity, row.line, row.bytes) == (kind, "error", 9, size * MiB)
    assert "3.91 GiB from a.py line 3" in row.message
    assert words in row.message + row.fix
    assert words in verdict(Analysis(sketch.tables()))


def test_fragmentation_names_the_segment_and_what_splits_it():
    sketch = (
        Sketch(file="a.py", unit=MiB).cache(2, 0, 768).alloc(4, 100, 128).refuse(9, 768, limit=1024)
    )
    (row,) = memory_warnings(sketch.trace())
    assert row.kind == "oom_fragmentation"
    assert "the largest free piece is 540 MiB" in row.message
    assert "segment from a.py line 2" in row.message
    assert "Free the array from a.py line 4" in row.fix


def test_a_pool_that_draws_on_another_allocator_is_not_outside_itself():
    sketch = new_sketch().reserve(1, 0, 15_000, pool="driver").grow(1, 0, 15_000)
    sketch.refuse(9, 2_000, device_free=500, driver=15_000, **CARD)
    assert [row.kind for row in memory_warnings(sketch.trace())] == ["oom_full"]


def test_a_second_pool_is_named_by_its_line():
    sketch = new_sketch().cache(5, 0, 14_000).grow(6, 20_000, 1_000)
    sketch.refuse(9, 2_000, used=1_000, reserved=1_000, device_free=500, driver=15_000, **CARD)
    (row,) = memory_warnings(sketch.trace())
    assert "outside the pool (13.7 GiB from a.py line 5)" in row.message


def test_failures_of_one_line_and_cause_are_one_finding():
    sketch = new_sketch().grow(1, 0, 100)
    for size, line in ((50, 9), (60, 9), (60, 10), (500, 10)):
        sketch.refuse(line, size, limit=128)
    found = {(row.kind, row.line, row.occurrences) for row in memory_warnings(sketch.trace())}
    assert found == {("oom_pool_limit", 9, 2), ("oom_pool_limit", 10, 1), ("oom_too_large", 10, 1)}


def test_the_verdict_groups_holders_and_says_what_release_would_free():
    sketch = new_sketch().grow(1, 0, 120).refuse(9, 50, limit=128)
    held = [("variable", f"kept[{n}]", 30) for n in range(3)] + [("output_history", "Out[2]", 30)]
    sketch.rows["holders"] = [
        dict(kind=kind, path=path, bytes=size * MiB, pool="cupy", device=0)
        for kind, path, size in held
    ]
    text = verdict(Analysis(sketch.tables()))
    assert "90 MiB  kept[*] (3 blocks)" in text
    assert "30 MiB  Out[2] (output history)" in text
    assert "%cudaviz release would free 30 MiB" in text


def test_no_failure_has_no_verdict():
    assert verdict(Analysis(new_sketch().grow(1, 0, 1).tables())) is None


def test_a_leak_that_the_failure_unwound_is_still_found():
    sketch = new_sketch()
    for step in range(4):
        sketch.alloc(2, 900, 1).grow(3, 100 * step, 30)
        sketch.free(1, 900, 1)
    sketch.refuse(3, 30, limit=128)
    for step in range(4):
        sketch.free(1, 100 * step, 30)
    found = [(row.kind, row.line) for row in memory_warnings(sketch.trace())]
    assert found == [("oom_pool_limit", 3), ("leak", 3)]
