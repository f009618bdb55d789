from . import dask as dask, errors as errors
from ._recording import Recording as Recording, record as record
from ._trace import Trace as Trace, demo as demo, diff as diff, load as load, merge as merge
from ._version import __version__ as __version__
from .capture.core.ranges import range as range
from .cuda_api.contexts import Context as Context
from .cuda_api.streams import Stream as Stream
from .debugging.assertions.prelude import get_include as get_include
from .debugging.registry import registry as registry
from .errors import (
    ArgumentError as ArgumentError,
    CudavizError as CudavizError,
    CudavizWarning as CudavizWarning,
    DeviceAssertionError as DeviceAssertionError,
    RecordingError as RecordingError,
    TraceFormatError as TraceFormatError,
)
from .frontends.ipython.magics import (
    load_ipython_extension as load_ipython_extension,
    unload_ipython_extension as unload_ipython_extension,
)
from .inspection.holders import holders as holders
from .inspection.ledger import ledger as ledger
from .views.diff import Diff as Diff
