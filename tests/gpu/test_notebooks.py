"""The notebooks, live in a real IPython kernel."""

import json
import runpy
import shutil

import pytest
from gpu.library_programs import needs
from support.paths import CHECKOUT

NOTEBOOKS = CHECKOUT / "notebooks"
_make = runpy.run_path(str(NOTEBOOKS / "recordings" / "make.py"))
code_cells, kernel = _make["code_cells"], _make["kernel"]


def printed(messages):
    return "".join(each["content"]["text"] for each in messages if each["msg_type"] == "stream")


def evaluate(run, expression):
    return json.loads(printed(run(f"import json; print(json.dumps({expression}))")).splitlines()[0])


def problems(run, trace):
    return evaluate(run, f"{trace}.findings().query('severity != \"info\"').kind.tolist()")


@pytest.mark.parametrize(
    ("lesson", "kind"),
    [
        ("leak", "leak"),
        ("out_of_memory", "oom_pool_limit"),
        ("stream_overlap", "pageable_copy"),
        ("failing_kernel", "assertion"),
        pytest.param("three_fixes", "round_trip", marks=pytest.mark.exclusive),
        pytest.param("torch_leak", "leak", marks=needs("torch")),
    ],
)
def test_a_lesson_finds_its_mistake_and_its_fix_works(lesson, kind):
    with kernel(NOTEBOOKS) as run:
        output = "".join(
            printed(run(c)) for c in code_cells(NOTEBOOKS / f"{lesson}.ipynb").values()
        )
        assert "did not run" not in output
        assert kind in problems(run, "before"), output
        assert problems(run, "after") == [], output


def test_the_tours_widget_gets_messages_before_its_cell_ends(tmp_path):
    folder = shutil.copytree(NOTEBOOKS, tmp_path / "notebooks")
    with kernel(folder) as run:
        for name, source in code_cells(folder / "tour.ipynb").items():
            messages = run(source)
            if name == "live":
                live = messages
        summary = evaluate(run, "trace.summary()")

    batches = [
        message["header"]["date"]
        for message in live
        if message["msg_type"] == "comm_msg"
        and message["content"]["data"].get("content", {}).get("live")
    ]
    # The cell sleeps for three seconds in all.
    ended = live[-1]["header"]["date"]
    assert sum((ended - sent).total_seconds() > 1 for sent in batches) >= 5, (batches, ended)
    assert summary["source"] == "cupy"
    assert summary["launches"] > 100
    assert (folder / "tour.html").is_file()
