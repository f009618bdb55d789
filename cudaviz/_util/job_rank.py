"""Which process of a parallel job this is, as its launcher says."""

import os

# torchrun, Open MPI, MPICH and its kin, PMIx, srun. srun comes last, as it often starts the others.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")


def job_rank() -> int | None:
    """This process's rank, or None if no launcher started it."""
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)
