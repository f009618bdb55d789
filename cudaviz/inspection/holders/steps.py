"""How to write one reference as Python, and how to let go of it."""

import functools
import gc
import json
import keyword
import math
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from itertools import compress, count, product
from operator import itemgetter
from types import (
    AsyncGeneratorType,
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    TracebackType,
)
from typing import Any, NamedTuple

import numpy as np

from cudaviz._util.heap_scan import attributes_of, is_a, loaded, of_class
from cudaviz.inspection.holders.graph import object_elements
from cudaviz.inspection.holders.scopes import is_user_module, library_of, locals_of

_LONGEST_KEY = 200
# A container that has one object more often than this is dropped whole, not item by item.
_MOST_REPEATS = 16
_CACHED_FUNCTION = type(functools.cache(len))
_FIELDS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__", "__globals__"),
    MethodType: ("__self__", "__func__"),
    TracebackType: ("tb_frame", "tb_next"),
    FrameType: ("f_back", "f_globals"),
    BaseException: ("args", "__cause__", "__context__"),
}
_FRAME_OF = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}


class Step(NamedTuple):
    """From a parent to a child. In `drop`, `{path}` is the child and `{parent}` the parent."""

    # What is written after the parent's path. None if the path should end at the parent.
    suffix: str | None = None
    # The statement that removes this reference, if there is a proper one.
    drop: str | None = None
    # What is written before the parent's path.
    opening: str = ""
    # The child is the parent's `__dict__`, whose items read better as attributes.
    is_namespace: bool = False
    # It names the child only where nothing else does, as an optimiser names a parameter.
    is_detour: bool = False
    # The child is a container whose items cannot be dropped one by one.
    seals: bool = False
    # The child is the cell of a local variable, whose name already stands for its contents.
    is_cell: bool = False


DELETE = "del {path}"
# Deleting from a sequence would move the items that other fixes name.
BLANK = "{path} = None"
OPAQUE = Step()
_SEQUENCES: tuple[tuple[Any, str | None], ...] = ((list, BLANK), (deque, BLANK), (tuple, None))
_COLLECTIONS: tuple[Any, ...] = (set, frozenset, dict)


def steps_from(parent: Any, wanted: Container[int]) -> Iterator[tuple[int, Step]]:
    """The steps to the children whose ids are `wanted`. Those not listed are opaque."""
    yield from _items(parent, wanted)
    for child, step in _fields(parent):
        if id(child) in wanted:
            yield id(child), step


def attribute_step(owner: Any, name: object) -> Step:
    """A library's objects are dropped whole: taking a part would leave them broken."""
    if not is_name(name):
        return OPAQUE
    assert isinstance(name, str)
    cls = owner if is_a(owner, type) else type(owner)
    if cls is SimpleNamespace or cls is ModuleType or is_user_module(of_class(cls, "__module__")):
        return Step(f".{name}", None if _guards_attributes(type(owner)) else BLANK)
    return OPAQUE if name.startswith("_") else Step(f".{name}")


def is_name(name: object) -> bool:
    return type(name) is str and name.isidentifier() and not keyword.iskeyword(name)


def _items(parent: Any, wanted: Container[int]) -> Iterator[tuple[int, Step]]:
    def found(values: Iterable[Any]) -> Iterator[tuple[int, int]]:
        ids, met = list(map(id, values)), Counter[int]()
        for index in compress(count(), map(wanted.__contains__, ids)):
            met[ids[index]] += 1
            if met[ids[index]] <= _MOST_REPEATS:
                yield index, ids[index]

    if is_a(parent, dict):
        items = list(dict.items(parent))
        for index, child in found(map(itemgetter(1), items)):
            yield child, _item_step(items[index][0], index)
    for cls, drop in _SEQUENCES:
        if is_a(parent, cls):
            yield from ((child, Step(f"[{n}]", drop)) for n, child in found(cls.__iter__(parent)))
    for cls in _COLLECTIONS:
        if is_a(parent, cls):
            for index, child in found(cls.__iter__(parent)):
                yield child, Step(f")[{index}]", opening="list(")
    if is_a(parent, np.ndarray):
        elements = object_elements(parent)
        for index, child in found(elements.flat):
            position = ", ".join(map(str, np.unravel_index(index, elements.shape)))
            yield child, Step(f"[{position or '()'}]", BLANK)


def _item_step(key: object, index: int) -> Step:
    text = _literal(key)
    if text is not None and len(text) <= _LONGEST_KEY:
        return Step(f"[{text}]", DELETE)
    return Step(f".values())[{index}]", f"{{parent}}[list({{parent}})[{index}]] = None", "list(")


def _literal(key: Any, depth: int = 0) -> str | None:
    """Source text for a key of a built-in type, whose `repr` is no code of the user's."""
    kind = type(key)
    if kind is str:
        return json.dumps(key, ensure_ascii=False) if key.isprintable() else repr(key)
    if kind is int or (is_a(key, np.integer) and not is_user_module(of_class(kind, "__module__"))):
        return str(key) if int(key).bit_length() < 128 else None
    if key is None or kind is bool or kind is bytes or (kind is float and math.isfinite(key)):
        return repr(key)
    if kind is tuple and depth < 3:
        parts = [text for part in key if (text := _literal(part, depth + 1))]
        if len(parts) == len(key):
            return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    return None


def _fields(parent: Any) -> Iterator[tuple[Any, Step]]:
    kind = type(parent)
    if kind is list or kind is dict or kind is tuple:
        return
    for cls, names in _FIELDS.items():
        if is_a(parent, cls):
            yield from ((getattr(cls, name).__get__(parent), Step(f".{name}")) for name in names)
    yield from _special_fields(parent)
    if is_a(parent, type):
        yield _class_namespace(parent), Step("", is_namespace=True)
        return
    namespace = attributes_of(parent)
    yield namespace, Step("", is_namespace=True)
    # Until something asks for `__dict__`, an instance refers to its attributes directly.
    for name, value in list(namespace.items()):
        yield value, attribute_step(parent, name)
    for cls in of_class(kind, "__mro__"):
        if "__slots__" in of_class(cls, "__dict__") or cls is functools.partial:
            yield from _slots(parent, cls)
    yield kind, Step(")", opening="type(")


def _special_fields(parent: Any) -> Iterator[tuple[Any, Step]]:
    if type(parent) is CellType:
        yield from ((value, Step(".cell_contents", BLANK)) for value in gc.get_referents(parent))
    elif type(parent) is FrameType:
        yield from _local_steps(parent, parent, "")
    elif is_a(parent, BaseException):
        traceback = BaseException.__traceback__.__get__(parent)  # type: ignore[union-attr]
        yield traceback, Step(".__traceback__", BLANK)
    elif type(parent) is _CACHED_FUNCTION:
        own = {id(attributes_of(parent)), id(attributes_of(parent).get("__wrapped__"))}
        step = Step(drop="{parent}.cache_clear()")
        yield from ((value, step) for value in gc.get_referents(parent) if id(value) not in own)
    elif is_a(parent, *_FRAME_OF):
        field = _FRAME_OF[type(parent)]
        if (frame := getattr(parent, field)) is not None:
            # It has to go whole: in some releases of Python 3.12, close() keeps the locals.
            yield from _local_steps(parent, frame, f".{field}")
    elif is_a(parent, *(loaded("cupy.cuda.cufft", plan) for plan in ("Plan1d", "PlanNd"))):
        yield parent.work_area, Step(".work_area")


def _local_steps(owner: Any, frame: FrameType, way: str) -> Iterator[tuple[Any, Step]]:
    # A library's locals would pass for the user's own.
    if library_of(frame) is not None:
        return
    variables, parts = locals_of(frame), gc.get_referents(owner)
    for name, value in variables.items():
        yield value, Step(f'{way}.f_locals["{name}"]')
    shared = variables.keys() & {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    others = [part for part in parts if all(part is not value for value in variables.values())]
    for name, part in product(sorted(shared), others):
        if type(part) is CellType and any(v is variables[name] for v in gc.get_referents(part)):
            yield part, Step(f'{way}.f_locals["{name}"]', is_cell=True)
        # Before Python 3.13 a frame may keep a snapshot of its locals, which leads past the cell.
        elif type(part) is dict and part is not frame.f_globals and name in part:
            yield part, Step(f"{way}.f_locals", seals=True)


def _slots(parent: Any, cls: type) -> Iterator[tuple[Any, Step]]:
    for name, descriptor in list(of_class(cls, "__dict__").items()):
        if type(descriptor) is MemberDescriptorType:
            try:
                yield descriptor.__get__(parent), attribute_step(parent, name)
            except AttributeError:
                continue


def _class_namespace(cls: type) -> Any:
    """The dict behind a class's read-only `__dict__`."""
    return gc.get_referents(of_class(cls, "__dict__"))[0]


def _guards_attributes(cls: type) -> bool:
    """Whether assigning might be refused, as by a frozen dataclass."""
    namespaces = (of_class(base, "__dict__") for base in of_class(cls, "__mro__"))
    return any(type(names.get("__setattr__")) is FunctionType for names in namespaces)
