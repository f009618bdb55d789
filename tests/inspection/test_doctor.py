import pytest
from support.processes import command

from cudaviz.capture.driver.gpus import Gpu, Machine
from cudaviz.debugging.kernels.counters import NOT_SAMPLED, refusal
from cudaviz.inspection.doctor import check_counters, check_cupy, check_driver, check_libraries


def test_without_a_gpu_it_says_why_and_what_still_works():
    doctor = command("doctor")
    assert (doctor.returncode, doctor.stderr) == (0, "")
    assert "NVIDIA driver" in doctor.stdout or "CUDA_VISIBLE_DEVICES" in doctor.stdout
    for expected in ("CuPy", "CUPTI", "records NumPy arrays"):
        assert expected in doctor.stdout


@pytest.mark.parametrize(
    ("installed", "cuda", "fix"),
    [
        ({}, 12, "pip install 'cudaviz[cu12]'"),
        ({"cupy-cuda13x": "14.2.0"}, 12, "uninstall -y cupy-cuda13x && pip install 'cudaviz[cu12]"),
        ({"cupy-cuda11x": "13.6.0"}, 13, "is for CUDA 11"),
        ({"cupy-cuda12x": "12.3.0"}, 12, "CuPy 13 and 14"),
        ({"cupy-cuda12x": "13.3.0"}, 12, "from 13.4 on"),
        ({"cupy-cuda13x": "15.0.0a1"}, 13, "CuPy 13 and 14"),
        ({"cupy": "14.0.0", "cupy-cuda12x": "14.0.0"}, 13, "uninstall -y cupy cupy-cuda12x"),
    ],
)
def test_a_cupy_that_cannot_work_gets_a_command(installed, cuda, fix):
    assert fix in check_cupy(installed, cuda).fix


@pytest.mark.parametrize("name", ["cupy", "cupy-cuda12x", "cupy-cuda13x"])
def test_a_newer_driver_runs_an_older_cuda(name):
    assert check_cupy({name: "13.6.0"}, 13).fix is None


def test_other_libraries_are_named_where_installed():
    installed = {"torch": "2.11.0", "torchvision": "0.26.0", "rmm-cu13": "26.10", "librmm": "1"}
    assert [(each.subject, each.found, each.fix) for each in check_libraries(installed)] == [
        ("RMM", "26.10 (rmm-cu13)", None),
        ("PyTorch", "2.11.0 (torch)", None),
    ]


def test_an_old_driver_and_a_hidden_gpu():
    machine = Machine((Gpu("Tesla T4", 16 << 30, (7, 5)),), "470.82", (11, 4))
    driver, card, hidden = check_driver(machine, "CUDA_VISIBLE_DEVICES hides every GPU")
    assert "525" in driver.fix
    assert card.found == "Tesla T4, 16 GiB, compute capability 7.5"
    assert "unset CUDA_VISIBLE_DEVICES" in hidden.fix


def test_counters_that_need_privileges_get_the_ways_to_allow_them():
    check = check_counters(f"{NOT_SAMPLED} {refusal(35)}")
    assert check.found.startswith("refused") and check.fix.startswith("The driver refuses")
    assert "NVreg_RestrictProfilingToAdminUsers=0" in check.fix and "SYS_ADMIN" in check.fix
