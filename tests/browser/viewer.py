"""Driving one viewer as a user does, and reading what it drew."""

import json

from playwright.sync_api import expect

FAILURE_RED = "#c4231b"
_TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
# Reads back the picture that plotly made, as one colour or null for each pixel of a lane.
_LANE_COLOURS = """async (row) => {
  const image = new Image();
  image.src = row.parentElement.querySelector("image").href.baseVal;
  await image.decode();
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  const index = [...row.parentElement.querySelectorAll(".lane")].indexOf(row);
  const { data } = context.getImageData(0, index, image.width, 1);
  const hex = (at) => [0, 1, 2].map((i) => data[at + i].toString(16).padStart(2, "0")).join("");
  return Array.from({ length: image.width }, (_, x) => (data[4 * x + 3] ? `#${hex(4 * x)}` : null));
}"""

# Text that leaves the viewer, and figures and lines' names that are cut short.
_CLIPPED = """(root) => {
  const { right } = root.getBoundingClientRect();
  const leaves = (node) => !node.children.length && node.textContent && node.tagName !== "STYLE";
  const cut = (node) => node.scrollWidth > node.clientWidth + 1;
  const shown = (query) => [...root.querySelectorAll(query)].filter((n) => n.checkVisibility());
  return [
    ...shown(":not(.flame *, .wide *)").filter(
      (node) => leaves(node) && node.getBoundingClientRect().right > right),
    ...shown(".table, .figures dd, .place, .hint").filter(cut),
  ].map((node) => node.textContent);
}"""


def column(rows, title):
    return [row[title] for row in rows]


class Viewer:
    def __init__(self, page, within=None):
        self.page = page
        self.root = (within or page).locator(".cudaviz-view .viewer").first
        self.charts = self.root.locator(".charts")
        self.memory = self.root.locator(".memory .area")
        self.menu = self.root.get_by_label("Kind of memory")
        self.open_tab = self.root.get_by_role("tab", selected=True)
        self.tip = self.root.get_by_role("tooltip")
        self.details = self.root.get_by_role("region", name="Details")

    def wait(self):
        expect(self.root.locator("header")).to_be_visible()
        return self.settle()

    def settle(self):
        self.page.evaluate(_TWO_FRAMES)
        return self

    @property
    def span(self):
        """What the time axis shows, in nanoseconds from the start of the trace."""
        self.settle()
        return tuple(self.charts.evaluate("({dataset}) => [+dataset.from, +dataset.to]"))

    def time_at(self, share):
        """The moment at a share of the axis's width."""
        start, end = self.span
        return start + share * (end - start)

    def facts(self, within):
        pairs = within.locator(".facts > div").evaluate_all(
            "facts => facts.map(fact => [...fact.children].map(part => part.innerText))"
        )
        return dict(pairs)

    def clipped(self):
        return self.root.evaluate(_CLIPPED)

    def search(self, query):
        self.root.get_by_role("searchbox").fill(query)
        self.settle()

    def figure(self, label):
        tile = self.root.locator(".figures > div").filter(
            has=self.page.get_by_text(label, exact=True)
        )
        return tile.locator("dd").first

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def finding(self, kind):
        """The first of that title, in the list above the charts."""
        titled = self.page.locator(".heading b").get_by_text(kind, exact=True)
        return self.root.locator(":scope > .findings .finding").filter(has=titled).first

    def memory_ticks(self):
        return self.root.locator(".memory .tick").all_inner_texts()

    def memory_outline(self):
        return self.settle().memory.locator("path.js-line").last.get_attribute("d")

    def lane_labels(self):
        return self.root.locator(".lane .label").all_inner_texts()

    def lane(self, label):
        """The last lane of that name."""
        labelled = self.page.locator(f".label[title={json.dumps(label, ensure_ascii=False)}]")
        return self.root.locator(".lane").filter(has=labelled).last

    def lane_colours(self, label):
        self.settle()
        return self.lane(label).evaluate(_LANE_COLOURS)

    def point(self, time_ns, lane=None):
        """Where a moment is on the page, in a lane or else in the memory chart."""
        area = self.lane(lane).locator(".area") if lane is not None else self.memory
        area.scroll_into_view_if_needed()
        (start, end), box = self.span, area.bounding_box()
        x = box["x"] + box["width"] * (time_ns - start) / (end - start)
        return x, box["y"] + box["height"] / 2

    def hover(self, time_ns, lane=None):
        self.page.mouse.move(*self.point(time_ns, lane))
        return self.settle().tip

    def click(self, time_ns, lane=None):
        """Returns once the page has scrolled to what that opened."""
        self.page.mouse.click(*self.point(time_ns, lane))
        expect(self.settle().charts).to_have_attribute("aria-busy", "false")
        self.settle()

    def drag(self, start_ns, end_ns):
        start, end = self.point(start_ns), self.point(end_ns)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=3)
        self.page.mouse.up()
        self.settle()

    def press(self, *keys):
        for key in keys:
            self.charts.press(key)
            self.settle()

    def tab(self, name):
        self.root.get_by_role("tab", name=name).click()
        self.settle()
        return self.root.get_by_role("tabpanel")

    def tabs(self):
        return self.settle().root.get_by_role("tab").all_inner_texts()

    def table(self, tab):
        """The rows of a tab's table, each by column title."""
        panel = self.tab(tab)
        titles = panel.locator("th").all_inner_texts()
        rows = panel.locator("tbody tr").evaluate_all(
            "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
        )
        return [dict(zip(titles, row, strict=True)) for row in rows]
