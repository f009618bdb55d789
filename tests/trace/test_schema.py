"""A new frame is one entry in the schema. Nothing else in the package knows of these two."""

import runpy

import pytest
from support.messages import header
from support.paths import CHECKOUT
from support.sketch import EPOCH, MS, Sketch

import cudaviz
from cudaviz.analysis.analysis import Analysis
from cudaviz.live.store import Store
from cudaviz.trace.merging import Renumbering, merge_tables
from cudaviz.trace.schema import (
    FILE,
    FRAMES,
    INT,
    MOMENT,
    ORIGIN,
    PROSE,
    SIZE,
    SOURCE,
    STREAM,
    Column,
    FrameSpec,
    IdKind,
)
from cudaviz.trace.scrub import without_folders, without_source
from cudaviz.trace.tables import Tables
from cudaviz.trace.window import between
from cudaviz.views.viewer.messages import encode_batch, encode_trace

# No name follows a convention, so only the declared facts can make these work.
NEW = dict(
    page_faults=FrameSpec(("when",), bounded=True, sent="columns").of(
        when=MOMENT,
        batch=Column(INT, IdKind("fault batch")),
        moved=SIZE,
        module=FILE,
        remark=PROSE,
        code=SOURCE,
        cookie=Column(INT, sent=False),
        **ORIGIN,
    ),
    throttles=FrameSpec(("when",), bounded=False, public=False).of(when=MOMENT, queue=STREAM),
)
FAULT = dict(batch=5, moved=4096, module="/home/ann/k.cu", remark="in /home/ann/a.py", code="x[i]")


@pytest.fixture
def tables(monkeypatch):
    for name, spec in NEW.items():
        monkeypatch.setitem(FRAMES, name, spec)
    sketch = Sketch().add("throttles", when=EPOCH + MS, queue=7)
    for step in (1, 2, 3):
        sketch.event("page_faults", step, when=EPOCH + step * MS, cookie=9, **FAULT)
    return sketch.pause(4 * MS).tables()


def values(tables, frame, column):
    return tables.arrow(frame)[column].to_pylist()


def test_it_is_read_from_a_trace_if_it_is_public(tables):
    trace = runpy.run_path(CHECKOUT / "cudaviz" / "_trace.py")["Trace"](tables)
    assert trace.page_faults["line"].tolist() == [1, 2, 3]
    assert "page_faults" in dir(trace) and not hasattr(trace, "throttles")


@pytest.mark.parametrize("write", [cudaviz.Trace.save, cudaviz.Trace.to_perfetto])
def test_it_is_saved_and_checked_on_loading(tables, tmp_path, write):
    write(cudaviz.Trace(tables), tmp_path / "good")
    loaded = cudaviz.load(tmp_path / "good")._tables
    for name in NEW:
        assert loaded.arrow(name).to_pylist() == tables.arrow(name).to_pylist()
    write(cudaviz.Trace(tables.replace(page_faults=[dict(moved=-1)])), tmp_path / "bad")
    with pytest.raises(cudaviz.TraceFormatError, match=r"page_faults\.moved has the impossible"):
        cudaviz.load(tmp_path / "bad")


def test_only_its_bounded_rows_go_and_the_streams_of_the_others_stay(tables):
    store = Store(tables.info, max_bytes=60_000)
    ended = [dict(id=id, destroyed_ns=EPOCH) for id in (7, 8)]
    store.add(tables.replace(streams=ended))
    for step in range(100):
        store.add(Tables({"page_faults": [dict(when=EPOCH + (5 + step) * MS)]}, tables.info))
    kept = store.snapshot()
    assert 0 < kept.info.dropped.events == 103 - kept.stored("page_faults").num_rows
    assert values(kept, "page_faults", "when")[0] > kept.info.dropped.until_ns
    assert values(kept, "throttles", "queue") == values(kept, "streams", "id") == [7]


def test_it_is_merged_in_time_order_with_ids_kept_apart(tables):
    merged = merge_tables([tables, tables])
    assert values(merged, "page_faults", "line") == [1, 1, 2, 2, 3, 3]
    assert values(merged, "page_faults", "process") == [0, 1] * 3
    assert values(merged, "page_faults", "batch") == [0, 1] * 3
    assert values(merged, "throttles", "queue") == [1, 2]


def test_it_follows_another_clock(tables):
    shifted = Renumbering().apply("worker", tables, offset_ns=MS)
    assert values(shifted, "throttles", "when") == [EPOCH + 2 * MS]


def test_it_is_scrubbed(tables):
    row = without_source(without_folders(tables)).arrow("page_faults").to_pylist()[0]
    texts = [row[column] for column in ("module", "remark", "code", "file")]
    assert texts == ["k.cu", "in a.py", None, "train.py"]


def test_it_is_cut_to_a_window(tables):
    part = between(tables, EPOCH + 2 * MS, None)
    assert (values(part, "page_faults", "line"), values(part, "throttles", "when")) == ([2, 3], [])


@pytest.mark.parametrize(
    "encode", [encode_batch, lambda tables, origin: encode_trace(Analysis(tables), origin)]
)
def test_it_is_sent_to_the_browser(tables, encode):
    sent = header(encode(tables, EPOCH))
    assert sent["rows"]["throttles"] == [dict(when=MS, queue=7)]
    frame = sent["frames"]["page_faults"]
    assert frame["length"] == 3 and frame["columns"]["remark"]["labels"] == [FAULT["remark"]]
    assert {"when", *FAULT} <= frame["columns"].keys() and "cookie" not in frame["columns"]


def test_it_gets_types(tables):
    typescript, python = generated().values()
    assert "throttles: {\n    when?: number;" in typescript
    assert 'page_faults: ["when"]' in typescript and "cookie" not in typescript
    assert "page_faults: pd.DataFrame" in python and "throttles" not in python


def test_it_must_say_whether_it_is_bounded():
    with pytest.raises(TypeError, match="bounded"):
        FrameSpec(("when",))


def generated():
    return runpy.run_path(CHECKOUT / "labextension" / "generate.py")["files"]()


def test_the_generated_types_are_up_to_date():
    stale = [path.name for path, text in generated().items() if path.read_text() != text]
    assert not stale, "Run `python labextension/generate.py`."


@pytest.mark.parametrize("frame", FRAMES)
def test_no_fact_was_forgotten(frame):
    spec = FRAMES[frame]
    assert set(spec.times) <= set(spec.having("moment"))
    assert spec.times or not spec.bounded, "The oldest rows are told by their times."
    for name, column in spec.facts.items():
        assert column.limits or not name.endswith("_ns"), f"Is {name} a MOMENT or a DURATION?"
        assert column.role == "path" or name not in ("file", "filename")
        assert column.near is None or spec.facts[column.near].sent, name
        is_list = column.type.num_fields > 0
        assert not (is_list and column.sent and spec.sent == "columns"), name


def test_lines_are_filled_in_row_by_row():
    sketch = Sketch().alloc(4, 0, 1).alloc(5, 1, 1, file="own.py").alloc(None, 2, 1)
    sketch.rows["allocator"][1]["line"] = 9
    rows = sketch.tables().arrow("allocator").select(["file", "line"]).to_pylist()
    assert [tuple(row.values()) for row in rows] == [
        ("/job/train.py", 4),
        ("own.py", 9),
        (None, None),
    ]
