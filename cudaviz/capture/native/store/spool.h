// Appends rows to a recording's file, as formats/container.py lays it out. live/spool.py names the
// file, describes the trace in it, and deals with whatever goes wrong.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <mutex>

#include "frames/table.h"

namespace cudaviz {

// Any thread may call it. All but `add` may wait for the disk.
class Spool {
 public:
  // Until it is next given a descriptor.
  std::atomic<bool> is_refused{false};

  void add(const Batch& batch);
  // Writes what is due. False if the file has refused it, or the program has closed the descriptor.
  bool write();
  void write_to(int descriptor);
  // Rows wait from now on. Returns whether the last write was refused, perhaps halfway.
  bool stop_writing();
  // What is not yet in the file, for a caller who will write it.
  std::string take_unwritten();

 private:
  void encode(bool only_if_due);

  // Taken in this order.
  std::mutex file_mutex_, rows_mutex_;
  Batch rows_;
  int64_t encoded_ns_ = 0;
  std::string unwritten_;
  int descriptor_ = -1;
  struct stat identity_{};
};

}  // namespace cudaviz
