"""Occupancy beside CUDA's own calculator, which is a header that needs no GPU."""

import itertools
import subprocess
from importlib.metadata import distribution

import pytest
from support.sampled_kernels import H100

from cudaviz.analysis.kernels.cards import occupancy

CALCULATOR = r"""
#include <cuda_occupancy.h>
#include <iostream>
int main() {
  cudaOccDeviceProp card;
  cudaOccFuncAttributes kernel;
  cudaOccDeviceState state;
  card.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.warpSize = 32, card.numSms = 1, card.sharedMemPerBlock = 48 << 10;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.numBlockBarriers = 1;
  int threads;
  while (std::cin >> card.computeMajor >> card.computeMinor >> card.maxThreadsPerMultiprocessor
         >> card.sharedMemPerMultiprocessor >> card.reservedSharedMemPerBlock >> threads
         >> kernel.numRegs >> kernel.maxDynamicSharedSizeBytes >> state.carveoutConfig) {
    card.sharedMemPerBlockOptin = card.sharedMemPerMultiprocessor - card.reservedSharedMemPerBlock;
    cudaOccResult fit;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&fit, &card, &kernel, &state, threads,
                                                kernel.maxDynamicSharedSizeBytes)) return 1;
    std::cout << fit.activeBlocksPerMultiprocessor << "\n";
  }
}"""
KEYS = (
    "major",
    "minor",
    "threads_per_multiprocessor",
    "shared_bytes_per_multiprocessor",
    "reserved_shared_bytes",
)
# With the most blocks on a multiprocessor.
CARDS = {
    (7, 0, 2048, 96 << 10, 0): 32,
    (7, 5, 1024, 64 << 10, 0): 16,
    (8, 0, 2048, 164 << 10, 1024): 32,
    (8, 6, 1536, 100 << 10, 1024): 16,
    (8, 9, 1536, 100 << 10, 1024): 24,
    (9, 0, 2048, 228 << 10, 1024): 32,
    (10, 0, 2048, 228 << 10, 1024): 32,
    (12, 0, 1536, 100 << 10, 1024): 24,
}
LAUNCHES = list(
    itertools.product(
        (1, 33, 96, 256, 640, 1024), (8, 33, 64, 168, 255), (0, 100, 9000, 50_000), (-1, 0, 30, 100)
    )
)


@pytest.mark.slow
def test_it_agrees_on_every_architecture(tmp_path):
    headers = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    program = tmp_path / "calculator"
    subprocess.run(
        ["c++", f"-I{headers}", "-xc++", "-", "-o", program],
        input=CALCULATOR,
        text=True,
        check=True,
    )
    cases = list(itertools.product(CARDS, LAUNCHES))
    asked = "\n".join(" ".join(map(str, card + launch)) for card, launch in cases)
    answers = subprocess.run([program], input=asked, text=True, capture_output=True, check=True)
    wrong = []
    for (card, (*launch, wish)), answer in zip(cases, answers.stdout.split(), strict=True):
        limits = H100 | dict(zip(KEYS, card, strict=True), blocks_per_multiprocessor=CARDS[card])
        if occupancy(limits, *launch, None if wish < 0 else wish).blocks != int(answer):
            wrong.append((card, launch, wish, answer))
    assert wrong == []


@pytest.mark.parametrize(
    ("launch", "share", "limit"),
    [
        ((256, 32, 0), 1, None),
        ((32, 32, 0), 0.5, "block size"),
        ((256, 128, 0), 0.25, "registers"),
        ((256, 32, 100_000), 0.25, "shared memory"),
    ],
)
def test_what_limits_it(launch, share, limit):
    assert occupancy(H100, *launch)[1:] == (share, limit)
