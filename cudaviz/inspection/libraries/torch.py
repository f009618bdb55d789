"""PyTorch's tensors, what its modules, optimisers and autograd graphs keep, and its allocator."""

import gc
import keyword
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from cudaviz._util.heap_scan import HeapScan, attributes_of, is_a, loaded, of_class, with_subclasses
from cudaviz.capture.driver import device_memory
from cudaviz.capture.sources.torch.allocator import PAGE_BYTES, current_segments
from cudaviz.inspection.library import (
    CUSTOM,
    Claim,
    Contents,
    Keeper,
    Library,
    Link,
    Memory,
    PoolFigures,
    References,
    Standing,
)

_DEVICE_TYPE = "cuda"
_BLANK = "{path} = None"
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(
        ("torch.sparse_csr", "torch.sparse_bsr"), ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        ("torch.sparse_csc", "torch.sparse_bsc"), ("ccol_indices", "row_indices", "values")
    ),
}


class Torch(Library):
    name, title = "torch", "PyTorch"
    packages = r"torch"
    empty_cache = "torch.cuda.empty_cache()"
    empty_pinned_cache = "torch._C._host_emptyCache()"
    why_cached = "in PyTorch's segments that hold live tensors or belong to CUDA graphs"
    unseen = (
        "No tensor shows it. PyTorch keeps such blocks as cuBLAS's workspaces, for CUDA graphs "
        "and for native code.",
        "# torch._C._cuda_clearCublasWorkspaces() frees cuBLAS's, unless a CUDA graph needs them.",
    )

    def references(self, scan: HeapScan) -> References:
        found = References()
        if _uses_the_gpu():
            nodes = [each for each in vars(_native("_functions")).values() if is_a(each, type)]
            starts = scan.of_type(_native("TensorBase"), _native("_FunctionBase"), *nodes)
            with _plain_tensors():
                _Walk(found).start_at(starts)
            for module in scan.of_type(_nn("Module")):
                _link_module(module, found)
            for optimizer in scan.of_type(loaded("torch.optim", "Optimizer")):
                _link_optimizer(optimizer, found)
        return found

    def memory(self, scan: HeapScan, devices: Sequence[int]) -> Memory:
        if not _uses_the_gpu():
            return Memory()
        backend, pool = _native("_cuda_getAllocatorBackend")(), "torch"
        if backend == "native":
            found = from_snapshot(current_segments())
        elif backend == "cudaMallocAsync":
            found = Memory(pools=list(_async_pools(devices)))
        else:
            # A plugged-in allocator has no counter, so what the graphs keep must be found.
            edges = self.references(scan)
            scan.include([edge[1] for edge in (*edges.links, *edges.kept)])
            found, pool = Memory(), "rmm" if "rmm.allocators.torch" in sys.modules else CUSTOM
        sizes = {claim.addr: claim.requested or claim.bytes for claim in found.claims}
        with _plain_tensors():
            found.claims += _claims(scan, pool, sizes)
        return found

    def pinned_bytes(self, scan: HeapScan) -> tuple[int, int]:
        read = _native("_cuda_hostMemoryStats")
        stats = read() if read and _uses_the_gpu() else {}
        # Older releases have the first name.
        total = stats.get("reserved_bytes") or stats.get("allocated_bytes") or {"current": 0}
        # Its own `active_bytes` misses the free of a block that no stream has used.
        used = total["current"] and min(total["current"], _pinned_tensor_bytes(scan))
        return used, total["current"] - used

    def give_back(self, devices: Iterable[int]) -> None:
        if _uses_the_gpu():
            _native("_cuda_emptyCache")()
            if empty_pinned := _native("_host_emptyCache"):
                empty_pinned()

    def graph_keeper(self, value: Any) -> Keeper | None:
        if not is_a(value, _native("TensorBase")):
            return None
        with _plain_tensors():
            is_scalar = not _dispatches(type(value)) and _native("TensorBase").numel(value) == 1
            detach = ".detach_()" if _get(value, "_base") is None else None
        return Keeper(".item()" if is_scalar else ".detach()", ".detach()", detach)


def _native(name: str) -> Any:
    return loaded("torch._C", name)


def _nn(name: str) -> Any:
    return loaded("torch.nn", name)


def _uses_the_gpu() -> bool:
    is_initialized = loaded("torch.cuda", "is_initialized")
    return bool(is_initialized and is_initialized())


@contextmanager
def _plain_tensors() -> Iterator[None]:
    """Inside, no subclass and no mode hears of what is asked of a tensor."""
    with _native("DisableTorchFunction")(), _native("_DisableTorchDispatch")():
        yield


def _get(tensor: Any, name: str) -> Any:
    return _getter(name)(tensor)


@cache
def _getter(name: str) -> Any:
    return getattr(_native("TensorBase"), name).__get__


def _dispatches(cls: type) -> bool:
    """Such a subclass may answer even for its sizes and its device, and that cannot be disabled."""
    for base in of_class(cls, "__mro__"):
        if (method := of_class(base, "__dict__").get("__torch_dispatch__")) is not None:
            return method is not _native("_disabled_torch_dispatch_impl")
    return False


def _dispatching_types() -> set[int]:
    return set(map(id, filter(_dispatches, with_subclasses(_native("TensorBase")))))


# Memory


def from_snapshot(segments: Iterable[dict[str, Any]]) -> Memory:
    found, totals = Memory(), dict[int, list[int]]()
    for segment in segments:
        device, addr = segment["device"], segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                size, requested = block["size"], block["requested_size"]
                found.claims.append(Claim(Standing.OWNS, "torch", device, addr, size, requested))
            else:
                found.cached.append((addr, block["size"]))
            addr += block["size"]
        total = totals.setdefault(device, [0, 0, 0])
        total[0] += segment["allocated_size"]
        total[1] += segment["total_size"]
        total[2] += _releasable(segment)
    found.pools = [
        PoolFigures("torch", d, used, all_, free) for d, (used, all_, free) in totals.items()
    ]
    return found


def _releasable(segment: dict[str, Any]) -> int:
    if any(segment["segment_pool_id"]):
        return 0
    if not segment["allocated_size"]:
        return int(segment["total_size"])
    if not segment["is_expandable"]:
        return 0
    page, start, pages = PAGE_BYTES[segment["segment_type"]], 0, 0
    for block in segment["blocks"]:
        end = start + block["size"]
        if block["state"] == "inactive":
            pages += max(0, end // page + -start // page)
        start = end
    return pages * page


def _async_pools(devices: Sequence[int]) -> Iterator[PoolFigures]:
    for device in devices:
        # A context that a fault has broken answers nothing.
        with suppress(RuntimeError):
            used = _native("_cuda_memoryStats")(device)["allocated_bytes"]["all"]["current"]
            yield PoolFigures("torch", device, used, is_default_async_pool=True)


def _claims(scan: HeapScan, pool: str, sizes: dict[int, int]) -> Iterator[Claim]:
    """`sizes` has the blocks that the allocator lists, by address."""
    base, storages = _native("TensorBase"), _native("StorageBase")
    # `data_ptr()` would copy a lazy clone.
    address_of = _native("_data_address")
    dispatching = _dispatching_types()

    def of_storage(storage: Any, addr: int, node: int, contents: Contents | None) -> Claim:
        # A storage around another library's memory cannot be resized.
        is_own = storages.resizable(storage)
        return Claim(
            *((Standing.OWNS, pool) if is_own else (Standing.BORROWS, CUSTOM)),
            *(storages.device.__get__(storage).index, addr, storages.nbytes(storage)),
            node=node,
            contents=contents,
        )

    for node, tensor in scan.items_of(base):
        # Wrappers, and the stale outputs of CUDA graphs, have no storage to show.
        with suppress(RuntimeError, NotImplementedError):
            if id(type(tensor)) in dispatching:
                if (addr := address_of(tensor)) in sizes:
                    yield Claim(Standing.BORROWS, pool, None, addr, sizes[addr], node=node)
                continue
            device = _get(tensor, "device")
            if device.type != _DEVICE_TYPE:
                continue
            for part in _dense_parts(tensor):
                addr = address_of(part)
                # A storage's Python object stays once it is made, so it is made only if needed.
                storage = None if addr in sizes else base.untyped_storage(part)
                size = sizes[addr] if storage is None else storages.nbytes(storage)
                contents = _contents(part, size, is_whole=part is tensor)
                if storage is None:
                    yield Claim(
                        Standing.BORROWS, pool, device.index, addr, size, None, node, contents
                    )
                else:
                    yield of_storage(storage, addr, node, contents)
    for node, storage in scan.items_of(storages):
        with suppress(RuntimeError):
            if storages.device.__get__(storage).type == _DEVICE_TYPE:
                yield of_storage(storage, storages.data_ptr(storage), node, None)


def _pinned_tensor_bytes(scan: HeapScan) -> int:
    base, address_of, sizes = _native("TensorBase"), _native("_data_address"), {}
    dispatching = _dispatching_types()
    with _plain_tensors():
        for tensor in scan.of_type(base):
            with suppress(RuntimeError):
                is_plain = id(type(tensor)) not in dispatching and _get(tensor, "is_cpu")
                if is_plain and device_memory.is_pinned(addr := address_of(tensor)):
                    sizes[addr] = _native("StorageBase").nbytes(base.untyped_storage(tensor))
    # The pool rounds up to a power of two.
    return sum(1 << (size - 1).bit_length() for size in sizes.values())


def _dense_parts(tensor: Any) -> list[Any]:
    names = _SPARSE_PARTS.get(str(_get(tensor, "layout")))
    if names is None:
        return [tensor]
    with loaded("torch", "no_grad")():
        return [getattr(_native("TensorBase"), name)(tensor) for name in names]


def _contents(tensor: Any, storage_bytes: int, is_whole: bool) -> Contents | None:
    if _get(tensor, "is_nested"):
        return None
    shape, dtype = _get(tensor, "shape"), _get(tensor, "dtype")
    size = shape.numel() * dtype.itemsize
    is_view = is_whole and (size < storage_bytes or _get(tensor, "_base") is not None)
    return Contents(tuple(shape), str(dtype).removeprefix("torch."), size, is_view, ".clone()")


# References


class _Walk:
    """Gradients, the bases of views, and autograd graphs, all of which only C++ holds."""

    def __init__(self, found: References) -> None:
        self._found = found
        self._tensor, self._function = _native("TensorBase"), _native("_FunctionBase")
        self._saved_names: dict[type, list[str]] = {}

    def start_at(self, waiting: list[Any]) -> None:
        # `found` keeps each object alive, so no id comes twice.
        seen = set(map(id, waiting))
        while waiting:
            value = waiting.pop()
            is_tensor = is_a(value, self._tensor)
            for child in self._of_tensor(value) if is_tensor else self._of_node(value):
                if id(child) not in seen:
                    seen.add(id(child))
                    waiting.append(child)

    def _of_tensor(self, tensor: Any) -> Iterator[Any]:
        links, kept = self._found.links, self._found.kept
        # A view whose base was changed in place may refuse to name its node.
        with suppress(RuntimeError):
            if (base := _get(tensor, "_base")) is not None:
                if _get(base, "grad_fn") is None:
                    links.append(Link(tensor, base, "._base"))
                else:
                    kept.append((tensor, base))
                yield base
            if (node := _get(tensor, "grad_fn")) is not None:
                kept.append((tensor, node))
                yield node
            # Asking any other tensor gives a warning.
            has_grad = node is None or _get(tensor, "retains_grad")
            if has_grad and (grad := _get(tensor, "grad")) is not None:
                links.append(Link(tensor, grad, ".grad", _BLANK))
                yield grad

    def _of_node(self, node: Any) -> list[Any]:
        is_custom = is_a(node, self._function)
        cls = self._function if is_custom else type(node)
        onward, others = [], []
        # A custom function's context may outlive its node.
        with suppress(RuntimeError):
            onward += [each for each, _ in cls.next_functions.__get__(node) if each is not None]
        if of_class(cls, "__name__") == "AccumulateGrad":
            onward.append(node.variable)
        if is_custom:
            others += [each for each in gc.get_referents(node) if not is_a(each, type)]
        for saved in self._saved_by(node, cls):
            # Unlike `_saved_*`, these run no hook and check no version. A hook in C++ raises.
            with suppress(RuntimeError):
                others += [getattr(saved, name, None) for name in ("data", "unpack_hook")]
        others = [each for each in others if each is not None]
        self._found.kept += [(node, each) for each in (*onward, *others)]
        return onward + [each for each in others if is_a(each, self._tensor)]

    def _saved_by(self, node: Any, cls: type) -> Iterator[Any]:
        if (names := self._saved_names.get(cls)) is None:
            names = [name for name in of_class(cls, "__dict__") if name.startswith("_raw_saved_")]
            self._saved_names[cls] = names
        for name in names:
            # `backward()` has freed them.
            with suppress(RuntimeError):
                saved = getattr(cls, name).__get__(node)
                yield from saved if type(saved) is tuple else (saved,)


def _link_module(module: Any, found: References) -> None:
    """Paths read `model.layers[0].weight`. A module goes whole: it needs all its parts."""
    own = attributes_of(module)
    is_list = is_a(module, *map(_nn, ("Sequential", "ModuleList", "ParameterList")))
    for group in ("_parameters", "_buffers", "_modules"):
        members: Any = own.get(group)
        if not is_a(members, dict):
            continue
        found.muted.append(members)
        for position, (name, member) in enumerate(list(dict.items(members))):
            if member is None or type(name) is not str:
                continue
            if name.isidentifier() and not keyword.iskeyword(name):
                suffix = f".{name}"
            else:
                suffix = f"[{name}]" if is_list and name == str(position) else f".{group}[{name!r}]"
            found.links.append(Link(module, member, suffix))
    found.links += [
        Link(own, value, f".{name}", _BLANK)
        for name, value in list(own.items())
        if is_a(value, _native("TensorBase")) and type(name) is str and name.isidentifier()
    ]


def _link_optimizer(optimizer: Any, found: References) -> None:
    """Its parameters are named by their model, and its state is cleared whole."""
    own = attributes_of(optimizer)
    groups, state = own.get("param_groups"), own.get("state", {})
    if type(groups) is not list or not is_a(state, dict):
        return
    for number, group in enumerate(groups):
        if type(group) is dict and type(parameters := group.get("params")) is list:
            found.muted.append(parameters)
            found.links += [
                Link(optimizer, each, f'.param_groups[{number}]["params"][{n}]', is_detour=True)
                for n, each in enumerate(parameters)
            ]
    found.muted.append(state)
    found.links += [
        Link(
            optimizer, each, f".state.values())[{n}]", "{parent}.state.clear()", "list(", seals=True
        )
        for n, each in enumerate(list(dict.values(state)))
    ]


LIBRARY = Torch()
