"""The program in cudaviz's demo recording: an image pipeline with three planted mistakes."""

import cupy as cp
import cupyx
import numpy as np

import cudaviz

SIZE, FRAMES, BINS = 4096, 12, 256

histogram = cp.RawKernel(
    r"""
extern "C" __global__ void histogram(const float* image, int size, int* counts, int bins) {
    int x = blockIdx.x * blockDim.x + threadIdx.x;
    int y = blockIdx.y * blockDim.y + threadIdx.y;
    int bin = image[y * size + x] * bins;
    assert(bin < bins);
    atomicAdd(&counts[bin], 1);
}""",
    "histogram",
)


def night_sky() -> cp.ndarray:
    y, x = cp.mgrid[:SIZE, :SIZE].astype(cp.float32) / SIZE
    stars = ((0.3, 0.35, 0.012), (0.7, 0.6, 0.03), (0.2, 0.8, 0.004))
    return sum(1.6 * cp.exp(-((x - a) ** 2 + (y - b) ** 2) / width) for a, b, width in stars)


class Pipeline:
    def __init__(self) -> None:
        self.upload = cudaviz.Stream("upload")
        self.compute = cudaviz.Stream("compute")
        self.download = cudaviz.Stream("download")
        self.camera = cupyx.empty_pinned((SIZE, SIZE), np.float32)
        self.display = cupyx.empty_pinned((SIZE, SIZE), np.float32)
        night_sky().get(out=self.camera)
        self.previews: list[cp.ndarray] = []

    def run(self) -> None:
        with cudaviz.range("denoise"):
            self.denoise()
        with cudaviz.range("archive"):
            self.archive()
        with cudaviz.range("statistics"):
            self.statistics()

    def denoise(self) -> None:
        with self.compute:
            calibration = cp.eye(SIZE, dtype=cp.float32)
            low_pass = cp.linspace(1, 0, SIZE // 2 + 1, dtype=cp.float32)
        with self.upload:
            buffers = cp.empty((2, SIZE, SIZE), cp.float32)
        released = [self.compute.record(), self.compute.record()]
        for frame in range(FRAMES):
            slot = frame % 2
            released[slot].synchronize()
            buffers[slot].set(self.camera, stream=self.upload)
            self.compute.wait_event(self.upload.record())
            with self.compute:
                spectrum = cp.fft.rfft2(buffers[slot]) * low_pass
                smooth = cp.fft.irfft2(spectrum)
                image = calibration @ smooth
            released[slot] = self.compute.record()
            self.download.wait_event(released[slot])
            image.get(stream=self.download, out=self.display, blocking=False)
            self.previews.append(image[::64, ::64])
        self.download.synchronize()
        self.image = image

    def archive(self) -> None:
        stored = np.empty((SIZE, SIZE), np.float32)
        with self.compute:
            for gamma in (0.5, 1.0, 1.5, 2.0):
                corrected = cp.abs(self.image) ** gamma
                corrected.get(out=stored)

    def statistics(self) -> None:
        with self.compute:
            counts = cp.zeros(BINS, cp.int32)
            clipped = cp.clip(self.image, 0, 1)
            arguments = (clipped, np.int32(SIZE), counts, np.int32(BINS))
            histogram((SIZE // 16, SIZE // 16), (16, 16), arguments)
            counts.get()
