"""What the rules could examine in a trace. Elsewhere, having no finding proves nothing."""

import re
from collections.abc import Iterator, Sequence
from enum import Flag, auto
from typing import NamedTuple

from cudaviz._util.units import format_bytes, format_count, format_list
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.findings import failed_rules, findings
from cudaviz.analysis.kernels.cards import knows_a_card
from cudaviz.trace.columns import is_label, known
from cudaviz.trace.info import (
    BLOCKS_OF,
    DEVICE_MEMORY,
    GPU_ACTIVITY,
    HOST_MEMORY,
    IN_PART,
    OPERANDS,
    SAMPLES,
    UNFOLLOWED_MEMORY,
    TraceInfo,
)
from cudaviz.trace.pools import PINNED
from cudaviz.trace.unfollowed import WHOSE

# The topics, as the user reads them.
GPU_MEMORY, HOST_ARRAYS, CACHES = "GPU memory", "host memory", "cached memory"
USES = "uses of arrays"
TIME, HOST_TIME, COMPILES, BARRIERS = "GPU time", "host time", "compiles", "stream barriers"
KERNELS = "slow kernels"
ASSERTIONS, FAULTS, CHECKS, NANS = "assertions", "faults", "kernel checks", "NaNs"

_TOPIC_OF_KIND = {
    **dict.fromkeys(("leak", "temporaries"), GPU_MEMORY),
    **dict.fromkeys(("stale_array", "unfused", "precision_promotion"), USES),
    **dict.fromkeys(("split_segment", "stream_cache"), CACHES),
    **dict.fromkeys(("hidden_sync", "pageable_copy", "waiting_for_kernel"), TIME),
    **dict.fromkeys(("shared_stream", "launch_bound"), TIME),
    **dict.fromkeys(("scalar_work", "round_trip", "repeated_upload", "real_fft"), TIME),
    **dict.fromkeys(("host_bound", "pool_churn"), HOST_TIME),
    **dict.fromkeys(("small_grid", "slow_kernel"), KERNELS),
    "compile_time": COMPILES,
    "default_stream_barrier": BARRIERS,
    "assertion": ASSERTIONS,
    **dict.fromkeys(("fatal_fault", "forked_cuda", "bad_launch"), FAULTS),
    **dict.fromkeys(("bad_argument", "out_of_bounds", "stream_race"), CHECKS),
    **dict.fromkeys(("wrapped_index", "aliased_output", "host_race"), CHECKS),
    "nan": NANS,
}
OF_MEMORY = (GPU_MEMORY, CACHES, USES)
_OF_WORK = (TIME, KERNELS, HOST_TIME, BARRIERS)
# Failures are never dropped.
_OF_FAILURES = (ASSERTIONS, FAULTS, CHECKS, NANS)
TOPICS = (*OF_MEMORY, HOST_ARRAYS, *_OF_WORK, COMPILES, *_OF_FAILURES)
_ON_A_GPU = tuple(topic for topic in TOPICS if topic != HOST_ARRAYS)
_NOT_IN_SOURCE = {
    "numpy": ("there was no GPU", _ON_A_GPU),
    "snapshot": ("a memory snapshot cannot show them", (USES, *_OF_WORK, COMPILES, *_OF_FAILURES)),
    "kineto": (
        "a PyTorch profile cannot show them",
        (CACHES, USES, BARRIERS, COMPILES, *_OF_FAILURES),
    ),
}


class Spared(Flag):
    """The figures that stay right in spite of a gap."""

    NONE = 0
    # Those of the whole trace, and not those of a line or a kernel.
    TOTALS = auto()
    COUNTS = auto()
    FINALS = auto()


class Gap(NamedTuple):
    """Why some topics were not examined, or only in part."""

    why: str
    topics: Sequence[str]
    is_whole: bool = True
    # `why` at length, with the remedy if there is one.
    sentence: str | None = None
    spares: Spared = Spared.NONE
    # Whether it is the memory of an allocator that is not followed.
    is_unfollowed: bool = False

    def may_lower(self, figure: str, *, is_total: bool) -> bool:
        """Whether it can make a figure too low, which is named as in `summary` or `by_line`."""
        is_spared = (
            (Spared.TOTALS in self.spares and is_total)
            or (Spared.COUNTS in self.spares and not figure.endswith("_ns"))
            or (Spared.FINALS in self.spares and not figure.startswith(("peak_", "allocated_")))
        )
        return _topic_of_figure(figure) in self.topics and not is_spared


def _topic_of_figure(figure: str) -> str:
    if figure == "assertions":
        return ASSERTIONS
    if figure == "host_ns":
        return HOST_TIME
    if "host_bytes" in figure:
        return HOST_ARRAYS
    # These come from CUPTI, as times do.
    if figure == "copy_bytes" or "unfollowed" in figure:
        return TIME
    return GPU_MEMORY if figure.endswith("bytes") else TIME


def topic_of(kind: str) -> str | None:
    """None for the kinds of a rule that is not listed here."""
    return GPU_MEMORY if kind.startswith("oom_") else _TOPIC_OF_KIND.get(kind)


def rule_of(kind: str) -> str:
    if kind.startswith("oom_"):
        return "out_of_memory"
    return "checks" if topic_of(kind) in (CHECKS, NANS) else kind


def gaps(analysis: Analysis) -> list[Gap]:
    """The most telling first."""
    info = analysis.info
    if info.sources == ("numpy",):
        found = [Gap(*_NOT_IN_SOURCE["numpy"], sentence=info.why_lacking(GPU_ACTIVITY))]
    else:
        found = [*_of_the_source(analysis), *_of_switches(analysis), *_of_unfollowed(analysis)]
    found += _lacking(info, HOST_MEMORY, "it was not recorded", [HOST_ARRAYS])
    return [*found, *_of_missing_events(info), *_of_an_early_end(analysis)]


def _of_missing_events(info: TraceInfo) -> Iterator[Gap]:
    if not info.complete:
        sentence = "The recording is incomplete, so its end is unknown."
        yield Gap("the recording's end is missing", TOPICS, False, sentence)
    if info.lost_events:
        sentence = f"{format_count(info.lost_events, 'event')} never reached the recorder."
        yield Gap("events were lost", TOPICS, False, sentence)
    why, of_events = "earlier events were dropped", [t for t in TOPICS if t not in _OF_FAILURES]
    if info.dropped.events:
        sentence = "Older events were dropped before the rules could read them. Raise max_bytes."
        yield Gap(why, of_events, False, sentence, Spared.TOTALS)
    elif info.dropped.until_ns is not None:
        yield Gap(why, of_events, False, "This span reaches back into events that were dropped.")


def _of_an_early_end(analysis: Analysis) -> Iterator[Gap]:
    def gap(why: str, topics: Sequence[str]) -> Gap:
        sentence = f"{why[0].upper()}{why[1:]}, so the rest is unknown. Mend that and run again."
        return Gap(why, topics, False, sentence)

    if analysis.stored("faults").num_rows:
        yield gap("a fatal fault ended the GPU's work", _ON_A_GPU)
    elif any(analysis.stored("assertions")["trapped"].to_pylist()):
        yield gap("a trapped assertion ended the GPU's work", _ON_A_GPU)
    if analysis.info.ended_in_error:
        yield gap("an error ended the run", TOPICS)


def _lacking(info: TraceInfo, what: str, why: str, topics: Sequence[str]) -> Iterator[Gap]:
    if what in info.lacks:
        yield Gap(why, topics, True, info.lacks[what])
    elif what + IN_PART in info.lacks:
        yield Gap("not every process has them whole", topics, False, info.lacks[what + IN_PART])


def _of_the_source(analysis: Analysis) -> Iterator[Gap]:
    info = analysis.tables.info
    unseen = [_NOT_IN_SOURCE.get(source, ("", ())) for source in info.sources]
    for why, topics in unseen:
        by_all = [topic for topic in topics if all(topic in other for _, other in unseen)]
        if by_all:
            yield Gap(why, by_all)
        if by_some := [topic for topic in topics if topic not in by_all]:
            yield Gap(why, by_some, False)
    # An older merge tells only which of its processes came from a profile.
    if "merged" in info.sources:
        libraries = analysis.stored("processes")["library"].to_pylist()
        if of_files := libraries.count("torch"):
            topics = _NOT_IN_SOURCE["kineto"][1]
            yield Gap("PyTorch's files cannot show them", topics, of_files == len(libraries))
    yield from _lacking(info, DEVICE_MEMORY, "no allocation on a GPU was recorded", OF_MEMORY)
    yield from _lacking(info, GPU_ACTIVITY, "no GPU activity was recorded", (*_OF_WORK, FAULTS))
    yield from _of_memory_events(analysis)
    untimed = sum(analysis.stored(name)["end_ns"].null_count for name in ("launches", "copies"))
    if untimed:
        work = format_count(untimed, "launch or copy has", "launches or copies have")
        yield Gap("some GPU work has no times", _OF_WORK, False, f"{work} no times.", Spared.COUNTS)
    # Files hold this fact in no other way.
    for note in info.notes:
        if lent := re.search(r"while (\S+ had CUPTI)", note):
            yield Gap(lent[1], (*_OF_WORK, FAULTS), False, note)


def _of_memory_events(analysis: Analysis) -> Iterator[Gap]:
    events = analysis.stored("allocator")
    if "snapshot" in analysis.info.sources and not events.num_rows:
        sentence = (
            "This snapshot has no history, so it shows only its last moment. "
            "Call torch.cuda.memory._record_memory_history() before the run."
        )
        yield Gap("the snapshot has no history", [GPU_MEMORY], False, sentence, Spared.FINALS)
    for what, sentence in analysis.info.lacks.items():
        if what.startswith(BLOCKS_OF):
            yield Gap("a library's blocks were not recorded", OF_MEMORY, False, sentence)
    # As in early profiles, and from JAX. Such blocks cannot be paired with their frees.
    is_total = is_label(events, "action", "alloc") & ~known(events, "addr")
    if (is_total & ~analysis.pools.arrays(PINNED).rows_in(events)).any():
        sentence = "Its memory events have no addresses, so the rules cannot follow blocks."
        why, topics = "memory events have no addresses", [GPU_MEMORY, HOST_ARRAYS]
        # Only a note tells that the totals are missing too, and with them all older memory.
        if lost := [note for note in analysis.info.notes if "no addresses or totals" in note]:
            yield Gap(why, topics, False, lost[0])
        else:
            yield Gap(why, topics, False, sentence, Spared.TOTALS)
    if may_miss_allocators(analysis) and analysis.summary()["peak_used_bytes"] == 0:
        sentence = "No array was followed, and other allocators cannot be watched without CUPTI."
        yield Gap("no array was followed and the driver was not watched", OF_MEMORY, True, sentence)


def may_miss_allocators(analysis: Analysis) -> bool:
    """Whether it was recorded without CUPTI, which alone tells of other allocators than CuPy's."""
    return "cupy" in analysis.info.sources and not analysis.unfollowed.is_known


def _of_switches(analysis: Analysis) -> Iterator[Gap]:
    info = analysis.info
    # Where a file does not say, assertions were on and checks off unless it shows otherwise.
    assumed = dict(assertions="on", checks="on" if analysis.stored("checks").num_rows else "")
    for name, topic in (("assertions", ASSERTIONS), ("checks", CHECKS), ("nans", NANS)):
        yield from _lacking(info, name, "cudaviz could not attach them", [topic])
        state = info.switches.get(name, assumed.get(name, "off"))
        if state == "in part":
            yield Gap("they were not on throughout", [topic], False)
        elif state != "on":
            yield Gap("they were off" if state else "the file does not say they were on", [topic])
    if analysis.stored("launches").num_rows and not knows_a_card(analysis):
        yield Gap("the trace does not have the card's limits", [KERNELS])
    if not analysis.account.is_sampled:
        yield Gap("the trace has no samples", [HOST_TIME], True, info.lacks.get(SAMPLES))
    elif info.switches.get(SAMPLES) == "in part":
        yield Gap("not every process has samples", [HOST_TIME], False)
    if (state := info.switches.get(OPERANDS, "off")) != "on":
        why = (
            "not all operands were recorded" if state == "in part" else "the trace has no operands"
        )
        is_whole = not any(analysis.stored("processes")["has_operands"].to_pylist())
        yield Gap(why, [USES], is_whole, info.why_lacking(OPERANDS))
    if info.why_lacking(GPU_ACTIVITY):
        yield Gap("races need CUPTI", [CHECKS], False)


def _of_unfollowed(analysis: Analysis) -> Iterator[Gap]:
    if analysis.unfollowed.matters:
        why = f"{format_bytes(analysis.unfollowed.peak)} belongs to {WHOSE}"
        lacks = analysis.info.lacks
        is_whole, sentence = DEVICE_MEMORY in lacks, lacks[UNFOLLOWED_MEMORY]
        yield Gap(why, OF_MEMORY, is_whole, sentence, is_unfollowed=True)


def examined(analysis: Analysis) -> str:
    """Sentences on what the rules examined, and on what they could not and why."""
    found = gaps(analysis)
    # As among the caveats, nobody misses the host's arrays in a trace of a GPU.
    unwanted = HOST_MEMORY in analysis.info.lacks and analysis.info.sources != ("numpy",)
    left = [topic for topic in TOPICS if not (unwanted and topic == HOST_ARRAYS)]
    missed = _take([gap for gap in found if gap.is_whole], left)
    in_part = [
        f"{'all of these' if topics == left else format_list(topics)} ({gap.why})"
        for gap in found
        if not gap.is_whole and (topics := [topic for topic in left if topic in gap.topics])
    ]
    if failed := failed_rules(analysis):
        missed.append(f"{format_list(failed)} (the rule failed)")
    parts = {
        "Examined": [format_list(left) if left else "nothing"],
        "Only in part": in_part,
        "Not examined": missed,
    }
    return " ".join(f"{title}: {'; '.join(each)}." for title, each in parts.items() if each)


def _take(whole_gaps: list[Gap], left: list[str]) -> list[str]:
    """Each gap in words, for those of `left` that no earlier one has taken out of it."""
    taken: dict[str, list[str]] = {}
    for gap in whole_gaps:
        if topics := [topic for topic in left if topic in gap.topics]:
            taken.setdefault(gap.why, []).extend(topics)
            left[:] = [topic for topic in left if topic not in topics]
    return [
        f"{'anything on a GPU' if tuple(topics) == _ON_A_GPU else format_list(topics)} ({why})"
        for why, topics in taken.items()
    ]


def no_findings(analysis: Analysis) -> str:
    """What every view says in the place of findings."""
    ran = " from the rules that ran" if failed_rules(analysis) else ""
    which = "" if findings(analysis).empty else " that need a fix"
    return f"No findings{which}{ran}. {examined(analysis)}"


def is_all_clear(analysis: Analysis) -> bool:
    """Whether all that is on by default was examined in full, on a GPU."""
    optional = {CHECKS, NANS, HOST_ARRAYS}
    return not failed_rules(analysis) and all(optional >= {*gap.topics} for gap in gaps(analysis))
