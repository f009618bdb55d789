"""How big a report is, and how quickly it opens, zooms and pans, against plotly's scattergl.

    python benchmarks/viewer.py [TRACE] --events 1000000 10000000

An event is a row of `launches` or `allocator`, one to two, in a real recording repeated to length.
Each repeat runs up to 5% faster or slower, or else the report would compress unfairly well.
Every time ends when the browser has painted. The peer draws only the launches, as line segments.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import plotly.graph_objects as go
import pyarrow as pa
import pyarrow.compute as pc
from playwright.sync_api import Browser, sync_playwright
from repeated import count_events, event_frames, repeated

import cudaviz
from cudaviz.analysis.analysis import Analysis
from cudaviz.trace.columns import ints, is_label, known, with_columns
from cudaviz.trace.tables import Tables
from cudaviz.views.html.report import write_report

# It has samples, operands and driver calls too, which come on top of the events.
TRAINING = Path(__file__).parent.parent / "tests/data/gpu/torch_resnet_training.cudaviz"
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
CHARTS = "document.querySelector('.cudaviz-view')?.shadowRoot.querySelector('.charts')"
OPENED = f"""async () => {{
  while (!(await READY)) await new Promise(requestAnimationFrame);
  await {PAINTED};
  return performance.now() / 1000;
}}"""
PRESS = f"""async (key) => {{
  const [charts, start] = [{CHARTS}, performance.now()];
  const before = charts.dataset.from + charts.dataset.to;
  charts.dispatchEvent(new KeyboardEvent("keydown", {{ key }}));
  await {PAINTED};
  if (charts.dataset.from + charts.dataset.to === before) throw new Error(key + " did nothing");
  return performance.now() - start;
}}"""
# Zooms and pans that keep most of the trace in sight, as those cost most.
KEYS = "wdaswwdass" * 2
# WebGL draws after the call returns. Reading a pixel back waits for it.
PEER_DRAWN = """const gl = document.querySelector('.gl-canvas-context').getContext('webgl');
gl.readPixels(0, 0, 1, 1, gl.RGBA, gl.UNSIGNED_BYTE, new Uint8Array(4));
window.drawn = true;"""


def lengthened(tables: Tables, events: int) -> Tables:
    tables = _one_to_two(tables)
    plays = round(events / 3 / tables.stored("launches").num_rows)
    return _unevenly_paced(repeated(tables, plays * count_events(tables)), plays)


def _one_to_two(tables: Tables) -> Tables:
    """Thins out whichever there are too many of: blocks, or launches. Failures would repeat."""
    tables = repeated(tables.replace(assertions=[], ooms=[], faults=[], checks=[]), 1)
    launches, allocator = tables.stored("launches"), tables.stored("allocator")
    allocs = is_label(allocator, "action", "alloc")
    of_blocks = is_label(allocator, "action", "alloc", "free_requested", "free_completed")
    rows_by_block: list[list[int]] = []
    live: dict[int, list[int]] = {}
    addresses = ints(allocator, "addr")
    for row in np.flatnonzero(of_blocks):
        if allocs[row]:
            rows_by_block.append([])
            live[addresses[row]] = rows_by_block[-1]
        live.get(addresses[row], []).append(row)
    keep, surplus = np.ones(allocator.num_rows, bool), allocator.num_rows - 2 * launches.num_rows
    for block in np.random.default_rng(0).permutation(len(rows_by_block)):
        if surplus > 0:
            keep[rows_by_block[block]] = False
            surplus -= len(rows_by_block[block])
    chosen = np.linspace(0, launches.num_rows - 1, min(keep.sum() // 2, launches.num_rows))
    return tables.replace(
        allocator=allocator.filter(keep), launches=launches.take(chosen.astype(int))
    )


def _unevenly_paced(tables: Tables, plays: int) -> Tables:
    start, end = tables.info.start_ns, tables.info.end_ns
    edges = np.linspace(0, end - start, plays + 1)
    paced = np.append(
        0, np.cumsum(np.diff(edges) * np.random.default_rng(0).uniform(0.95, 1.05, plays))
    )

    def moved(rows: pa.Table, column: str) -> pa.Array:
        times = np.interp(ints(rows, column) - start, edges, paced).astype(np.int64) + start
        return pa.array(times, mask=~known(rows, column))

    frames = {
        name: with_columns(
            rows, **{c: moved(rows, c) for c in rows.column_names if c[-3:] == "_ns"}
        )
        for name, rows in event_frames(tables).items()
    }
    return tables.replace(tables.info.replace(end_ns=start + int(paced[-1])), **frames)


def write_peer(tables: Tables, path: Path) -> None:
    launches = tables.stored("launches")
    start, end = (pc.subtract(launches[c], tables.info.start_ns) for c in ("start_ns", "end_ns"))
    gaps, lanes = np.full(launches.num_rows, np.nan), ints(launches, "stream")
    x, y = (np.column_stack([a, b, gaps]).ravel() for a, b in ((start, end), (lanes, lanes)))
    figure = go.Figure(go.Scattergl(x=x, y=y, mode="lines", line_width=16))
    figure.write_html(path, post_script=PEER_DRAWN)


def measure(browser: Browser, path: Path, ready: str, keys: str = "") -> tuple[float, list[float]]:
    """Seconds from opening to drawn, and milliseconds for each key."""
    page = browser.new_page(viewport={"width": 1600, "height": 1200}, offline=True)
    page.goto(path.as_uri(), wait_until="commit", timeout=0)
    seconds = page.evaluate(OPENED.replace("READY", ready))
    steps = [page.evaluate(PRESS, key) for key in keys]
    page.close()
    return seconds, steps


def compare(browser: Browser, tables: Tables, folder: Path, runs: int, peer: bool) -> None:
    rows = ", ".join(f"{rows.num_rows:,} {name}" for name, rows in event_frames(tables).items())
    report, began = folder / "report.html", time.perf_counter()
    write_report(Analysis(tables), report)
    print(f"\n{rows}\n  written in {time.perf_counter() - began:.1f} s")
    print(f"  report size      {report.stat().st_size / 1e6:8.1f} MB")
    drawn = f"{CHARTS}?.querySelector('.lanes image')"
    results = [measure(browser, report, drawn, KEYS) for _ in range(runs)]
    opens, steps = [seconds for seconds, _ in results], [ms for _, run in results for ms in run]
    opened = statistics.median(opens)
    print(f"  open to drawn    {opened:8.2f} s   ({min(opens):.2f} to {max(opens):.2f})")
    print(f"  zoom or pan      {statistics.median(steps):8.0f} ms  (slowest {max(steps):.0f})")
    if peer:
        write_peer(tables, folder / "peer.html")
        seconds, _ = measure(browser, folder / "peer.html", "window.drawn")
        print(f"  scattergl opens  {seconds:8.2f} s   ({seconds / opened:.1f} times as long)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", nargs="?", default=TRAINING, help="with launches and blocks")
    parser.add_argument("--events", type=int, nargs="+", default=[10**6, 10**7])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-up-to", type=int, default=10**6, metavar="EVENTS")
    options = parser.parse_args()
    tables = cudaviz.load(options.trace)._tables
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for events in options.events:
            long = lengthened(tables, events)
            compare(browser, long, Path(folder), options.runs, events <= options.peer_up_to)


if __name__ == "__main__":
    main()
