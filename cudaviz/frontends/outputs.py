"""Checking where a command or a magic will write, before it does any work."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from cudaviz.errors import ArgumentError

_ENDINGS = {"trace": ".cudaviz", "page": ".html"}
# A name that belongs to another kind of file is a slip, which may cost that file.
_KNOWN_ENDINGS = (*_ENDINGS.values(), ".py", ".ipynb")


def writable(output: str, kind: Literal["trace", "page"], inputs: Iterable[str] = ()) -> Path:
    """The path of `output`, if it can be written and is none of `inputs`."""
    path = Path(output).expanduser()
    # os.path answers False where pathlib would raise, as for a name that is too long.
    if os.path.isdir(path) or output.endswith(os.sep):
        raise ArgumentError(f"Cannot write {output}: it is a folder. Name a file inside it.")
    if not os.path.isdir(path.parent):
        raise ArgumentError(f"Cannot write {output}: its folder does not exist. Create it first.")
    for given in inputs:
        source = os.path.expanduser(given)
        if os.path.isfile(path) and os.path.exists(source) and path.samefile(source):
            raise ArgumentError(f"{given} is both read and written. Name another file after -o.")
    if path.suffix in _KNOWN_ENDINGS and path.suffix != _ENDINGS[kind]:
        hint = " `cudaviz report` makes a page." if path.suffix == _ENDINGS["page"] else ""
        raise ArgumentError(f"{output} is no name for a {kind}. End it in {_ENDINGS[kind]}.{hint}")
    return path
