#include "debugging/probes.h"

#include "core/process.h"
#include "cuda/handles.h"

namespace cudaviz::probes {

int launch(uintptr_t function, unsigned blocks, unsigned threads, uintptr_t stream,
           std::string_view argument) {
  ScopedIncrement quiet(this_thread().quiet);
  void* parameters[] = {const_cast<char*>(argument.data())};
  auto queue = reinterpret_cast<CUstream>(stream);
  return driver.cuLaunchKernel(reinterpret_cast<CUfunction>(function), blocks, 1, 1, threads, 1, 1,
                               0, queue, parameters, nullptr);
}

int record(uintptr_t event, uintptr_t stream) {
  ScopedIncrement quiet(this_thread().quiet);
  return driver.cuEventRecord(reinterpret_cast<CUevent>(event), reinterpret_cast<CUstream>(stream));
}

std::pair<int64_t, int64_t> stream_and_context(uintptr_t stream) {
  ScopedIncrement quiet(this_thread().quiet);
  auto queue = reinterpret_cast<CUstream>(stream);
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  if (queue != CU_STREAM_LEGACY && (driver.cuStreamIsCapturing(queue, &capture) || capture)) {
    return {kUnknown, kUnknown};
  }
  handles::Identity identity = handles::stream_in_current_context(queue);
  return {identity.id, identity.context};
}

uint64_t fingerprint(uintptr_t address, size_t words, size_t step) {
  const auto* data = reinterpret_cast<const uint32_t*>(address);
  uint64_t sum = 0;
  for (size_t index = 0; index < words; index += step)
    sum += uint64_t{data[index]} * (2 * index + 1);
  return sum;
}

}  // namespace cudaviz::probes
