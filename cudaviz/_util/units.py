"""Counts, bytes and times as people write them."""

import math
import numbers
import re
from collections.abc import Sequence

from cudaviz.errors import ArgumentError

_BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_BYTES_IN = {unit.lower(): 1024**power for power, unit in enumerate(_BINARY_UNITS)} | {
    unit: 1000**power for power, unit in enumerate(("", "kb", "mb", "gb", "tb"))
}
_TIME_UNITS = (("s", 10**9), ("ms", 10**6), ("µs", 10**3))


def _three_figures(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_bytes(size: float) -> str:
    """For example `512 B` or `1.25 GiB`."""
    power = 0
    while abs(size) >= 1024 and power < len(_BINARY_UNITS) - 1:
        size, power = size / 1024, power + 1
    return f"{_three_figures(size)} {_BINARY_UNITS[power]}"


def format_duration(nanoseconds: float) -> str:
    """For example `870 ns` or `20.1 ms`."""
    for unit, scale in _TIME_UNITS:
        if abs(nanoseconds) >= scale:
            return f"{_three_figures(nanoseconds / scale)} {unit}"
    return f"{nanoseconds:.0f} ns"


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """For example `1 block` or `1,024 blocks`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(words: Sequence[str], last_joint: str = " and ") -> str:
    """For example `a, b and c`."""
    return last_joint.join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def parse_bytes(size: int | float | str) -> int:
    """A number of bytes from a number, or from text such as `2 GiB` or `500MB`."""
    match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*(?:e\+?\d+)?|\.\d+)\s*([a-z]*)\s*", str(size).lower())
    exact: float = math.nan
    if match and match[2] in _BYTES_IN:
        exact = float(match[1].replace("_", "")) * _BYTES_IN[match[2]]
    if not math.isfinite(exact):
        raise ArgumentError(
            f"{size!r} is not a size. Give a number of bytes, or text such as '2 GiB' or '500 MB'."
        )
    return round(exact)


def format_share(share: float) -> str:
    """As the viewer rounds it."""
    return "<1%" if 0 < share < 0.005 else f"{int(share * 100 + 0.5)}%"


def format_almost_all(share: float) -> str:
    """As `format_share`, for a sentence in which 100% must mean all."""
    return "over 99%" if 0.995 <= share < 1 else format_share(share)
