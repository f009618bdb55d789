"""The source of the tasks that a client sends, which their workers cannot read."""

import linecache
from collections import defaultdict
from types import CodeType
from typing import Any

import cloudpickle

from cudaviz.capture.core import cells
from cudaviz.capture.core.stack_table import source_rows, text_rows
from cudaviz.trace.tables import Tables, concat

_NAMELESS = "<dynamic-code>"
_REDUCERS = cloudpickle.Pickler.dispatch_table
_reduce_code = _REDUCERS[CodeType]
_watching: list["TaskSources"] = []


def _note_and_reduce(code: CodeType) -> Any:
    # The pickle must stay as it is: Dask makes the keys of tasks from it.
    for sources in list(_watching):
        sources.note(code)
    return _reduce_code(code)


class TaskSources:
    """Gives tasks' lines their file and text, from the code that this process pickles.

    A task from a script or a cell is pickled whole. It has no source on the worker, and from
    cloudpickle 3.1.3 on no file name either.
    """

    def __init__(self) -> None:
        # By function and line. The file is nameless again if two texts claim the place.
        self._origins: dict[tuple[str, int | None], tuple[str, str | None]] = {}
        self._nameless_frames: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._described: set[tuple[str, int]] = set()
        _watching.append(self)
        _REDUCERS[CodeType] = _note_and_reduce

    def close(self) -> None:
        _watching.remove(self)
        if not _watching:
            _REDUCERS[CodeType] = _reduce_code

    def note(self, code: CodeType) -> None:
        if code.co_filename == _NAMELESS:
            return
        for line in {line for _, _, line in code.co_lines() if line}:
            text = linecache.getline(code.co_filename, line).strip()
            _, earlier = self._origins.setdefault((code.co_name, line), (code.co_filename, text))
            if earlier != text:
                self._origins[code.co_name, line] = (_NAMELESS, None)

    def completed(self, sender: str, batch: Tables) -> Tables:
        """`batch` with the files of its frames, and with the text of the user's lines."""
        frames = batch.stored("stacks").to_pylist()
        self._nameless_frames[sender] += [row for row in frames if row["file"] == _NAMELESS]
        renamed = []
        for row in self._nameless_frames[sender]:
            file, _ = self._origins.get((row["function"], row["line"]), (_NAMELESS, None))
            if file != row["file"]:
                row["file"] = file
                renamed.append(row)
        sources = batch.stored("sources").to_pylist()
        self._described |= {(row["file"], row["line"]) for row in sources}
        own = (row for row in frames + renamed if row["id"] == row["site"] and row["line"])
        missing = {(row["file"], row["line"]) for row in own} - self._described
        if not missing and not renamed:
            return batch
        self._described |= missing
        files, sources = sorted({file for file, _ in missing}), source_rows(sorted(missing))
        texts, labels = text_rows(files), cells.file_rows(files)
        news = Tables(dict(stacks=renamed, sources=sources, texts=texts, files=labels))
        return concat([batch, news], batch.info)
