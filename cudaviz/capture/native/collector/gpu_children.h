// Notices child processes that use the GPU, from /proc alone.
//
// The driver starts a thread for a process's first context. Unlike descriptors and libraries, a
// fork inherits no thread. And unlike NVML's list of processes, /proc has this container's pids.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace cudaviz {

// From each process's parent, as many kernels are built without /proc's lists of children.
class ProcessTree {
 public:
  std::vector<int32_t> descendants();

 private:
  std::map<int32_t, int32_t> parents_;
  // One that is orphaned stays in here.
  std::vector<int32_t> found_;
};

class GpuChildren {
 public:
  // Those that were seen with a context. It looks at as many as are due, or at all.
  std::vector<int32_t> look(bool at_all);
  // On the steady clock.
  int64_t closer_look_due_ns() const { return closer_look_due_ns_; }

 private:
  struct Process {
    int32_t pid;
    int64_t watched_until_ns;
    bool has_context = false;
    std::string driver_thread{};
    // At the last two looks, as a thread gets its name just after its start.
    int64_t thread_counts[2] = {};

    bool is_watched() const;
    void look_for_driver();
    void look_for_context();
  };

  ProcessTree tree_;
  std::map<int32_t, Process> known_;
  int64_t due_ns_ = 0, closer_look_due_ns_ = INT64_MAX;
};

}  // namespace cudaviz
