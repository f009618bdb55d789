"""Allocations that come quicker than they are stored or read."""

import threading
import time

import numpy as np
import pytest
from support.processes import output_of

import cudaviz
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.tables import concat


def flood(events):
    for _ in range(events // 2):
        np.empty(1)


def test_a_flood_waits_for_a_slow_reader():
    batches = []

    def slow_listener(batch):
        batches.append(batch.stored("allocator").num_rows)
        time.sleep(0.5)

    with cudaviz.record() as recording:
        recording.feed.subscribe(slow_listener)
        flood(600_000)
    assert sum(batches) == 600_000
    assert max(batches) < 250_000


def test_it_goes_on_if_the_reader_waits_for_the_flooding_thread():
    batches = []
    with cudaviz.record() as recording:
        recording.feed.subscribe(lambda batch: batches.append(batch.stored("allocator").num_rows))
        with recording._sink.lock:
            flood(300_000)
    assert len(recording.trace.allocator) == sum(batches) == 300_000


def test_a_new_listener_gets_each_row_once_in_a_flood():
    batches, flooding = [], threading.Thread(target=flood, args=(400_000,))
    with cudaviz.record() as recording:
        flooding.start()
        for _ in range(5):
            batches.append([])
            recording.feed.subscribe(batches[-1].append)
        flooding.join()
    for own in batches:
        blocks = concat(own, TraceInfo())["allocator"].query("action == 'alloc'").block
        assert blocks.tolist() == list(range(1, 200_001))


@pytest.mark.slow
def test_a_flood_stays_within_the_bound_and_the_file_has_it_all(tmp_path):
    program = """
        import random, numpy, cudaviz
        resident_mb = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
        sizes = [random.randrange(1, 5000) for _ in range(10_000)]
        with cudaviz.record(max_bytes="4 MB", path="run.cudaviz") as recording:
            start, most = resident_mb(), 0
            for _ in range(150):
                for size in sizes:
                    numpy.empty(size)
                most = max(most, resident_mb() - start)
        print(most, recording.trace.summary()["dropped"])
    """
    grown_mb, dropped = map(float, output_of(program, tmp_path).split())
    assert grown_mb < 4 + 32 and dropped > 2_000_000
    assert cudaviz.load(tmp_path / "run.cudaviz")._tables.stored("allocator").num_rows == 3_000_000


def test_a_listener_that_reads_the_trace_keeps_the_batches_in_order():
    times = []
    with cudaviz.record() as recording:
        recording.feed.subscribe(lambda _: (time.sleep(0.15), recording.trace))
        recording.feed.subscribe(lambda batch: times.extend(batch["allocator"].time_ns))
        for _ in range(100):
            flood(2)
            time.sleep(0.01)
    assert len(times) == 200 and times == sorted(times)


@pytest.mark.slow
def test_a_stuck_listener_is_told_what_it_missed_within_the_bound():
    counts = []
    with cudaviz.record(max_bytes="1 MB") as recording:
        recording.feed.subscribe(
            lambda batch: counts.append(
                (batch.stored("allocator").num_rows, batch.info.lost_events)
            )
        )
        with recording._sink.lock:
            flood(2_400_000)
    heard, missed = np.sum(counts, axis=0)
    assert heard < 2_400_000 <= heard + missed and not recording.trace.info.lost_events
