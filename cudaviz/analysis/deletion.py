"""The words for deleting a stale array. Source text is read here, and decides no finding."""

import ast
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.memory.peak import Moment
from cudaviz.analysis.time.lookups import for_each_value
from cudaviz.trace.columns import Ints, Row, ints
from cudaviz.trace.stacks import place, source_lines


@dataclass(frozen=True)
class Deletion:
    analysis: Analysis
    moment: Moment
    blocks: Ints
    # The frames, in one function, of the lines that made the blocks and last used them.
    made: Row | None
    last: Row

    def name(self, block: Any) -> str | None:
        """What holds the blocks and nothing else, if the holders or their own line tell it."""
        holders = self.analysis["holders"].query("kind == 'variable'")
        paths = holders["path"][holders["addr"] == block.addr]
        if len(self.blocks) == len(paths) == 1 and pd.isna(block.freed_row):
            return str(paths.iloc[0])
        if self.made is None or self.made_more(self.made):
            return None
        names, text = _assigned(self._text(self.made)), self._text(self.last)
        # A name that the last line does not have, or binds anew, may hold another array by then.
        is_same = all(_mentions(text, name) and name not in _assigned(text) for name in names)
        return ", ".join(names) if is_same and len(names) in (1, len(self.blocks)) else None

    def place(self) -> str:
        """Where a `del` breaks neither a statement nor the next round of a loop."""
        last = place(self.analysis, self.last["file"], self.last["line"])
        uses, runs = self.analysis.uses.of(self.blocks[-1]), self.analysis.line_runs
        last_stack = self.analysis.uses.last_stack[self.blocks[-1]]
        uses = uses.filter(ints(uses, "stack_id", -1) == last_stack)
        if len(set(runs.run[runs.rows_before(ints(uses, "time_ns")) - 1])) > 1:
            return f"after the loop that runs {last}"
        if (text := self._text(self.last)) and _statement(text) is None:
            last = f"the statement at {last}"
        # A loop that allocates nothing shows only by using the array in one way again.
        is_repeated = pd.Index(ints(uses, "argument", -1)).has_duplicates
        is_repeated &= not self.analysis.libraries.calls_below_line(int(last_stack))
        return f"after {last}" + ", or after its loop if it is in one" * is_repeated

    def caution(self, names: str | None) -> str:
        """Python can read an array's attributes, or pass it on, without the GPU."""
        for line in sorted(self._later_lines()) if names else ():
            text = self._text(self.last | dict(line=line))
            if any(_mentions(text, name) for name in str(names).split(", ")):
                return (
                    f"Line {line} still names it, so first keep what that needs, such as its shape."
                )
        return "If later code needs its shape, keep that first."

    def _later_lines(self) -> set[int]:
        stacks = self.analysis["stacks"]
        own = stacks[
            (stacks["file"] == self.last["file"]) & (stacks["function"] == self.last["function"])
        ]
        return set(own["line"][own["line"] > self.last["line"]])

    def made_more(self, made: Row) -> bool:
        """Whether that line made other blocks that are live, as of a list or an object."""
        others = np.setdiff1d(np.flatnonzero(self.moment.live), self.blocks)
        others = others[self.analysis.blocks.values("workspace")[others] == 0]
        stacks = self.analysis.blocks.values("stack_id")[others]
        return bool(
            for_each_value(stacks, lambda at: made in self.analysis.libraries.frames_of(at)).any()
        )

    def _text(self, frame: Row) -> str:
        return (source_lines(self.analysis).get((frame["file"], frame["line"])) or "").strip()


def _statement(text: str) -> ast.stmt | None:
    """None for a line that is only a part of one."""
    try:
        body = ast.parse(text).body
    except (SyntaxError, ValueError):
        return None
    return body[0] if body and not text.partition("#")[0].rstrip().endswith(",") else None


def _assigned(text: str) -> list[str]:
    match _statement(text):
        case ast.Assign(targets=[ast.Tuple(elts=targets)]) | ast.Assign(targets=[_] as targets):
            plain = all(isinstance(target, ast.Name | ast.Attribute) for target in targets)
            return list(map(ast.unparse, targets)) if plain else []
    return []


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(name)}\b", text.partition("#")[0]))
