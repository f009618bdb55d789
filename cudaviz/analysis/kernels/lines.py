"""The lines inside the user's kernels: what share each took, and why it stalled."""

import re
import shlex
from typing import Any

import pandas as pd

from cudaviz.trace.info import KERNEL_LINES, TraceInfo
from cudaviz.trace.tables import Tables

_MEMORY, _ARITHMETIC = "waiting for memory", "waiting for the arithmetic units"
_THREADS, _COMPUTING = "waiting for other threads", "computing"
# By the hardware's names for them. A warp that waits for its turn, or for the result of the
# instruction before, is computing as quickly as the card does.
_STALLS = {
    **dict.fromkeys(("long_scoreboard", "lg_throttle", "tex_throttle", "drain"), _MEMORY),
    **dict.fromkeys(("membar", "imc_miss"), _MEMORY),
    **dict.fromkeys(("selected", "not_selected", "wait", "dispatch_stall"), _COMPUTING),
    **dict.fromkeys(("math_pipe_throttle", "gmma"), _ARITHMETIC),
    **dict.fromkeys(
        ("short_scoreboard", "mio_throttle"), "waiting for shared memory or a special unit"
    ),
    **dict.fromkeys(("barrier", "warpgroup_arrive"), _THREADS),
    "branch_resolving": "branching",
    "no_instructions": "waiting for instructions",
    "sleeping": "sleeping",
}
_FUNCTION, _LINE = ["process", "function"], ["listing", "part", "line_number"]
_TYPES = dict(
    kernel="category",
    line_number="Int64",
    source="string",
    share="Float64",
    stall="string",
    part="string",
    samples="Int64",
    gpu_ns="Int64",
    listing="Int64",
)


def listings(tables: Tables) -> pd.DataFrame:
    """The user's text of each sampled kernel, line by line."""
    return _listings(tables, _listing_of_functions(tables))


def _listings(tables: Tables, functions: pd.DataFrame) -> pd.DataFrame:
    lines = _lines(tables).merge(functions, on=_FUNCTION)
    lines = lines.drop_duplicates(_LINE).sort_values("listing", kind="stable", ignore_index=True)
    columns = ["listing", "kernel", "part", "line_number", "source"]
    return lines[columns].astype({name: _TYPES[name] for name in columns})


def by_kernel_line(tables: Tables) -> pd.DataFrame:
    functions = _listing_of_functions(tables)
    samples = tables["kernel_samples"].astype(dict(part="string")).merge(functions, on=_FUNCTION)
    samples = samples[samples["samples"].fillna(0) > 0]
    if samples.empty:
        return pd.DataFrame(columns=list(_TYPES)).astype(_TYPES)
    samples["stall"] = (
        samples["stall"].astype(object).map(lambda name: _STALLS.get(name, "stalled"))
    )
    by_stall = samples.groupby([*_LINE, "stall"], dropna=False, as_index=False).agg(
        samples=("samples", "sum"), kernel=("kernel", "first")
    )
    by_stall = by_stall.sort_values("samples", ascending=False, kind="stable")
    lines = by_stall.groupby(_LINE, dropna=False, as_index=False).agg(
        samples=("samples", "sum"), kernel=("kernel", "first"), stall=("stall", "first")
    )
    lines["share"] = lines["samples"] / lines.groupby("listing")["samples"].transform("sum")
    # A graph's launches tell only their kernel's name.
    of_the_name = lines["samples"] / lines.groupby("kernel")["samples"].transform("sum")
    lines["gpu_ns"] = (of_the_name * lines["kernel"].map(_times(tables)).astype(float)).round()
    lines = lines.merge(_listings(tables, functions)[[*_LINE, "source"]], "left", _LINE)
    lines["source"] = lines["source"].str.strip()
    lines = lines.sort_values(["gpu_ns", "samples"], ascending=False, ignore_index=True)
    return lines[list(_TYPES)].astype(_TYPES)


def costliest_line(tables: Tables, lines: pd.DataFrame, process: int, function: int) -> Any:
    """The row of `by_kernel_line` for a function's costliest line of the user's, or None."""
    functions = _listing_of_functions(tables)
    own = functions["listing"][
        (functions["process"] == process) & (functions["function"] == function)
    ]
    chosen = lines[lines["listing"].isin(own) & lines["line_number"].notna()]
    return None if chosen.empty else chosen.iloc[0]


def _times(tables: Tables) -> "pd.Series[int]":
    launches = tables["launches"]
    durations = (launches["end_ns"] - launches["start_ns"]).fillna(0)
    return durations.groupby(launches["kernel"].astype(object)).sum()


def _lines(tables: Tables) -> pd.DataFrame:
    return tables["kernel_sources"].astype(dict(part="string"))


def _listing_of_functions(tables: Tables) -> pd.DataFrame:
    """One text is compiled for each process, device and dtype, and is one listing all the same."""
    texts = {
        key: rows[["part", "line_number", "source"]].to_csv(index=False)
        for key, rows in _lines(tables).groupby(_FUNCTION)
    }
    sampled = tables["kernel_samples"][_FUNCTION].dropna().drop_duplicates()
    functions = tables["functions"].rename(columns=dict(id="function"))[[*_FUNCTION, "kernel"]]
    functions = functions.astype(dict(kernel=object)).merge(sampled, on=_FUNCTION)
    numbers: dict[object, int] = {}
    keys = ((kernel, texts.get((*at,))) for *at, kernel in functions.itertuples(index=False))
    return functions.assign(
        listing=pd.array([numbers.setdefault(key, len(numbers)) for key in keys], "Int64")
    )


def with_ncu_command(info: TraceInfo, tables: Tables) -> TraceInfo:
    """Where lines could not be sampled, `info` also says how to profile the costliest kernel."""
    if KERNEL_LINES not in info.lacks:
        return info
    times = _times(tables)
    note = info.lacks[KERNEL_LINES]
    if len(times):
        note += (
            " Or profile the costliest kernel with `sudo "
            f"{ncu_command(str(times.idxmax()), info)}`."
        )
    # As a note, it is in the summary too. The same sentence is shown only once.
    return info.replace(lacks=info.lacks | {KERNEL_LINES: note}, notes=(*info.notes, note))


def ncu_command(kernel: str, info: TraceInfo) -> str:
    """Nsight Compute knows a kernel by its bare name, without namespaces or templates."""
    head = re.split(r"[<(\[]", kernel.replace("(anonymous namespace)", ""))[0]
    name = re.split(r"[ :]", head.strip())[-1]
    is_script = re.fullmatch(r"(?!__main__).+\.py", info.title or "")
    script = info.title if is_script else "your_script.py"
    return shlex.join(["ncu", "--set", "full", "-k", name, "-c", "1", "python", f"./{script}"])
