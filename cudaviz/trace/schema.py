"""The one schema, shared by every source. docs/frames.md says what each column means.

Storing, bounding, checking, merging, scrubbing, cutting and sending all follow from the facts here.
After a change, run `python labextension/generate.py` for the types that tools read.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from math import inf
from typing import Literal, NamedTuple, TypeAlias

import pyarrow as pa

INT = pa.int64()
SMALL = pa.int32()
FLAG = pa.bool_()
TEXT = pa.string()
LABEL = pa.dictionary(pa.int32(), pa.string())
INTS = pa.list_(pa.int64())
# Within this, differences of times and ends of address ranges stay inside 64 bits.
LARGEST = (1 << 62) - 1

ACTIONS = (
    "alloc",
    "free_requested",
    "free_completed",
    "segment_alloc",
    "segment_free",
    "segment_map",
    "segment_unmap",
    "snapshot",
    "oom",
)
# After one of these a block can be reached out of the recorder's sight.
EXPOSURES = ("capture", "table", "address", "ipc", "texture")
OPERAND_KINDS = ("launch", "copy", "graph", *EXPOSURES)
# Of the account of time. The GPU works in the first two, and is idle in the others.
PARTS = (
    "kernel",
    "copy",
    "host",
    "launch",
    "compile",
    "allocate",
    "start_up",
    "between_cells",
    "unknown",
)


class IdKind(NamedTuple):
    """What an id names. Merging numbers each kind anew, from `first_run * run_length` up."""

    name: str
    # Ids that count up by the million are moved in runs, so that the table of moves stays small.
    run_length: int = 1
    first_run: int = 0


# Every text column says what it holds. scrub.py lets through what is safe for each.
TextRole: TypeAlias = Literal[
    "identifier",  # a word of cudaviz's own, or a name in code: a kernel's, a function's
    "name",  # any text that the program chose
    "program",  # what a process is called
    "path",  # of a file
    "host",  # a machine's name
    "cell",  # a notebook cell's id, which some editors make from the notebook's path
    "prose",  # sentences, which may quote any of these
    "python",  # code about the user's objects, or sentences that quote it
    "condition",  # of an assertion
    "source",  # lines of the user's code
]
# A "moment" is shifted with its clock.
Role: TypeAlias = IdKind | Literal["moment"] | TextRole


class Column(NamedTuple):
    type: pa.DataType
    role: Role | None = None
    # Whether the browser gets it, if it gets the frame.
    sent: bool = True
    # A file is corrupt if it has a number outside `limits`, or a label that is none of `labels`.
    limits: tuple[float, float] | None = None
    labels: tuple[str, ...] = ()
    # For packing: values that rise steadily, that are few, or that stay near an earlier column's.
    pattern: Literal["rising", "repeating"] | None = None
    near: str | None = None

    @property
    def is_text(self) -> bool:
        return self.type in (TEXT, LABEL)


@dataclass(frozen=True)
class FrameSpec:
    """How the rows of one frame are treated, and its columns."""

    # Moments, earliest first. A row spans from its first known one to its last.
    times: tuple[str, ...] = ()
    _: KW_ONLY
    # Whether it grows with the length of a run, so that its oldest rows may go to keep a bound.
    bounded: bool
    # Files are append-only, so a later row replaces an earlier one with the same key.
    key: tuple[str, ...] = ()
    # Whether it is an attribute of `Trace`.
    public: bool = True
    # How the browser gets it: as JSON "rows", or if it can be long as "columns", with no lists.
    sent: Literal["rows", "columns"] | None = "rows"
    # Whether a row that lacks its last time is still going on.
    open_ended: bool = False
    # Whether it describes one process as the trace was taken, and so no window or merge of it.
    as_taken: bool = False
    facts: Mapping[str, Column] = field(default_factory=dict)

    def of(self, **columns: Column | pa.DataType) -> "FrameSpec":
        """With these further columns. A bare type stands for a column with no other facts."""
        added = {name: c if isinstance(c, Column) else Column(c) for name, c in columns.items()}
        return replace(self, facts={**self.facts, **added})

    @cached_property
    def columns(self) -> Mapping[str, pa.DataType]:
        return {name: column.type for name, column in self.facts.items()}

    @cached_property
    def arrow(self) -> pa.Schema:
        return pa.schema(self.columns)

    @cached_property
    def empty(self) -> pa.Table:
        return self.arrow.empty_table()

    def having(self, role: Role | None) -> list[str]:
        return [name for name, column in self.facts.items() if column.role == role]


def _unsent(column: Column) -> Column:
    return column._replace(sent=False)


def _as_text(column: Column) -> Column:
    return column._replace(type=TEXT)


def _one_of(*labels: str) -> Column:
    return WORD._replace(labels=labels)


MOMENT = Column(INT, "moment", limits=(-LARGEST, LARGEST), pattern="rising")
END = MOMENT._replace(near="start_ns")
DURATION = Column(INT, limits=(-LARGEST, LARGEST))
REPEATING = Column(INT, pattern="repeating")
ADDRESS = REPEATING._replace(limits=(0, LARGEST))
# A refused request can be of any size. A baseline's total and a ledger's remainder are differences.
SIZE = REPEATING._replace(limits=(0, inf))
DIFFERENCE = REPEATING._replace(limits=(-LARGEST, inf))
FILE = Column(LABEL, "path")
PROSE = Column(TEXT, "prose")
NAME = Column(LABEL, "name")
WORD = Column(LABEL, "identifier")
PYTHON = Column(TEXT, "python")
CELL = Column(LABEL, "cell")
SOURCE = Column(TEXT, "source")

# Threads, devices and addresses are no such ids, as they are only read together with `process`.
PROCESS = Column(SMALL, IdKind("process"))
STACK = Column(SMALL, IdKind("stack", 100))
RANGE = Column(INT, IdKind("range", 1000), pattern="rising")
GENERATION = Column(INT, IdKind("generation", 1000), pattern="rising")
CORRELATION = Column(INT, IdKind("correlation", 1000), sent=False)
BLOCK = Column(INT, IdKind("block", 1000), sent=False)
EVENT = Column(INT, IdKind("event"), sent=False)
# A stream, context or graph of 0 would be read as the default one, or as none.
STREAM = Column(INT, IdKind("stream", first_run=1), pattern="repeating")
CONTEXT = Column(INT, IdKind("context", first_run=1))
GRAPH = Column(INT, IdKind("graph", first_run=1))

ORIGIN = dict(
    process=PROCESS, thread=REPEATING, device=SMALL, stack_id=STACK, file=FILE, line=SMALL
)
_BLOCK = dict(
    addr=ADDRESS,
    bytes=SIZE,
    requested_bytes=_unsent(SIZE),
    stream=STREAM,
    pool=WORD,
    inferred=Column(FLAG, sent=False),
    **ORIGIN | dict(thread=_unsent(REPEATING)),
    block=BLOCK,
    shape=WORD,
    dtype=WORD,
    workspace=FLAG,
)
_CALL = dict(launch_ns=MOMENT, return_ns=MOMENT._replace(near="launch_ns"))
_QUEUE = dict(stream=STREAM, context=CONTEXT)
_GPU_WORK = dict(**_CALL, start_ns=MOMENT, end_ns=END, **_QUEUE)
_LAUNCH = dict(generation=GENERATION, kernel=WORD, stream=STREAM)
_INSTANT, _SPAN = ("time_ns",), ("start_ns", "end_ns")
_GPU_TIMES = ("launch_ns", *_SPAN)
_RESOURCE = dict(
    handle=INT,
    name=_as_text(NAME),
    device=SMALL,
    priority=SMALL,
    creation_flags=SMALL,
    created_ns=MOMENT,
    destroyed_ns=MOMENT,
    process=PROCESS,
)

FRAMES: Mapping[str, FrameSpec] = {
    "allocator": FrameSpec(_INSTANT, bounded=True, sent="columns").of(
        time_ns=MOMENT, action=_one_of(*ACTIONS), **_BLOCK, instruction=Column(SMALL, sent=False)
    ),
    # Live before the first allocator row. A null `addr` stands for bytes known only as a total;
    # `time_ns` is when it was allocated, where that is known.
    "baseline": FrameSpec(bounded=False, sent="columns").of(
        time_ns=MOMENT,
        level=_one_of("block", "segment"),
        **_BLOCK | dict(bytes=DIFFERENCE),
        last_used_ns=MOMENT,
        last_used_stack_id=STACK,
        exposed=Column(FLAG, sent=False),
    ),
    "operands": FrameSpec(_INSTANT, bounded=True, sent=None).of(
        time_ns=MOMENT,
        kind=_one_of(*OPERAND_KINDS),
        generation=GENERATION,
        correlation=CORRELATION,
        argument=SMALL,
        block=BLOCK,
        addr=ADDRESS,
        bytes=SIZE,
        offset=SIZE,
        **ORIGIN,
        elements=SIZE,
    ),
    "ooms": FrameSpec(_INSTANT, bounded=False).of(
        time_ns=MOMENT,
        bytes=SIZE,
        pool=WORD,
        stream=STREAM,
        used_bytes=INT,
        reserved_bytes=INT,
        limit_bytes=INT,
        device_free_bytes=INT,
        device_total_bytes=INT,
        driver_bytes=INT,
        process_bytes=INT,
        other_process_bytes=INT,
        **ORIGIN,
    ),
    "launches": FrameSpec(_GPU_TIMES, bounded=True, sent="columns").of(
        generation=GENERATION,
        kernel=WORD,
        **_GPU_WORK | dict(return_ns=_unsent(MOMENT)),
        grid_x=REPEATING,
        grid_y=REPEATING,
        grid_z=REPEATING,
        block_x=SMALL,
        block_y=SMALL,
        block_z=SMALL,
        graph=GRAPH,
        correlation=CORRELATION,
        shared_bytes=SMALL,
        registers=SMALL,
        **ORIGIN,
        function=Column(SMALL, sent=False),
    ),
    # Each compiled kernel. From `made_by` on, the columns are read from the user's own code.
    "functions": FrameSpec(bounded=False, key=("process", "id"), sent=None).of(
        id=SMALL,
        process=PROCESS,
        kernel=WORD,
        local_bytes=SMALL,
        carveout=Column(SMALL, limits=(0, 100)),
        made_by=WORD,
        flow=WORD,
        instructions=SIZE,
        double_instructions=SIZE,
        read_bytes=INTS,
        written_bytes=INTS,
        strided_arguments=INTS,
        atomics=FLAG,
        repeated_atomics=FLAG,
    ),
    # How often the GPU was seen at a line of a kernel, over some of that kernel's launches.
    "kernel_samples": FrameSpec(_SPAN, bounded=True, sent=None).of(
        start_ns=MOMENT,
        end_ns=END,
        process=PROCESS,
        function=SMALL,
        part=WORD,
        line_number=SMALL,
        stall=WORD,
        samples=SIZE,
    ),
    "kernel_sources": FrameSpec(
        bounded=False, key=("process", "function", "part", "line_number"), public=False, sent=None
    ).of(process=PROCESS, function=SMALL, part=WORD, line_number=SMALL, source=SOURCE),
    # What each asked for, and what its kernel allows.
    "refused_launches": FrameSpec(_INSTANT, bounded=False, sent=None).of(
        time_ns=MOMENT,
        error=WORD,
        kernel=WORD,
        **{f"{part}_{axis}": SIZE for part in ("grid", "block") for axis in "xyz"},
        dynamic_shared_bytes=SIZE,
        static_shared_bytes=SIZE,
        registers=SMALL,
        max_threads=SMALL,
        max_dynamic_shared_bytes=SIZE,
        cooperative=FLAG,
        **ORIGIN,
    ),
    "copies": FrameSpec(_GPU_TIMES, bounded=True, sent="columns").of(
        kind=WORD,
        bytes=SIZE,
        pageable=FLAG,
        **_GPU_WORK,
        graph=GRAPH,
        correlation=CORRELATION,
        source_device=SMALL,
        source_context=_unsent(CONTEXT),
        target_device=SMALL,
        target_context=_unsent(CONTEXT),
        **ORIGIN,
        returning=Column(FLAG, sent=False),
        repeated=Column(FLAG, sent=False),
    ),
    # A graph's nodes are the launches and copies that share its launch's `correlation`.
    "graph_launches": FrameSpec(("launch_ns", "return_ns"), bounded=True, sent="columns").of(
        **_CALL, **_QUEUE, correlation=CORRELATION, **ORIGIN
    ),
    "syncs": FrameSpec(_SPAN, bounded=True, sent="columns").of(
        kind=WORD, start_ns=MOMENT, end_ns=END, **_QUEUE, event=EVENT, **ORIGIN
    ),
    # A wait on `event` refers to that event's latest record before the wait.
    "event_records": FrameSpec(_INSTANT, bounded=True, sent=None).of(
        time_ns=MOMENT, event=EVENT, **_QUEUE, **ORIGIN
    ),
    "compiles": FrameSpec(_SPAN, bounded=True, sent="columns").of(
        name=WORD,
        start_ns=MOMENT,
        end_ns=END,
        cached=FLAG,
        **ORIGIN,
        template=Column(INT, sent=False),
    ),
    "driver_calls": FrameSpec(_SPAN, bounded=True, sent="columns").of(
        kind=WORD, start_ns=MOMENT, end_ns=END, **ORIGIN
    ),
    "samples": FrameSpec(_SPAN, bounded=True, sent="columns").of(
        start_ns=MOMENT, end_ns=END, cpu_ns=DURATION, **ORIGIN
    ),
    # Where the time went from `start_ns` to `end_ns`, whose events were dropped. See account.py.
    "dropped_time": FrameSpec(bounded=False, public=False, sent=None).of(
        part=_one_of(*PARTS),
        duration_ns=DURATION,
        host_ns=DURATION,
        start_ns=MOMENT,
        end_ns=MOMENT,
        **ORIGIN,
    ),
    # How high each device's memory rose among the events that were dropped. See gpus.py.
    "dropped_peaks": FrameSpec(bounded=False, public=False, sent=None).of(
        process=PROCESS,
        device=SMALL,
        # Whether the figures are of all the processes that share the device's card.
        is_shared=FLAG,
        peak_used_bytes=SIZE,
        peak_reserved_bytes=SIZE,
        peak_unfollowed_bytes=SIZE,
    ),
    "assertions": FrameSpec(_INSTANT, bounded=False).of(
        assertion_msg=Column(TEXT, "condition"),
        filename=_as_text(FILE),
        function_name=_as_text(WORD),
        line_number=SMALL,
        caller=GENERATION,
        block_id=INTS,
        thread_id=INTS,
        failed_threads=INT,
        time_ns=MOMENT,
        kernel=WORD,
        stream=STREAM,
        trapped=FLAG,
        # The kernel's lines around the assertion, starting at `source_line`.
        source=SOURCE,
        source_line=SMALL,
        grid=INTS,
        # Failing threads in equal parts of the grid, row by row. Columns divide blockIdx.x,
        # rows divide blockIdx.y + gridDim.y * blockIdx.z.
        grid_map=INTS,
        grid_map_columns=SMALL,
        **ORIGIN,
    ),
    # The launches that may have caused a fatal fault. `certain` if there is only one.
    "faults": FrameSpec(_INSTANT, bounded=False).of(
        time_ns=MOMENT, error=WORD, **_LAUNCH, certain=FLAG, **ORIGIN
    ),
    # Forks whose child then failed to use CUDA. `older` if it was initialised before the recording.
    "failed_forks": FrameSpec(_INSTANT, bounded=False, sent=None).of(
        time_ns=MOMENT,
        error=WORD,
        failed_file=FILE,
        failed_line=SMALL,
        first_stack_id=STACK,
        older=FLAG,
        **ORIGIN,
    ),
    # What the opt-in checks caught. `related_stack_id` is the other access of a race.
    "checks": FrameSpec(_INSTANT, bounded=False).of(
        time_ns=MOMENT,
        kind=WORD,
        severity=_one_of("error", "warning", "info"),
        **_LAUNCH,
        argument=SMALL,
        parameter=WORD,
        bytes=SIZE,
        message=PROSE,
        fix=PROSE,
        cause=WORD,
        occurrences=INT,
        allocation_stack_id=STACK,
        related_stack_id=STACK,
        **ORIGIN,
        elements=SIZE,
        index=INTS,
    ),
    # `kind` is "legacy" (the default stream), "per_thread", "created", "graph" or null.
    "streams": FrameSpec(bounded=False, key=("id",)).of(
        id=STREAM, **_RESOURCE, context=CONTEXT, kind=WORD
    ),
    "contexts": FrameSpec(bounded=False, key=("id",)).of(id=CONTEXT, **_RESOURCE, primary=FLAG),
    "context_events": FrameSpec(_INSTANT, bounded=True, sent="columns").of(
        time_ns=MOMENT, kind=WORD, context=CONTEXT, peer=CONTEXT, **ORIGIN
    ),
    # `kind` is "cell", "user", "nvtx", "annotation" or "task".
    "ranges": FrameSpec(_SPAN, bounded=True, key=("id",), sent="columns", open_ended=True).of(
        name=NAME, start_ns=MOMENT, end_ns=END, kind=WORD, id=RANGE, cell_id=CELL, **ORIGIN
    ),
    "threads": FrameSpec(bounded=False, key=("process", "id")).of(
        id=INT, process=PROCESS, name=_as_text(NAME)
    ),
    "processes": FrameSpec(bounded=False, key=("id",)).of(
        id=PROCESS,
        name=Column(TEXT, "program"),
        host=Column(TEXT, "host"),
        pid=SMALL,
        clock_offset_ns=DURATION,
        clock_error_ns=DURATION,
        complete=FLAG,
        library=_unsent(WORD),
        has_operands=Column(FLAG, sent=False),
        # For each of its devices, a number that is the same in every process that has that card.
        gpus=INTS,
        # In a merged trace, where each of its devices is in `info.devices`.
        cards=Column(INTS, sent=False),
        exit_ns=_unsent(MOMENT),
    ),
    "pools": FrameSpec(bounded=False, key=("process", "name")).of(
        name=_as_text(WORD),
        library=WORD,
        memory=WORD,
        draws_on=_as_text(WORD),
        holds_arrays=FLAG,
        splits_segments=FLAG,
        process=PROCESS,
    ),
    # A tree of Python frames: a stack is its innermost frame's id. `site` is the id of the
    # innermost frame of the user's at or above this one.
    "stacks": FrameSpec(bounded=False, key=("id",), public=False, sent="columns").of(
        id=STACK._replace(pattern="rising"),
        parent=STACK,
        file=FILE,
        line=SMALL,
        function=WORD,
        site=STACK,
        # Of a library's frame, as "cupyx.jit". Null while the folders of `file` still tell it.
        package=_unsent(WORD),
        # Where the function begins, which tells two of one name apart.
        function_line=Column(SMALL, sent=False),
    ),
    "sources": FrameSpec(bounded=False, key=("file", "line"), public=False).of(
        file=FILE, line=SMALL, text=SOURCE
    ),
    # The whole of each file or cell that has such a line, as it was when the first one ran.
    "texts": FrameSpec(bounded=False, key=("file",), public=False).of(
        file=_as_text(FILE), text=SOURCE
    ),
    # What to call a file whose name means nothing to the user, such as a notebook cell's.
    "files": FrameSpec(bounded=False, key=("file",), public=False).of(
        file=_as_text(FILE), label=_as_text(NAME), cell_id=_as_text(CELL)
    ),
    # Places with one `id` are one line of a cell, in several runs. See lines.py.
    "lines": FrameSpec(bounded=False, public=False, sent=None).of(
        file=FILE, line=SMALL, id=Column(SMALL, IdKind("line", 100))
    ),
    # What cudaviz.holders() and cudaviz.ledger() said when the trace was taken, if asked.
    "holders": FrameSpec(bounded=False, as_taken=True).of(
        kind=WORD,
        path=PYTHON,
        bytes=SIZE,
        file=FILE,
        line=SMALL,
        fix=PYTHON,
        addr=ADDRESS,
        pool=WORD,
        device=SMALL,
        detail=PYTHON,
        shape=INTS,
        dtype=WORD,
        workspace=FLAG,
    ),
    "ledger": FrameSpec(bounded=False, as_taken=True).of(
        part=WORD, bytes=DIFFERENCE, device=SMALL, inferred=FLAG, detail=PROSE, fix=PYTHON
    ),
}
