"""What a kernel does through each pointer, read from its PTX.

`const` cannot tell: many kernels declare their inputs as plain `float*`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from cudaviz.debugging.addresses import Mode
from cudaviz.debugging.ptx import Instruction, functions, names_in

_THREAD_REGISTERS = {"%tid", "%ctaid", "%laneid", "%warpid", "%clusterid"}
_CARRY_POINTERS = {"mov", "cvta", "cvt", "add", "sub", "mad", "selp", "and", "or", "min", "max"}


class Use(NamedTuple):
    """How one parameter is used as a pointer."""

    # None if the kernel's own body never follows it.
    mode: Mode | None = None
    # Stored or passed to a function that was not inlined, so there may be more to it.
    escapes: bool = False
    # Positions of the scalar parameters that shift every access, as in `data[start + i]`.
    offsets: frozenset[int] = frozenset()


class _Step(NamedTuple):
    operation: str
    targets: list[str]
    # The registers of each source operand.
    sources: list[list[str]]


_Facts: TypeAlias = defaultdict[str, set[int]]


def entries(ptx: str) -> dict[str, tuple[list[str], list[Instruction]]]:
    """Each kernel's parameter names and body, by its symbol."""
    found = functions(ptx).items()
    return {name: (each.parameters, each.instructions) for name, each in found if each.is_kernel}


def uses(parameters: list[str], body: list[Instruction]) -> list[Use]:
    """The use of each parameter of one of `entries`."""
    flow = _Flow(parameters, body)
    modes: defaultdict[int, set[Mode]] = defaultdict(set)
    shifts: defaultdict[int, list[set[int]]] = defaultdict(list)
    for mode, register in flow.accesses:
        for position in flow.pointers[register]:
            modes[position].add(mode)
            shifts[position].append(flow.offsets[register] - {position})
    escaped = set().union(*(flow.pointers[register] for register in flow.stored))
    strongest_first: tuple[Mode, ...] = ("write", "atomic", "read")
    return [
        Use(
            next((mode for mode in strongest_first if mode in modes[position]), None),
            position in escaped,
            frozenset(set.intersection(*shifts[position] or [set()])),
        )
        for position in range(len(parameters))
    ]


class _Flow:
    """Which parameters can reach each register, whatever the order of the instructions."""

    def __init__(self, parameters: list[str], body: list[Instruction]) -> None:
        self.accesses: list[tuple[Mode, str]] = []
        self.stored: list[str] = []
        self.pointers: _Facts = defaultdict(set)
        self.offsets: _Facts = defaultdict(set)
        self._varying: _Facts = defaultdict(set, {name: {0} for name in _THREAD_REGISTERS})
        self._positions = {name: position for position, name in enumerate(parameters)}
        self._steps: list[_Step] = []
        for instruction in body:
            self._read(instruction.opcode, instruction.operands)
        self._spread(self._varying, lambda step: step.sources)
        self._spread(self.pointers, _pointer_sources)
        self._spread(self.offsets, self._offset_sources)

    def _read(self, opcode: tuple[str, ...], operands: tuple[str, ...]) -> None:
        addresses = [each[1:-1].partition("+") for each in operands if each.startswith("[")]
        targets = [] if operands and operands[0].startswith("[") else names_in(*operands[:1])
        if not addresses:
            self._steps.append(_Step(opcode[0], targets, [*map(names_in, operands[1:])]))
        elif (position := self._positions.get(addresses[0][0].strip())) is not None:
            # A CArray's pointer is its first member.
            if not addresses[0][2].strip("0 "):
                for target in targets[:1]:
                    self.offsets[target].add(position)
                    if opcode[-1].endswith("64"):
                        self.pointers[target].add(position)
        else:
            self.accesses += _accesses(opcode, [register.strip() for register, *_ in addresses])
            if opcode[0] == "st":
                self.stored += names_in(*operands[1:])
            for target in targets:
                self._varying[target].add(0)

    def _spread(self, facts: _Facts, sources: Callable[[_Step], list[list[str]]]) -> None:
        readers: dict[str, list[str]] = defaultdict(list)
        for step in self._steps:
            for operand in sources(step):
                for register in operand:
                    readers[register] += step.targets
        changed = [register for register, known in facts.items() if known]
        while changed:
            register = changed.pop()
            for target in readers[register]:
                if not facts[register] <= facts[target]:
                    facts[target] |= facts[register]
                    changed.append(target)

    def _offset_sources(self, step: _Step) -> list[list[str]]:
        if step.operation == "setp":
            return []
        if step.operation in ("div", "rem"):
            return step.sources[:1]
        if step.operation in ("mul", "mad"):
            # `row * width` scales an index and shifts nothing.
            factors = step.sources[:2]
            varying = [names for names in factors if any(self._varying[name] for name in names)]
            return (varying or factors) + step.sources[2:]
        return step.sources


def _pointer_sources(step: _Step) -> list[list[str]]:
    if step.operation not in _CARRY_POINTERS:
        return []
    if step.operation == "mad":
        return step.sources[2:]
    return step.sources[:1] if step.operation == "sub" else step.sources


def _accesses(parts: tuple[str, ...], registers: list[str]) -> Iterator[tuple[Mode, str]]:
    if parts[0] in ("atom", "red") or parts[:2] == ("cp", "reduce"):
        first: Mode = "atomic"
    else:
        first = "write" if parts[0] in ("st", "cp") or "store" in parts else "read"
    if not any(part.startswith("prefetch") for part in parts):
        yield first, registers[0]
        yield from (("read", register) for register in registers[1:])
