"""How long after an event a live view shows it, while the cell is busy.

    python benchmarks/live_latency.py          a NumPy allocation, until JupyterLab has painted it
    python benchmarks/live_latency.py --gpu    a kernel's end, until its message is sent; no browser

Each is measured in a cell that sleeps, and in one that holds the GIL in a Python loop.
"""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
EVENTS = 40
PAUSE_SECONDS = (0.08, 0.16)
CELL = """%%cudaviz
kept, times = [np.empty(2**20, np.uint8)], []
time.sleep(3)  # The first view loads the viewer's JavaScript.
for _ in range(EVENTS):
    PAUSES[{pause!r}](random.uniform(*PAUSE_SECONDS))
    kept.append(np.empty(2**20, np.uint8))
    times.append(time.time())
PAUSES[{pause!r}](1)
del kept
with open("times.json", "w") as file:
    json.dump(times, file)
"""
WATCH = """(peak) => {
  window.painted = [];
  new MutationObserver(() => {
    const mebibytes = Math.round(parseFloat(peak.textContent));
    setTimeout(() => painted.push([mebibytes, Date.now() / 1000]));
  }).observe(peak, { subtree: true, characterData: true, childList: true });
}"""


def spin(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


PAUSES: dict[str, Callable[[float], None]] = {"sleeping": time.sleep, "Python loop": spin}


def report(pause: str, seconds: list[float]) -> None:
    median, slowest = 1000 * statistics.median(seconds), 1000 * max(seconds)
    print(f"{pause:12} median {median:4.0f} ms, slowest {slowest:4.0f} ms of {len(seconds)}")


@contextmanager
def open_lab() -> Iterator[Any]:
    """The browser tests' `Lab`, on a server of its own."""
    sys.path.insert(0, str(HERE.parent / "tests"))
    from browser.lab import Lab, LabServer
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with (
        sync_playwright() as playwright,
        tempfile.TemporaryDirectory() as folder,
        LabServer(Path(folder)) as server,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(viewport={"width": 1400, "height": 1200})
        page.set_default_timeout(120_000)
        yield Lab(page, server)


def until_painted() -> None:
    setup = f"import sys; sys.path.append({str(HERE)!r})\nimport numpy as np\n"
    setup += "from live_latency import *\n%load_ext cudaviz\n%cudaviz off"
    with open_lab() as lab:
        lab.new_notebook(setup, *(CELL.format(pause=pause) for pause in PAUSES))
        lab.run(0)
        for cell, pause in enumerate(PAUSES, 1):
            lab.start(cell)
            lab.viewer(cell).figure("Peak in NumPy").evaluate(WATCH)
            # Playwright's own polling would take the browser's time.
            while not (result := lab.server.root / "times.json").exists():
                time.sleep(0.5)
            lab.wait_for_cell(cell)
            painted, times = lab.page.evaluate("painted"), json.loads(result.read_text())
            result.unlink()
            shown = (min(at for size, at in painted if size > n) for n in range(1, EVENTS + 1))
            report(pause, [at - made for at, made in zip(shown, times, strict=True)])


def until_sent(pause: str) -> None:
    import cupy

    import cudaviz
    from cudaviz.views.live.publisher import Publisher

    array = cupy.zeros(2**20)
    array += 1
    cupy.cuda.Device().synchronize()
    seconds: list[float] = []

    def note(batch) -> None:
        ends = batch.stored("launches")["end_ns"].drop_null().to_pylist()
        seconds.extend((time.time_ns() - end) / 1e9 for end in ends)

    with cudaviz.record() as recording:
        Publisher(lambda message, buffers: None).follow(recording.feed)
        # Listeners are told in turn, so this one hears of a batch once the publisher has sent it.
        recording.feed.subscribe(note)
        for _ in range(EVENTS // 2):
            array += 1
            PAUSES[pause](random.uniform(*PAUSE_SECONDS))
        PAUSES[pause](0.5)
    report(pause, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true")
    if parser.parse_args().gpu:
        for pause in PAUSES:
            until_sent(pause)
    else:
        until_painted()


if __name__ == "__main__":
    main()
