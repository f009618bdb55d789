import gzip
import json

import pytest
from hypothesis import given, settings, strategies as st
from support.paths import PYTORCH
from support.sketch import EPOCH, MS, MiB, Sketch

import cudaviz
from cudaviz.trace.info import DEVICE_MEMORY, GPU_ACTIVITY, Dropped
from cudaviz.trace.merging import Renumbering
from cudaviz.trace.schema import FRAMES
from cudaviz.trace.tables import Tables


def merged(*parts):
    return cudaviz.merge(cudaviz.Trace(tables) for tables in parts)


def rank(number, **info):
    """Every rank uses the same address, stream, generation and stack id."""
    sketch = Sketch("x = make()\nrun(x)", f"/job/rank{number}.py", start_ns=EPOCH + number)
    sketch.add("processes", id=0, host="node")
    sketch.alloc(1, 4096, (number + 1) * MiB).launch(2, 5 * MS, 7, f"kernel{number}")
    return sketch.tables(rank=number, **info)


def test_ids_are_kept_apart_and_stacks_stay_with_their_events():
    trace = merged(rank(0), rank(1), rank(2))
    launches = trace.launches
    for column in ("process", "stream", "context", "generation", "correlation", "stack_id"):
        assert launches[column].nunique() == 3, column
    names = trace.processes.set_index("id")["name"]
    streams = trace.streams.set_index("id")
    for number, launch in enumerate(launches.itertuples()):
        assert (launch.kernel, launch.file) == (f"kernel{number}", f"/job/rank{number}.py")
        assert trace.stack(launch.stack_id)["source"].tolist() == ["run(x)"]
        assert names[launch.process] == f"rank {number}"
        assert streams.loc[launch.stream, ["name", "process"]].tolist() == ["stream 7", number]


def test_every_column_that_holds_an_id_is_renumbered():
    """Fails when the schema gains a whole-number column that nobody has thought about here."""
    kept = {"thread", "device", "line", "addr", "handle", "priority", "creation_flags", "pid"}
    kept |= {"source_device", "target_device", "registers", "argument", "failed_threads"}
    kept |= {"instruction", "offset", "failed_line", "elements", "function", "carveout", "samples"}
    kept |= {"instructions", "double_instructions", "max_threads"}
    kept |= {
        "line_number",
        "source_line",
        "grid_map_columns",
        "occurrences",
        "template",
        "function_line",
    }
    for name, spec in FRAMES.items():
        numbers = [column for column, kind in spec.columns.items() if str(kind).startswith("int")]
        tables, renumbering = Tables({name: [dict.fromkeys(numbers, 5)]}), Renumbering()
        first, second = (renumbering.apply(n, tables).stored(name) for n in range(2))
        same = {column for column in numbers if first[column] == second[column]}
        measures = {c for c in same if c.endswith(("_ns", "bytes", "_x", "_y", "_z"))}
        assert same - measures - kept == ({"id"} if name in ("threads", "functions") else set()), (
            name
        )


def test_a_free_never_takes_another_process_block_at_the_same_address():
    keeps = Sketch("a = make()").alloc(1, 4096, 8 * MiB)
    frees = Sketch("b = make()\ndel b", "/job/other.py", start_ns=EPOCH + 1)
    frees.alloc(1, 4096, 2 * MiB).free(2, 4096, 2 * MiB)
    trace = merged(keeps.tables(), frees.tables())
    figures = trace.summary()
    assert (figures["peak_used_bytes"], figures["final_used_bytes"]) == (10 * MiB, 8 * MiB)
    assert trace.live_blocks(frees.now)["file"].tolist() == ["/job/train.py"]


def test_the_joint_peak_follows_time_and_is_not_the_sum_of_peaks():
    early = Sketch("a").alloc(1, 1, 8 * MiB).free(1, 1, 8 * MiB)
    late = Sketch("b", start_ns=EPOCH + 5 * MS).alloc(1, 1, 4 * MiB).free(1, 1, 4 * MiB)
    trace = merged(late.tables(), early.tables())
    assert trace.summary()["peak_used_bytes"] == 8 * MiB
    assert trace.allocator["time_ns"].is_monotonic_increasing
    assert "ended before others began" in trace.summary()["notes"]


def test_rows_of_one_process_keep_their_order_when_its_clock_steps_back():
    stepped = Sketch("a").alloc(1, 1, MiB)
    stepped.pause(-50 * MS)
    trace = merged(stepped.free(1, 1, MiB).tables(), rank(1))
    own = trace.allocator.query("process == 0")
    assert own["action"].tolist() == ["alloc", "free_completed"]


def test_assertions_stay_tied_to_their_launches():
    failure = dict(assertion_msg="i < n", caller=1, time_ns=EPOCH + 3 * MS, stream=7)
    trace = merged(rank(0), rank(1).replace(assertions=[failure]))
    (caller,) = trace.assertions["caller"]
    assert trace.launches.set_index("generation").loc[caller, "kernel"] == "kernel1"
    assert trace.assertions["process"].tolist() == [1]


def test_a_merged_trace_merges_again_and_survives_a_file(tmp_path):
    cudaviz.merge([merged(rank(0), rank(1)), merged(rank(2), rank(3))]).save(tmp_path / "all")
    trace = cudaviz.load(tmp_path / "all")
    assert trace.processes["name"].tolist() == [f"rank {number}" for number in range(4)]
    assert trace.launches["stream"].nunique() == trace.launches["generation"].nunique() == 4
    assert trace.summary()["final_used_bytes"] == 10 * MiB


def test_what_only_some_processes_lack_is_said_of_them_and_hides_no_figure():
    blind = rank(1, lacks={GPU_ACTIVITY: "CUPTI is missing."}).replace(launches=[])
    figures = merged(rank(0), blind).summary()
    assert (figures["launches"], figures["lacks"]) == (1, "rank 1: CUPTI is missing.")
    assert merged(blind, blind).summary()["launches"] is None


def test_an_incomplete_process_is_marked():
    trace = merged(rank(0), rank(1, complete=False, notes=("It died.",)))
    assert trace.processes["complete"].tolist() == [True, False]
    assert (trace.info.complete, trace.info.notes) == (False, ("rank 1: It died.",))


def test_dropped_totals_add_up_and_the_peak_is_doubted():
    parts = (rank(n, dropped=Dropped(events=10, launches=4, peak_used_bytes=MiB)) for n in (0, 1))
    trace = merged(*parts)
    assert (trace.summary()["dropped"], trace.summary()["launches"]) == (20, 10)
    assert "joint peak" in trace.info.lacks[f"{DEVICE_MEMORY}_in_part"]


def test_clocks_of_different_hosts_are_not_claimed_to_agree():
    assert merged(rank(0), rank(1)).info.notes == ()
    elsewhere = (
        Sketch("a").add("processes", id=0, host="other").launch(1, 5 * MS, kernel="k").tables()
    )
    assert "2 hosts" in merged(rank(0), elsewhere).info.notes[0]


def test_lines_given_directly_do_not_blank_those_that_come_from_stacks():
    direct = Tables({"launches": [dict(kernel="k", start_ns=1, end_ns=2, file="a.py", line=9)]})
    assert merged(direct, rank(0)).launches["line"].tolist() == [9, 2]


def test_per_rank_pytorch_traces(tmp_path):
    document = json.loads(gzip.decompress((PYTORCH / "profile.json.gz").read_bytes()))
    for number in (0, 1):
        document["distributedInfo"] = {"rank": number}
        (tmp_path / f"{number}.json").write_text(json.dumps(document))
    one, other = (cudaviz.load(tmp_path / f"{number}.json") for number in (0, 1))
    trace = cudaviz.merge([one, other])
    assert trace.processes["name"].tolist() == ["rank 0", "rank 1"]
    for figure in ("launches", "kernel_ns", "copy_bytes", "final_used_bytes", "syncs"):
        assert trace.summary()[figure] == 2 * one.summary()[figure], figure
    for column in ("stream", "correlation"):
        assert trace.launches.groupby(column)["process"].nunique().max() == 1
    assert trace.by_line()["host_wait_ns"].sum() == 2 * one.by_line()["host_wait_ns"].sum()


def test_nothing_to_merge():
    with pytest.raises(cudaviz.ArgumentError, match="at least one"):
        cudaviz.merge([])
    assert merged(Tables(), Tables()).processes["name"].tolist() == ["trace (1)", "trace (2)"]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(-5, 2**50), min_size=1))))
def test_batches_in_any_order_get_one_number_for_each_id(batches):
    renumbering, numbers = Renumbering(), {}
    for source, ids in batches:
        batch = renumbering.apply(source, Tables({"launches": {"generation": ids}}))
        for old, new in zip(ids, batch["launches"]["generation"], strict=True):
            assert numbers.setdefault((source, old), new) == new
    assert len(set(numbers.values())) == len(numbers)
