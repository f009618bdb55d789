"""Checking where a command will write, before it does any work."""

import os
from collections.abc import Iterable
from pathlib import Path

from cudaviz.errors import ArgumentError


def writable(output: str, inputs: Iterable[str] = ()) -> Path:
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
    return path
