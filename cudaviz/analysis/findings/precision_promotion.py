"""Single-precision data became double at a line, and so did all that was made from it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_count, format_duration
from cudaviz.analysis.advice import libraries
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.finding import Finding
from cudaviz.analysis.memory.dataflow import array_in_words, connected
from cudaviz.analysis.time.cost_by_line import Cause, CostByLine
from cudaviz.trace.columns import Ints, Mask, label_codes
from cudaviz.trace.stacks import place

SMALLEST_RESULT = 2**20
_SINGLE_OF = {"float64": "float32", "complex128": "complex64"}
_SINGLES = (*_SINGLE_OF.values(), "float16")
# With these, float32 gives float64.
_WIDE_INTEGERS = ("int32", "int64", "uint32", "uint64")
_LONGEST_ANCESTRY = 50


def find(analysis: Analysis) -> Iterator[Finding]:
    if not analysis.uses.operands.num_rows:
        return
    dtypes = set(label_codes(analysis.blocks.rows, "dtype")[1])
    if not (dtypes.intersection(_SINGLE_OF) and dtypes.intersection(_SINGLES)):
        return
    operands = analysis.kernel_operands
    doubles = operands[operands["dtype"].isin(_SINGLE_OF)]
    # Double arrays that meet in a kernel are one family: one would not stay single beside another.
    firsts = doubles.groupby("item")["block"].transform("first").to_numpy()
    family_of = connected(len(analysis.uses.last), firsts, doubles["block"].to_numpy())
    doubles = doubles.assign(family=family_of[doubles["block"]])
    promotions = _promotions(analysis, doubles)
    if promotions.empty:
        return
    doubles = doubles[doubles["family"].isin(promotions["family"])]
    costs, peak = _costs(analysis, promotions, doubles), analysis.peak
    everyone = np.ones(len(costs.place), bool)
    is_slow = costs.matters(costs["saves"])
    for cause in costs.causes(is_slow, info=everyone):
        own = doubles[doubles["family"].isin(promotions["family"].iloc[cause.events])]
        saves_bytes = peak.bytes - peak.replayed(own["block"].unique(), 1 / 2)
        if cause.severity == "warning" or peak.is_worth_lowering(saves_bytes):
            first = promotions.iloc[cause.events.min()]
            yield from _finding(analysis, cause, first, own, saves_bytes)


def _promotions(analysis: Analysis, doubles: pd.DataFrame) -> pd.DataFrame:
    """For each family, the first double array that a library's kernel made of a single one."""
    operands = analysis.kernel_operands
    singles = operands[operands["dtype"].isin(_SINGLES) & ~operands["is_new"]]
    is_elementwise = _are_elementwise(analysis)
    results = doubles[doubles["is_new"] & (doubles["bytes"] >= SMALLEST_RESULT)]
    single, double = (
        results["item"].map(rows.groupby("item")["elements"].max()).fillna(0)
        for rows in (singles, doubles[~doubles["is_new"]])
    )
    results = results[is_elementwise[results["item"]] & (single > 0) & (2 * single >= double)]
    results = results.drop_duplicates("family")

    # A program whose own data is double is left alone, even if it also reads a single array.
    is_derived = doubles["item"].isin(
        operands["item"][~operands["is_new"] & operands["dtype"].isin([*_SINGLES, *_SINGLE_OF])]
    )
    sources = doubles[~doubles["block"].isin(doubles["block"][doubles["is_new"] & is_derived])]
    met = singles.merge(doubles[["item", "family"]].drop_duplicates())
    own, meeting = (
        results["family"].map(_data_in(analysis, rows)).fillna(0) for rows in (sources, met)
    )
    return results[own <= meeting].reset_index(drop=True)


def _data_in(analysis: Analysis, operands: pd.DataFrame) -> "pd.Series[int]":
    """The values in these arrays for each family, with the rounds of a loop counted once."""
    stacks = analysis.blocks.values("stack_id")[operands["block"]]
    origins = np.where(stacks < 0, -operands["block"] - 1, stacks)
    return operands.groupby(["family", origins])["elements"].max().groupby("family").sum()


def _least_ns(analysis: Analysis, doubles: pd.DataFrame) -> Ints:
    """An elementwise kernel takes time for each thread, however few bytes that has to move."""
    timeline, work = analysis.timeline, analysis.work
    threads = timeline.threads_launched * _are_elementwise(analysis)
    is_single = threads >= SMALLEST_RESULT
    is_single[doubles["item"]] = False
    paces = (work.end - work.start)[is_single] / threads[is_single]
    least: Ints = (threads * (paces.min() if len(paces) else 0)).astype(np.int64)
    return least


def _are_elementwise(analysis: Analysis) -> Mask:
    return analysis.timeline.kernels_like(each.elementwise_kernels for each in libraries().values())


def _costs(analysis: Analysis, promotions: pd.DataFrame, doubles: pd.DataFrame) -> CostByLine:
    timeline, work = analysis.timeline, analysis.work
    kernels = doubles[doubles["bytes"] >= SMALLEST_RESULT].drop_duplicates("item")
    kernels = kernels.assign(end=work.end[kernels["item"]], start=work.start[kernels["item"]])
    kernels["duration"] = kernels["end"] - kernels["start"]
    least = np.maximum(kernels["duration"] // 2, _least_ns(analysis, doubles)[kernels["item"]])
    kernels["saves"] = (kernels["duration"] - least).clip(lower=0)
    totals = kernels.groupby("family").agg(
        duration=("duration", "sum"),
        saves=("saves", "sum"),
        end=("end", "max"),
        kernels=("end", "size"),
    )
    items = promotions["item"].to_numpy()
    return CostByLine(
        timeline,
        place=timeline.place[items],
        cell=timeline.cell[items],
        stack=timeline.stack[items],
        start=work.start[items],
        **{name: totals[name][promotions["family"]].to_numpy() for name in totals.columns},
    )


def _finding(
    analysis: Analysis, cause: Cause, promotion: Any, family: pd.DataFrame, saves_bytes: int
) -> Iterator[Finding]:
    operands, peak = analysis.kernel_operands, analysis.peak
    inputs = operands[(operands["item"] == promotion["item"]) & ~operands["is_new"]]
    single = inputs[inputs["dtype"].isin(_SINGLES)].nlargest(1, "elements").iloc[0]
    culprits = inputs[inputs["dtype"].isin([*_SINGLE_OF, *_WIDE_INTEGERS])]
    advice, timeline = libraries().values(), analysis.timeline
    is_cast = timeline.kernels_like(each.placing_kernels for each in advice)[promotion["item"]]
    has_number = timeline.kernels_like(each.wide_number_kernels for each in advice)[
        promotion["item"]
    ]
    is_temporary = analysis.line_runs.is_temporary[promotion["block"]]
    if is_cast and is_temporary:
        # A product converts one of its inputs to the other's type.
        later = family[family["item"].isin(family["item"][family["block"] == promotion["block"]])]
        is_earlier = analysis.line_runs.made_in != analysis.line_runs.made_in[promotion["block"]]
        culprits = later[is_earlier[later["block"]]]
    if (
        culprits.empty
        and is_temporary
        and (is_cast or analysis.libraries.calls_below_line(cause.stack_id))
    ):
        return
    is_meant = culprits.empty and (is_cast or not has_number)
    if is_meant:
        why, fix = "is converted", f"If single precision will do, keep it {single['dtype']}."
    elif culprits.empty:
        why = "meets a NumPy number of 64 bits"
        fix = "Pass it through `float()` or `complex()`: a Python number leaves the dtype as it is."
    else:
        why, fix = _of_culprit(analysis, family, culprits.iloc[0])
    message = (
        f"Here {array_in_words(analysis.uses, single['block'], origin=False)} {why}, and becomes "
        f"{promotion['dtype']}. {format_count(cause['kernels'], 'kernel')} in double precision "
        f"then took {format_duration(cause['duration'])}."
    )
    if saves_bytes:
        message += (
            f" It adds {format_bytes(saves_bytes)} to the peak of {format_bytes(peak.bytes)}."
        )
    is_costly = cause.severity == "warning" or peak.is_worth_a_warning(saves_bytes)
    yield cause.finding(
        "precision_promotion",
        message,
        fix,
        severity="warning" if is_costly and not is_meant else "info",
        bytes=int(promotion["bytes"]),
        saves_ns=cause["saves"],
        saves_bytes=saves_bytes if peak.is_known else None,
    )


def _of_culprit(analysis: Analysis, family: pd.DataFrame, culprit: Any) -> tuple[str, str]:
    """What did it, and the fix, which is where that array's ancestors first were double."""
    source = culprit["block"]
    for _ in range(_LONGEST_ANCESTRY):
        made = family["item"][(family["block"] == source) & family["is_new"]]
        parents = family[family["item"].isin(made) & ~family["is_new"]]
        if parents.empty:
            break
        source = parents.nlargest(1, "elements")["block"].iloc[0]
    met, first = (
        analysis.blocks.frame(np.array([each])).iloc[0] for each in (culprit["block"], source)
    )
    why, narrow = (
        f"meets {array_in_words(analysis.uses, culprit['block'])}",
        _SINGLE_OF.get(met["dtype"], "float32"),
    )
    fix = f"convert that array with `.astype('{narrow}')`"
    if source != culprit["block"] and pd.notna(first["file"]):
        # Converting it here would leave the work before it in double precision.
        narrow = _SINGLE_OF.get(first["dtype"], narrow)
        fix = f"make its source, {array_in_words(analysis.uses, source)}, {narrow}"
    elif pd.notna(first["file"]):
        fix += f", or make it so at {place(analysis, first['file'], first['line'])}"
    return why, f"If single precision will do, {fix}."
