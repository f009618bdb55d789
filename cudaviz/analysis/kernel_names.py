"""Short names for kernels, which say what each does and tell them apart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, zip_longest

import pyarrow.compute as pc

from cudaviz.analysis.kernel_name_parts import LONGEST, NameParts, name_parts
from cudaviz.analysis.once import once
from cudaviz.trace.tables import Tables

# A function is cut no shorter than this to make room for what sets it apart.
_SHORTEST_FUNCTION = 28
_LONGEST_WORD = 28
# Not `checks`, which spells a kernel as the user did, and would make it its own namesake.
FAILURES = ("assertions", "faults")


def short_names(kernels: Iterable[str]) -> dict[str, str]:
    """A name of at most `LONGEST` characters for each. They are distinct, whatever the order."""
    namesakes: dict[tuple[str, str, bool], dict[str, NameParts]] = defaultdict(dict)
    for kernel in kernels:
        parts = name_parts(kernel)
        namesakes[parts.function, parts.operation, parts.is_cut][kernel] = parts
    claims: dict[str, list[str]] = defaultdict(list)
    for group in namesakes.values():
        for kernel, words in _told_apart(group):
            claims[_spelled(group[kernel], words)].append(kernel)
    names = {}
    taken = set(claims)
    for name, claimants in sorted(claims.items()):
        numbered = (f"{_cut(name, LONGEST - len(f' #{n}'))} #{n}" for n in count(1))
        for kernel in sorted(claimants):
            is_its_own = len(claimants) == 1 or kernel == name
            names[kernel] = name if is_its_own else next(n for n in numbered if n not in taken)
            taken.add(names[kernel])
    return names


def _told_apart(group: dict[str, NameParts]) -> Iterator[tuple[str, list[str]]]:
    """Each kernel with the words that set it apart: the group is split until none is left."""
    pending: list[tuple[list[str], list[str]]] = [(list(group), [])]
    while pending:
        kernels, words = pending.pop()
        differing = _first_difference([group[kernel] for kernel in kernels])
        if differing is None:
            yield from ((kernel, words) for kernel in kernels)
            continue
        sides = defaultdict(list)
        for kernel, word in zip(kernels, differing, strict=True):
            sides[word].append(kernel)
        pending += [(side, [*words, word] if word else words) for word, side in sides.items()]


def _first_difference(kernels: list[NameParts]) -> tuple[str, ...] | None:
    """A word of each kernel, or none, such that they are not all the same."""
    if len(kernels) == 1:
        return None
    for lists in zip_longest(*(parts.traits for parts in kernels), fillvalue=()):
        if len(set(map(len, lists))) > 1:
            # One more word in a list shifts all that follow it, which is no difference in them.
            shared = set.intersection(*map(set, lists))
            own = tuple(next((w for w in words if w not in shared), "") for words in lists)
            if len(set(own)) > 1:
                return own
        for column in zip_longest(*lists, fillvalue=""):
            if len(set(column)) > 1:
                return column
    return None


def _spelled(parts: NameParts, words: list[str]) -> str:
    words = [_cut(word, _LONGEST_WORD) for word in filter(None, [parts.operation, *words])]
    while True:
        ending = f"…{'_'.join(words)}" if parts.is_cut else f"<{', '.join(words)}>" * bool(words)
        room = LONGEST - len(ending)
        if room >= min(len(parts.function), _SHORTEST_FUNCTION):
            break
        words.pop()
    if parts.is_cut and len(parts.function) > room:
        return (parts.function[: room + 1].rpartition("_")[0] or parts.function[:room]) + ending
    return _cut(parts.function, room) + ending


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


class KernelNames:
    """The short names of a trace's kernels. Calling it gives that of one."""

    def __init__(self, kernels: Iterable[str] = ()) -> None:
        self._names = short_names(kernels)

    def __call__(self, kernel: object) -> str:
        """A null is "unnamed". A name from elsewhere is shortened by itself."""
        if not isinstance(kernel, str) or not kernel:
            return "unnamed"
        return self._names.get(kernel) or short_names([kernel])[kernel]

    @property
    def shortened(self) -> dict[str, str]:
        """Those that are not the full name."""
        return {kernel: name for kernel, name in self._names.items() if name != kernel}

    def joined(self, kernels: Iterable[str]) -> "KernelNames":
        """With more kernels, which may change the names of those that it has."""
        added = set(kernels) - self._names.keys()
        return KernelNames([*self._names, *added]) if added else self


def kernels_in(tables: Tables, frames: Iterable[str] = ("launches", *FAILURES)) -> set[str]:
    """The full names, also of kernels that only a failure tells of."""
    return {
        kernel
        for frame in frames
        if frame in tables.filled
        for chunk in tables.stored(frame)["kernel"].chunks
        for kernel in pc.unique(chunk).to_pylist()
        if kernel
    }


def kernel_names(tables: Tables) -> KernelNames:
    """Of a trace, or of its `Analysis`."""
    return once(getattr(tables, "tables", tables), _kernel_names)


def _kernel_names(tables: Tables) -> KernelNames:
    return KernelNames(kernels_in(tables))
