"""Taking out of a trace what its owner may not want to share.

The schema gives each text column a role, and the role says what of its text is known to be safe. A
column without one is left blank.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain, count
from typing import Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from cudaviz.trace import safe_text
from cudaviz.trace.columns import label_codes, labels_from, with_columns
from cudaviz.trace.gpus import with_numbered_cards
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.lines import with_line_ids
from cudaviz.trace.safe_text import GAP
from cudaviz.trace.schema import FRAMES, LABEL, TEXT, Role
from cudaviz.trace.stacks import with_packages
from cudaviz.trace.tables import Tables

_Change: TypeAlias = Callable[[str], str]

# A process may be named by its address, and a program by its folder. Profilers name a trace by its
# host and the time, so a trace's name passes only without digits.
_PROGRAM = re.compile(
    r"((worker|rank) \d+|python[\d.]*|trace|Dask cluster|[\w .-]+\.(py|ipynb)"
    r"|[A-Za-z_ -]+\.(pickle|pkl|json)(\.gz)?"
    r"|DataLoader worker \d+|more workers|(Fork|Spawn|ForkServer)?(PoolWorker|Process)-\d+)"
    r"( \(\d+\))?"
)
_NUMBER = re.compile(r"\d+( \(\d+\))?")
_NO_NAME = "hidden name"
_NO_SENTENCE = "A remark was left out here, as it may name a folder or a host."


def for_sharing(tables: Tables) -> Tables:
    """What `--no-source` leaves of a trace."""
    return without_source(without_folders(tables))


def without_source(tables: Tables) -> Tables:
    """No line of Python or of a kernel. An assertion's condition stays, as its message."""
    return _changed(with_line_ids(tables).replace(sources=[], texts=[]), {"source": None})


def without_folders(tables: Tables) -> Tables:
    """Bare file names, and no host, address or key. Names that differed still differ."""
    tables = with_numbered_cards(with_packages(tables))
    processes = tables.stored("processes")
    hostless = _replacing(_host_names(processes), before=r"(?![^\W_])")
    programs = _program_names(list(filter(None, processes["name"].to_pylist())), hostless)
    # A merged trace's sentences begin with the processes that they are true of.
    renamed = _replacing(programs, before=r"(?=[:,] | and \d)")

    def name(text: str) -> str:
        return _or(safe_text.plain(hostless(text)), _NO_NAME)

    def prose(text: str) -> str:
        lines = hostless(renamed(text)).split("\n")
        return _or("\n".join(map(safe_text.plain, lines)), _NO_SENTENCE)

    changes: dict[Role | None, _Change | None] = {
        "identifier": _distinct(lambda text: _or(safe_text.plain(text, is_code=True), _NO_NAME)),
        "name": _distinct(name),
        "path": _distinct(safe_text.file_name),
        "program": lambda text: programs.get(text, text),
        "cell": _distinct(lambda _: "cell"),
        "prose": prose,
        "python": lambda text: safe_text.python(hostless(text)),
        "condition": safe_text.condition,
        "host": None,
        None: None,
    }
    return _changed(tables, changes).replace(_info(tables.info, prose, hostless))


def _or(text: str, stand_in: str) -> str:
    return stand_in if text == GAP else text


def _distinct(change: _Change) -> _Change:
    """`change`, with a number where two texts would become the same."""
    given, taken, uses = dict[str, str](), set[str](), Counter[str]()

    def numbered(text: str) -> str:
        if text not in given:
            new = bare = change(text)
            while new in taken:
                uses[bare] += 1
                new = f"{bare} ({uses[bare] + 1})"
            given[text] = new
            taken.add(new)
        return given[text]

    return numbered


def _program_names(names: list[str], hostless: _Change) -> dict[str, str]:
    """What to call the processes whose own names will not do."""
    renamed, taken = {}, set(names)
    for name in dict.fromkeys(names):
        if not _PROGRAM.fullmatch(name) or hostless(name) != name:
            noun = "worker" if name.startswith("worker ") else "process"
            script = filter(_PROGRAM.fullmatch, [hostless(safe_text.file_name(name))])
            choices = chain(script, (f"{noun} {number}" for number in count()))
            renamed[name] = next(choice for choice in choices if choice not in taken)
            taken.add(renamed[name])
    return renamed


def _host_names(processes: pa.Table) -> dict[str, str]:
    """Each as it may be written. A worker that is not numbered is often named by its host."""
    hosts = list(filter(None, processes["host"].to_pylist()))
    workers = (re.fullmatch("worker (.+)", name or "") for name in processes["name"].to_pylist())
    names = [*hosts, *(host.partition(".")[0] for host in hosts), *(w[1] for w in workers if w)]
    spellings = (spelling for name in names for spelling in (name, name.lower()))
    return {spelling: "host" for spelling in spellings if not _NUMBER.fullmatch(spelling)}


def _replacing(words: Mapping[str, str], before: str) -> _Change:
    longest_first = sorted(filter(None, words), key=len, reverse=True)
    if not longest_first:
        return str
    pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, longest_first))}){before}")
    return lambda text: pattern.sub(lambda found: words[found[0]], text)


def _info(info: TraceInfo, prose: _Change, hostless: _Change) -> TraceInfo:
    """Every text in it counts as prose, also that of a field which is yet to come."""

    def scrubbed(value: Any) -> Any:
        if isinstance(value, dict):
            return {safe_text.plain(str(key)): scrubbed(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(scrubbed, value))
        return prose(value) if isinstance(value, str) else value

    title = safe_text.file_name(info.title or "")
    return msgspec.convert(scrubbed(msgspec.to_builtins(info)), TraceInfo).replace(
        source=safe_text.plain(info.source),
        title=title if _PROGRAM.fullmatch(title) and hostless(title) == title else None,
    )


def _changed(tables: Tables, changes: Mapping[Role | None, _Change | None]) -> Tables:
    """With each change made to the text columns of its role. None leaves them blank."""
    frames = {}
    for name, rows in tables.filled.items():
        columns = {
            column: _mapped(rows, column, changes[facts.role])
            for column, facts in FRAMES[name].facts.items()
            if facts.is_text and facts.role in changes
        }
        frames[name] = with_columns(rows, **columns)
    return Tables(frames, tables.info)


def _mapped(table: pa.Table, column: str, change: _Change | None) -> pa.Array:
    if change is None:
        return pa.nulls(table.num_rows)
    if table.schema.field(column).type != LABEL:
        return pa.array([text and change(text) for text in table[column].to_pylist()], TEXT)
    codes, labels = label_codes(table, column)
    # Labels that no row uses would leak too, and two labels may become one.
    # On the codes, as a million kernels' names in full would take gigabytes.
    used = np.flatnonzero(np.bincount(codes + 1, minlength=1)[1:])
    changed = pa.array([labels[code] and change(labels[code]) for code in used], TEXT)
    distinct, moves = changed.dictionary_encode(), np.full(len(labels) + 1, -1)
    moves[used] = distinct.indices
    return labels_from(moves[codes], distinct.dictionary.to_pylist())
