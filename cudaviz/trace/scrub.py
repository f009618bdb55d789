"""Taking out of a trace what its owner may not want to share."""

import re
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

import pyarrow as pa

from cudaviz.trace.columns import label_codes, labels_from, with_columns
from cudaviz.trace.lines import with_line_ids
from cudaviz.trace.schema import FRAMES, LABEL, TEXT, Role
from cudaviz.trace.stacks import with_packages
from cudaviz.trace.tables import Tables

_Change: TypeAlias = Callable[[str], str | None]
_FOLDERS = re.compile(r"(?<![\w.:/])(?:[A-Za-z]:|~)?[/\\](?:[^\s/\\'\"()]+[/\\])+")


def without_source(tables: Tables) -> Tables:
    """No line of Python or of a kernel. An assertion's condition stays, as its message."""
    return _changed(with_line_ids(tables).replace(sources=[]), "source", None)


def without_folders(tables: Tables) -> Tables:
    """Bare file names, numbered where two would be the same, and no host names."""
    files = {
        file: None
        for frame, table in tables.filled.items()
        for column in FRAMES[frame].having("path")
        for file in table[column].unique().to_pylist()
        if file is not None
    }
    bare_names, uses = {}, Counter[str]()
    for file in files:
        name = re.split(r"[/\\]", file)[-1]
        uses[name] += 1
        bare_names[file] = name if uses[name] == 1 else f"{name} ({uses[name]})"

    tables = _changed(
        _changed(with_packages(tables), "path", bare_names.get), "prose", _strip_folders
    )
    info = tables.info
    return _changed(tables, "host", None).replace(
        info.replace(
            title=info.title and _strip_folders(info.title),
            notes=tuple(map(_strip_folders, info.notes)),
            lacks={what: _strip_folders(why) for what, why in info.lacks.items()},
        )
    )


def _strip_folders(text: str) -> str:
    return _FOLDERS.sub("", text)


def _changed(tables: Tables, role: Role, change: _Change | None) -> Tables:
    """With `change` made to the text in every column of a role, or with those columns blank."""
    frames = {
        name: with_columns(rows, **{c: _mapped(rows, c, change) for c in FRAMES[name].having(role)})
        for name, rows in tables.filled.items()
    }
    return Tables(frames, tables.info)


def _mapped(table: pa.Table, column: str, change: _Change | None) -> pa.Array:
    if change is None:
        return pa.nulls(table.num_rows)
    if table.schema.field(column).type != LABEL:
        return pa.array([text and change(text) for text in table[column].to_pylist()], TEXT)
    codes, labels = label_codes(table, column)
    # Labels that no row uses would leak too, and two labels may become one.
    changed = labels_from(codes, [change(label) or "" for label in labels])
    return changed.dictionary_decode().dictionary_encode()
