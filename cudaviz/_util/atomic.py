"""Writing a file so that a failure leaves the earlier one in place."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from cudaviz.errors import CudavizError

StrPath: TypeAlias = str | os.PathLike[str]


class WriteError(CudavizError, OSError):
    """A file could not be written."""

    @classmethod
    def about(cls, path: StrPath, cause: OSError) -> "WriteError":
        fixes = {
            FileNotFoundError: "Create its folder first",
            IsADirectoryError: "Name a file inside it",
            PermissionError: "Choose a folder that you may write to",
        }
        fix = fixes.get(type(cause), "Free some space or choose another path")
        error = cls(f"Cannot write {os.fspath(path)}: {cause.strerror or cause}. {fix}.")
        error.errno = cause.errno
        return error


def draft_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only when the block succeeds."""
    target = Path(path).expanduser()
    try:
        # A pipe or a device such as /dev/stdout must be written to, not replaced.
        if target.exists() and not target.is_file():
            with target.open("wb") as file:
                yield file
            return
        target = target.resolve()
        draft = draft_beside(target)
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError.about(path, error) from error
