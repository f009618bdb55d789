"""How busy each stream and device was.

All rows share one span, from the first start to the last end of any GPU work in the trace, so
`busy_ns + idle_ns` is the same for each.
"""

import numpy as np
import pandas as pd

from cudaviz.analysis.time.lookups import Coverage, TimeIndex, reach_in_order, sums, within
from cudaviz.analysis.time.work import UNKNOWN, Work
from cudaviz.trace.columns import Ints
from cudaviz.trace.tables import Tables


def by_stream(tables: Tables, work: Work) -> pd.DataFrame:
    """One row for each stream that did work. It overlaps while another on its device is busy."""
    lanes, table = _group(process=work.process, device=work.device, stream=work.stream)
    starts, ends = _without_self_overlap(lanes, work)
    devices = within(work.process, work.device)
    overlapped = Coverage(*_crowded(devices, starts, ends)).between(devices, starts, ends)
    table = _with_times(table, work, lanes, ends - starts, overlapped)
    streams = tables["streams"].dropna(subset="id").drop_duplicates("id", keep="last")
    facts = streams.set_index("id").reindex(table["stream"])
    for position, name in enumerate(("name", "context"), start=3):
        table.insert(position, name, facts[name].array)
    return table


def by_device(work: Work) -> pd.DataFrame:
    """One row for each process's device. It overlaps while two of its streams are busy."""
    devices, table = _group(process=work.process, device=work.device)
    lanes, _ = _group(device=devices, stream=work.stream)
    crowded = Coverage(*_crowded(devices, *_without_self_overlap(lanes, work)))
    starts, ends = _without_self_overlap(devices, work)
    table = _with_times(table, work, devices, ends - starts, crowded.between(devices, starts, ends))
    _, one_of_each_lane = np.unique(lanes, return_index=True)
    streams = np.bincount(devices[one_of_each_lane], minlength=len(table))
    table.insert(2, "streams", pd.Series(streams, dtype="Int64"))
    return table


def _group(**keys: Ints) -> tuple[Ints, pd.DataFrame]:
    groups = pd.DataFrame(keys, copy=False).groupby(list(keys))
    table = groups.size().index.to_frame(index=False).astype("Int64")
    return np.asarray(groups.ngroup(), np.int64), table.mask(table == UNKNOWN)


def _reach_before(groups: Ints, starts: Ints, ends: Ints) -> Ints:
    """For each span, the latest end among those of its group that started before it."""
    order = TimeIndex(groups, starts).order
    before = np.empty_like(starts)
    before[order] = reach_in_order(groups[order], starts[order], ends[order])
    return before


def _without_self_overlap(groups: Ints, work: Work) -> tuple[Ints, Ints]:
    # A graph's nodes can overlap though they are reported on one stream.
    return np.clip(_reach_before(groups, work.start, work.end), work.start, work.end), work.end


def _crowded(groups: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
    """The spans in which two or more of a group's spans run."""
    return groups, starts, np.clip(_reach_before(groups, starts, ends), starts, ends)


def _with_times(
    table: pd.DataFrame, work: Work, groups: Ints, busy: Ints, overlapped: Ints
) -> pd.DataFrame:
    size = len(table)
    span = int(work.end.max() - work.start.min()) if len(work) else 0
    busy_ns = sums(groups, busy, size)
    figures = {
        "launches": np.bincount(groups[: work.kernels], minlength=size),
        "copies": np.bincount(groups[work.kernels :], minlength=size),
        "busy_ns": busy_ns,
        "idle_ns": span - busy_ns,
        "overlapped_ns": sums(groups, overlapped, size),
    }
    return table.assign(**{name: pd.array(each, dtype="Int64") for name, each in figures.items()})
