// The account of the time whose events are dropped. It does for one process what trace/account.py
// and trace/host_time.py do, which give the reasons, and a test holds the two equal.
#pragma once

#include "frames/table.h"

namespace cudaviz {

// Consecutive batches.
using Batches = std::vector<const Batch*>;

class DroppedTime {
 public:
  // `events` has all that lies in the span.
  void add(const Batches& events, TimeSpan span, int32_t process, bool is_gpu_unseen);
  // The frame `dropped_time`.
  Table rows(int32_t process) const;

 private:
  struct Totals {
    int64_t duration_ns = 0, host_ns = 0;
  };

  // By part and stack.
  std::map<std::pair<int8_t, int32_t>, Totals> totals_;
  TimeSpan span_;
};

// How long at least one launch or copy was running.
int64_t busy_ns(const Batches& events);

}  // namespace cudaviz
