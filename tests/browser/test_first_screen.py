"""What a report opens on: its sentences, findings, memory and tab."""

import pytest
from browser.extension import LEAK, LOAD, palette, panel_viewer
from playwright.sync_api import expect
from support import samples, several
from support.paths import DATA
from support.sketch import MS, US, MiB, Sketch

import cudaviz
from cudaviz._util.units import format_bytes
from cudaviz.analysis.findings import leak
from cudaviz.trace import caveats
from cudaviz.trace.tables import Tables

pytestmark = pytest.mark.slow


@pytest.fixture
def solver(open_report):
    return open_report(samples.solver())


def test_several_gpus_open_on_the_one_that_failed_and_each_can_be_chosen(open_report):
    viewer = open_report(several.three_gpus((30, 24, 12)))
    tiles = viewer.root.get_by_role("region", name="GPUs").get_by_role("button")
    assert [text.split("\n")[:2] for text in tiles.all_inner_texts()] == [
        ["GPU 0", "peak 41 GiB"],
        ["GPU 1 ran out of memory", "peak 35 GiB"],
        ["GPU 2", "peak 23 GiB"],
    ]
    menu, refusals = viewer.root.get_by_label("Kind of memory"), viewer.memory.locator(".refusal")
    assert (menu.input_value(), refusals.count()) == ("device GPU 1", 1)
    assert "GPU 1: out of memory" in viewer.lane_labels()
    tiles.last.click()
    expect(menu).to_have_value("device GPU 2")
    expect(refusals).to_have_count(0)
    viewer.root.get_by_text("On GPU 0:").click()
    expect(menu).to_have_value("device GPU 0")
    expect(viewer.root.locator(".scope")).to_contain_text("on GPU 0: 41 GiB")


def test_it_opens_on_key_figures_and_draws_every_view(solver):
    figures = {
        "Peak used": "224 MiB",
        "Peak reserved": "256 MiB",
        "Launches": "6",
        "GPU busy": "49 ms",
        "Copies": "1",
        "Failed assertions": "1",
    }
    assert {label: solver.figure(label).inner_text() for label in figures} == figures
    assert solver.memory.locator("path.js-fill").count() >= 4
    assert solver.lane_labels() == [
        *("Failures", "gather line 3"),
        *("Host", "cells", "ranges", "", "MainThread", "loader"),
        *("GPU 0 · primary context", "compute", "upload", "GPU 0 · side", "stream 3"),
    ]
    upload = solver.lane_colours("upload")
    drawn = [solver.time_at(x / len(upload)) for x, colour in enumerate(upload) if colour]
    assert (min(drawn), max(drawn)) == pytest.approx((32 * MS, 38 * MS), abs=200 * US)


def test_an_empty_trace_says_so(open_report):
    expect(open_report(Tables()).root).to_contain_text("Nothing was recorded")


def test_caveats_are_pythons_and_a_failed_rule_gives_no_all_clear(
    open_report, page, monkeypatch, internal_errors
):
    monkeypatch.setattr(leak, "find", lambda analysis: 1 / 0)
    tables = samples.unknown_pools()
    info = tables.info.replace(complete=False, lost_events=3, notes=("Nothing was lost.",))
    open_report(tables.replace(info))
    *shown, failure = page.locator(".note").all_inner_texts()
    assert shown == caveats.sentences(info) and len(shown) == 3
    assert "rule leak" in failure and internal_errors()
    assert not page.locator(".all-clear").count()


def test_the_duration_and_the_busy_share_are_the_summarys(open_report):
    summary, viewer = cudaviz.demo().summary(), open_report(samples.demo())
    assert (summary["duration_ns"] // MS, round(summary["busy_share"], 2)) == (142, 0.88)
    expect(viewer.root.locator("header")).to_contain_text("142 ms")
    expect(viewer.root.locator(".figures")).to_contain_text("88% of the time")


def test_it_opens_on_the_memory_that_is_not_followed(open_report):
    viewer = open_report(cudaviz.load(DATA / "gpu" / "unfollowed_torch.cudaviz")._tables)
    assert viewer.figure("Peak not followed").inner_text() == "7.04 GiB"
    expect(viewer.root.locator(".figures")).not_to_contain_text("Peak used")
    expect(viewer.root.locator(".note.unfollowed")).to_contain_text("7.04 GiB")
    expect(viewer.charts.locator(".legend").first).to_contain_text("taken from the driver")


@pytest.mark.parametrize("lacks", [{}, {"gpu_activity": "No CUPTI."}])
def test_no_findings_is_an_all_clear_only_if_all_was_examined(open_report, lacks):
    switches = dict(samples="on", operands="on")
    viewer = open_report(Sketch().grow(1, 0, 512).tables(lacks=lacks, switches=switches))
    expect(viewer.root.locator(".no-findings")).to_contain_text("Examined: GPU memory")
    assert viewer.root.locator(".all-clear").count() == (not lacks)


def recorded(name):
    return cudaviz.load(DATA / "gpu" / f"{name}.cudaviz")._tables


def test_two_sentences_and_the_findings_come_before_the_charts(open_report, page):
    page.set_viewport_size(dict(width=1000, height=700))
    viewer = open_report(samples.demo())
    parts = viewer.root.locator(":scope > section").evaluate_all(
        "parts => parts.map(part => part.ariaLabel ?? part.className)"
    )
    assert parts[:4] == ["Where the time went", "What made the peak", "Findings", "timeline"]
    expect(viewer.memory).to_be_in_viewport(ratio=1)
    assert viewer.figure("Peak used").bounding_box()["y"] > viewer.charts.bounding_box()["y"]


def test_a_snapshot_opens_on_what_was_live_at_the_peak(open_report):
    trace = cudaviz.load(DATA / "pytorch" / "training.pickle")
    viewer, peak = open_report(trace._tables), trace.summary()["peak_used_bytes"]
    most = trace.by_line().dropna(subset="line").nlargest(1, "peak_bytes").iloc[0]
    expect(viewer.root.locator(".account")).to_have_text(
        f"GPU memory peaked at {format_bytes(peak)}; {most.peak_bytes / peak:.0%} of that from "
        f"record_torch.py line {most.line}."
    )
    expect(viewer.open_tab).to_have_text("Live blocks")
    expect(viewer.root.locator(".scope")).to_contain_text("At the peak")
    assert viewer.table("Lines")[0]["At the peak"] == format_bytes(most.peak_bytes)


def test_the_sentence_on_memory_says_whose_it_is_and_what_is_older(open_report):
    def sentence(sketch):
        viewer = open_report(sketch.tables())
        return viewer.root.get_by_role("region", name="What made the peak").inner_text()

    assert sentence(Sketch(unit=MiB).older(0, 24).alloc(1, 32, 8)) == (
        "GPU memory peaked at 32 MiB; 75% of that is older than the recording."
    )
    assert sentence(Sketch("x = f('`')", unit=MiB).alloc(1, 0, 8, pool="numpy", device=None)) == (
        "Memory in NumPy peaked at 8 MiB; all of that from train.py line 1, x = f('`')."
    )


def test_it_opens_on_the_tab_that_answers(open_report):
    expect(open_report(Sketch().launch(1, 50 * MS).sync(1).tables()).open_tab).to_have_text(
        "Kernels"
    )
    expect(open_report(recorded("slow_loader"), source=False).open_tab).to_have_text("Lines")
    expect(open_report(recorded("arrays_stages")).open_tab).to_have_text("Live blocks")
    refused = open_report(samples.pytorch("fragmented_oom.pickle"))
    expect(refused.root.get_by_role("tabpanel")).to_contain_text("1 GiB is free (hatched)")


def test_it_opens_on_the_memory_that_leaks_or_that_holds_anything(open_report):
    sketch = samples.leaking(Sketch(unit=MiB).grow(1, 0, 512), 2, pool="numpy", device=None)
    expect(open_report(sketch.tables()).menu).to_have_value("host")
    sketch = Sketch(unit=MiB).reserve(1, 0, 2).alloc(2, 64, 8, pool="numpy", device=None)
    expect(open_report(sketch.tables()).menu).to_have_value("host")


def test_no_tab_is_offered_that_has_nothing_to_show(open_report):
    assert open_report(Tables()).tabs() == []
    without_stacks = Sketch().alloc(None, 0, 512).launch(None, MS).sync(None).tables()
    assert open_report(without_stacks).tabs() == ["Kernels", "Live blocks"]
    elsewhere = open_report(recorded("unfollowed_torch"))
    assert not {"Live blocks", "Flame graph", "Address map"} & set(elsewhere.tabs())
    # In the first only a refusal has a line, and in the second nothing is live at the refusal.
    assert "Lines" not in open_report(recorded("memory_larger_than_the_card")).tabs()
    cached = open_report(recorded("memory_another_pool_has_it_cached"))
    assert cached.table("Live blocks")


def test_a_line_that_only_holds_older_memory_is_in_the_table(open_report):
    sketch = Sketch(unit=MiB).older(0, 24)
    sketch.rows["baseline"][0]["stack_id"] = sketch.stack(4)
    (row,) = open_report(sketch.tables()).table("Lines")
    assert row == {"Line": "train.py line 4", "At the peak": "24 MiB"}


def test_the_side_panel_answers_too_and_a_notebook_scrolls_to_a_click(lab):
    lab.page.set_viewport_size(dict(width=1280, height=600))
    lab.new_notebook(LOAD, LEAK, "import cudaviz\ncudaviz.demo().show()")
    lab.run(0)
    lab.run(1)
    palette(lab, "Show Panel")
    side = panel_viewer(lab)
    expect(side.root.get_by_role("region", name="What made the peak")).to_contain_text(
        "Memory in NumPy peaked at"
    )
    side.finding("leak").get_by_role("button").click()
    expect(side.memory).to_be_in_viewport()
    assert (side.tabs(), side.clipped()) == ([], [])

    lab.run(2)
    viewer = lab.viewer(2).wait()
    viewer.tab("Kernels").locator("tbody tr").last.click()
    expect(viewer.details.locator(".card-head")).to_be_in_viewport(ratio=0.99)
