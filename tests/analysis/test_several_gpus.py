"""Peaks, findings and verdicts are for one GPU, and name it."""

import base64
import json
import re
from functools import cache

import pyarrow.compute as pc
import pytest
from support import several
from support.files import rows
from support.paths import DATA
from support.samples import churn
from support.several import GiB, worker
from support.sketch import EPOCH, MS, US, MiB, Sketch

import cudaviz
from cudaviz.analysis import budgets, oom_verdict
from cudaviz.analysis.kernels import fault_verdict
from cudaviz.live.store import Store
from cudaviz.trace.columns import with_columns
from cudaviz.trace.merging import merge_tables
from cudaviz.trace.scrub import without_folders
from cudaviz.views.html.static_summary import static_html
from cudaviz.views.text.summary import summary_json, summary_text


@cache
def three():
    return cudaviz.Trace(several.three_gpus())


@pytest.fixture(autouse=True, scope="module")
def forget_three():
    """Or later tests would find its arrays among their holders."""
    yield
    three.cache_clear()


def peaks(trace):
    return {gpu.name: gpu.peak_used_bytes // MiB for gpu in trace._tables.gpu_figures}


def budget(trace, **limit):
    (verdict,) = budgets.check(trace._tables, budgets.parse_limits(limit))
    return verdict


def one_line(text):
    return " ".join(str(text).split())


class TestASnapshotOfThree:
    def test_the_peak_is_the_fullest_gpus(self):
        summary = three().summary()
        assert (summary["peak_used_bytes"], summary["peak_device"]) == (35 * GiB, 1)
        assert (summary["final_used_bytes"], summary["peak_reserved_bytes"]) == (32 * GiB, 35 * GiB)
        assert rows(three().by_device(), "device", "peak_used_bytes", "launches") == [
            (device, size * GiB, None) for device, size in enumerate((31, 35, 23))
        ]
        assert three().by_line()["peak_bytes"].sum() == 35 * GiB

    def test_live_blocks(self):
        def sizes(**choice):
            return (three().live_blocks(**choice).groupby("device")["bytes"].sum() // GiB).to_dict()

        assert (sizes(), sizes(device=2), sizes(device="GPU 0")) == ({1: 35}, {2: 23}, {0: 31})
        assert sizes(at_ns=three().info.end_ns) == {0: 28, 1: 32, 2: 20}
        blocks = three().live_blocks(device=2)
        assert three().allocator["addr"][blocks["allocated_row"]].tolist() == [*blocks["addr"]]

    @pytest.mark.parametrize("device", [3, "GPU 3", True, 1.0, [1]])
    def test_a_gpu_that_it_does_not_have(self, device):
        with pytest.raises(cudaviz.CudavizError, match="one of 'GPU 0', 'GPU 1', 'GPU 2'"):
            three().live_blocks(device=device)

    def test_each_has_its_own_leak_and_one_failed(self):
        found = three().findings()
        assert rows(found, "kind", "device", "bytes") == [
            ("oom_full", 1, 3 * GiB),
            *(("leak", device, size * GiB) for device, size in ((1, 24), (0, 20), (2, 12))),
        ]
        assert [re.findall(r"GPU (\d)", text) for text in found["message"]] == [[d] for d in "1102"]
        assert "3 GiB was refused on GPU 1 at" in oom_verdict.verdict(three()._tables)

    def test_the_text_and_the_static_picture(self):
        analysis, phrase = (
            three()._tables,
            "peak 35 GiB used, 35 GiB reserved, 32 GiB used at the end",
        )
        assert f"GPU 1 {phrase}; ran out of memory GPU 2 peak 23" in one_line(
            summary_text(analysis)
        )
        assert "Largest at the peak on GPU 1" in summary_text(analysis)
        gpus = json.loads(summary_json(analysis, []))["gpus"]
        assert [gpu["failure"] for gpu in gpus] == [None, "ran out of memory", None]
        page = static_html(analysis)
        assert "peak 35 GiB on GPU 1" in page and f"GPU 1: {phrase}; ran out of memory" in page
        picture = base64.b64decode(re.findall(r'base64,([^"]+)', page)[-1]).decode()
        assert re.findall(r">([^<]+)</text>", picture)[:7] == [
            *("31 GiB", "GPU 0", "35 GiB", "GPU 1", "out of memory", "23 GiB", "GPU 2")
        ]

    def test_a_budget_holds_for_each(self):
        kept, exceeded = (budget(three(), max_memory=size) for size in ("35 GiB", "32 GiB"))
        assert (kept.status, exceeded.status, exceeded.measured) == ("kept", "exceeded", 35 * GiB)
        assert exceeded.message == (
            "peak memory on GPU 1: 35 GiB, over 32 GiB. It was 31 GiB on GPU 0, 23 GiB on GPU 2. "
            "GPU 1 ran out of memory."
        )
        assert exceeded.culprits[0].cost == "24 GiB in 24 blocks at the peak"

    def test_a_comparison(self):
        changes = cudaviz.diff(three(), cudaviz.Trace(several.three_gpus((20, 2, 12))))
        assert set(rows(changes.findings(), "status", "kind", "device")) == {
            *(("gone", kind, 1) for kind in ("oom_full", "leak")),
            *(("remains", "leak", device) for device in (0, 2)),
        }
        assert "Peak on GPU 1 35 GiB 13 GiB -22 GiB" in one_line(changes)
        assert "Before: GPU 1 ran out of memory." in one_line(changes)


def test_one_gpu_has_its_number_and_needs_no_name():
    sketch = Sketch(unit=MiB).grow(1, 0, 100, device=3).alloc(2, 500, 8, pool="pinned", device=0)
    sketch.refuse(9, 50, limit=128)
    for frame in ("allocator", "ooms"):
        sketch.rows[frame][-1]["device"] = 3
    # A row that names no device can only be of that one.
    trace = sketch.alloc(2, 900, 1, device=None).trace()
    assert rows(trace.findings(), "device") == [(3,)]
    assert rows(trace.by_device(), "device", "peak_used_bytes") == [(3, 101 * MiB)]
    assert "GPU 3" not in summary_text(trace._tables)


def beside_another_gpu(tables):
    """The recording on GPU 1, beside a larger array on GPU 0."""
    moved = {
        name: with_columns(frame, device=pc.add(frame["device"], 1))
        for name, frame in tables.filled.items()
        if "device" in frame.column_names
    }
    process = tables.stored("processes")["id"][0].as_py()
    block = dict(addr=2**60, bytes=2**40, pool="cupy", device=0, process=process)
    older = [dict(block, level=level) for level in ("block", "segment")]
    return tables.replace(**moved).extended({"baseline": older})


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("arrays_distances", "temporaries"),
        ("arrays_stages", "stale_array"),
        ("arrays_stages_under_a_limit", "stale_array"),
        ("arrays_formula", "unfused"),
        ("arrays_wide_window", "precision_promotion"),
        ("memory_history_of_results", "leak"),
        ("memory_small_array_pins_block", "split_segment"),
        ("memory_a_stream_for_each_batch", "stream_cache"),
        ("memory_fragmentation", "oom_fragmentation"),
        ("time_many_tiny_kernels", "launch_bound"),
        ("time_scalar_read", "hidden_sync"),
        ("slow_preprocessing", "host_bound"),
        ("assertion_sites", "assertion"),
        ("checks_overrun", "out_of_bounds"),
        ("fault_illegal_address", "fatal_fault"),
    ],
)
def test_a_fuller_gpu_changes_no_finding_of_another(name, kind):
    alone = cudaviz.load(DATA / "gpu" / f"{name}.cudaviz")
    found = cudaviz.Trace(beside_another_gpu(alone._tables.tables)).findings()
    columns = ("kind", "severity", "line", "bytes", "saves_bytes", "fix")
    assert set(rows(found, *columns)) == set(rows(alone.findings(), *columns))
    own = found[found["kind"] == kind]
    assert set(own["device"]) == {1} and own["message"].str.contains("n GPU 1").all()


def test_the_peaks_explanation_and_a_faults_verdict_name_the_gpu():
    tables = cudaviz.load(DATA / "gpu" / "arrays_distances.cudaviz")._tables.tables
    small = dict(level="block", addr=8, bytes=MiB, pool="cupy", device=4)
    explained = cudaviz.Trace(tables.extended({"baseline": [small]}))._tables.peak.explanation
    assert re.match(r"The peak of \S+ GiB on GPU 0 came at", explained.sentence)
    faulted = cudaviz.load(DATA / "gpu" / "fault_illegal_address.cudaviz")._tables.tables
    assert fault_verdict.verdict(beside_another_gpu(faulted)).startswith("cudaviz: On GPU 1: ")


class TestTime:
    def starved(self, *devices):
        """GPU 0 has one long kernel. Line 2 gives each of `devices` many short ones."""
        sketch = Sketch().launch(1, 90 * MS, stream=9)
        for _ in range(3000):
            for device in devices:
                sketch.launch(2, 2 * US, stream=1 + device, device=device).pause(20 * US)
        return sketch.trace()

    def test_a_busy_gpu_does_not_hide_an_idle_one(self):
        trace = self.starved(1)
        assert rows(trace.findings(), "kind", "line", "device") == [("launch_bound", 2, 1)]
        sentence = trace._tables.headline.sentence
        assert sentence.startswith("At least one GPU was busy for over 99% of 90 ms")
        assert sentence.endswith("GPU 0 was busy for 100%, GPU 1 for 7%.")
        kernels = [trace.time_account(device=n).query("part == 'kernel'") for n in (0, 1)]
        assert [each["duration_ns"].sum() for each in kernels] == [90 * MS, 6 * MS]

    def test_a_line_that_starves_two_is_one_finding(self):
        (found,) = rows(self.starved(1, 2).findings(), "device", "message")
        assert found[0] is None and found[1].startswith("On GPU 1 and GPU 2: This line launches")

    def test_a_line_is_not_blamed_for_the_gpu_that_it_keeps_busy(self):
        sketch = Sketch()
        for _ in range(3000):
            sketch.launch(2, 70 * US).pause(20 * US)
            sketch.launch(2, 2 * US, stream=2, device=1).pause(20 * US)
        assert rows(sketch.trace().findings(), "kind", "device", "occurrences") == [
            ("launch_bound", 1, 3000)
        ]


class TestProcesses:
    def merged(self, first, second):
        return cudaviz.Trace(merge_tables([worker(0, 100, **first), worker(1, 200, **second)]))

    @pytest.mark.parametrize(
        ("first", "second"),
        [
            ({}, {}),
            (dict(host="a"), {}),
            (dict(host="a", gpus=[7]), dict(host="a")),
            (dict(gpus=[7]), dict(gpus=[5, 7], device=1)),
        ],
    )
    def test_those_on_one_card_fill_it_together(self, first, second):
        trace = self.merged(first, second)
        assert (trace.summary()["peak_used_bytes"], peaks(trace)) == (300 * MiB, {})
        assert trace.by_device()["peak_used_bytes"].tolist() == [100 * MiB, 200 * MiB]

    @pytest.mark.parametrize(
        ("first", "second", "names"),
        [
            ({}, dict(device=1), ["GPU 0", "GPU 1"]),
            (dict(host="a"), dict(host="b"), ["GPU 0 on a", "GPU 0 on b"]),
            (dict(gpus=[7]), dict(gpus=[5]), ["GPU 0 of rank 0", "GPU 0 of rank 1"]),
        ],
    )
    def test_those_on_two_cards_do_not(self, first, second, names):
        trace = self.merged(first, second)
        assert peaks(trace) == dict(zip(names, (100, 200), strict=True))
        shared = cudaviz.Trace(without_folders(trace._tables.tables))
        assert [each.summary()["peak_used_bytes"] for each in (trace, shared)] == [200 * MiB] * 2
        assert {card for cards in shared.processes["gpus"] for card in cards} <= {None, 0, 1}

    def test_a_number_that_two_cards_have_asks_for_a_name(self):
        trace = cudaviz.Trace(several.workers())
        with pytest.raises(cudaviz.CudavizError, match="Give one of 'GPU 0 of rank 0', 'GPU 0 of"):
            trace.live_blocks(device=0)
        assert trace.live_blocks(device="GPU 0 of rank 2")["bytes"].tolist() == [250 * MiB]


class TestDroppedEvents:
    @pytest.fixture
    def tables(self):
        sketch = Sketch().alloc(1, 2**50, 300 * MiB).alloc(1, 2**50, 500 * MiB, device=1)
        sketch.free(1, 2**50, 300 * MiB).free(1, 2**50, 500 * MiB, device=1)
        store = Store(sketch.tables().info.replace(end_ns=None), 20_000)
        for step in range(1, 40):
            store.add(churn(sketch, 50, step * MS).batch())
        store.add(sketch.alloc(2, 8, 1).alloc(2, 8, MiB, device=1).batch())
        assert store.snapshot()["allocator"]["bytes"].max() == MiB
        return store.snapshot()

    def test_each_gpu_keeps_its_peak(self, tables, tmp_path):
        cudaviz.Trace(tables).save(tmp_path / "long.cudaviz")
        trace = cudaviz.load(tmp_path / "long.cudaviz")
        assert peaks(trace) == {"GPU 0": 300, "GPU 1": 500}
        assert trace.by_device()["peak_used_bytes"].tolist() == [300 * MiB, 500 * MiB]
        assert (trace.summary()["peak_used_bytes"], trace.summary()["peak_device"]) == (
            500 * MiB,
            1,
        )
        assert budget(trace, max_memory="500 MiB").status == "kept"
        assert trace.by_line()["peak_bytes"].isna().all()
        assert peaks(trace.between(EPOCH + 39 * MS, None)) == {"GPU 0": 0, "GPU 1": 1}

    def test_processes_in_one_store_keep_their_own_peaks_and_their_cards(self):
        workers = several.workers()
        store = Store(workers.info.replace(end_ns=None), 20_000)
        store.add(workers.replace(workers.info.replace(end_ns=None)))
        for step in range(2, 40):
            store.add(churn(Sketch(process=2), 50, step * MS).batch().replace(stacks=[]))
        trace = cudaviz.Trace(store.snapshot())
        assert (trace.allocator["bytes"] == 1).all() and trace.info.dropped.events
        assert list(peaks(trace).values()) == [300, 250]
        assert (trace.by_device()["peak_used_bytes"] // MiB).tolist() == [100, 200, 250]

    def test_an_older_file_does_not_know_whose_peak_it_dropped(self, tables):
        trace = cudaviz.Trace(tables.replace(dropped_peaks=[]))
        assert trace.by_device()["peak_used_bytes"].isna().all()
        statuses = [budget(trace, max_memory=size).status for size in (1, "400 MiB", "500 MiB")]
        assert statuses == ["exceeded", "unmeasured", "kept"]


def test_memory_that_is_not_followed_is_for_each_gpu_too():
    sketch = Sketch(unit=MiB).grow(1, 0, 100)
    for device, size in enumerate((1000, 2000)):
        sketch.reserve(2, 9000, size, pool="driver", device=device)
    assert sketch.trace().summary()["peak_unfollowed_bytes"] == 2000 * MiB
    assert budget(sketch.trace(), max_memory=1).measured == 2000 * MiB
