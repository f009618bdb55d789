"""Taking out of a trace what its owner may not want to share."""

import re
from collections import Counter
from typing import Any

import pyarrow as pa

from cudaviz.trace.columns import label_codes, labels_from, with_columns
from cudaviz.trace.schema import LABEL, TEXT
from cudaviz.trace.tables import Tables

_FILE_COLUMNS = ("file", "filename")
# Free text in which a path may stand, such as a PyTorch range's name.
_TEXT_COLUMNS = ("name", "message", "fix", "detail")
_FOLDERS = re.compile(r"(?<![\w.:/])(?:[A-Za-z]:|~)?[/\\](?:[^\s/\\'\"()]+[/\\])+")


def without_source(tables: Tables) -> Tables:
    """No line of Python or of a kernel. An assertion's condition stays, as its message."""
    assertions = tables.stored("assertions")
    blank = pa.nulls(assertions.num_rows)
    return tables.replace(sources=[], assertions=with_columns(assertions, source=blank))


def without_folders(tables: Tables) -> Tables:
    """Bare file names, numbered where two would be the same, and no host names."""
    files = {
        file: None
        for table in tables.filled.values()
        for column in _FILE_COLUMNS
        if column in table.column_names
        for file in table[column].unique().to_pylist()
        if file is not None
    }
    bare_names, uses = {}, Counter[str]()
    for file in files:
        name = re.split(r"[/\\]", file)[-1]
        uses[name] += 1
        bare_names[file] = name if uses[name] == 1 else f"{name} ({uses[name]})"

    frames = {}
    for frame, table in tables.filled.items():
        for column in set(table.column_names) & {*_FILE_COLUMNS, *_TEXT_COLUMNS}:
            change = bare_names.get if column in _FILE_COLUMNS else _strip_folders
            table = with_columns(table, **{column: _mapped(table, column, change)})
        frames[frame] = table
    if "processes" in frames:
        processes = frames["processes"]
        frames["processes"] = with_columns(processes, host=pa.nulls(processes.num_rows))
    info = tables.info
    return Tables(
        frames,
        info.replace(
            title=info.title and _strip_folders(info.title),
            notes=tuple(map(_strip_folders, info.notes)),
            lacks={what: _strip_folders(why) for what, why in info.lacks.items()},
        ),
    )


def _strip_folders(text: str) -> str:
    return _FOLDERS.sub("", text)


def _mapped(table: pa.Table, column: str, change: Any) -> pa.Array:
    if table.schema.field(column).type != LABEL:
        return pa.array([text and change(text) for text in table[column].to_pylist()], TEXT)
    codes, labels = label_codes(table, column)
    # Labels that no row uses would leak too, and two labels may become one.
    changed = labels_from(codes, [change(label) or "" for label in labels])
    return changed.dictionary_decode().dictionary_encode()
