"""Fixes in RMM's terms."""

from cudaviz.analysis.advice.neutral import Advice
from cudaviz.analysis.advice.numpy import HOLDERS


class Rmm(Advice):
    library = "rmm"

    use_a_pool = "Give RMM a pool at the start, with `rmm.reinitialize(pool_allocator=True)`."
    smaller_pool = "give rmm.reinitialize() a smaller initial_pool_size and a maximum_pool_size"
    unseen_limit = "RMM's maximum_pool_size"
    leak = f"{HOLDERS} Keep only what you need: reduce it, or move it to the host."
