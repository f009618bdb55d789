"""Fixes that name no library. A library's subclass replaces those that it can say better."""

from collections.abc import Mapping


class Advice:
    """A phrase that starts in lower case goes inside a rule's sentence."""

    library: str | None = None
    # What tells its work in a trace: the packages of a stack, and a pattern in a kernel's name.
    packages: tuple[str, ...] = ()
    kernels: str | None = None
    # A pattern in the names of kernels whose calls the library can neither fuse nor capture.
    opaque_kernels: str | None = None
    # Patterns in the names of kernels that have a thread for each element, that take only Python's
    # numbers, that fusing takes away, and that only put data in place.
    elementwise_kernels: str | None = None
    plain_number_kernels: str | None = None
    fusable_kernels: str | None = None
    placing_kernels: str | None = None
    # A pattern in the names of kernels that may have been given a number of 64 bits.
    wide_number_kernels: str | None = None
    # Patterns in the names of kernels that reduce an array, that do too little arithmetic to be
    # bound by it, and that are given bare addresses and write one new array from whole others.
    reduction_kernels: str | None = None
    light_kernels: str | None = None
    mapping_kernels: str | None = None
    # Patterns in the names of kernels that count a boolean mask, that read through one, and that
    # write through one.
    mask_counting_kernels: str | None = None
    mask_reading_kernels: str | None = None
    mask_writing_kernels: str | None = None
    # The library's Python functions that fusing reaches into, and the one that empties its cache.
    fusable_calls = ".*"
    emptying_function: str | None = None
    # The fix for host time in a call, by a pattern in its "package.function".
    slow_calls: Mapping[str, str] = {}

    where = "where"
    indices_of_mask = "its indices"
    download = "Copy into pinned memory without blocking"
    pin_download = pin_upload = pin_both = (
        "Make a buffer of pinned host memory once, and copy without blocking. Synchronise the "
        "stream before the host touches it again."
    )
    fuse = "Fuse the operations{at} into one kernel"
    # What fusing costs, in time or in the result.
    cost_of_fusing = ""
    # The fix for a loop of short kernels, by a pattern in a "package.function" that it calls.
    starving_calls: Mapping[str, str] = {}
    graph = "capture the loop's body in a CUDA graph and replay it"
    small_on_the_host = ""
    on_the_gpu = "on the GPU"
    keep_on_the_gpu = (
        "copy the arrays to the device once, before the loop, and pass those device arrays in"
    )
    upload_once = "Upload it once, before the loop, and use that array in each round."
    single_numbers = "Work out single numbers on the host, with `math`, and pass on the result."
    single_elements = (
        "Replace the loop with operations on whole arrays. If each step needs the one before, "
        "fetch the arrays once and loop on the host."
    )
    reuse_buffers = (
        "Make its buffers, or the plan or other object that holds them, once before the loop, and "
        "use them again."
    )
    use_a_pool = f"Allocate from a memory pool. {reuse_buffers}"
    # Where the library has a reason of its own to empty its cache inside a call.
    emptied_inside: str | None = None
    benchmark = "your library's benchmarking tool"
    compile_cache = "If every run compiles, keep the source the same and cache the result on disk."
    compile_once = (
        "Keep to a few shapes and settings: pad or round the sizes up to one of a few, and cut the "
        "result down."
    )
    # For a reduction of the library's that has too few results to fill the card.
    wider_reduction = (
        "Reduce in two steps: split the long axis into about 1,000 rows, reduce each row, and then "
        "reduce those results."
    )
    # In its place, for the kernels with a pattern in their names.
    variance_kernels, wider_variance = "$^", ""
    more_shared_memory = (
        "raise the kernel's limit before the launch, by setting its attribute "
        "`MAX_DYNAMIC_SHARED_SIZE_BYTES` to {size}"
    )
    fewer_registers = "compile it with `--maxrregcount={registers}`"
    on_stream = "on a stream of its own"
    new_stream = "as non-blocking"
    wait_for_stream = "an event"
    stream_for_thread = "created inside the thread's function"
    # For a failed assertion in any kernel, and in one whose source may be the user's.
    device_assert = own_device_assert = ""

    empty_cache = empty_stream_cache = "the allocator's function that empties its cache"
    # The whole call, for a user who has another library's error and no pool at hand.
    empty_default_cache: str | None = None
    # How to start with a smaller pool, for an allocator whose cache no call frees.
    smaller_pool: str | None = None
    # Where results that were kept hold their graphs, with the `name` of their container.
    kept_graphs = "Keep only numbers in `{name}`, without their graphs."
    # For a limit that the trace knows, with the `size` that would do, and for one that it does not.
    set_limit, unseen_limit = "{size:,} bytes would do", "its maximum"
    # What stops segments from being split, where the allocator has such a setting.
    expandable_segments: str | None = None
    # Where the library's own allocator, which cudaviz does not follow, has run out.
    own_memory = "Free what other libraries hold and empty their caches, or use smaller batches."
    librarys_cache = "A library keeps these for itself. Clear its cache, or bound it."
    # Where the library has given a large temporary block straight back to the driver.
    trial_workspace: str | None = None
    # How to do without the copy that a function makes, by the function's name.
    in_place: Mapping[str, str] = {}
    leak = "Keep only what you need from each step: reduce it, or copy a slice of it."
    host_leak = leak
    # Where a cell's reruns have a cause of their own.
    rerun_leak: str | None = None
