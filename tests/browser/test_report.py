"""The viewer in a report, opened from file:// with the network off."""

import re

import pytest
from playwright.sync_api import expect
from support import samples, several
from support.paths import DATA
from support.sketch import MS, US, Sketch

import cudaviz
from cudaviz.analysis.findings import leak
from cudaviz.trace import caveats
from cudaviz.trace.tables import Tables

pytestmark = pytest.mark.slow

FAILURE_RED = "#c4231b"
NARROW = {
    "solver": samples.solver,
    "demo": samples.demo,
    "sampled": lambda: cudaviz.load(DATA / "gpu" / "slow_pool_emptied.cudaviz")._tables,
    "arrays": lambda: cudaviz.load(DATA / "gpu" / "arrays_stages.cudaviz")._tables,
    "streams": samples.many_streams,
    "snapshot": lambda: samples.pytorch("leak.pickle"),
    "gpus": several.three_gpus,
    "libraries": several.libraries,
    "kineto": lambda: samples.pytorch("profile.json.gz"),
}


@pytest.fixture
def solver(open_report):
    return open_report(samples.solver())


def column(rows, title):
    return [row[title] for row in rows]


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


def test_memory_stacks_by_library(open_report):
    assert not open_report(samples.solver()).button("By library").count()
    viewer = open_report(several.libraries())
    viewer.button("By library").click()
    viewer.page.mouse.move(*viewer.point(24.5 * MS))
    shares = viewer.tip.locator(".shares > div")
    expect(shares).to_have_count(6)
    assert [text.split("\n") for text in shares.all_inner_texts()] == [
        ["not followed", "900 MiB"],
        ["PyTorch, cached", "512 MiB"],
        ["PyTorch", "1.5 GiB"],
        ["JAX (totals only), cached", "960 MiB"],
        ["JAX (totals only)", "64 MiB"],
        ["CuPy", "1 GiB"],
    ]
    # One under another, and none cut off.
    assert len({share.bounding_box()["y"] for share in shares.all()}) == 6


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


@pytest.mark.parametrize(
    ("time", "lane", "words"),
    [
        (20 * MS, None, ["192 MiB", "solve.py line 5", "scratch = cp.empty(2**24)"]),
        (20 * MS, "compute", ["smooth", "28 ms", "solve.py line 7"]),
        (35 * MS, "upload", ["copy host to device", "32 MiB", "solve.py line 8"]),
        (5 * MS, "MainThread", ["compile smooth", "7 ms", "solve.py line 7"]),
        (75 * MS, "gather line 3", ["index[i] < n", "1,200 threads", "solve.py line 9"]),
    ],
)
def test_hovering_names_the_users_line(solver, time, lane, words):
    tip = solver.hover(time, lane).inner_text()
    assert [word for word in words if word not in tip] == []


def test_a_kernel_shows_its_launch_stack_and_time_in_the_queue(solver):
    solver.click(20 * MS, "compute")
    facts = solver.facts(solver.details)
    assert (facts["In the queue"], facts["Grid"]) == ("2 ms", "4,096 × 1 × 1")
    assert solver.details.locator(".stack code").all_inner_texts() == [
        samples.SOURCE[7],
        samples.SOURCE[20],
    ]


def test_a_wait_shows_what_it_waited_for(solver):
    solver.click(30 * MS, "MainThread")
    assert solver.facts(solver.details)["Waited for"] == "smooth from solve.py line 7"
    solver.details.get_by_role("button", name="smooth").click()
    expect(solver.details.locator(".name")).to_have_text("smooth")


def test_an_assertion_shows_its_source_and_where_in_the_grid_it_failed(solver):
    card = solver.root.get_by_role("region", name="Failed assertion")
    expect(card.locator(".guilty")).to_contain_text("assert(index[i] < n);")
    assert solver.facts(card)["First block"] == "(3584, 0, 0)"
    parts = card.locator(".grid-map i").evaluate_all("parts => parts.map(part => part.title)")
    assert [part for part in parts if not part.endswith(": 0 threads")] == [
        "blockIdx.x 3,584 to 3,839: 200 threads",
        "blockIdx.x 3,840 to 4,095: 1,000 threads",
    ]


def test_a_finding_zooms_to_its_evidence_and_shows_its_source(open_report):
    leak = samples.pytorch("leak.pickle")
    file = next(name for name in leak["stacks"]["file"].unique() if "record_torch" in name)
    viewer = open_report(leak.replace(sources=[dict(file=file, line=19, text="keep(logits)")]))
    start, end = viewer.span
    viewer.root.locator(".finding.warning > button").click()
    expect(viewer.root.locator(".evidence code")).to_have_text("keep(logits)")
    assert viewer.span[1] - viewer.span[0] < (end - start) / 4
    expect(viewer.root.get_by_role("tab", selected=True)).to_have_text("Live blocks")


def test_a_failed_assertions_finding_zooms_to_its_launch(solver):
    solver.root.locator(".finding.error > button").click()
    assert solver.span == pytest.approx((67.5 * MS, 82.5 * MS), abs=US)
    expect(solver.root.locator(".evidence code")).to_have_text(samples.SOURCE[9])


def test_the_address_map_shows_fragmentation(open_report):
    viewer = open_report(samples.pytorch("fragmented_oom.pickle"))
    viewer.root.locator(".finding.error > button").click()
    panel = viewer.root.get_by_role("tabpanel")
    expect(panel).to_contain_text("1 GiB is free (hatched). The largest free piece is 128 MiB.")
    expect(panel.locator(".hatched i")).to_have_count(8)


def test_blocks_and_flames_are_of_the_peak_or_of_a_clicked_moment(solver):
    assert column(solver.table("Live blocks"), "Size") == ["128 MiB", "64 MiB", "32 MiB"]
    solver.click(80 * MS)
    assert column(solver.table("Live blocks"), "Size") == ["64 MiB", "32 MiB"]
    assert solver.tab("Flame graph").locator(".flame > button").all_inner_texts() == [
        "96 MiB all",
        "96 MiB solve.py line 20",
        "64 MiB solve · solve.py line 3",
        "32 MiB solve · solve.py line 8",
    ]


def test_a_flame_graph_starts_at_the_cell_and_not_in_ipython(open_report):
    flames = open_report(samples.demo()).tab("Flame graph").locator(".flame > button")
    expect(flames.nth(1)).to_contain_text("In[1] line")


class TestTime:
    @pytest.fixture
    def viewer(self, open_report):
        sketch = Sketch("x = load('<b>')\nstep(x)").grow(2, 0, 512).compile(2, "step", 200 * MS)
        for _ in range(4):
            with sketch.call(1, "read", "/env/site-packages/reader.py"):
                sketch.work(7, 100 * MS, cpu=0.1).work(8, 50 * MS)
            sketch.launch(2, 50 * MS).sync(2)
        return open_report(sketch.tables())

    def test_it_opens_with_a_sentence_and_a_bar(self, viewer):
        account = viewer.root.locator("header + section")
        assert account.locator("p").inner_text() == (
            "The GPU was idle for 80% of 1 s; 75% of that at train.py line 1, x = load('<b>')."
        )
        widths = account.locator(".shares i").evaluate_all("all => all.map(i => i.offsetWidth)")
        assert [round(width / sum(widths), 1) for width in widths if width > 2] == [0.2, 0.6, 0.2]

    def test_the_hosts_lane_shows_a_line_as_one_span(self, viewer):
        bars = viewer.lane("MainThread").locator(".bar.sample")
        assert bars.all_inner_texts() == ["x = load('<b>')"] * 4
        viewer.click(250 * MS, "MainThread")
        assert viewer.facts(viewer.details)["On a CPU"] == "10%"
        expect(viewer.details).to_contain_text("reader.py line 7")

    def test_the_flame_graph_follows_the_selection_and_the_measure(self, viewer):
        def flames():
            texts = viewer.tab("Time").locator(".flame > button").all_inner_texts()
            return [text for text in texts if text]

        assert flames() == [
            *("1 s all", "600 ms train.py line 1"),
            *("400 ms read · reader.py line 7", "200 ms read · reader.py line 8"),
            *("400 ms train.py line 2", "200 ms compile", "200 ms kernel"),
        ]
        viewer.root.get_by_label("Whose time").select_option("host_ns")
        assert flames()[0] == "600 ms all"
        viewer.drag(210 * MS, 290 * MS)
        assert [text.split(" ms ")[1] for text in flames()][-1] == "read · reader.py line 7"
        assert column(viewer.table("Lines"), "Host time")[0][:2] in ("79", "80")

    def test_a_remark_with_nothing_to_do_is_folded_away(self, viewer):
        expect(viewer.root.locator(".finding.warning")).to_contain_text("saves about 600 ms")
        remark = viewer.root.locator(".finding.info")
        expect(remark).to_be_hidden()
        viewer.root.get_by_text("1 remark needs no fix").click()
        expect(remark).to_contain_text("on first use")


def test_it_holds_holders_the_ledger_and_versions(solver):
    (holder,) = solver.table("Holders")
    assert (holder["Held by"], holder["To free it"]) == ('model["w"]', 'del model["w"]')
    bars = solver.tab("Ledger").locator(".ledger i")
    widths = bars.evaluate_all("bars => bars.map(bar => bar.offsetWidth)")
    shares = [1024 * width / sum(widths) for width in widths]
    assert shares == pytest.approx([96, 160, 512, 256], abs=2)
    assert solver.facts(solver.tab("About")) == {"GPU": "Sketched GPU, 1 GiB", "CuPy": "14.2.0"}


def test_the_mouse_zooms_about_the_pointer_and_pans(solver, page):
    whole = solver.span
    x, y = solver.point(30 * MS)
    page.mouse.move(x, y)
    page.keyboard.down("Control")
    for _ in range(4):
        page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    start, end = solver.span
    assert end - start < 40 * MS
    assert solver.point(30 * MS)[0] == pytest.approx(x, abs=6)

    page.keyboard.down("Shift")
    solver.drag(30 * MS, 25 * MS)
    page.keyboard.up("Shift")
    assert solver.span == pytest.approx((start + 5 * MS, end + 5 * MS), abs=200 * US)
    solver.button("Show all").click()
    assert solver.span == whole


def test_a_double_click_on_a_range_zooms_to_it(solver, page):
    whole = solver.span
    page.mouse.dblclick(*solver.point(20 * MS, ""))
    assert solver.span == pytest.approx((0, 50 * MS), abs=2 * MS)
    page.mouse.dblclick(*solver.point(20 * MS))
    assert solver.span == whole


def test_the_keyboard_zooms_pans_moves_the_cursor_and_picks(solver):
    whole = solver.span
    solver.press("w", "w")
    start, end = solver.span
    assert end - start == pytest.approx((whole[1] - whole[0]) / 2.25)
    solver.press("d")
    assert solver.span[0] == pytest.approx(start + (end - start) / 5)
    solver.press("f", *["ArrowDown"] * 4, "Enter")
    assert solver.span == whole
    expect(solver.details.locator(".name")).to_have_text("In[1]")
    solver.press("Escape")
    expect(solver.details).to_be_hidden()


def test_the_keyboard_selects_a_range_and_zooms_to_it(solver):
    solver.hover(43 * MS)
    solver.press("[")
    solver.hover(56 * MS)
    solver.press("]", "z")
    assert solver.span == pytest.approx((43 * MS, 56 * MS), abs=200 * US)
    assert column(solver.table("Kernels"), "Launches") == ["2", "1"]


def test_one_cursor_crosses_memory_and_lanes(solver):
    solver.hover(20 * MS, "compute")
    cursor = solver.root.locator(".cursor").bounding_box()
    assert cursor["x"] == pytest.approx(solver.point(20 * MS)[0], abs=2)
    for lane in (None, "gather line 3", "stream 3"):
        assert cursor["y"] < solver.point(20 * MS, lane)[1] < cursor["y"] + cursor["height"]


def test_a_dragged_range_fills_the_tables(solver):
    solver.drag(43 * MS, 56 * MS)
    kernels = [(row["Kernel"], row["Launches"], row["GPU time"]) for row in solver.table("Kernels")]
    assert kernels == [("gather", "2", "6 ms"), ("smooth", "1", "2 ms")]
    solver.button("Clear selection").click()
    assert column(solver.table("Kernels"), "Launches") == ["2", "4"]


def test_tables_sort(solver):
    assert column(solver.table("Kernels"), "Kernel") == ["smooth", "gather"]
    for expected in (["4", "2"], ["2", "4"]):
        solver.root.locator("th button", has_text="Launches").click()
        assert column(solver.table("Kernels"), "Launches") == expected


@pytest.mark.parametrize("query", ["GATH", "solve.py:9", "line 9"])
def test_a_search_highlights_its_matches(solver, query):
    def colours():
        lane, (start, end) = solver.lane_colours("compute"), solver.span
        return [lane[int((at * MS - start) / (end - start) * len(lane))] for at in (20, 51)]

    smooth, gather = colours()
    solver.search(query)
    expect(solver.root.get_by_role("status")).to_have_text("4 launches match")
    assert colours()[0] != smooth
    assert colours()[1] == gather


def test_a_reduction_hides_no_extreme(open_report):
    viewer = open_report(samples.haystack())
    tallest = viewer.memory.locator("path.js-line").evaluate_all(
        "paths => Math.max(...paths.map(path => path.getBBox().height))"
    )
    assert tallest > 0.85 * viewer.memory.bounding_box()["height"]
    lane = viewer.lane_colours("stream 1")
    assert viewer.time_at(lane.index(FAILURE_RED) / len(lane)) == pytest.approx(70e9, rel=0.01)

    viewer.search("rare")
    lane = viewer.lane_colours("stream 1")
    faded = lane[len(lane) // 2]
    found = [x for x, colour in enumerate(lane) if colour not in (None, faded, FAILURE_RED)]
    assert [viewer.time_at(x / len(lane)) for x in found] == [pytest.approx(30e9, rel=0.01)]


def test_pointing_near_a_spike_names_it(open_report, page):
    viewer = open_report(samples.haystack())
    x, y = viewer.point(30e9)
    page.mouse.move(x + 2, y)
    assert viewer.facts(viewer.settle().tip)["Used"] == "1 GiB"


def test_hundreds_of_streams_scroll_under_one_summary(open_report):
    viewer = open_report(samples.many_streams(300))
    assert viewer.charts.bounding_box()["height"] < 600
    assert "all 300 streams" in viewer.lane_labels()
    expect(viewer.root.locator(".legend.under")).to_contain_text("286 more lanes")
    viewer.root.locator(".lanes").evaluate("lanes => lanes.scrollTo(0, lanes.scrollHeight)")
    expect(viewer.lane("stream 300")).to_be_visible()
    expect(viewer.hover(310 * MS, "stream 300")).to_contain_text("part_300")


def test_lanes_group_by_process_and_device(open_report):
    viewer = open_report(samples.cluster())
    headings = viewer.root.locator(".lane.heading").all_inner_texts()
    groups = ("Host", "GPU 0", "GPU 1")
    assert headings == [f"rank {rank} · {group}" for rank in (0, 1) for group in groups]
    viewer.root.get_by_label("Kind of memory").select_option(label="rank 1 · GPU 0")
    assert column(viewer.table("Live blocks"), "Size") == ["128 MiB"]


def test_a_trace_with_no_times_counts_events(open_report):
    viewer = open_report(samples.untimed())
    expect(viewer.root.locator(".ruler .label")).to_have_text("event number")
    expect(viewer.tab("Live blocks")).to_contain_text("At the peak (event 2): 2 MiB in 2 blocks")


def test_an_empty_trace_says_so(open_report):
    expect(open_report(Tables()).root).to_contain_text("Nothing was recorded")


@pytest.mark.parametrize("text", samples.MARKUP)
def test_names_stay_text(open_report, page, text):
    page.on("dialog", lambda dialog: pytest.fail("A script in a name ran."))
    viewer = open_report(samples.named(text))
    assert page.title() == f"{text} · cudaviz report"
    assert viewer.root.locator("h1").inner_text() == text
    assert viewer.lane_labels().count(text) == 2
    viewer.page.mouse.move(*viewer.point(7 * MS, text))
    viewer.click(7 * MS, text)
    assert viewer.tip.locator(".name").inner_text() == text
    assert viewer.details.locator("code").all_inner_texts() == [text, text]
    for tab in ("Kernels", "Lines", "Live blocks", "Holders", "Ledger", "About"):
        assert text in viewer.tab(tab).inner_text()
        assert viewer.root.locator("a, script, b b").count() == 0
    for tab in ("Flame graph", "Time", "Address map"):
        assert f"{text.replace('/', '')} line 3" in viewer.tab(tab).inner_text()
    assert text in viewer.root.locator(".finding.error .message").inner_text()


def test_the_theme_follows_the_system(solver, page):
    expect(solver.root).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(solver.root).to_have_css("background-color", "rgb(20, 23, 28)")
    assert FAILURE_RED not in solver.lane_colours("compute")


@pytest.mark.parametrize("sample", NARROW)
def test_nothing_is_clipped_at_700_pixels(open_report, page, sample):
    page.set_viewport_size({"width": 700, "height": 1400})
    viewer = open_report(NARROW[sample]())
    for tab in viewer.root.get_by_role("tab").all_inner_texts():
        viewer.tab(tab)
        assert viewer.clipped() == [], tab


def test_a_report_for_sharing_shows_lines_without_their_text(open_report):
    viewer = open_report(samples.solver(), source=False)
    assert viewer.hover(20 * MS, "compute").locator(".source-line").inner_text() == (
        "solve.py line 7"
    )
    assert not re.search(r"private|blockDim|cp\.empty", viewer.root.inner_html())


def test_a_damaged_report_says_so(open_report, page, tmp_path):
    open_report(samples.solver())
    report = tmp_path / "report.html"
    report.write_text(re.sub(r"(hidden><i>.{40}).{40}", r"\1", report.read_text()))
    page.reload()
    expect(page.get_by_text("This trace cannot be shown")).to_be_visible()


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
    assert (summary["duration_ns"] // MS, round(summary["busy_share"], 2)) == (149, 0.71)
    expect(viewer.root.locator("header")).to_contain_text("150 ms")
    expect(viewer.root.locator(".figures")).to_contain_text("71% of the time")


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


def test_the_peak_is_explained_and_a_launch_leads_to_its_arrays_and_on(open_report):
    trace = cudaviz.load(DATA / "gpu" / "arrays_stages.cudaviz")
    viewer, (first, second) = open_report(trace._tables), trace.live_blocks()["line"][:2]
    peak = viewer.root.get_by_role("region", name="What made the peak")
    expect(peak).to_contain_text("768 MiB in use, 768 MiB not used again")
    expect(viewer.root.locator(".finding").first).to_contain_text("saves about 384 MiB")
    assert column(viewer.table("Lines"), "At the peak").count("384 MiB") == 4
    block = viewer.table("Live blocks")[0]
    assert block["Array"] == "(96, 1024, 1024) float32"
    assert block["Last used"] == f"array_programs.py line {second}"

    viewer.tab("Kernels").locator("tbody tr").filter(has_text="cupy_subtract").click()
    arrays = viewer.details.get_by_role("button", name="(96, 1024, 1024) float32")
    expect(arrays).to_have_count(2)
    arrays.first.click()
    assert viewer.settle().facts(viewer.details)["Made at"] == f"array_programs.py line {first}"
    expect(viewer.details.locator("tbody tr")).to_contain_text([f"line {second}", f"line {first}"])
    viewer.details.get_by_role("button", name="cupy_fill").click()
    expect(viewer.details.locator(".name")).to_have_text("cupy_fill")
