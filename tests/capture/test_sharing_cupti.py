"""When CUPTI goes to another profiler and comes back, with that one's calls written out here."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.sources import cupti


@pytest.fixture
def shared(monkeypatch):
    class Profile:
        def __init__(self, use_device="cuda"):
            self.use_device = use_device

        def _prepare_trace(self):
            pass

        def __enter__(self):
            self._prepare_trace()
            return self

        def _stop_collection(self):
            module._run_on_profiler_stop()

        def __exit__(self, *error):
            module._run_on_profiler_stop()

    module = SimpleNamespace(profile=Profile, _run_on_profiler_stop=lambda: None)
    native = Mock(**{"start_cupti.return_value": 0})
    monkeypatch.setitem(sys.modules, "torch.autograd.profiler", module)
    for user in (cupti, cupti.lending):
        monkeypatch.setattr(user, "_native", native)
    source = cupti.CuptiSource(SourceContext(Mock(), Mock()))
    source._lending.share_with_torch(source.undo)
    return source, module, native


def test_it_comes_back_only_once_the_borrower_has_taken_its_events(shared):
    _, module, native = shared
    with module.profile() as profile:
        assert native.unsubscribe.call_count == 1
        profile._stop_collection()
        with module.profile(use_device=None):
            pass
        assert not native.start_cupti.called
    assert native.start_cupti.call_count == 1


def test_it_is_not_taken_back_after_the_recording(shared):
    source, module, native = shared
    with module.profile():
        source.detach(is_idle=True)
    assert not native.start_cupti.called


def test_it_is_kept_from_the_cuspy_backend_with_a_note(shared):
    source, module, native = shared
    module._active_cuspy_profiler_observer = object()
    with module.profile(use_device=None):
        assert not native.unsubscribe.called
    assert ["Cuspy" in note for note in source.context.notes] == [True]


@pytest.fixture
def jax_profiler(shared, monkeypatch):
    def start_trace(folder):
        if module.folder or not folder:
            raise RuntimeError("Profile has already been started, or has no folder")
        module.folder = folder

    source, _, native = shared
    module = SimpleNamespace(folder=None, start_trace=start_trace, start_server=lambda port: port)
    module.stop_trace = lambda: setattr(module, "folder", None)
    monkeypatch.setitem(sys.modules, "jax.profiler", module)
    monkeypatch.delitem(sys.modules, "jax._src.profiler", raising=False)
    source._lending.share_with_jax(source.undo)
    return source, module, native


def test_a_start_that_jax_refuses_changes_nothing_about_who_has_it(jax_profiler):
    _, module, native = jax_profiler
    with pytest.raises(RuntimeError):
        module.start_trace(None)
    assert native.unsubscribe.call_count == native.start_cupti.call_count == 1
    module.start_trace("first")
    with pytest.raises(RuntimeError):
        module.start_trace("second")
    assert (native.unsubscribe.call_count, native.start_cupti.call_count) == (2, 1)
    module.stop_trace()
    assert native.start_cupti.call_count == 2


def test_a_wrapper_that_outlasts_the_recording_leaves_cupti_alone(jax_profiler):
    source, module, native = jax_profiler
    start, stop = module.start_trace, module.stop_trace
    source.detach(is_idle=True)
    start("folder")
    stop()
    assert native.mock_calls == []


def test_it_is_kept_from_jaxs_server_with_a_note(jax_profiler):
    source, module, native = jax_profiler
    assert module.start_server(9999) == 9999 and not native.unsubscribe.called
    assert ["server" in note for note in source.context.notes] == [True]
