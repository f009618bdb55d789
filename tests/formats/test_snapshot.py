import gzip
import json
import os
import pickle
import random

import pytest
from support.files import load_bytes, load_pickled, public, rows
from support.paths import PYTORCH

import cudaviz
from cudaviz import TraceFormatError

FRAMES = [
    dict(filename="??", line=0, name="torch::unwind::unwind()"),
    dict(filename="CUDACachingAllocator.cpp", line=1200, name="malloc"),
    dict(filename="C:\\env\\Lib\\site-packages\\torch\\nn\\linear.py", line=9, name="forward"),
    dict(filename="C:\\Python311\\Lib\\copy.py", line=5, name="deepcopy"),
    dict(filename="C:\\work\\lib\\train.py", line=40, name="step", fx_node_op="call"),
]


def segment(address, size, *live, **keys):
    blocks = [
        dict(address=at, size=512, requested_size=requested, state="active_allocated", frames=[])
        for at, requested in live
    ]
    return dict(
        address=address, total_size=size, blocks=blocks, **{"device": 0, "stream": 0, **keys}
    )


def entry(action, addr, size, **keys):
    return dict(action=action, addr=addr, size=size, stream=0, **keys)


def figures(trace):
    summary = trace.summary()
    return [
        summary[f"{at}_{level}_bytes"] for level in ("used", "reserved") for at in ("peak", "final")
    ]


@pytest.mark.parametrize("name", ["training", "leak", "fragmented_oom"])
def test_figures_equal_pytorchs_own(name):
    trace = cudaviz.load(PYTORCH / f"{name}.pickle")
    truth = json.loads((PYTORCH / f"{name}.truth.json").read_text())
    kinds = [
        f"{kind}_bytes.all.{at}" for kind in ("requested", "reserved") for at in ("peak", "current")
    ]
    assert figures(trace) == [truth[kind] for kind in kinds]
    assert trace.info.devices[0]["allocated_bytes"] == truth["allocated_bytes.all.current"]
    # The truth comes from a second snapshot, which holds the first one's entry.
    assert {**trace.allocator["action"].value_counts(), "snapshot": 1} == truth["actions"]
    assert len(trace.ooms) == truth["num_ooms"]
    assert trace.baseline.empty
    assert not trace.info.notes


@pytest.mark.parametrize("name", ["2023-history", "2025-from-start", "2026-mid-run"])
def test_public_snapshots(name):
    path, expected = public(f"snapshot-{name}.pickle.gz")
    trace = cudaviz.load(path)
    keys = ["peak_requested", "final_requested", "peak_reserved", "final_reserved"]
    assert figures(trace) == [expected[key] for key in keys]
    start = rows(trace.memory_timeline(), "used_bytes", "reserved_bytes")[0]
    assert start == (expected["start_requested"], expected["start_reserved"])
    assert trace.allocator["action"].value_counts().to_dict() == expected["actions"]
    assert trace.info.devices[0]["allocated_bytes"] == expected["final_allocated"]
    changes = expected["actions"].get("alloc", 0) - expected["actions"]["free_completed"]
    assert (trace.baseline["level"] == "block").sum() + changes == expected["live_blocks"]


def test_an_oom_has_its_facts_and_no_address():
    trace = cudaviz.load(PYTORCH / "fragmented_oom.pickle")
    columns = ("bytes", "used_bytes", "reserved_bytes", "device_free_bytes", "file", "line")
    assert rows(trace.ooms, *columns) == [
        (2**29, 2**30, 2**31, 146988531712, "record_torch.py", 33)
    ]
    assert rows(trace.allocator.query("action == 'oom'"), "addr", "bytes") == [(None, 2**29)]


def test_annotations_become_ranges():
    ranges = cudaviz.load(PYTORCH / "training.pickle").ranges
    assert len(ranges) == 6
    assert rows(ranges, "name", "kind", "start_ns", "end_ns")[0] == (
        "Optimizer.step#Adam.step", "annotation", 1798192871338251000, 1798192871410701000,
    )  # fmt: skip


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_and_gzip(tmp_path, protocol):
    data = pickle.loads((PYTORCH / "training.pickle").read_bytes())
    trace = load_bytes(tmp_path, gzip.compress(pickle.dumps(data, protocol)))
    assert trace.summary()["peak_used_bytes"] == 562_099_816


def test_a_bare_list_of_segments_with_history_blocks(tmp_path):
    blocks = [
        dict(size=1024, state="inactive", history=[dict(addr=4096, real_size=1000, frames=[])]),
        dict(
            size=512,
            state="active_allocated",
            history=[dict(addr=5120, real_size=8, frames=FRAMES)],
        ),
        dict(size=512, state="active_awaiting_free"),
    ]
    trace = load_pickled(tmp_path, [dict(device=1, address=4096, total_size=2048, blocks=blocks)])
    live = trace.baseline.query("level == 'block'")
    assert rows(live, "addr", "bytes", "device", "line") == [(5120, 8, 1, 40), (5632, 512, 1, None)]
    assert list(trace.stack(live["stack_id"].iloc[0])["function"]) == [
        "step",
        "deepcopy",
        "forward",
    ]
    assert figures(trace) == [520, 520, 2048, 2048]
    assert trace.summary()["launches"] is None
    assert "no history" in trace.summary()["notes"]


def test_without_times_the_order_stays(tmp_path):
    history = [entry("alloc", 0, 9), entry("free_completed", 0, 9), entry("alloc", 0, 4)]
    trace = load_pickled(
        tmp_path, dict(segments=[segment(0, 512, (0, 4))], device_traces=[history])
    )
    assert rows(trace.memory_timeline(), "time_ns", "used_bytes") == [
        (None, n) for n in (0, 9, 0, 4)
    ]
    assert "times" in trace.info.lacks
    assert trace.summary()["duration_ns"] is None


def test_devices_and_pinned_memory_stay_apart(tmp_path):
    snapshot = dict(
        segments=[segment(0, 512, (0, 7), device=2), segment(0, 1024)],
        device_traces=[
            [entry("alloc", 0, 100, time_us=1), entry("free_completed", 0, 100, time_us=3)],
            [],
            [entry("alloc", 0, 7, time_us=2, pool_id=(0, 1)), entry("snapshot", 0, 7, time_us=4)],
        ],
        host_segments=[segment(0, 512, (0, 30))],
        host_traces=[entry("alloc", 0, 30, time_us=5), entry("annotate", 0, 0, time_us=6)],
    )
    trace = load_pickled(tmp_path, snapshot)
    assert rows(trace.allocator, "time_ns", "device", "pool") == [
        (1000, 0, "torch"), (2000, 2, "torch"), (3000, 0, "torch"), (4000, 2, "torch"),
        (5000, None, "pinned"),
    ]  # fmt: skip
    assert figures(trace) == [100, 7, 1024, 1024]
    assert rows(trace.by_device(), "device", "peak_used_bytes", "peak_reserved_bytes") == [
        (0, 100, 1024),
        (2, 7, 512),
    ]
    assert trace.memory_timeline()["pinned_bytes"].iloc[-1] == 30


def test_pinned_memory_of_an_unknown_layout_is_left_out_with_a_note(tmp_path):
    snapshot = dict(segments=[segment(0, 1024, (0, 100))], host_segments=[dict(base=8, length=9)])
    trace = load_pickled(tmp_path, snapshot)
    assert figures(trace) == [100, 100, 1024, 1024]
    assert "Pinned host memory was left out" in trace.summary()["notes"]


@pytest.mark.parametrize("file", ["/tmp/torchinductor_me/3k/c3kx.py", "<eval_with_key>.7"])
def test_generated_code_is_not_the_users(tmp_path, file):
    frames = [dict(filename=file, line=90, name="call"), dict(filename="/a.py", line=4, name="f")]
    history = [entry("alloc", 0, 100, frames=frames)]
    snapshot = dict(segments=[segment(0, 1024, (0, 100))], device_traces=[history])
    assert rows(load_pickled(tmp_path, snapshot).live_blocks(), "file", "line") == [("/a.py", 4)]


def test_an_unknown_action_is_named(tmp_path):
    trace = load_pickled(tmp_path, dict(segments=[], device_traces=[[entry("defragment", 0, 1)]]))
    assert "defragment" in trace.summary()["notes"]


def simulate(rng, steps=120):
    """A plain allocator with fixed and expandable segments: its history, end and true bytes."""
    page, live, fixed, pages, history, truth = 4096, {}, {}, set(), [], [(0, 0)]

    def record(action, address, size):
        history.append(entry(action, address, size, time_us=len(history) // 3))
        truth.append((sum(live.values()), sum(fixed.values()) + page * len(pages)))

    for _ in range(steps):
        slot, choice = rng.randrange(8), rng.random()
        if choice < 0.6 and slot * 512 in live:
            record("free_requested", slot * 512, live[slot * 512])
            record("free_completed", slot * 512, live.pop(slot * 512))
        elif choice < 0.6:
            live[slot * 512] = rng.randint(1, 512)
            record("alloc", slot * 512, live[slot * 512])
        elif choice < 0.75 and (address := (slot + 1) << 20) in fixed:
            record("segment_free", address, fixed.pop(address))
        elif choice < 0.75:
            fixed[address] = page * rng.randint(1, 9)
            record("segment_alloc", address, fixed[address])
        elif (run := set(range(slot, slot + rng.randint(1, 3)))) <= pages or not run & pages:
            pages ^= run
            record(
                "segment_map" if run <= pages else "segment_unmap",
                2**30 + slot * page,
                len(run) * page,
            )
    segments = [segment(0, 0, *live.items()), *(segment(*pair) for pair in fixed.items())]
    segments += [segment(2**30 + index * page, page, is_expandable=True) for index in pages]
    return segments, history, truth


@pytest.mark.parametrize("seed", range(25))
def test_the_timeline_of_a_wrapped_ring_equals_a_plain_reference(tmp_path, seed):
    rng = random.Random(seed)
    segments, history, truth = simulate(rng)
    first = rng.randrange(len(history))
    trace = load_pickled(tmp_path, dict(segments=segments, device_traces=[history[first:]]))
    changes = zip(history[first:], truth[first + 1 :], strict=True)
    expected = [
        truth[first],
        *(after for step, after in changes if step["action"] != "free_requested"),
    ]
    assert rows(trace.memory_timeline(), "used_bytes", "reserved_bytes") == expected
    assert not trace.allocator["inferred"].any()
    assert rows(trace.between(10**9, 10**9).memory_timeline(), "used_bytes", "reserved_bytes") == [
        truth[-1]
    ]


@pytest.mark.parametrize(
    "skipped",
    [
        "free_requested",
        "free_completed",
        "free_requested free_completed",
        "alloc",
        "segment_free",
        "segment_alloc",
    ],
)
def test_skipped_actions_keep_the_end_right_and_say_so(tmp_path, skipped):
    segments, history, truth = simulate(random.Random(1), 400)
    history = [step for step in history if step["action"] not in skipped.split()]
    trace = load_pickled(tmp_path, dict(segments=segments, device_traces=[history]))
    timeline = rows(trace.memory_timeline(), "used_bytes", "reserved_bytes")
    assert timeline[-1] == truth[-1]
    assert min(map(min, timeline)) >= 0
    assert ("estimates" in (trace.summary()["notes"] or "")) == (skipped != "free_requested")
    if skipped == "free_completed":
        assert max(timeline) == max(truth)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_never_runs_code(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for data in (Trap(), dict(segments=[], extra=Trap())):
        with pytest.raises(TraceFormatError, match="names a global"):
            load_pickled(tmp_path, data, protocol)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"weights": [1.0]}, "not of a memory snapshot"),
        ([1, 2], "not of a memory snapshot"),
        (dict(segments=[dict(address=0, blocks=[])]), "total_size"),
        (dict(segments=[segment(0, -5)]), r"segments\[0\].total_size"),
        (dict(segments=[], device_traces=[[dict(action="alloc")]]), "no address or size"),
        (dict(segments=[], device_traces=[[entry("segment_map", 0, 8)]]), "disagree"),
        (dict(segments=[segment(0, 512, frames=[3])]), "got `int`"),
    ],
)
def test_other_content_is_refused(tmp_path, data, cause):
    with pytest.raises(TraceFormatError, match=cause):
        load_pickled(tmp_path, data)
