"""A hand-written recording with kernel lines, on a card whose limits are known."""

from support.sketch import MS, Sketch

H100 = dict(
    name="NVIDIA H100",
    total_bytes=80 << 30,
    major=9,
    minor=0,
    multiprocessors=132,
    threads_per_multiprocessor=2048,
    blocks_per_multiprocessor=32,
    registers_per_multiprocessor=65536,
    shared_bytes_per_multiprocessor=228 << 10,
    shared_bytes_per_block=227 << 10,
    reserved_shared_bytes=1024,
    cache_bytes=50 << 20,
    bytes_per_s=3_352_320_000_000,
    cycles_per_s=1_980_000_000,
    double_slowdown=2,
)
HOT_LINE = "total += x[i * stride + j];  // <img src=x onerror=alert(1)>"
STRIDED = [
    *(f"#define UNUSED_{number} {number}" for number in range(1, 11)),
    "void strided(const float* x, float* out, int stride) {",
    "    float total = 0;",
    "    for (int j = 0; j < stride; j++)",
    f"        {HOT_LINE}",
    "    out[i] = total;",
    "}",
]
ADD = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, "
    "std::array<char*, 3ul> >(int, at::native::CUDAFunctor_add<float>, std::array<char*, 3ul>)"
)


def sampled_kernels(**info):
    """A RawKernel, a library's kernel in one block, and an ElementwiseKernel with few samples."""
    sketch = Sketch("out = strided(x)\ny = x + out\nz = squared(y)").grow(1, 0, 1 << 30)

    def kernel(number, name, duration, texts, samples, blocks=4096, registers=32, local_bytes=0):
        shape = dict(grid_x=blocks, grid_y=1, grid_z=1, block_x=256, block_y=1, block_z=1)
        own = dict(process=0, function=number)
        sketch.launch(
            number, duration, kernel=name, registers=registers, shared_bytes=0, **shape | own
        )
        sketch.add("functions", id=number, process=0, kernel=name, local_bytes=local_bytes)
        for part, lines in texts.items():
            for line, source in enumerate(lines, 1):
                sketch.add("kernel_sources", part=part, line_number=line, source=source, **own)
        for part, line, stall, count in samples:
            seen = dict(part=part, line_number=line, stall=stall, samples=count)
            sketch.add("kernel_samples", start_ns=sketch.now, end_ns=sketch.now, **seen | own)

    hot = [("code", 14, "long_scoreboard", 900), ("code", 15, "selected", 100)]
    kernel(1, "strided", 80 * MS, dict(code=STRIDED), hot, registers=128, local_bytes=256)
    kernel(2, ADD, 30 * MS, {}, [(None, None, "long_scoreboard", 300)], blocks=1)
    texts = dict(preamble=["#define SQUARE(v) v * v"], operation=["z = SQUARE(y)"])
    rough = [("operation", 1, "wait", 10), (None, None, "long_scoreboard", 30)]
    kernel(3, "squared", 4 * MS, texts, rough)
    return sketch.sync(3).tables(**dict(devices=(H100,)) | info)
