"""The memory figure by library, by line and by GPU."""

import numpy as np
import pytest
from support import samples, several
from support.several import GiB
from support.sketch import MiB

import cudaviz


def highest(figure):
    return {series.name: max(series.y) for series in figure.data}


def bands(figure):
    return [series for series in figure.data if series.stackgroup]


def test_several_libraries_are_stacked_and_one_is_not():
    figure = cudaviz.Trace(several.libraries()).figure()
    assert {name: size // MiB for name, size in highest(figure).items()} == {
        "used": 3200,
        "reserved": 4096,
        "not followed": 900,
        "CuPy": 1024,
        "JAX (totals only)": 640,
        "PyTorch": 1536,
    }
    alone = cudaviz.Trace(samples.solver())
    assert not bands(alone.figure())
    assert [band.name for band in bands(alone.figure(by="library"))] == ["CuPy"]


@pytest.mark.parametrize("by", ["library", "line"])
@pytest.mark.parametrize(
    "make", [several.libraries, samples.untimed, samples.demo, lambda: samples.haystack(9000)]
)
def test_the_bands_add_up_to_what_is_used(make, by):
    figure = cudaviz.Trace(make()).figure(by=by)
    (used,) = figure.select_traces(dict(name="used"))
    assert np.array_equal(sum(np.array(band.y) for band in bands(figure)), used.y)


def test_each_gpu_has_its_lines_and_one_can_be_stacked():
    trace = cudaviz.Trace(several.three_gpus())
    assert highest(trace.figure()) == {
        **{
            f"{of}, GPU {n}": size * GiB
            for n, size in enumerate((31, 35, 23))
            for of in ("used", "reserved")
        },
        "out of memory, GPU 1": 35 * GiB,
    }
    assert trace.figure(by="line").layout.title.text == "Memory on GPU 1"
    by_line = {band.name: max(band.y) // GiB for band in bands(trace.figure(by="line", device=2))}
    assert by_line == {"train.py line 12": 12, "train.py line 3": 8, "train.py line 10": 3}


@pytest.mark.parametrize(("view", "by"), [("memory", "pool"), ("memory", []), ("streams", "line")])
def test_what_cannot_be_stacked(view, by):
    with pytest.raises(cudaviz.CudavizError, match='stacked by "library" or "line"'):
        cudaviz.demo().figure(view, by=by)
