"""Fixes in CuPy's terms."""

from collections.abc import Mapping

from cudaviz.analysis.advice.neutral import Advice
from cudaviz.analysis.advice.numpy import HOLDERS, NumPy

_PIN = (
    "Make a pinned array once, as `host = cupyx.empty_pinned(shape, dtype)`, and copy with `{}`. "
    "Synchronise the stream before the host touches it again."
)


class CuPy(Advice):
    library = "cupy"
    packages = ("cupy", "cupyx", "cupy_backends")
    kernels = r"^cupyx?_"
    # cuBLAS, cuSOLVER, cuSPARSE and cuRAND, which raise NotImplementedError in a capture.
    opaque_kernels = (
        r"^(?!cupyx?_).*((?i:cublas|cusolver|cusparse|curand)|cutlass|xmma|nvjet|gem[mv]|ger_kernel"
        r"|(dot|nrm2|asum|axpy|scal)_kernel|getrf|potrf|geqr|trs[mv]|syr[k2]|gen_sequenced)"
    )
    # A ufunc's name ends in its operands' types, where a Python number's has no size.
    elementwise_kernels = r"^cupy_(\w+__\w+|fill)$"
    plain_number_kernels = r"^cupy_\w+__((float|int|complex)_)+[a-z]+\d*$"
    fusable_kernels = r"^cupy_(?!copy__)\w+__\w+$|^cupy_(where|clip|sum|prod|max|min)$"
    placing_kernels = r"^cupy_(copy__|fill$|concatenate)"
    wide_number_kernels = r"^cupy_\w+__(\w+_)?(float|complex|int|[a-z]+(64|128))_"
    reduction_kernels = (
        r"^cupy_(cub_)?(nan_?)?(sum|prod|mean|var|min|max|arg(min|max)|any|all|count_nonzero)"
        r"(?!\w*__)(_\w+)?$|^void cub::.*Device(Segmented)?ReduceKernel<"
    )
    light_kernels = (
        r"^cupy_((copy|add|subtract|multiply|true_divide|negative|absolute|square|where|m\w\wimum)__"
        r"|(fill|sum|mean|min|max)$)"
    )
    mask_counting_kernels = r"^cupy_(scan_naive|bsum_shfl)"
    mask_reading_kernels = r"^cupy_(getitem_mask|nonzero)"
    mask_writing_kernels = r"^cupy_scatter_update_mask"
    fusable_calls = "|where|clip|sum|prod|a?max|a?min|around|round|angle|real|imag|dot|matmul"

    where, indices_of_mask = "cp.where", "`cp.nonzero(mask)`"
    download = "Copy into pinned memory with `.get(out=cupyx.empty_pinned(...), blocking=False)`"
    pin_download = _PIN.format(".get(out=host, blocking=False)")
    pin_upload = _PIN.format(".set(host)")
    pin_both = _PIN.format(".set(host)` and `.get(out=host, blocking=False)")
    fuse = "Fuse the elementwise operations{at} with `cp.fuse` or `cp.ElementwiseKernel`"
    cost_of_fusing = " Fusing can change the last digits."
    graph = "capture the loop's body in a CUDA graph with `stream.begin_capture()` and replay it"
    small_on_the_host = "Arrays of a few thousand values are quicker with NumPy or SciPy."
    on_the_gpu = "on the GPU with CuPy"
    keep_on_the_gpu = (
        "upload it once with `cp.asarray`, and do the host's step with `cupy` or `cupyx.scipy`"
    )
    upload_once = "Upload it once with `cp.asarray`, before the loop, and pass that array on."
    single_numbers = (
        "Work out single numbers on the host, with `math` in the place of `cp`, or make them all "
        "at once, from an array such as `cp.arange(n)`."
    )
    single_elements = (
        "Replace the loop with operations on whole arrays, such as slices or `cp.cumsum`. If each "
        "step needs the one before, fetch the arrays once with `.get()` and loop on the host."
    )
    use_a_pool = (
        "Leave CuPy's pool on, or put it back with "
        "`cp.cuda.set_allocator(cp.get_default_memory_pool().malloc)`."
    )
    benchmark = "`cupyx.profiler.benchmark`"
    compile_cache = (
        "CuPy caches compiled kernels on disk. If every run compiles, keep the source the same and "
        "CUPY_CACHE_DIR on a disk that lasts."
    )
    wider_reduction = (
        "CuPy gives each result of a reduction one block at most. Reduce in two steps, as in "
        "`x.reshape(1000, -1, *x.shape[1:]).sum(1).sum(0)` for the first axis, with any number "
        "near 1,000 that divides the long axis. If none does, take a sum or a mean of floats as a "
        "matrix product, such as `cp.ones(len(x), x.dtype) @ x`."
    )
    variance_kernels = "^cupy_(nan)?var"
    wider_variance = (
        "CuPy works out each variance in one block. `(abs(x - x.mean()) ** 2).mean()` uses the "
        "whole card, and its root is the standard deviation. Along an axis, take each mean as a "
        "matrix product with a vector of ones."
    )
    more_shared_memory = "set `kernel.max_dynamic_shared_size_bytes = {size}` before the launch"
    fewer_registers = 'compile it with `options=("--maxrregcount={registers}",)`'
    on_stream = "inside `with stream:`"
    new_stream = "with `cp.cuda.Stream(non_blocking=True)`"
    wait_for_stream = "`stream.wait_event(other.record())`"
    stream_for_thread = (
        "as `with cp.cuda.Stream(non_blocking=True):` inside the thread's function, or set "
        "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM=1 before importing CuPy"
    )
    own_device_assert = (
        "If CuPy builds this kernel from your source, compile it while cudaviz is recording with "
        "assertions on, and a failure shows its line."
    )

    empty_cache, empty_stream_cache = "the pool's free_all_blocks()", "free_all_blocks(stream)"
    empty_default_cache = (
        "cupy.get_default_memory_pool().free_all_blocks(), or that of your own pool"
    )
    set_limit = "pool.set_limit(size={size:_}), or CUPY_GPU_MEMORY_LIMIT"
    in_place: Mapping[str, str] = {"sort": "sort in place with `array.sort()`, which makes no copy"}
    librarys_cache = (
        "A library keeps these for itself, as CuPy does the work areas of 16 FFT plans a thread. "
        "cupy.fft.config.get_plan_cache().clear() frees them, and set_memsize() bounds them."
    )
    leak = (
        f"{HOLDERS} Keep only what you need: reduce it, move it to the host with .get(), or "
        ".copy() a slice of it."
    )
    host_leak, rerun_leak = NumPy.leak, NumPy.rerun_leak
