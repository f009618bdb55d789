"""What the viewer shows of the inside of kernels."""

import pytest
from playwright.sync_api import expect
from support import samples
from support.paths import DATA
from support.sampled_kernels import ADD, HOT_LINE, sampled_kernels
from support.sketch import MS, Sketch

import cudaviz

pytestmark = pytest.mark.slow


@pytest.fixture
def viewer(open_report):
    return open_report(sampled_kernels())


def cells(listing):
    """Stall, share, number and text of each line in sight."""
    return listing.locator(".line").evaluate_all(
        "lines => lines.map(line => [...line.children].map(cell => cell.textContent.trim()))"
    )


def test_the_kernels_tab_has_the_known_figures_unless_there_is_a_selection(viewer):
    strided, add, _ = viewer.table("Kernels")
    assert strided["Occupancy"].split("\n") == ["25%", "limit: registers"]
    assert strided["Local memory"].split("\n") == ["256 B", "a thread"]
    assert (add["Kernel"], add["Multiprocessors"]) == ("elementwise<add>", "1 of 132")
    assert "Bandwidth (estimate)" not in strided
    viewer.drag(10 * MS, 100 * MS)
    assert "Occupancy" not in viewer.table("Kernels")[0]
    expect(viewer.tab("Kernels")).to_contain_text("known only for the whole trace")


def test_an_older_trace_has_no_such_column_or_tab(open_report):
    viewer = open_report(samples.solver())
    assert "Occupancy" not in viewer.table("Kernels")[0]
    assert "Kernel lines" not in viewer.root.get_by_role("tab").all_inner_texts()


def test_a_launch_has_its_short_name_and_in_the_details_its_full_one(viewer):
    expect(viewer.hover(95 * MS, "default stream").locator(".name")).to_have_text(
        "elementwise<add>"
    )
    viewer.click(95 * MS, "default stream")
    expect(viewer.details.locator(".full-name")).to_have_text(ADD)
    assert viewer.facts(viewer.details)["Multiprocessors"] == "1 of 132"
    for query in ("elementwise<add", "CUDAFunctor"):
        viewer.search(query)
        expect(viewer.tab("Kernels").locator("tr.match")).to_contain_text("elementwise<add>")


def test_a_listing_shows_shares_and_stalls_and_folds_what_was_not_sampled(viewer):
    panel = viewer.tab("Kernel lines")
    strided, squared = panel.get_by_role("region").all()
    assert cells(strided)[3] == ["waiting for memory", "90%", "14", HOT_LINE]
    assert not strided.locator("img").count()
    assert len(cells(strided)) == 6
    viewer.button("Show 10 lines with no samples").click()
    expect(strided.locator(".line")).to_have_count(16)
    assert squared.locator(".part").all_inner_texts() == ["preamble", "operation"]
    assert cells(squared)[-1] == ["waiting for memory", "75%", "", "generated code and headers"]
    expect(squared).to_contain_text("40 samples, too few to rely on")
    (library,) = viewer.table("Kernel lines")
    assert list(library.values()) == ["elementwise<add>", "waiting for memory", "30 ms", "300"]


def test_a_launch_leads_to_its_lines_and_a_search_opens_a_fold(viewer):
    viewer.click(112 * MS, "default stream")
    viewer.button("Show its lines").click()
    listings = viewer.root.get_by_role("tabpanel").get_by_role("region")
    expect(listings.first).to_have_accessible_name("Lines of squared")
    viewer.search("unused_2")
    expect(listings.first.locator(".line.match")).to_contain_text("#define UNUSED_2 2")


def test_a_report_without_source_lists_the_sampled_lines_by_number(open_report):
    panel = open_report(sampled_kernels(), source=False).tab("Kernel lines")
    assert cells(panel.get_by_role("region").first) == [
        ["waiting for memory", "90%", "14", "source left out"],
        ["computing", "10%", "15", "source left out"],
    ]


@pytest.mark.parametrize("width", [700, 840, 1000, 1200])
def test_nothing_is_cut_at_any_width(viewer, width):
    viewer.page.set_viewport_size(dict(width=width, height=1400))
    viewer.settle().click(95 * MS, "default stream")
    for tab in ("Kernels", "Kernel lines"):
        viewer.tab(tab)
        assert viewer.clipped() == []


def test_a_recorded_slow_kernel_leads_to_its_lines_and_has_an_estimated_bandwidth(open_report):
    trace = cudaviz.load(DATA / "gpu" / "kernels_lines_by_column.cudaviz")
    viewer = open_report(trace._tables)
    rate, share = viewer.table("Kernels")[0]["Bandwidth (estimate)"].split("\n")
    assert rate.startswith("≈ ")
    assert share == f"{trace.by_kernel()['bandwidth_share'][0]:.0%} of the card's"
    viewer.root.get_by_text("slow kernel").click()
    listing = viewer.root.get_by_role("region", name="Lines of by_column")
    expect(listing.locator(".line", has_text="2 * x[i]")).to_contain_text("waiting for memory")


def test_a_check_has_its_kind_as_its_title_and_its_sentences_in_the_details(open_report):
    sketch = Sketch().launch(1, 10 * MS, kernel="cupy_exp")
    said = dict(message="`cupy_exp` made 3 infinities.", fix="Subtract `x.max()` first.")
    launch = dict(generation=1, stream=1, kernel="cupy_exp", time_ns=sketch.now)
    sketch.event("checks", 1, kind="nan", severity="warning", **said | launch)
    viewer = open_report(sketch.tables())
    expect(viewer.root.locator(".finding .heading b")).to_have_text("NaN or infinity")
    expect(viewer.hover(5 * MS, "NaN or infinity")).to_contain_text("cupy_exp made 3 infinities.")
    viewer.click(5 * MS, "NaN or infinity")
    expect(viewer.details).to_contain_text("Fix Subtract x.max() first.")
