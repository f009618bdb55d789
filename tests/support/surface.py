"""What cudaviz offers its users, as a set of facts that a later release must still hold.

To record a release, run this with that release installed, and never again:

    python tests/support/surface.py tests/data/released/VERSION RECORDING...
"""

import contextlib
import functools
import inspect
import io
import itertools
import json
import os
import pickle
import pkgutil
import re
import sys
import zlib
from importlib import metadata
from pathlib import Path

import msgspec
import pandas as pd

import cudaviz

# Beside `cudaviz.__all__`.
PATHS = (
    "cudaviz.dask:record",
    "cudaviz.dask:ClusterRecording",
    "cudaviz.analysis.findings.finding:Finding",
    "cudaviz.trace.tables:Tables",
    "cudaviz.frontends.lab.server:_jupyter_server_extension_points",
    "cudaviz.frontends.lab.server:_load_jupyter_server_extension",
)
MADE_BY_CUDAVIZ = {"Recording", "ClusterRecording", "Diff"}
TABLES = ("findings", "memory_timeline", "live_blocks", "by_kernel", "by_line", "by_stream")
TABLES += ("by_device",)


def names():
    yield from (f"cudaviz.__all__ has {name}" for name in cudaviz.__all__)
    for path in (*(f"cudaviz:{name}" for name in cudaviz.__all__), *PATHS):
        yield from _object(path.replace(":", "."), pkgutil.resolve_name(path))
    view = type(cudaviz.demo().show())
    yield from (f"show().{name}" for name in ("selection", "selected") if hasattr(view, name))
    for entry in metadata.distribution("cudaviz").entry_points:
        if entry.load():
            yield f"entry point {entry.group} {entry.name}"


def _object(name, value):
    yield name
    if inspect.isroutine(value):
        yield from _signature(name, value)
        return
    kind = value if inspect.isclass(value) else type(value)
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1])
    elif kind is value and kind.__name__ not in MADE_BY_CUDAVIZ:
        yield from _signature(name, kind.__init__)
    own = [base for base in kind.__mro__ if base.__module__.startswith("cudaviz")]
    members = {each for base in own for each in (*vars(base), *inspect.get_annotations(base))}
    for member in members:
        if not re.fullmatch(r"[a-z]\w*|__(enter|exit|getitem|cuda_stream)__", member):
            continue
        found = getattr(kind, member, None)
        yield f"{name}.{member}"
        if inspect.isroutine(found) and not isinstance(found, functools.cached_property):
            is_protocol = member.startswith("_") or not callable(found)
            yield from () if is_protocol else _signature(f"{name}.{member}", found)
        elif isinstance(found, property) and found.fset:
            yield f"{name}.{member} can be set"


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    parameters = [each for each in parameters if each.name != "self"]
    parameters = [each for each in parameters if str(each)[0] != "*"]
    for position, each in enumerate(parameters):
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name}({each.name}) is at position {position}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{name}({each.name}) is a keyword"
        if each.default is not each.empty:
            yield f"{name}({each.name}) defaults to {each.default!r}"
    # A new argument must have a default.
    required = [each.name for each in parameters if each.default is each.empty]
    yield f"{name}() needs {', '.join(required) or 'nothing'}"


def frames_of(trace):
    attributes = {name: getattr(trace, name) for name in dir(trace) if not name.startswith("_")}
    return {name: each for name, each in attributes.items() if isinstance(each, pd.DataFrame)}


def results():
    trace = cudaviz.demo()
    changes = cudaviz.diff(trace, trace)
    frames = {f"trace.{name}": frame for name, frame in frames_of(trace).items()}
    frames |= {f"trace.{name}()": getattr(trace, name)() for name in TABLES}
    frames["trace.stack()"] = trace.stack(trace.launches["stack_id"][0])
    for name in ("summary", "by_kernel", "by_line", "findings"):
        frames[f"diff.{name}()"] = getattr(changes, name)()
    frames["holders()"] = cudaviz.holders()
    for name, frame in frames.items():
        for column, dtype in frame.dtypes.items():
            yield f"{name}.{column} holds {_kind(dtype)}"
    yield from (f"trace.summary() has {key}" for key in trace.summary())
    yield from (f"trace.info has {key}" for key in msgspec.structs.asdict(trace.info))
    yield from (f"diff.summary() has {key}" for key in changes.summary().index)
    yield from (f"diff.to_json() has {key}" for key in json.loads(changes.to_json()))
    for view in ("memory", "streams", "assertions"):
        yield f"trace.figure({view!r}) is a {type(trace.figure(view)).__name__}"


def _kind(dtype):
    return {"i": "integers", "u": "integers", "f": "floats", "b": "flags"}.get(
        dtype.kind, "objects"
    )


def command_line():
    from cudaviz.frontends.cli import main

    def usage(*command):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command, "--help"])
        return re.sub(r"\x1b\[[\d;]*m", "", text.getvalue()).partition("examples:")[0]

    for command in [(), *zip(re.findall(r"^    (\w+)  ", usage(), re.MULTILINE), strict=True)]:
        prefix, text = " ".join(["cudaviz", *command]), usage(*command)
        for entry in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
            yield from (f"{prefix} {flag}" for flag in re.findall(r"(?<![\w-])-[\w-]+", entry))
            for flag, choices in re.findall(r"(--[\w-]+) \{(.*?)\}", entry):
                yield from (f"{prefix} {flag} {choice}" for choice in choices.split(","))


def header():
    text = Path(cudaviz.get_include(), "cudaviz", "assertions.cuh").read_text()
    for macro in re.findall(r"^#define (CUDAVIZ_KERNEL_\w+(?:\(.*?\))?)", text, re.MULTILINE):
        yield f"assertions.cuh defines {macro}"


PARTS = (names, results, command_line, header)


def checksum(trace, columns):
    """Of every value in these columns of each frame."""
    values = [
        trace._tables.arrow(frame)[column].to_pylist()
        for frame, names in columns.items()
        for column in names
    ]
    return zlib.crc32(json.dumps(values).encode())


def record_release(folder, *recordings):
    folder = Path(folder)
    folder.mkdir()
    traces = {path: cudaviz.load(path) for path in sorted(recordings)}
    columns = {name: list(frame) for name, frame in frames_of(cudaviz.demo()).items()}
    kinds = itertools.chain(*(trace.findings()["kind"] for trace in traces.values()))
    record = {part.__name__: sorted(set(part())) for part in PARTS}
    record["finding_kinds"] = sorted(set(kinds))
    record["columns"] = {frame: " ".join(names) for frame, names in columns.items()}
    record["recordings"] = {os.path.relpath(p): checksum(t, columns) for p, t in traces.items()}
    (folder / "surface.json").write_text(json.dumps(record, indent=1) + "\n")
    trace = cudaviz.demo()
    trace = trace.between(trace.launches["start_ns"].iloc[-5], None)
    pickled = dict(trace=trace, checksum=checksum(trace, columns), summary=trace.summary())
    (folder / "trace.pickle").write_bytes(pickle.dumps(pickled, 4))


if __name__ == "__main__":
    record_release(*sys.argv[1:])
