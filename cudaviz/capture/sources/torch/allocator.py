"""PyTorch's device and pinned memory: by events where it gives them, and else by its counters."""

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from cudaviz._util.gc_pause import gc_paused
from cudaviz._util.heap_scan import HeapScan
from cudaviz._util.internal_errors import suppressed
from cudaviz.capture import _native
from cudaviz.capture.core.counters import Counter
from cudaviz.capture.core.patching import wrap_function
from cudaviz.capture.core.refusals import refusal_rows
from cudaviz.capture.core.source import News, SourceContext
from cudaviz.capture.driver import device_memory
from cudaviz.capture.driver.cuda import CudaError
from cudaviz.trace import pools
from cudaviz.trace.columns import Row
from cudaviz.trace.info import BLOCKS_OF, EXPANDABLE

LACK = "torch_memory"
_PINNED_POOL = pools.Pool("torch_pinned", pools.TORCH.library, pools.PINNED)
_TORCH, _PINNED = (_native.pool_id(str(pool.name)) for pool in (pools.TORCH, _PINNED_POOL))
_BLOCK, _SEGMENT = _native.Level.block, _native.Level.segment
_CACHE_SWITCH = "_cuda_cudaCachingAllocator_enable"
# An expandable segment goes back to the driver in pages, of the larger size if it is large.
PAGE_BYTES = {"small": 2 * 2**20, "large": 20 * 2**20}

_ASYNC = (
    "With PyTorch's cudaMallocAsync backend, tensors are as the driver saw them. Older tensors, "
    "refused requests and what the driver's pool keeps cached are missing."
)
_UNHOOKED = (
    "cudaviz cannot follow the blocks of PyTorch {version}. Its bytes in use come from its "
    "counters, with no lines, and its segments from the driver."
)
_UNCACHED = (
    "PyTorch does not use its caching allocator, so its tensors are not recorded one by one. What "
    "it takes from the driver is."
)


class Allocator:
    """Nothing here initialises CUDA."""

    def __init__(self, undo: ExitStack, context: SourceContext) -> None:
        self._context, self._torch = context, sys.modules["torch"]
        self._used = Counter(_TORCH, _BLOCK)
        self._is_caching = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
        if hasattr(self._torch._C, _CACHE_SWITCH):
            undo.callback(wrap_function(self._torch._C, _CACHE_SWITCH, self._switch_cache))
        self._is_hooked = _native.watch_torch_allocator()
        _native.watch_torch_tensors()
        _native.add_caller("/libc10_cuda.so", _TORCH, takes_blocks=True)
        _native.add_caller("/libtorch_cuda.so", _PINNED, is_host=True)
        for pool in (_TORCH, _PINNED):
            undo.callback(_native.forget_callers, pool)
        is_native = self._backend() == "native"
        context.add_pool(pools.TORCH._replace(splits_segments=is_native))
        context.add_pool(_PINNED_POOL)
        self._is_older = self._torch.cuda.is_initialized()
        if self._is_older and is_native:
            self._adopt_older_memory()

    @property
    def has_only_counters(self) -> bool:
        return not self._is_hooked

    def read_counters(self) -> None:
        cuda = self._torch.cuda
        if not cuda.is_initialized():
            return
        with suppressed("reading PyTorch's counters"):
            self._read_pinned()
            if self._backend() == "cudaMallocAsync":
                self._context.lacks[LACK] = _ASYNC
            elif self._backend() != "native" or not self._is_caching:
                self._context.lacks[BLOCKS_OF + "torch"] = _UNCACHED
            elif not self._is_hooked:
                self._context.lacks[LACK] = _UNHOOKED.format(version=self._torch.__version__)
                self._read_devices()

    def collect(self, news: News) -> None:
        for pool, device in news.mappings:
            if pool == _TORCH:
                self._context.describe_device(device, **{EXPANDABLE: True})
        news.rows["ooms"] += map(self._with_limit, refusal_rows(news.refusals, _TORCH))

    def _backend(self) -> str:
        return str(self._torch.cuda.get_allocator_backend())

    def _switch_cache(self, plain: Callable[[bool], None], is_on: bool) -> None:
        plain(is_on)
        self._is_caching &= bool(is_on)

    def _read_devices(self) -> None:
        for device in device_memory.devices_in_use():
            stats = self._torch.cuda.memory_stats_as_nested_dict(device)
            _native.set_total(_TORCH, device, _SEGMENT, stats["reserved_bytes"]["all"]["current"])
            if not self._is_older:
                self._used.start_from_nothing(device)
            used = stats["allocated_bytes"]["all"]
            self._used.set(device, used["current"], used["peak"])

    def _read_pinned(self) -> None:
        stats: Any = getattr(self._torch.cuda, "host_memory_stats_as_nested_dict", dict)()
        # Its count of what is in use never falls in PyTorch 2.11, so only the whole is read.
        if held := stats.get("reserved_bytes") or stats.get("allocated_bytes"):
            _native.set_total(_PINNED, _native.UNKNOWN, _SEGMENT, held["current"])

    def _with_limit(self, row: Row) -> Row:
        fraction_of = getattr(self._torch._C, "_cuda_getMemoryFraction", lambda _: 1)
        # Some releases ask the current device for its size.
        with suppress(CudaError, RuntimeError), _native.quiet():
            with device_memory.on_device(row["device"]):
                fraction = fraction_of(row["device"])
            if fraction < 1 and "device_total_bytes" in row:
                row["limit_bytes"] = int(fraction * row["device_total_bytes"])
        return row

    def _adopt_older_memory(self) -> None:
        """The hooks must be on already, so that nothing falls between the snapshot and them."""
        with gc_paused(), _native.quiet():
            tensors = self._whole_tensors() if self._is_hooked else {}
            segments = current_segments()
            for segment in segments:
                self._adopt_segment(segment, tensors)
            # Another thread's free went unheard if it came before its block was adopted.
            for address in _live_addresses(segments) - _live_addresses(current_segments()):
                _native.note_block_free(address)

    def _adopt_segment(self, segment: dict[str, Any], tensors: dict[int, Any]) -> None:
        device, start, size = segment["device"], segment["address"], segment["total_size"]
        stream, page, is_mapped = _native.UNKNOWN, size, bool(segment.get("is_expandable"))
        with suppress(CudaError), device_memory.on_device(device):
            stream = _native.stream_id(segment["stream"])
        if is_mapped:
            self._context.describe_device(device, **{EXPANDABLE: True})
            is_large = segment["segment_type"] == "large" and not size % PAGE_BYTES["large"]
            page = PAGE_BYTES["large" if is_large else "small"]
        for addr in range(start, start + size, page):
            place = (_TORCH, addr, page, device)
            _native.adopt(addr, _SEGMENT, *place, stream=stream, is_mapped=is_mapped)
        for block in segment["blocks"] if self._is_hooked else ():
            if block["state"] == "active_allocated":
                place = (_TORCH, block["address"], block["size"], device)
                contents = tensors.get(block["address"], {}).get(block["requested_size"], ())
                _native.adopt(block["address"], _BLOCK, *place, *contents, stream=stream)

    def _whole_tensors(self) -> dict[int, dict[int, tuple[tuple[int, ...], str, int]]]:
        """The shape, dtype and item size of Python's tensors, by address and then by bytes."""
        torch, found = self._torch, dict[int, dict[int, Any]]()
        base = torch._C.TensorBase
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for tensor in HeapScan().of_type(base):
                # A fake or a wrapper tensor has no memory, and warns if it is asked for it.
                if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cuda:
                    continue
                # Nor has a sparse one, or one that is being traced.
                with suppress(RuntimeError):
                    dtype = str(tensor.dtype).removeprefix("torch.")
                    contents = tuple(tensor.shape), dtype, tensor.element_size()
                    found.setdefault(tensor.data_ptr(), {}).setdefault(tensor.nbytes, contents)
        return found


def current_segments() -> list[dict[str, Any]]:
    snapshot = sys.modules["torch.cuda"].memory_snapshot
    # A long history takes seconds to copy. Older releases always copy it.
    can_be_brief = "include_traces" in inspect.signature(snapshot).parameters
    return list(snapshot(include_traces=False) if can_be_brief else snapshot())


def _live_addresses(segments: list[dict[str, Any]]) -> set[int]:
    blocks = (block for segment in segments for block in segment["blocks"])
    return {block["address"] for block in blocks if block["state"] == "active_allocated"}
