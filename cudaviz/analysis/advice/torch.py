"""Fixes in PyTorch's terms."""

from collections.abc import Mapping

from cudaviz.analysis.advice.neutral import Advice

_COST_OF_COMPILING = " Compiling can take a minute at first, so it pays only in a long run."


class PyTorch(Advice):
    library = "torch"
    packages = ("torch",)
    kernels = r"\b(at|at_cuda_detail|c10|torch)::|^triton_(poi|red|per|tem|for)_"
    placing_kernels = "direct_copy_kernel|FillFunctor|CatArrayBatchedCopy"
    reduction_kernels = r"at::native::reduce_kernel<"
    mapping_kernels = r"at::native::vectorized_elementwise_kernel<"
    mask_counting_kernels = (
        r"::write_indices<|::DeviceSelectSweepKernel<.*NonZero|::DeviceCompactInit"
    )
    mask_reading_kernels = r"::index_kernel_impl<"
    mask_writing_kernels = r"::index_put_kernel_impl<"
    emptying_function = "empty_cache"
    slow_calls: Mapping[str, str] = {
        r"torch\.utils\.data\._(try_)?get_data": (
            "The DataLoader's workers do not keep up. Raise `num_workers`, or make each sample "
            "cheaper to load."
        ),
        r"torch\.utils\.data": (
            "Let other processes prepare the batches while the GPU works: give the DataLoader "
            "`num_workers=8`, or as many as there are cores."
        ),
    }

    where, indices_of_mask = "torch.where", "`mask.nonzero(as_tuple=True)`"
    download = "Copy into a tensor made with `pin_memory=True`, by `copy_(..., non_blocking=True)`,"
    pin_upload = (
        "Use pinned host memory (`pin_memory=True` for a tensor or a DataLoader), and copy with "
        "`non_blocking=True`. Synchronise the stream before the host refills that memory."
    )
    pin_download = pin_both = (
        "Make a host tensor once with `pin_memory=True`, and copy by "
        "`copy_(..., non_blocking=True)`. Synchronise the stream before the host touches it again."
    )
    fuse = "Fuse the operations{at} with `torch.compile`"
    cost_of_fusing = _COST_OF_COMPILING
    starving_calls: Mapping[str, str] = {
        r"torch\.autograd\.grad$": (
            "The loop takes gradients with `torch.autograd.grad`, and `torch.compile` cannot "
            "differentiate those again. Write that derivative as a formula if you can, or give "
            "each call a larger batch."
        ),
        r"torch\.nn\.modules\._call_impl": (
            "The model's layers are too small to keep this GPU busy. Compile it with "
            '`torch.compile(model, mode="reduce-overhead")`, which replays its kernels as a graph.'
            " Begin each step with `torch.compiler.cudagraph_mark_step_begin()`, and clone any "
            "output that outlives its step."
            f"{_COST_OF_COMPILING} A larger batch also helps, but changes what training learns."
        ),
    }
    graph = "capture the loop's body with `torch.cuda.graph` and replay it"
    on_the_gpu = "on the GPU with tensors"
    keep_on_the_gpu = "do the host's step with tensors, without `.cpu()` or `.numpy()`"
    single_numbers = (
        "Work out single numbers on the host, with `math` in the place of `torch`, or make them "
        "all at once, from a tensor such as `torch.arange(n)`."
    )
    single_elements = (
        "Replace the loop with operations on whole tensors, such as slices or `torch.cumsum`. If "
        "each step needs the one before, fetch the tensors once with `.cpu()` and loop on the host."
    )
    use_a_pool = "Leave PyTorch's cache on: do not set PYTORCH_NO_CUDA_MEMORY_CACHING."
    emptied_inside = (
        "With `torch.backends.cudnn.benchmark`, PyTorch does so for each new shape: keep to a few "
        "shapes, or turn it off. It also does so when the GPU is full: use smaller batches."
    )
    benchmark = "`torch.utils.benchmark.Timer`"
    compile_cache = "If every run compiles, set TORCHINDUCTOR_CACHE_DIR to a folder that lasts."
    compile_once = (
        "Keep to a few shapes and settings: pad or round the sizes up, or pass `dynamic=True`. "
        "TORCH_LOGS=recompiles says what changed each time."
    )
    on_stream = "inside `with torch.cuda.stream(stream):`"
    new_stream = "with `torch.cuda.Stream()`, which does not block"
    wait_for_stream = "`stream.wait_stream(other)`"
    stream_for_thread = "as `with torch.cuda.stream(torch.cuda.Stream()):` inside its function"
    device_assert = "In PyTorch it is mostly an index or a label that is out of range."

    empty_cache = empty_stream_cache = "torch.cuda.empty_cache()"
    set_limit = unseen_limit = "torch.cuda.set_per_process_memory_fraction"
    own_memory = (
        "Free tensors or use smaller batches. Keep a loss by `.item()`, and evaluate under "
        "`torch.no_grad()`."
    )
    kept_graphs = (
        "Keep `.item()` of each number in `{name}`, or `.detach()` of each tensor. If no gradient "
        "is wanted, run the loop under `torch.no_grad()`."
    )
    trial_workspace = (
        "PyTorch gave this memory straight back, as it does after `torch.backends.cudnn.benchmark` "
        "has tried each algorithm. Turn that off if the peak matters more than the speed."
    )
    expandable_segments = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    # Without detach(), a copy on the host keeps the graph, and so the GPU's tensors.
    leak = (
        "Keep only what you need from each step: a number by .item(), or a copy by .detach().cpu()."
    )
