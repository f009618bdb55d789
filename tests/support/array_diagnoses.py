"""The right findings for tests/gpu/array_programs.py, on a GPU and on its saved recordings."""

from typing import NamedTuple

from support.diagnoses import tagged_lines

KINDS = ("temporaries", "stale_array", "unfused", "precision_promotion", "leak")


class Waste(NamedTuple):
    kind: str
    # In the message or the fix.
    words: tuple[str, ...] = ()
    severity: str = "warning"


# The line to blame ends in `# <- cause`. Each has a corrected form.
WASTEFUL = {
    "distances": Waste(
        "temporaries", ("2 arrays of (16000, 400, 48) float32", "broadcasts", "chunks")
    ),
    "distances_in_steps": Waste("temporaries", ("(6000, 6000, 3) float64", "broadcast")),
    "distances_that_are_kept": Waste("temporaries", ("(3000, 3000, 24) float32", "broadcast")),
    "distances_over_three_lines": Waste("temporaries", ("2 arrays of (2500, 2500, 32) float32",)),
    "distances_from_a_helper": Waste("temporaries", ("(2500, 2500, 32) float32",)),
    "stages": Waste("stale_array", ("(96, 1024, 1024) float32", "`del frames`", "`del levelled`")),
    "stages_in_helpers": Waste("stale_array", ("`del recording`",)),
    "stages_under_a_limit": Waste("stale_array", ("`del frames`", "would then fit")),
    "formula": Waste("unfused", ("12 elementwise kernels", "cp.fuse")),
    "formula_in_steps": Waste("unfused", ("9 elementwise kernels", "The lines from")),
    "wide_window": Waste("precision_promotion", ("(4096,) float64", "becomes complex128")),
    "wide_number": Waste("precision_promotion", ("NumPy number", "`float()`")),
    "wide_matrix": Waste("precision_promotion", ("(64, 64) float64",)),
    "wide_indices": Waste("precision_promotion", ("(8192,) int64", "float32")),
}
# Their findings depend on how long kernels take.
OF_TIME = [name for name in WASTEFUL if name.startswith(("formula", "wide"))]
LEAKING = (
    "views_that_are_read_later",
    "states_that_are_kept",
    "build_index",
    "results_with_no_temporaries",
)
# A plain `del` of the name on the array's line would break these.
HARD_TO_DELETE = {
    "stale_in_a_list": ("Delete only that",),
    "stale_under_another_name": ("Delete it",),
    "stale_after_a_loop": ("`del weights`", "after its loop", "still names it"),
}
# None of these gets a warning of any of KINDS, nor any finding of this kind.
LOOKALIKES = {
    "rows_in_a_table": "stale_array",
    "rows_in_a_table_of_a_library": "stale_array",
    "input_of_a_graph": "stale_array",
    "shared_with_another_process": "stale_array",
    "exported": "stale_array",
    "widened_on_purpose": None,
    "used_after_the_peak": "stale_array",
    "results_of_a_function": "stale_array",
    "input_of_a_function": None,
    "one_array_updated": "temporaries",
    "double_throughout": "precision_promotion",
    "double_with_a_single_mask": "precision_promotion",
    "double_accumulator": "precision_promotion",
    "steps_between_other_work": "unfused",
    "every_step_is_kept": "unfused",
    "first_forward_pass": "leak",
    "results_that_are_used": "leak",
}


def array_findings(trace):
    found = trace.findings()
    print(found[["kind", "severity", "line", "saves_ns", "saves_bytes", "message"]].to_string())
    return found[found["kind"].isin(KINDS)]


def check_wasteful(trace, name):
    """Returns the findings of its kind."""
    expected, found = WASTEFUL[name], array_findings(trace)
    own = found[found["kind"] == expected.kind]
    assert found["kind"].iloc[0] == expected.kind and set(own["severity"]) == {expected.severity}
    assert set(found.query("severity == 'warning'")["kind"]) <= {expected.kind}
    assert set(own["line"]) <= set(tagged_lines(trace, "cause"))
    said = " ".join([*own["message"], *own["fix"]])
    assert [words for words in expected.words if words not in said] == []
    for tag in ("source", "last"):
        assert all(f"line {line}" in said for line in tagged_lines(trace, tag))
    return own


def check_mended(trace, name):
    assert WASTEFUL[name].kind not in set(array_findings(trace).query("severity != 'info'")["kind"])


def check_lookalike(trace, name):
    found = array_findings(trace)
    assert set(found["severity"]) <= {"info"} and LOOKALIKES[name] not in set(found["kind"])


def check_leaking(trace, name):
    (row,) = array_findings(trace).query("severity == 'warning'").itertuples()
    assert row.kind == "leak" and row.line in tagged_lines(trace, "cause")
    assert ("has not been used since" in row.message) == ("read_later" not in name)


def check_deletion(trace, name):
    (row,) = array_findings(trace).query("kind == 'stale_array'").itertuples()
    assert [words for words in HARD_TO_DELETE[name] if words not in row.fix] == [], row.fix


def check_sorting(trace):
    (row,) = trace.findings().query("severity != 'info'").itertuples()
    assert row.kind == "oom_pool_limit" and row.line in tagged_lines(trace, "cause")
    assert "workspace" in row.message and "made a copy of (50331648,) int32" in row.message
    assert "sort in place" in row.fix
