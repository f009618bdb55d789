// What the calling thread is asking of its allocators, so that a byte counts once where one
// allocator draws on another. One that passes a request on leaves the block to the inner one. A
// pool keeps its own blocks, and leaves the segments to the inner one.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string_view>
#include <utility>

#include "core/records.h"

namespace cudaviz::requests {

struct Wanted {
  Contents contents;
  int64_t bytes = kUnknown;
};

// Nothing for a shape that is empty or absurd.
Wanted array(const ssize_t* shape, size_t axes, std::string_view dtype, int64_t item_bytes);

struct State {
  // Of the array that the next block is for.
  Wanted wanted;
  // The pool that has what the driver gives now.
  std::optional<Pool> serving;
  int pool_depth = 0;
  // They rise with each block that an allocator hands out, and each request that it refuses.
  int64_t blocks = 0, refusals = 0;
};

State& of_this_thread();

// Sets a value for a scope.
template <class Value>
class Scoped {
 public:
  Scoped(Value& place, Value value) : place_(place), outer_(std::exchange(place, value)) {}
  ~Scoped() { place_ = outer_; }
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;

 private:
  Value &place_, outer_;
};

// For allocators whose memory is known by its address. These need no GIL, and fill in the stack.
void note_block(MemoryRecord block);
void note_segment(MemoryRecord segment);
void note_refusal(MemoryRecord request, RefusalRecord facts);

}  // namespace cudaviz::requests
