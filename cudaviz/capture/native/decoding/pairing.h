// Pairs what the host asked for with what the GPU later says it ran.
#pragma once

#include <cstddef>
#include <deque>
#include <unordered_map>
#include <vector>

#include "core/records.h"

namespace cudaviz {

struct PairedWork {
  std::vector<WorkRecord> kernels, copies;
};

// For one thread at a time.
class Pairing {
 public:
  explicit Pairing(int64_t start_ns) : start_ns_(start_ns) {}

  // The work that is now complete.
  PairedWork add(const std::vector<CallRecord>& calls,
                 const std::vector<ActivityRecord>& activities, int64_t now_ns);
  // What still waits for its other half, as far as it is known.
  PairedWork outstanding() const;
  size_t pending_count() const { return pending_.size(); }

 private:
  struct Early {
    ActivityRecord activity;
    int64_t since_ns;
  };

  bool answer(ActivityRecord activity, PairedWork& done);
  const CallRecord* graph_launch_before(int64_t time_ns) const;
  void give_up_on_oldest(PairedWork& done);

  int64_t start_ns_;
  std::unordered_map<uint32_t, CallRecord> pending_, answered_;
  std::deque<uint32_t> answered_order_;
  std::deque<CallRecord> graph_launches_;
  std::vector<Early> early_;
};

}  // namespace cudaviz
