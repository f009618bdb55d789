"""The right findings for the programs of tests/gpu, on a GPU and on their saved recordings."""

from typing import NamedTuple

MiB = 2**20
GiB = 2**30


class Diagnosis(NamedTuple):
    kind: str
    # The line to blame ends in `# <- tag`.
    tag: str
    # None where it depends on the card.
    bytes: int | None = None
    occurrences: int = 1
    words: tuple[str, ...] = ()
    # Other lines that the message must name.
    named_tags: tuple[str, ...] = ()


# These fill the card, so nothing else may run on it meanwhile.
WHOLE_CARD = {
    "another_allocator": Diagnosis("oom_outside_pool", "seen", named_tags=("alloc",)),
    "another_pool_has_it_cached": Diagnosis("oom_outside_pool", "seen", named_tags=("alloc",)),
    "another_process": Diagnosis("oom_other_process", "seen"),
    "full_card": Diagnosis("oom_full", "seen", 4 * GiB, named_tags=("alloc",)),
    "full_card_without_a_pool": Diagnosis("oom_full", "seen", 4 * GiB),
    "fragmented_card": Diagnosis("oom_fragmentation", "seen", named_tags=("alloc", "pin")),
    "larger_than_the_card_with_an_async_pool": Diagnosis("oom_too_large", "seen", 2**40),
}
DIAGNOSES = {
    "small_array_pins_block": Diagnosis("split_segment", "pin", 536_870_400, 1, (), ("alloc",)),
    "results_pin_their_scratch": Diagnosis("split_segment", "pin", 128 * MiB * 3 - 1536, 3),
    "fragmentation": Diagnosis(
        "oom_fragmentation", "seen", 768 * MiB, 1, ("640 MiB", "1 GiB"), ("alloc", "pin")
    ),
    "every_other_block_freed": Diagnosis("oom_fragmentation", "seen", 128 * MiB, 1, ("32 MiB",)),
    "broadcast_temporary": Diagnosis("oom_too_large", "seen", 4 * GiB, 1, ("4 times",)),
    "larger_than_the_card": Diagnosis("oom_too_large", "seen", 2**40),
    "pool_limit": Diagnosis("oom_pool_limit", "seen", 100 * MiB, 3, ("256 MiB",), ("alloc",)),
    "limit_of_an_own_pool": Diagnosis("oom_pool_limit", "seen", 100 * MiB, 1, ("128 MiB",)),
    "limit_of_an_async_pool": Diagnosis("oom_pool_limit", "seen", 100 * MiB, 1, ("256 MiB",)),
    "history_of_results": Diagnosis("leak", "cause", 96 * MiB, 6),
    "history_of_views": Diagnosis("leak", "cause", 96 * MiB, 6),
    "history_on_a_thread": Diagnosis("leak", "cause", 96 * MiB, 6),
    "history_of_errors": Diagnosis("leak", "cause", 80 * MiB, 5),
    "history_of_spectra": Diagnosis("leak", "cause", 64 * MiB, 4),
    "checkpoints": Diagnosis("leak", "cause", 64 * MiB, 4),
    "results_of_many_sizes": Diagnosis("leak", "cause", 84 * MiB, 6),
    "growing_by_concatenation": Diagnosis("leak", "cause", 48 * MiB),
    "a_stream_for_each_batch": Diagnosis("stream_cache", "cause", 320 * MiB, 5),
}
HEALTHY = (
    "pinned_pool",
    "context_overhead",
    "cached_blocks",
    "cublas_workspace",
    "fft_plan_cache",
    "small_array_first",
    "cache_emptied_on_retry",
    "history_of_copies",
    "bounded_history",
    "building_a_model",
    "training",
    "sizes_that_double",
    "one_stream_for_all_batches",
    "streams_side_by_side",
)


# Those of slow_programs.py: the kind that comes first, a word of its fix, and words that must not
# be in it. The line ends in `# <- cause`.
SLOW = {
    "preprocessing": ("host_bound", "whole arrays", ()),
    "loader": ("host_bound", "num_workers", ()),
    "slow_producer": ("host_bound", "several threads", ()),
    "input_made_in_python": ("host_bound", "whole arrays", ("every round",)),
    "pool_emptied": ("pool_churn", "Delete this call", ()),
    "torch_cache_emptied": ("pool_churn", "Delete this call", ()),
    "pool_off": ("pool_churn", "set_allocator", ()),
    "pool_outgrown": ("pool_churn", "largest size", ()),
    "a_compile_for_each_shape": ("compile_time", "few shapes", ()),
    "jax_compiles_for_each_shape": ("compile_time", "few shapes", ()),
    "scalar_maths": ("scalar_work", "`math`", ("fuse", "graph")),
    "scalar_in_a_loop_of_arrays": ("scalar_work", "`math`", ("fuse", "graph")),
    "element_by_element": ("scalar_work", "whole arrays", ("fuse", "graph")),
    "numba_on_host_arrays": ("round_trip", "device arrays", ("cp.",)),
    "numba_small_kernels": ("launch_bound", "external_stream", ("Fuse",)),
    "state_kept_on_the_host": ("round_trip", "Keep it on the GPU", ()),
    "one_step_in_numpy": ("round_trip", "If that is the same data", ()),
    "solver": ("launch_bound", "cp.fuse", ("graph",)),
    "loop_inside_a_library": ("launch_bound", "`cg`", ("fuse", "graph")),
    "many_small_transforms": ("launch_bound", "one batch", ("fuse", "graph")),
    "masked_assignment": ("hidden_sync", "cp.where(mask, value, x)", ("fuse", "graph")),
    "filter_uploaded_in_each_step": ("repeated_upload", "Upload it once", ()),
    "complex_transforms_of_an_image": ("real_fft", "`irfft2`", ()),
    "checkpoints_as_text": ("host_bound", "`np.save`", ("on the GPU",)),
    "two_tests_in_a_row": ("hidden_sync", "later waits", ()),
    "gathers_in_an_inner_loop": ("launch_bound", "32 times in each round", ("fuse", "graph")),
    "table_filled_in_python": ("host_bound", "whole arrays", ("every round",)),
}
# Their corrected forms still have that kind, at another line.
STILL_SLOW = ("preprocessing", "solver")
# Each is like a slow program, and must not get its kind.
LOOKALIKES = {
    "streaming_frames": "round_trip",
    "scalars_kept_on_the_gpu": "scalar_work",
    "loading_only": "host_bound",
    "a_thread_that_sleeps_beside": "host_bound",
    "plotting": "host_bound",
    "a_reference_on_the_host": "host_bound",
    "batches_in_one_buffer": "repeated_upload",
    "a_real_field_that_becomes_complex": "real_fft",
}


def check_slow(trace, name):
    kind, advised, unadvised = SLOW[name]
    found, account = trace.findings(), trace.time_account()
    print(name, found[["kind", "severity", "line", "saves_ns"]].to_string(), sep="\n")
    first = found.iloc[0]
    assert (first.kind, first.severity) == (kind, "warning")
    assert first.line in tagged_lines(trace, "cause")
    assert advised in first.fix and not [word for word in unadvised if word in first.fix]
    assert (found.query("actionable")["line"] == first.line).sum() == 1
    assert not set(found.query("severity != 'info'")["line"]) & set(tagged_lines(trace, "innocent"))
    duration_ns = trace.summary()["duration_ns"]
    assert 0 < first.saves_ns < duration_ns == account["duration_ns"].sum()
    assert account.query("part == 'unknown'")["duration_ns"].sum() < 0.05 * duration_ns


def check_corrected(trace, name):
    kind = SLOW[name][0] if name in SLOW else LOOKALIKES[name]
    lines = trace.findings().query(f"kind == '{kind}' and severity != 'info'")["line"]
    if name in STILL_SLOW:
        lines = set(lines) & set(tagged_lines(trace, "cause"))
    assert not len(lines), trace.findings().to_string()


def memory_findings(trace):
    found = trace.findings()
    found = found[found["kind"].astype(str).str.match("leak|oom_|split_segment|stream_cache")]
    print(found.drop(columns=["file", "start_ns", "end_ns"]).to_string())
    return found


def memory_warnings(trace):
    found = memory_findings(trace)
    return list(found[found["severity"] != "info"].itertuples())


def tagged_lines(trace, tag):
    sources = trace._tables["sources"]
    return list(sources["line"][sources["text"].str.rstrip().str.endswith(f"# <- {tag}")])


def check_diagnosis(trace, expected):
    """The diagnosis is there, and nothing else is worse than info."""
    (row,) = memory_warnings(trace)
    assert row.kind == expected.kind
    assert row.line in tagged_lines(trace, expected.tag)
    assert expected.bytes in (None, row.bytes)
    assert row.occurrences == expected.occurrences
    assert [words for words in expected.words if words not in row.message] == []
    for tag in expected.named_tags:
        assert any(f"line {line}" in row.message for line in tagged_lines(trace, tag)), tag
