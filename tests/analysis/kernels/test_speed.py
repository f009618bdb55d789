"""Figures and findings about kernels, on recordings of tests/gpu/test_kernel_speed.py."""

import pandas as pd
import pytest
from support.paths import DATA
from support.sampled_kernels import H100

import cudaviz
from cudaviz.trace.stacks import source_lines

ARRAY_BYTES = 256 << 20


def load(name):
    return cudaviz.load(DATA / "gpu" / f"kernels_{name}.cudaviz")


def about_kernels(trace):
    found = trace.findings()
    return list(found[found["kind"].isin(["small_grid", "slow_kernel"])].itertuples())


@pytest.mark.parametrize(
    ("name", "kind", "message", "fix"),
    [
        ("by_column", "slow_kernel", "10% of the card's 3.05 TiB/s", "threadIdx.x"),
        ("transposing", "slow_kernel", "strided access", "kernel_lines=True"),
        ("one_thread_a_block", "slow_kernel", "only 1 thread", "128 or 256"),
        ("total", "slow_kernel", "atomic updates", "__shfl_down_sync"),
        ("one_block", "small_grid", "uses 1 of the GPU's 132", "at least 132 blocks"),
        ("few_blocks", "small_grid", "8 blocks of 256 threads", "gridDim.x"),
        ("centres", "small_grid", "`cupy_sum` runs in 1 block", "matrix product"),
        ("bounding_box", "small_grid", "`cupy_max` runs in 2 blocks", "two steps"),
        ("spread", "small_grid", "cupy_var", "x.mean()"),
        ("own_reduction", "small_grid", "`apart`", "ReductionKernel"),
    ],
)
def test_a_slow_kernel_gets_its_cause_on_its_line(name, kind, message, fix):
    trace = load(name)
    (finding,) = about_kernels(trace)
    assert (finding.kind, finding.severity) == (kind, "warning")
    assert message in finding.message and fix in finding.fix
    assert "# <- " in source_lines(trace._tables)[finding.file, finding.line]
    assert 0.7 * finding.duration_ns < finding.saves_ns < finding.duration_ns


@pytest.mark.parametrize(
    ("name", "cause"), [("histogram", "atomic updates"), ("count_by_column", "strided access")]
)
def test_a_kernel_whose_data_decide_gets_a_cause_but_no_bandwidth(name, cause):
    (finding,) = about_kernels(trace := load(name))
    assert (finding.kind, finding.severity) == ("slow_kernel", "warning")
    assert cause in finding.message and "one pass over its arrays" in finding.message
    assert pd.isna(finding.saves_ns) and pd.isna(trace.by_kernel()["bytes_per_s"][0])


@pytest.mark.parametrize(
    "name",
    [
        *("centres_fixed", "bounding_box_fixed", "spread_fixed", "own_reduction_fixed"),
        *("scale", "saxpy", "product", "iterate", "unrolled", "delay", "side_by_side", "of_cupy"),
        *("gather", "threshold", "count_rare", "histogram_by_blocks"),
    ],
)
def test_a_kernel_that_is_quick_or_has_a_reason_gets_no_finding(name):
    assert about_kernels(load(name)) == []


def passes(row):
    rate = row["bytes_per_s"]
    return None if pd.isna(rate) else round(rate * row["mean_ns"] / 1e9 / ARRAY_BYTES, 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *dict(scale=2, saxpy=3, by_row=2, by_column=2).items(),
        *dict.fromkeys(
            ["a_tenth", "product", "iterate", "unrolled", "gather", "threshold"]
        ).items(),
    ],
)
def test_a_bandwidth_is_claimed_only_for_a_kernel_that_streams(name, expected):
    table = load(name).by_kernel()
    (row,) = table[table["kernel"] != "cupy_fill"].to_dict("records")
    assert passes(row) == expected


def test_no_claim_for_a_view_a_cached_array_or_a_matrix_product():
    rows = load("of_cupy").by_kernel().to_dict("records")
    claims = {row["short_name"].partition("__")[0]: passes(row) for row in rows}
    assert (claims["cupy_multiply"], claims["cupy_add"], claims["DeviceReduceKernel<plus>"]) == (
        2,
        2,
        1,
    )
    others = ["cupy_max", "cupy_sqrt", "cupy_negative", "cupy_subtract"]
    assert [claims[name] for name in others] == [None] * 4
    assert "gemm" in rows[0]["kernel"] and passes(rows[0]) is None


def test_the_figures_of_a_shape():
    row = load("one_thread_a_block").by_kernel().iloc[0]
    names = ["occupancy", "occupancy_limit", "multiprocessors_used", "local_bytes"]
    assert row[names].tolist() == [0.5, "block size", 132, 0]
    assert load("few_blocks").by_kernel()["multiprocessors_used"][0] == 8


@pytest.mark.parametrize("devices", [(), (dict(name="old"),), (H100 | dict(multiprocessors="x"),)])
def test_without_the_cards_limits_every_figure_is_null(devices):
    tables = load("by_column")._tables.tables
    trace = cudaviz.Trace(tables.replace(tables.info.replace(devices=devices)))
    names = ["occupancy", "multiprocessors_used", "local_bytes", "bytes_per_s", "bandwidth_share"]
    assert trace.by_kernel()[names].isna().all(axis=None) and about_kernels(trace) == []


def test_a_merge_and_a_window_keep_each_processs_functions():
    slow, quick = load("by_column"), load("saxpy")
    merged = cudaviz.merge([quick, slow])
    shares = merged.by_kernel().set_index("kernel")["bandwidth_share"].round(1)
    assert (shares["by_column"], shares["saxpy"]) == (0.1, 0.8)
    later = slow.between(slow.launches["launch_ns"][10], None)
    assert [each.kind for each in about_kernels(later)] == ["slow_kernel"]


def test_each_merged_file_keeps_its_own_card_or_its_lack_of_one():
    def on(name, *devices):
        tables = load(name)._tables.tables
        return cudaviz.Trace(tables.replace(tables.info.replace(devices=devices)))

    faster = H100 | dict(name="faster", bytes_per_s=2 * H100["bytes_per_s"])
    pair = cudaviz.merge([on("saxpy", faster), on("by_column", H100)])
    shares = cudaviz.merge([on("scale"), pair]).by_kernel().set_index("kernel")["bandwidth_share"]
    assert shares[["saxpy", "by_column"]].round(1).tolist() == [0.4, 0.1]
    assert pd.isna(shares["scale"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("shared", ["65,536 bytes", "49,152", "max_dynamic_shared_size_bytes = 65536"]),
        ("shared_of_the_card", ["1,048,576 bytes", "this card allows 232,448"]),
        ("threads", ["(64, 32, 1) has 2,048 threads", "limit is 1,024"]),
        ("depth", ["128 in z", "limit is 64"]),
        ("grid", ["70,000 in y", "limit is 65,535"]),
        ("registers", ["1,024 threads", "registers a thread", "65,536", "--maxrregcount=64"]),
    ],
)
def test_a_refused_launch_gives_the_figure_and_the_limit(name, words):
    finding = load(f"refused_{name}").findings().iloc[0]
    assert (finding["kind"], finding["severity"]) == ("bad_launch", "error")
    assert [each for each in words if each not in finding["message"] + finding["fix"]] == []


@pytest.mark.parametrize("name", ["threads", "registers"])
@pytest.mark.parametrize("blocks", [1, 4])
def test_a_kernel_for_one_block_is_told_to_index_by_its_block(name, blocks):
    tables = load(f"refused_{name}")._tables
    rows = [row | dict(grid_x=blocks) for row in tables.stored("refused_launches").to_pylist()]
    fix = cudaviz.Trace(tables.replace(refused_launches=rows)).findings()["fix"][0]
    assert ("blockIdx.x" in fix) == (blocks == 1)


def test_a_thread_with_a_whole_record_is_not_blamed_for_its_stride():
    tables = load("count_by_column")._tables
    rows = tables.stored("launches").to_pylist()
    # An eighth of the threads, so that each has 32 bytes of the array.
    fewer = [row | dict(grid_y=max(row["grid_y"] // 8, 1)) for row in rows]
    assert about_kernels(cudaviz.Trace(tables.replace(launches=fewer))) == []


@pytest.mark.parametrize(("share", "count"), [(0.16, 1), (0.3, 0)])
def test_a_stride_is_judged_as_for_a_kernel_without_loops(share, count):
    """One pass takes 13% of this kernel's time on an H200, and 16% on an H100."""
    tables = load("count_by_column")._tables.tables
    (card,) = tables.info.devices
    slower = {**card, "bytes_per_s": int(card["bytes_per_s"] * 0.13 / share)}
    trace = cudaviz.Trace(tables.replace(tables.info.replace(devices=(slower,))))
    assert len(about_kernels(trace)) == count


def test_blocks_that_differ_only_in_y_are_two_shapes():
    tables = load("scale")._tables
    rows = tables.stored("launches").to_pylist()
    whole = cudaviz.Trace(tables).by_kernel().iloc[0]
    first = next(row for row in rows if row["kernel"] == whole["kernel"])
    # Three times the threads fit a multiprocessor less well.
    first["block_y"] = 3
    changed = cudaviz.Trace(tables.replace(launches=rows)).by_kernel().iloc[0]
    assert changed["occupancy"] == whole["occupancy"] == 1
