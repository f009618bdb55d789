"""The steps by which a kernel moves through an array, from its PTX and a launch's numbers.

`a[i + j * m]` moves by one element and by `m`. Those steps tell which layout it was written for.
The polynomials of `Addresses` cannot give them: there nested loops share one variable, and a step
such as `n / 2 + 1` is no number.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from cudaviz.debugging.addresses import Addresses
from cudaviz.debugging.ptx import ADDRESS, INTEGER_TYPE, Instruction

_OF_THE_BLOCK = ("%ctaid", "%nctaid", "%ntid")
_COPIES = ("mov", "cvt", "cvta")
_ARITHMETIC: dict[str, Callable[..., int]] = dict.fromkeys(_COPIES, int) | {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "neg": operator.neg,
    "shl": lambda a, b: a << min(abs(b), 64),
    "shr": lambda a, b: a >> abs(b),
    "div": lambda a, b: a // (b or 1),
    "and": operator.and_,
    "min": min,
    "max": max,
}
# A loop that doubles its step would have no end of them.
_LONGEST_STEP = 2**40
_MOST_VISITS = 100_000
# The compiler divides by a constant by multiplying with its scaled reciprocal.
_LEAST_RECIPROCAL = 2**24


class _Instruction(NamedTuple):
    operation: str
    target: str
    sources: tuple[str, ...]


class _Code(NamedTuple):
    instructions: list[_Instruction]
    # By their target. A register with several is a loop's counter, or a choice.
    definitions: dict[str, list[_Instruction]]
    # The register and the fixed offset of each load or store.
    accesses: set[tuple[str, int]]


@dataclass(frozen=True, eq=False)
class Indexing:
    """One of `pointers.entries`. Its code is read only once a launch has an array that needs it."""

    parameters: list[str]
    body: list[Instruction] = field(repr=False)

    def steps(self, position: int, numbers: tuple[int | None, ...]) -> frozenset[int] | None:
        """In bytes, for one pointer, given each integer argument. None if one cannot be known."""
        return _steps(self, position, numbers)

    @cached_property
    def addresses(self) -> Addresses:
        return Addresses(self.parameters, self.body)

    @cached_property
    def divides(self) -> bool:
        """Whether it may take an index apart into a row and a column."""
        return any(map(_divides, self.body))

    @cached_property
    def code(self) -> _Code:
        code = _Code([], defaultdict(list), set())
        for opcode, operands, *_ in filter(operator.attrgetter("operands"), self.body):
            operation, (target, *sources) = opcode[0], operands
            addresses = ADDRESS.findall(" ".join(operands))
            if addresses and addresses[0][0] in self.parameters and not addresses[0][1]:
                operation, sources = "mov", [addresses[0][0]]
            elif addresses:
                code.accesses.update((name, int(offset or 0)) for name, offset in addresses)
                continue
            elif not INTEGER_TYPE.fullmatch(opcode[-1]) or "hi" in opcode:
                operation = "other"
            instruction = _Instruction(operation, target, tuple(sources))
            code.instructions.append(instruction)
            code.definitions[target].append(instruction)
        return code


def _divides(instruction: Instruction) -> bool:
    opcode, last = instruction.opcode, "".join(instruction.operands[-1:]).lstrip("-")
    if not INTEGER_TYPE.fullmatch(opcode[-1]):
        return False
    by_a_constant = opcode[0] == "mul" and last.isdigit() and int(last) >= _LEAST_RECIPROCAL
    return by_a_constant or opcode[0] in ("div", "rem")


@lru_cache(maxsize=256)
def _steps(
    indexing: Indexing, position: int, numbers: tuple[int | None, ...]
) -> frozenset[int] | None:
    launch, pointer = _Launch(indexing, numbers), indexing.parameters[position]
    registers = launch.made_from(pointer)
    accesses = [access for access in indexing.code.accesses if access[0] in registers]
    steps = {offset for _, offset in accesses if offset}
    # Each is a term of an address: a register, and what it is multiplied by.
    terms = [(register, 1) for register, _ in accesses]
    seen = set(terms)
    while terms:
        name, factor = terms.pop()
        if (value := launch.value(name)) is not None:
            steps |= {value * factor} - {0}
        elif name != pointer:
            for inner, scale in launch.terms_of(name):
                if scale is None or len(seen) > _MOST_VISITS:
                    return None
                step = factor * scale
                if inner is None or not step:
                    steps.add(step)
                elif (inner, step) not in seen and abs(step) < _LONGEST_STEP:
                    seen.add((inner, step))
                    terms.append((inner, step))
    return frozenset(steps) if accesses else None


class _Launch:
    """What is the same in all threads of one launch, or of one block."""

    def __init__(self, indexing: Indexing, numbers: tuple[int | None, ...]) -> None:
        self._code = indexing.code
        self._values = dict(zip(indexing.parameters, numbers, strict=True))
        self._of_the_block: set[str] = set()
        for operation, target, sources in self._code.instructions:
            if operation in _ARITHMETIC and len(self._code.definitions[target]) == 1:
                values = list(map(self.value, sources))
                if None not in values:
                    self._values[target] = _ARITHMETIC[operation](*values)
                elif all(map(self._is_of_the_block, sources)):
                    self._of_the_block.add(target)

    def value(self, name: str) -> int | None:
        return int(name) if name.lstrip("-").isdigit() else self._values.get(name)

    def made_from(self, name: str) -> set[str]:
        """The registers that a parameter reaches."""
        found, count = {name}, 0
        while count < (count := len(found)):
            for _, target, sources in self._code.instructions:
                if not found.isdisjoint(sources):
                    found.add(target)
        return found

    def terms_of(self, name: str) -> Iterator[tuple[str | None, int | None]]:
        """Registers with their factors. None stands for a plain index, or an unknown factor."""
        definitions = self._code.definitions.get(name, [])
        if not definitions:
            yield None, 1
        for operation, _, sources in definitions:
            if operation in (*_COPIES, "add", "or", "selp", "min", "max"):
                yield from ((source, 1) for source in sources[:2])
            elif operation in ("sub", "neg"):
                yield from zip(sources[::-1], (-1, 1), strict=False)
            elif operation == "shl":
                bits = self.value(sources[1])
                yield sources[0], None if bits is None else 2 ** min(abs(bits), 64)
            elif operation in ("mul", "mad"):
                yield self._product(*sources[:2])
                yield from ((source, 1) for source in sources[2:])
            else:
                yield None, 1

    def _product(self, one: str, other: str) -> tuple[str | None, int | None]:
        for index, factor in ((one, other), (other, one)):
            if (value := self.value(factor)) is not None:
                return index, value
        # `blockIdx.x * blockDim.x` is part of a plain index.
        return None, 1 if self._is_of_the_block(one) and self._is_of_the_block(other) else None

    def _is_of_the_block(self, name: str) -> bool:
        is_register = name.startswith(_OF_THE_BLOCK) or name in self._of_the_block
        return is_register or self.value(name) is not None
