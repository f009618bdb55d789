"""What recordings of tests/gpu/library_programs.py must say, on a GPU and as fixtures."""

MiB = 2**20
TRAINING = (
    "resnet_training",
    "transformer_training",
    "checkpointed_training",
    "unrolled_network",
    "training_after_a_search",
)
HEALTHY = (*TRAINING, "inference", "one_pass_of_each_model")
LEAKING = ("graphs_kept", "loss_added_up", "outputs_kept_in_training")
OF_MEMORY = {
    "leak",
    "stale_array",
    "temporaries",
    "split_segment",
    "stream_cache",
    "precision_promotion",
}


def tag_of(trace, file, line):
    sources = trace._tables["sources"]
    text = sources[(sources.file == file) & (sources.line == line)].text
    return "".join(text).partition("# <- ")[2]


def at_the_end(trace):
    return trace.live_blocks(trace.info.end_ns)


def warnings_of(trace):
    findings = trace.findings()
    print(*(f"{f.severity} {f.kind}: {f.message} {f.fix}" for f in findings.itertuples()), sep="\n")
    return findings[findings.severity != "info"]


def check_healthy(trace):
    # Those of time depend on who else uses the card.
    assert not set(warnings_of(trace).kind) & {*OF_MEMORY, "shared_stream", "pool_churn"}
    assert "does not follow" not in (trace.summary()["lacks"] or "")
    assert trace.launches.line.notna().all()
    assert set(trace.launches.file) == {trace.launches.file[0]}
    assert trace.launches.file[0].endswith("library_programs.py")


def check_backward(trace):
    launches = trace.launches
    of_autograd = launches[launches.thread != launches.thread[0]]
    assert len(of_autograd) > 20
    places = of_autograd[["file", "line"]].drop_duplicates().itertuples(index=False)
    assert {tag_of(trace, *place) for place in places} == {"backward"}


def check_leaking(trace, fix=".item()"):
    (leak,) = warnings_of(trace).query("kind == 'leak'").itertuples()
    assert tag_of(trace, leak.file, leak.line) == "alloc"
    assert leak.bytes > 40 * MiB and fix in leak.fix


def check_mixed(trace):
    live = at_the_end(trace)
    live = live[live.bytes >= 64 * MiB]
    found = {row.pool: (tag_of(trace, row.file, row.line), row.bytes) for row in live.itertuples()}
    assert len(live) == 2
    assert found == {"cupy": ("cupy", 256 * MiB), "torch": ("torch", 256 * MiB)}
    summary = trace.summary()
    assert 512 * MiB <= summary["peak_used_bytes"] <= summary["peak_reserved_bytes"] < 520 * MiB
    assert summary["peak_unfollowed_bytes"] < 16 * MiB


def check_jax(trace):
    summary = trace.summary()
    assert 640 * MiB <= summary["final_used_bytes"] < 641 * MiB
    assert summary["final_used_bytes"] < summary["peak_reserved_bytes"]
    assert summary["peak_unfollowed_bytes"] < 256 * MiB
    blocks = trace.allocator.query("pool == 'jax' and action == 'alloc'")
    assert len(blocks) and blocks.inferred.all() and blocks.line.isna().all()
    assert "counters" in summary["lacks"]
    assert "multiply" in set(trace.compiles.name) and trace.compiles.line.notna().all()
