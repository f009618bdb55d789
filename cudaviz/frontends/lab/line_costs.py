"""What the lines of cells cost in one run, for labextension/lab/margin.ts."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from cudaviz.analysis.analysis import Analysis
from cudaviz.trace.callers import Callers
from cudaviz.trace.columns import Ints
from cudaviz.trace.host_time import own_time
from cudaviz.trace.tables import Tables

# A loop's last rounds stand for a peak that came earlier and was about as high.
_NEARLY = 0.99


@dataclass
class Costs:
    """Of one run, by stack."""

    host_ns: Counter[int] = field(default_factory=Counter)
    gpu_ns: Counter[int] = field(default_factory=Counter)
    # What was allocated in the run, and live at its peak.
    peak_bytes: Counter[int] = field(default_factory=Counter)

    def add_work(self, stacks: Ints, durations: Ints) -> None:
        self.gpu_ns.update(_by_stack(stacks, durations))


class Reading:
    """The newest events of a recording. The totals of the older ones make up for long runs."""

    def __init__(self, analysis: Analysis, earlier: Counter[int]) -> None:
        """`earlier` is the `host_ns` of the reading before."""
        self._analysis, self._earlier = analysis, earlier
        self._callers = Callers(analysis)
        self._cell_ids: dict[str, str | None] = _column_by_file(analysis, "files", "cell_id")
        self._own_time = own_time(analysis.account.threads)
        totals = analysis.account.host_totals
        self.host_ns = _by_stack(totals["stack_id"].to_numpy(), totals["host_ns"].to_numpy())

    def update_host_time(self, costs: Costs, cell_id: str, span: tuple[int, int]) -> None:
        """Every reading must do this for every run that has gone on since the reading before."""
        if (self._analysis.info.dropped.until_ns or 0) < span[0]:
            pieces = self._own_time
            inside = np.minimum(pieces.end, span[1]) - np.maximum(pieces.start, span[0])
            costs.host_ns = _by_stack(pieces.stack[inside > 0], inside[inside > 0])
            return
        for stack, host_ns in (self.host_ns - self._earlier).items():
            if self._cell_running(stack) in (cell_id, None):
                costs.host_ns[stack] += host_ns

    def update_peak(
        self, costs: Costs, span: tuple[int, int], on_gpu: int | None, on_host: int | None
    ) -> None:
        """The last two are the run's peaks, which may lie among the older events."""
        peaks = (gpu.peak.during(*span) for gpu in self._analysis.of_each_gpu())
        peak = max(peaks, key=lambda each: (each.is_on_gpu, each.bytes), default=None)
        if peak and peak.bytes >= _NEARLY * ((on_gpu if peak.is_on_gpu else on_host) or 0):
            costs.peak_bytes = _by_stack(peak.stacks, peak.sizes)

    def as_json(self, costs: Costs) -> dict[str, Any]:
        """Each line's figures include what it calls."""
        lines: dict[str, dict[int, dict[str, int]]] = {}
        for figure, amounts in vars(costs).items():
            for stack, amount in amounts.items():
                for file, line in {(call.file, call.line) for call in self._callers.of(stack)}:
                    if self._cell_ids.get(file):
                        own = lines.setdefault(file, {}).setdefault(line, {})
                        own[figure] = own.get(figure, 0) + amount
        texts = _column_by_file(self._analysis, "texts", "text")
        return dict(
            totals={figure: amounts.total() for figure, amounts in vars(costs).items()},
            cells=[
                dict(cell_id=self._cell_ids[file], text=text, lines=lines[file])
                for file, text in texts.items()
                if file in lines
            ],
        )

    def _cell_running(self, stack: int) -> str | None:
        """None for another thread's stack."""
        for call in reversed(self._callers.of(stack)):
            if call.function == "<module>" and call.file in self._cell_ids:
                return self._cell_ids[call.file]
        return None


def _by_stack(stacks: Any, amounts: Ints) -> Counter[int]:
    totals = pd.Series(amounts, dtype=np.int64).groupby(stacks).sum()
    return Counter(dict(zip(totals.index.tolist(), totals.tolist(), strict=True)))


def _column_by_file(tables: Tables, frame: str, column: str) -> dict[str, Any]:
    rows = tables.stored(frame)
    return dict(zip(rows["file"].to_pylist(), rows[column].to_pylist(), strict=True))
