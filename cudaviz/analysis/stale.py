"""The arrays that are live at a moment after their last use, and where to delete them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_count
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.deletion import Deletion
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.memory.oom_causes import FailedRequest
from cudaviz.analysis.memory.peak import Moment
from cudaviz.analysis.time.lookups import for_each_value
from cudaviz.trace.arrays import contents
from cudaviz.trace.columns import Ints, Row, ints
from cudaviz.trace.pools import DEVICE
from cudaviz.trace.stacks import place

MOST_LINES = 8
# Of what is live. Less is not worth a line of code.
SMALLEST_SHARE = 1 / 50


@dataclass(frozen=True)
class _Stale:
    """The arrays of one line that one other line was the last to use."""

    blocks: Ints
    # In the function that has both the last use and the moment: the frame of each, and that of the
    # line that made the arrays, if they were made there.
    last: Row
    now: Row
    made: Row | None
    # Why the program may want them after all, or why they are hard to drop.
    doubt: str | None


def at_peak(analysis: Analysis) -> Iterator[Finding]:
    peak, sizes = analysis.peak, analysis.blocks.columns.bytes
    if (moment := peak.moment) is None or not peak.is_worth_lowering(sizes[moment.unused].sum()):
        return
    found = _stale_at(analysis, moment, is_cut_short=bool(analysis.failed_requests))
    # Each gains what is left to gain after those before it, so that the gains add up.
    deletions = [_freed_by_deleting(analysis, stale) for stale in found]
    peaks = [peak.bytes]
    for count in range(1, len(found) + 1):
        blocks, rows = map(np.concatenate, zip(*deletions[:count], strict=True))
        peaks.append(peak.replayed(blocks, from_rows=rows))
    found = found[: peaks.index(peaks[-1])]
    if not peak.is_worth_lowering(peak.bytes - peaks[-1]):
        return
    certain = sum(stale.doubt is None for stale in found)
    is_costly = peak.is_worth_a_warning(peak.bytes - peaks[certain])
    for position, stale in enumerate(found):
        is_warning = is_costly and stale.doubt is None
        together = certain if is_warning else len(found)
        others = f" With {format_count(together - 1, 'other')} like it," * (together > 1)
        effect = (
            f"{others} {'that lowers' if others else 'That lowers'} the peak from "
            f"{format_bytes(peak.bytes)} to {format_bytes(peaks[together])}."
        )
        saves = peaks[position] - peaks[position + 1]
        yield _finding(analysis, moment, stale, "the peak", effect, is_warning, saves)


def at_refusal(analysis: Analysis, failure: FailedRequest) -> Iterator[Finding]:
    """`analysis` is that of the GPU that refused."""
    sizes = analysis.blocks.columns.bytes
    if failure.contents is None or not (failure.missing and analysis.uses.are_recorded):
        return
    moment = Moment(analysis.uses, analysis.line_runs, DEVICE, failure.row)
    found = _stale_at(analysis, moment, is_cut_short=True)
    if sum(sizes[stale.blocks].sum() for stale in found) < failure.missing:
        return
    for stale in found:
        size = int(sizes[stale.blocks].sum())
        effect = " The request would then fit."
        if size < failure.missing:
            effect = f" The request needs {format_bytes(failure.missing)} to be freed in all."
        yield _finding(analysis, moment, stale, "the refused request", effect, True, size)


def _stale_at(analysis: Analysis, moment: Moment, is_cut_short: bool) -> list[_Stale]:
    """The certain ones first, and the largest first among those."""
    lifetimes, runs = analysis.blocks, analysis.line_runs
    chosen, sizes = np.flatnonzero(moment.unused), lifetimes.columns.bytes
    blocks = pd.DataFrame(
        dict(
            made=runs.sites_of(lifetimes.values("stack_id")[chosen]),
            last=runs.sites_of(analysis.uses.last_stack[chosen]),
            bytes=sizes[chosen],
        ),
        index=chosen,
    )
    # What only its own line has used is a result, which waits to be read.
    groups = blocks.query("made != last and last >= 0").groupby(["made", "last"])
    totals = groups["bytes"].sum().nlargest(MOST_LINES)
    found = []
    for key in totals.index[totals >= SMALLEST_SHARE * sizes[moment.live].sum()]:
        stale = _judged(analysis, moment, groups.get_group(key).index.to_numpy(), is_cut_short)
        found += [stale] if stale else []
    return sorted(found, key=lambda stale: stale.doubt is not None)


def _judged(analysis: Analysis, moment: Moment, blocks: Ints, is_cut_short: bool) -> _Stale | None:
    lifetimes, block = analysis.blocks, int(blocks[-1])
    stacks = lifetimes.values("stack_id")[block], analysis.uses.last_stack[block], moment.site
    made, last, now = (_users_frames(analysis, int(stack)) for stack in stacks)
    pairs = enumerate(zip(last, now, strict=False))
    depth = next((depth for depth, (one, other) in pairs if _line(one) != _line(other)), None)
    if depth is None:
        return None
    is_local = len(made) > depth and [*map(_line, made[:depth])] == [*map(_line, now[:depth])]
    is_local = is_local and made[depth]["function"] == last[depth]["function"]
    freed = lifetimes.columns.freed[blocks]
    may_be_wanted = is_cut_short or analysis.info.ended_in_error or _spans_cells(analysis, block)
    may_be_wanted |= (freed == lifetimes.end_row).any() and not analysis.info.ends_with_program
    doubt = None
    if may_be_wanted:
        if _is_reused(analysis, block) or not _is_superseded(analysis, moment, block):
            return None
        doubt = "If no later code needs it"
    elif not is_local or last[depth]["function"] != now[depth]["function"]:
        doubt = "If the code that made it can let it go"
    elif made[depth]["id"] in analysis.line_runs.site[freed[freed < lifetimes.end_row]]:
        # As in every loop that binds a name anew.
        doubt = "Its line replaces it in the next round. To free it sooner"
    return _Stale(blocks, last[depth], now[depth], made[depth] if is_local else None, doubt)


def _users_frames(analysis: Analysis, stack: int) -> list[Row]:
    return [frame for frame in analysis.libraries.frames_of(stack) if frame["site"] == frame["id"]]


def _line(frame: Row) -> tuple[str, int]:
    return frame["file"], frame["line"]


def _spans_cells(analysis: Analysis, block: int) -> bool:
    """Whether it outlived the cell that last used it, so that only chance kept it from a use."""
    lifetimes = analysis.blocks
    row = min(lifetimes.columns.freed[block], lifetimes.end_row - 1)
    times = np.array(
        [analysis.uses.last_ns[block], analysis.stored("allocator")["time_ns"][row].as_py()]
    )
    process = np.repeat(max(lifetimes.values("process")[block], 0), 2)
    return bool(np.ptp(analysis.timeline.cells(process, times)))


def _is_superseded(analysis: Analysis, moment: Moment, block: int) -> bool:
    """Whether the line that last used it made an array that is about as large, and still live."""
    runs, sizes = analysis.line_runs, analysis.blocks.columns.bytes
    (row,) = runs.rows_before(analysis.uses.last_ns[[block]]) - 1
    if row < 0 or runs.site[row] != runs.sites_of(analysis.uses.last_stack[[block]])[0]:
        return False
    return bool(2 * sizes[moment.live & (runs.made_in == runs.run[row])].sum() >= sizes[block])


def _is_reused(analysis: Analysis, block: int) -> bool:
    """Whether one line used it on several occasions, as a model's weights are used."""
    uses, runs = analysis.uses.of(block), analysis.line_runs
    occasions = runs.run[runs.rows_before(ints(uses, "time_ns")) - 1]
    sites = runs.sites_of(ints(uses, "stack_id", -1))
    return bool((pd.Series(occasions).groupby(sites).nunique() > 1).any())


def _freed_by_deleting(analysis: Analysis, stale: _Stale) -> tuple[Ints, Ints]:
    """The blocks that a `del` after that line frees, in any round, and at which rows."""
    lifetimes, uses, runs = analysis.blocks, analysis.uses, analysis.line_runs
    made, last = map(runs.sites_of, (lifetimes.values("stack_id"), uses.last_stack))
    sample = stale.blocks[0]
    blocks = np.flatnonzero(uses.are_known & (made == made[sample]) & (last == last[sample]))

    def is_elsewhere(site: int) -> bool:
        return stale.last not in analysis.libraries.frames_of(site)

    elsewhere = np.append(
        np.flatnonzero(for_each_value(runs.site, is_elsewhere)), lifetimes.end_row
    )
    return blocks, elsewhere[np.searchsorted(elsewhere, runs.rows_before(uses.last_ns[blocks]))]


def _finding(
    analysis: Analysis,
    moment: Moment,
    stale: _Stale,
    when: str,
    effect: str,
    is_warning: bool,
    saves_bytes: int,
) -> Finding:
    blocks = analysis.uses.frame(stale.blocks)
    block: Any = next(blocks.tail(1).itertuples())
    deletion = Deletion(analysis, moment, stale.blocks, stale.made, stale.last)
    size, name = int(blocks["bytes"].sum()), deletion.name(block)
    what = f"`{name}`" if name else "The array from this line"
    about = " of ".join(filter(None, (format_bytes(block.bytes), contents(block))))
    if len(blocks) > 1:
        what = f"What is in `{name}`" if name else "What this line made"
        about = f"{format_bytes(size)} in {len(blocks):,} arrays"
    last, now = (place(analysis, *_line(frame)) for frame in (stale.last, stale.now))
    how = f"add `del {name}`" if name else "delete it"
    if not name and stale.made and deletion.made_more(stale.made):
        # Deleting all that the line made, such as an object, would break its later uses.
        what = f"What {place(analysis, block.file, block.line)} made"
        how = "delete only that"
    fix = f"{stale.doubt}, {how}" if stale.doubt else how[0].upper() + how[1:]
    file, line = _line(stale.made) if stale.made else (block.file, block.line)
    return Finding(
        kind="stale_array",
        severity="warning" if is_warning else "info",
        file=file,
        line=line,
        bytes=size,
        occurrences=len(blocks),
        message=f"{what}, {about}, was last used at {last}, and is still live at {when}, at {now}.",
        fix=f"{fix} {deletion.place()}, with any view of it. {deletion.caution(name)}{effect}",
        start_ns=block.last_used_ns,
        end_ns=moment.request["time_ns"],
        stack_id=stale.made["id"] if stale.made else block.stack_id,
        saves_bytes=saves_bytes,
    )
