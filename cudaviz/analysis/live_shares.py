"""The bytes that were live at a failed request, in named shares that add up to them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cudaviz._util.units import format_count
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.memory.oom_causes import FailedRequest, on_device
from cudaviz.trace.arrays import contents
from cudaviz.trace.stacks import place

_IN_LIBRARY = "held by a library's failed call"
_ALIKE = ["file", "shape", "dtype", "workspace"]
_INDEX = re.compile(r"\[\d+\]")
# From the last numbered item on, as in `log[3]["loss"]`, or else a last key.
_LAST_ITEM = re.compile(r"\[\d+\](?!.*\[\d+\]).*|(?<=\w)\[[^][]*\]$")
# A traceback's path is long, and its last variable says the most.
_IN_FRAME = re.compile(r'^.*(?:\.f_(locals)|\.f_globals|\.__globals__)\["(\w+)"\]')


class Share(NamedTuple):
    bytes: int
    label: str
    # The failing line's own are listed however small, since no other view shows them.
    is_temporary: bool = False


class Graphs(NamedTuple):
    bytes: int
    # Of a container with several results, or else of the one result.
    name: str
    results: int


def live_blocks(failure: FailedRequest, analysis: Analysis) -> pd.DataFrame:
    """Those of the pool that refused, or of all pools if its own are not what it counted."""
    blocks = analysis.blocks
    frame = blocks.frame(blocks.in_pools(analysis.pools.arrays()) & blocks.live_before(failure.row))
    frame = frame[on_device(frame, failure)]
    own = frame[frame["pool"].isin([failure.facts["pool"]])]
    return own if own["bytes"].sum() >= failure.used else frame


def by_line(blocks: pd.DataFrame, analysis: Analysis) -> list[Share]:
    """Blocks or segments by the line that allocated them."""
    return [
        Share(size, _origin(analysis, *at) + _alike(_at(blocks, at)))
        for at, size in _sums(blocks).items()
    ]


def by_holder(failure: FailedRequest, analysis: Analysis) -> list[Share]:
    """Holders are found after the error, which has freed some blocks on its way up."""
    blocks, lifetimes = live_blocks(failure, analysis), analysis.blocks
    freed = blocks[blocks["freed_row"].notna()]
    newer = lifetimes.live_before(lifetimes.end_row) & ~lifetimes.live_before(failure.row)
    holders = array_holders(analysis)
    holders = holders[on_device(holders, failure) & holders["pool"].isin(set(blocks["pool"]))]
    reused = [*lifetimes.column("addr", newer), *freed["addr"].dropna()]
    holders = holders[~holders["addr"].isin(reused)]

    # The frames of a library's failed call have no names in a path.
    here = failure.facts["file"], failure.facts["line"]
    is_own = np.array(
        [
            _name(row) == _IN_LIBRARY and _key(row.file, row.line) == here and pd.notna(row.file)
            for row in holders.itertuples()
        ],
        dtype=bool,
    )
    by_origin = _sums(freed)
    own = int(holders["bytes"][is_own].sum()) + (by_origin.pop(here, 0) if here[0] else 0)
    shares = of_holders(holders[~is_own], analysis)
    shares += [
        Share(size, f"freed since ({_origin(analysis, *at)}){_alike(_at(freed, at))}")
        for at, size in by_origin.items()
    ]
    if own:
        called = analysis.libraries.function_below_line(failure.facts["stack_id"])
        label = "temporaries of this line" + f", which calls {called}()" * bool(called)
        shares.append(Share(own, label, is_temporary=True))
    return shares


def kept_graphs(failure: FailedRequest, analysis: Analysis) -> Graphs | None:
    """Of the variable that holds most through autograd graphs."""
    holders = array_holders(analysis)
    holders = holders[on_device(holders, failure) & holders["kind"].isin(["graph"])]
    by_variable: dict[str, Counter[str]] = defaultdict(Counter)
    for row in holders.dropna(subset="path").to_dict("records"):
        path = _IN_FRAME.sub(r"\2", row["path"])
        by_variable[_LAST_ITEM.sub("", path)][path] += row["bytes"]
    found = [
        Graphs(sizes.total(), name if len(sizes) > 1 else next(iter(sizes)), len(sizes))
        for name, sizes in by_variable.items()
    ]
    return max(found, default=None)


def array_holders(analysis: Analysis) -> pd.DataFrame:
    holders = analysis["holders"]
    return holders[analysis.pools.arrays().rows_in(analysis.stored("holders"))]


def of_holders(holders: pd.DataFrame, analysis: Analysis) -> list[Share]:
    """The items of one container count together, as a list of a thousand arrays is one holder."""
    groups: dict[tuple[str, str], list[Any]] = {}
    for row in holders.itertuples():
        kind, name = str(row.kind), _name(row)
        name = name if kind == "output_history" else _INDEX.sub("[*]", name)
        groups.setdefault((kind, name), []).append(row)
    shares = []
    for (kind, name), rows in groups.items():
        notes = [] if kind in ("variable", "traceback", "unknown") else [kind.replace("_", " ")]
        notes += [format_count(len(rows), "block")] * (len(rows) > 1)
        lines = {_key(row.file, row.line) for row in rows}
        if len(lines) > 1:
            notes.append(f"from {len(lines):,} lines")
        elif pd.notna(rows[0].file):
            notes.append(_origin(analysis, *lines.pop()))
        label = name if len(rows) > 1 else _name(rows[0])
        label += f" ({', '.join(notes)})" * bool(notes) + _alike(rows)
        shares.append(Share(int(sum(row.bytes for row in rows)), label))
    return shares


def largest(shares: Sequence[Share], most: int, total: int = 0) -> list[Share]:
    """The largest, then the rest as one, then what is missing from `total`."""
    ordered = sorted((share for share in shares if share.bytes), key=lambda share: -share.bytes)
    shown = ordered[:most] + [share for share in ordered[most:] if share.is_temporary]
    rest = [share for share in ordered[most:] if not share.is_temporary]
    if len(rest) > 1:
        rest = [Share(sum(share.bytes for share in rest), f"in {len(rest):,} others")]
    missing = total - sum(share.bytes for share in ordered)
    return shown + rest + [Share(missing, "in blocks of unknown origin")] * (missing > 0)


def _name(holder: Any) -> str:
    if pd.isna(holder.path):
        return "held by native code"
    if holder.kind in ("traceback", "graph") and (found := _IN_FRAME.match(holder.path)):
        return f"{'the local ' if found[1] else ''}{found[2]}{holder.path[found.end() :]}"
    return _IN_LIBRARY if holder.kind == "traceback" else str(holder.path)


def _at(blocks: pd.DataFrame, at: tuple[str | None, int | None]) -> list[Any]:
    own = blocks[blocks["line"].isna() if at[1] is None else blocks["line"].isin([at[1]])]
    return [
        row for row in own.drop_duplicates(_ALIKE).itertuples() if _key(row.file, row.line) == at
    ]


def _alike(rows: Sequence[Any]) -> str:
    """What these blocks hold, to end a label, if all hold the same."""
    kinds = set(map(contents, rows))
    return f", {kinds.pop()}" if len(kinds) == 1 and None not in kinds else ""


def _sums(blocks: pd.DataFrame) -> dict[tuple[str | None, int | None], int]:
    """Bytes by file and line."""
    lines = blocks.groupby(["file", "line"], observed=True, dropna=False, as_index=False)
    sums = lines[["bytes"]].sum().itertuples(index=False, name=None)
    return {_key(file, line): int(size) for file, line, size in sums}


def _key(file: Any, line: Any) -> tuple[str | None, int | None]:
    return None if pd.isna(file) else file, None if pd.isna(line) else int(line)


def _origin(analysis: Analysis, file: str | None, line: int | None) -> str:
    return f"from {place(analysis, file, line)}"
