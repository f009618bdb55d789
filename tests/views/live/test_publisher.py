"""What a live view is sent, and what a widget keeps."""

import gc
import queue
import weakref
from functools import partial

import pytest
from support import samples
from support.messages import header
from support.processes import python
from support.sketch import EPOCH, MS, MiB

from cudaviz import Trace
from cudaviz.analysis.analysis import Analysis
from cudaviz.errors import ArgumentError, CudavizWarning
from cudaviz.live.store import Store
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.tables import Tables
from cudaviz.views.live import publisher
from cudaviz.views.live.publisher import Publisher

RUNNING = TraceInfo(start_ns=EPOCH)
NEVER_STOPPED = """
import cudaviz
from cudaviz.views.live.publisher import Publisher
recording = cudaviz.record().__enter__()
Publisher(lambda message, buffers: print(message["live"])).follow(recording.feed)
"""


def launches(count, info=RUNNING):
    row = dict(kernel="step", start_ns=EPOCH + MS, end_ns=EPOCH + 2 * MS, stream=1)
    return Tables({"launches": [row] * count}, info)


class Page:
    """Stands where the browser does."""

    def __init__(self):
        self.messages = queue.Queue()

    def send(self, message, buffers):
        self.messages.put((message, buffers[0]))

    def next(self):
        """(whole, live, launches) of the next packet."""
        message, packet = self.messages.get(timeout=60)
        for _ in range(message["parts"] - 1):
            packet += self.messages.get(timeout=60)[1]
        frames = header(packet)["frames"]
        return message["whole"], message["live"], frames.get("launches", {}).get("length", 0)


@pytest.fixture
def live():
    store, page = Store(RUNNING), Page()
    store.add(launches(2))
    sender = Publisher(page.send)
    sender.follow(store)
    assert page.next() == (True, True, 2)
    yield store, page, sender
    sender.close()


def test_a_batch_brings_the_short_names_that_are_new_or_have_changed(live):
    store, page, _ = live
    single, double = "void axpy<float>(float*)", "void axpy<double>(double*)"

    def sent_with(kernel):
        store.add(Tables({"launches": [dict(kernel=kernel)]}, RUNNING))
        return header(page.messages.get(timeout=60)[1])["short_names"]

    assert sent_with(single) == {single: "axpy"}
    assert sent_with(single) == sent_with("scale") == {}
    assert sent_with(double) == {single: "axpy<float>", double: "axpy<double>"}


def test_everything_so_far_then_batches_then_everything_again(live):
    store, page, sender = live
    store.add(launches(3))
    assert page.next() == (False, True, 3)
    sender.finish()
    assert page.next() == (True, False, 5)
    store.add(launches(1))
    assert page.messages.empty()
    sender.resend()
    assert page.next() == (True, False, 5)


def test_a_recording_that_stops_ends_its_view_with_findings_once(live):
    store, page, sender = live
    store.add(launches(1, RUNNING.replace(end_ns=EPOCH + 3 * MS)))
    assert [page.next(), page.next()] == [(False, False, 1), (True, False, 3)]
    sender.finish()
    assert page.messages.empty()


def test_a_long_cell_gets_fresh_findings_but_not_at_its_start(live, monkeypatch):
    store, page, _ = live
    for hours in (1, 2):
        with monkeypatch.context() as patch:
            patch.setattr(
                publisher, "steady_s", partial(float, publisher.steady_s() + 3600 * hours)
            )
            store.add(launches(1))
    assert [page.next() for _ in range(3)] == [(False, True, 1), (False, True, 1), (True, True, 4)]


@pytest.mark.parametrize(("ask", "is_sent"), [("refresh", False), ("resend", True)])
def test_fresh_findings_that_a_flood_overtakes_do_not_set_the_view_back(
    live, monkeypatch, ask, is_sent
):
    store, page, sender = live
    encode = publisher.encode_trace
    monkeypatch.setattr(publisher, "_MOST_ROWS_TO_SEND_AGAIN", 10)
    monkeypatch.setattr(publisher, "_PATIENCE_SECONDS", None)
    monkeypatch.setattr(publisher, "encode_trace", lambda *a: store.add(launches(11)) or encode(*a))
    store.add(launches(1))
    getattr(sender, ask)()
    store.add(launches(5))
    again = [(True, True, 3), (False, True, 11)] * is_sent
    expected = [(False, True, 1), (False, True, 11), *again, (False, True, 5)]
    assert [page.next() for _ in expected] == expected


def test_a_cell_that_makes_rows_quickly_is_not_held_up_for_findings(live, monkeypatch):
    store, page, sender = live
    store.add(launches(1))
    page.next()
    due = sender._resync_due
    monkeypatch.setattr(publisher, "steady_s", lambda: due + 1)
    store.add(launches(20_000))
    store.add(launches(1))
    assert [page.next(), page.next()] == [(False, True, 20_000), (False, True, 1)]
    assert sender._resync_due == due
    sender.refresh()
    assert page.next() == (True, True, 20_004)


def test_a_large_trace_goes_in_parts(monkeypatch):
    monkeypatch.setattr(publisher, "_MESSAGE_BYTES", 100)
    page = Page()
    Publisher(page.send).show(Analysis(launches(7)))
    assert page.messages.qsize() > 3
    assert page.next() == (True, False, 7)


def test_a_broken_view_leaves_the_recording_alone(live, monkeypatch, internal_errors):
    store, page, _ = live
    monkeypatch.setattr(page.messages, "put", lambda message: 1 / 0)
    with pytest.warns(CudavizWarning, match="The recording goes on"):
        store.add(launches(1))
    store.add(launches(1))
    assert store.snapshot().stored("launches").num_rows == 4
    assert ["ZeroDivisionError" in report for report in internal_errors()] == [True]


def test_a_listener_that_fails_is_reported_and_let_go(internal_errors):
    store = Store(RUNNING)
    store.subscribe(lambda batch: batch.filled and 1 / 0)
    with pytest.warns(CudavizWarning, match="The recording goes on"):
        store.add(launches(1))
    assert len(internal_errors()) == 1 and not store.listeners


def test_a_view_that_is_live_at_exit_ends_quietly():
    done = python("-c", NEVER_STOPPED)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "False")
    assert "Warning" not in done.stderr


def test_the_selection_is_a_trait_and_selected_is_its_trace():
    view = Trace(samples.solver()).show()
    assert len(view.selected.launches) == 6
    view.set_state({"selection": [43 * MS, 56 * MS]})
    assert view.selection == (EPOCH + 43 * MS, EPOCH + 56 * MS)
    assert list(view.selected.launches["kernel"]) == ["smooth", "gather", "gather"]
    view.selection = (EPOCH + 80 * MS, EPOCH + 70 * MS)
    assert view.get_state("selection") == {"selection": [70 * MS, 80 * MS]}


def test_without_times_the_selection_counts_events():
    view = Trace(samples.untimed()).show()
    view.selection = (2, 2)
    assert list(view.selected.allocator["addr"]) == [MiB]
    assert view.selected.summary()["final_used_bytes"] == 2 * MiB


def test_a_widget_does_not_keep_the_unpacked_trace_alive():
    tables = samples.solver()
    view, remaining = Trace(tables).show(), weakref.ref(tables)
    del tables
    gc.collect()
    assert remaining() is None
    assert view.selected.summary() == Trace(samples.solver()).summary()


def test_a_trace_with_no_times_cannot_be_replayed():
    with pytest.raises(ArgumentError, match="show"):
        Trace(samples.untimed()).replay()
