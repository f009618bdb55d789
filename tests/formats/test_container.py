import gzip
import io
import struct
import zlib

import pyarrow as pa
import pytest
from support.files import assert_same_frames, load_bytes, random_tables, rows
from support.paths import DATA

import cudaviz
from cudaviz import TraceFormatError
from cudaviz.formats import container
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.pools import with_pools
from cudaviz.trace.tables import Tables, concat

BATCHES = [
    Tables(
        {
            "launches": [dict(generation=1, launch_ns=20, end_ns=90)],
            "ranges": [dict(id=1, name="In[1]", start_ns=5)],
        }
    ),
    Tables(
        {
            "launches": [dict(generation=0, launch_ns=10, end_ns=95)],
            "ranges": [dict(id=1, name="In[1]", start_ns=5, end_ns=99)],
        }
    ),
]


def saved(tables):
    file = io.BytesIO()
    file.writelines(container.sealed_chunks(tables))
    return file.getvalue()


def streamed(*batches):
    chunks = [chunk for batch in batches for chunk in container.row_chunks(batch)]
    return b"".join([container.header(sealed=False), container.info_chunk(TraceInfo()), *chunks])


def with_rows(frame, table):
    """A file with valid checksums around any Arrow table."""
    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata(frame and {"frame": frame})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    content = sink.getvalue()
    payload = pa.compress(content, "zstd", asbytes=True)
    head = struct.pack("<4sQQI", b"ROWS", len(payload), len(content), zlib.crc32(payload))
    return streamed() + head + struct.pack("<I", zlib.crc32(head)) + payload + container.end_mark()


@pytest.mark.parametrize("seed", range(8))
def test_save_then_load_gives_every_frame_back(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(container, "ROWS_PER_CHUNK", 5 if seed % 2 else 1000)
    tables = with_pools(random_tables(seed))
    cudaviz.Trace(tables).save(tmp_path / "a")
    loaded = cudaviz.load(tmp_path / "a")
    assert loaded.info == tables.info
    assert_same_frames(loaded._tables, tables)


def test_a_gzipped_file_opens(tmp_path):
    assert len(load_bytes(tmp_path, gzip.compress(saved(BATCHES[0]))).launches) == 1


@pytest.mark.parametrize(
    "batches", [BATCHES, [BATCHES[0].replace(launches=[dict(launch_ns=2), dict(launch_ns=1)])]]
)
def test_a_streamed_file_is_joined(tmp_path, batches):
    trace = load_bytes(tmp_path, streamed(*batches) + container.end_mark())
    assert trace.info.complete
    assert_same_frames(trace._tables, concat(batches, TraceInfo()))


@pytest.mark.parametrize(
    "tail", [b"", b"ROWS\1", bytes(5000), streamed(*BATCHES)[len(streamed()) :][:50]]
)
def test_a_crashed_recording_opens_and_says_so(tmp_path, tail):
    trace = load_bytes(tmp_path, streamed(*BATCHES) + tail)
    assert list(trace.launches["generation"]) == [0, 1]
    assert not trace.info.complete
    assert trace.info.end_ns == 99
    assert "incomplete" in trace.summary()["notes"]


@pytest.mark.parametrize("tail", [b"", bytes(3), bytes(5000), b"ROWS stale \xff" * 500])
def test_whatever_follows_a_cut_the_whole_chunks_before_it_open(tail):
    whole = streamed(BATCHES[0])
    (last,) = container.row_chunks(Tables({"launches": [dict(generation=7, launch_ns=30)]}))
    for at in range(len(last.rstrip(b"\0"))):
        tables = container.read(io.BytesIO(whole + last[:at] + tail), "a")
        assert tables["launches"]["generation"].tolist() == [1], at
        assert not tables.info.complete and "incomplete" in tables.info.notes[-1]


def test_a_damaged_end_mark_leaves_a_recording_incomplete(tmp_path):
    trace = load_bytes(tmp_path, streamed(*BATCHES) + container.end_mark()[:-6] + bytes(6))
    assert (len(trace.launches), trace.info.complete) == (2, False)


def test_zeros_after_a_recordings_end_mark_take_nothing_from_it(tmp_path):
    trace = load_bytes(tmp_path, streamed(*BATCHES) + container.end_mark() + bytes(4096))
    assert (len(trace.launches), trace.info.complete) == (2, True)


@pytest.mark.parametrize("end", [b"", container.end_mark()])
def test_damage_that_chunks_follow_is_no_crash(end):
    content = streamed(*BATCHES) + end
    for at in range(len(streamed()), len(streamed(BATCHES[0]))):
        damaged = content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        with pytest.raises(TraceFormatError, match="checksum"):
            container.read(io.BytesIO(damaged), "a")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (streamed(*BATCHES) + container.end_mark() + streamed(*BATCHES), "after its end mark"),
        (saved(BATCHES[0])[:-60] + bytes(60), "corrupt|cut short"),
        (container.header(sealed=False) + bytes(500), "cut short"),
        (bytes(5000), "starts with zeros"),
    ],
    ids=["joined with cat", "saved", "only a header", "only zeros"],
)
def test_what_a_crash_does_not_excuse(tmp_path, content, cause):
    with pytest.raises(TraceFormatError, match=cause):
        load_bytes(tmp_path, content)


def test_a_crash_before_a_stack_was_written_leaves_it_unknown(tmp_path):
    trace = load_bytes(tmp_path, streamed(Tables({"launches": [dict(generation=0, stack_id=4)]})))
    assert rows(trace.launches, "generation", "stack_id") == [(0, None)]


def test_every_cut_and_every_changed_byte_of_a_saved_file_is_refused():
    content = saved(BATCHES[0])
    for at in range(1, len(content)):
        with pytest.raises(TraceFormatError, match="cut short"):
            container.read(io.BytesIO(content[:at]), "a")
        with pytest.raises(TraceFormatError):
            container.read(
                io.BytesIO(content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]), "a"
            )


def test_a_missing_chunk_is_noticed(tmp_path):
    content = saved(BATCHES[0]).replace(next(container.row_chunks(BATCHES[0])), b"")
    with pytest.raises(TraceFormatError, match="launches has 0 rows instead of 1"):
        load_bytes(tmp_path, content)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content[:12] + b"\2" + content[13:], "version 2.*Upgrade"),
        (lambda content: content.replace(b"\r\n", b"\n"), "line ends"),
        (lambda content: content + b"\n", "after its end mark"),
    ],
)
def test_the_error_names_the_cause(tmp_path, change, cause):
    with pytest.raises(TraceFormatError, match=f"sample .*{cause}"):
        load_bytes(tmp_path, change(saved(BATCHES[0])))


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ({"stacks": [dict(id=1, parent=2), dict(id=2, parent=1)]}, "its own caller"),
        ({"stacks": [dict(id=1, parent=7)]}, "parent is missing"),
        ({"stacks": [dict(id=1), dict(id=1)]}, "distinct ids"),
        ({"launches": [dict(stack_id=3)]}, "launches.stack_id"),
        ({"allocator": [dict(action="borrow")]}, "'borrow'"),
        ({"allocator": [dict(action="alloc", bytes=-1)]}, "allocator.bytes"),
        ({"launches": [dict(start_ns=-(2**63))]}, "launches.start_ns"),
    ],
)
def test_inconsistent_rows_are_refused(tmp_path, frames, cause):
    with pytest.raises(TraceFormatError, match=cause):
        load_bytes(tmp_path, saved(Tables(frames)))


@pytest.mark.parametrize(
    ("frame", "columns", "cause"),
    [
        ("launches", {"start_ns": ["soon"]}, "launches.start_ns holds string"),
        (None, {"start_ns": [1]}, "does not name its frame"),
        ("launches", {"new": pa.nulls(10**7)}, "more rows than it holds"),
        (
            "launches",
            {"kernel": pa.DictionaryArray.from_arrays(pa.array([0, 1], pa.int32()), ["a", "a"])},
            "not distinct",
        ),
    ],
)
def test_foreign_arrow_content_is_refused(tmp_path, frame, columns, cause):
    with pytest.raises(TraceFormatError, match=cause):
        load_bytes(tmp_path, with_rows(frame, pa.table(columns)))


def test_columns_of_a_later_release_are_left_out_with_a_note(tmp_path):
    trace = load_bytes(
        tmp_path, with_rows("launches", pa.table({"generation": [3], "heat": [1.5]}))
    )
    assert list(trace.launches["generation"]) == [3]
    assert "launches.heat" in trace.summary()["notes"]


def test_the_first_releases_demo_opens():
    trace = cudaviz.load(DATA / "gpu" / "version_1_demo.cudaviz")
    assert (len(trace.launches), len(trace.allocator), len(trace.copies)) == (109, 155, 32)
    assert "assertion" in set(trace.findings()["kind"])


def test_a_version_1_file_always_opens():
    """Recorded on an H200. Never replace this file: users keep others like it."""
    path = DATA / "gpu" / "version_1.cudaviz"
    assert zlib.crc32(path.read_bytes()) == 0xB87CB868
    trace = cudaviz.load(path)
    counts = dict(allocator=155, baseline=8, launches=109, copies=32, syncs=42, event_records=26)
    counts |= dict(ranges=3, streams=4, contexts=1, threads=1, holders=12, ledger=10)
    assert {frame: len(getattr(trace, frame)) for frame in counts} == counts
    figures = dict(kernel_ns=45_649_099, busy_ns=105_908_165, copy_bytes=1_879_049_216)
    figures |= dict(peak_used_bytes=1_208_066_560, final_reserved_bytes=1_208_443_904)
    assert trace.summary().items() >= (figures | dict(complete=True, notes=None)).items()
    assert trace.info.devices[0]["name"] == "NVIDIA H200"
    assert list(trace.by_stream()["name"]) == ["upload", "compute", "download"]
    assert rows(trace.launches, "kernel", "start_ns", "file", "line")[0] == (
        "cupy_fill", 1798200982469040489, "pipeline.py", 50,
    )  # fmt: skip
    (failure,) = trace.assertions.itertuples()
    assert (failure.assertion_msg, failure.block_id) == ("bin < bins", (73, 70, 0))
    assert "histogram(" in " ".join(trace.stack(failure.stack_id)["source"].dropna())
    assert trace.findings()["kind"][0] == "assertion"
