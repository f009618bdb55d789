// Holds a recording's rows within a bound. Past it, the oldest fold into the totals.
#pragma once

#include <deque>

#include "frames/packing.h"
#include "store/dropped.h"

namespace cudaviz {

// For one thread at a time.
class Store {
 public:
  Dropped dropped;
  size_t outside_bytes = 0;
  // Whether the GPU may have worked without the recorder's hearing of it.
  bool is_gpu_unseen = false;

  Store(int32_t process, int64_t start_ns, size_t max_bytes)
      : process_(process), start_ns_(start_ns), max_bytes_(max_bytes) {}

  // The same rows under another bound.
  Store(Store other, size_t max_bytes) : Store(std::move(other)) {
    max_bytes_ = max_bytes;
    outside_bytes = 0;
    make_room();
  }

  // `events` has its bounded frames, if those are packed already.
  void add(const Batch& batch, const SharedChunk& events = nullptr);
  // With `with_events` false, only the frames that are never dropped.
  Rows copy(bool with_events) const;
  size_t bytes() const;

  // `add` does both when they are due.
  void pack();
  void drop_oldest();

 private:
  void keep(SharedChunk chunk);
  void make_room();
  void tidy(Table& table) const;

  int32_t process_;
  int64_t start_ns_;
  size_t max_bytes_;
  // Failures, stacks, streams and the like.
  Batch lasting_;
  // The rows of each when it was last tidied.
  std::map<std::string_view, size_t> tidy_rows_;
  std::deque<SharedChunk> chunks_;
  size_t chunk_bytes_ = 0;
  Batch newest_;
};

// What a chunk counts against a bound. Reading unpacks each event to 100 bytes, so one that packs
// very well must not make room for ever more.
inline size_t charged_bytes(const Chunk& chunk) { return std::max(chunk.bytes, 4 * chunk.rows); }

// Rows are packed in about this much at a time, which a core's cache holds.
constexpr size_t kUnpackedBytesAChunk = 1 << 20;

}  // namespace cudaviz
