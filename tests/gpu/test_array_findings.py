"""Waste of memory and of traffic is found, and following the advice gains what it says."""

import traceback

import cupy as cp
import pytest
from gpu import array_programs
from gpu.cases import _pool
from support.array_diagnoses import (
    HARD_TO_DELETE,
    LEAKING,
    LOOKALIKES,
    OF_TIME,
    WASTEFUL,
    array_findings,
    check_deletion,
    check_leaking,
    check_lookalike,
    check_mended,
    check_sorting,
    check_wasteful,
)
from support.processes import command
from support.shells import fresh_shell, run, run_failing

import cudaviz

STAGES = "raw = cp.ones(2**27, 'f4')\nlevel = raw - 1\nsize = cp.abs(level)\nroot = cp.sqrt(size)"


def recorded(keep, name, fixed=False):
    _pool().free_all_blocks()
    with cudaviz.record() as recording:
        alive = getattr(array_programs, name)(**dict(fixed=True) if fixed else {})
    del alive
    return keep(recording.trace, f"arrays_{name}{'_fixed' * fixed}")


def check_with_its_fix(keep, name):
    before, after = recorded(keep, name), recorded(keep, name, fixed=True)
    found = check_wasteful(before, name)
    check_mended(after, name)
    if name.startswith("stages") and before.ooms.empty:
        gained = before.summary()["peak_used_bytes"] - after.summary()["peak_used_bytes"]
        assert found["saves_bytes"].sum() == pytest.approx(gained, rel=0.1)
    assert after.ooms.empty


@pytest.mark.parametrize("name", [name for name in WASTEFUL if name not in OF_TIME])
def test_waste_of_memory(keep, name):
    check_with_its_fix(keep, name)


# They share a process to pay for its start once.
@pytest.mark.exclusive
def test_waste_of_time(keep):
    failures = []
    for name in OF_TIME:
        try:
            check_with_its_fix(keep, name)
        except Exception:
            failures.append(f"{name}: {traceback.format_exc()}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_wasteful(keep, name):
    check_lookalike(recorded(keep, name), name)


@pytest.mark.parametrize("name", LEAKING)
def test_what_piles_up_and_is_never_used(keep, name):
    check_leaking(recorded(keep, name), name)


@pytest.mark.parametrize("name", HARD_TO_DELETE)
def test_a_deletion_is_worded_so_that_it_breaks_nothing(keep, name):
    check_deletion(recorded(keep, name), name)


def test_a_second_peak_caps_the_gain(keep):
    before, after = (recorded(keep, "broadcast_before_a_second_peak", f) for f in (False, True))
    gained = before.summary()["peak_used_bytes"] - after.summary()["peak_used_bytes"]
    assert array_findings(before)["saves_bytes"].sum() == pytest.approx(gained, rel=0.01)


def test_a_refused_sort_names_its_copy_and_its_workspace(keep):
    with cudaviz.record() as recording, pytest.raises(MemoryError):
        array_programs.sorting()
    check_sorting(keep(recording.trace, "arrays_sorting"))


def test_a_later_cell_may_want_an_array(keep):
    with fresh_shell() as shell:
        run(shell, "%load_ext cudaviz", "import cupy as cp", STAGES)
        first = keep(shell.run_line_magic("cudaviz", "trace"), "arrays_in_a_cell")
        run(shell, "total = (raw[:9] + level[:9]).sum()")
        second = shell.run_line_magic("cudaviz", "trace")
    found = array_findings(first)
    assert list(found["line"]) == [1, 2] and set(found["severity"]) == {"info"}
    assert found["fix"].iloc[0].startswith("If no later code needs it, add `del raw`")
    assert array_findings(second).empty


def test_nothing_wants_an_array_once_the_program_has_ended(tmp_path):
    script, trace = tmp_path / "stages.py", tmp_path / "stages.cudaviz"
    script.write_text(f"import cupy as cp\n{STAGES}\n")
    assert command("run", "-o", trace, script, gpu=True).returncode == 0
    found = array_findings(cudaviz.load(trace))
    assert list(found["line"]) == [2, 3] and set(found["severity"]) == {"warning"}


def test_the_verdict_names_an_array_that_could_go(capfd):
    cp.get_default_memory_pool().set_limit(size=2**30 + 2**28)
    with fresh_shell() as shell:
        run(shell, "%load_ext cudaviz", "import cupy as cp")
        run_failing(shell, STAGES)
    verdict = "".join(capfd.readouterr()).partition("cudaviz: 512 MiB was refused")[2]
    expected = ("It was for (134217728,) float32", "`del raw` after In[3] line 2", "would then fit")
    assert [words for words in expected if words not in verdict] == [], verdict
    assert "del level" not in verdict
