"""Limits that a run must keep. A limit that could not be measured is never kept."""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pandas as pd

from cudaviz._util.units import format_bytes, format_duration, parse_bytes
from cudaviz.analysis import measures
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.measures import Culprit, Measure
from cudaviz.errors import ArgumentError
from cudaviz.trace.pools import HOST

_NANOSECONDS_IN = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9}


def _parse_count(count: Any) -> int:
    if not str(count).strip().isdecimal():
        raise ArgumentError(f"{count!r} is not a count. Give a whole number, 0 or more.")
    return int(count)


def _parse_duration(duration: Any) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\w+)\s*", str(duration).lower())
    if match is None or match[2] not in _NANOSECONDS_IN:
        raise ArgumentError(f"{duration!r} is not a time. Give text such as '250 ms' or '2 s'.")
    return round(float(match[1]) * _NANOSECONDS_IN[match[2]])


@dataclass(frozen=True)
class Unit:
    name: str
    parse: Callable[[Any], int]
    format: Callable[[int], str]


_SIZE = Unit("SIZE", parse_bytes, format_bytes)
_COUNT = Unit("N", _parse_count, "{:,}".format)
_TIME = Unit("TIME", _parse_duration, format_duration)


@dataclass(frozen=True)
class Budget:
    description: str
    measure: Callable[[Analysis], Measure]
    # A budget with no unit is a switch, and its limit is 0.
    unit: Unit | None = None


BUDGETS = {
    "max_memory": Budget(
        "peak memory of GPU arrays, or of NumPy's where there was no GPU",
        measures.peak_memory,
        _SIZE,
    ),
    "max_host_memory": Budget(
        "peak memory of NumPy arrays", partial(measures.peak_memory, memory=HOST), _SIZE
    ),
    "max_syncs": Budget("times that the host waits for the GPU", measures.host_waits, _COUNT),
    "max_launches": Budget("kernel launches", measures.launches, _COUNT),
    "max_gpu_time": Budget("time that the GPU is busy", measures.gpu_time, _TIME),
    "no_leaks": Budget("no line leaks memory", measures.leaks),
    "no_warnings": Budget("no finding is a warning or an error", measures.warnings),
}


@dataclass(frozen=True)
class Verdict:
    """How a run stands against one budget. Only "kept" is a pass."""

    budget: str
    status: Literal["kept", "exceeded", "unmeasured"]
    limit: int
    measured: int | None
    message: str
    culprits: tuple[Culprit, ...] = ()


def parse_limits(given: Mapping[str, Any]) -> dict[str, int]:
    """The limits that are set, as numbers. None, or False for a switch, sets none."""
    limits: dict[str, int] = {}
    for name, value in given.items():
        if name not in BUDGETS:
            close = difflib.get_close_matches(name, BUDGETS, n=1)
            fix = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(BUDGETS)}."
            raise ArgumentError(f"There is no budget {name!r}. {fix}")
        if (unit := BUDGETS[name].unit) is None:
            if value not in (None, True, False):
                raise ArgumentError(f"{name} is {value!r}. Give True or False.")
            limits |= {name: 0} if value else {}
        elif value is not None:
            try:
                limits[name] = unit.parse(value)
            except ArgumentError as error:
                raise ArgumentError(f"{name}: {error}") from None
    return limits


def check(analysis: Analysis, limits: Mapping[str, int]) -> list[Verdict]:
    """A verdict for each limit, on a whole program."""
    return [_judge(name, limit, BUDGETS[name].measure(analysis)) for name, limit in limits.items()]


def check_test(
    analysis: Analysis, limits: Mapping[str, int], holders: pd.DataFrame | None = None
) -> list[Verdict]:
    """A verdict for each limit, on one test among many. `holders` is taken at its end.

    Memory that earlier tests left does not count, and memory that this one leaves is a leak.
    """
    own: dict[str, Callable[[Analysis], Measure]] = {
        "max_memory": partial(measures.peak_memory, with_older=False),
        "max_host_memory": partial(measures.peak_memory, memory=HOST, with_older=False),
        "no_leaks": partial(measures.leaks_and_leftovers, holders=holders),
    }
    return [
        _judge(name, limit, own.get(name, BUDGETS[name].measure)(analysis))
        for name, limit in limits.items()
    ]


def _judge(name: str, limit: int, measure: Measure) -> Verdict:
    value, unit = measure.value, BUDGETS[name].unit
    # A figure that may be too low can still prove an excess.
    if value is None or (measure.doubt and value <= limit):
        message = f"{measure.subject} could not be measured. {measure.doubt or ''}".strip()
        return Verdict(name, "unmeasured", limit, None, message)
    message = f"{measure.subject}: {value or 'none'}."
    if unit is not None:
        shown, allowed = unit.format(value), unit.format(limit)
        if value > limit and shown == allowed:
            shown += f" and {unit.format(value - limit)}"
        message = f"{measure.subject}: {shown}, {'over' if value > limit else 'within'} {allowed}."
    if value <= limit:
        return Verdict(name, "kept", limit, value, message)
    return Verdict(name, "exceeded", limit, value, message, tuple(measure.culprits()))
