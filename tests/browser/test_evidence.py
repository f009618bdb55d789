"""What a click on a finding or a failure leads to."""

import re

import pytest
from browser.viewer import FAILURE_RED
from playwright.sync_api import expect
from support import samples
from support.paths import CHECKOUT, DATA
from support.sketch import MS, US, MiB, Sketch

import cudaviz

pytestmark = pytest.mark.slow


@pytest.fixture
def solver(open_report):
    return open_report(samples.solver())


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


def test_a_finding_turns_to_its_own_memory_and_its_own_blocks(open_report):
    sketch = Sketch(unit=MiB)
    for number in range(12):
        sketch.alloc(10 + number, 10_000 + 40 * number, 40)
    samples.leaking(sketch, 1)
    samples.leaking(sketch, 2, pool="numpy", device=None)
    samples.leaking(sketch, 3, pool="pinned", device=None)
    viewer = open_report(sketch.tables())
    viewer.menu.select_option("pinned")
    for line, memory in [(1, "device"), (2, "host"), (3, "pinned"), (1, "device")]:
        viewer.root.get_by_text(f"train.py line {line} keeps more").first.click()
        expect(viewer.menu).to_have_value(memory)
        first = viewer.root.get_by_role("tabpanel").locator("tbody .place").first
        expect(first).to_have_text(f"train.py line {line}")


def test_a_selection_elsewhere_does_not_hide_a_findings_evidence(solver):
    solver.drag(5 * MS, 10 * MS)
    solver.finding("assertion").get_by_role("button").click()
    solver.button("Show all").click()
    expect(solver.root.locator(".selection")).to_have_count(0)


def test_a_recorded_race_shows_both_of_its_kernels(open_report):
    trace = cudaviz.load(DATA / "gpu" / "checks_race.cudaviz")
    viewer, race = open_report(trace._tables), trace.launches.tail(2)
    finding = viewer.finding("stream race")
    finding.get_by_role("button").click()
    expect(finding.locator(".facts dd")).to_have_text(
        [re.compile(rf"{row.kernel} from .* line {row.line}") for row in race.itertuples()]
    )
    start, end = (trace.info.start_ns + int(at) for at in viewer.span)
    assert start < race["start_ns"].min() and race["end_ns"].max() < end
    for lane in ("default stream", "stream 15"):
        assert FAILURE_RED in viewer.lane_colours(lane)
    finding.get_by_role("button", name="fill", exact=True).click()
    expect(viewer.details.locator(".name")).to_have_text("fill")


def test_a_race_with_a_copy_in_a_loop_shows_the_copy_of_its_own_round(open_report):
    sketch, copy = Sketch(), dict(pageable=False, duration=2 * MS)
    for round_ in range(3):
        sketch.copy(1, 512, stream=2, at=10 * round_ * MS, **copy).pause(3 * MS).launch(2, MS, 3)
        if round_ == 1:
            check = dict(kind="stream_race", severity="warning", message="A race.", fix="Wait.")
            launch = dict(generation=sketch.generation, stream=3, time_ns=sketch.now)
            sketch.event("checks", 2, related_stack_id=sketch.stack(1), **check | launch)
    viewer = open_report(sketch.tables())
    lane = viewer.lane_colours("stream 2")
    red = [viewer.time_at(x / len(lane)) for x, colour in enumerate(lane) if colour == FAILURE_RED]
    assert (red[0], red[-1]) == pytest.approx((10 * MS, 12 * MS), abs=100 * US)
    viewer.click(11 * MS, "stream 2")
    facts = viewer.facts(viewer.details)
    assert facts["Queued first"] == "copy device to host from train.py line 1"
    assert facts["Queued second"] == "step from train.py line 2"


def test_the_failures_of_one_site_can_be_turned_through(open_report):
    tables = samples.solver()
    (first,) = tables.stored("assertions").to_pylist()
    second = first | dict(time_ns=first["time_ns"] + MS, failed_threads=7, caller=None)
    viewer = open_report(tables.replace(assertions=[first, second]))
    card = viewer.root.get_by_role("region", name="Failed assertion")
    expect(viewer.button("Previous failure")).to_be_disabled()
    viewer.button("Next failure").click()
    expect(card).to_contain_text("failure 2 of 2")
    assert viewer.facts(card)["Failed"] == "7 threads"
    expect(viewer.button("Next failure")).to_be_disabled()
    viewer.click(75 * MS, "gather line 3")
    expect(card).to_contain_text("failure 1 of 2")
    viewer.button("Next failure").click()
    expect(viewer.details).to_contain_text("7 threads")


# The finding and the plot must fit together, and the finding of today's demo has a line more.
@pytest.mark.parametrize(
    ("folder", "height"), [(DATA / "replaced", 480), (CHECKOUT, 510)], ids=["earlier", "today"]
)
def test_what_a_click_opens_comes_into_a_low_window(open_report, page, folder, height):
    page.set_viewport_size(dict(width=1000, height=height))
    viewer = open_report(cudaviz.load(folder / "cudaviz" / "data" / "demo.cudaviz")._tables)
    panel = viewer.root.get_by_role("tabpanel")

    viewer.finding("leak").get_by_role("button").click()
    expect(viewer.memory).to_be_in_viewport(ratio=0.99)
    expect(viewer.finding("leak")).to_be_in_viewport(ratio=0.99)
    viewer.button("See it in Live blocks ↓").click()
    expect(panel.locator("tbody tr").first).to_be_in_viewport(ratio=0.99)
    panel.locator("tbody tr").first.click()
    expect(panel.get_by_role("region", name="Block")).to_be_in_viewport(ratio=0.99)

    viewer.tab("Kernels").locator("tbody tr").last.click()
    expect(viewer.details).to_be_in_viewport(ratio=0.99)
    viewer.root.get_by_role("region", name="Failed assertion").get_by_text("Zoom to it").click()
    expect(viewer.memory).to_be_in_viewport(ratio=0.99)

    viewer.press("Escape", "f")
    viewer.click(70 * MS, "compute")
    expect(viewer.details).to_be_in_viewport(ratio=0.99)


def test_a_picked_launch_brings_its_lane_into_sight(open_report):
    viewer = open_report(samples.many_streams(300))
    viewer.search("part_250")
    viewer.tab("Kernels").locator("tbody tr").first.click()
    expect(viewer.lane("stream 250").locator(".chosen")).to_be_visible()


def test_opening_the_source_brings_the_chosen_finding_into_sight(open_report, page):
    page.set_viewport_size(dict(width=1000, height=480))
    viewer = open_report(cudaviz.load(DATA / "gpu" / "slow_loader.cudaviz")._tables)
    viewer.finding("host bound").get_by_role("button").click()
    viewer.tab("Kernels")
    viewer.root.get_by_role("tablist").evaluate("tabs => tabs.scrollIntoView({block: 'end'})")
    viewer.tab("Source")
    expect(viewer.root.locator(".in-place[open]")).to_be_in_viewport(ratio=0.99)


def test_a_finding_about_a_line_leads_to_its_source_or_else_to_its_row(open_report, page):
    page.set_viewport_size(dict(width=1000, height=480))
    tables = cudaviz.load(DATA / "gpu" / "slow_loader.cudaviz")._tables
    viewer = open_report(tables)
    expect(viewer.open_tab).to_have_text("Source")
    viewer.tab("Kernels")
    viewer.finding("host bound").get_by_role("button").click()
    expect(viewer.open_tab).to_have_text("Source")
    viewer.button("See it in Source ↓").click()
    expect(viewer.root.locator(".in-place[open]")).to_be_in_viewport(ratio=0.99)

    viewer = open_report(tables, source=False)
    finding = viewer.finding("host bound")
    finding.get_by_role("button").click()
    expect(viewer.root.locator("tr.match .place")).to_have_text(
        finding.locator(".place").inner_text()
    )
