"""Allocations that come quicker than the recorder's thread takes them."""

import time

import numpy as np

import cudaviz


def flood(events):
    for _ in range(events // 2):
        np.empty(1)


def test_a_flood_waits_for_a_slow_recorder():
    batches = []

    def slow_listener(batch):
        batches.append(batch.stored("allocator").num_rows)
        time.sleep(0.5)

    with cudaviz.record() as recording:
        recording.feed.subscribe(slow_listener)
        flood(600_000)
    assert sum(batches) == 600_000
    assert max(batches) < 250_000


def test_it_goes_on_if_the_recorder_waits_for_the_flooding_thread():
    with cudaviz.record() as recording, recording._sink.store.lock:
        flood(300_000)
    assert len(recording.trace.allocator) == 300_000
