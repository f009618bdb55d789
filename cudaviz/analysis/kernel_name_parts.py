"""A long kernel name taken apart: its function, its operation, and what else may set it apart."""

import re
from functools import lru_cache
from typing import NamedTuple

LONGEST = 60
# What is kept of the start of a name with no structure but its underscores.
_LONGEST_START = 40

_BRACKET = re.compile(r"[<>()]")
_NOISE = re.compile(r"\(anonymous namespace\)::|\[abi:[^\]]*\]|::operator\(\)| const\b|#\d+")
_QUALIFIED = re.compile(r"(?:^|\s)((?:\w+::)*[^\W\d]\w*)$")
_CALL = re.compile(r"(?<!lambda)\([^()]*\)")
# Namespaces are passed over.
_TOKEN = re.compile(r"\b(?:unsigned )?(?:long long|complex<\w+>|\w+\b(?!::))")
_NUMBER = re.compile(r"(\d+)[ul]*|(true|false)")
_FLOAT = re.compile(r"(float|double|_*half|Half|BFloat16|\w*bfloat16|Float8\w*)\d?|complex<\w+>")
_INTEGER = re.compile(r"(unsigned )?(bool|char|short|int|long|long long)\d?")
_MANGLED_PART = re.compile(r"L[a-z](\d+)E|[ST]\w{0,2}?_|(\d+)|.", re.DOTALL)

# These run whatever functor they are given, so it is the functor that says what they do.
_PYTORCH_LOOP = re.compile(
    r"(?:(vectorized|unrolled|distribution)_)?(\w*elementwise|reduce|multi_tensor_apply)_"
    r"(?:grid_stride_)?kernel(?:_with_index)?"
)
_SAYS_NOTHING = re.compile(r"(device_|global|static_)?[Kk]ernel\d?")
_PLUMBING = re.compile(
    r"policy|param|iterator|tensor(?!_scalar)|array|state|type|placeholder|metadata|shape|config|"
    r"calculator|cast$|constant|default|identity|wrapper|tuple|pair|decomposer|_t$|^gpu_kernel|"
    r"^(void|lambda|signed|ept|reduceop|[ab]?unaryfunctor|binaryfunctor|transforms)$|"
    r"^(unary|binary|ternary|pointwise)op|^dispatch",
    re.IGNORECASE,
)
_AROUND_OPERATION = re.compile(
    r"^(CUDAFunctor(OnSelf|OnOther)?_|launch_)"
    r"|(_(kernel|cuda|impl|functor|op|out)|CUDA|Kernel|Impl|Functor|Ops?)+$"
)
_WITH_SCALAR = re.compile(r"[AB]UnaryFunctor|FunctorOn(Self|Other)")
_INNER_CAPITAL = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")


class NameParts(NamedTuple):
    function: str
    operation: str = ""
    # Lists of words that may tell it from its namesakes, the most telling list first.
    traits: tuple[tuple[str, ...], ...] = ()
    # Whether `function` is only the start of a name, whose other parts are the traits.
    is_cut: bool = False


@lru_cache(maxsize=4096)
def name_parts(name: str) -> NameParts:
    """Any text will do. What is no C++ signature is kept whole if it is short, and else cut."""
    signature = _mangled(name) if name.startswith("_Z") else _demangled(name)
    return _of_function(*signature) if signature else _of_plain(name)


def _of_plain(name: str) -> NameParts:
    if len(name) <= LONGEST:
        return NameParts(name)
    start = name[: _LONGEST_START + 1].rpartition("_")[0].rstrip("_") or name[:_LONGEST_START]
    rest = name[len(start) :].replace("tilesize", "").split("_")
    return NameParts(start, traits=(tuple(filter(None, rest)),), is_cut=True)


def _of_function(path: list[str], arguments: list[str], parameters: list[str]) -> NameParts:
    *spaces, function = path
    floats, numbers, types, words = [], [], [], []
    for token in arguments:
        if number := _NUMBER.fullmatch(token):
            numbers.append(number[1] or number[2])
        elif (is_float := _FLOAT.fullmatch(token)) or _INTEGER.fullmatch(token):
            types.append(token)
            floats += [token] if is_float else []
        else:
            words.append(token)
    if _SAYS_NOTHING.fullmatch(function) and spaces:
        if spaces[0].startswith("cutlass") and words:
            function, words = words[0], []
        else:
            function = f"{next((s for s in spaces[::-1] if s != 'impl'), spaces[0])}::{function}"
    if len(function) > LONGEST:
        return _of_plain(function)
    operation = next((_bare(word) for word in words if not _PLUMBING.search(word)), "")
    variant = ""
    if operation and spaces[:1] in ([], ["at"]) and (loop := _PYTORCH_LOOP.fullmatch(function)):
        variant, function = loop[1] or "", loop[2]
        operation = _INNER_CAPITAL.sub("_", operation).lower()
    traits = (
        (floats or types)[:1],
        ["scalar"] * any(map(_WITH_SCALAR.search, words)),
        [variant],
        map(_bare, words),
        numbers,
        types,
        spaces,
        parameters,
    )
    return NameParts(function, operation, tuple(map(tuple, traits)))


def _bare(word: str) -> str:
    return _AROUND_OPERATION.sub("", word) or word


def _demangled(name: str) -> tuple[list[str], list[str], list[str]] | None:
    """The function after its namespaces, the template's arguments, and the parameters."""
    head, parameters = _without_last_brackets(_NOISE.sub("", name), ")")
    if parameters is None and len(name) <= LONGEST:
        return None
    head, arguments = _without_last_brackets(head, ">")
    path = _QUALIFIED.search(head)
    if not path or (parameters is None and arguments is None and "::" not in path[1]):
        return None
    # The parameters of the functions in which lambdas stand say nothing of the kernel.
    arguments, calls = arguments or "", 1
    while calls:
        arguments, calls = _CALL.subn(" ", arguments)
    return path[1].split("::"), _TOKEN.findall(arguments), _TOKEN.findall(parameters or "")


def _without_last_brackets(text: str, closing: str) -> tuple[str, str | None]:
    """What stands before the brackets that end `text`, and what stands in them."""
    if text.endswith(closing):
        depth = 0
        for bracket in reversed(list(_BRACKET.finditer(text))):
            depth += 1 if bracket[0] in ">)" else -1
            if not depth:
                return text[: bracket.start()], text[bracket.end() : -1]
    return text, None


def _mangled(name: str) -> tuple[list[str], list[str], list[str]] | None:
    """Demanglers give up on very long names. Their identifiers and numbers are still plain."""
    path: list[str] = []
    arguments: list[str] = []
    at, is_in_path = 2, True
    while part := _MANGLED_PART.match(name, at):
        at = part.end()
        if part[2]:
            word = name[at : at + int(part[2][:6])]
            at += len(word)
            if is_in_path:
                path.append(word)
            elif not word.islower():
                arguments.append(word)
        else:
            arguments += [part[1]] if part[1] else []
            is_in_path = not path
    return (path, arguments, []) if path and all(path) and len(name) > LONGEST else None
