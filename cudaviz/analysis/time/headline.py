"""The account of time in one sentence, and in the parts of one bar."""

from typing import NamedTuple

import pandas as pd

from cudaviz._util.units import format_almost_all, format_duration, format_share
from cudaviz.analysis.gpu_figures import GpuFigures, sentence_start
from cudaviz.analysis.libraries import Libraries
from cudaviz.analysis.time.account import TimeAccount
from cudaviz.trace.info import GPU_ACTIVITY
from cudaviz.trace.pieces import BETWEEN_CELLS, HOST, NONE, START_UP
from cudaviz.trace.stacks import quoted_place
from cudaviz.trace.tables import Tables

_BUSY = ["kernel", "copy"]
_DOING = dict(
    copy="copying",
    launch="launching",
    compile="compiling",
    allocate="allocating",
    start_up="starting up",
)
# A line with less than this share is not worth naming.
TELLING_SHARE = 0.05
_TELLING_OWN_SHARE = 0.25
_MOST_GPUS = 4
# Within these shares of the time, start-up is told apart, so that it hides no line of the program.
_START_UP_SHARES = 0.1, 0.95


class Headline(NamedTuple):
    sentence: str
    # The nanoseconds of each part that has any, in the order of PARTS.
    parts: dict[str, int]

    @property
    def running(self) -> dict[str, int]:
        """The parts that the bar shows."""
        return {part: ns for part, ns in self.parts.items() if part != "between_cells"}


def headline(
    tables: Tables, account: TimeAccount, libraries: Libraries, gpus: list[GpuFigures]
) -> Headline | None:
    """None for a trace that knows nothing of where its time went."""
    rows = account.frame()
    parts = rows.groupby("part", observed=True)["duration_ns"].sum().to_dict()
    rows = rows[rows["part"] != "between_cells"]
    if not ((rows["part"] != "unknown") | rows["file"].notna()).any():
        return None
    rows, start_up_ns, own_ns = programs_time(account, libraries)
    total_ns = int(rows["duration_ns"].sum())
    whole = format_duration(total_ns)
    if parts.get("between_cells", 0) >= total_ns / 100 and total_ns == account.running_ns:
        whole = f"the {whole} in which cells ran"
    is_busy = rows["part"].isin(_BUSY)
    busy_ns = int(rows["duration_ns"][is_busy].sum())
    if GPU_ACTIVITY in tables.info.lacks:
        share, where = _costliest(tables, rows) or (0, "")
        sentence = f"The host spent {format_share(share)} of {whole} {where}."
        sentence = sentence if share else f"No one line took much of {whole}."
    else:
        is_mostly_busy = 2 * busy_ns > total_ns
        state, state_ns = ("busy", busy_ns) if is_mostly_busy else ("idle", total_ns - busy_ns)
        much = format_almost_all(state_ns / total_ns)
        cause = _cause(tables, rows[is_busy == is_mostly_busy])
        who = "The GPU" if not gpus else "At least one GPU" if is_mostly_busy else "Every GPU"
        sentence = f"{who} was {state} for {much} of {whole}{cause}."
        sentence += _of_each(gpus, (account.span[1] - account.span[0]) / total_ns)
    if start_up_ns:
        has_imports = account.totals["stack_id"].isin(libraries.imports).any()
        what = "Imports and start-up" if has_imports else "Start-up"
        sentence += f" {what} took another {format_duration(start_up_ns)}."
    if own_ns:
        sentence += f" cudaviz itself took another {format_duration(own_ns)}."
    return Headline(sentence, {str(part): int(ns) for part, ns in parts.items()})


def programs_time(account: TimeAccount, libraries: Libraries) -> tuple[pd.DataFrame, int, int]:
    """Rows of the account, and the time of start-up and of cudaviz that they leave out."""
    totals = account.totals[account.totals["part"] != BETWEEN_CELLS]
    ns, is_start_up = totals["duration_ns"], totals["part"] == START_UP
    is_own = (totals["part"] == HOST) & totals["stack_id"].isin(libraries.own_work)
    least, most = (share * ns.sum() for share in _START_UP_SHARES)
    is_start_up &= least <= ns[is_start_up].sum() <= most
    # No line is to blame for what cudaviz does there.
    totals = totals.assign(stack_id=totals["stack_id"].mask(is_own, NONE))
    rest_ns = ns[~is_start_up].sum()
    is_own &= _TELLING_OWN_SHARE * rest_ns <= ns[is_own].sum() < rest_ns
    rows = account.lines(totals[~is_start_up & ~is_own])
    return rows, int(ns[is_start_up].sum()), int(ns[is_own].sum())


def _of_each(gpus: list[GpuFigures], scale: float) -> str:
    """One GPU that is busy hides the others that are not. `scale` leaves out time between cells."""
    shares = [
        (gpu.name, min(gpu.busy_share * scale, 1)) for gpu in gpus if gpu.busy_share is not None
    ]
    if not shares:
        return ""
    if len(shares) > _MOST_GPUS:
        shares = [pick(shares, key=lambda each: each[1]) for pick in (max, min)]
        first, last = (f"{name}, for {format_share(share)}" for name, share in shares)
        return f" The busiest was {first}, and the least busy {last}."
    (name, share), *others = shares
    rest = "".join(f", {name} for {format_share(share)}" for name, share in others)
    return f" {sentence_start(name)} was busy for {format_share(share)}{rest}."


def _cause(tables: Tables, rows: pd.DataFrame) -> str:
    parts = rows.groupby("part", observed=True)["duration_ns"].sum()
    line, part = _costliest(tables, rows), str(parts.idxmax())
    unplaced = rows["duration_ns"][rows["file"].isna()].sum() / parts.sum()
    if line and line[0] >= unplaced:
        return f"; {format_share(line[0])} of that {line[1]}"
    if part in _BUSY:
        return ""
    doing = "the host's code" if part == "host" else _DOING.get(part)
    cause = f"went to {doing}" if doing else "has no known cause"
    return f"; {format_share(parts.max() / parts.sum())} of that {cause}"


def _costliest(tables: Tables, rows: pd.DataFrame) -> tuple[float, str] | None:
    """The share of these rows that one line has, and the words for it."""
    lines = rows.groupby(["file", "line"], observed=True)["duration_ns"].sum()
    if lines.empty or (share := lines.max() / rows["duration_ns"].sum()) < TELLING_SHARE:
        return None
    file, line = lines.index[int(lines.argmax())]
    part = rows["part"][(rows["file"] == file) & (rows["line"] == line)].iloc[0]
    return share, f"{_DOING.get(part, '')} at {quoted_place(tables, file, line)}".lstrip()
