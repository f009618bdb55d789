"""Which library an event belongs to, by what was recorded of it."""

import re
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from cudaviz.analysis.advice import advice_for, libraries
from cudaviz.analysis.advice.neutral import Advice
from cudaviz.analysis.once import computed_once
from cudaviz.trace.columns import Row, ints, label_codes
from cudaviz.trace.pools import Pools, pools_in_use, with_pools
from cudaviz.trace.stacks import with_packages
from cudaviz.trace.tables import Tables

# Packages that launch the user's own kernel for them.
LAUNCHERS = ("cudaviz", "cupyx.jit", "numba", "triton")
# These only pass a call on. The standard library's frames have no package.
_GO_BETWEENS = {"", "cudaviz", "numpy"}
_PASSING_ON = ("IPython", "cudaviz.capture")
# This part of the recorder works for cudaviz alone, as when it measures the GPU after a refusal.
_MEASURING = "cudaviz.capture.driver"
LIBRARY_NAMES = dict(
    cupy="CuPy", torch="PyTorch", numpy="NumPy", jax="JAX", numba="Numba", rmm="RMM"
)


def library_name(library: str) -> str:
    """As its makers write it."""
    return LIBRARY_NAMES.get(library, library)


def library_of_kernel(name: str) -> str | None:
    """Only a library's own kernels have its mark in their names."""
    marked = (each for each in libraries().values() if each.kernels)
    return next((each.library for each in marked if re.search(each.kernels or "", name)), None)


def call_of(frame: Row) -> tuple[Any, ...]:
    """The same for every line of one function, as it was called from one place."""
    return frame["parent"], frame["file"], frame["function"], frame["function_line"]


class Libraries:
    def __init__(self, tables: Tables) -> None:
        self._launches, self._pools = tables.stored("launches"), Pools(tables)
        self.stacks = with_packages(tables).stored("stacks")
        self._ids = pd.Index(ints(self.stacks, "id"))
        self._of_kernels = list(map(library_of_kernel, label_codes(self._launches, "kernel")[1]))
        processes, arrays = tables.stored("processes").to_pylist(), self._pools.arrays()
        self._declared = {row["id"]: row["library"] for row in processes if row["library"]}
        # A library may be imported and never used.
        used = pools_in_use(tables)
        pools = with_pools(tables).stored("pools").to_pylist()[::-1]
        pools.sort(key=lambda pool: (pool["name"], pool["process"]) in used)
        self._allocating = {p["process"] or 0: p["library"] for p in pools if p["name"] in arrays}

    def of_pool(self, row: Any) -> Advice:
        """For a row about memory."""
        return advice_for(self._pools.get(row["pool"], row["process"]).library)

    def of_work(self, process: int, stack_id: int | None, time_ns: int) -> Advice:
        """For a launch, a copy or a wait: by its stack, its line's kernels, or its process."""
        called = {package.partition(".")[0] for package, _ in self.calls_below_line(stack_id)}
        for advice in libraries().values():
            if called.intersection(advice.packages):
                return advice
        library = self.of_process(process)
        # Advice for the process's library does not fit a call into another, such as Warp.
        if called - _GO_BETWEENS and process not in self._declared:
            return advice_for(self._at_line(stack_id)["library"].get(0))
        if set(self._of_kernels) <= {None, library}:
            return advice_for(library)
        kernels, chosen = self._marked_launches, self._at_line(stack_id)
        if chosen.empty and process not in self._declared:
            chosen = kernels[kernels["process"] == process]
        # One process may use two libraries. Then it is the one that it used last.
        earlier = chosen["library"][chosen["launch_ns"] <= time_ns]
        return advice_for([*earlier[-1:], *chosen["library"][:1], library][0])

    def of_process(self, process: int) -> str | None:
        """The library that its file names, or that has its arrays, or that ran its kernels."""
        if library := self._declared.get(process) or self._allocating.get(process):
            return str(library)
        kernels = self._marked_launches
        return next(map(str, kernels["library"][kernels["process"] == process][:1]), None)

    def calls_below_line(self, stack_id: int | None) -> list[tuple[str, str]]:
        """The packages and functions that the user's line called, innermost first."""
        below = takewhile(
            lambda f: f["site"] not in (f["id"], None), self.frames_of(stack_id)[::-1]
        )
        return [(frame["package"] or "", frame["function"] or "") for frame in below]

    @computed_once
    def own_work(self) -> set[int]:
        """The stacks in which a line or a magic has called cudaviz, as to draw a view."""
        called: dict[int | None, str] = {}
        columns = (self.stacks[name].to_pylist() for name in ("id", "parent", "site", "package"))
        for frame, parent, site, package in zip(*columns, strict=True):
            if site not in (frame, None):
                # The recorder's frames only pass the user's own call or import on.
                passes_on = (package or "").startswith(_PASSING_ON) and package != _MEASURING
                own = "" if passes_on else package or ""
                called[frame] = called.get(parent) or own.partition(".")[0]
        return {frame for frame, package in called.items() if frame and package == "cudaviz"}

    @computed_once
    def imports(self) -> set[int]:
        """Stacks in which a line imports a library. The user's modules have their own lines."""
        found: set[int] = set()
        columns = (self.stacks[name].to_pylist() for name in ("id", "parent", "site", "function"))
        for frame, parent, site, function in zip(*columns, strict=True):
            if site != frame and (function == "_find_and_load" or parent in found):
                found.add(frame)
        return found - self.own_work

    def frames_of(self, stack_id: int | None) -> list[Row]:
        """Rows of `stacks`, outermost first."""
        frames: list[Row] = []
        while stack_id in self._frames and len(frames) < len(self._frames):
            frames.append(self._frames[stack_id])
            stack_id = frames[-1]["parent"]
        return frames[::-1]

    @computed_once
    def _frames(self) -> dict[int | None, Row]:
        return {row["id"]: row for row in self.stacks.to_pylist()}

    def users_call(self, stack_id: int | None) -> tuple[Any, ...] | None:
        """`call_of` the user's innermost frame."""
        site = self._frames.get(self._frames.get(stack_id, {}).get("site"))
        return call_of(site) if site else None

    def function_below_line(self, stack_id: int | None) -> str | None:
        """The library's public function that the user's line called, if it is written in Python."""
        calls = self.calls_below_line(stack_id)[::-1]
        called = (name for package, name in calls if not package.startswith("cudaviz"))
        return next((name for name in called if name.isidentifier() and name[0] != "_"), None)

    def _at_line(self, stack_id: int | None) -> pd.DataFrame:
        """The marked launches of the user's line in a stack."""
        kernels, sites = self._marked_launches, ints(self.stacks, "site", -1)
        site = sites[(self._ids == stack_id) & (sites >= 0)]
        chosen = kernels["stack_id"].isin(self._ids[np.isin(sites, site)])
        return kernels[chosen].reset_index(drop=True)

    @computed_once
    def _marked_launches(self) -> pd.DataFrame:
        """Those whose kernel tells its library."""
        launches = self._launches
        library = pd.Categorical([*self._of_kernels, None])[label_codes(launches, "kernel")[0]]
        columns = {name: ints(launches, name) for name in ("process", "stack_id", "launch_ns")}
        return pd.DataFrame(columns, copy=False).assign(library=library).dropna()
