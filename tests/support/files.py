"""Files and random traces for the tests of the readers."""

import json
import pickle
import random

import pandas as pd
import pytest
from support.paths import CHECKOUT

import cudaviz
from cudaviz.trace.info import Dropped, TraceInfo
from cudaviz.trace.schema import FLAG, FRAMES, INTS, LABEL, TEXT
from cudaviz.trace.tables import Tables

_PUBLIC = CHECKOUT.parent / "shared" / "traces" / "public"
EPOCH_NS = 1_790_000_000_123_456_789
TEXTS = ["", "gemm<float>", 'say "hi"\\', "größe 大", "a\nb\t\0", "</script>", '},{"ph":"X"', "N/A"]


def public(name):
    """A trace that other people published, and its expected figures. Neither is ours to commit."""
    if not _PUBLIC.is_dir():
        pytest.skip("the public sample traces are not beside this checkout")
    return _PUBLIC / name, json.loads((_PUBLIC / "expected.json").read_text())[name]


def load_bytes(folder, content, **limits):
    path = folder / "sample"
    path.write_bytes(content)
    return cudaviz.load(path, **limits)


def load_pickled(folder, data, protocol=4):
    return load_bytes(folder, pickle.dumps(data, protocol))


def load_events(folder, events, **envelope):
    return load_bytes(folder, json.dumps({"traceEvents": events, **envelope}).encode())


def rows(frame, *columns):
    """Tuples with None for null."""
    values = frame[list(columns)].astype(object).to_numpy()
    return [
        tuple(None if value is pd.NA or value != value else value for value in row)
        for row in values
    ]


def assert_same_frames(one, other):
    for name in FRAMES:
        pd.testing.assert_frame_equal(one[name], other[name], obj=name)


def random_tables(seed):
    """Every frame, in no order, with nulls and awkward text."""
    rng = random.Random(seed)

    def value(frame, column, kind):
        if labels := FRAMES[frame].facts[column].labels:
            return rng.choice(labels)
        if rng.random() < 0.15:
            return None
        if column.endswith("stack_id"):
            return rng.randint(1, 5)
        if column.endswith("_ns"):
            return EPOCH_NS + rng.randrange(10**12)
        if (limits := FRAMES[frame].facts[column].limits) and limits[1] < 2**31:
            return rng.randint(*limits)
        if kind in (LABEL, TEXT):
            return rng.choice(TEXTS)
        if kind == INTS:
            return [rng.randrange(9) for _ in range(3)]
        return rng.random() < 0.5 if kind == FLAG else rng.randrange(rng.choice((3, 2**31)))

    frames = {}
    for name, spec in FRAMES.items():
        filled = [c for c in spec.columns if spec.facts[c].labels or rng.random() < 0.9]
        frames[name] = [
            {column: value(name, column, spec.columns[column]) for column in filled}
            for _ in range(rng.choice((0, 1, 12)))
        ]
    frames["stacks"] = [
        dict(id=id, parent=id - 1 or None, site=id, file=rng.choice(TEXTS), line=id, function="f")
        for id in range(1, 6)
    ]
    info = TraceInfo(
        title=rng.choice(TEXTS),
        start_ns=EPOCH_NS,
        end_ns=EPOCH_NS + 10**12,
        notes=(rng.choice(TEXTS),),
        dropped=Dropped(events=seed),
        devices=({"name": "H100", "total_bytes": 80 << 30},),
    )
    return Tables(frames, info)
