"""Fixes in JAX's terms."""

from cudaviz.analysis.advice.neutral import Advice
from cudaviz.analysis.advice.numpy import HOLDERS


class Jax(Advice):
    library = "jax"
    packages = ("jax", "jaxlib")

    where = "jnp.where"
    fuse = "Put the operations{at} in one function under `jax.jit`"
    graph = "move the loop into it with `jax.lax.scan`"
    on_the_gpu = "on the GPU with `jax.numpy`"
    keep_on_the_gpu = (
        "upload it once with `jax.device_put`, and do the host's step with `jax.numpy`"
    )
    benchmark = "`%timeit` around `.block_until_ready()`, after one call"
    compile_cache = "If every run compiles, set JAX_COMPILATION_CACHE_DIR to a folder that lasts."
    compile_once = (
        "Call `jax.jit` once, outside the loop. Keep to a few shapes and static arguments: pad or "
        "round the sizes up to one of a few, and cut the result down."
    )

    smaller_pool = (
        "set XLA_PYTHON_CLIENT_PREALLOCATE=false, or XLA_PYTHON_CLIENT_MEM_FRACTION, before JAX "
        "starts"
    )
    unseen_limit = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    own_memory = (
        "Free arrays or use smaller batches, and let `jax.jit` reuse its inputs with "
        "`donate_argnums`. JAX takes no more of the GPU than XLA_PYTHON_CLIENT_MEM_FRACTION."
    )
    leak = f"{HOLDERS} Keep only what you need: reduce it, or fetch it with jax.device_get()."
