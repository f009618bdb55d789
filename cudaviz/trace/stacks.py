"""Building and reading the tree of Python frames."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.errors import ArgumentError
from cudaviz.trace.columns import Ints, ints, label_codes, with_columns
from cudaviz.trace.schema import TEXT
from cudaviz.trace.tables import Tables

_LIBRARY_PATH = re.compile(
    r"[/\\](site|dist)-packages[/\\]|[/\\]lib(64)?[/\\]python\d\.\d+t?[/\\]|^<frozen |^<built-in"
    # What torch.fx and torch.compile write. A module's folder is named after a part of its hash.
    r"|^<eval_with_key>|(^|/)torchinductor_[^/]*/|/(?P<part>\w\w)/c(?P=part)\w{49}\.py$"
)
_IN_PACKAGE = re.compile(r"(?:.*-packages/|.*/(?=cudaviz/))?((?:\w+/)+)[^/]+")
_LONGEST_QUOTE = 80


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def looks_like_user_file(file: str) -> bool:
    """Whether a path, perhaps from another machine, is outside Python, its packages and caches."""
    return _LIBRARY_PATH.search(file) is None


class StackBuilder:
    """Interns stacks for a file reader. `rows` is the `stacks` frame."""

    def __init__(self, is_user_file: Callable[[str], bool] = looks_like_user_file) -> None:
        self.rows: list[dict[str, Any]] = []
        self._is_user_file = is_user_file
        self._ids: dict[tuple[int | None, Frame], int] = {}

    def child(self, parent: int | None, frame: Frame) -> int:
        """The id of the stack `parent` with `frame` called from it."""
        stack_id = self._ids.get((parent, frame))
        if stack_id is None:
            stack_id = self._ids[parent, frame] = len(self.rows) + 1
            inherited = None if parent is None else self.rows[parent - 1]["site"]
            site = stack_id if self._is_user_file(frame.file) else inherited
            self.rows.append({"id": stack_id, "parent": parent, "site": site, **frame._asdict()})
        return stack_id

    def intern(self, outermost_first: Iterable[Frame]) -> int | None:
        stack_id = None
        for frame in outermost_first:
            stack_id = self.child(stack_id, frame)
        return stack_id


def stack(tables: Tables, stack_id: Any) -> pd.DataFrame:
    """The frames of one stack, outermost first. A null id has none."""
    if not pd.api.types.is_scalar(stack_id):
        raise ArgumentError(
            f"Expected one stack id, but got a {type(stack_id).__name__}. "
            "Take one value from a `stack_id` column, as with `.iloc[0]`."
        )
    stacks = tables["stacks"].set_index("id")
    chain: list[int] = []
    while not pd.isna(stack_id) and len(chain) < len(stacks) + 1:
        if stack_id not in stacks.index:
            raise ArgumentError(
                f"This trace has no stack {stack_id!r}. Take the id from a `stack_id` column."
            )
        chain.append(int(stack_id))
        stack_id = stacks.at[chain[-1], "parent"]
    frames = stacks.loc[chain[::-1]].reset_index()
    texts = source_lines(tables)
    places = zip(frames["file"], frames["line"], strict=True)
    return frames[["file", "line", "function"]].assign(
        source=pd.array([texts.get(place) for place in places], dtype="string"),
        user=frames["id"].eq(frames["site"]).fillna(False).astype(bool),
    )


def with_packages(tables: Tables) -> Tables:
    """`tables` with the package of each library's frame, as it must be before folders are lost."""
    stacks = tables.stored("stacks")
    codes, files = label_codes(stacks, "file")
    found = (_IN_PACKAGE.fullmatch(file.replace("\\", "/")) for file in files)
    packages = pa.array([each and each[1][:-1].replace("/", ".") for each in found], TEXT)
    is_users = ints(stacks, "id") == ints(stacks, "site", -1)
    told = packages.take(pa.array(codes, mask=is_users | (codes < 0)))
    package = pc.coalesce(stacks["package"].cast(TEXT), told)
    return tables.replace(stacks=with_columns(stacks, package=package))


def source_lines(tables: Tables) -> dict[tuple[str, int], str]:
    """The text of each recorded line, by file and line number."""
    return {(row["file"], row["line"]): row["text"] for row in tables.stored("sources").to_pylist()}


def places_of(tables: Tables, stacks: Ints) -> pa.Table:
    """The user's `file` and `line` in each of these stacks, of which -1 is none."""
    rows = {"stack_id": pa.array(stacks, mask=stacks < 0)}
    events = Tables({"samples": rows, "stacks": tables.stored("stacks")})
    return events.arrow("samples").select(["file", "line"])


def place(tables: Tables, file: Any, line: Any) -> str:
    """A file and line as a message should name them: `In[3] line 2` or `train.py line 40`."""
    if pd.isna(file):
        return "an unknown line"
    if (name := tables.file_names.get(file)) is None:
        files = tables.stored("files")
        labels = dict(zip(files["file"].to_pylist(), files["label"].to_pylist(), strict=True))
        name = tables.file_names[file] = labels.get(file) or file_name(file, _rivals(tables, file))
    return name if pd.isna(line) else f"{name} line {line}"


def file_name(file: str, others: Iterable[str]) -> str:
    """The end of a path, with as many folders as tell it from the others."""
    parts, length = re.split(r"[/\\]", file), 1
    rivals = [re.split(r"[/\\]", other) for other in others if other != file]
    while length < len(parts) and any(rival[-length:] == parts[-length:] for rival in rivals):
        length += 1
    return "/".join(parts[-length:]) or file


def _rivals(tables: Tables, file: str) -> set[str]:
    """A library's file gives way, so that it does not lengthen the name of one of the user's."""
    stacks = tables.stored("stacks")
    codes, files = label_codes(stacks, "file")
    is_users = ints(stacks, "id") == ints(stacks, "site", -1)
    users, every = (
        {files[code] for code in np.unique(chosen) if code >= 0}
        for chosen in (codes[is_users], codes)
    )
    return every if file in every - users else users


def quoted_place(tables: Tables, file: Any, line: Any) -> str:
    """`place`, and the line's text where the trace has it."""
    text = (source_lines(tables).get((file, line)) or "").strip()
    quote = f", `{text[:_LONGEST_QUOTE]}{'…' * (len(text) > _LONGEST_QUOTE)}`"
    return place(tables, file, line) + quote * bool(text)
