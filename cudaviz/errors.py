"""The exceptions and the warning that cudaviz raises."""


class CudavizError(Exception):
    """Base of every error that cudaviz raises."""


class TraceFormatError(CudavizError):
    """A file cannot be read as a trace."""


class RecordingError(CudavizError):
    """A recording cannot be started or read as asked."""


class ArgumentError(CudavizError, ValueError):
    """An argument has a value that cudaviz cannot use."""


class DeviceAssertionError(CudavizError):
    """An `assert` failed in a kernel. Raised instances are also CuPy `CUDARuntimeError`s."""


class CudavizWarning(UserWarning):
    """Recording had to stop or lost something. The user's program is unaffected."""
