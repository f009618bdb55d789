"""The protocol between the tracker and a source, tried with sources of the tests' own."""

import importlib
import sys

import numpy as np
import pytest

import cudaviz
from cudaviz import _recording
from cudaviz._util.internal_errors import suppressed
from cudaviz.capture import _native
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.source import Source
from cudaviz.trace.pools import DRIVER, Pool

LIBRARY = """
__version__ = "1.2"
def allocate(size):
    return size
"""


@pytest.fixture
def use(monkeypatch):
    """`use(...)` puts more sources into the recordings of this test."""
    return lambda *more: monkeypatch.setattr(_recording, "_SOURCES", (*_recording._SOURCES, *more))


@pytest.fixture
def import_arena(tmp_path, monkeypatch):
    (tmp_path / "arena.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("arena")
    sys.modules.pop("arena", None)


class Arena(Source):
    needs_gpu = False

    def attach(self):
        self.follow("arena", self.hook, or_lack="device_memory")

    def hook(self, undo):
        self.context.add_pool(Pool("arena", "arena", draws_on=DRIVER.name))
        undo.callback(wrap_function(sys.modules["arena"], "allocate", self.allocate))

    def allocate(self, plain, size):
        self.context.emit("allocator", action="alloc", pool="arena", addr=size, bytes=size)
        return plain(size)


def test_a_new_allocator_is_one_source(use, import_arena):
    use(Arena)
    with cudaviz.record(host=False) as recording:
        arena = import_arena()
        assert arena.allocate(4096) == 4096
    trace = cudaviz.merge([recording.trace])
    assert trace.pools[["name", "library", "memory", "draws_on"]].values.tolist() == [
        ["arena", "arena", "device", "driver"]
    ]
    (block,) = trace.live_blocks().itertuples()
    assert (block.pool, block.bytes) == ("arena", 4096)
    assert "assert arena.allocate(4096)" in "".join(trace.stack(block.stack_id).source.dropna())
    assert not hasattr(arena.allocate, "__wrapped__")


def test_native_events_take_any_pools_name(use):
    class Counted(Source):
        needs_gpu = False

        def attach(self):
            self.context.add_pool(Pool("counted", "tally"))
            _native.set_total(_native.pool_id("counted"), 0, _native.Level.block, 512)

    use(Counted)
    with cudaviz.record(host=False) as recording:
        pass
    assert recording.trace.baseline[["pool", "bytes"]].values.tolist() == [["counted", 512]]


def test_sources_of_one_library_attach_in_order_and_come_off_in_reverse(use, import_arena):
    class Doubling(Arena):
        def allocate(self, plain, size):
            return plain(2 * size)

    use(Arena, Doubling)
    with cudaviz.record(host=False) as recording:
        arena = import_arena()
        arena.allocate(8)
    assert recording.trace.allocator.bytes.tolist() == [16]
    assert arena.allocate(8) == 8 and not hasattr(arena.allocate, "__wrapped__")


def test_a_hook_that_fails_spares_the_import_and_is_undone(use, import_arena, internal_errors):
    class Outdated(Arena):
        def attach(self):
            self.follow("arena", self.hook, or_lack="arena_memory")

        def hook(self, undo):
            super().hook(undo)
            raise AttributeError("no Pool")

    use(Outdated)
    with cudaviz.record() as recording:
        with pytest.warns(cudaviz.CudavizWarning, match=r"cannot follow arena 1\.2: no Pool"):
            arena = import_arena()
        assert not hasattr(arena.allocate, "__wrapped__")
    assert "cannot follow arena" in recording.trace.info.lacks["arena_memory"]
    assert "attaching to arena" in internal_errors()[0]


def test_a_source_hears_of_each_change_of_settings(use):
    heard = []

    class Listening(Source):
        needs_gpu = False

        def adjust(self, running):
            heard.append([settings.checks for settings in running])
            if running and running[-1].checks:
                self.context.note("Checked.")

    use(Listening)
    with cudaviz.record() as outer:
        _recording.set_modes(outer, checks=True)
        _recording.set_modes(outer, checks=False)
        with cudaviz.record() as inner:
            pass
    assert heard == [[False], [True], [False], [False, False], [False], []]
    assert (outer.trace.info.notes, inner.trace.info.notes) == (("Checked.",), ())


def test_settings_that_a_source_refuses_are_taken_back(use):
    heard = []

    class Refusing(Source):
        needs_gpu = False

        def adjust(self, running):
            heard.append(any(settings.checks for settings in running))
            if heard[-1]:
                raise cudaviz.RecordingError("No checks here.")

    use(Refusing)
    with cudaviz.record() as recording:
        with pytest.raises(cudaviz.RecordingError, match="No checks"):
            _recording.set_modes(recording, checks=True)
        assert heard == [False, True, False] and recording.active


def test_a_recording_has_only_the_pools_that_it_follows():
    with cudaviz.record(host=True) as with_host, cudaviz.record(host=False) as without:
        np.empty(10)
    assert "numpy" in with_host.trace.pools.name.tolist()
    assert "numpy" not in without.trace.pools.name.tolist()


def test_a_suppressed_error_is_logged_counted_and_noted_while_it_records(internal_errors):
    with cudaviz.record() as recording:
        for _ in range(3):
            with suppressed("dividing"):
                print(1 / 0)
    with cudaviz.record() as later:
        pass
    assert recording.trace.info.notes == (
        "cudaviz failed while dividing (ZeroDivisionError). It happened 3 times.",
    )
    assert later.trace.info.notes == ()
    reports = internal_errors()
    assert len(reports) == 3 and "print(1 / 0)" in reports[0]


def test_holders_that_fail_leave_the_trace_and_a_note(monkeypatch, internal_errors):
    monkeypatch.setattr("cudaviz.inspection.holders._rows", lambda *_: {}["gone"])
    tables = _recording.with_live_objects(cudaviz.demo()._tables)
    assert "cudaviz failed while reading the holders (KeyError)." in tables.info.notes
    assert len(tables["launches"]) and len(internal_errors()) == 1


def test_a_source_that_fails_to_come_off_may_have_left_overhead(use, internal_errors):
    class Stuck(Source):
        needs_gpu = False

        def detach(self, *, is_idle):
            raise KeyError("hook")

    with cudaviz.record() as clean:
        pass
    use(Stuck)
    with cudaviz.record() as stuck:
        pass
    assert (clean.left_overhead, stuck.left_overhead) == (False, True)
    assert internal_errors()
