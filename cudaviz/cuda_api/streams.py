"""`cudaviz.Stream`: a CuPy stream with a name, and the interface of c10's CUDAStream."""

import ctypes
import os
import weakref
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

from cudaviz._util.units import is_integer
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.driver import cuda
from cudaviz.capture.driver.cuda import ask, device_of_context, ready_driver
from cudaviz.errors import ArgumentError, CudavizError

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_DEVICE_TYPE = "cuda"
# The null, legacy and per-thread handles, which mean another stream in each context.
_DEFAULT_HANDLES = (0, 1, 2)

# Keyed by CuPy's stream, so that a name lasts as long as the stream and not as its wrapper.
_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_packed: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
# A foreign stream may outlive every wrapper of it.
_packed_handles: dict[tuple[int, int], int] = {}


class PackedStream(NamedTuple):
    stream_id: int
    device_index: int
    device_type: str


class Stream:
    """A CUDA stream on the current device that works wherever CuPy's does and labels its lane.

    A lower `priority` runs first. A stream that is `non_blocking` never waits for the default one.
    """

    ptr: int
    device_id: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        stream: Self = object.__new__(_with_cupy_base(cast(type, cls)))
        return stream

    def __init__(self, name: str | None = None, priority: int = 0, non_blocking: bool = True):
        cupy = _cupy()
        least, greatest = self.priority_range()
        if not is_integer(priority) or not greatest <= priority <= least:
            raise ArgumentError(
                f"priority must be a whole number from {least} (runs last) to {greatest} "
                f"(runs first) on this device, not {priority!r}."
            )
        handle = cuda.checked(
            cuda.driver.cuStreamCreateWithPriority(int(bool(non_blocking)), int(priority))
        )
        # CuPy 13 cannot make a stream with a priority, but its object will own and destroy ours.
        owner = cupy.cuda.Stream(null=True)
        owner.ptr, owner.device_id = int(handle), cupy.cuda.runtime.getDevice()
        self._adopt(owner, name)
        self._learn()

    @classmethod
    def wrap(cls, stream: Any, name: str | None = None, *, check: bool = True) -> Self:
        """A Stream for a CuPy or PyTorch stream or a raw handle. It never destroys the stream.

        With `check=False` a raw handle is trusted, and taken to be on the current device.
        """
        handle = handle_of(stream)
        self = cls.__new__(cls)
        _ensure_context()
        if check:
            _check_handle(handle)
        if isinstance(stream, Stream):
            inner = stream.unwrap()
        elif isinstance(stream, _cupy().cuda.stream._BaseStream):
            inner = stream
        else:
            inner = _borrow(handle, _device_of(stream, handle, check), keep=stream)
        self._adopt(inner, name)
        if check and not _is_capturing(handle):
            self._learn()
        return self

    def _adopt(self, inner: Any, name: str | None) -> None:
        cupy = _cupy()
        cupy.cuda.stream._BaseStream.__init__(self, inner.ptr, inner.device_id)
        self._inner = inner
        self._facts: tuple[int, int] | None = None
        self._device_index: int = inner.device_id
        if inner.device_id < 0:
            self._device_index = _device_of(inner, inner.ptr, check=True)
        if name is not None:
            self.name = name

    def _learn(self) -> tuple[int, int]:
        """The id and priority. They are kept, as asking during graph capture would spoil it."""
        if self._facts is not None:
            return self._facts
        _ensure_context()
        if _is_capturing(self.ptr):
            raise CudavizError(
                "CUDA does not describe a stream while it captures a graph. "
                "Wrap the stream before begin_capture()."
            )
        facts = (
            int(ask(cuda.driver.cuStreamGetId, self.ptr)),
            int(ask(cuda.driver.cuStreamGetPriority, self.ptr)),
        )
        if self.ptr not in _DEFAULT_HANDLES:
            self._facts = facts
        return facts

    @property
    def name(self) -> str | None:
        """The label of the stream's lane."""
        return _names.get(self._inner)

    @name.setter
    def name(self, name: str) -> None:
        _names[self._inner] = checked_name(name)
        if lifecycle.current():
            _native.name_stream(self.ptr, name)

    @property
    def id(self) -> int:
        """The number in a trace's `stream` columns. Unlike `ptr`, it is never reused."""
        return self._learn()[0]

    @property
    def priority(self) -> int:
        return self._learn()[1]

    @property
    def device(self) -> Any:
        """The `cupy.cuda.Device` that the stream belongs to."""
        return _cupy().cuda.Device(self._device_index)

    @property
    def device_index(self) -> int:
        return self._device_index

    @property
    def device_type(self) -> str:
        return _DEVICE_TYPE

    @staticmethod
    def priority_range() -> tuple[int, int]:
        """The current device's (least, greatest) priority, such as (0, -5)."""
        _ensure_context()
        least, greatest = ask(cuda.driver.cuCtxGetStreamPriorityRange)
        return int(least), int(greatest)

    def query(self) -> bool:
        """Whether all the stream's work is done. It does not block."""
        return bool(self._inner.done)

    def synchronize(self) -> None:
        """Wait until all the stream's work is done."""
        self._inner.synchronize()

    def launch(
        self, kernel: Any, grid: Any, block: Any, args: Any, *, shared_mem: int = 0
    ) -> int | None:
        """Run a raw kernel on this stream, and return its generation in `trace.launches`.

        That is None when nothing records the launch, as with no recording or during capture.
        """
        before = _native.last_generation()
        with self.device, self:
            kernel(_dimensions(grid), _dimensions(block), tuple(args), shared_mem=shared_mem)
        generation = _native.last_generation()
        return None if generation == before else generation

    def unwrap(self) -> Any:
        """The same stream as a plain CuPy one."""
        return self._inner

    def pack3(self) -> PackedStream:
        """Three plain values from which `unpack3` gives this stream back, in this process."""
        key = self.id, self.device_index
        _packed[key] = self._inner
        if hasattr(self._inner, "_lender"):
            _packed_handles[key] = self.ptr
        return PackedStream(*key, _DEVICE_TYPE)

    @classmethod
    def unpack3(cls, stream_id: int, device_index: int, device_type: str = _DEVICE_TYPE) -> Self:
        """The stream that `pack3` described. It must still be alive."""
        if device_type != _DEVICE_TYPE:
            raise ArgumentError(f"device_type must be {_DEVICE_TYPE!r}, not {device_type!r}.")
        key = stream_id, device_index
        stream = _packed.get(key, _packed_handles.get(key))
        if stream is not None:
            with _cupy().cuda.Device(device_index):
                unpacked = cls.wrap(stream)
                if key in _packed or unpacked.id == stream_id:
                    return unpacked
        raise ArgumentError(
            f"No live stream has the id {stream_id!r} on device {device_index!r}. Pass what "
            "pack3() returned in this process, and keep the stream alive until then."
        )

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Stream):
            return (self.ptr, self.device_index) == (other.ptr, other.device_index)
        return bool(self._inner == other)

    def __hash__(self) -> int:
        return self.ptr

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<cudaviz.Stream{name} at {self.ptr:#x} on device {self.device_index}>"

    def __reduce__(self) -> str:
        raise CudavizError(
            "A stream cannot be copied or pickled. Within a process use pack3() and unpack3()."
        )

    def __del__(self) -> None:
        """Unlike CuPy's, this destroys nothing: `_inner` or a foreign library owns the handle."""

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...
        def __exit__(self, *exception: object) -> None: ...
        def __getattr__(self, name: str) -> Any: ...


def named_streams() -> dict[int, str]:
    """The names of the streams that are alive, by handle."""
    alive = (reference() for reference in _names.keyrefs())
    return {stream.ptr: name for stream in alive if stream and (name := _names.get(stream))}


def handle_of(stream: Any) -> int:
    """The raw handle of any library's stream."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return int(stream.cuda_stream)
    if hasattr(stream, "ptr") and hasattr(stream, "wait_event"):  # CuPy 13
        return int(stream.ptr)
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    if is_integer(stream):
        return int(stream)
    raise ArgumentError(
        f"A {type(stream).__name__} is not a CUDA stream. "
        "Give a CuPy or PyTorch CUDA stream, or a raw handle as an int."
    )


def context_of(stream: Any) -> int:
    """The handle of the context that any library's stream belongs to."""
    handle = handle_of(stream)
    ready_driver("cudaviz.Context")
    if handle in _DEFAULT_HANDLES:
        _ensure_context()
    _check_handle(handle)
    return int(ask(cuda.driver.cuStreamGetCtx, handle))


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise CudavizError(
            f"cudaviz.Stream needs CuPy, which cannot be imported ({str(error).strip()}). "
            "Install it with `pip install 'cudaviz[cu13]'`, or `cudaviz[cu12]` for CUDA 12."
        ) from None
    return cupy


@cache
def _with_cupy_base(cls: type) -> type:
    # CuPy tests streams with isinstance, but `Stream` must be importable without CuPy.
    base = _cupy().cuda.Stream
    if issubclass(cls, base):
        return cls
    return type(cls.__name__, (cls, base), {"__module__": cls.__module__, "__doc__": cls.__doc__})


def _ensure_context() -> None:
    driver = ready_driver("cudaviz.Stream")
    if not int(ask(driver.cuCtxGetCurrent)):
        # The runtime's way to bind this thread to its device's primary context.
        _cupy().cuda.runtime.free(0)


def _is_capturing(handle: int) -> bool:
    return handle not in (0, 1) and bool(ask(cuda.driver.cuStreamIsCapturing, handle))


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise ArgumentError(f"A name must be text, not {name!r}.")
    return name


def points_to_host_memory(address: int) -> bool:
    """Whether the driver can follow `address`, which it does with a handle without checking."""
    if address % _POINTER_BYTES or not 0 < address < 2**63:
        return False
    # The kernel answers a bad address with an error, where reading it here would crash.
    reader, writer = os.pipe()
    try:
        os.write(writer, (ctypes.c_char * _POINTER_BYTES).from_address(address))
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
    return True


def _check_handle(handle: int) -> None:
    if handle in _DEFAULT_HANDLES:
        return
    reason = "it points to no host memory"
    if points_to_host_memory(handle):
        try:
            ask(cuda.driver.cuStreamIsCapturing, handle)
        except CudavizError as error:
            reason = str(error).rstrip(".")
        else:
            return
    raise ArgumentError(
        f"{handle:#x} is not a live CUDA stream: {reason}. "
        "Give a cudaStream_t of this process, not a stream's id."
    )


def _device_of(stream: Any, handle: int, check: bool) -> int:
    if isinstance(index := getattr(stream, "device_index", None), int):
        return index
    if check and handle not in _DEFAULT_HANDLES and not _is_capturing(handle):
        return device_of_context(int(ask(cuda.driver.cuStreamGetCtx, handle)))
    return int(_cupy().cuda.runtime.getDevice())


def _borrow(handle: int, device: int, keep: Any) -> Any:
    """A CuPy stream that uses `handle` without owning it, and keeps its owner alive."""
    streams = _cupy().cuda
    if hasattr(streams.Stream, "from_external"):
        inner = streams.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    else:
        inner = streams.ExternalStream(handle)
    inner.device_id, inner._lender = device, keep
    return inner


def _dimensions(size: Any) -> tuple[int, ...]:
    return (size,) if is_integer(size) else tuple(size)
