"""Whether a launch writes elements that its other threads read, so that the result is by chance."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

from cudaviz.debugging.addresses import (
    CHOICE,
    THREAD,
    VARYING,
    Access,
    Addresses,
    Polynomial,
    added,
    constant,
    has_thread_index,
    multiplied,
    with_values,
)
from cudaviz.debugging.checks.reports import Problem

Answer: TypeAlias = Literal["hit", "unsure"] | None

# How many threads away a stencil's neighbours lie at most.
_NEAR = 4
_OWN_INDEX: Polynomial = {("%ctaid.x", "%ntid.x"): 1, (THREAD,): 1}
_FIX = (
    "Write the result to another array, or pass a `.copy()` of the input. In a loop, swap two "
    "arrays after each step."
)


class Launch(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    # The integer arguments, by their positions.
    numbers: Mapping[int, int]
    # The bytes of an element, for the arguments of which each thread has just its own.
    own_elements: Mapping[int, int] = {}
    # What is known of the fields of arguments that are structs.
    fields: Mapping[str, int] = {}

    def values(self) -> dict[str, int]:
        sizes = zip(("%nctaid", "%ntid"), (self.grid, self.block), strict=True)
        shape = {
            f"{name}.{axis}": size
            for name, each in sizes
            for axis, size in zip("xyz", (*each, 1, 1), strict=False)
        }
        # An index that has one value is 0.
        single = {name.replace("%n", "%"): 0 for name, size in shape.items() if size == 1}
        numbers = {f"p{position}": value for position, value in self.numbers.items()}
        return {**shape, **single, **numbers, **self.fields}


def between(
    addresses: Addresses, source: int, target: int, distance: int, launch: Launch
) -> Answer:
    """For two parameters that are given one array, with `source` at `distance` bytes after."""
    if math.prod(launch.grid) * math.prod(launch.block) == 1:
        return None
    values = launch.values()

    def offsets(position: int, mode: str, shift: int = 0) -> Iterator[tuple[Polynomial, int]]:
        for each in addresses.accesses:
            if (each.position, each.mode) == (position, mode):
                size = launch.own_elements.get(position)
                offset = multiplied(_OWN_INDEX, {(): size}) if size else each.offset
                yield added(with_values(offset, values), {(): shift}), each.width

    written, answers = list(offsets(target, "write")), set()
    for read, width in offsets(source, "read", distance):
        if all(added(read, write, -1) for write, _ in written):
            answers |= {
                _meet(read, write, max(width, wide), values, launch) for write, wide in written
            }
    if not answers & {"hit", "unsure"}:
        return None
    # A block may read its own tile, wait, and then write it.
    if _has_barrier(addresses):
        return "unsure" if math.prod(launch.grid) > 1 else None
    return "hit" if "hit" in answers and not _compares_its_indices(addresses) else "unsure"


def _meet(
    read: Polynomial, write: Polynomial, width: int, values: dict[str, int], launch: Launch
) -> Answer:
    """Whether one thread's read can be another's write."""
    difference = added(read, write, -1)
    if any(name.startswith(VARYING) for key in difference for name in key):
        return "unsure"
    gap, steps = constant(difference), {key: factor for key, factor in write.items() if key}
    if gap is None:
        # Two loops over a thread's own row may differ only in their counters.
        is_of_counters = all(name.startswith(CHOICE) for key in difference for name in key)
        return "unsure" if is_of_counters else "hit"
    pace = math.gcd(*steps.values())
    if pace and width <= gap % pace <= pace - width:
        return None
    counts = {
        key: values.get(key[0].replace("%", "%n")) if len(key) == 1 and key[0][0] == "%" else None
        for key in steps
    }
    if None in counts.values():
        return "hit"
    if abs(gap) >= width + sum(
        abs(steps[key]) * ((count or 1) - 1) for key, count in counts.items()
    ):
        return None
    # As in a step of a tree, where only the threads below that number work.
    is_a_bound = pace and abs(gap) // pace in launch.numbers.values() and abs(gap) > _NEAR * pace
    return "unsure" if is_a_bound else "hit"


def stencils(addresses: Addresses) -> list[int]:
    """The parameters of which each thread writes one element and reads its neighbour's.

    Kernels that update an array in place on purpose let only some threads work, or take turns.
    """
    if any(map(addresses.picks_threads, addresses.body)) or _has_barrier(addresses):
        return []
    found = []
    for position in sorted({each.position for each in addresses.accesses if each.mode == "write"}):
        own = [each for each in addresses.accesses if each.position == position]
        writes = [each for each in own if each.mode == "write"]
        if any(_is_a_neighbours(read, writes) for read in own if read.mode == "read"):
            found.append(position)
    return found


def _is_a_neighbours(read: Access, writes: list[Access]) -> bool:
    gaps = [constant(added(read.offset, write.offset, -1)) for write in writes]
    return 0 not in gaps and any(
        gap
        and (pace := write.offset.get((THREAD,)))
        and write.pace < math.inf
        and gap % pace == 0
        and abs(gap // pace) <= _NEAR
        and not any(name.startswith(VARYING) for key in write.offset for name in key)
        for gap, write in zip(gaps, writes, strict=True)
    )


def _compares_its_indices(addresses: Addresses) -> bool:
    """As a kernel does that works on one triangle of a matrix."""
    tests = (each.operands[1:3] for each in addresses.body if each.opcode[0] == "setp")
    return any(all(has_thread_index(addresses.value(each)) for each in pair) for pair in tests)


def _has_barrier(addresses: Addresses) -> bool:
    return any(each.opcode[0] in ("bar", "barrier") for each in addresses.body)


def problem(kernel: str, written: str, read: str | None, answer: Answer = "hit") -> Problem:
    """`written` and `read` name the arguments, of which there may be only one."""
    if read is None:
        message = (
            f"`{kernel}` writes its {written}, and also reads it at the indices of other threads."
        )
    else:
        message = f"`{kernel}` writes its {written}, which is the same memory as its {read}"
        message += ", and reads that at other indices." if answer == "hit" else "."
    if answer == "hit":
        message += " The threads run in no order, so some get old values and some get new ones."
        return Problem("overlap", "warning", message, _FIX)
    message += " Its code does not show whether a thread reads what another writes."
    return Problem("overlap", "info", message, f"Nothing, if none does. Else: {_FIX}")
