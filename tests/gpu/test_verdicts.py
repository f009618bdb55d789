"""An out-of-memory error gets its verdict, however it surfaces."""

import re

import cupy as cp
import numpy as np
import pytest
from support.processes import command

import cudaviz

MiB = 2**20


def verdict_of(action, error=MemoryError, **settings):
    with pytest.raises(error) as caught, cudaviz.record(**settings):
        action()
    text = "".join(getattr(caught.value, "__notes__", ()))
    print(repr(caught.value), text, sep="\n")
    return text


def listed(text):
    return {label: int(size) for size, label in re.findall(r"^ {4,}(\d+) MiB +(.*)", text, re.M)}


def limit(size):
    cp.get_default_memory_pool().set_limit(size=size * MiB)


@pytest.mark.parametrize("count", [0, 1, 20])
def test_any_number_of_holders(count):
    def fill():
        kept = [cp.empty(4 * MiB, "u1") for _ in range(count)]
        return kept, cp.empty((129 - 4 * count) * MiB, "u1")

    limit(128)
    text = verdict_of(fill)
    assert "was refused at test_verdicts.py" in text
    assert list(listed(text).values()) == [4 * count] * bool(count)
    assert all(label.startswith("the local kept[") for label in listed(text))


@pytest.mark.skipif(cp.__version__.startswith("14.0."), reason="CuPy aborts the process")
@pytest.mark.parametrize("checks", [False, True])
def test_the_bare_memory_error_of_sort(checks):
    def sort():
        values = cp.arange(64 * MiB, 0, -1, dtype=cp.int32)
        return cp.sort(values)

    limit(640)
    shares = listed(verdict_of(sort, checks=checks))
    assert list(shares.values()) == [256, 256]
    values, copy = sorted(shares, reverse=True)
    assert values.startswith("the local values") and copy.startswith("temporaries of this line")


def test_the_failing_lines_temporaries_beside_older_memory():
    limit(256)
    older = cp.ones(64 * MiB, "u1")
    shares = listed(verdict_of(lambda: (older + 1, older + 2, older + 3, older + 4)))
    assert shares == {"temporaries of this line": 192, "older, (67108864,) uint8": 64}


@pytest.mark.parametrize("fail", [lambda: np.empty(2**55), lambda: bytearray(2**60)])
def test_the_hosts_memory_error_has_no_verdict(fail):
    def action():
        with pytest.raises(MemoryError):
            cp.empty(2**40, "u1")
        fail()

    assert verdict_of(action) == ""


def test_a_request_outside_the_pools():
    kept = cp.empty(64 * MiB, "u1")
    text = verdict_of(lambda: cp.cuda.runtime.malloc(2**40), RuntimeError)
    assert "A call at test_verdicts.py line" in text and "64 MiB in CuPy's arrays" in text
    assert listed(text) == {"kept, (67108864,) uint8": kept.nbytes // MiB}


def test_the_command_line_names_locals_and_no_magic(tmp_path):
    (tmp_path / "job.py").write_text(
        "import cupy as cp, gc\n"
        "gc.disable()\n"
        "cp.get_default_memory_pool().set_limit(size=2**27)\n"
        "ring = [cp.empty(2**25, 'u1')]; ring.append(ring); del ring\n"
        "def step():\n"
        "    scratch = cp.empty(2**26, 'u1')\n"
        "    cp.empty(2**27, 'u1')\n"
        "step()\n"
    )
    output = command("run", "job.py", gpu=True, cwd=tmp_path).stderr
    assert "the local scratch" in output and "%cudaviz" not in output, output
