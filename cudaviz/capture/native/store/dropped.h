// What the events that went to keep a bound added up to.
#pragma once

#include "store/dropped_memory.h"
#include "store/dropped_time.h"

namespace cudaviz {

struct Dropped {
  int64_t events = 0, until_ns = 0;
  int64_t launches = 0, kernel_ns = 0, copies = 0, copy_bytes = 0, busy_ns = 0, syncs = 0;
  DroppedMemory memory;
  DroppedTime time;

  // `later` has the kept events that begin before `oldest` ends.
  void add_work(const Batch& oldest, const Batches& later);
  // The frames `baseline`, `dropped_time` and `dropped_peaks`.
  void add_frames(Batch& batch, int32_t process) const;
  // By the names of info.Dropped.
  std::map<std::string, int64_t> figures() const;
};

}  // namespace cudaviz
