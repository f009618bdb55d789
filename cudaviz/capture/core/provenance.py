"""What a recording says of the machine and the program that it was made on."""

import os
import platform
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from cudaviz._version import __version__
from cudaviz.capture.core import cells
from cudaviz.capture.core.source import SourceContext
from cudaviz.capture.driver import cuda, gpus
from cudaviz.trace.info import TraceInfo

# torchrun, Open MPI, MPICH and its kin, PMIx, srun. srun comes last, as it often starts the others.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")


class Provenance:
    def __init__(self) -> None:
        self._has_gpu = gpus.why_no_gpu() is None
        self._title = program_name()
        self._rank, machine = job_rank(), gpus.machine()
        self._versions = dict(
            cudaviz=__version__, python=platform.python_version(), numpy=np.__version__
        )
        if machine.driver and machine.cuda:
            self._versions |= dict(driver=machine.driver, cuda="{}.{}".format(*machine.cuda))
        # CUDA's order and choice of GPUs can differ from NVML's, and is known only once it runs.
        self._devices: tuple[dict[str, Any], ...] | None = None
        self._cards: list[int] | None = None

    def update(self, *, has_context: bool) -> bool:
        """Returns whether the process's row has changed."""
        if has_context and self._devices is None:
            self._devices = ()
            with suppress(cuda.CudaError):
                self._devices, self._cards = cuda.describe_devices(), cuda.card_numbers()
                return True
        return False

    def info(self, context: SourceContext) -> TraceInfo:
        return TraceInfo(
            source="cupy" if self._has_gpu or self._devices else "numpy",
            title=self._title,
            lacks=dict(context.lacks),
            devices=tuple(
                device | context.devices.get(index, {})
                for index, device in enumerate(self._devices or ())
            ),
            versions=self._versions | context.versions,
            rank=self._rank,
            cell_starts_ns=tuple(cells.starts_ns),
        )

    def process_row(self) -> dict[str, Any]:
        return dict(
            id=os.getpid(),
            pid=os.getpid(),
            name=self._title,
            host=platform.node(),
            gpus=self._cards,
        )


def program_name() -> str | None:
    if cells.shell():
        path = os.environ.get("JPY_SESSION_NAME", "")
        path = path if path.endswith(".ipynb") else ""
    else:
        path = sys.argv[0] if sys.argv and not sys.argv[0].startswith("-") else ""
    return os.path.basename(path).encode(errors="replace").decode() or None


def job_rank() -> int | None:
    """This process's rank, or None if no launcher started it."""
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)
