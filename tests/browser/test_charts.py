"""The memory chart and the lanes, with the mouse and the keys."""

import pytest
from browser.viewer import FAILURE_RED, column
from playwright.sync_api import expect
from support import samples, several
from support.sketch import MS, US, Sketch

pytestmark = pytest.mark.slow


@pytest.fixture
def solver(open_report):
    return open_report(samples.solver())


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


def test_a_click_selects_a_range_exactly(open_report):
    sketch = Sketch()
    for step in range(3):
        sketch.range(1, "user", 10 * MS, at=12 * step * MS, name=f"step {step}")
        sketch.launch(2, 9 * MS, kernel=f"kernel_{step}")
    viewer = open_report(sketch.tables())
    viewer.click(15 * MS, "ranges")
    assert column(viewer.table("Kernels"), "Kernel") == ["kernel_1"]
    expect(viewer.tab("Kernels")).to_contain_text("Selected step 1 from 12 ms to 22 ms (10 ms)")
    viewer.button("Clear selection").click()
    viewer.button("Select it").click()
    viewer.button("Zoom to selection").click()
    assert viewer.span == (12 * MS, 22 * MS)


def test_a_lane_of_many_kernels_does_not_take_the_colour_of_its_few_longer_memsets(open_report):
    sketch = Sketch()
    for _ in range(600):
        sketch.copy(1, 512, kind="memset", pageable=False, duration=3 * US)
        for _ in range(20):
            sketch.launch(2, 2 * US)
    viewer = open_report(sketch.tables())
    viewer.page.set_viewport_size(dict(width=700, height=1400))
    for lane, title in [("default stream", "step"), ("MainThread", "step")]:
        assert len(set(viewer.settle().lane_colours(lane)[50:-50])) == 1
        expect(viewer.hover(60 * MS, lane).locator(".name")).to_have_text(title)
    viewer.search("memset")
    expect(viewer.hover(60 * MS, "default stream").locator(".name")).to_have_text("memset")


def test_escape_or_a_click_elsewhere_closes_the_list_of_keys(solver, page):
    keys, button = solver.root.locator(".keys dl"), solver.root.get_by_label("Keys")
    solver.click(20 * MS, "compute")
    for close in (lambda: page.keyboard.press("Escape"), lambda: solver.press("Escape")):
        button.click()
        expect(keys).to_be_visible()
        close()
        expect(keys).to_be_hidden()
    expect(solver.details).to_be_visible()
    button.click()
    expect(keys).to_be_visible()
    solver.root.locator("h1").click()
    expect(keys).to_be_hidden()
