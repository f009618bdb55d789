"""The tables and maps under the charts."""

import pytest
from browser.viewer import column
from playwright.sync_api import expect
from support import samples
from support.paths import DATA
from support.sketch import MS, Sketch

import cudaviz

pytestmark = pytest.mark.slow


@pytest.fixture
def solver(open_report):
    return open_report(samples.solver())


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
