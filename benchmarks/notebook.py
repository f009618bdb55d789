"""What a notebook costs while it is idle, and how JupyterLab's panel bears a flood of events.

Run `python benchmarks/notebook.py`. It needs no GPU. The idle kernel is set beside itself before it
has loaded cudaviz.
"""

import itertools
import json
import time

from live_latency import WATCH, open_lab

IDLE_S, STEPS, EVENTS_A_STEP = 20, 140, 50_000
SETUP = """import itertools, json, os, time, numpy as np
print(os.getpid(), file=open("pid", "w"), flush=True)"""
# Each step raises the peak by 1 MiB, which tells how far the panel has got.
FLOOD = f"""times = []
for step in itertools.count(1):
    kept.append(np.empty(2**20, np.uint8))
    times.append(time.time())
    for _ in range({EVENTS_A_STEP // 2}):
        np.empty(1)
    if step == {STEPS}:
        with open("times", "w") as file:
            json.dump(times, file)
        os.rename("times", "times.json")"""

INTERRUPT = """() => new Promise((resolve) => {
  const session = jupyterapp.shell.currentWidget.sessionContext;
  session.statusChanged.connect((_, status) => status === "idle" && resolve(Date.now() / 1000));
  jupyterapp.commands.execute("notebook:interrupt-kernel");
})"""


def share_of_a_core(pid: str) -> float:
    # Linux's id for a process's clock.
    clock, began = ~int(pid) << 3 | 2, time.monotonic()
    used = time.clock_gettime(clock)
    time.sleep(IDLE_S)
    return (time.clock_gettime(clock) - used) / (time.monotonic() - began)


def main() -> None:
    with open_lab() as lab:
        from browser.viewer import Viewer

        lab.new_notebook(SETUP, "%load_ext cudaviz", "kept = [np.empty(2**20, np.uint8)]", FLOOD)
        lab.run(0)
        pid = (lab.server.root / "pid").read_text()
        plain = share_of_a_core(pid)
        lab.command("cudaviz:show-panel")
        lab.run(1)
        lab.run(2)
        peak = Viewer(lab.page, lab.page.locator(".cudaviz-panel")).figure("Peak in NumPy")
        peak.evaluate(WATCH)
        time.sleep(3)
        print(f"idle: {share_of_a_core(pid):.3%} of a core, and {plain:.3%} without (must be 0.2%)")

        lab.start(3)
        while not (result := lab.server.root / "times.json").exists():
            time.sleep(0.02)
        interrupted_at = time.time()
        interrupt_s = lab.page.evaluate(INTERRUPT) - interrupted_at
        times = json.loads(result.read_text())
        while not any(size > STEPS for size, _ in lab.page.evaluate("painted")):
            time.sleep(0.5)
        painted = lab.page.evaluate("painted")
    shown = [min(at for size, at in painted if size > n) for n in range(1, STEPS + 1)]
    still_s = max(later - at for at, later in itertools.pairwise([times[0], *shown]))
    behind_s = max(at - made for at, made in zip(shown, times, strict=True))
    print(f"{STEPS * EVENTS_A_STEP:,} events in {times[-1] - times[0]:.1f} s")
    print(f"the plot stood still for {still_s:.2f} s at most, and was {behind_s:.2f} s behind")
    print(f"an interrupt took {interrupt_s:.2f} s (both must be under 1 s)")


if __name__ == "__main__":
    main()
