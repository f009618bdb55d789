"""What one recording was asked for, checked."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, get_args

from cudaviz._util.files import StrPath
from cudaviz._util.units import parse_bytes
from cudaviz.capture.driver import gpus
from cudaviz.errors import ArgumentError
from cudaviz.live.store import DEFAULT_MAX_BYTES, SENDERS_MAX_BYTES
from cudaviz.live.uplink import Uplink

Assertions: TypeAlias = Literal["recover", "trap", "off"]
# What is off unless it is asked for, each with what the help says of its flag.
MODES = {
    "checks": "check kernel arguments, bounds, indices and races",
    "nans": "name the line that first makes a NaN or an infinity",
    "kernel_lines": "sample the lines inside your own kernels",
    "children": "also record child processes, in the same trace",
}


def flag_of(mode: str) -> str:
    return f"--{mode.replace('_', '-')}"


@dataclass(frozen=True)
class Settings:
    assertions: Assertions
    checks: bool
    host: bool
    path: StrPath | None
    max_bytes: int
    user_code: tuple[str, ...]
    children: bool = False
    nans: bool = False
    kernel_lines: bool = False
    # Where a child sends its events.
    uplink: Uplink | None = None

    @property
    def follows_forks(self) -> bool:
        return self.children or self.uplink is not None

    @property
    def rows_at_a_time(self) -> int:
        """In which Python relays and stores a flood from a child, or beside one.

        Few take less memory, but a busy parent needs a second for a batch of any size.
        """
        return 8000 if self.max_bytes < SENDERS_MAX_BYTES else 100_000

    def for_children(self) -> str:
        bound = min(self.max_bytes, SENDERS_MAX_BYTES)
        shared = [self.assertions, self.checks, self.host, None, bound, self.user_code]
        return json.dumps([*shared, False, self.nans, self.kernel_lines])

    @classmethod
    def of_child(cls, text: str) -> Self:
        return cls.checked(*json.loads(text))

    @classmethod
    def checked(
        cls,
        assertions: Any,
        checks: Any,
        host: Any,
        path: Any,
        max_bytes: Any,
        user_code: Any,
        children: Any = False,
        nans: Any = False,
        kernel_lines: Any = False,
    ) -> Self:
        if assertions not in get_args(Assertions):
            raise ArgumentError(
                f"assertions must be 'recover', 'trap' or 'off', not {assertions!r}."
            )
        for name, value in zip(MODES, (checks, nans, kernel_lines, children), strict=True):
            if value not in (True, False):
                raise ArgumentError(f"{name} must be True or False, not {value!r}.")
        if host not in (True, False, None):
            raise ArgumentError(f"host must be True, False or None, not {host!r}.")
        if not isinstance(path, str | os.PathLike | None):
            raise ArgumentError(f"path must be a file name such as 'run.cudaviz', not {path!r}.")
        bound = DEFAULT_MAX_BYTES if max_bytes is None else parse_bytes(max_bytes)
        if bound <= 0:
            raise ArgumentError("max_bytes must be above 0. Give a size such as '64 MB'.")
        return cls(
            assertions,
            bool(checks),
            gpus.why_no_gpu() is not None if host is None else bool(host),
            path,
            bound,
            _as_prefixes(user_code),
            bool(children),
            bool(nans),
            bool(kernel_lines),
        )


def _as_prefixes(user_code: Any) -> tuple[str, ...]:
    are_several = isinstance(user_code, Iterable) and not isinstance(user_code, str | os.PathLike)
    places = list(user_code) if are_several else [user_code]
    if not all(isinstance(place, str | os.PathLike) for place in places):
        raise ArgumentError(f"user_code must be a path or a list of paths, not {user_code!r}.")
    paths = map(os.path.abspath, places)
    return tuple(os.path.join(path, "") if os.path.isdir(path) else path for path in paths)
