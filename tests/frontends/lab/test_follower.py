import json
import threading
from queue import SimpleQueue

import pytest
from support.samples import churn, refuse_a_terabyte
from support.sketch import EPOCH, MS, MiB, Sketch

import cudaviz
from cudaviz.frontends.lab import follower as following
from cudaviz.live.store import Store
from cudaviz.trace.info import TraceInfo

LACKS = {"host_memory": "NumPy is not recorded."}
ON_A_GPU = TraceInfo(start_ns=EPOCH, lacks=LACKS)


class Browser:
    def __init__(self):
        self._messages = SimpleQueue()
        self.seen = []

    def send(self, message, buffers):
        self._messages.put(json.loads(json.dumps(message, allow_nan=False)))

    def wait_for(self, **wanted):
        while True:
            self.seen.append(message := self._messages.get(timeout=60))
            if wanted.items() <= message.items():
                return message


@pytest.fixture
def following_a_store():
    browser, store = Browser(), Store(ON_A_GPU)
    follower = following.Follower(browser.send)
    follower.follow(store)
    browser.wait_for(type="packet", whole=True, live=True)
    yield follower, store, browser
    follower.close()


def test_a_cell_gets_its_figures_and_then_its_warnings(following_a_store):
    _, store, browser = following_a_store
    sketch = Sketch(unit=MiB)
    store.add(sketch.begin_cell("a").alloc(None, 1, 3).batch(lacks=LACKS))
    store.add(refuse_a_terabyte(sketch, at=2 * MS).end_cell().batch(lacks=LACKS))
    (first,), (second,) = (browser.wait_for(type="cells")["cells"] for _ in range(2))
    assert (first["peak_used_bytes"], first["warnings"]) == (3 * MiB, [])
    assert [warning["kind"] for warning in second["warnings"]] == ["oom_too_large"]


def test_its_own_arrays_are_not_recorded(following_a_store):
    _, store, browser = following_a_store
    with cudaviz.record(host=True) as recording:
        store.add(Sketch(unit=MiB).begin_cell("a").alloc(None, 1, 3).end_cell().batch(lacks=LACKS))
        browser.wait_for(type="cells")
    assert set(recording.trace.allocator["thread"]) <= {threading.get_native_id()}


def test_a_hidden_panel_is_fed_only_so_far_and_catches_up_when_shown(
    following_a_store, monkeypatch
):
    monkeypatch.setattr(following, "ROWS_FOR_A_HIDDEN_PANEL", 100)
    follower, store, browser = following_a_store
    sketch = Sketch(unit=MiB)
    follower.watch(shown=False, resend=False)
    store.add(churn(sketch, 100, at=MS).batch(lacks=LACKS))
    browser.wait_for(type="state", paused=True)

    browser.seen.clear()
    store.add(sketch.begin_cell("a", at=2 * MS).alloc(1, 1, 1).end_cell().batch(lacks=LACKS))
    browser.wait_for(type="cells")
    assert not any(message["type"] == "packet" for message in browser.seen)

    follower.watch(shown=True, resend=False)
    browser.wait_for(type="state", paused=False)
    browser.wait_for(type="packet", whole=True)
    store.add(churn(sketch, 100, at=6 * MS).batch(lacks=LACKS))
    store.add(sketch.begin_cell("b", at=7 * MS).end_cell().batch(lacks=LACKS))
    browser.wait_for(type="cells")
    store.add(churn(sketch, 1, at=9 * MS).batch(lacks=LACKS))
    browser.wait_for(type="packet")


def test_the_end_of_a_recording_and_the_next_one_are_announced(following_a_store):
    follower, store, browser = following_a_store
    store.add(Sketch().batch(lacks=LACKS, end_ns=EPOCH + 9 * MS))
    browser.wait_for(type="state", recording=1, active=False)
    follower.follow(Store(ON_A_GPU))
    browser.wait_for(type="state", recording=2, active=True)
    follower.follow(None)
    browser.wait_for(type="state", recording=None)
