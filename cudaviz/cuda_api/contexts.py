"""`cudaviz.Context`: a thin handle on a CUDA context."""

from typing import Any, Self

from cudaviz._util.units import is_integer
from cudaviz.capture import _native
from cudaviz.capture.core import lifecycle
from cudaviz.capture.driver import cuda
from cudaviz.capture.driver.cuda import ask, device_of_context, ready_driver, visiting
from cudaviz.cuda_api.streams import checked_name, context_of
from cudaviz.errors import ArgumentError, CudavizError

_USER = "cudaviz.Context"

# By context id, as several Context objects may stand for one context, and handles are reused.
_names: dict[int, tuple[int, str]] = {}
_created: set[int] = set()
_destroyed: set[int] = set()


class Context:
    """A CUDA context. `with` pushes it and pops it. CuPy's arrays belong in the primary one."""

    _handle: int
    _id: int
    _device: int
    _retained: bool
    _released = False

    def __init__(self) -> None:
        raise ArgumentError(
            "Get a context from Context.current(), Context.primary(device), "
            "Context.create(device) or Context.of(stream)."
        )

    @classmethod
    def _from_handle(cls, handle: Any, *, retained: bool = False) -> Self:
        self = cls.__new__(cls)
        self._handle, self._retained = int(handle), retained
        self._id = int(ask(cuda.driver.cuCtxGetId, self._handle))
        self._device = device_of_context(self._handle)
        return self

    @classmethod
    def current(cls) -> Self | None:
        """This thread's context, or None if it has none. Asking creates none."""
        handle = ask(ready_driver(_USER).cuCtxGetCurrent)
        return cls._from_handle(handle) if int(handle) else None

    @classmethod
    def primary(cls, device: Any = 0) -> Self:
        """Retain the context that CuPy and PyTorch use on a device. It is not made current."""
        driver = ready_driver(_USER)
        handle = cuda.checked(driver.cuDevicePrimaryCtxRetain(_driver_device(device)))
        return cls._from_handle(handle, retained=True)

    @classmethod
    def create(cls, device: Any = 0) -> Self:
        """A new context, which lives until `destroy()`. It is not made current."""
        driver = ready_driver(_USER)
        # cuda-bindings 13 added a first argument, and with it dropped the numbered variants.
        parameters = () if hasattr(driver, "cuCtxCreate_v3") else (None,)
        handle = cuda.checked(driver.cuCtxCreate(*parameters, 0, _driver_device(device)))
        cuda.checked(driver.cuCtxPopCurrent())
        self = cls._from_handle(handle)
        _created.add(self._id)
        return self

    @classmethod
    def of(cls, stream: Any) -> Self:
        """The context of a cudaviz, CuPy or PyTorch stream, or of a raw handle."""
        return cls._from_handle(context_of(stream))

    @property
    def id(self) -> int:
        """The number in a trace's `context` columns. Unlike `ptr`, it is never reused."""
        return self._id

    @property
    def ptr(self) -> int:
        """The raw `CUcontext`."""
        return self._handle

    @property
    def device_index(self) -> int:
        return self._device

    @property
    def api_version(self) -> int:
        """The version of the driver API that made the context, such as 3020."""
        return int(ask(cuda.driver.cuCtxGetApiVersion, self._live_handle()))

    @property
    def name(self) -> str | None:
        """The label of the context's lanes."""
        return _names[self._id][1] if self._id in _names else None

    @name.setter
    def name(self, name: str) -> None:
        handle = self._live_handle()
        _names[self._id] = handle, checked_name(name)
        if lifecycle.current():
            _native.name_context(handle, name)

    def __enter__(self) -> Self:
        cuda.checked(cuda.driver.cuCtxPushCurrent(self._live_handle()))
        return self

    def __exit__(self, *exception: object) -> None:
        # Destroying the current context pops it.
        if self._id not in _destroyed:
            cuda.checked(cuda.driver.cuCtxPopCurrent())

    def destroy(self) -> None:
        """Destroy a created context, or release what `primary()` retained. Repeats do nothing."""
        if self._id in _created:
            cuda.checked(cuda.driver.cuCtxDestroy(self._handle))
            _created.discard(self._id)
            self._forget()
        elif self._retained:
            device = _driver_device(self._device)
            cuda.checked(cuda.driver.cuDevicePrimaryCtxRelease(device))
            self._retained, self._released = False, True
            if not ask(cuda.driver.cuDevicePrimaryCtxGetState, device)[1]:
                self._forget()
        elif self._id not in _destroyed and not self._released:
            raise CudavizError(
                f"{self!r} belongs to the library that made it, which may still use it. "
                "Only destroy what Context.create() or Context.primary() returned."
            )

    def can_access_peer(self, peer: "Context") -> bool:
        """Whether the hardware lets kernels in this context use `peer`'s memory."""
        devices = _driver_device(self._device), _driver_device(_as_context(peer)._device)
        return bool(ask(cuda.driver.cuDeviceCanAccessPeer, *devices))

    def enable_peer_access(self, peer: "Context") -> None:
        """Let kernels in this context use `peer`'s memory. The other direction is separate."""
        self._change_peer_access(peer, "enable", cuda.driver.cuCtxEnablePeerAccess, 0)

    def disable_peer_access(self, peer: "Context") -> None:
        self._change_peer_access(peer, "disable", cuda.driver.cuCtxDisablePeerAccess)

    def _change_peer_access(self, peer: "Context", verb: str, call: Any, *flags: int) -> None:
        peer_handle = _as_context(peer)._live_handle()
        results = cuda.driver.CUresult
        with visiting(self._live_handle()):
            (result,) = call(peer_handle, *flags)
        if result in (
            results.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
            results.CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
        ):
            return
        if result != results.CUDA_SUCCESS and not self.can_access_peer(peer):
            raise CudavizError(
                f"Cannot {verb} peer access from device {self._device} to device {peer._device} "
                f"({result.name}). It needs two GPUs with a direct link: see can_access_peer()."
            )
        cuda.checked((result,))

    def _live_handle(self) -> int:
        if self._id in _destroyed:
            raise CudavizError(f"{self!r} cannot be used any more. Make another context.")
        return self._handle

    def _forget(self) -> None:
        _destroyed.add(self._id)
        _names.pop(self._id, None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Context) and self._id == other._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        state = ", destroyed" if self._id in _destroyed else ""
        return f"<cudaviz.Context {self._id}{name} on device {self._device}{state}>"


def named_contexts() -> dict[int, str]:
    """The names of the contexts that are alive, by handle."""
    return {handle: name for handle, name in list(_names.values()) if name}


def _as_context(peer: object) -> Context:
    if not isinstance(peer, Context):
        raise ArgumentError(f"A peer is a Context, such as Context.primary(1), not {peer!r}.")
    return peer


def _driver_device(device: Any) -> Any:
    index = getattr(device, "id", device)
    count = ask(cuda.driver.cuDeviceGetCount)
    if not is_integer(index) or not 0 <= index < count:
        raise ArgumentError(
            f"There is no device {device!r}. Give a cupy.cuda.Device, or an index below {count}."
        )
    return ask(cuda.driver.cuDeviceGet, int(index))
