"""From an instruction of the user's kernel to the line of their own text."""

import re
from typing import TypeAlias

from cudaviz.capture import _native
from cudaviz.debugging.assertions import prelude
from cudaviz.debugging.kernels.cubin import Cubin
from cudaviz.debugging.kernels.recipes import Recipe, image_of

# Which text, and the line in it.
Line: TypeAlias = tuple[str, int]

# A reduction's expressions are pasted into these lines of CuPy's.
_PASTED = {
    "map_expr": r"static_cast<_type_reduce>\(|= _raw_\w+\[_in_ind|in0 = \*\(|\.Load\(",
    "reduce_expr": r"REDUCE\(|\.Reduce\(",
    "post_map_expr": r"POST_MAP\(",
}
_ELF = b"\x7fELF"
_LONGEST_LINE, _INSTRUCTION_BYTES = 500, 16


class LineMap:
    """A twin of a module with line information, which changes no instruction."""

    def __init__(self, recipe: Recipe, twin: Cubin, plain: Cubin) -> None:
        self._twin, self._plain = twin, plain
        self._texts = {
            part: [" ".join(text.split())] if part in _PASTED else text.split("\n")
            for part, text in recipe.texts.items()
        }
        self._lines = own_lines(recipe.source, recipe.texts)

    def fits(self, symbol: str) -> bool:
        return self._twin.code(symbol) == self._plain.code(symbol)

    def line_at(self, symbol: str, offset: int) -> Line | None:
        return next(filter(None, map(self._own, self._twin.lines_at(symbol, offset))), None)

    def line_before(self, symbol: str, offset: int) -> Line | None:
        """The user's nearest other line among the instructions before one."""
        own = self.line_at(symbol, offset)
        earlier = (self.line_at(symbol, at) for at in range(offset, -1, -_INSTRUCTION_BYTES))
        return next((line for line in earlier if line not in (own, None)), own)

    def listing(self, symbol: str) -> dict[Line, str]:
        """The user's texts, without the other kernels of a module above and below this one."""
        used = list(filter(None, map(self._own, self._twin.all_lines(symbol))))
        lines = {}
        for part, text in self._texts.items():
            numbers = [number for each, number in used if each == part]
            if part not in ("code", "preamble"):
                numbers = [1, len(text)]
            for number in range(min(numbers, default=1), max(numbers, default=0) + 1):
                lines[part, number] = text[number - 1].rstrip()[:_LONGEST_LINE]
        return lines

    def _own(self, place: tuple[str, int]) -> Line | None:
        # CuPy names its source by a hash, or not at all. Headers end otherwise.
        file, number = place
        return self._lines.get(number) if file.endswith((".cu", "default_program")) else None


def line_map(recipe: Recipe, checksum: int) -> LineMap | None:
    """None unless the module that ran has this checksum."""
    # Whether its assertions report depends on when it was first compiled.
    for source in filter(
        None, (prelude.instrumented(recipe.source, recipe.options), recipe.source)
    ):
        image = image_of(recipe, source)
        # CuPy takes the last byte of NVRTC's cubin for the end of a string, and drops it.
        if image.startswith(_ELF) and checksum in map(
            _native.cubin_checksum, (image + b"\0", image)
        ):
            twin = image_of(recipe, source, "--generate-line-info")
            return LineMap(recipe, Cubin(twin), Cubin(image))
    return None


def own_lines(source: str, texts: dict[str, str]) -> dict[int, Line]:
    """The lines of a compiled source that hold the user's texts."""
    lines: dict[int, Line] = {}
    for part, text in texts.items():
        count = text.count("\n") + 1
        if part in _PASTED:
            numbered = enumerate(source.split("\n"), 1)
            lines |= {
                number: (part, 1) for number, line in numbered if re.search(_PASTED[part], line)
            }
        elif part == "code":
            # CuPy may have put headers before it, and changed names in it.
            first = source.rstrip("\n").count("\n") - text.rstrip("\n").count("\n")
            lines |= {first + number: (part, number) for number in range(1, count + 1)}
        elif text.strip() and (start := source.rfind(text)) >= 0:
            first = source.count("\n", 0, start)
            lines |= {first + number: (part, number) for number in range(1, count + 1)}
    return lines
