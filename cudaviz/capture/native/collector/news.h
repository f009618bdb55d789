// The little that the sources in Python need to hear of the events, kept until they next ask.
#pragma once

#include <deque>

#include "decoding/decoder.h"

namespace cudaviz {

struct News {
  // The latest that have ended. There are more of them while a failed assertion looks for its own.
  std::deque<WorkRecord> kernels;
  // How many of the last of them ended while an assertion had failed.
  size_t suspects = 0;
  // Those of the user's that were launched for the first time.
  std::vector<FunctionRecord> functions;
  // Any that ran for long enough for their code to matter.
  std::set<int32_t> long_functions;
  std::vector<RefusalRecord> refusals;
  std::vector<Place> places;
  // Each pool and device on which memory was mapped.
  std::set<std::pair<Pool, int16_t>> mappings;
  // When each child process was last seen with a CUDA context, by its pid.
  std::map<int32_t, int64_t> gpu_children;
  // What went wrong inside the collector.
  std::string failure;

  void add(const Drain& drain, const Decoder::Decoded& decoded, bool has_failed_assertion);
};

// What narrows a fatal fault or a failed fork down. It grows with the whole recording.
struct Clues {
  // The latest kernels for which the GPU gave no times.
  std::deque<WorkRecord> untimed;
  // By id: what was launched there before this time has finished.
  std::map<int64_t, int64_t> waited_streams, waited_contexts;
  // Of the first CUDA call that has one.
  uint32_t first_stack = 0;

  void add(const Drain& drain, const Decoder::Decoded& decoded);
};

}  // namespace cudaviz
