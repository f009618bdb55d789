"""The figures that JupyterLab's margins get from a real run, against those of the whole trace."""

from queue import SimpleQueue

import pytest
from support.shells import fresh_shell

from cudaviz.frontends.lab.follower import Follower

STEP = """def step(x):
    y = cp.sin(x)
    return y + 1"""
RUN = """x = cp.ones(2**20, cp.float32)
for _ in range(STEPS):
    x = step(x)
time.sleep(0.3)
cp.cuda.Device().synchronize()"""


@pytest.mark.parametrize(("steps", "is_kept_whole"), [(100, True), (100_000, False)])
def test_a_runs_lines_have_what_the_trace_says(steps, is_kept_whole):
    messages = SimpleQueue()
    with fresh_shell() as shell:
        first = f"%load_ext cudaviz\nimport time, cupy as cp\nSTEPS = {steps}"
        shell.run_cell(first, store_history=True).raise_error()
        notebook = shell.magics_manager.registry["CudavizMagics"].notebook
        follower = Follower(lambda message, _: messages.put(message))
        follower.watch(shown=False, resend=False)
        follower.follow(notebook.recording.feed)
        for cell_id, code in dict(step=STEP, run=RUN).items():
            shell.run_cell(code, store_history=True, cell_id=cell_id).raise_error()
        lines = notebook.trace().by_line().dropna(subset="source").set_index("source")
        sin, add = (lines.loc[text] for text in ("y = cp.sin(x)", "return y + 1"))
        while True:
            runs = [r for r in messages.get(timeout=30).get("cells", []) if r["cell_id"] == "run"]
            margins = runs and runs[0]["margins"]
            if margins and margins["totals"]["gpu_ns"] == runs[0]["gpu_ns"] >= lines.gpu_ns.sum():
                break
        follower.close()
    cells = {cell["cell_id"]: cell for cell in margins["cells"]}
    step, run = cells["step"]["lines"], cells["run"]["lines"]
    assert (cells["step"]["text"], cells["run"]["text"]) == (STEP, RUN)
    assert runs[0]["judged_whole"] == is_kept_whole
    assert [step[2]["gpu_ns"], step[3]["gpu_ns"]] == [sin["gpu_ns"], add["gpu_ns"]]
    assert run[3]["gpu_ns"] == sin["gpu_ns"] + add["gpu_ns"]
    assert step[2].get("host_ns", 0) == pytest.approx(sin["host_ns"], rel=0.05, abs=2e6)
    assert run[4]["host_ns"] == pytest.approx(lines.loc["time.sleep(0.3)", "host_ns"], rel=0.05)
    assert margins["totals"]["peak_bytes"] == 3 * 4 * 2**20
